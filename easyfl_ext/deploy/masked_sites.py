"""The server's side of masked sums. It adds what the sites send, and holds no key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.deploy import replies
from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.poll import Poll
from easyfl_ext.deploy.protocol import ALLOWANCE, MB, SiteAnswer, printable
from easyfl_ext.deploy.states import NAME
from easyfl_ext.deploy.transport import Agreement, Sites
from easyfl_ext.errors import ClientError, ConfigError
from easyfl_ext.messages import MessageError, Reply, parsed
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.sums.fixed_point import GROWTH, Vector, size_of, slot_of
from easyfl_ext.sums.holders import Holders
from easyfl_ext.sums.transport import Summed

_NO_SUM = "A masked sum needs every site."


@dataclass
class _Turn:
    size: int
    warnings: list[str]


def masked_sum(
    link: Link, requests: Callable[[Holders], Mapping[str, bytes]], holders: Holders, largest: int, activity: str
) -> tuple[Vector, Holders, dict[str, SiteAnswer]]:
    """Ask every site, with a guess at the `holders`. If that was wrong, the answers tell who holds what."""
    for _ in range(2):
        total, answers = _ask(link, requests(holders), holders, activity)
        found = Holders.of([answer.slots for answer in answers.values()])
        if total is not None and list(found.table.items()) == list(holders.table.items()):
            if not total.begins_with_zeros:
                raise ClientError("The sites' masks have not cancelled. Check that all have their own folders.")
            return total, holders, answers
        holders = found
        if len({slot.path for slot in holders.counts}) < len(holders.counts):
            raise ClientError(f"The sites send something under one name in different shapes or types. {_NO_SUM}")
        if size_of(holders.summed) > largest:
            raise ClientError(
                f"A site's masked reply would have more than {largest / MB:.0f} MB (server.reply_limit_mb)."
            )
    raise ClientError(f"Some site has answered the same request in two ways. {_NO_SUM}")


def _ask(
    link: Link, requests: Mapping[str, bytes], holders: Holders, activity: str
) -> tuple[Vector | None, dict[str, SiteAnswer]]:
    total, size, masked = Vector(holders.summed), size_of(holders.summed), list[str]()

    def read(site: str, answer: SiteAnswer, message: memoryview) -> SiteAnswer:
        if len(message) not in (0, size) or not NAME.fullmatch(answer.state):
            raise MessageError("it is no part of this sum")
        for text in answer.slots:
            slot_of(text)
        if message:
            total.add_bytes(message)
            masked.append(site)
        return answer

    poll = Poll(link, requests, size + ALLOWANCE, activity)
    poll.run(read, None, lambda: 0)
    if poll.faults:
        site = next(iter(poll.declined or poll.faults))
        raise (ConfigError if poll.declined else ClientError)(f"{poll.faults[site]} {_NO_SUM}")
    return total if len(masked) == len(requests) else None, {site: poll.answers[site] for site in requests}


class MaskedSites(Summed, Sites):
    def __init__(self, link: Link, agreement: Agreement, plan: RunPlan) -> None:
        super().__init__(link, agreement, plan)
        #: Who held what in the last exchange of each kind, which is the guess for the next.
        self._holders: dict[object, Holders] = {}

    def add_up(self, download: ReceivedModel, repeats: float) -> tuple[Vector, Holders, list[Reply]]:
        instruction, members = download.instruction, self._agreement.members
        kind, largest = (
            (instruction.action, instruction.split, instruction.personal),
            self._largest(instruction, GROWTH),
        )
        total, holders, answers = masked_sum(
            self._link,
            lambda holders: self._requests("turn", instruction, list(members), {}, holders=holders.table),
            self._holders.get(kind, Holders({})),
            largest,
            self._activity(instruction),
        )
        self._holders[kind], told = holders, []
        for site, answer in answers.items():
            turn = parsed(_Turn, answer.content)
            warnings = list(map(printable, turn.warnings[: replies.MOST_WARNINGS]))
            told.append(Reply(members[site].client, size=max(turn.size, 0), warnings=warnings))
            self._staged.update({site: answer.state} if instruction.action == "train" else {})
        return total, holders, told

    def check(self, reply: Reply, download: ReceivedModel) -> None:
        try:
            replies.check_sum(reply, download.instruction, self._plan.objective)
        except MessageError as error:
            raise ClientError(f"The sum of the sites' replies is refused: {error}.") from None

"""The transport to real sites. Of each site's state, the server knows only the name."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from omegaconf import DictConfig

from easyfl_ext import messages
from easyfl_ext.deploy import replies
from easyfl_ext.deploy.description import model_facts
from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.protocol import (
    ALLOWANCE,
    MB,
    Description,
    ServerRequest,
    SiteAnswer,
    Step,
    Terms,
    pack,
    printable,
    unpack,
)
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.states import NAME
from easyfl_ext.errors import ClientError, TrainingError
from easyfl_ext.inspection import overrides
from easyfl_ext.messages import Instruction, MessageError, Reply, parsed
from easyfl_ext.needs import Need, needs_of
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.privacy import dpsgd
from easyfl_ext.server.base import BaseServer
from easyfl_ext.sums.figures import make_poolable
from easyfl_ext.transforms.codecs import Coding, make_codec
from easyfl_ext.transport.base import Transport
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenReference

logger = logging.getLogger(__name__)
#: A reply may hold its update, and extras of three times that size.
UPDATES_A_REPLY = 4
#: The least seconds between two requests to a site that does not answer.
PAUSE = 1.0


@dataclass
class Member:
    """A site, as the client that it is in the run."""

    client: str
    sizes: dict[str, int]
    #: Whether the start has found its data and its model to be like the others'.
    is_checked: bool = False
    #: The held-out sets of which it tells no figure.
    withheld: list[str] = field(default_factory=list)


@dataclass
class Agreement:
    """All that the start of a run has settled. run.json keeps it, so a resume asks the sites nothing."""

    terms: Terms
    members: dict[str, Member]
    #: That of any site, with the frozen weights that they all have.
    description: Description
    #: The keys of `data`, such as `missing_values`, in which the sites' tables differ. `predict` asks for them.
    unlike_forms: list[str] = field(default_factory=list)

    @classmethod
    def stored(cls, record: Tree) -> "Agreement":
        members = {site: {"withheld": [], **own} for site, own in record["members"].items()}
        known = {"unlike_forms": [], **record, "members": members}
        return parsed(cls, {key: value for key, value in known.items() if key != "asked"})


class Poll:
    """One question to some sites. Each ends up in `answers`, in `faults` or in `missing`."""

    def __init__(self, link: Link, requests: Mapping[str, bytes], largest: int) -> None:
        self._link, self._requests, self._largest = link, requests, largest
        self.answers: Tree = {}
        #: By site, a sentence on why its answer is of no use. Those in `failed` met an error of their own.
        self.faults: dict[str, str] = {}
        self.failed: list[str] = []
        self.missing = list(requests)

    def run(
        self, read: Callable[[str, SiteAnswer, bytes], object], timeout: float | None, more: Callable[[], int]
    ) -> None:
        """Ask, and ask the missing sites again for as long as they could bring the `more()` answers that are needed."""
        while self.missing:
            started = time.monotonic()
            found = self._link.ask({site: self._requests[site] for site in self.missing}, timeout, self._largest)
            for site in list(self.missing):
                if site in found or timeout is None:
                    self.missing.remove(site)
                    self._take(site, found.pop(site, None), read)
            if not 0 < more() <= len(self.missing):
                return
            logger.warning("Too few sites have answered (server.min_sites). Waiting for %s.", ", ".join(self.missing))
            time.sleep(max(0.0, min(PAUSE, timeout or 0.0) - (time.monotonic() - started)))

    def refuse(self, site: str, reason: object) -> None:
        self.answers.pop(site, None)
        self.faults[site] = f"The answer of site '{site}' is refused: {reason}."

    def why_not(self, site: str) -> str:
        limit = f"{self._largest / MB:.0f} MB"
        return self.faults.get(site, f"Site '{site}' gave no answer within server.turn_timeout, or one above {limit}.")

    def _take(self, site: str, payload: bytes | None, read: Callable[[str, SiteAnswer, bytes], object]) -> None:
        try:
            if payload is None or len(payload) > self._largest:
                raise MessageError(f"it has more than {self._largest / MB:.0f} MB (server.reply_limit_mb)")
            answer, message = unpack(SiteAnswer, payload)
            if answer.status == "done":
                self.answers[site] = read(site, answer, message)
                return
        except MessageError as error:
            self.refuse(site, error)
            return
        verb = "refuses the request" if answer.status == "refused" else "failed"
        self.faults[site] = f"Site '{site}' {verb}: {printable(answer.reason).rstrip('.')}."
        self.failed += [site] * (answer.status == "failed")


class Sites(Transport):
    def __init__(self, link: Link, agreement: Agreement, plan: RunPlan) -> None:
        self._link, self._agreement, self._plan = link, agreement, plan
        self._options: DictConfig = plan.conf.server
        self._sites = {member.client: site for site, member in agreement.members.items()}
        codec = make_codec(plan.conf.compression.upload, plan.conf.compression.ratio)
        self._coding = None if codec is None else Coding(codec, error_feedback=False)
        self._expected = asdict(replace(agreement.description, model=model_facts(plan), frozen=[]))
        #: A site that could name a group of its own would be beyond the reach of a robust rule.
        declares = Need.GROUPS in needs_of(plan.client_class, "client", plan.conf)
        self._joins_groups = declares or bool(overrides(plan.server_class, BaseServer, "combine_groups"))
        #: By site, the name of the state that goes with its last reply, and with its last accepted one.
        self._staged: dict[str, str] = {}
        self._accepted: dict[str, str] = {}
        #: `_accepted` as of each checkpoint that the run may go back to, by its rounds.
        self._at_checkpoints: dict[int, dict[str, str]] = {}
        #: Of the latest round, whether each site that was asked to train has delivered, and which sites were away.
        self._round, self._delivered, self._away = -1, dict[str, bool](), set[str]()

    def clients(self, split: str) -> Sequence[str]:
        return [cid for cid in self._sites if split == "train" or self.size(cid, split)]

    def size(self, cid: str, split: str) -> int:
        """A site that withholds its figures counts as having a row, or the others' would pass for those of all."""
        members = self._agreement.members
        if split in (own := members[self._sites[cid]]).withheld:
            return int(any(other.sizes.get(split) for other in members.values()))
        return own.sizes.get(split, 0)

    def exchange(self, instruction: Instruction, cids: Sequence[str]) -> Iterator[Reply]:
        if instruction.round_id != self._round:
            self._round, self._delivered, self._away = instruction.round_id, {}, set()
        # A site that has missed this round's training is not waited for a second time.
        sites = [self._sites[cid] for cid in cids]
        asked = [site for site in sites if instruction.action == "train" or site not in self._away]
        is_evaluation, members = instruction.action == "test" and not instruction.question, self._agreement.members
        silent = [site for site in sites if is_evaluation and instruction.split in members[site].withheld]
        poll = self._poll(instruction, [site for site in asked if site not in silent])
        poll.faults |= {site: f"Site '{site}' tells no figure of its held-out rows." for site in silent}
        sized = [(reply.measured, self.size(reply.cid, instruction.split)) for reply in poll.answers.values()]
        make_poolable(sized, self._plan.objective)
        for cid, site in zip(cids, sites, strict=True):
            yield poll.answers.pop(site, None) or Reply(cid, "failed", poll.why_not(site))

    def commit(self, cid: str) -> None:
        """The site hears of it with the next request, which names the state."""
        self._accepted[self._sites[cid]] = self._staged.pop(self._sites[cid])

    def remember(self, rounds: int) -> Tree:
        latest = sorted((self._at_checkpoints | {rounds: dict(self._accepted)}).items())
        self._at_checkpoints = dict(latest[-self._plan.conf.checkpoint.keep :])
        return {"states": self._at_checkpoints}

    def recall(self, memory: Tree) -> None:
        self._at_checkpoints = memory["states"]
        self._accepted = dict(self._at_checkpoints[max(self._at_checkpoints)])

    def finish(self, instruction: Instruction, rounds: int, sites: Sequence[str], timeout: float) -> list[str]:
        """Give sites the final model. Returns those that have stored it."""
        poll = Poll(self._link, self._requests("finish", instruction, sites, rounds), ALLOWANCE)
        poll.run(lambda *_: True, timeout, lambda: 0)
        for fault in poll.faults.values():
            logger.warning(fault)
        return list(poll.answers)

    def _poll(self, instruction: Instruction, sites: Sequence[str]) -> Poll:
        options, is_training = self._options, instruction.action == "train"
        size = UPDATES_A_REPLY * sum(own.nbytes for own in replies.expected_tensors(instruction).values()) + ALLOWANCE
        largest = size if options.reply_limit_mb is None else int(options.reply_limit_mb * MB)
        poll = Poll(self._link, self._requests("turn", instruction, sites), largest)
        needed = self._needed(instruction, sites) if is_training else 0

        def read(site: str, answer: SiteAnswer, message: bytes) -> Reply:
            if not NAME.fullmatch(answer.state):
                raise MessageError("it names no state")
            client = self._agreement.members[site].client
            reply = replies.checked(message, client, instruction, self._coding, self._plan.objective)
            if reply.status == "done" and is_training and reply.group != instruction.group and not self._joins_groups:
                raise MessageError("it names another group than it was sent")
            self._staged.update({site: answer.state} if is_training else {})
            return reply

        def lacking() -> int:
            return needed - sum(reply.status == "done" for reply in poll.answers.values())

        poll.run(read, options.turn_timeout, lacking)
        for site, reason in replies.misfits(poll.answers).items():
            poll.refuse(site, reason)
        if poll.failed and options.on_client_error == "raise" and options.min_sites is None:
            raise ClientError(
                f"{poll.faults[poll.failed[0]]} To go on without a site that fails, set server.min_sites."
            )
        if lacking() > 0 and options.min_sites is not None:
            reasons = " ".join(poll.why_not(site) for site in sites if site not in poll.answers)
            raise TrainingError(
                f"Round {self._round} has too few usable replies for server.min_sites={options.min_sites}. "
                f"{reasons or 'Some were not finite.'}"
            )
        if is_training:
            self._delivered |= {site: site in poll.answers for site in sites}
            self._away.update(poll.missing)
        return poll

    def _needed(self, instruction: Instruction, sites: Sequence[str]) -> int:
        least = self._options.min_sites or 1
        if instruction.group:
            # The round's other groups have trained, or may yet.
            least -= sum(self._delivered.get(site, True) for site in self._agreement.members if site not in sites)
        return min(least, len(sites))

    def _requests(
        self, step: Step, instruction: Instruction, sites: Sequence[str], rounds: int = 0
    ) -> dict[str, bytes]:
        message, requests = messages.encode(self._for_sites(instruction)) if sites else b"", {}
        for site in sites:
            keep = sorted({states.get(site, "") for states in self._at_checkpoints.values()})
            expected = {} if self._agreement.members[site].is_checked else self._expected
            request = ServerRequest(step, self._agreement.terms, self._accepted.get(site, ""), keep, rounds, expected)
            requests[site] = pack(request, message)
        return requests

    def _for_sites(self, instruction: Instruction) -> Instruction:
        """Without the keys and the noise that are a site's own, and with the frozen weights that a site lacks."""
        frozen, built = self._plan.frozen, set(self._agreement.description.frozen)
        named = {name: own for name, own in instruction.frozen.items() if own[0][0] in built}
        whole = {
            name: frozen.build(FrozenReference(*own)) for name, own in instruction.frozen.items() if name not in named
        }
        broadcast = {key: value for key, value in instruction.broadcast.items() if key != dpsgd.TERMS}
        conf = split(instruction.conf)[0]
        return replace(instruction, weights=instruction.weights | whole, frozen=named, broadcast=broadcast, conf=conf)

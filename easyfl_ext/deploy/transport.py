"""The transport to real sites. Of each site's state, the server knows only the name."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from omegaconf import DictConfig

from easyfl_ext import messages
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.deploy import replies
from easyfl_ext.deploy.description import model_facts
from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.poll import Poll
from easyfl_ext.deploy.protocol import (
    ALLOWANCE,
    MB,
    Description,
    ServerRequest,
    SiteAnswer,
    Step,
    Terms,
    pack,
)
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.states import NAME
from easyfl_ext.errors import ClientError, ConfigError, TrainingError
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
#: By site, the instruction that it gets in place of the common one.
Apart = Mapping[str, Instruction]


@dataclass
class Member:
    """A site, as the client that it is in the run."""

    client: str
    sizes: dict[str, int]
    #: Whether the start has found its data and its model to be like the others'.
    is_checked: bool = False
    #: The held-out sets of which it tells no figure.
    withheld: list[str] = field(default_factory=list)
    #: As in its `Description`.
    tasks: list[str] | None = None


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
        members = {site: {"withheld": [], "tasks": None, **own} for site, own in record["members"].items()}
        terms = {"sites": [], "is_masked": False, "keys": {}, **record["terms"]}
        known = {"unlike_forms": [], **record, "members": members, "terms": terms}
        known["description"] = {"tasks": None, **record["description"]}
        return parsed(cls, {key: value for key, value in known.items() if key != "asked"})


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
        hooks = overrides(plan.server_class, BaseServer, "combine_groups", "weights_for_client")
        self._joins_groups = (declares or bool(hooks)) and "weights_for_client" not in hooks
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

    def tasks(self, cid: str) -> list[str] | None:
        return self._agreement.members[self._sites[cid]].tasks

    def exchange(self, instruction: Instruction, cids: Sequence[str]) -> Iterator[Reply]:
        return self._exchange(instruction, cids, {})

    def exchange_apart(self, common: Instruction, instructions: Mapping[str, Instruction]) -> Iterator[Reply]:
        return self._exchange(common, list(instructions), {self._sites[cid]: one for cid, one in instructions.items()})

    def _exchange(self, instruction: Instruction, cids: Sequence[str], apart: Apart) -> Iterator[Reply]:
        if instruction.round_id != self._round:
            self._round, self._delivered, self._away = instruction.round_id, {}, set()
        # A site that has missed this round's training is not waited for a second time.
        sites = [self._sites[cid] for cid in cids]
        asked = [site for site in sites if instruction.action == "train" or site not in self._away]
        is_evaluation, members = instruction.action == "test" and not instruction.question, self._agreement.members
        silent = [site for site in sites if is_evaluation and instruction.split in members[site].withheld]
        poll = self._poll(instruction, [site for site in asked if site not in silent], apart)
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

    def finish(self, download: ReceivedModel, rounds: int, sites: Sequence[str], timeout: float) -> list[str]:
        """Give sites the final model. Returns those that have stored it."""
        clients = {site: self._agreement.members[site].client for site in sites}
        apart = {site: download.for_client(cid).instruction for site, cid in clients.items()}
        requests = self._requests("finish", download.instruction, sites, apart, rounds=rounds)
        poll = Poll(self._link, requests, ALLOWANCE, "storing the final model")
        poll.run(lambda *_: True, timeout, lambda: 0)
        for fault in poll.faults.values():
            logger.warning(fault)
        return list(poll.answers)

    def _poll(self, instruction: Instruction, sites: Sequence[str], apart: Apart) -> Poll:
        options, is_training = self._options, instruction.action == "train"
        requests = self._requests("turn", instruction, sites, apart)
        poll = Poll(self._link, requests, self._largest(instruction), self._activity(instruction))
        needed = self._needed(instruction, sites) if is_training else 0

        def read(site: str, answer: SiteAnswer, message: memoryview) -> Reply:
            if not NAME.fullmatch(answer.state):
                raise MessageError("it names no state")
            client, sent = self._agreement.members[site].client, apart.get(site, instruction)
            reply = replies.checked(message, client, sent, self._coding, self._plan.objective)
            if reply.status == "done" and is_training and reply.group != sent.group and not self._joins_groups:
                raise MessageError("it names another group than it was sent")
            self._staged.update({site: answer.state} if is_training else {})
            return reply

        def lacking() -> int:
            return needed - sum(reply.status == "done" for reply in poll.answers.values())

        poll.run(read, options.turn_timeout, lacking)
        for site, reason in replies.misfits(poll.answers).items():
            poll.refuse(site, reason)
        if poll.declined and options.min_sites is None:
            raise ConfigError(f"{poll.faults[poll.declined[0]]} Then resume the run.")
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

    def _largest(self, instruction: Instruction, growth: int = 1) -> int:
        if (stated := self._options.reply_limit_mb) is not None:
            return int(stated * MB)
        update = sum(tensor.nbytes for tensor in replies.expected_tensors(instruction).values())
        return growth * (UPDATES_A_REPLY * update + ALLOWANCE)

    def _activity(self, instruction: Instruction) -> str:
        if instruction.action == "train" and any(feature.hides_cohort for feature in self._plan.features):
            return ""
        doing = "training" if instruction.action == "train" else "a question" if instruction.question else "testing"
        return f"round {instruction.round_id + 1} of {self._options.rounds}: {doing}"

    def _needed(self, instruction: Instruction, sites: Sequence[str]) -> int:
        least = self._options.min_sites or 1
        if instruction.group:
            # The round's other groups have trained, or may yet.
            least -= sum(self._delivered.get(site, True) for site in self._agreement.members if site not in sites)
        return min(least, len(sites))

    def _requests(
        self, step: Step, instruction: Instruction, sites: Sequence[str], apart: Apart, **details: Any
    ) -> dict[str, bytes]:
        message, requests = messages.encode(self._for_sites(instruction)) if sites else b"", {}
        packed: dict[bytes, bytes] = {}
        for site in sites:
            keep = sorted({states.get(site, "") for states in self._at_checkpoints.values()})
            expected = {} if self._agreement.members[site].is_checked else self._expected
            state = self._accepted.get(site, "")
            request = ServerRequest(step, self._agreement.terms, state, keep, expected=expected, **details)
            sent = apart.get(site, instruction)
            if sent is not instruction:
                requests[site] = pack(request, messages.encode(self._for_sites(sent)))
            else:
                # Equal requests, as under masks, are held once.
                header = pack(request)
                requests[site] = packed[header] = packed.get(header) or pack(request, message)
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

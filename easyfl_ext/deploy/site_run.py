"""A site's part in one run: its turns, and the run folder that it is left with."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

from omegaconf import DictConfig
from torch import nn

from easyfl_ext import messages
from easyfl_ext.client.received import unsent_decoders
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import as_settings
from easyfl_ext.coordinator import resuming, runs
from easyfl_ext.coordinator.checks import prepare
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.coordinator.placement import build_runtime
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.deploy.budget import Account
from easyfl_ext.deploy.consent import check_steps_alike
from easyfl_ext.deploy.counts import SPLITS, RowCounts
from easyfl_ext.deploy.description import first_difference, kinds_of
from easyfl_ext.deploy.gate import FinishedTurn, SiteGate
from easyfl_ext.deploy.held_out import record_splits
from easyfl_ext.deploy.masked_part import MaskedPart, Masking, Summands
from easyfl_ext.deploy.protocol import ServerRequest, Terms
from easyfl_ext.deploy.site_config import SitePolicy, require_settable
from easyfl_ext.deploy.states import StagedStates
from easyfl_ext.deploy.turn_key import turn_terms
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.messages import Instruction, MessageError
from easyfl_ext.planning.site_part import SITE_KEY, SitePart, min_count
from easyfl_ext.privacy import dpsgd
from easyfl_ext.privacy import gate as private_outputs
from easyfl_ext.privacy.by_sample import SamplePrivacy, check_steps
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage import values
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.storage.values import Held
from easyfl_ext.storage.vetting import vet_states
from easyfl_ext.sums import lone
from easyfl_ext.sums.holders import Holders
from easyfl_ext.transforms.codecs import Coding
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, named_tensors
from easyfl_ext.weights.frozen import FrozenReference

logger = logging.getLogger(__name__)
_ANY_SIZE = 2**62
#: A site's folder has these beside its runs.
_RESERVED = ("studies", "keys", "members.json", "privacy.json", "sent.jsonl", "site.log")
#: Raises unless the site may follow this instruction.
Admit = Callable[[Instruction], None]


@dataclass
class _Outcome:
    turn: FinishedTurn
    #: The client's new state, and what it had kept of tensors that it alone trains.
    state: bytes | None
    offsets: Weights


#: The turn's name, what joins the sum, the turn itself if one has run, and its line in the log.
_MaskedOutcome = tuple[str, Summands, _Outcome | None, Tree]


class SiteRun:
    def __init__(
        self, config: SitePolicy, conf: DictConfig, terms: Terms, share: SitePart, home: Path, masking: Masking | None
    ) -> None:
        self._masking = masking
        #: Under masks, the last turn by what it was asked, as the server may ask again once it knows who holds what.
        self._latest: dict[tuple[bytes, str], _MaskedOutcome] = {}
        self.digest, self._config, self._share, self._cid = terms.digest(), config, share, share.client
        self._record = {"run": terms.run, "terms": self.digest, "share": asdict(share)}
        self.folder = folder = _folder_of(terms, home)
        if folder.config.exists() and not _has_terms(folder, terms):
            raise MessageError("its settings are not those that the run began with")
        conf.task_id = folder.path.name
        self.plan = plan = prepare(conf, share=share)
        check_share(plan.data, share)
        if folder.config.exists():
            resuming.check_same_run(plan, folder.read_json(folder.manifest))
        self.gate = gate = SiteGate(config, min_count(conf), terms.is_masked)
        with preserved_streams():
            self._counts = RowCounts.of(plan.data, self._cid, plan.objective if gate.least > 1 else None)
        gate.check_data(self._counts, conf.data.dataset == "table")
        self._states = StagedStates(folder.checkpoints / "turns")
        self._offsets = StagedStates(folder.checkpoints / "offsets")
        runtime = build_runtime(plan, StateStore(folder.states, _ANY_SIZE))
        transforms = (replace(one, keeps_code=True) if isinstance(one, Coding) else one for one in runtime.transforms)
        self._runtime = replace(
            runtime, transforms=tuple(transforms), keeps_train_record=False, is_masked=terms.is_masked
        )
        privacy = next((feature for feature in plan.features if isinstance(feature, SamplePrivacy)), None)
        self._is_private, self._account = privacy is not None, None
        if privacy is not None:
            self._account = Account(home / "privacy.json", self.digest, privacy, config.budget)
            self._account.admit()
            gate.check_sampling(conf.privacy, self._account.noise_multiplier, self._counts)
        else:
            gate.check_batches(plan.client_conf, self._counts)

    def tasks(self) -> list[str] | None:
        return self._runtime.tasks_of(self._cid)

    def vet_states(self) -> None:
        """A site's folder may come from someone else, and its states are unpickled."""
        if self.plan.has_own_classes:
            vet_states((f"client '{self._cid}'", state) for state in self._states.all_whole())

    def turn(self, request: ServerRequest, message: memoryview, entry: Tree, admit: Admit) -> FinishedTurn:
        """`entry` is the turn's line in the log."""
        outcome = self._run_turn(request, message, *self._admitted(message, entry, admit))
        return replace(outcome.turn, state=self._states.stage(outcome.state, outcome.turn.instruction.round_id))

    def masked_turn(
        self, request: ServerRequest, message: memoryview, entry: Tree, admit: Admit, largest: int
    ) -> MaskedPart:
        assert self._masking is not None
        if (asked := (hashlib.sha256(message).digest(), request.state)) not in self._latest:
            self._latest = {}
            self._latest[asked] = self._summands(self._masking, request, message, entry, admit)
        name, summands, outcome, logged = self._latest[asked]
        entry |= logged
        part = self._masking.part(request, asked[0], summands, name, largest)
        if part.vector is not None and outcome is not None and outcome.turn.instruction.action == "train":
            round_id = outcome.turn.instruction.round_id
            # All sites' states have one name, so that a server cannot take back one site alone.
            if offsets := lone.next_offsets(outcome.offsets, summands.terms, Holders(request.holders)):
                self._offsets.stage(values.join(list(offsets), list(offsets.values())), round_id, part.asked)
            part.state = self._states.stage(outcome.state, round_id, part.asked)
        return part

    def _summands(
        self, masking: Masking, request: ServerRequest, message: memoryview, entry: Tree, admit: Admit
    ) -> _MaskedOutcome:
        instruction, model = self._admitted(message, entry, admit)
        if instruction.question or instruction.wants_weights or instruction.group or instruction.split not in SPLITS:
            raise MessageError("it asks for the site's own part, in a run with masks")
        name = masking.turn_for(instruction, request.state)
        # A site that may not evaluate still has to answer, or no mask would cancel.
        if instruction.action != "train" and not self.gate.sizes(self._counts)[instruction.split]:
            return name, self.gate.summands(None), None, dict(entry)
        outcome = self._run_turn(request, message, instruction, model)
        outcome.turn.reply.tracked = masking.first_figures(name, outcome.turn.reply.tracked)
        return name, self.gate.summands(outcome.turn), outcome, dict(entry)

    def _admitted(self, message: memoryview, entry: Tree, admit: Admit) -> tuple[Instruction, nn.Module]:
        instruction, model = self._received(message)
        entry |= {"round": instruction.round_id, "action": instruction.question or instruction.action}
        admit(instruction)
        return instruction, model

    def _run_turn(
        self, request: ServerRequest, message: memoryview, instruction: Instruction, model: nn.Module
    ) -> _Outcome:
        runtime, state, is_training = self._runtime, self._states.read(request.state), instruction.action == "train"
        self._check_question(instruction)
        self._open_folder()
        self._keep_only(request, instruction.round_id)
        offsets = self._offsets_for(request, instruction)
        if self._account and is_training:
            check_steps(as_settings(instruction.conf))
            depends_on = b"".join((state or b"", request.state.encode())) if offsets else state
            instruction.broadcast[dpsgd.TERMS] = turn_terms(
                self._account, self.folder, self.plan.conf, bytes(message), depends_on
            )
        runtime.states.put(self._cid, state)
        reply, staged = runtime.answer(lone.with_offsets(instruction, offsets), self._cid, model), None
        if is_training and reply.status == "done":
            runtime.commit(self._cid)
            staged = cast(bytes | Held | None, runtime.states.get(self._cid))
        # Without the weights, which a turn that is kept would hold in memory.
        turn = FinishedTurn(replace(instruction, weights={}), reply, "", self.plan, self._counts, self._is_private)
        return _Outcome(turn, None if staged is None else bytes(staged), offsets)

    def _offsets_for(self, request: ServerRequest, instruction: Instruction) -> Weights:
        if not self._offsets.has(request.state):
            return {}
        kept = dict(zip(*values.split(cast(bytes, self._offsets.read(request.state))), strict=True))
        return lone.in_present_shape(kept, instruction, self.plan.model, self.plan.server_class.restore_architecture)

    def _keep_only(self, request: ServerRequest, round_id: int) -> None:
        for files in (self._states, self._offsets):
            files.keep_only({request.state, *request.keep}, round_id)

    def finish(self, request: ServerRequest, message: memoryview) -> None:
        """Make the folder a finished run's, with the final model and this client's last accepted state."""
        (instruction, model), state = self._received(message), self._states.read(request.state)
        instruction, self._latest = lone.with_offsets(instruction, self._offsets_for(request, instruction)), {}
        self._open_folder()
        with runs.numerics(self.plan.conf), self.folder.locked():
            session, shelf = Session(self.plan, self.folder, None), CheckpointShelf(self.folder)
            # As of round 0: the rounds' figures are the server's, so the log here stays empty.
            outputs = Outputs(session, {})
            outputs.journal.close()
            self._runtime.fill(model, instruction)
            session.driver.model, session.scoreboard.rounds = model, request.rounds
            session.server.summary, session.server.broadcast = instruction.summary, instruction.broadcast
            session.states.put(self._cid, state)
            shelf.discard_after(request.rounds, session.states)
            shelf.save(session.checkpoint({}), session.states, keep=2)
            outputs.finish()
        self._keep_only(request, request.rounds)
        self._runtime.release()
        logger.info("The run has finished. Its model, with this site's personal parts, is in %s", self.folder.path)

    def _open_folder(self) -> None:
        """Not before the first turn, as a server may start over until then."""
        if not self.folder.config.exists():
            with self.folder.locked():
                whole, own = self.plan.manifest(), {SITE_KEY: self._record}
                shown = private_outputs.Gate.of(as_tree(self.plan.conf)).manifest(whole)
                self.folder.write_config(self.plan.conf, (whole | own, shown | own))
        record_splits(self.plan, self.folder.path)

    def _received(self, message: memoryview) -> tuple[Instruction, nn.Module]:
        """The instruction once it is checked, with this site's own keys, and a model of its shape."""
        instruction = messages.decode(message)
        if not isinstance(instruction, Instruction) or instruction.round_id < 0:
            raise MessageError("it holds no instruction")
        require_settable(instruction.conf)
        if self._masking:
            check_steps_alike(self._config, instruction.conf, self.plan.server_class.varied_keys)
        own = self.plan.client_conf
        conf = _laid_over(_laid_over(own, instruction.conf), self._config.for_clients())
        conf |= {"privacy": own.privacy} if self._is_private else {}
        model, layout = self._runtime.build_model(instruction.summary), instruction.layout
        tensors = named_tensors(model)
        given = unsent_decoders(model, instruction) | instruction.weights | self._frozen(instruction)
        if difference := first_difference(kinds_of(tensors), kinds_of(given)):
            raise MessageError(f"its model is not the site's: {difference}")
        if not tensors.keys() >= {*layout.sent, *layout.local}:
            raise MessageError("it asks for tensors that the model lacks")
        # What was personal when the run began stays so, whatever this instruction's keys say.
        local_keys = self.plan.client_class.local_keys
        personal = {id(tensors[name]) for keys in (own, conf) for name in local_keys(model, as_settings(keys))}
        if wanted := [name for name in layout.sent if id(tensors[name]) in personal]:
            raise MessageError(f"it asks for '{wanted[0]}', which stays at the site")
        return replace(instruction, conf=conf), model

    def _frozen(self, instruction: Instruction) -> Tree:
        frozen, recipes = self.plan.frozen, {name: FrozenReference(*own) for name, own in instruction.frozen.items()}
        if lacking := [name for name, own in recipes.items() if not own.digests or own.digests[0] not in frozen]:
            raise MessageError(f"the site has built another '{lacking[0]}', which is frozen. Build the same model")
        return {name: frozen.build(recipe) for name, recipe in recipes.items()}

    def _check_question(self, instruction: Instruction) -> None:
        if instruction.split not in SPLITS:
            raise MessageError("it names no set of samples")
        if instruction.action != "train":
            self.gate.check_question(instruction, self._counts, self._is_private)
        elif not self._is_private:
            self.gate.check_batches(instruction.conf, self._counts)


def as_begun(terms: Terms, home: Path) -> AbstractContextManager[None]:
    """A run that the site has stored goes on under the release that began it. Other terms get no such allowance."""
    folder = _folder_of(terms, home)
    is_stored = folder.config.exists() and _has_terms(folder, terms)
    return folder.as_begun() if is_stored else nullcontext()


def _has_terms(folder: RunFolder, terms: Terms) -> bool:
    return folder.read_json(folder.manifest).get(SITE_KEY, {}).get("terms") == terms.digest()


def check_share(data: DataBundle, share: SitePart) -> None:
    if not data.train.has_client(share.client):
        raise ConfigError(f"site.client is '{share.client}'. {suggest(share.client, data.train.users[:1000])}")
    if share.takes_all and data.is_fitted and share.table is None:
        raise MessageError(
            "the site's data set fits its preprocessing, such as a vocabulary, to its own rows, so the sites' inputs "
            "would mean different things. Give every site the same fixed one, such as a pretrained tokenizer"
        )


def _folder_of(terms: Terms, home: Path) -> RunFolder:
    """It is named as the server's, unless an earlier run was."""
    plain, marked = (RunFolder(home / name) for name in (terms.name, f"{terms.name}-{terms.run}"))
    is_reserved = terms.name.lower() in _RESERVED and not plain.config.exists()
    if marked.path.exists() or plain.path.is_file() or is_reserved:
        return marked
    is_taken = plain.config.exists() and plain.read_json(plain.manifest).get(SITE_KEY, {}).get("run") != terms.run
    return marked if is_taken else plain


def _laid_over(own: Tree, sent: Tree) -> Tree:
    """The values of `sent`, None among them, and those of `own` for the keys that it lacks."""
    both = {key for key in own.keys() & sent.keys() if isinstance(own[key], dict) and isinstance(sent[key], dict)}
    return {**own, **sent} | {key: _laid_over(own[key], sent[key]) for key in both}

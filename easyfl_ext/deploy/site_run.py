"""A site's part in one run: its turns, and the run folder that it is left with."""

import hashlib
import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from omegaconf import DictConfig
from torch import nn

from easyfl_ext import messages
from easyfl_ext.config.resolve import as_tree, privacy_unit
from easyfl_ext.config.settings import as_settings
from easyfl_ext.coordinator import privacy, resuming, runs
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.coordinator.placement import build_runtime
from easyfl_ext.coordinator.session import Session
from easyfl_ext.coordinator.share import SITE_KEY, Share
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.deploy.budget import Account
from easyfl_ext.deploy.describing import first_difference, kinds_of
from easyfl_ext.deploy.protocol import Request, Terms
from easyfl_ext.deploy.site_config import SiteConfig, require_settable
from easyfl_ext.deploy.states import StagedStates
from easyfl_ext.frozen import Recipe
from easyfl_ext.messages import Instruction, MessageError, Reply
from easyfl_ext.metrics import Metrics
from easyfl_ext.privacy import dpsgd
from easyfl_ext.privacy.streams import key_of_seed
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.files import to_json
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.storage.values import Held
from easyfl_ext.transforms.codecs import Coding
from easyfl_ext.types import Tree
from easyfl_ext.weights import named_tensors

logger = logging.getLogger(__name__)
_ANY_SIZE = 2**62


class SiteRun:
    def __init__(self, config: SiteConfig, conf: DictConfig, terms: Terms, share: Share, home: Path) -> None:
        self.digest, self._config, self._share, self._cid = terms.digest(), config, share, share.client
        self._record = {"run": terms.run, "terms": self.digest, "share": asdict(share)}
        self.folder = folder = _folder_of(terms, home)
        conf.task_id = folder.path.name
        self.assembly = assembly = runs.prepare(conf, share=share)
        if folder.config.exists():
            self._check_unchanged()
        self._states = StagedStates(folder.checkpoints / "turns")
        runtime = build_runtime(assembly, StateStore(folder.states, _ANY_SIZE))
        transforms = (replace(one, keeps_code=True) if isinstance(one, Coding) else one for one in runtime.transforms)
        self._runtime = replace(runtime, transforms=tuple(transforms), keeps_train_record=False)
        self._is_private, self._account = privacy_unit(conf) == "sample", None
        if self._is_private:
            self._account = Account(home / "privacy.json", self.digest, privacy.schedule(assembly), config.budget)
            self._account.admit()

    def turn(self, request: Request, message: bytes, entry: Tree) -> tuple[Reply, str]:
        """The reply, and the name of the state that goes with it. `entry` is its line in the log."""
        instruction, model = self._received(message)
        entry |= {"round": instruction.round_id, "action": instruction.question or instruction.action}
        self._check_question(instruction)
        runtime, state, is_training = self._runtime, self._states.read(request.state), instruction.action == "train"
        self._open_folder()
        self._states.keep_only({request.state, *request.keep}, instruction.round_id)
        with runs.numerics(self.assembly.conf):
            if self._account and is_training:
                privacy.check_steps(as_settings(instruction.conf))
                instruction.broadcast[dpsgd.TERMS] = self._charged(self._account, message, state)
            runtime.states.put(self._cid, state)
            reply, name = runtime.answer(instruction, self._cid, model), ""
        if is_training and reply.status == "done":
            runtime.commit(self._cid)
            staged = cast(bytes | Held | None, runtime.states.get(self._cid))
            name = self._states.stage(None if staged is None else bytes(staged), instruction.round_id)
        return self._fit_to_leave(reply, instruction), name

    def finish(self, request: Request, message: bytes) -> None:
        """Make the folder a finished run's, with the final model and this client's last accepted state."""
        (instruction, model), state = self._received(message), self._states.read(request.state)
        self._open_folder()
        with runs.numerics(self.assembly.conf), self.folder.locked():
            session, shelf = Session(self.assembly, self.folder, None), CheckpointShelf(self.folder)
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
        self._states.keep_only({request.state, *request.keep}, request.rounds)
        self._runtime.release()
        logger.info("The run has finished. Its model, with this site's personal parts, is in %s", self.folder.path)

    def _check_unchanged(self) -> None:
        manifest = self.folder.read_json(self.folder.manifest)
        if manifest[SITE_KEY]["terms"] != self.digest:
            raise MessageError("its settings are not those that the run began with")
        resuming.check_same_run(self.assembly, manifest)

    def _open_folder(self) -> None:
        """Not before the first turn, as a server may start over until then."""
        if not self.folder.config.exists():
            with self.folder.locked():
                self.folder.write_json(self.folder.manifest, self.assembly.manifest() | {SITE_KEY: self._record})
                self.folder.write_config(self.assembly.conf)

    def _received(self, message: bytes) -> tuple[Instruction, nn.Module]:
        """The instruction once it is checked, with this site's own keys, and a model of its shape."""
        instruction = messages.decode(message)
        if not isinstance(instruction, Instruction) or instruction.round_id < 0:
            raise MessageError("it holds no instruction")
        require_settable(instruction.conf)
        own = self.assembly.client_conf
        conf = _laid_over(own, instruction.conf) | ({"privacy": own.privacy} if self._is_private else {})
        model, layout = self._runtime.build_model(instruction.summary), instruction.layout
        tensors = named_tensors(model)
        if difference := first_difference(kinds_of(tensors), kinds_of(instruction.weights | self._frozen(instruction))):
            raise MessageError(f"its model is not the site's: {difference}")
        if not tensors.keys() >= {*layout.sent, *layout.local}:
            raise MessageError("it asks for tensors that the model lacks")
        # What was personal when the run began stays so, whatever this instruction's keys say.
        local_keys = self.assembly.client_class.local_keys
        personal = {id(tensors[name]) for keys in (own, conf) for name in local_keys(model, as_settings(keys))}
        if wanted := [name for name in layout.sent if id(tensors[name]) in personal]:
            raise MessageError(f"it asks for '{wanted[0]}', which stays at the site")
        return replace(instruction, conf=conf), model

    def _frozen(self, instruction: Instruction) -> Tree:
        frozen, recipes = self.assembly.frozen, {name: Recipe(*own) for name, own in instruction.frozen.items()}
        if lacking := [name for name, own in recipes.items() if not own.digests or own.digests[0] not in frozen]:
            raise MessageError(f"the site has built another '{lacking[0]}', which is frozen. Build the same model")
        return {name: frozen.build(recipe) for name, recipe in recipes.items()}

    def _check_question(self, instruction: Instruction) -> None:
        if instruction.split not in ("train", "client_test", "val"):
            raise MessageError("it names no set of samples")
        if instruction.action == "train":
            return
        if self._is_private and (instruction.question or instruction.split == "train"):
            raise MessageError("an answer about the training samples would have no noise")
        if not sizes_told(self._config, self.assembly.data, self._cid)[instruction.split]:
            raise MessageError("the site has no such samples to evaluate on")

    def _charged(self, account: Account, message: bytes, state: bytes | None) -> Tree:
        """The terms of a DP-SGD turn. Its key follows from all that it depends on, lest two turns' noise cancel."""
        conf = self.assembly.conf
        if conf.privacy.noise_seed is not None or not account.noise_multiplier:
            key = key_of_seed(conf.seed if conf.privacy.noise_seed is None else conf.privacy.noise_seed)
        else:
            digest = hashlib.blake2b(key=self.folder.secret(), digest_size=32)
            for part in (message, state or b"", to_json(as_tree(conf)).encode()):
                digest.update(hashlib.sha256(part).digest())
            account.charge(key := digest.digest())
        return {"key": key, "noise_multiplier": account.noise_multiplier, "steps": account.steps_a_turn}

    def _fit_to_leave(self, reply: Reply, instruction: Instruction) -> Reply:
        if reply.code and not instruction.wants_weights:
            reply.update = {name: reply.update[name] for name in instruction.layout.buffers}
        else:
            reply.code = b""
        if self._is_private and instruction.action == "train":
            rate, reply.tracked, reply.warnings = reply.tracked.means().get("lr"), Metrics(), []
            if rate is not None:
                reply.tracked.add("lr", rate)
        reply.tracked.kept = {}
        if reply.measured.kept:
            reply.measured = self._without_rows(reply.measured, instruction.split)
        return reply

    def _without_rows(self, measured: Metrics, split: str) -> Metrics:
        """A figure such as AUC needs each sample's output and label. They stay here, and the site's figure leaves."""
        objective, told = self.assembly.objective, Metrics.of_plain(measured.as_plain() | {"kept": {}})
        objective.figures(measured)
        without = objective.figures(told)
        for tag, value in measured.computed.items():
            if tag not in without and not math.isnan(value):
                told.add(tag, value, getattr(self.assembly.data, split).size(self._cid))
        return told


def sizes_told(config: SiteConfig, data: DataBundle, cid: str) -> dict[str, int]:
    """Figures on held-out samples have no noise, so a site with a budget acts as if it had none of those."""
    splits = {name: getattr(data, name) for name in ("train", "client_test", "val")}
    if config.budget and not config.options.shares_figures:
        splits |= {"client_test": None, "val": None}
    return {name: own.size(cid) if own is not None and own.has_client(cid) else 0 for name, own in splits.items()}


def _folder_of(terms: Terms, home: Path) -> RunFolder:
    """It is named as the server's, unless an earlier run was."""
    plain, marked = (RunFolder(home / name) for name in (terms.name, f"{terms.name}-{terms.run}"))
    if marked.path.exists() or plain.path.is_file():
        return marked
    is_taken = plain.config.exists() and plain.read_json(plain.manifest).get(SITE_KEY, {}).get("run") != terms.run
    return marked if is_taken else plain


def _laid_over(own: Tree, sent: Tree) -> Tree:
    """The server's values, None among them, and the site's own for the keys that it has not sent."""
    both = {key for key in own.keys() & sent.keys() if isinstance(own[key], dict) and isinstance(sent[key], dict)}
    return {**own, **sent} | {key: _laid_over(own[key], sent[key]) for key in both}

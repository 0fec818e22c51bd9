"""A server with its clients' states: built fresh, saved to a checkpoint, or restored from one."""

import functools
import inspect
import io
import itertools
import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property

from omegaconf import OmegaConf
from torch import Tensor, nn

from easyfl_ext.config.building import as_config
from easyfl_ext.config.easyfl_keys import with_easyfl_keys
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import flatten
from easyfl_ext.coordinator.placement import build_backend, build_simulation, server_device
from easyfl_ext.coordinator.scoreboard import Scoreboard
from easyfl_ext.errors import ConfigError, StateError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.needs import LOGGING, Need
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import SITE_KEY
from easyfl_ext.schedules import Schedule, SynchronousRounds
from easyfl_ext.seeding import seeded
from easyfl_ext.server.base import EARLY_NEEDS, MANAGED_ATTRIBUTES, BaseServer
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.driver import ServerDriver
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.storage.attributes import AttributeKeeper
from easyfl_ext.storage.checkpoints import Checkpoint
from easyfl_ext.storage.files import json_ready
from easyfl_ext.storage.frozen_store import FrozenStore, take_apart
from easyfl_ext.storage.pickling import ObjectPickler, ObjectUnpickler
from easyfl_ext.storage.run_folder import RunFolder, config_digest
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.storage.vetting import vet_states
from easyfl_ext.training.numerics import local_device
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights.frozen import FrozenReference, ShiftLog
from easyfl_ext.weights.named import ModelCopier, frozen_tensors, load_exactly, share_weights, structure

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, plan: RunPlan, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self.plan, self.folder, self.scoreboard = plan, folder, Scoreboard()
        conf, data = plan.conf, plan.data
        # Built-in classes never unpickle.
        if checkpoint is not None and plan.has_own_classes and not folder.is_trusted:
            _vet(checkpoint, folder)
        #: Whether the scoreboard's last figures are those of the model as it is now.
        self.is_evaluated = False
        budget, warn_once = int(conf.execution.state_memory_mb * 2**20), functools.cache(logger.warning)
        self.states = StateStore(folder.states, budget, checkpoint.states if checkpoint else None)
        device = local_device(conf.device)
        self.transport = plan.sites or build_simulation(plan, self.states, warn_once)
        with seeded(conf.seed, "server"):
            self.server = server = _build_server(plan)
        if "round_metrics" not in vars(server):
            raise ConfigError(
                f"{type(server).__name__}.__init__ must call super().__init__(conf, test_data, val_data)."
            )
        self.driver = driver = ServerDriver(server)
        self.federation = federation = RunContext(
            transport=self.transport,
            client_class=plan.client_class,
            objective=plan.objective,
            seed=conf.seed,
            device=device,
            server_device=server_device(type(server), device),
            own_splits=frozenset(split for split in ("test", "val") if getattr(data, split) is not None),
            evaluate=self.transport.evaluate,
            current_download=driver.download,
            start_parts=functools.partial(plan.load_starting_weights, only_by_part=True),
            secret=folder.secret,
            warn_once=warn_once,
            combination=plan.combination,
            waived=_waived(type(server)),
            frozen=plan.frozen,
        )
        for need, who in vars(server).pop(EARLY_NEEDS, {}).items():
            federation.require(need, who)
        references: Tree = {"conf": server.conf, "test_data": data.test, "val_data": data.val, "federation": federation}
        references |= {"clients": federation.clients, "objective": plan.objective}
        self._keeper = AttributeKeeper(server, "the server", MANAGED_ATTRIBUTES, references, plan.frozen)
        # What cannot be saved is named now, and not by the first checkpoint.
        self._keeper.save(None, {})
        driver.federation, driver.clients, driver.features = federation, federation.clients, plan.features
        for feature in plan.features:
            feature.driver = driver
        if checkpoint is None:
            driver.model = self._on_server(plan.model)
        else:
            self._restore(checkpoint)

    def running(self) -> AbstractContextManager[None]:
        """For the rounds: a simulation has its workers meanwhile."""
        if not isinstance(self.transport, Simulation):
            return nullcontext()
        return self.transport.running_on(build_backend(self.plan, self.transport.runtime))

    def start_features(self) -> Schedule:
        """Returns the run's schedule."""
        offers = [feature.start() for feature in self.plan.features]
        return next(filter(None, offers), None) or SynchronousRounds()

    def evaluate(self) -> None:
        self.driver.evaluate()
        for feature in self.plan.features:
            feature.after_test()

    def client_model(self, cid: str) -> nn.Module:
        """The global model with a client's personal parts, on the CPU."""
        # A real site's folder has no server's state, and its model is already the one that this client was sent.
        is_site = SITE_KEY in self.folder.read_json(self.folder.manifest)
        return self.federation.transport.client_model(self.driver.download([] if is_site else [cid]), cid).cpu().eval()

    def checkpoint(self, log_sizes: dict[str, int]) -> Checkpoint:
        server, model = self.server, self.driver.model
        self._refer_to(model)
        facts = {
            **self._made_under,
            "scoreboard": asdict(self.scoreboard),
            "is_evaluated": self.is_evaluated,
            "summary": json_ready(server.summary),
            "server": bytes(self._keeper.save(model, {}) or b""),
            "selected": list(map(cid_of, self.driver.selected)),
            "client_figures": self.driver.client_figures,
            "schedule": self.federation.schedule_state,
        }
        if memory := self.transport.remember(self.scoreboard.rounds):
            facts["transport"] = memory
        if self.driver.test_details:
            facts["test_details"] = self.driver.test_details
        if self.federation.shifts.shifts:
            facts["shifts"] = asdict(self.federation.shifts)
        if self.federation.clients.is_changed:
            facts["listed_clients"] = list(map(cid_of, self.federation.clients))
        if self.driver.clients is not self.federation.clients:
            facts["server_clients"] = list(map(cid_of, self.driver.clients))
        if not is_built_in(type(server)):
            given = flatten(_server_config(self.plan))
            now = flatten(as_tree(server.conf))
            facts["config_changes"] = {
                key: value for key, value in now.items() if key not in given or given[key] != value
            }
            if structure(model) != structure(self.plan.model):
                file = io.BytesIO()
                ObjectPickler(file, frozen=self.plan.frozen).dump(model)
                facts["pickled_model"] = file.getvalue()
        weights, digests, pieces = take_apart(model, self.plan.frozen)
        initial = self.plan.frozen.initial
        return Checkpoint(self.scoreboard.rounds, weights, facts, log_sizes, {}, digests, initial, pieces)

    @cached_property
    def _made_under(self) -> Tree:
        return {"config": config_digest(self.folder.written_configs()[-1]), "stop": as_tree(self.plan.conf.stop)}

    def _restore(self, checkpoint: Checkpoint) -> None:
        server, facts, is_own = self.server, checkpoint.facts, not is_built_in(type(self.server))
        self.scoreboard = Scoreboard(**facts["scoreboard"])
        self.is_evaluated = facts.get("is_evaluated", self.scoreboard.ended_under is not None)
        self.federation.shifts = ShiftLog(**facts.get("shifts", {}))
        frozen, store = self.plan.frozen, FrozenStore(self.folder)
        if checkpoint.initial is not None:
            self._restore_initial(checkpoint.initial, store)
        if "pickled_model" in facts:
            if not is_own:
                raise StateError("This run's model was changed by a server of the user's own. Register it first.")
            model = ObjectUnpickler(facts["pickled_model"], frozen).load()
        else:
            model = type(server).restore_architecture(ModelCopier(self.plan.model).copy(), facts["summary"])
        load_exactly(model.cpu(), checkpoint.weights | store.weights(checkpoint.frozen, frozen))
        self.driver.model = model if self.federation.server_device == "cpu" else self._on_server(model)
        self._refer_to(self.driver.model)
        self._keeper.restore(facts["server"], self.driver.model, self.federation.device, may_unpickle=is_own)
        if self.federation.server_device != "cpu":
            self._move_server_state(self.federation.server_device)
        for key, value in facts.get("config_changes", {}).items():
            OmegaConf.update(server.conf, key, value)
        self.driver.current_round, self.driver.client_figures = checkpoint.rounds - 1, facts["client_figures"]
        server.selected_clients = [ClientHandle(self.federation, cid) for cid in facts["selected"]]
        self.driver.test_details = facts.get("test_details", {})
        self.federation.schedule_state = facts.get("schedule", {})
        self.transport.recall(facts.get("transport", {}))
        if "listed_clients" in facts:
            self.federation.clients[:] = facts["listed_clients"]
        if "server_clients" in facts:
            self.driver.clients = [ClientHandle(self.federation, cid) for cid in facts["server_clients"]]

    def _restore_initial(self, initial: dict[str, str], store: FrozenStore) -> None:
        """The stored frozen weights take the place of those that the model was built with, where they differ."""
        frozen, model = self.plan.frozen, self.plan.model
        frozen.restore(initial, store.read)
        stored = {name: frozen.build(FrozenReference((digest,))) for name, digest in initial.items()}
        built = frozen_tensors(model)
        share_weights(
            model, {name: own for name, own in stored.items() if name in built and built[name].shape == own.shape}
        )

    def _on_server(self, model: nn.Module) -> nn.Module:
        return ModelCopier(model).copy(self.federation.server_device, copy_frozen=self.plan.frozen.placed)

    def _move_server_state(self, device: str) -> None:
        """A checkpoint may come from a run whose server computed on the CPU."""
        for name, value in vars(self.server).items():
            if name not in MANAGED_ATTRIBUTES:
                _move_entries(value, device)

    def _refer_to(self, model: nn.Module) -> None:
        """An attribute that is the global model, or a part of it, is so again after a resume, and not a copy."""
        references = self._keeper.references
        for name in [name for name in references if name.startswith("model.")]:
            del references[name]
        parts = [*model.named_modules(prefix="model"), *model.named_parameters(prefix="model")]
        references.update([*parts, *model.named_buffers(prefix="model")])


def _waived(server_class: type[BaseServer]) -> frozenset[Need]:
    if predates(3):  # The run has begun without these guards.
        return LOGGING | {Need.COHORT}
    return LOGGING if server_class.only_logs else frozenset()


def _vet(checkpoint: Checkpoint, folder: RunFolder) -> None:
    """The clients' states too, although each is read only at its client's next turn."""
    clients = ((f"client '{cid}'", place.read(folder.states)) for cid, place in checkpoint.states.items())
    states = itertools.chain([("the server", checkpoint.facts["server"])], clients)
    vet_states(states, checkpoint.facts.get("pickled_model", b""))


def _server_config(plan: RunPlan) -> Tree:
    tree = as_tree(plan.conf)
    return tree if is_built_in(plan.server_class) else with_easyfl_keys(tree)


def _build_server(plan: RunPlan) -> BaseServer:
    cls, data = plan.server_class, plan.data
    # Its own config: a server may change it, as EasyFL's do to schedule a rate.
    conf = as_config(_server_config(plan))
    try:
        # EasyFL passes the data by keyword, so its servers often take (conf, **kwargs).
        inspect.signature(cls).bind(conf, test_data=data.test, val_data=data.val)
    except TypeError:
        try:
            inspect.signature(cls).bind(conf, data.test, data.val)
        except TypeError:
            raise ConfigError(
                f"{cls.__name__}.__init__ must take (conf, test_data=None, val_data=None), or (conf, **kwargs). "
                "Settings of your own go in the config."
            ) from None
        return cls(conf, data.test, data.val)
    return cls(conf, test_data=data.test, val_data=data.val)


def _move_entries(value: object, device: str) -> None:
    if not isinstance(value, dict):
        return
    for key, entry in value.items():
        if type(entry) is Tensor:
            value[key] = entry.to(device)
        else:
            _move_entries(entry, device)

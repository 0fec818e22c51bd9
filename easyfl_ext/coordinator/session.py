"""A server with its clients' states: built fresh, saved to a checkpoint, or restored from one."""

import inspect
import io
import pickle
from dataclasses import asdict
from functools import cached_property
from typing import Any

from omegaconf import OmegaConf
from torch import Tensor, nn

from easyfl_ext.client.context import Site
from easyfl_ext.client.guard import blame
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import flatten
from easyfl_ext.coordinator.assembly import Assembly
from easyfl_ext.coordinator.placement import server_device
from easyfl_ext.coordinator.scoreboard import Scoreboard
from easyfl_ext.errors import ConfigError, EasyFLError, StateError, TrainingError
from easyfl_ext.execution.backend import InlineBackend
from easyfl_ext.models.weights import ModelStamp, Weights, load_weights, named_tensors, structure
from easyfl_ext.registry import is_built_in
from easyfl_ext.scope import TurnScope
from easyfl_ext.seeding import seed_globals, seeded
from easyfl_ext.server.base import MANAGED_ATTRIBUTES, BaseServer
from easyfl_ext.server.federation import Federation
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.storage.attributes import AttributeKeeper
from easyfl_ext.storage.checkpoints import Checkpoint
from easyfl_ext.storage.files import json_ready
from easyfl_ext.storage.pickling import ObjectPickler
from easyfl_ext.storage.run_folder import RunFolder, config_digest
from easyfl_ext.storage.state_store import StateStore


class Session:
    def __init__(self, assembly: Assembly, site: Site, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self.assembly, self.folder, self.scoreboard = assembly, folder, Scoreboard()
        conf, data = assembly.conf, assembly.data
        #: Whether the scoreboard's last figures are those of the model as it is now.
        self.is_evaluated = False
        budget = int(conf.execution.state_memory_mb * 2**20)
        store = StateStore(folder.states, budget, checkpoint.states if checkpoint else None)
        trial_batch = assembly.batch if conf.execution.batched else None
        self.federation = federation = Federation(site, store, InlineBackend(site), trial_batch)
        with seeded(conf.seed, "server"):
            self.server = server = _build_server(assembly)
        if "_heat_maps" not in vars(server):
            raise ConfigError(
                f"{type(server).__name__}.__init__ must call super().__init__(conf, test_data, val_data)."
            )
        federation.server_device = server_device(type(server), site.device)
        references = {"conf": server.conf, "test_data": data.test, "val_data": data.val, "federation": federation}
        references |= {"clients": federation.clients, "objective": assembly.objective}
        self._keeper = AttributeKeeper(server, "the server", MANAGED_ATTRIBUTES, references)
        # What cannot be saved is named now, and not by the first checkpoint.
        self._keeper.save(None, {})
        server._federation, server._clients = federation, federation.clients
        server._model = ModelStamp(assembly.model).copy(federation.server_device)
        federation.current_dispatch, federation.secret = server._dispatch, folder.secret
        if checkpoint is not None:
            self._restore(checkpoint)

    def run_stage(self, name: str, *arguments: Any) -> Any:
        # An address for each stage, so that what one draws, or whether it ran, changes no other.
        address = (self.assembly.conf.seed, self.server._current_round, "server", name)
        seed_globals(*address)
        try:
            with TurnScope(address).entered():
                return getattr(self.server, name)(*arguments)
        except Exception as error:
            if not isinstance(error, EasyFLError):
                raise blame(error, "The server", self.server._current_round, name, TrainingError) from error
            raise

    def run_evaluation(self) -> None:
        for stage in ("pre_test", "test", "post_test"):
            self.run_stage(stage)

    def checkpoint(self, log_sizes: dict[str, int]) -> Checkpoint:
        server, model = self.server, self.server._model
        self._refer_to(model)
        facts = {
            **self._made_under,
            "scoreboard": asdict(self.scoreboard),
            "is_evaluated": self.is_evaluated,
            "summary": json_ready(server.summary),
            "server": bytes(self._keeper.save(model, {}) or b""),
            "selected": list(map(cid_of, server.selected_clients)),
            "client_figures": server._client_figures,
        }
        if self.federation.clients.is_changed:
            facts["listed_clients"] = list(map(cid_of, self.federation.clients))
        if server._clients is not self.federation.clients:
            facts["server_clients"] = list(map(cid_of, server._clients))
        if not is_built_in(type(server)):
            given = flatten(as_tree(self.assembly.conf))
            now = flatten(as_tree(server.conf))
            facts["config_changes"] = {
                key: value for key, value in now.items() if key not in given or given[key] != value
            }
            if structure(model) != structure(self.assembly.model):
                file = io.BytesIO()
                ObjectPickler(file).dump(model)
                facts["pickled_model"] = file.getvalue()
        return Checkpoint(self.scoreboard.rounds, named_tensors(model), facts, log_sizes)

    @cached_property
    def _made_under(self) -> dict[str, Any]:
        return {"config": config_digest(self.folder.written_configs()[-1]), "stop": as_tree(self.assembly.conf.stop)}

    def _restore(self, checkpoint: Checkpoint) -> None:
        server, facts, is_own = self.server, checkpoint.facts, not is_built_in(type(self.server))
        self.scoreboard = Scoreboard(**facts["scoreboard"])
        self.is_evaluated = facts.get("is_evaluated", self.scoreboard.ended_under is not None)
        if "pickled_model" in facts:
            if not is_own:
                raise StateError("This run's model was changed by a server of the user's own. Register it first.")
            server._model = pickle.loads(facts["pickled_model"])
        else:
            server._model = type(server).restore_architecture(server._model, facts["summary"])
        load_exactly(server._model.to(self.federation.server_device), checkpoint.weights)
        self._refer_to(server._model)
        self._keeper.restore(facts["server"], server._model, self.federation.site.device, may_unpickle=is_own)
        if self.federation.server_device != "cpu":
            self._move_server_state(self.federation.server_device)
        for key, value in facts.get("config_changes", {}).items():
            OmegaConf.update(server.conf, key, value)
        server._current_round, server._client_figures = checkpoint.rounds - 1, facts["client_figures"]
        server.selected_clients = [ClientHandle(self.federation, cid) for cid in facts["selected"]]
        if "listed_clients" in facts:
            self.federation.clients[:] = facts["listed_clients"]
        if "server_clients" in facts:
            server._clients = [ClientHandle(self.federation, cid) for cid in facts["server_clients"]]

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


def _build_server(assembly: Assembly) -> BaseServer:
    cls, data = assembly.server_class, assembly.data
    # Its own config: a server may change it, as EasyFL's do to schedule a rate.
    conf = OmegaConf.create(as_tree(assembly.conf))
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


def _move_entries(value: Any, device: str) -> None:
    for key, entry in value.items() if isinstance(value, dict) else ():
        if type(entry) is Tensor:
            value[key] = entry.to(device)
        else:
            _move_entries(entry, device)


def load_exactly(model: nn.Module, weights: Weights) -> None:
    """Load stored weights, which must be the model's, all of them."""
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer) and name in weights:
            tensor.materialize(weights[name].shape)
    shapes, stored = (
        {name: tuple(value.shape) for name, value in side.items()} for side in (named_tensors(model), weights)
    )
    for name in {**stored, **shapes}:
        if shapes.get(name) != stored.get(name):
            raise ConfigError(
                f"The model is not the one that the run stored: '{name}' is {shapes.get(name, 'absent')} here and "
                f"{stored.get(name, 'absent')} there. Register, or pass, the model that the run used."
            )
    load_weights(model, weights)

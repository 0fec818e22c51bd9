"""A finished run's global and personal models. The run's data is loaded only for a client that needs it."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NoReturn, cast

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.client.turn import Turn
from easyfl_ext.config.settings import as_settings
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.result import stored_model
from easyfl_ext.coordinator.runs import open_session
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.errors import ConfigError, DataError, EasyFLError, StorageError, suggest
from easyfl_ext.inspection import lacks_consent, overrides
from easyfl_ext.messages import Instruction
from easyfl_ext.planning.choices import choose_classes
from easyfl_ext.planning.site_part import SERVER_KEY, SitePart
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.server.base import BaseServer, personalizes
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.state_store import Location, StateStore
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.calling import Call
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout

logger = logging.getLogger(__name__)
#: The hooks that lead from the global model to a client's personal one.
_RECEIVING_HOOKS = ("shape_local_parts", "download", "decompression", "personalize")


def finished_run(run_dir: str | os.PathLike[str], trust: bool = False) -> RunFolder:
    """Open a run whose saved model, clients' states and figures all belong to the same round."""
    folder = RunFolder.existing(run_dir, trust)
    if folder.read_summary()["status"] != "finished":
        raise StorageError(f"{folder.path} has not finished. Finish it first: easyfl-ext resume {folder.path}")
    return folder


def _not_loaded(*_: object) -> NoReturn:
    raise DataError("The run's data and its server's broadcast are not loaded.")


class _NoData(FederatedDataset):
    users = property(_not_loaded)

    def samples(self, cid: str | None = None) -> NoReturn:
        _not_loaded()


class _NoBroadcast(Mapping[str, object]):
    __getitem__ = __iter__ = __len__ = _not_loaded


class SavedModels:
    """`shared` is the global model, or None where clients keep parts of it, which leaves those parts untrained."""

    def __init__(self, folder: RunFolder, conf: DictConfig, changes: Source) -> None:
        self._folder, self._conf, self._changes = folder, conf, changes
        manifest = folder.read_json(folder.manifest)
        resuming.check_registrations(conf, manifest, needs_data=False)
        #: It has no tasks, and only finds the answers in a model's output.
        self.objective = Objective({}, items=manifest.get("answer_items", {}), call=Call(for_gpu=conf.device != "cpu"))
        client_class, server_class = choose_classes(conf)
        self._client_class = client_class
        self._is_from_server = bool(overrides(server_class, BaseServer, "weights_for_client"))
        model, client_conf = stored_model(folder), BaseServer(conf).client_config()
        layout = Layout.of(model, client_class.local_keys(model, as_settings(client_conf)))
        self._download = ReceivedModel(
            Instruction("test", 0, {}, layout, client_conf, cast(Tree, _NoBroadcast())), model
        )
        self.shared = None if layout.local else model
        self.has_personal = bool(layout.local) or personalizes(client_class, server_class)
        self._share = SitePart.stored_in(manifest)
        if self.has_personal and SERVER_KEY in manifest:
            if self.shared is None:
                raise ConfigError("This run has only personal models, which are at its sites. Use a site's run folder.")
            logger.info("The personal models are at the run's sites, so only the global one is here.")
            self.has_personal = False

    def own_client(self) -> str:
        """In a real site's folder, the client that it is, if that has a personal model."""
        return self._share.client if self._share and self.personal(self._share.client) is not None else ""

    def personal(self, cid: str) -> nn.Module | None:
        """The model that the run evaluated for this client, or None if the client has none."""
        if not self.has_personal:
            return None
        cls = self._client_class
        if not (
            self._is_from_server or cls.personalizes_from_run or lacks_consent(cls, "standard_steps", _RECEIVING_HOOKS)
        ):
            # A client that asks for more than its state, or whose state has to be vetted, gets the whole run.
            with suppress(EasyFLError):
                return self._from_state(cid)
        train = self._session.plan.data.train
        # Parts that never train, as under a frozen head, leave no state, and `personalize` may tune them.
        needs_no_state = self.shared is not None or cls.personalizes_from_run
        is_known = cid in self._states or (needs_no_state and train.has_client(cid))
        return self._session.client_model(cid) if is_known else None

    def _from_state(self, cid: str) -> nn.Module | None:
        if cid not in self._states:
            return None
        turn = Turn(self._runtime, self._download, cid, self._states[cid], is_visit=True)
        with preserved_streams(), turn.active():
            return turn.receive(personal=True).eval()

    def suggest(self, cid: str) -> str:
        """A sentence on the clients that have trained, for one that has no personal model."""
        return suggest(cid, list(self._states)[:1000])

    @cached_property
    def _states(self) -> Mapping[str, Location]:
        return CheckpointShelf(self._folder).final().states

    @cached_property
    def _session(self) -> Session:
        return open_session(self._folder, self._changes)

    @cached_property
    def _runtime(self) -> ClientRuntime:
        states, model = StateStore(self._folder.states, 0, self._states), self._download.model
        return ClientRuntime(
            client_class=self._client_class,
            data=DataBundle(_NoData(), _NoData()),
            objective=Objective({}),
            seed=self._conf.seed,
            device="cpu",
            states=states,
            build_model=lambda _: model,
        )

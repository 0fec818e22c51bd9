"""A finished run's global and personal models. For built-in clients they need none of the run's data."""

from collections.abc import Mapping
from functools import cached_property

import torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.context import Dispatch, Site
from easyfl_ext.client.turn import Turn
from easyfl_ext.config.settings import as_settings
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.choices import choose_classes
from easyfl_ext.coordinator.result import load_model
from easyfl_ext.coordinator.runs import open_session
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.models.weights import Layout
from easyfl_ext.registry import is_built_in, overrides
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.server.base import BaseServer
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.state_store import Location
from easyfl_ext.tasks import Objective


class SavedModels:
    """`shared` is the global model, or None where clients keep parts of it, which leaves those parts untrained."""

    def __init__(self, folder: RunFolder, conf: DictConfig, changes: Source) -> None:
        self._folder, self._conf, self._changes = folder, conf, changes
        resuming.check_registrations(conf, folder.read_json(folder.manifest))
        self._client_class = client_class = choose_classes(conf)[0]
        model, client_conf = load_model(folder.path), BaseServer(conf).client_config()
        layout = Layout.of(model, client_class.local_keys(model, as_settings(client_conf)))
        self._dispatch = Dispatch(0, model, layout, client_conf)
        self.shared = None if layout.local else model
        self.has_personal = bool(layout.local or overrides(client_class, BaseClient, "personalize"))

    def personal(self, cid: str) -> nn.Module | None:
        """The model that the run evaluated for this client, or None if the client has none."""
        if not self.has_personal:
            return None
        if not is_built_in(self._client_class):
            # A user's own client may personalise on its training rows, so it gets the whole run.
            train = self._session.assembly.data.train
            is_known = cid in self._states if self.shared is None else train.has_client(cid)
            return self._session.federation.client_model(cid).cpu().eval() if is_known else None
        if cid not in self._states:
            return None
        turn = Turn(self._site, self._dispatch, cid, self._states[cid], "visit")
        with preserved_streams(), turn.active():
            return turn.receive("client_test", personal=True).eval()

    @cached_property
    def _states(self) -> Mapping[str, Location]:
        return CheckpointShelf(self._folder).final().states

    @cached_property
    def _session(self) -> Session:
        return open_session(self._folder, self._changes)

    @cached_property
    def _site(self) -> Site:
        no_data = DataBundle(IndexedDataset(TensorSamples(torch.empty(0), {})))
        return Site(self._client_class, no_data, Objective({}), self._conf.seed, "cpu", self._folder.states)

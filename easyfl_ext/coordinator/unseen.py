"""Tests a run's model at the clients that `data.unseen_clients` keeps out of its training."""

import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

from omegaconf import DictConfig

from easyfl_ext.conflicts import Setting, Trait, in_use
from easyfl_ext.coordinator.placement import build_runtime
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.unseen import is_asked_for
from easyfl_ext.planning.encoded import with_features
from easyfl_ext.planning.plan import Feature
from easyfl_ext.server import evaluation
from easyfl_ext.server.base import BaseServer
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.tasks.details import add_details
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.transport.single_uploads import SingleUploads


class UnseenClients(Feature):
    """Each test meets them anew, so they have no state to save, and nothing of theirs reaches the run."""

    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        return is_asked_for(conf)

    def traits(self) -> dict[Trait, str]:
        return in_use({Setting.UNSEEN_CLIENTS: True})

    def outline(self) -> str:
        return f"Unseen: {len(self._tested.users):,} clients, with {self._tested.size():,} test samples"

    @property
    def _tested(self) -> FederatedDataset:
        return cast(FederatedDataset, self.plan.data.unseen_test)

    @cached_property
    def _data(self) -> DataBundle:
        """Kept, so that a frozen encoder sees their images once."""
        data, test = self.plan.data, self._tested
        theirs = replace(data, train=data.unseen_train or test, test=test, client_test=test, val=None)
        return with_features(theirs, self.plan)

    def after_test(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            states = StateStore(Path(folder), int(self.conf.execution.state_memory_mb * 2**20))
            runtime = build_runtime(replace(self.plan, data=self._data, features=()), states)
            clients = Simulation(runtime, None, self.driver.federation.warn_once)
            try:
                if not self.driver.server.has_local_parts():
                    self._test(clients, "unseen", personal=False)
                if self._data.unseen_train is not None:
                    self._adapt(clients)
                    self._test(clients, "unseen/personal", personal=True)
            finally:
                runtime.release()

    def _adapt(self, clients: Simulation) -> None:
        """Turns from the global model, whose uploads are dropped. They take the rates of a run that is as long."""
        turns, cids = self.conf.data.unseen_turns, clients.clients("train")
        for turn in range(turns):
            download = self.driver.download(action="train", step=turn + 1)
            download.instruction.conf.update(round_id=turn, rounds=turns)
            for chunk in clients.train(download, cids, SingleUploads(), 1):
                for reply in chunk.replies:
                    if reply.status == "done":
                        clients.commit(reply.cid)

    def _test(self, clients: Simulation, prefix: str, personal: bool) -> None:
        cids = [cid for cid in self._tested.users if self._tested.size(cid)]
        replies = clients.test(self.driver.download(personal=personal), cids, 1)
        figures = evaluation.combine(replies, self.plan.objective, self.conf.test_method)
        self.driver.client_figures[prefix] = figures.by_client
        if figures.pooled:
            add_details(self.driver.test_details, figures.pooled, self.plan.objective, figures.overall, prefix)
        for tag, value in figures.overall.items():
            self.driver.server.track(f"{prefix}/{tag}", value)

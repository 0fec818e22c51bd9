"""What these algorithms share: a client that sends sums over all its rows, and a server that needs every client's."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.algorithms.statistics.model import LinearModel
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.datasets import IndexedDataset
from easyfl_ext.errors import ConfigError, DataError, TrainingError
from easyfl_ext.needs import Need
from easyfl_ext.server import BaseServer
from easyfl_ext.tracking import study_text
from easyfl_ext.types import CPU, Device, Tree
from easyfl_ext.weights import Weights


class SumsClient(BaseClient):
    needs = (Need.EXTRAS, Need.NO_UPDATES, Need.EXACT_SUMS)
    unused_hooks = (
        *("pretrain_setup", "load_loader", "load_optimizer", "scheduled_rate", "run_epochs"),
        *("compute_loss", "penalty", "pre_step", "post_step"),
    )
    self_contained = True

    @property
    def altered(self) -> frozenset[str]:
        """The columns in which this site has replaced rare values, so that their sums would be wrong."""
        return cast(IndexedDataset, self.train_data).altered

    def train(self, conf: Settings, device: Device = CPU) -> None:
        samples, model = self.train_data.samples(self.cid), cast(LinearModel, self.model)
        if model.target.name in self.altered:
            raise DataError(
                f"Fewer than site.min_count rows here have some value of the target '{model.target.name}', and without "
                "them the result would not be that of all rows. Join rare classes in data.positive, or lower that key."
            )
        x, y = cast(tuple[Tensor, Tensor], samples.fetch(torch.arange(len(samples))))
        self.extras.update(self.sums(model, x.cpu(), model.read_target(y.cpu())), clients=1)

    def sums(self, model: LinearModel, x: Tensor, y: Tensor) -> Tree:
        """This round's answer to `received`."""
        raise NotImplementedError


class SumsServer(BaseServer):
    needs = (Need.EXACT_SUMS,)
    self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        if not isinstance(model, LinearModel):
            raise ConfigError(f"{conf.algorithm} has a model of its own. Set model=glm.")
        if conf.data.group_column.lower() not in ("", "none"):
            raise ConfigError(
                f"The counts and intervals of {conf.algorithm} take each row for a patient, and data.group_column says "
                "that one has several. Give it a table with one row for each patient."
            )

    @classmethod
    def describe(cls, summary: Mapping[str, Any]) -> str:
        return study_text(summary)

    @property
    def model(self) -> LinearModel:
        return cast(LinearModel, self._model)

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        transport = self._federation.transport
        if extras.get("clients") != sum(transport.size(cid, "train") > 0 for cid in transport.clients("train")):
            raise TrainingError(f"A client's sums are missing, and {self.conf.algorithm} needs all. See the log.")
        if self.advance(extras):
            self.stop()
        elif self._current_round + 1 >= self.conf.server.rounds:
            rounds = self.conf.server.rounds
            raise TrainingError(f"{self.conf.algorithm} has no result after {rounds} rounds. Raise server.rounds.")

    def holds_out(self) -> bool:
        """Whether the run keeps rows out of training, and so out of the sums."""
        data = self.conf.data
        is_split = self.val_data is not None or len(self._federation.transport.clients("client_test")) > 0
        return is_split or self.test_data is not None or data.data_amount < 1 or bool(data.unseen_clients)

    def advance(self, sums: Tree) -> bool:
        """Take in a round's sums, and put the next question into `broadcast`. Returns whether the result is there."""
        raise NotImplementedError


def unusual_rows(values: Tensor) -> int:
    """On how many rows a sum of these values rests: where most are equal, only on the others."""
    most = int(values.unique(return_counts=True)[1].max()) if len(values) else 0
    return len(values) - most if 2 * most > len(values) else len(values)


def are_few(counts: Tensor, least: int) -> bool:
    """Whether any of them is above zero and below `least`."""
    return bool(((counts > 0) & (counts < least)).any())

"""The client: noisy, projected steps on the shared table and on its own rows of the private one."""

import copy
import itertools
from typing import Any, cast

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.sgdmf.dataset import ITEM, OWNED_COLUMN, USER, RatingsDataset
from easyfl_ext.algorithms.sgdmf.draws import SecretDraws
from easyfl_ext.algorithms.sgdmf.gradients import Rated
from easyfl_ext.algorithms.sgdmf.model import MatrixFactorization, project
from easyfl_ext.algorithms.sgdmf.options import is_per_user
from easyfl_ext.algorithms.sgdmf.steps import Steps
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.training import turn_scope
from easyfl_ext.types import CPU, Device


class SGDMFClient(BaseClient):
    """Keeps its rows of the private table in `own_rows`, outside the model that it uploads.

    With `local_keys` every client would save the whole table. This way all of them together save one.
    """

    standard_steps = self_contained = True
    unused_hooks = (
        *("pretrain_setup", "load_loader", "load_optimizer", "run_epochs"),
        *("compute_loss", "penalty", "pre_step", "post_step"),
    )
    train_data: RatingsDataset
    model: MatrixFactorization

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own_rows: Tensor | None = None

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        if not isinstance(model, MatrixFactorization) or type(model).forward is not MatrixFactorization.forward:
            raise ConfigError("SGDMF's gradients are those of the model mf, and of no other. Set model=mf.")
        optimizer = conf.optimizer
        if optimizer.type != "SGD" or optimizer.momentum or optimizer.weight_decay or optimizer.lr_type == "custom":
            raise ConfigError(
                "SGDMF takes plain SGD steps: client.optimizer must have type SGD, momentum 0, weight_decay 0, "
                "and lr_type constant or poly."
            )
        if optimizer.args:
            raise ConfigError("SGDMF takes plain SGD steps of its own. Unset client.optimizer.args.")
        if conf.clip_grad:
            raise ConfigError("SGDMF clips by sgdmf.clip_norm. Unset client.clip_grad.")
        # A frozen table does not travel. In the global model it holds the starting rows for good.
        model.table(OWNED_COLUMN[conf.sgdmf.partition]).requires_grad_(False)

    @torch.no_grad()
    def train(self, conf: Settings, device: Device = CPU) -> None:
        if "key" not in self.received:
            raise ConfigError("SGDMFClient gets its noise level from an SGDMFServer. Use that, or a subclass of it.")
        column, owned = self.train_data.owned_column, self.train_data.owned(self.cid)
        if self.own_rows is None:
            self.own_rows = self.model.table(column)[owned]
        shared = self.model.table(ITEM if column == USER else USER).detach()
        tables = (self.own_rows, shared) if column == USER else (shared, self.own_rows)
        draws = SecretDraws(self.received["key"], self.cid, conf.round_id, shared)
        noise_std, expected_size = self.received["noise_std"], self.received.get("expected_size")
        steps = Steps(tables[USER], tables[ITEM], self._ratings(owned, device), draws, noise_std, expected_size)
        if expected_size or is_per_user(conf.sgdmf):
            # The number of ratings is private, under any server's rule.
            self.aggregation_weight = 1.0
        rate, squared_error, count = self.scheduled_rate(conf), 0.0, 0
        for gradient in itertools.islice(steps.under(conf.sgdmf, conf.batch_size), conf.local_steps):
            for table, change in zip(tables, (gradient.users, gradient.items), strict=True):
                table.sub_(change, alpha=rate)
                project(table, conf.sgdmf.R)
            squared_error += float(gradient.errors.square().sum())
            count += len(gradient.errors)
            self.steps_taken += 1
        if conf.sgdmf.epsilon is None and count:
            self.train_loss = [squared_error / count]

    @torch.no_grad()
    def personalize(self) -> None:
        super().personalize()
        turn_scope().is_untrained = self.own_rows is None
        if self.own_rows is not None:
            self.model.table(self.train_data.owned_column)[self.train_data.owned(self.cid)] = self.own_rows

    def test_local(self) -> None:
        uploaded, self.model = self.model, copy.deepcopy(self.model)
        self.personalize()
        super().test_local()
        self.model = uploaded

    def _ratings(self, owned: Tensor, device: Device) -> Rated:
        """The training ratings, with the owned ids as places in `own_rows`."""
        samples, column = self.train_data.samples(self.cid), self.train_data.owned_column
        places = torch.empty(len(self.train_data.owners), dtype=torch.long)
        places[owned] = torch.arange(len(owned))
        rows = [samples.x[:, USER].long(), samples.x[:, ITEM].long()]
        rows[column] = places.index_select(0, rows[column])
        return Rated(rows[USER].to(device), rows[ITEM].to(device), cast(Tensor, samples.y).to(device))

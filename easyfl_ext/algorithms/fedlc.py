"""FedLC (Zhang et al., 2022, arXiv 2209.00189): a client trains on logit_c - tau n_c^(-1/4), by its class counts."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.tasks import SINGLE, Objective
from easyfl_ext.training import batch_mover, model_output, staged, turn_scope

#: The count of a class that the client lacks.
ABSENT = 1e-8


@dataclass
class FedLcOptions:
    tau: float = option(1.0, at_least=0)


class FedLcClient(BaseClient):
    # Its loss holds the class counts.
    needs = (Need.RAW_DATA, Need.FIXED_ARCHITECTURE)
    transient = ("margins",)
    replayable = standard_steps = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.class_counts: Tensor | None = None
        self.margins: Tensor | None = None

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        _classification()

    def pre_train(self) -> None:
        super().pre_train()
        if self.class_counts is None:
            self.class_counts = self._count_classes()
        margins = self.conf.fedlc.tau * self.class_counts.clamp(min=ABSENT) ** -0.25
        self.margins = staged("fedlc", [margins.to(self.device)])[0]

    def compute_loss(self, batch: Batch) -> Tensor:
        if (margins := self.margins) is None:
            return super().compute_loss(batch)
        objective, plain = _classification(), self.load_loss_fn(self.conf) if self.loss_fn is None else self.loss_fn

        def calibrated(output: object, target: object) -> Tensor:
            logits = cast(Tensor, objective.answer(output))
            return plain((logits.movedim(axis := _class_axis(), -1) - margins).movedim(-1, axis), target)

        self.loss_fn = calibrated
        try:
            return super().compute_loss(batch)
        finally:
            self.loss_fn = plain

    @torch.no_grad()
    def _count_classes(self) -> Tensor:
        objective, counts = _classification(), torch.empty(0)
        for batch in self.train_data.loader(self.conf.test_batch_size, self.cid, shuffle=False):
            if not len(counts):
                logits = objective.answer(model_output(self.model.eval(), batch_mover(self.model, self.device)(batch)))
                self.model.train()
                counts = torch.zeros(cast(Tensor, logits).shape[_class_axis()])
            target = cast(Tensor, batch[1]).cpu()
            is_soft = target.is_floating_point() and target.shape[1:] == counts.shape
            labels = (target.argmax(1) if is_soft else target).flatten().long()
            counts += labels[(labels >= 0) & (labels < len(counts))].bincount(minlength=len(counts))
        return counts


class FedLcServer(BaseServer):
    on_device = self_contained = True

    @classmethod
    def check_batch(cls, model: nn.Module, x: Any, conf: DictConfig) -> None:
        super().check_batch(model, x, conf)
        _classification()


def _classification() -> Objective:
    objective = turn_scope().objective
    if objective is None or objective.is_multi_task or not objective.tasks[SINGLE].classifies:
        raise ConfigError("FedLC shifts the logit of each class, so it needs one task with class labels. Use fedavg.")
    return objective


def _class_axis() -> int:
    return -1 if _classification().tasks[SINGLE].kind == "tokens" else 1


register_algorithm("fedlc", client=FedLcClient, server=FedLcServer, options=FedLcOptions)

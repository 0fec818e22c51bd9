"""Per-FedAvg, first order (Fallah et al., 2020, arXiv 2002.07948): a global model that one local step makes personal.

Steps come in pairs. The first goes to x = w_k - alpha grad L_1(w_k), and the second from w_k along grad L_2(x).
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.checks import require_dense_steps, require_one_phase
from easyfl_ext.algorithms.tuning import fine_tune
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.errors import ConfigError
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training import foreach_copy_, staged, trainable
from easyfl_ext.types import CPU, Device


@dataclass
class PerFedAvgOptions:
    alpha: float = option(0.01, at_least=0)


class PerFedAvgClient(BaseClient):
    """It reads its data twice for each local epoch, and so moves w_k as often as FedAvg does."""

    transient = ("is_adapting", "unadapted")
    needed_hooks = ("run_epochs",)
    personalizes_from_run = replayable = standard_steps = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_adapting = False
        self.unadapted: list[Tensor] = []

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_dense_steps(conf, "Per-FedAvg")
        require_one_phase(cls, conf, "Per-FedAvg")
        if conf.local_steps == 1:
            raise ConfigError("Per-FedAvg's steps come in pairs. Set client.local_steps to an even number.")

    @classmethod
    def run_epochs_calls(cls, conf: Settings) -> list[int]:
        return super().run_epochs_calls(_doubled(conf))

    def personalize(self) -> None:
        super().personalize()
        fine_tune(self, steps=1)

    def train(self, conf: Settings, device: Device = CPU) -> None:
        super().train(_doubled(conf), device)
        if self.is_adapting:
            self._go_back()
        # Mixins such as SCAFFOLD count the steps that moved w_k.
        self.steps_taken //= 2

    def step_kind(self) -> Hashable:
        self.is_adapting = not self.is_adapting
        if self.is_adapting:
            self.unadapted = staged("perfedavg", trainable(self.model))
        return self.is_adapting, super().step_kind()

    @torch.no_grad()
    def pre_step(self) -> None:
        super().pre_step()
        if not self.is_adapting:
            self._go_back()
            return
        for weight in trainable(self.model):
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=self.conf.perfedavg.alpha)
                # The optimiser passes over a parameter without a gradient.
                weight.grad = None

    @torch.no_grad()
    def _go_back(self) -> None:
        foreach_copy_(trainable(self.model), self.unadapted)


def _doubled(conf: Settings) -> Settings:
    return Settings(conf, local_epoch=2 * conf.local_epoch)


register_algorithm("perfedavg", client=PerFedAvgClient, options=PerFedAvgOptions)

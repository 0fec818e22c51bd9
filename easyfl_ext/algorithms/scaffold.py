"""SCAFFOLD (Karimireddy et al., 2020, arXiv 1910.06378), option II: control variates correct each client's drift.

With momentum, which the paper lacks, the number of steps K becomes the distance that momentum makes of them.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from easyfl_ext.algorithms.sgd_steps import effective_steps, require_steady_sgd
from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import Settings, option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


@dataclass
class ScaffoldOptions:
    server_lr: float = option(1.0, above=0)


class ScaffoldClient(BaseClient):
    needs = (Need.EXTRAS, Need.FULL_WIDTH)
    needed_hooks = ("run_epochs", "load_optimizer")
    self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.control: Weights = {}

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_steady_sgd(conf, "SCAFFOLD")

    def penalty(self) -> Penalty:
        shared = self.received.get("control", {})
        return (
            Penalty(linear={name: c.to(self.device) - self.control.get(name, 0) for name, c in shared.items()})
            + super().penalty()
        )

    def post_train(self) -> None:
        super().post_train()
        self.aggregation_weight = 1.0
        if not self.steps_taken:
            return
        optimizer = self.conf.optimizer
        steps = effective_steps(self.steps_taken, optimizer.momentum, optimizer.nesterov)
        distance = self.scheduled_rate(self.conf) * steps
        shared = self.received.get("control", {})
        for name, change in self.parameter_changes().items():
            step = -change / distance - (shared[name].to(self.device) if name in shared else 0)
            self.control[name] = self.control.get(name, 0) + step
            self.extras[name] = step


class ScaffoldServer(BaseServer):
    on_device = self_contained = True

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        control = self.broadcast.setdefault("control", {})
        for name, weight in self.global_parameters().items():
            mean[name] = weight + self.conf.scaffold.server_lr * (mean[name] - weight)
            if name in extras:
                control[name] = control.get(name, 0) + extras[name] / len(self._clients)
        super().apply_update(mean, extras)


register_algorithm("scaffold", client=ScaffoldClient, server=ScaffoldServer, options=ScaffoldOptions)

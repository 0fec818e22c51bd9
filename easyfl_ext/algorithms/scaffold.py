"""SCAFFOLD (Karimireddy et al., 2020, arXiv 1910.06378), option II: control variates correct each client's drift.

With momentum, which the paper lacks, the number of steps K becomes the distance that momentum makes of them.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from easyfl_ext.algorithms.sgd_steps import effective_steps, require_steady_sgd
from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import Settings, option
from easyfl_ext.needs import Need
from easyfl_ext.privacy import predates
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.tasks import decoder_paths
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
    clients_by_task: dict[str, int] | None = None

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        control, holders = self.broadcast.setdefault("control", {}), self._holders()
        for name, weight in self.global_parameters().items():
            mean[name] = weight + self.conf.scaffold.server_lr * (mean[name] - weight)
            if name in extras:
                clients = next((count for path, count in holders.items() if name.startswith(path)), 0)
                control[name] = control.get(name, 0) + extras[name] / (clients or len(self._clients))
        super().apply_update(mean, extras)

    def _holders(self) -> dict[str, int]:
        """By a decoder's path, how many clients have its task. Its control is the mean over them alone."""
        if predates(3) or not (paths := decoder_paths(self._model)):
            return {}
        if self.clients_by_task is None:
            self.clients_by_task = dict(Counter(task for one in self._clients for task in self.client_tasks(one.cid)))
        return {path: self.clients_by_task.get(task, 0) for task, path in paths.items()}


register_algorithm("scaffold", client=ScaffoldClient, server=ScaffoldServer, options=ScaffoldOptions)

"""FedAvgM (Hsu et al., 2019, arXiv 1909.06335): the server applies the mean update with momentum."""

from dataclasses import dataclass
from typing import Any

from easyfl_ext.config import option
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


@dataclass
class FedAvgMOptions:
    server_lr: float = option(1.0, above=0)
    momentum: float = option(0.7, at_least=0, below=1)


class FedAvgMServer(BaseServer):
    on_device = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.velocity: Weights = {}

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        options = self.conf.fedavgm
        for name, weight in self.global_parameters().items():
            self.velocity[name] = options.momentum * self.velocity.get(name, 0) + (mean[name] - weight)
            mean[name] = weight + options.server_lr * self.velocity[name]
        super().apply_update(mean, extras)


register_algorithm("fedavgm", server=FedAvgMServer, options=FedAvgMOptions)

"""FedAdam and FedYogi (Reddi et al., 2021, arXiv 2003.00295, algorithm 2): adaptive steps on the mean update."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.config import option
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


@dataclass
class AdaptiveOptions:
    server_lr: float = option(0.01, above=0)
    beta1: float = option(0.9, at_least=0, below=1)
    beta2: float = option(0.99, at_least=0, below=1)
    tau: float = option(1e-3, above=0)


class FedAdamServer(BaseServer):
    """As in the paper, there is no bias correction, and the second moment starts at tau^2."""

    on_device = self_contained = True
    section = "fedadam"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.first: Weights = {}
        self.second: Weights = {}

    def second_moment(self, old: Tensor, square: Tensor, beta2: float) -> Tensor:
        return beta2 * old + (1 - beta2) * square

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        options = self.conf[self.section]
        for name, weight in self.global_parameters().items():
            update = mean[name] - weight
            self.first[name] = options.beta1 * self.first.get(name, 0) + (1 - options.beta1) * update
            old = self.second[name] if name in self.second else torch.full_like(update, options.tau**2)
            self.second[name] = self.second_moment(old, update.square(), options.beta2)
            mean[name] = weight + options.server_lr * self.first[name] / (self.second[name].sqrt() + options.tau)
        super().apply_update(mean, extras)


class FedYogiServer(FedAdamServer):
    section = "fedyogi"
    self_contained = True

    def second_moment(self, old: Tensor, square: Tensor, beta2: float) -> Tensor:
        return old - (1 - beta2) * square * torch.sign(old - square)


register_algorithm("fedadam", server=FedAdamServer, options=AdaptiveOptions)
register_algorithm("fedyogi", server=FedYogiServer, options=AdaptiveOptions)

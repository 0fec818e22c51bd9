"""q-FedAvg (Li et al., 2020, arXiv 1905.10497): clients weigh by F^q, where F is their loss of the global model.

w += sum(F^q u_k) / sum(F^q (1 + q L |u_k|^2 / F)), with u_k = w_k - w and L = 1 / lr. With momentum, which the paper
lacks, lr is the step that a constant gradient comes to: lr / (1 - momentum).
"""

from dataclasses import dataclass

import torch
from torch import nn

from easyfl_ext.algorithms.sgd_steps import require_steady_sgd
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights

#: Updates are summed in float32, so F^q is held between this and its inverse.
LEAST_WEIGHT = 1e-30


@dataclass
class QFedAvgOptions:
    q: float = option(1.0, at_least=0)


class QFedAvgClient(BaseClient):
    needs = (Need.EXTRAS, Need.RAW_DATA)
    transient = ("starting_loss",)
    needed_hooks = ("load_optimizer",)
    self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_steady_sgd(conf, "q-FedAvg")

    def pre_train(self) -> None:
        super().pre_train()
        self.starting_loss = self.training_loss()

    def post_train(self) -> None:
        super().post_train()
        q, loss = self.conf.qfedavg.q, torch.tensor(self.starting_loss, dtype=torch.float64).clamp(min=0) + 1e-10
        squared_norm = float(nn.utils.get_total_norm(self.parameter_changes().values())) ** 2
        # A rate that a schedule has brought to zero leaves no update either.
        smoothness = squared_norm and (1 - self.conf.optimizer.momentum) / self.scheduled_rate(self.conf)
        self.aggregation_weight = weight = float((loss**q).clamp(LEAST_WEIGHT, 1 / LEAST_WEIGHT))
        self.extras.update(loss_weight=weight, curvature=weight * (1 + q * smoothness * squared_norm / float(loss)))


class QFedAvgServer(BaseServer):
    needs = (Need.PLAIN_MEAN, Need.ONE_GLOBAL_MODEL)
    on_device = self_contained = True

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        gain = float(extras["loss_weight"] / extras["curvature"])
        for name, weight in self.global_parameters().items():
            mean[name] = weight + gain * (mean[name] - weight)
        super().apply_update(mean, extras)


register_algorithm("qfedavg", client=QFedAvgClient, server=QFedAvgServer, options=QFedAvgOptions)

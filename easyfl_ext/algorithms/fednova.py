"""FedNova (Wang et al., 2020, arXiv 2007.07481): w += sum(p_k a_k) * sum(p_k (w_k - w) / a_k).

p_k is a client's share of the samples and a_k its effective number of steps, so none counts more for stepping more.
"""

from torch import nn

from easyfl_ext.algorithms.sgd_steps import effective_steps, require_steady_sgd
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


class FedNovaClient(BaseClient):
    needs = (Need.EXTRAS,)
    needed_hooks = ("run_epochs", "load_optimizer")
    self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_steady_sgd(conf, "FedNova")

    def post_train(self) -> None:
        super().post_train()
        size, optimizer = self.aggregation_weight, self.conf.optimizer
        steps = effective_steps(max(self.steps_taken, 1), optimizer.momentum, optimizer.nesterov)
        self.aggregation_weight = size / steps
        self.extras.update(size=size, size_times_steps=size * steps, size_over_steps=size / steps)


class FedNovaServer(BaseServer):
    needs = (Need.PLAIN_MEAN, Need.ONE_GLOBAL_MODEL)
    on_device = self_contained = True

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        gain = float(extras["size_times_steps"] * extras["size_over_steps"] / extras["size"] ** 2)
        for name, weight in self.global_parameters().items():
            mean[name] = weight + gain * (mean[name] - weight)
        super().apply_update(mean, extras)


register_algorithm("fednova", client=FedNovaClient, server=FedNovaServer)

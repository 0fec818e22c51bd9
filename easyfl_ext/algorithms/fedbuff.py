"""FedBuff (Nguyen et al., 2022, arXiv 2106.06639): after K arrivals, w += server_lr * sum(s(t_k) u_k) / K.

K is `server.clients_per_round`, u_k a client's change of the model that it downloaded, and s(t) = (1 + t)^-exponent.
"""

from dataclasses import dataclass

from omegaconf import DictConfig

from easyfl_ext.config import option
from easyfl_ext.registry import register_algorithm
from easyfl_ext.schedules import AsynchronousServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


@dataclass
class FedBuffOptions:
    concurrency: int | None = option(None, at_least=1)
    server_lr: float = option(1.0, above=0)
    exponent: float = option(0.5, at_least=0)


class FedBuffServer(AsynchronousServer):
    on_device = self_contained = True

    @classmethod
    def concurrency(cls, conf: DictConfig) -> int:
        return conf.fedbuff.concurrency or super().concurrency(conf)

    def staleness_weight(self, staleness: int) -> float:
        return (1 + staleness) ** -self.conf.fedbuff.exponent * super().staleness_weight(staleness)

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        for name, weight in self.global_parameters().items():
            mean[name] = weight + self.conf.fedbuff.server_lr * (mean[name] - weight)
        super().apply_update(mean, extras)


register_algorithm(
    "fedbuff",
    server=FedBuffServer,
    options=FedBuffOptions,
    defaults={"server": {"aggregation_strategy": "equal"}, "clock": {"speeds": "lognormal"}},
)

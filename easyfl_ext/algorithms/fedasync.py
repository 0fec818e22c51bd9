"""FedAsync (Xie et al., 2019, arXiv 1903.03934): on each arrival, w = (1 - a) w + a w_k, with a = alpha * s(t).

The local loss gains mu / 2 * |w_k - w|^2, where w is the model that the client downloaded.
"""

from dataclasses import dataclass

from omegaconf import DictConfig

from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.schedules import AsynchronousServer


@dataclass
class FedAsyncOptions:
    concurrency: int | None = option(None, at_least=1)
    alpha: float = option(0.6, above=0, at_most=1)
    staleness: str = option("polynomial", choices=("constant", "polynomial", "hinge"))
    decay: float = option(0.5, at_least=0)
    hinge: int = option(4, at_least=0)
    mu: float = option(0.01, at_least=0)


class FedAsyncClient(BaseClient):
    self_contained = True

    def penalty(self) -> Penalty:
        return Penalty(proximal=self.conf.fedasync.mu) + super().penalty()


class FedAsyncServer(AsynchronousServer):
    needs = (Need.SINGLE_ARRIVALS,)
    on_device = self_contained = True
    mixes_models = True

    @classmethod
    def concurrency(cls, conf: DictConfig) -> int:
        return conf.fedasync.concurrency or super().concurrency(conf)

    @classmethod
    def buffer_size(cls, conf: DictConfig) -> int:
        return 1

    def staleness_weight(self, staleness: int) -> float:
        options = self.conf.fedasync
        share = {
            "constant": 1.0,
            "polynomial": (1 + staleness) ** -options.decay,
            "hinge": 1 / (options.decay * max(staleness - options.hinge, 0) + 1),
        }[options.staleness]
        return options.alpha * share * super().staleness_weight(staleness)


register_algorithm(
    "fedasync",
    client=FedAsyncClient,
    server=FedAsyncServer,
    options=FedAsyncOptions,
    defaults={"clock": {"speeds": "lognormal"}},
)

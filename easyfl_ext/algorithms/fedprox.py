"""FedProx (Li et al., 2020, arXiv 1812.06127): the local loss gains mu / 2 * |w_k - w|^2."""

from dataclasses import dataclass

from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import option
from easyfl_ext.registry import register_algorithm


@dataclass
class FedProxOptions:
    mu: float = option(0.01, at_least=0)


class FedProxClient(BaseClient):
    self_contained = True

    def penalty(self) -> Penalty:
        return Penalty(proximal=self.conf.fedprox.mu) + super().penalty()


register_algorithm("fedprox", client=FedProxClient, options=FedProxOptions)

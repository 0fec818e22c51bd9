"""FedDyn (Acar et al., 2021, arXiv 2111.04263): a dynamic regulariser aligns local and global minima."""

from dataclasses import dataclass
from typing import Any

from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import DATA_SIZE, BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights


@dataclass
class FedDynOptions:
    alpha: float = option(0.1, above=0)


class FedDynClient(BaseClient):
    """Minimises L(w_k) - <g_k, w_k> + alpha / 2 * |w_k - w|^2."""

    needs = (Need.KEPT_WEIGHTS,)
    self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # -g_k, which is the penalty's linear term as it stands.
        self.drift: Weights = {}

    def penalty(self) -> Penalty:
        return Penalty(proximal=self.conf.feddyn.alpha, linear=self.drift) + super().penalty()

    def post_train(self) -> None:
        super().post_train()
        for name, change in self.parameter_changes().items():
            change.mul_(self.conf.feddyn.alpha)
            self.drift[name] = change.add_(self.drift[name]) if name in self.drift else change
        self.aggregation_weight = 1.0


class FedDynServer(BaseServer):
    needs = (Need.COHORT, Need.SAME_VERSION, Need.ONE_GLOBAL_MODEL)
    on_device = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.h: Weights = {}

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        alpha = self.conf.feddyn.alpha
        share = len(self.get_client_uploads()[DATA_SIZE]) / len(self._clients)
        for name, weight in self.global_parameters().items():
            self.h[name] = self.h.get(name, 0) - alpha * share * (mean[name] - weight)
            mean[name] = mean[name] - self.h[name] / alpha
        super().apply_update(mean, extras)


register_algorithm("feddyn", client=FedDynClient, server=FedDynServer, options=FedDynOptions)

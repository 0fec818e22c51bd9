"""FedExP (Jhunjhunwala et al., 2023, arXiv 2301.09604): the more the clients disagree, the further the server steps.

w += mean(u) max(1, mean(|u_k|^2) / (2 (|mean(u)|^2 + n eps))), with u_k = w_k - w.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from easyfl_ext.config import Settings, option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.training.rates import round_factor
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, difference, load_weights, named_tensors, snapshot


@dataclass
class FedExpOptions:
    eps: float = option(1e-3, above=0)
    average: bool = True


class FedExpServer(BaseServer):
    """Long steps make w swing, so between rounds the global model is the mean of the last two."""

    needs = (Need.UNCLIPPED_UPLOADS, Need.ONE_GLOBAL_MODEL, Need.FIXED_ARCHITECTURE)

    # The norms must be of what arrived, after any codec.
    keep_uploads = on_device = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # What clients go on from: during a round, the parameters that it began with.
        self.latest: Weights = {}

    def pre_train(self) -> None:
        load_weights(self._model, self.latest)
        super().pre_train()
        self.latest = snapshot(self._model, self.global_parameters()) if self.conf.fedexp.average else {}

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        cohort, start = self._uploads(), self.global_parameters()
        norms = {cid: _squared_distance(named_tensors(model), start) for cid, model in cohort.models.items()}
        spread = sum(cohort.weights[cid] * norm for cid, norm in norms.items()) / (sum(cohort.weights.values()) or 1)
        decay = round_factor(Settings(self.client_config(), optimizer=self.conf.client.optimizer))
        agreement = 2 * (_squared_distance(mean, start) + len(norms) * self.conf.fedexp.eps * decay**2)
        step = max(1.0, spread / agreement) if agreement else 1.0
        self.track("server_lr", step)
        for name, weight in start.items():
            mean[name] = mean[name] + (step - 1) * (mean[name] - weight)
        super().apply_update(mean, extras)

    def post_train(self) -> None:
        super().post_train()
        if self.latest:
            before, self.latest = self.latest, snapshot(self._model, self.global_parameters())
            load_weights(self._model, {name: (old + self.latest[name]) / 2 for name, old in before.items()})


def _squared_distance(weights: Weights, start: Weights) -> float:
    return float(nn.utils.get_total_norm([difference(weights[name], old) for name, old in start.items()])) ** 2


register_algorithm("fedexp", server=FedExpServer, options=FedExpOptions)

"""LG-FedAvg (Liang et al., 2020, arXiv 2001.01523): the whole model trains, and only its last layers are averaged."""

from dataclasses import dataclass

from torch import nn

from easyfl_ext.algorithms.heads import head_keys
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm


@dataclass
class LgFedAvgOptions:
    global_param: list[str] | None = None


class LgFedAvgClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    self_contained = True

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        shared = set(head_keys(model, conf.lgfedavg.global_param, "lgfedavg", "global_param"))
        return [*super().local_keys(model, conf), *(key for key in model.state_dict() if key not in shared)]


register_algorithm(
    "lgfedavg", client=LgFedAvgClient, options=LgFedAvgOptions, defaults={"server.aggregation_strategy": "equal"}
)

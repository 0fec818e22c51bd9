"""FedPer (Arivazhagan et al., 2019, arXiv 1912.00818): the whole model trains, and only the body is averaged."""

from dataclasses import dataclass

from torch import nn

from easyfl_ext.algorithms.heads import head_keys
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm


@dataclass
class FedPerOptions:
    local_param: list[str] | None = None


class FedPerClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    self_contained = True

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        return [*super().local_keys(model, conf), *head_keys(model, conf.fedper.local_param, "fedper")]


register_algorithm("fedper", client=FedPerClient, options=FedPerOptions)

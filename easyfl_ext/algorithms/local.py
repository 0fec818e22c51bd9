"""No federation: each client trains its own copy of the initial model. Personal scores are read against it."""

from torch import nn

from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.registry import register_algorithm


class LocalClient(BaseClient):
    self_contained = True

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        return [*super().local_keys(model, conf), *model.state_dict()]


register_algorithm("local", client=LocalClient)

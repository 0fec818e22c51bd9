"""No federation: each client trains its own copy of the initial model. Personal scores are read against it."""

from typing import Any

from torch import nn

from easyfl_ext.client import BaseClient
from easyfl_ext.registry import register_algorithm


class LocalClient(BaseClient):
    @classmethod
    def local_keys(cls, model: nn.Module, conf: Any) -> list[str]:
        return list(model.state_dict())


register_algorithm("local", client=LocalClient)

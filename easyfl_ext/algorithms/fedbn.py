"""FedBN (Li et al., 2021, arXiv 2102.07623): BatchNorm layers, statistics and all, stay with each client."""

from torch import nn

from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training import BatchNorm


class FedBNClient(BaseClient):
    self_contained = True

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, BatchNorm)]
        if not layers:
            raise ConfigError(
                "FedBN keeps BatchNorm layers at each client, and the model has none, so it would be FedAvg. "
                "Use model=lenet_bn, model_args.norm=batch, or a model of your own with BatchNorm."
            )
        keys = [f"{name}.{key}" for name, layer in layers for key in layer.state_dict()]
        return [*super().local_keys(model, conf), *keys]


register_algorithm("fedbn", client=FedBNClient, defaults={"model": "lenet_bn"})

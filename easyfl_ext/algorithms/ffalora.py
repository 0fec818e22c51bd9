"""FFA-LoRA (Sun et al., 2024, arXiv 2403.12313): all clients share one random A, frozen, so averaging B is exact."""

from collections.abc import Mapping

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.errors import ConfigError
from easyfl_ext.models.lora import NO_LORA, random_factors
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer


class FfaLoraServer(BaseServer):
    on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(_with_frozen_factors(model), conf)

    @classmethod
    def restore_architecture(cls, model: nn.Module, summary: Mapping[str, object]) -> nn.Module:
        return _with_frozen_factors(super().restore_architecture(model, summary))


def _with_frozen_factors(model: nn.Module) -> nn.Module:
    if not (factors := random_factors(model)):
        raise ConfigError(f"FFA-LoRA {NO_LORA}")
    for factor in factors:
        factor.requires_grad_(False)
    return model


register_algorithm("ffalora", server=FfaLoraServer, defaults={"data.dataset": "text"})

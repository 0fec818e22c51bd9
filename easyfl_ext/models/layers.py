"""Parts that the built-in models share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError, suggest

NORMS = ("none", "batch", "group")


class WithChannels(nn.Module):
    """Gives grey images without a channel axis one."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1) if x.ndim == 3 else x


def image_shape(spec: DataSpec, smallest: int = 1) -> tuple[int, int, int]:
    """(channels, height, width) of the data, or an error if it is not made of images."""
    shape = (1, *spec.input_shape) if len(spec.input_shape) == 2 else spec.input_shape
    if len(shape) != 3 or min(shape[1:]) < smallest:
        raise ConfigError(
            f"This model takes images of shape (channels, height, width), {smallest} pixels or more a side, "
            f"but a sample has shape {spec.input_shape}. Use model=mlp, or register a model of your own."
        )
    return shape[0], shape[1], shape[2]


def norm_layer(norm: str, channels: int, spatial: bool) -> list[nn.Module]:
    """The layer that `model_args.norm` asks for, as a list that is empty for none."""
    if norm not in NORMS:
        raise ConfigError(f"model_args.norm cannot be '{norm}'. {suggest(norm, NORMS)}")
    if norm == "batch":
        return [nn.BatchNorm2d(channels) if spatial else nn.BatchNorm1d(channels)]
    return [nn.GroupNorm(1 if channels % 2 else 2, channels)] if norm == "group" else []


def dense_layers(widths: Sequence[int], norm: str) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), *norm_layer(norm, outputs, spatial=False), nn.ReLU()]
    return layers

"""EasyFL's sums over processes. The server is one process, so each has only its own part to add."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from easyfl_ext.easyfl.strategies import tensors_of
from easyfl_ext.types import Device


def reduce_models(model: nn.Module, sample_sum: Tensor | float) -> None:
    """Turn a `weighted_sum` into the mean, in place."""
    _divide(model, float(sample_sum), with_buffers=True)


def reduce_models_only_params(model: nn.Module, sample_sum: Tensor | float) -> None:
    _divide(model, float(sample_sum), with_buffers=False)


def reduce_value(value: float, device: Device) -> Tensor:
    return torch.tensor(value, device=device)


def reduce_values(values: Sequence[float], device: Device) -> Tensor:
    """Their mean."""
    return reduce_weighted_values(values, [1] * len(values), device)


def reduce_weighted_values(values: Sequence[float], weights: Sequence[float], device: Device) -> Tensor:
    total = sum(value * weight for value, weight in zip(values, weights, strict=True))
    return reduce_value(total, device) / sum(weights)


@torch.no_grad()
def _divide(model: nn.Module, divisor: float, with_buffers: bool) -> None:
    for tensor in tensors_of(model, with_buffers).values():
        tensor.copy_(tensor / divisor)

"""`server.strategies`: EasyFL's weighted sums and means of modules. Each returns a new one, or None for no modules."""

from collections.abc import Sequence

import torch
from torch import nn

from easyfl_ext.errors import TrainingError
from easyfl_ext.weights.named import ModelCopier, Weights, distinct, named_tensors, sum_type


def federated_averaging(models: Sequence[nn.Module], weights: Sequence[float]) -> nn.Module | None:
    """The weighted mean of the parameters and the buffers."""
    return _combine(models, weights, sum(weights), with_buffers=True)


def federated_averaging_only_params(models: Sequence[nn.Module], weights: Sequence[float]) -> nn.Module | None:
    """The weighted mean of the parameters, with the first model's buffers."""
    return _combine(models, weights, sum(weights), with_buffers=False)


def equal_weight_averaging(models: Sequence[nn.Module]) -> nn.Module | None:
    return federated_averaging_only_params(models, [1] * len(models))


def weighted_sum(models: Sequence[nn.Module], weights: Sequence[float]) -> tuple[nn.Module, float] | None:
    """The weighted sum of the parameters and the buffers, and the sum of the weights."""
    total = _combine(models, weights, 1, with_buffers=True)
    return None if total is None else (total, sum(weights))


def weighted_sum_only_params(models: Sequence[nn.Module], weights: Sequence[float]) -> tuple[nn.Module, float] | None:
    total = _combine(models, weights, 1, with_buffers=False)
    return None if total is None else (total, sum(weights))


def tensors_of(model: nn.Module, with_buffers: bool) -> Weights:
    return distinct(named_tensors(model)) if with_buffers else dict(model.named_parameters())


@torch.no_grad()
def _combine(
    models: Sequence[nn.Module], weights: Sequence[float], divisor: float, with_buffers: bool
) -> nn.Module | None:
    if not len(models):
        return None
    if len(weights) != len(models) or not divisor:
        raise TrainingError(f"{len(models)} models need as many weights, whose sum is not 0, not {list(weights)}.")
    tensors = [named_tensors(model) for model in models]
    combined = ModelCopier(models[0]).copy(next(iter(tensors[0].values()), torch.empty(0)).device)
    for name, own in tensors_of(combined, with_buffers).items():
        is_whole = not (own.is_floating_point() or own.is_complex())
        total = torch.zeros_like(own, dtype=torch.float64 if is_whole else sum_type(own.dtype))
        for other, weight in zip(tensors, weights, strict=True):
            total.add_(other[name].to(total), alpha=float(weight))
        own.copy_(total / float(divisor))
    return combined

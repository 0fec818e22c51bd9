"""A column's task. Its loss and metrics pass over missing targets without branching, so that vmap can run them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext.datasets.readers.table.preprocessing import NO_CLASS, Categories, Encoding, FollowUp, Scale
from easyfl_ext.tasks.task import CLASSIFICATION, REGRESSION, Task, survival_task


def column_task(encoding: Encoding, has_gaps: bool) -> Task:
    """A regression's loss is on the standardised target, so that tasks weigh alike. Its metrics are in real units."""
    if isinstance(encoding, FollowUp):
        return survival_task(encoding.mean)
    if isinstance(encoding, Scale):
        metrics = {"rmse": partial(_rmse, encoding.unit), "mae": partial(_mae, encoding.unit)}
        if has_gaps:
            return Task(_squared_error, metrics, count=_count, optional=True)
        return replace(REGRESSION, metrics=metrics)
    if has_gaps:
        return Task(_cross_entropy, {"accuracy": _accuracy}, count=_count, classifies=True, optional=True)
    return CLASSIFICATION


def output_width(encoding: Encoding) -> int:
    if isinstance(encoding, FollowUp):
        return encoding.intervals
    return encoding.width if isinstance(encoding, Categories) else 1


def is_present(target: Tensor) -> Tensor:
    return ~target.isnan() if target.is_floating_point() else target != NO_CLASS


def _count(target: Tensor) -> Tensor:
    return is_present(target).sum(dtype=torch.float64)


def _mean(values: Tensor, target: Tensor) -> Tensor:
    """Of values that are zero where the target is missing. It is zero for a batch with no target."""
    return values.sum() / is_present(target).sum().clamp(min=1)


def _errors(output: Tensor, target: Tensor) -> Tensor:
    # The NaNs go before any arithmetic: masked afterwards, they would still reach the gradient.
    return torch.where(is_present(target), output.reshape(target.shape) - target.nan_to_num(), 0.0)


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    return _mean(_errors(output, target).square(), target)


def _rmse(unit: float, output: Tensor, target: Tensor) -> Tensor:
    return _squared_error(output.double(), target).sqrt() * unit


def _mae(unit: float, output: Tensor, target: Tensor) -> Tensor:
    return _mean(_errors(output.double(), target).abs(), target) * unit


def _cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return _mean(functional.cross_entropy(output, target, ignore_index=NO_CLASS, reduction="none"), target)


def _accuracy(output: Tensor, target: Tensor) -> Tensor:
    return _mean((output.argmax(1) == target).double(), target) * 100

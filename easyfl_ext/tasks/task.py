"""A task: a loss and metrics for one target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError

#: The key in a multi-task `y` of the pixels that count, shaped (batch, 1, height, width).
MASK = "mask"


@dataclass(frozen=True)
class Task:
    """`loss` and each of `metrics` map (output, target) to the mean over a batch.

    A `masked` loss takes the batch's mask, or None, as a third argument. `count` gives the number of values that a
    batch's mean is over, where that is not its number of samples. `classifies` marks targets that are class indices.
    An `optional` target may be missing from a sample. `count` then counts the samples that have it, and the task's
    decoder is averaged by that number.
    """

    loss: Callable[..., Tensor]
    metrics: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    masked: bool = False
    count: Callable[[Tensor], Tensor] | None = None
    classifies: bool = False
    optional: bool = False


def register_task(
    name: str, loss: Callable[[Any, Any], Tensor], metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None
) -> None:
    """Give the target `name` a loss, and metrics by name. Each maps (output, target) to the mean over a batch."""
    if not callable(loss) or not isinstance(metrics or {}, Mapping):
        raise ConfigError(f"Task '{name}' needs a function loss(output, target), and its metrics as a dict of such.")
    registry.tasks.add(Task(loss, dict(metrics or {})), name)


def _as_indices(output: Tensor, target: Tensor) -> Tensor:
    return (target.squeeze(1) if target.ndim == output.ndim else target).long()


def _cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(output, _as_indices(output, target))


def _accuracy(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(1) == _as_indices(output, target)).double().mean() * 100


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    # Reshaping keeps (n, 1) against (n,) from broadcasting to (n, n).
    return functional.mse_loss(output, target.reshape(output.shape).to(output.dtype))


def _root_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return torch.sqrt(_squared_error(output.double(), target))


def _absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.l1_loss(output, target.reshape(output.shape).to(output.dtype))


CLASSIFICATION = Task(_cross_entropy, {"accuracy": _accuracy}, classifies=True)
REGRESSION = Task(_squared_error, {"rmse": _root_squared_error, "mae": _absolute_error})
registry.tasks.add(CLASSIFICATION, "classification")
registry.tasks.add(REGRESSION, "regression")

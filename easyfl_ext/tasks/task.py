"""A task: a loss and metrics for one target."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import SupportsFloat

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.figures.directions import STANDARD
from easyfl_ext.tasks.labels import IGNORED, count_labelled, with_ignored_as
from easyfl_ext.tasks.scores import SCORES, WITHIN_SITES, Score
from easyfl_ext.tasks.survival import hazard_loss
from easyfl_ext.types import Tree

#: The key in a multi-task `y` of the pixels that count, shaped (batch, 1, height, width).
MASK = "mask"
#: From (output, target) to a number. A `torchmetrics.Metric` is such a function too.
Metric = Callable[..., SupportsFloat]


@dataclass(frozen=True)
class Task:
    """A loss and metrics for one target.

    Args:
        loss: maps (output, target) to the mean over a batch.
        metrics: by name, each maps the (output, target) of a whole set to a number.
        masked: whether the loss takes the batch's mask, or None, as a third argument.
        count: gives the number of values that a batch's mean is over, where that is not its number of samples.
        classifies: whether the targets are class indices.
        optional: whether a sample may lack the target. `count` then counts those that have it, and weighs the decoder.
    """

    loss: Callable[..., Tensor]
    metrics: Mapping[str, Metric | Score] = field(default_factory=dict)
    masked: bool = False
    count: Callable[[Tensor], Tensor] | None = None
    classifies: bool = False
    optional: bool = False
    #: One of `KINDS`. It tells the built-in metrics how to read the output.
    kind: str = ""
    #: The labels, beside -100, that count in no figure.
    ignored: tuple[int, ...] = ()
    #: "min" or "max", by metric.
    directions: Mapping[str, str] = field(default_factory=dict)
    #: Those of `metrics` that are means over samples, and so are taken a batch at a time.
    batch_means: Collection[str] = ()
    #: Whether `loss` adds its samples up. A test gives their mean all the same.
    loss_is_sum: bool = False
    #: For an optional task: from a batch's target to whether each sample has it. Metrics then see only those that do.
    present: Callable[[Tensor], Tensor] | None = None
    #: Whether a patient may have several samples. An interval over samples would then be too narrow, and is withheld.
    repeats_patients: bool = False

    def __setstate__(self, state: Tree) -> None:
        # One that a client kept in an older run lacks this field, and the class has no default for it.
        vars(self).update({"directions": {}, **state})


def register_task(
    name: str,
    loss: Callable[..., Tensor],
    metrics: Mapping[str, Metric] | None = None,
    *,
    kind: str = "",
    directions: Mapping[str, str] | None = None,
    batch_means: Collection[str] = (),
) -> None:
    """Give a target a loss and metrics.

    Args:
        name: the target's key in `y`, or a name for `client.tasks`.
        loss: maps (output, target) to the mean over a batch.
        metrics: by name, a `torchmetrics.Metric` or a function of (output, target). Each gets the whole evaluated set.
        kind: the built-in task that reads its output as this one does, such as "binary".
        directions: "min" or "max", by metric.
        batch_means: the metrics that are means over samples. They get a batch at a time, so no output is kept.
    """
    if not callable(loss) or not isinstance(metrics or {}, Mapping):
        raise ConfigError(f"Task '{name}' needs a function loss(output, target), and its metrics as a dict of such.")
    if kind and kind not in KINDS:
        raise ConfigError(f"The kind of task '{name}' cannot be '{kind}'. {suggest(kind, KINDS)}")
    metrics = dict(metrics or {})
    for metric in (*(directions or {}), *(name for name in batch_means if name != "loss")):
        if metric not in metrics:
            raise ConfigError(f"Task '{name}' has no metric '{metric}'. {suggest(metric, metrics)}")
    declared = {
        metric: "max" if higher else "min"
        for metric, function in metrics.items()
        if isinstance(higher := getattr(function, "higher_is_better", None), bool)
    }
    for metric, way in (directions or {}).items():
        allowed = [STANDARD[metric]] if metric in STANDARD else ["min", "max"]
        if way not in allowed:
            raise ConfigError(f"The direction of the metric '{metric}' must be {' or '.join(allowed)}, not {way!r}.")
        declared[metric] = way
    registry.tasks.add(Task(loss, metrics, kind=kind, directions=declared, batch_means=tuple(batch_means)), name)


def _as_indices(output: Tensor, target: Tensor) -> Tensor:
    return (target.squeeze(1) if target.ndim == output.ndim else target).long()


def _cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(output, _as_indices(output, target))


def _accuracy(output: Tensor, target: Tensor) -> Tensor:
    return _share(output.argmax(1) == _as_indices(output, target), target) * 100


def _share(values: Tensor, target: Tensor) -> Tensor:
    """The mean, over the labelled places, of values that are zero at the others."""
    return values.sum() / count_labelled(target).clamp(min=1)


def _token_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(output.flatten(0, -2), target.flatten().long())


def _token_accuracy(output: Tensor, target: Tensor) -> Tensor:
    return _accuracy(output.flatten(0, -2), target.flatten())


def _binary_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    labels = target.reshape(output.shape).to(output.dtype)
    is_labelled = labels != IGNORED
    by_label = functional.binary_cross_entropy_with_logits(output, labels * is_labelled, reduction="none")
    return _share(by_label * is_labelled, labels).to(output.dtype)


def _binary_accuracy(output: Tensor, target: Tensor) -> Tensor:
    labels = with_ignored_as(target.reshape(output.shape))
    return _share(((output > 0) == (labels > 0.5)) & (labels != IGNORED), labels) * 100


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    # Reshaping keeps (n, 1) against (n,) from broadcasting to (n, n).
    return functional.mse_loss(output, target.reshape(output.shape).to(output.dtype))


def _root_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return torch.sqrt(_squared_error(output.double(), target))


def _absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.l1_loss(output, target.reshape(output.shape).to(output.dtype))


CLASSIFICATION = Task(_cross_entropy, {"accuracy": _accuracy}, classifies=True, kind="classification")
TOKENS = Task(_token_cross_entropy, {"accuracy": _token_accuracy}, classifies=True, kind="tokens")
BINARY = Task(_binary_cross_entropy, {"accuracy": _binary_accuracy}, count=count_labelled, kind="binary")
MULTILABEL = Task(_binary_cross_entropy, {"accuracy": _binary_accuracy}, count=count_labelled, kind="multilabel")
REGRESSION = Task(_squared_error, {"rmse": _root_squared_error, "mae": _absolute_error}, kind="regression")
SURVIVAL = Task(
    hazard_loss, {"c_index": SCORES["c_index"]}, kind="survival", directions={"c_index": "max", WITHIN_SITES: "max"}
)
KINDS = {task.kind: task for task in (CLASSIFICATION, TOKENS, BINARY, MULTILABEL, REGRESSION, SURVIVAL)}
for _kind, _task in KINDS.items():
    registry.tasks.add(_task, _kind)


def survival_task(mean_time: float) -> Task:
    """The task for targets (time, event) whose times are far from 1, such as days.

    Args:
        mean_time: about the mean of the times, censored or not, and the same at every client.
    """
    if not 0 < mean_time < float("inf"):
        raise ConfigError(f"A survival task's mean_time must be above 0, not {mean_time}.")
    return replace(SURVIVAL, loss=partial(hazard_loss, mean_time=float(mean_time)))

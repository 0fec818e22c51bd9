"""Tasks that some samples lack. Such a sample's target is NaN or an ignored label throughout."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.tasks.labels import IGNORED, PassingOver, count_labelled, with_ignored_as
from easyfl_ext.tasks.nested import list_tensors, rows_of
from easyfl_ext.tasks.task import REGRESSION, Task
from easyfl_ext.tasks.task_setup import passing_over
from easyfl_ext.tasks.taskonomy import IGNORED_CLASS, l1_loss, masked_l1_loss, segmentation_loss, shifted_l1_loss

_MEAN_ERRORS = (REGRESSION.loss, l1_loss, masked_l1_loss, shifted_l1_loss)


def is_present(target: Tensor, ignored: Collection[int] = ()) -> Tensor:
    """For each sample of a batch, whether it has the target."""
    return (with_ignored_as(target, ignored) != IGNORED).reshape(len(target), -1).any(1)


def is_filled(target: Tensor) -> Tensor:
    """The same for amounts among which -100 means what it says."""
    return ~target.isnan().reshape(len(target), -1).all(1)


def with_gaps(task: Task, only_nan: bool = False) -> Task:
    """The task with a loss over the samples that have its target, which is zero where none has."""
    present = is_filled if only_nan else partial(is_present, ignored=task.ignored)
    if task.loss in _MEAN_ERRORS:
        task = replace(task, loss=_ErrorsOfPresent(task.loss, (), present=present))
    elif task.loss is segmentation_loss:
        count = partial(count_labelled, ignored=task.ignored)
        task = replace(task, loss=PassingOver(task.loss, (IGNORED,), IGNORED_CLASS), count=count)
    elif not isinstance((task := passing_over(task, ())).loss, PassingOver):
        task = replace(task, loss=_OnPresent(task.loss, (), present=present))
    return replace(task, optional=True, present=present)


@dataclass(frozen=True)
class _OnPresent(PassingOver):
    """Any loss, given only the samples that have the target."""

    present: Callable[[Tensor], Tensor] = field(kw_only=True)

    def __call__(self, output: Any, target: Tensor, *mask: Tensor | None) -> Tensor:
        rows = self.present(target)
        if not rows.any():
            # A sum of nothing that is part of the graph, as every other batch's loss is.
            return next(part for part in list_tensors(output) if part.is_floating_point()).flatten()[:0].sum()
        return self.loss(*rows_of((output, target, *mask), rows))


@dataclass(frozen=True)
class _ErrorsOfPresent(_OnPresent):
    """The same for a mean of errors. It reads no tensor's value, so a captured step can run it."""

    def __call__(self, output: Any, target: Tensor, *mask: Tensor | None) -> Tensor:
        rows = self.present(target)
        zeroed = (torch.where(rows.view(-1, *[1] * (side.ndim - 1)), side, 0) for side in (output, target))
        return self.loss(*zeroed, *mask) / (rows.sum().clamp(min=1) / len(rows))

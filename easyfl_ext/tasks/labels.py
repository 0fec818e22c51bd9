"""Labels that count in no loss and no figure. The losses read no tensor's value, so a captured step can run them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from easyfl_ext.tasks.nested import Target

#: The label that torch's losses pass over.
IGNORED = -100


def target_of(target: Target, task: str) -> Tensor:
    """One task's part of a batch's target. The only task, which has no name, has all of it."""
    return cast(Mapping[str, Tensor], target)[task] if task else cast(Tensor, target)


def with_ignored_as(target: Tensor, ignored: Collection[int] = (), mark: int = IGNORED) -> Tensor:
    """`target` with `mark` in place of NaN and of each label in `ignored`."""
    # Among bytes, -100 would be 156.
    labels = target.masked_fill(target.isnan(), mark) if target.is_floating_point() else target.long()
    for label in ignored:
        labels = labels.masked_fill(labels == label, mark)
    return labels


def without_rows(target: Tensor, lacking: Tensor) -> Tensor:
    """`target` with the mark of a missing one, NaN or -100, throughout the samples where `lacking` is true."""
    rows = lacking.to(target.device).view(-1, *[1] * (target.ndim - 1))
    return (
        target.masked_fill(rows, torch.nan) if target.is_floating_point() else target.long().masked_fill(rows, IGNORED)
    )


def blank_targets(targets: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """For each task that any of these has, a missing target like the first that is no NaN."""
    examples: dict[str, Tensor] = {}
    known: set[str] = set()
    for task, target in (entry for y in targets for entry in y.items()):
        if task not in known:
            examples[task] = target
            known |= set() if is_nan(target) else {task}
    return {task: without_rows(target[None], torch.tensor([True]))[0] for task, target in examples.items()}


def with_blanks(y: Mapping[str, Any], blanks: Mapping[str, Tensor]) -> dict[str, Any]:
    """`y` with a blank for each task that it leaves out or has only NaN for, which would make floats of labels."""
    return {**blanks, **{task: target for task, target in y.items() if task not in blanks or not is_nan(target)}}


def is_nan(target: object) -> bool:
    values = torch.as_tensor(target)
    return values.is_floating_point() and values.numel() > 0 and bool(values.isnan().all())


def count_labelled(target: Tensor, ignored: Collection[int] = ()) -> Tensor:
    return (with_ignored_as(target, ignored) != IGNORED).sum(dtype=torch.float64)


def class_axis(output: object, target: object) -> int | None:
    """The axis of `output`, 1 or -1, that holds a score for each class, if `target` has the shape of its labels."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or output.ndim < 2:
        return None
    rest = output.shape[2:]
    if output.shape[1] > 1 and target.shape[1:] in (rest, (1, *rest)):
        return 1
    return -1 if output.shape[-1] > 1 and target.shape == output.shape[:-1] else None


@dataclass(frozen=True)
class PassingOver:
    """A loss that passes over the `ignored` labels as it does over its own `mark`, and is zero where none is left."""

    loss: Callable[..., Tensor]
    ignored: tuple[int, ...]
    mark: int = IGNORED

    def __call__(self, output: object, target: Tensor) -> Tensor:
        labels = with_ignored_as(target, self.ignored, self.mark)
        has_labels = (labels != self.mark).any()
        # A mean over nothing is NaN, and under vmap so is its gradient. Such a batch gets a stand-in label instead.
        return self.loss(output, torch.where(has_labels, labels, int(self.mark == 0))) * has_labels

"""One task's figures over a whole set: what each batch adds, and what is computed once they are all in."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.inspection import is_core
from easyfl_ext.tasks.labels import IGNORED, PassingOver, class_axis, count_labelled, with_ignored_as
from easyfl_ext.tasks.scores import Rows, Score
from easyfl_ext.tasks.task import Metric, Task
from easyfl_ext.torch_internals import tree_flatten, tree_unflatten

#: The key under which outputs and targets are kept for a user's own metrics.
OUTPUTS = "outputs"
#: The key under which labels outside the model's classes are counted.
STRAYS = "strays"
#: The key that marks labels which are not independent: several of a sample, or of a patient.
DEPENDENT = "dependent"
#: The tallies of a task that only say yes.
FLAGS = (STRAYS, DEPENDENT)
#: The key under which a client says that parts of its personal model have never been trained.
UNTRAINED = "untrained"
#: How the reason begins where a metric has refused a set.
RAISES = "its function raises"
#: A batch as it is kept: the output, the target, the number of samples and the labels that are ignored.
Kept = tuple[object, Tensor, int, tuple[int, ...]]
#: A number that may still be on the device.
Number = Tensor | float
_CLASS_FUNCTIONS = (nn.functional.cross_entropy, nn.functional.nll_loss)


def tag_of(figure: str, task_name: str) -> str:
    return f"{figure}/{task_name}" if task_name else figure


def is_own(function: object) -> bool:
    """Whether a loss or a metric is a user's, also behind a `partial`."""
    return not is_core(getattr(function, "func", function))


def needs_outputs(task: Task, metric: str) -> bool:
    function = task.metrics[metric]
    return metric not in task.batch_means and is_own(function.loss if isinstance(function, PassingOver) else function)


def add_batch(
    name: str, task: Task, output: object, target: Tensor, samples: int, loss: Tensor, loss_fn: object, into: Metrics
) -> None:
    """Add the `loss` that `loss_fn` gave, and what the task's metrics need. Nothing is read from an accelerator."""
    is_tasks_loss = loss_fn is task.loss
    is_taken_whole = is_tasks_loss and "loss" in task.metrics and needs_outputs(task, "loss")
    loss_fn = loss_fn.loss if isinstance(loss_fn, PassingOver) else loss_fn
    ignored, labels = task.ignored, target
    count: Number = samples
    # What a module of torch's has as attributes, its function has as keywords.
    options = loss_fn.keywords if isinstance(loss_fn, partial) else getattr(loss_fn, "__dict__", {})
    is_class_loss = not target.is_floating_point() and (
        isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or getattr(loss_fn, "func", None) in _CLASS_FUNCTIONS
    )
    class_weights = options.get("weight", getattr(loss_fn, "weight", None)) if is_class_loss else None
    if is_class_loss and options.get("ignore_index", IGNORED) != IGNORED:
        ignored = (*ignored, options["ignore_index"])
    if task.kind in ("binary", "multilabel") or _holds_classes(task, output, target):
        labels = with_ignored_as(target, ignored)
        count = _number(count_labelled(labels))
    elif task.kind == "regression" and not is_own(loss_fn):
        count = target.numel()
    if task.count is not None and ignored == task.ignored:
        count = _number(task.count(target))

    value, weight = _number(loss), count
    if (task.loss_is_sum and is_tasks_loss) or options.get("reduction") == "sum":
        value = value / (count if isinstance(count, Tensor) else max(count, 1))
    elif class_weights is not None:
        weight = _number((class_weights.double()[labels.clamp(min=0)] * (labels != IGNORED)).sum())
    if not is_taken_whole:
        _add_mean(into, tag_of("loss", name), value, weight)

    if task.classifies and is_own(loss_fn) and isinstance(output, Tensor) and output.ndim > 1:
        # A built-in loss refuses such labels, but a user's may pass over them in a way that cannot be seen.
        classes = output.shape[-1 if task.kind == "tokens" else 1]
        into.tally(tag_of(STRAYS, name), ((labels != IGNORED) & ((labels < 0) | (labels >= classes))).sum())

    scores = {}
    for metric, function in task.metrics.items():
        if isinstance(function, Score):
            scores[function.evidence] = function
        elif not needs_outputs(task, metric):
            mean = _call(function, output, target) if is_own(function) else function(output, labels)
            _add_mean(into, tag_of(metric, name), _number(mean), count)
    if "rows" in scores and (task.repeats_patients or target.numel() != samples):
        into.tally(tag_of(DEPENDENT, name), torch.ones((), dtype=torch.long))
    if scores:
        rows = Rows.of(task.kind, _as_logits(task, cast(Tensor, output), loss_fn), labels, ignored)
        for key, score in scores.items():
            gathered = score.gather(rows)
            if isinstance(gathered, Tensor):
                into.tally(tag_of(key, name), gathered)
            else:
                into.keep(tag_of(key, name), gathered)
    if any(needs_outputs(task, metric) for metric in task.metrics):
        into.keep(tag_of(OUTPUTS, name), (output, target, samples, ignored))


def _as_logits(task: Task, output: Tensor, loss_fn: object) -> Tensor:
    """What `BCELoss` is given are probabilities, which say yes above 0.5 and not above 0."""
    takes_probabilities = isinstance(loss_fn, nn.BCELoss) or loss_fn is nn.functional.binary_cross_entropy
    if takes_probabilities and task.kind in ("binary", "multilabel"):
        return output.double().logit().clamp(-1e4, 1e4)
    return output


def _holds_classes(task: Task, output: object, target: Tensor) -> bool:
    return task.classifies or (class_axis(output, target) is not None and not target.is_floating_point())


def _number(value: SupportsFloat) -> Number:
    """A float where that waits for no device, as its arithmetic is quicker than a tensor's."""
    return value.detach().double().reshape(()) if isinstance(value, Tensor) and not value.is_cpu else float(value)


def _add_mean(into: Metrics, tag: str, value: Number, weight: Number) -> None:
    # A mean over nothing may be NaN, which a weight of zero would not remove.
    if isinstance(weight, Tensor):
        into.add(tag, torch.where(weight > 0, value, weight), weight)
    else:
        into.add(tag, value if weight else 0.0, weight)


@torch.no_grad()
def compute(name: str, task: Task, metrics: Metrics) -> None:
    """Fill in `metrics.computed` for those of the task's metrics that are no means over batches."""
    if not metrics.sums().get(tag_of("loss", name), (0, 1))[1]:
        return
    for metric, function in task.metrics.items():
        tag, value, reason = tag_of(metric, name), math.nan, "its function gives NaN"
        if isinstance(function, Score):
            key, reason = tag_of(function.evidence, name), f"it needs {function.needs}"
            if key in metrics.tallies:
                value = float(function.compute(metrics.tallies[key].cpu()))
            elif key in metrics.kept:
                value = float(function.compute(*(torch.cat(parts) for parts in zip(*metrics.kept[key], strict=True))))
            else:
                continue
        elif needs_outputs(task, metric) and tag_of(OUTPUTS, name) in metrics.kept:
            try:
                value = _own_figure(metric, task, metrics.kept[tag_of(OUTPUTS, name)])
            except (ValueError, ZeroDivisionError) as error:
                # This is how metrics say that a set, such as a client's with one class, gives them no value.
                reason = f"{RAISES} {type(error).__name__}: {error}"
        else:
            continue
        metrics.computed[tag] = value
        if math.isnan(value):
            metrics.undefined[tag] = reason


def _own_figure(metric: str, task: Task, batches: Sequence[Kept]) -> float:
    if (whole := _joined(_labelled_parts(task, batches))) is None:
        raise ValueError(
            "the outputs or targets of different batches cannot be joined along their first axis. Give them one "
            f"shape, or say that it is a mean over samples: batch_means=['{metric}']"
        )
    return float(_call(cast(Metric, task.metrics[metric]), *whole))


def _call(function: Any, output: object, target: object) -> SupportsFloat:
    if not all(hasattr(function, method) for method in ("reset", "update", "compute")):
        return function(output, target)
    # One update on a fresh copy: many of torchmetrics' states cannot be merged, and it guesses anew at each update
    # whether it was given logits or probabilities.
    metric = copy.deepcopy(function)
    metric.reset()
    if isinstance(metric, nn.Module):
        metric.to(next((leaf.device for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor)), "cpu"))
    metric.update(output, target)
    return metric.compute()


def _labelled_parts(task: Task, batches: Sequence[Kept]) -> list[tuple[object, Tensor, int]]:
    """Each batch's output, target and number of samples, without what is ignored."""
    parts = [batch[:3] for batch in batches]
    has_labels = task.kind in ("binary", "multilabel")
    if not (has_labels or all(_holds_classes(task, output, target) for output, target, _ in parts)):
        return parts
    masks = [with_ignored_as(target, ignored) != IGNORED for _, target, _, ignored in batches]
    if all(mask.all() and mask.shape[1:] == masks[0].shape[1:] for mask in masks):
        return parts
    by_place = task.kind != "tokens" and all(class_axis(output, target) == 1 for output, target, _ in parts)
    labelled: list[tuple[object, Tensor, int]] = []
    longest = max(mask.shape[-1] for mask in masks)
    for (answer, target, _), mask in zip(parts, masks, strict=True):
        output = cast(Tensor, answer)
        if by_place:
            # Each labelled pixel or step becomes a sample of its own, with as many axes as before.
            scores = output.movedim(1, -1).flatten(0, -2)[mask.flatten()]
            output = scores.view(*scores.shape, *[1] * (output.ndim - 2))
            target = target[mask].view(-1, *[1] * (target.ndim - 1))
        else:
            rows = mask.reshape(len(mask), -1).any(1)
            output, target = output[rows], target[rows]
            if task.kind == "tokens" and target.ndim == 2 and (short := longest - target.shape[1]):
                # Each batch was padded to its own length.
                output, target = (
                    pad(output, (0, 0, 0, short)),
                    pad(target, (0, short), value=(*task.ignored, IGNORED)[0]),
                )
        labelled.append((output, target, len(target)))
    return labelled


def _joined(parts: Sequence[tuple[object, Tensor, int]]) -> tuple[object, Tensor] | None:
    """The batches as one (output, target), or None where they do not line up."""
    flat = [tree_flatten(part[:2]) for part in parts]
    sizes, structure = [part[2] for part in parts], flat[0][1]
    joined: list[object] = []
    if any(other != structure for _, other in flat):
        return None
    for leaves in zip(*(leaves for leaves, _ in flat), strict=True):
        first = leaves[0]
        if all(leaf is None for leaf in leaves):
            joined.append(None)
        elif not all(isinstance(leaf, Tensor) and leaf.shape[1:] == first.shape[1:] for leaf in leaves):
            return parts[0][:2] if len(parts) == 1 else None
        elif all(leaf.shape[:1] == (size,) for leaf, size in zip(leaves, sizes, strict=True)):
            joined.append(torch.cat(leaves))
        elif all(leaf.numel() == size for leaf, size in zip(leaves, sizes, strict=True)):
            # A model's `squeeze()` leaves a batch of one sample without its axis.
            joined.append(torch.cat([leaf.reshape(-1) for leaf in leaves]))
        elif all(leaf.ndim == 0 for leaf in leaves):
            joined.append(sum(leaf * size for leaf, size in zip(leaves, sizes, strict=True)) / sum(sizes))
        else:
            return parts[0][:2] if len(parts) == 1 else None
    return tree_unflatten(joined, structure)

"""The loss of a whole model, over one task or several, and the figures of an evaluation."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks import measuring
from easyfl_ext.tasks.calling import Call, loss_in, widened
from easyfl_ext.tasks.class_weights import weighted_loss
from easyfl_ext.tasks.devices import OnOneSide, side_of
from easyfl_ext.tasks.labels import target_of
from easyfl_ext.tasks.measuring import tag_of
from easyfl_ext.tasks.nested import Key, Target, entry, rows_of
from easyfl_ext.tasks.scores import Score
from easyfl_ext.tasks.task import MASK, Task
from easyfl_ext.tasks.taskonomy import TASK_LETTERS
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The name of the only task of a model whose output and target are plain tensors.
SINGLE = ""
Loss = TypeVar("Loss", Tensor, float)


@dataclass
class Objective:
    """Tasks with their weights. Called with (output, target), it gives the weighted sum of their losses."""

    tasks: dict[str, Task]
    weights: dict[str, float] = field(default_factory=dict)
    #: Where a model returns more than its answer: the answer's index or key in the whole output, under `SINGLE`,
    #: or in a task's output.
    items: dict[str, Key] = field(default_factory=dict)
    #: Calls the model: `objective.call(model, inputs, target)` is its output.
    call: Call = field(default_factory=Call)
    #: Whether a loss that the model returns takes the place of the single task's.
    takes_model_loss: bool = False
    #: Whether the answer at each position is for the next position's label, as a causal language model's is.
    predicts_next: bool = False
    #: By task, the tensors that it alone uses, where the model has no `decoders` to tell them.
    decoders: dict[str, list[str]] = field(default_factory=dict)
    #: By task, the weight of each class in training. A test's loss has none, so that runs with and without compare.
    class_weights: dict[str, tuple[float, ...]] = field(default_factory=dict)
    _told: set[str] = field(default_factory=set, compare=False, repr=False)

    def __setstate__(self, state: Tree) -> None:
        # One that a client kept in an older run lacks the newer fields.
        vars(self).update({"items": {}, "call": Call(), "decoders": {}, "class_weights": {}, "_told": set(), **state})

    @property
    def is_multi_task(self) -> bool:
        return SINGLE not in self.tasks

    @property
    def single_count(self) -> Callable[[Target], Tensor] | None:
        """Counts a batch's labels, where there is one task and its loss is not a mean over samples."""
        count = None if self.is_multi_task else self.tasks[SINGLE].count
        return None if count is None else lambda target: count(self._labels(target))

    @property
    def directions(self) -> dict[str, str]:
        """What the tasks declare for their metrics, by tag."""
        ways = {tag_of(key, name): way for name, task in self.tasks.items() for key, way in task.directions.items()}
        return ways | {key: score.direction for key, score in self.common_scores.items() if score.direction}

    @property
    def common_scores(self) -> dict[str, Score]:
        """The scores without a unit, such as AUC, that each of several tasks has. Their means are figures too."""
        tasks = list(self.tasks.values())
        if not self.is_multi_task or not tasks or any(task.kind == "regression" for task in tasks):
            return {}
        scores = {key: score for key, score in tasks[0].metrics.items() if isinstance(score, Score)}
        return {key: score for key, score in scores.items() if all(task.metrics.get(key) == score for task in tasks)}

    @property
    def tasks_with_gaps(self) -> list[str]:
        return [name for name, task in self.tasks.items() if task.optional]

    def __call__(self, output: object, target: Target) -> Tensor:
        if self.is_multi_task:
            return self.total(self.task_losses(output, target))
        if self.takes_model_loss and (loss := loss_in(output)) is not None:
            # A model's mean over no labels is NaN.
            return torch.where(count(target) > 0, loss, 0) if (count := self.single_count) else loss
        with self._beside(target):
            return self._loss_of(SINGLE)(*self.compared(output, target))

    def _beside(self, target: Target) -> AbstractContextManager[object]:
        """On a GPU, a user's losses and metrics may hold tensors on either side. Those follow the batch's `target`."""
        if not self.call.for_gpu:
            return nullcontext()
        functions = (function for task in self.tasks.values() for function in (task.loss, *task.metrics.values()))
        if not any(measuring.is_own(getattr(function, "loss", function)) for function in functions):
            return nullcontext()
        return OnOneSide(side_of(target))

    def _loss_of(self, name: str) -> Callable[..., Tensor]:
        task = self.tasks[name]
        return partial(weighted_loss, task, self.class_weights[name]) if name in self.class_weights else task.loss

    def answer(self, output: object, name: str = SINGLE) -> object:
        """The whole output, or a task's, without its extra items."""
        item = entry(output, self.items[name]) if name in self.items else None
        return output if item is None else widened(item)

    def task_answer(self, output: object, name: str = SINGLE) -> object:
        """One task's answer, out of a model's whole output."""
        return self.answer(entry(self.answer(output), name), name) if name else self.answer(output)

    def compared(self, output: object, target: Target, name: str = SINGLE) -> tuple[object, Tensor]:
        """A task's answer, and the part of a batch's target that it is compared with."""
        answer = self.task_answer(output, name)
        if self.predicts_next:
            return cast(Tensor, answer)[:, :-1], self._labels(target)
        return answer, target_of(target, name)

    def _labels(self, target: Target) -> Tensor:
        return target_of(target, SINGLE)[:, 1:] if self.predicts_next else target_of(target, SINGLE)

    def task_losses(self, outputs: object, targets: Target) -> dict[str, Tensor]:
        """The unweighted loss of each task that the model answered for."""
        answers = cast(Mapping[str, object], self.answer(outputs))
        mask = entry(targets, MASK)
        with self._beside(targets):
            return {
                name: self._loss_of(name)(*self.compared(outputs, targets, name), *([mask] if task.masked else []))
                for name, task in self.tasks.items()
                if name in answers
            }

    def total(self, losses: Mapping[str, Loss]) -> Loss:
        weighted = (loss * self.weights[name] if name in self.weights else loss for name, loss in losses.items())
        return cast(Loss, sum(weighted))

    def tracked(
        self, outputs: object, targets: Target, samples: int, into: Metrics, tag: str = "train/loss"
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The total and each task's loss on a training batch, with the latter added to `into` as `tag`/<task>."""
        losses = self.task_losses(outputs, targets)
        for name, loss in losses.items():
            into.add(f"{tag}/{name}", loss.detach(), self.count(name, targets, samples))
        return self.total(losses), losses

    def count(self, name: str, targets: Target, samples: int) -> Tensor | int:
        """The weight of a batch in a task's mean."""
        task = self.tasks[name]
        if task.count is not None:
            return task.count(target_of(targets, name))
        return samples if task.present is None else task.present(target_of(targets, name)).sum()

    def having(self, name: str, targets: Target, samples: int) -> float:
        """How many of a batch's samples have an optional task."""
        if (present := self.tasks[name].present) is None:
            return float(self.count(name, targets, samples))
        rows = present(target_of(targets, name))
        return int(rows.sum()) * samples / len(rows)

    def measure(
        self, output: object, target: Target, samples: int, into: Metrics, loss_fn: Callable[..., Tensor] | None = None
    ) -> None:
        """Add a batch's losses, and what its metrics need. `loss_fn` replaces the loss of a single task."""
        if self.class_weights:
            replace(self, class_weights={}).measure(output, target, samples, into, None if loss_fn is self else loss_fn)
            return
        if not self.is_multi_task:
            task = self.tasks[SINGLE]
            is_own = loss_fn is not None and not isinstance(loss_fn, Objective)
            loss = (loss_fn or self)(output, target)
            answer, labels = self.compared(output, target)
            with self._beside(target):
                measuring.add_batch(SINGLE, task, answer, labels, samples, loss, loss_fn if is_own else task.loss, into)
            return
        for name, loss in self.task_losses(output, target).items():
            task, compared, count = self.tasks[name], self.compared(output, target, name), samples
            if task.present and not (rows := task.present(compared[1])).all():
                compared, count = rows_of(compared, rows), int(rows.sum())
            if count:
                with self._beside(target):
                    measuring.add_batch(name, task, *compared, count, loss, task.loss, into)

    def figures(self, metrics: Metrics) -> dict[str, float]:
        """The figures of an evaluation, with `loss` as the weighted sum where there are several tasks.

        One that has no value on this set, as AUC has none on a single class, is NaN.
        """
        figures = metrics.means()
        if not metrics.computed:
            for name, task in self.tasks.items():
                # What they are computed from has been brought to the CPU.
                with self._beside({}):
                    measuring.compute(name, task, metrics)
        # A mean under the same tag is what a client's own `test` has set.
        figures |= {tag: value for tag, value in metrics.computed.items() if math.isnan(figures.get(tag, math.nan))}
        for key in self.common_scores:
            if values := [figures[tag] for name in self.tasks if (tag := tag_of(key, name)) in figures]:
                figures = {key: sum(values) / len(values), **figures}
        losses = {name: figures[f"loss/{name}"] for name in self.tasks if f"loss/{name}" in figures}
        return {"loss": self.total(losses), **figures} if losses else figures

    def warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.warning(message)


def read_weights(task_weights: object, names: Sequence[str]) -> dict[str, float]:
    """Weights by task from a dict, a list in the tasks' order, or such a list as text with commas."""
    if task_weights is None or task_weights == "":
        return {}
    if isinstance(task_weights, Mapping):
        given = {str(key if key in names else TASK_LETTERS.get(key, key)): value for key, value in task_weights.items()}
    else:
        listed = task_weights if isinstance(task_weights, Sequence) else [task_weights]
        values = listed.split(",") if isinstance(listed, str) else list(listed)
        if values and len(values) != len(names):
            raise ConfigError(
                f"client.task_weights has {len(values)} weights for the {len(names)} tasks {list(names)}."
            )
        given = dict(zip(names, values, strict=False))
    weights: dict[str, float] = {}
    for name, value in given.items():
        if name not in names:
            raise ConfigError(f"client.task_weights names '{name}', which is not a task. {suggest(name, names)}")
        try:
            weights[name] = float(value)
        except (TypeError, ValueError):
            weights[name] = -1.0
        if not 0 <= weights[name] < float("inf"):
            raise ConfigError(f"client.task_weights must be numbers of at least 0, not {value!r} for '{name}'.")
    return weights

"""The loss of a whole model, over one task or several, and the figures of an evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.metrics import Metrics
from easyfl_ext.tasks.task import MASK, Task
from easyfl_ext.tasks.taskonomy import TASK_LETTERS, task_names, taskonomy_tasks

#: The name of the only task of a model whose output and target are plain tensors.
SINGLE = ""


@dataclass
class Objective:
    """Tasks with their weights. Called with (output, target), it gives the weighted sum of their losses."""

    tasks: dict[str, Task]
    weights: dict[str, float] = field(default_factory=dict)

    @property
    def is_multi_task(self) -> bool:
        return SINGLE not in self.tasks

    def __call__(self, output: Any, target: Any) -> Tensor:
        if not self.is_multi_task:
            return self.tasks[SINGLE].loss(output, target)
        return self.total(self.task_losses(output, target))

    def task_losses(self, outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The unweighted loss of each task that the model answered for."""
        return {
            name: task.loss(outputs[name], targets[name], *([targets.get(MASK)] if task.masked else []))
            for name, task in self.tasks.items()
            if name in outputs
        }

    def total(self, losses: Mapping[str, Any]) -> Any:
        return sum(loss * self.weights[name] if name in self.weights else loss for name, loss in losses.items())

    def tracked(
        self, outputs: Any, targets: Any, samples: int, into: Metrics, tag: str = "train/loss"
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The total and each task's loss on a training batch, with the latter added to `into` as `tag`/<task>."""
        losses = self.task_losses(outputs, targets)
        for name, loss in losses.items():
            into.add(f"{tag}/{name}", loss.detach(), self.count(name, targets, samples))
        return self.total(losses), losses

    def count(self, name: str, targets: Any, samples: int) -> Any:
        """The weight of a batch in a task's mean."""
        count = self.tasks[name].count
        return samples if count is None else count(targets[name] if self.is_multi_task else targets)

    def measure(self, output: Any, target: Any, samples: int, into: Metrics, loss_fn: Any = None) -> None:
        """Add a batch's losses and metrics. `loss_fn` replaces the loss of a single task."""
        if not self.is_multi_task:
            count = self.count(SINGLE, target, samples)
            into.add("loss", float((loss_fn or self)(output, target)), count)
            for metric, function in self.tasks[SINGLE].metrics.items():
                into.add(metric, float(function(output, target)), count)
            return
        for name, loss in self.task_losses(output, target).items():
            count = self.count(name, target, samples)
            into.add(f"loss/{name}", float(loss), count)
            for metric, function in self.tasks[name].metrics.items():
                into.add(f"{metric}/{name}", float(function(output[name], target[name])), count)

    def figures(self, metrics: Metrics) -> dict[str, float]:
        """The means of an evaluation, with `loss` as the weighted sum where there are several tasks."""
        means = metrics.means()
        losses = {name: means[f"loss/{name}"] for name in self.tasks if f"loss/{name}" in means}
        return {"loss": self.total(losses), **means} if losses else means


def get_losses(task_str: str, rotate_loss: bool = False, task_weights: Any = None) -> Objective:
    """The Taskonomy losses that `task_str` spells, as the `criteria` of a `Trainer`."""
    names, known = task_names(task_str), taskonomy_tasks(bool(rotate_loss))
    return Objective({name: known[name] for name in names}, read_weights(task_weights, names))


def read_weights(task_weights: Any, names: Sequence[str]) -> dict[str, float]:
    """Weights by task from a dict, a list in the tasks' order, or such a list as text with commas."""
    if task_weights is None or task_weights == "":
        return {}
    if isinstance(task_weights, Mapping):
        given = {key if key in names else TASK_LETTERS.get(key, key): value for key, value in task_weights.items()}
    else:
        listed = task_weights if isinstance(task_weights, Sequence) else [task_weights]
        values = listed.split(",") if isinstance(listed, str) else list(listed)
        if values and len(values) != len(names):
            raise ConfigError(
                f"client.task_weights has {len(values)} weights for the {len(names)} tasks {list(names)}."
            )
        given = dict(zip(names, values, strict=False))
    weights: dict[Any, float] = {}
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

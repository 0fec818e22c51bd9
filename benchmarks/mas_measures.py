"""Other ways to measure how tasks help each other, for the MAS study. Each stands in for `Lookahead`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from easyfl_ext.algorithms.mas import trainer
from easyfl_ext.algorithms.mas.affinity import Lookahead

Losses = Mapping[str, Tensor]
TaskLosses = Callable[[object], Losses]
Rate = float | Tensor


class SmallStep(Lookahead):
    """A step at a hundredth of the rate, which cannot overshoot."""

    def measure(self, x: object, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        return super().measure(x, losses, task_losses, rate / 100, 0.0)


class NormalisedStep(Lookahead):
    """A step of one length for every source, so that tasks with large gradients do not decide the groups."""

    def measure(self, x: object, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        lengths = self._gradients(losses).norm(dim=1).clamp(min=1e-12)
        # The same values, with gradients of length 1.
        scaled = {
            task: loss.detach() + (loss - loss.detach()) / length
            for (task, loss), length in zip(losses.items(), lengths, strict=True)
        }
        return super().measure(x, scaled, task_losses, rate / 10, 0.0)

    def _gradients(self, losses: Losses) -> Tensor:
        encoder = list(self._model.get_submodule("encoder").parameters())
        rows = (torch.autograd.grad(loss, encoder, retain_graph=True) for loss in losses.values())
        return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


class Cosine(NormalisedStep):
    """The cosine between two tasks' gradients in the encoder."""

    def measure(self, x: object, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        directions = functional.normalize(self._gradients(losses), dim=1)
        return (directions @ directions.T).double()


class SecondBatch(Lookahead):
    """The step is scored on the batch that was measured before this one, which is mostly another client's."""

    seen: ClassVar[list[tuple[object, TaskLosses]]] = []

    def measure(self, x: object, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        self.seen[:] = [*self.seen[-1:], (x, task_losses)]
        if len(self.seen) == 1:
            return torch.full((len(losses), len(losses)), torch.nan, dtype=torch.float64)
        x, task_losses = self.seen[0]
        with torch.no_grad():
            buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
            before = task_losses(functional_call(self._model, buffers, (x,)))
        # The second batch's values, with the first one's gradients.
        mixed = {task: before[task] + (loss - loss.detach()) for task, loss in losses.items()}
        return super().measure(x, mixed, task_losses, rate, weight_decay)


MEASURES = {
    "lookahead": Lookahead,
    "second batch": SecondBatch,
    "small step": SmallStep,
    "normalised step": NormalisedStep,
    "cosine": Cosine,
}


@contextmanager
def measuring_by(name: str) -> Iterator[None]:
    """For runs in this process."""
    SecondBatch.seen.clear()
    with mock.patch.object(trainer, "Lookahead", MEASURES[name]):
        yield

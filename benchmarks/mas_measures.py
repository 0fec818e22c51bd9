"""The measures of affinity that the MAS study compares, beside the two that `mas.measure` offers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.func import functional_call

from easyfl_ext.algorithms.mas.affinity import MEASURES, Cosine, Lookahead, encoder_parameters, gradients

Given = tuple[tuple[object, ...], dict[str, object]]
Losses = Mapping[str, Tensor]
TaskLosses = Callable[[object], Losses]
Rate = float | Tensor


class SmallStep(Lookahead):
    """A step at a hundredth of the rate, which cannot overshoot."""

    def measure(self, given: Given, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        return super().measure(given, losses, task_losses, rate / 100, 0.0)


class NormalisedStep(Lookahead):
    """A step of one length for every source, so that tasks with large gradients do not decide the groups."""

    def measure(self, given: Given, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        encoder = encoder_parameters(self._model)
        by_task = (gradients(loss, encoder, self._model).values() for loss in losses.values())
        lengths = [torch.cat([part.flatten() for part in parts]).norm().clamp(min=1e-12) for parts in by_task]
        # The same values, with gradients of length 1.
        scaled = {
            task: loss.detach() + (loss - loss.detach()) / length
            for (task, loss), length in zip(losses.items(), lengths, strict=True)
        }
        return super().measure(given, scaled, task_losses, rate / 10, 0.0)


class SecondBatch(Lookahead):
    """The step is scored on the batch that was measured before this one, which is mostly another client's."""

    seen: ClassVar[list[tuple[Given, TaskLosses]]] = []

    def measure(self, given: Given, losses: Losses, task_losses: TaskLosses, rate: Rate, weight_decay: float) -> Tensor:
        self.seen[:] = [*self.seen[-1:], (given, task_losses)]
        if len(self.seen) == 1:
            return torch.full((len(losses), len(losses)), torch.nan, dtype=torch.float64)
        given, task_losses = self.seen[0]
        with torch.no_grad():
            buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
            before = task_losses(functional_call(self._model, buffers, *given))
        # The second batch's values, with the first one's gradients.
        mixed = {task: before[task] + (loss - loss.detach()) for task, loss in losses.items()}
        return super().measure(given, mixed, task_losses, rate, weight_decay)


CANDIDATES = {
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
    with mock.patch.dict(MEASURES, lookahead=CANDIDATES[name]):
        yield

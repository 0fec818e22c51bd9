"""The step loop: local epochs of one client, or of several that are stacked. It reads nothing from the device."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.optim import Optimizer

from easyfl_ext.config.settings import Settings
from easyfl_ext.figures.ledger import Later
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.tasks.scope import TurnScope, in_proof
from easyfl_ext.training import rates
from easyfl_ext.training.batches import local_epochs, sample_count
from easyfl_ext.training.step import LOSS, Figures, Step, Stepper

__all__ = ["Epoch", "Learner", "follow_plateau", "train"]
#: In the proof of the fast path: a step that is watched, one that is captured, and two replays.
PROOF_STEPS = 4


class StepTaker(Protocol):
    """A form of the step: `Stepper` for one client, `StackedTrainer` for several."""

    def rate(self) -> float: ...

    def next_epoch(self) -> None: ...

    def take(self, who: slice, groups: Sequence[Sequence[Batch]]) -> Figures: ...

    def close(self) -> None: ...


@dataclass
class Epoch:
    """One client's batch losses and sizes, which fill as the ledger is read."""

    steps: int = 0
    losses: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)

    def mean(self) -> float:
        """Zero where no sample had a label."""
        return sum(loss * size for loss, size in zip(self.losses, self.sizes, strict=True)) / (sum(self.sizes) or 1)


@dataclass
class Learner:
    """A client's part in the loop. Its epochs' mean losses end up in `means`, and are logged under `tag`.

    `log` gets whatever else a step logged. `active` is entered around the start of an epoch, where a loader shuffles.
    """

    loader: Iterable[Batch]
    scope: TurnScope
    tag: str | None
    log: Callable[[str, float, float], None] | None = None
    after_epoch: Callable[[Epoch], None] = lambda _: None
    active: Callable[[], AbstractContextManager[object]] = nullcontext
    means: list[Later] = field(default_factory=list)


def train(step: Step, learner: Learner, conf: Settings, epochs: int) -> list[Later]:
    """Train one client. Returns each epoch's mean loss.

    Args:
        step: What each step does.
        learner: The batches, and where their figures go.
        conf: The client's config.
        epochs: How many, unless `conf.local_steps` is set.
    """
    run_steps(Stepper(step, learner.scope), [learner], conf, epochs)
    return learner.means


def follow_plateau(plateau: rates.PlateauSchedule, epoch: Epoch, optimizer: Optimizer, scope: TurnScope) -> None:
    """The one schedule that needs the losses at once.

    Args:
        plateau: The client's schedule.
        epoch: The one that has just ended.
        optimizer: Gets the new rate.
        scope: The turn's.
    """
    scope.ledger.read()
    rates.set_rate(optimizer, plateau.observe(epoch.losses, optimizer.param_groups[0]["lr"]))


def run_steps(steps: StepTaker, learners: Sequence[Learner], conf: Settings, epochs: int) -> None:
    """Learners that train together share one ledger."""
    accumulated, limit = getattr(conf, "virtual_batch_multiplier", 1), getattr(conf, "local_steps", None)
    schedules = [local_epochs(learner.loader, epochs, limit and limit * accumulated) for learner in learners]
    if in_proof.get():
        schedules = [_cut_short(schedule, accumulated, 1 if limit else epochs) for schedule in schedules]
    while True:
        passes = list(map(_next_pass, learners, schedules))
        if all(batches is None for batches in passes):
            break
        if rates.has_run_out(conf, steps.rate()):
            learners[0].scope.warn(rates.run_out_warning(conf))
            break
        steps.next_epoch()
        records = [Epoch() for _ in learners]
        for groups in itertools.zip_longest(*(_in_groups(batches, accumulated) for batches in passes)):
            for who in _equal_runs(groups):
                vector, entries = steps.take(who, groups[who])
                log = learners[who.start].log or learners[who.start].scope.metrics.add
                learners[0].scope.ledger.add(vector, functools.partial(_deliver, entries, records[who], log))
                for learner, record, group in zip(learners[who], records[who], groups[who], strict=True):
                    record.steps += 1
                    learner.scope.batches += len(group)
        for learner, record in zip(learners, records, strict=True):
            if record.steps:
                _end_epoch(learner, record)
    steps.close()


def _cut_short(schedule: Iterator[Iterator[Batch]], accumulated: int, epochs: int) -> Iterator[Iterator[Batch]]:
    """Later epochs keep one step, as a client's hooks may count on a loss for each."""
    for epoch, batches in enumerate(itertools.islice(schedule, epochs)):
        yield itertools.islice(batches, accumulated * (1 if epoch else PROOF_STEPS))


def _next_pass(learner: Learner, epochs: Iterator[Iterator[Batch]]) -> Iterator[Batch] | None:
    with learner.active():
        return next(epochs, None)


def _in_groups(batches: Iterator[Batch] | None, size: int) -> Iterator[list[Batch]]:
    while batches is not None and (group := list(itertools.islice(batches, size))):
        yield group


def _equal_runs(groups: Sequence[list[Batch] | None]) -> Iterator[slice]:
    """The stretches of neighbours with batches of one length. Stepping those together needs no padding."""
    if len(groups) == 1:
        yield slice(0, 1)
        return
    start = 0
    for length, alike in itertools.groupby(sample_count(group[0]) if group else 0 for group in groups):
        end = start + len(list(alike))
        if length:
            yield slice(start, end)
        start = end


def _deliver(
    entries: Any, records: list[Epoch], log: Callable[[str, float, float], None], numbers: list[float]
) -> None:
    owners = itertools.cycle(records)
    for tag, value, weight in entries:
        value = numbers[value[0]] if type(value) is list else value
        weight = numbers[weight[0]] if type(weight) is list else weight
        if tag == LOSS:
            record = next(owners)
            record.losses.append(value)
            record.sizes.append(weight)
        else:
            log(tag, value, weight)


def _end_epoch(learner: Learner, record: Epoch) -> None:
    # What waits in the ledger must not refer to the client, or its model could not be used again.
    ledger, metrics, tag = learner.scope.ledger, learner.scope.metrics, learner.tag
    learner.means.append(Later(ledger, record.mean))
    if tag:
        ledger.then(lambda: metrics.add(tag, record.mean(), sum(record.sizes)))
    learner.after_epoch(record)

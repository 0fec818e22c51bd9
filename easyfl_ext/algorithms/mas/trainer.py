"""A client's multi-task training loop."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.mas.affinity import MEASURES, transference_tag
from easyfl_ext.algorithms.mas.groups import parts_of
from easyfl_ext.config import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks import Objective
from easyfl_ext.training import (
    Later,
    Metrics,
    Program,
    Step,
    Tape,
    loop,
    losses_code,
    model_call,
    model_output,
    rates,
    sample_count,
    settle,
    turn_scope,
    weighted,
    widened,
)
from easyfl_ext.types import Device, Tree

Table = dict[str, dict[str, float]]


class Trainer:
    """Trains a multi-task model for a round, each group of a split one in turn, and measures the transference.

    `criteria` comes from `get_losses` or a client's `load_loss_fn`. The model and the optimiser may be None until
    `update`. Between turns a trainer keeps its rate, `lr`, and neither of those.
    """

    def __init__(
        self,
        cid: str,
        conf: Settings,
        train_loader: Any,
        model: nn.Module | None,
        optimizer: Any,
        criteria: Objective,
        device: Device,
    ) -> None:
        if not isinstance(criteria, Objective) or not criteria.is_multi_task:
            raise ConfigError("A Trainer needs several tasks' losses, as get_losses or BaseClient.load_loss_fn gives.")
        self.cid, self.conf, self.train_loader, self.criteria = cid, conf, train_loader, criteria
        self.lr: float | None = None
        #: The mean loss of each epoch of the last `train`, summed over the groups.
        self.epoch_losses: list[float] = []
        self._schedules: list[rates.PlateauSchedule] = []
        self.update(model, optimizer, device)

    def update(self, model: Any, optimizer: Any, device: Device) -> None:
        """Take this round's model and optimiser."""
        self.model, self.optimizer, self.device = model, optimizer, device
        if optimizer is not None:
            self.lr = optimizer.param_groups[0]["lr"]

    def train(self) -> Table:
        """Run the local epochs. Returns the mean transference, source -> target -> score; without lookahead, {}.

        A pair that no measured batch had targets for is NaN.
        """
        if self.model is None or self.optimizer is None:
            raise ConfigError("Call trainer.update(model, optimizer, device) before trainer.train().")
        # Outside a run there is no turn, and this call has a scope of its own.
        with turn_scope().entered() as scope:
            scope.after_upload.append(lambda: self.update(None, None, self.device))
            parts, measured, table = parts_of(self.model.train()), Metrics(), Table()
            rates = self._starting_rates(len(parts))
            scope.metrics.add("lr", max(rates))
            by_part = [self._train_part(part, place, rates[place], measured) for place, part in enumerate(parts)]
        self.lr = max(kept.rate or rate for kept, rate in zip(self._schedules, rates, strict=True))
        epochs = itertools.zip_longest(*by_part, fillvalue=0.0)
        losses = [Later(scope.ledger, functools.partial(_total, means)) for means in epochs]
        samples = len(getattr(self.train_loader, "dataset", ())) or 1
        scope.ledger.then(functools.partial(_report, scope.metrics, losses, samples, measured, self.criteria, table))
        # The built-in client leaves the figures on the device, and the table fills when the ledger is read.
        self.epoch_losses = cast(list[float], list(losses))
        if scope.may_defer and not scope.lane.checks_models:
            scope.ledger.then(lambda: settle(self.epoch_losses))
        else:
            scope.ledger.read()
            settle(self.epoch_losses)
        return table

    def state_dict(self) -> Tree:
        return {"lr": self.lr, "schedules": [kept.state_dict() for kept in self._schedules]}

    def load_state_dict(self, state: Tree) -> None:
        self.lr, self._schedules = state["lr"], [rates.PlateauSchedule(**kept) for kept in state["schedules"]]

    def _starting_rates(self, parts: int) -> list[float]:
        """Under the custom schedule each group halves its own rate, going on from where the merged model's stood."""
        if len(self._schedules) != parts:
            merged = self._schedules[0].state_dict() if self._schedules else {}
            self._schedules = [rates.PlateauSchedule(**merged) for _ in range(parts)]
        rate, highest = self.optimizer.param_groups[0]["lr"], max(kept.rate or 0 for kept in self._schedules)
        return [rate * kept.rate / highest if kept.rate else rate for kept in self._schedules]

    def _train_part(self, model: nn.Module, place: int, rate: float, measured: Metrics) -> list[Later]:
        conf, optimizer, scope, metrics = self.conf, self.optimizer, turn_scope(), turn_scope().metrics
        rates.set_rate(optimizer, rate)
        looks_ahead = getattr(conf, "lookahead", "n") in ("y", True) and self.measure() in MEASURES
        every, numbers = getattr(conf, "lookahead_step", 10), itertools.count()

        def is_measured() -> bool:
            return looks_ahead and next(numbers) % every == 0 and optimizer.param_groups[0]["lr"] > 0

        def log(tag: str, value: float, weight: float) -> None:
            (measured if tag.startswith("transference/") else metrics).add(tag, value, weight)

        def after_epoch(epoch: loop.Epoch) -> None:
            if rates.rate_type(conf) == rates.LR_CUSTOM:
                loop.follow_plateau(self._schedules[place], epoch, optimizer, scope)

        step = Step(
            model, optimizer, functools.partial(self._loss, model), self.device, getattr(conf, "clip_grad", None)
        )
        step.variant, step.describe = is_measured, self._describe_steps
        scope.adapt_step(step)
        return loop.train(step, loop.Learner(self.train_loader, scope, None, log, after_epoch), conf, conf.local_epoch)

    def measure(self) -> str:
        """The run's `mas.measure`."""
        return getattr(getattr(self.conf, "mas", None), "measure", "lookahead")

    def _describe_steps(self) -> Program | str:
        if type(self) is not Trainer:
            return f"{type(self).__name__} is a trainer of the user's own"
        return Program("tasks", [], losses_code(self.criteria), is_open=self.criteria is not turn_scope().objective)

    def _loss(self, model: nn.Module, batch: Any, is_measured: bool, rate: float | Tensor) -> Tensor:
        """A batch's weighted loss. A measured batch also logs its transference."""
        x, y, tape = batch[0], batch[1], turn_scope().metrics
        lookahead = MEASURES[self.measure()](model) if is_measured else None
        total, losses = self.criteria.tracked(model_output(model, batch), y, sample_count(batch), tape)
        if lookahead is not None:
            decay = self.optimizer.param_groups[0].get("weight_decay", 0.0)
            given = model_call().arguments(model, x, y)
            scores = lookahead.measure(
                given, losses, lambda out: self.criteria.task_losses(widened(out), y), rate, decay
            )
            # A pair counts only on batches that have targets for both of its tasks.
            is_present = torch.stack([scores.new_ones(()) * self.criteria.count(task, y, 1) for task in losses]) > 0
            counts = is_present[:, None] & is_present & scores.isfinite()
            tags = [transference_tag(source, target) for source in losses for target in losses]
            cast(Tape, tape).add_each(tags, torch.where(counts, scores, 0.0), counts)
        return weighted(total, losses, self.criteria, model)


def _total(means: Sequence[Any]) -> float:
    return sum(map(float, means))


def _report(
    metrics: Metrics, losses: list[Later], samples: int, measured: Metrics, criteria: Objective, table: Table
) -> None:
    if losses:
        metrics.add("train/loss", _total(losses) / len(losses), samples)
    means = measured.means()
    for source, target in itertools.product(criteria.tasks, repeat=2) if means else ():
        tag = transference_tag(source, target)
        table.setdefault(source, {})[target] = means.get(tag, math.nan)
        if tag in means:
            metrics.add(tag, means[tag])

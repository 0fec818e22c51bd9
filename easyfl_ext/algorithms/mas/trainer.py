"""A client's multi-task training loop."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.mas.affinity import Lookahead, transference_tag
from easyfl_ext.algorithms.mas.groups import parts_of
from easyfl_ext.client import schedule
from easyfl_ext.client.batches import autocast, local_epochs, moved_batches, sample_count, widened
from easyfl_ext.errors import ConfigError
from easyfl_ext.metrics import Metrics
from easyfl_ext.scope import current_turn, turn_scope
from easyfl_ext.tasks import Objective


class Trainer:
    """Trains a multi-task model for a round, each group of a split one in turn, and measures the transference.

    `criteria` comes from `get_losses` or a client's `load_loss_fn`. The model and the optimiser may be None until
    `update`. Between turns a trainer keeps its rate, `lr`, and neither of those.
    """

    def __init__(
        self, cid: str, conf: Any, train_loader: Any, model: Any, optimizer: Any, criteria: Objective, device: Any
    ) -> None:
        if not isinstance(criteria, Objective) or not criteria.is_multi_task:
            raise ConfigError("A Trainer needs several tasks' losses, as get_losses or BaseClient.load_loss_fn gives.")
        self.cid, self.conf, self.train_loader, self.criteria = cid, conf, train_loader, criteria
        self.lr: float | None = None
        #: The mean loss of each epoch of the last `train`, summed over the groups.
        self.epoch_losses: list[float] = []
        self._schedules: list[schedule.PlateauSchedule] = []
        self.update(model, optimizer, device)

    def update(self, model: Any, optimizer: Any, device: Any) -> None:
        """Take this round's model and optimiser."""
        self.model, self.optimizer, self.device = model, optimizer, device
        if optimizer is not None:
            self.lr = optimizer.param_groups[0]["lr"]

    def train(self) -> dict[str, dict[str, float]]:
        """Run the local epochs. Returns the mean transference, source -> target -> score; without lookahead, {}."""
        if self.model is None or self.optimizer is None:
            raise ConfigError("Call trainer.update(model, optimizer, device) before trainer.train().")
        if turn := current_turn.get():
            turn.after_upload.append(lambda: self.update(None, None, self.device))
        parts, transference = parts_of(self.model.train()), Metrics()
        rates = self._starting_rates(len(parts))
        turn_scope().metrics.add("lr", max(rates))
        by_part = [self._train_part(part, place, rates[place], transference) for place, part in enumerate(parts)]
        self.lr = max(kept.rate or rate for kept, rate in zip(self._schedules, rates, strict=True))
        self.epoch_losses = [sum(means) for means in itertools.zip_longest(*by_part, fillvalue=0.0)]
        if self.epoch_losses:
            samples = len(getattr(self.train_loader, "dataset", ())) or 1
            turn_scope().metrics.add("train/loss", sum(self.epoch_losses) / len(self.epoch_losses), samples)
        return self._report(transference.means())

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.lr, "schedules": [kept.state_dict() for kept in self._schedules]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr, self._schedules = state["lr"], [schedule.PlateauSchedule(**kept) for kept in state["schedules"]]

    def _starting_rates(self, parts: int) -> list[float]:
        """Under the custom schedule each group halves its own rate, going on from where the merged model's stood."""
        if len(self._schedules) != parts:
            merged = self._schedules[0].state_dict() if self._schedules else {}
            self._schedules = [schedule.PlateauSchedule(**merged) for _ in range(parts)]
        rate, highest = self.optimizer.param_groups[0]["lr"], max(kept.rate or 0 for kept in self._schedules)
        return [rate * kept.rate / highest if kept.rate else rate for kept in self._schedules]

    def _train_part(self, model: nn.Module, place: int, rate: float, transference: Metrics) -> list[float]:
        conf, optimizer, means = self.conf, self.optimizer, []
        schedule.set_rate(optimizer, rate)
        multiplier = getattr(conf, "virtual_batch_multiplier", 1)
        looks_ahead = getattr(conf, "lookahead", "n") in ("y", True)
        every, numbers = getattr(conf, "lookahead_step", 10), itertools.count()
        steps = getattr(conf, "local_steps", None)
        for batches in local_epochs(self.train_loader, conf.local_epoch, steps and steps * multiplier):
            if schedule.has_run_out(conf, optimizer.param_groups[0]["lr"]):
                break
            losses, sizes = [], []
            for virtual_batch in _in_groups(moved_batches(batches, model, self.device), multiplier):
                optimizer.zero_grad()
                samples = sum(map(sample_count, virtual_batch))
                for batch in virtual_batch:
                    measures = looks_ahead and next(numbers) % every == 0
                    loss = self._forward(model, batch, transference if measures else None)
                    (loss if len(virtual_batch) == 1 else loss * (sample_count(batch) / samples)).backward()
                    losses.append(loss.detach())
                    sizes.append(sample_count(batch))
                if getattr(conf, "clip_grad", None):
                    nn.utils.clip_grad_norm_(model.parameters(), conf.clip_grad)
                optimizer.step()
            if losses:
                values = torch.stack(losses).tolist()
                means.append(sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes))
                if schedule.rate_type(conf) == schedule.LR_CUSTOM:
                    schedule.end_epoch(self._schedules[place], values, optimizer)
        optimizer.zero_grad()
        return means

    def _forward(self, model: nn.Module, batch: Any, transference: Metrics | None) -> Tensor:
        """A batch's weighted loss. With `transference`, the batch is also measured into it."""
        x, y, group = batch[0], batch[1], self.optimizer.param_groups[0]
        lookahead = Lookahead(model) if transference is not None and group["lr"] > 0 else None
        with autocast(self.device):
            total, losses = self.criteria.tracked(widened(model(x)), y, sample_count(batch), turn_scope().metrics)
            if lookahead is None or transference is None:
                return total
            scores = lookahead.measure(
                x,
                losses,
                lambda output: self.criteria.task_losses(widened(output), y),
                group["lr"],
                group["weight_decay"],
            )
        # A pair counts only on batches that have targets for both of its tasks.
        is_present = [float(self.criteria.count(task, y, 1)) > 0 for task in losses]
        for (source, has_source), row in zip(zip(losses, is_present, strict=True), scores.tolist(), strict=True):
            for target, has_target, score in zip(losses, is_present, row, strict=True):
                if has_source and has_target and math.isfinite(score):
                    transference.add(transference_tag(source, target), score)
        return total

    def _report(self, means: dict[str, float]) -> dict[str, dict[str, float]]:
        table: dict[str, dict[str, float]] = {}
        for source, target in itertools.product(self.criteria.tasks, repeat=2) if means else ():
            tag = transference_tag(source, target)
            table.setdefault(source, {})[target] = means.get(tag, 0.0)
            if tag in means:
                turn_scope().metrics.add(tag, means[tag])
        return table


def _in_groups(batches: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(batches)
    while group := list(itertools.islice(iterator, size)):
        yield group

"""The MAS client."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor, nn

from easyfl_ext.algorithms.mas import updates
from easyfl_ext.algorithms.mas.affinity import encoder_parameters
from easyfl_ext.algorithms.mas.trainer import Trainer
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.privacy import privacy_unit
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective, decoder_keys, keep_decoders
from easyfl_ext.tracking import details
from easyfl_ext.training import Metrics, Step, rates, turn_scope
from easyfl_ext.types import CPU, Device
from easyfl_ext.weights import ModelCopier, difference, to_vector


@dataclass
class MASClientOptions:
    lookahead: str = option("n", choices=("y", "n"), aliases={True: "y", False: "n", "true": "y", "false": "n"})
    lookahead_step: int = option(10, at_least=1)


class MASClient(BaseClient):
    """Trains all tasks with a `Trainer`, and holds no model between turns."""

    replayable = standard_steps = self_contained = True
    #: Whether its `train` serves `mas.measure=updates`.
    measures_updates = True
    transient = ("_task_loss",)
    unused_hooks = ("pretrain_setup", "run_epochs")
    #: While `compute_loss` runs within the trainer's step: the loss of the group whose step it is.
    _task_loss: Callable[[Batch], Tensor] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        conf = self.conf
        loader, criteria = self.load_loader(conf), cast(Objective, self.load_loss_fn(conf))
        self.trainer = Trainer(self.cid, conf, loader, None, None, criteria, self.device)

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_multi_task(model)

    def scheduled_rate(self, conf: Settings) -> float:
        is_own = conf.optimizer.lr_type == "custom" and self.trainer.lr is not None
        return float(self.trainer.lr or 0) if is_own else super().scheduled_rate(conf)

    def train(self, conf: Settings, device: Device = CPU) -> None:
        self._put_model_on(device)
        self.trainer.update(self.model, self.load_optimizer(conf), device)
        by_updates = conf.lookahead == "y" and self.trainer.measure() == updates.UPDATES
        start, rate = ModelCopier(self.model).copy(device) if by_updates else None, self.trainer.lr
        transference = self.trainer.train()
        self.train_loss = self.trainer.epoch_losses
        if start is not None:
            self._send_updates(start, float(rate or 0), conf, device)
        elif conf.lookahead == "y":
            turn_scope().ledger.then(functools.partial(_log_transference, conf.round_id, self.cid, transference))

    def compute_loss(self, batch: Batch) -> Tensor:
        """After the split it runs for each group in turn, with that group's model as `self.model`."""
        return super().compute_loss(batch) if self._task_loss is None else self._task_loss(batch)

    def _send_updates(self, start: nn.Module, rate: float, conf: Settings, device: Device) -> None:
        """Train each task that this turn had targets for, alone from `start`, and send how it moves the encoder."""
        scope, tasks, is_private = turn_scope(), self.trainer.criteria.tasks, bool(privacy_unit(cast(Any, conf)))
        scope.ledger.read()
        trained, local = scope.metrics.means(), self.local_keys(start, conf)
        shared = {name: own.detach() for name, own in encoder_parameters(start).items() if name not in local}
        width, copier = updates.PRIVATE_WIDTH if is_private else updates.MOST_NUMBERS // len(tasks), ModelCopier(start)
        sketches = {}
        for task in (task for task in tasks if shared and f"train/loss/{task}" in trained):
            keep_decoders(model := copier.copy(device), [task])
            self._train_aside(model, rate, conf, device)
            update = to_vector({name: difference(model.get_parameter(name).detach(), shared[name]) for name in shared})
            # A task may diverge alone, where the turn itself is sound.
            if update.isfinite().all():
                sketches[task] = updates.sketch(update, width, conf.seed) * self.aggregation_weight
        if is_private:
            for tag, value in updates.as_figures(sketches, conf.privacy.figure_clip_norm).items():
                scope.metrics.add(tag, value)
        elif sketches:
            self.extras[updates.UPDATES] = sketches

    def _train_aside(self, model: nn.Module, rate: float, conf: Settings, device: Device) -> None:
        """Train another model on the turn's batches. Only its work counts in the turn, for the clock."""
        scope, own = turn_scope(), self.model
        aside = replace(scope, metrics=Metrics(), after_upload=[], shuffles=0, batches=0, lane=None, may_defer=False)
        aside.task_weighting, aside.adapt_step, self.model = None, self._use_compute_loss, model
        try:
            with aside.entered(), seeded(*scope.address, "aside"):
                rates.set_rate(optimizer := self.load_optimizer(conf), rate)
                loader, criteria = self.trainer.train_loader, self.trainer.criteria
                Trainer(self.cid, conf, loader, model, optimizer, criteria, device).train()
        finally:
            self.model = own
        scope.batches += aside.batches

    def _adapt_step(self, step: Step) -> None:
        super()._adapt_step(step)
        self._add_penalty(step, self.penalty())
        self._use_compute_loss(step)

    def _use_compute_loss(self, step: Step) -> None:
        if type(self).compute_loss is not MASClient.compute_loss:
            step.loss = functools.partial(self._through_compute_loss, step.model, step.loss)
            step.describe = self._describe_steps

    def _through_compute_loss(
        self, part: nn.Module, loss: Callable[..., Tensor], batch: Batch, *more: object
    ) -> Tensor:
        whole, self.model, self._task_loss = self.model, part, lambda changed: loss(changed, *more)
        try:
            return self.compute_loss(batch)
        finally:
            self.model, self._task_loss = whole, None

    def post_upload(self) -> None:
        super().post_upload()
        self.model = self.compressed_model = cast(nn.Module, None)


def _log_transference(round_id: int, cid: str, transference: dict[str, dict[str, float]]) -> None:
    shown = {
        source: {target: float(f"{score:.4g}") for target, score in row.items()} for source, row in transference.items()
    }
    details.info("Round %d - Client %s transference: %s", round_id, cid, shown)


def require_multi_task(model: nn.Module) -> None:
    if not isinstance(getattr(model, "encoder", None), nn.Module) or not decoder_keys(model):
        raise ConfigError(
            "MAS needs several tasks, and a model with an `encoder` and `decoders` (a ModuleDict, task -> module, or a "
            "ModuleList beside such a dict `task_to_decoder`) that returns a dict, task -> output. "
            "Try data.dataset=rooms model=multitask."
        )

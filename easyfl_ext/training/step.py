"""One client's optimiser step: the only place where gradients are accumulated, penalised, clipped and applied."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from easyfl_ext.errors import ConfigError
from easyfl_ext.figures.metrics import Metrics, Number
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.torch_internals import foreach_add_
from easyfl_ext.training.batches import autocast, batch_mover, sample_count
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.training.fast.products import chosen_kernel
from easyfl_ext.training.fast.replay import Program, Replay, not_replayed, own_copy
from easyfl_ext.training.fast.reused_models import KeptModel
from easyfl_ext.training.optimizers import KeptUpdater, Updater
from easyfl_ext.types import Device

#: The tag under which a step notes each batch's loss.
LOSS = ""
NOT_KEPT = "the model is not one that a worker can keep between turns"
#: A number, or [n] for the nth of a vector.
Noted = float | list[int]
#: A step's figures: a vector, and entries (tag, value, weight).
Figures = tuple[Tensor, tuple[tuple[str, Noted, Noted], ...]]


class Tape(Metrics):
    """Stands in for a turn's metrics during a step, so that what the step logs becomes part of its result."""

    def __init__(self) -> None:
        super().__init__()
        self._vectors: list[Tensor] = []
        self._entries: list[tuple[str, Noted, Noted]] = []
        self._length = 0

    def add(self, tag: str, value: Number, weight: Number = 1.0) -> None:
        self.add_each([tag], value, weight)

    def add_each(self, tags: Sequence[str], values: Number, weights: Number) -> None:
        """`values` and `weights` are each a tensor with a number for each tag, or one plain number for all."""
        self._entries += zip(tags, self._note(values, len(tags)), self._note(weights, len(tags)), strict=True)

    def figures(self) -> Figures:
        vectors = self._vectors
        if len({(vector.dtype, vector.device) for vector in vectors}) > 1:
            device = next((vector.device for vector in vectors if not vector.is_cpu), "cpu")
            vectors = [vector.to(device, torch.float64, non_blocking=vector.is_cpu) for vector in vectors]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors), tuple(self._entries)

    def _note(self, numbers: Number, count: int) -> list[Noted]:
        if not isinstance(numbers, Tensor):
            return [numbers] * count
        self._vectors.append(numbers.detach().reshape(count))
        self._length += count
        return [[place] for place in range(self._length - count, self._length)]


@dataclass
class Step:
    """What a client wants of each step.

    `loss` gets a batch, what `variant` said of it, and the rate. `variant` runs before every batch and outside any
    graph, so it is where a loss may count. The penalty's gradient is `proximal` * w + `offsets`[w].
    """

    model: nn.Module
    optimizer: Optimizer
    loss: Callable[[Batch, Any, Number], Tensor]
    device: Device
    clip: float | None = None
    proximal: float = 0.0
    offsets: Mapping[Tensor, Tensor] = field(default_factory=dict)
    #: How many values a batch's loss is the mean of.
    count: Callable[[Batch], Number] = sample_count
    variant: Callable[[], Hashable] = lambda: None
    pre_step: Callable[[], None] | None = None
    post_step: Callable[[], None] | None = None
    #: Runs before each step and outside any graph. Steps for which it gives different values may do different things.
    kind: Callable[[], Hashable] | None = None
    #: What a replay must know of `loss` and the hooks, or why they cannot be replayed. Asked only on a GPU.
    describe: Callable[[], Program | str] = lambda: "nothing is known of the loss"


class Stepper:
    """Takes a `Step`, by replay where the turn's lane allows it."""

    def __init__(self, step: Step, scope: TurnScope) -> None:
        self._step, self._scope = step, scope
        lane: Lane | None = scope.lane
        self._updater, key = lane.updater(step.optimizer) if lane else (Updater(step.optimizer), None)
        self._parameters = list(step.model.parameters()) if step.clip else []
        self._move = batch_mover(step.model, step.device)
        self._penalised, self._offsets = list(step.offsets), list(step.offsets.values())
        self._replay = self._start_replay(lane, key) if lane else None

    def rate(self) -> float:
        return self._step.optimizer.param_groups[0]["lr"]

    def next_epoch(self) -> None:
        if self._replay:
            self._replay.next_epoch()

    def take(self, who: slice, groups: Sequence[Sequence[Batch]]) -> Figures:
        """One step on the batches of the only client's group."""
        lane, batches = self._scope.lane, [self._move(batch) for batch in groups[0]]
        kind, variants = self._step.kind and self._step.kind(), tuple(self._step.variant() for _ in batches)
        self._updater.follow_changes()
        if self._replay:
            return self._replay.run(lambda static: self._run(static, variants), batches, (kind, variants))
        if lane:
            lane.counts["ordinary"] += 1
        return self._run(own_copy(batches) if lane and lane.stream else batches, variants)

    def close(self) -> None:
        self._updater.zero_grad()
        if self._scope.lane and self._scope.lane.checks_models:
            self._updater.hand_back_state()

    def _run(self, batches: Sequence[Batch], variants: Sequence[Hashable]) -> Figures:
        step, scope, tape = self._step, self._scope, Tape()
        metrics, scope.metrics = scope.metrics, tape
        try:
            if isinstance(step.optimizer, LBFGS):
                self._run_with_closure(batches, variants)
            else:
                self._find_gradients(batches, variants)
                self._updater.step()
            if step.post_step:
                step.post_step()
        finally:
            scope.metrics = metrics
        return tape.figures()

    def _run_with_closure(self, batches: Sequence[Batch], variants: Sequence[Hashable]) -> None:
        if self._offsets and self._step.optimizer.defaults["line_search_fn"]:
            raise ConfigError("A line search would not see the penalty. Unset client.optimizer.args.line_search_fn.")
        tape = self._scope.metrics

        def closure() -> Any:
            loss = sum(self._find_gradients(batches, variants))
            # The step's figures are those of the weights that it began with.
            self._scope.metrics = Tape()
            return loss

        self._step.optimizer.step(closure)
        self._scope.metrics = tape

    def _find_gradients(self, batches: Sequence[Batch], variants: Sequence[Hashable]) -> list[Tensor]:
        """Returns each batch's share of the loss."""
        step, sizes, shares = self._step, list(map(self._step.count, batches)), []
        self._updater.zero_grad()
        for batch, variant, size in zip(batches, variants, sizes, strict=True):
            with autocast(step.device), chosen_kernel():
                loss = step.loss(batch, variant, self._updater.rate())
            self._scope.metrics.add(LOSS, loss, size)
            shares.append(loss if len(batches) == 1 else loss * (size / _at_least_one(sum(sizes))))
            if loss.requires_grad:
                shares[-1].backward()
        if self._offsets or step.clip or not self._updater.takes_sparse:
            self._make_dense()
        if self._offsets:
            self._add_penalty()
        if step.clip:
            nn.utils.clip_grad_norm_(self._parameters, step.clip)
        if step.pre_step:
            step.pre_step()
        return shares

    def _make_dense(self) -> None:
        for group in self._step.optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None and gradient.is_sparse:
                    if isinstance(self._step.optimizer, torch.optim.SparseAdam):
                        raise ConfigError("SparseAdam takes neither a penalty nor client.clip_grad. Use Adam.")
                    parameter.grad = gradient.to_dense()

    @torch.no_grad()
    def _add_penalty(self) -> None:
        """A parameter that the loss has not used stays put."""
        pairs = zip(self._penalised, self._offsets, strict=True)
        if used := [(weight.grad, weight, offset) for weight, offset in pairs if weight.grad is not None]:
            gradients, weights, offsets = zip(*used, strict=True)
            if self._step.proximal:
                foreach_add_(gradients, weights, alpha=self._step.proximal)
            foreach_add_(gradients, offsets)

    def _start_replay(self, lane: Lane, optimizer_key: Hashable | None) -> Replay | None:
        if lane.replayer is None:
            return None
        step, scope = self._step, self._scope
        described = model_obstacle(step.model, lane) or self._optimizer_obstacle(optimizer_key) or step.describe()
        if scope.task_weighting:
            described = "client.task_weighting chooses each batch's weights on the CPU"
        if isinstance(described, str):
            scope.warn(not_replayed(described))
            return None
        penalty_key = ("penalty", *map(id, self._penalised))
        if self._offsets:
            self._offsets = lane.staged(penalty_key, self._offsets)
        models = models_key(step.model, lane), scope.tasks
        key = (described.key, models, optimizer_key, step.clip, step.proximal, penalty_key)
        state = [*described.state, *(kept.model for kept in lane.lent), step.optimizer.param_groups]
        code = [*described.code, *models_code(lane.lent)]
        return lane.replayer.start(replace(described, key=key, state=state, code=code), scope.warn)

    def _optimizer_obstacle(self, key: Hashable | None) -> str | None:
        if not isinstance(self._updater, KeptUpdater):
            return f"the optimiser is not a plain SGD, Adam or AdamW ({type(self._step.optimizer).__name__})"
        if key is None:
            return "the optimiser holds parameters of the client's own, or is one of many"
        updated = set(map(id, self._updater.parameters))
        if any(own.requires_grad and id(own) not in updated for own in self._step.model.parameters()):
            return "the optimiser leaves out parameters that require a gradient"
        return None


def _at_least_one(count: Number) -> Number:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def model_obstacle(model: nn.Module, lane: Lane) -> str | None:
    """Why graphs cannot be made for `model`, which should be a kept model or a part of one."""
    if torch.is_autocast_enabled(lane.device_type):
        return "the client opens its own autocast, where execution.mixed_precision could be replayed"
    if not any(model is module for kept in lane.lent for module in kept.modules):
        return NOT_KEPT
    if not all(kept.is_intact() for kept in lane.lent):
        return "the client has changed its model's layers, hooks or attributes"
    return next((kept.replay_obstacle for kept in lane.lent if kept.replay_obstacle), None)


def models_key(model: nn.Module, lane: Lane) -> Hashable:
    return lane.generation, id(model), *((kept.serial, kept.flags(), kept.shared_addresses()) for kept in lane.lent)


def models_code(lent: Sequence[KeptModel]) -> list[object]:
    return [code for kept in lent for code in kept.code]


def losses_code(objective: Objective) -> list[object]:
    """The functions behind the tasks' losses, for a `Program`'s `code`.

    Args:
        objective: The run's tasks.
    """
    return [function for task in objective.tasks.values() for function in (task.loss, task.count)]

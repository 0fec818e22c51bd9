"""Trains several small clients at once, as one stacked model, with each client's own result.

`torch.func.vmap` runs the user's `forward` over the stack. Linear layers never form their weight's gradient: the
backward pass gives each layer's output gradient, and one in-place `baddbmm_` applies its product with the input.
"""

import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Batch, Inputs, Target
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.torch_internals import CAN_REUSE, parameter_slots
from easyfl_ext.training.batches import move_batch, sample_count
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.training.fast.replay import Program, Replay, not_replayed
from easyfl_ext.training.fast.reused_models import Blueprint, KeptModel
from easyfl_ext.training.fast.stacked_factors import Factors, StepRule
from easyfl_ext.training.fast.stacked_sgd import Stack
from easyfl_ext.training.step import LOSS, NOT_KEPT, Figures, Tape, losses_code
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import Weights, floating_type


def stack_parameters(model: nn.Module, clients: int, device: str) -> Weights:
    """Each trainable parameter, repeated along a new first axis."""
    return {
        name: parameter.detach()
        .to(device)
        .expand(clients, *parameter.shape)
        .clone(memory_format=torch.contiguous_format)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


class ParameterStack:
    """The stacked parameters of some clients, a model for each that lives in its row, and a spare `template`."""

    def __init__(self, blueprint: Blueprint, clients: int, is_checked: bool) -> None:
        copier, device = blueprint.copier, blueprint.device
        self.signature, self.values = copier.signature, stack_parameters(copier.model, clients, device)
        rows = [dict(zip(self.values, row, strict=True)) for row in zip(*self.values.values(), strict=True)]
        self.kept: list[KeptModel] = [
            KeptModel(blueprint, row, is_checked) for row in [*rows, None] if CAN_REUSE and self.signature
        ]
        if any(kept.blind_spot for kept in self.kept):
            self.kept = []
        models = [kept.model for kept in self.kept] or [copier.copy(device, row) for row in [*rows, None]]
        *self.models, self.template = models

    @classmethod
    def of(cls, lane: Lane, blueprint: Blueprint, clients: int) -> "ParameterStack":
        """The lane's own, refilled, if it has one that fits."""
        bench: ParameterStack | None = lane.bench
        if bench is not None and bench.signature == blueprint.copier.signature and len(bench.kept) > clients:
            used = [*bench.kept[:clients], bench.kept[-1]]
            if all(kept.refill(blueprint) for kept in used):
                return bench
        lane.bench = bench = used = None  # type: ignore[assignment]
        lane.forget()
        lane.bench = bench = cls(blueprint, clients, lane.checks_models)
        for kept in bench.kept:
            kept.note_holders()
        return bench


@dataclass
class StackedUpdates:
    """Some clients' changes of the parameters, of which no client's need ever be formed."""

    stacks: dict[str, Stack]

    def norms(self) -> list[float]:
        """Of each client's update, or a little more."""
        return torch.stack([stack.norms() for stack in self.stacks.values()]).square().sum(0).sqrt().tolist()

    def weighted_sum(self, weights: Sequence[float]) -> Weights:
        column = torch.tensor(weights, dtype=torch.float64)
        return {name: stack.weighted_sum(column) for name, stack in self.stacks.items()}


class StackedTrainer:
    """Trains `stacked`, from `stack_parameters`, in place.

    `template` is a spare copy of the model. `offsets` holds, for each client, the constant part of each gradient.
    `local` names the parameters in which the clients differ from the start.
    With the `starts` of all clients, `stacked` is only room to work in, and the result is `updates`.
    """

    def __init__(
        self,
        template: nn.Module,
        stacked: Weights,
        objective: Objective,
        rule: StepRule,
        offsets: Sequence[Mapping[str, Tensor | None]] = (),
        local: Collection[str] = (),
        lane: Lane | None = None,
        starts: Weights | None = None,
    ) -> None:
        self._template, self._objective = template.train(), objective
        self._dtype, self._device = floating_type(template), next(template.parameters()).device
        self._rule, self._lane, self._replay = rule, lane, cast(Replay | None, None)
        rate = torch.full((), rule.rate, dtype=self._dtype, device=self._device) if lane and lane.stream else None
        self._stacks = {
            name: Stack(
                values,
                _stack_offsets([own.get(name) for own in offsets], values),
                rule,
                name not in local,
                rate,
                starts[name] if starts else None,
            )
            for name, values in stacked.items()
        }
        self.updates = StackedUpdates(self._stacks) if starts else None
        # Adding it makes a layer's output part of the graph, even where nothing before that needs a gradient.
        self._zero = torch.zeros((), dtype=self._dtype, device=self._device, requires_grad=True)
        self._called: list[Stack] = []
        self._seen: list[Tensor] = []
        #: In a step, the weights that are not formed, and the tensors of their factors.
        self._deferred: dict[Stack, Factors] = {}
        self._parts: dict[Stack, tuple[Tensor, ...]] = {}
        self._slots: list[tuple[Tree, str, str]] = []
        names = {id(parameter): name for name, parameter in template.named_parameters() if name in stacked}
        for module in template.modules():
            own = {key: names[id(value)] for key, value in parameter_slots(module).items() if id(value) in names}
            self._slots += [(parameter_slots(module), key, name) for key, name in own.items()]
            if type(module) is nn.Linear and "weight" in own and "forward" not in vars(module):
                vars(module)["forward"] = functools.partial(self._linear, module, self._stacks[own["weight"]])
        self._originals = [slots[key] for slots, key, _ in self._slots]
        self._losses = torch.func.vmap(self._client_loss)

    def replay_on(self, bench: ParameterStack, scope: TurnScope) -> None:
        """Replay the steps, if the lane can. Whatever they use beside the bench moves into the lane's buffers."""
        lane = self._lane
        if lane is None or lane.replayer is None:
            return
        if not bench.kept:
            scope.warn(not_replayed(NOT_KEPT))
            return
        slots = [
            (name, field)
            for name, stack in self._stacks.items()
            for field in ("rate", "offset", "velocity")
            if getattr(stack, field) is not None
        ]
        template, clients = bench.kept[-1], len(next(iter(self._stacks.values())).values)
        key: Hashable = ("stack", clients, *slots)
        tensors = [getattr(self._stacks[name], field) for name, field in slots]
        zero, *tensors = lane.staged(key, [self._zero.detach(), *tensors])
        self._zero = zero.detach().requires_grad_()
        for (name, field), tensor in zip(slots, tensors, strict=True):
            setattr(self._stacks[name], field, tensor)
        key = (
            key,
            lane.generation,
            template.serial,
            template.shared_addresses(),
            self._rule.momentum,
            self._rule.decay,
        )
        self._replay = lane.replayer.start(
            Program(key, [], [*template.code, *losses_code(self._objective)]), scope.warn
        )

    def rate(self) -> float:
        return self._rule.rate

    def next_epoch(self) -> None:
        """Nothing changes between epochs."""

    def take(self, who: slice, groups: Sequence[Sequence[Batch]]) -> Figures:
        """One step of some clients, each on its group's one batch."""
        batch = move_batch(stack_batches([group[0][:2] for group in groups]), self._device, self._dtype)
        if self._replay:
            losses = self._replay.run(lambda static: self._step(who, *static), batch, (who.start, who.stop))
        else:
            losses = self._step(who, *batch)
        if self._lane:
            noted = [stack.factors.filled[who.start] for stack in self._stacks.values() if stack.factors]
            self._lane.counts["factored" if self.updates and any(noted) else "stacked"] += len(groups)
        tape, count = Tape(), self._objective.single_count
        sizes = torch.stack([count(y) for y in batch[1]]) if count else sample_count(groups[0][0])
        tape.add_each([LOSS] * len(groups), losses, sizes)
        return tape.figures()

    def _step(self, clients: slice, x: Inputs, y: Target) -> Tensor:
        self._deferred = {stack: own for stack in self._stacks.values() if (own := stack.factors_for(clients))}
        self._parts = {stack: factors.of(clients) for stack, factors in self._deferred.items()}
        leaves = [self._leaf(stack, clients) for stack in self._stacks.values()]
        self._called, self._seen = [], []
        losses, *seen = self._losses(x, y, *leaves, *itertools.chain(*self._parts.values()))
        inputs, outputs = seen[::2], seen[1::2]
        gradients = torch.autograd.grad(losses.sum(), [*leaves, *outputs], allow_unused=True)
        with torch.no_grad():
            for stack, layer_input, gradient in zip(self._called, inputs, gradients[len(leaves) :], strict=True):
                if gradient is not None:
                    stack.products.append((_as_rows(gradient), _as_rows(layer_input)))
            for stack, gradient in zip(self._stacks.values(), gradients, strict=False):
                stack.step(clients, gradient)
        return losses.detach()

    def close(self) -> None:
        """Finish the weights. Breaking the reference cycles frees the stack at once, not by the collector."""
        for stack in () if self.updates else self._stacks.values():
            stack.settle()
        for module in self._template.modules():
            vars(module).pop("forward", None)
        for (slots, key, _), original in zip(self._slots, self._originals, strict=True):
            slots[key] = original
        vars(self).clear()

    def _client_loss(self, x: Inputs, y: Target, *tensors: Tensor) -> tuple[Tensor, ...]:
        by_name, factors = dict(zip(self._stacks, tensors, strict=False)), iter(tensors[len(self._stacks) :])
        self._parts = {stack: tuple(next(factors) for _ in parts) for stack, parts in self._parts.items()}
        for slots, key, name in self._slots:
            slots[key] = by_name[name]
        return self._objective(self._objective.call(self._template, x, y), y), *self._seen

    def _linear(self, layer: nn.Linear, stack: Stack, x: Tensor) -> Tensor:
        output = x @ (self._deferred[stack].start if stack in self._deferred else layer.weight.detach()).mT
        if parts := self._parts.get(stack):
            steps, inputs, *drift = parts
            output = (output * (1 + drift[0].view(())) if drift else output) + x @ inputs.mT @ steps
        if not torch.is_grad_enabled():
            return output if layer.bias is None else output + layer.bias
        output = output + self._zero
        self._called.append(stack)
        self._seen += [x, output]
        # The model gets a new tensor, which it may change in place.
        return output.clone() if layer.bias is None else output + layer.bias

    def _leaf(self, stack: Stack, clients: slice) -> Tensor:
        """What the model sees as the parameter. One that is out of date reads NaN, so a trial shows any use of it."""
        values = stack.values[clients]
        if stack in self._deferred:
            seen = values.new_full((), torch.nan) if self._parts[stack] else self._deferred[stack].start
            values = seen.expand_as(values)
        return values.requires_grad_()


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, tensor.shape[-1])


def _stack_offsets(offsets: list[Tensor | None], like: Tensor) -> Tensor | None:
    if all(offset is None for offset in offsets):
        return None
    return torch.stack([torch.zeros_like(like[0]) if offset is None else offset for offset in offsets])


def stack_batches(batches: Sequence[Batch]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.stack(list(batches))
    if isinstance(first, dict):
        return {key: stack_batches([batch[key] for batch in batches]) for key in first}
    return tuple(stack_batches(parts) for parts in zip(*batches, strict=True))

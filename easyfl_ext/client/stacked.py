"""Trains several small clients at once, as one stacked model, with each client's own result.

`torch.func.vmap` runs the user's `forward` over the stack. Linear layers never form their weight's gradient: the
backward pass notes each layer's input and output gradient, and one in-place `baddbmm_` applies their product.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.client.batches import move_batch
from easyfl_ext.models.weights import floating_type
from easyfl_ext.tasks import Objective


@dataclass(frozen=True)
class StepRule:
    """SGD as torch defines it, with a proximal term that pulls like weight decay."""

    rate: float
    momentum: float = 0.0
    decay: float = 0.0


class _Stack:
    """One parameter of every client, and all that a step needs to update it."""

    def __init__(self, values: Tensor, offset: Tensor | None, rule: StepRule) -> None:
        self.values, self.offset, self.rule = values, offset, rule
        self.velocity = torch.zeros_like(values) if rule.momentum else None
        self.products: list[tuple[Tensor, Tensor]] = []

    def step(self, clients: slice, gradient: Tensor | None) -> None:
        """Apply the noted products and the ordinary `gradient`. A parameter that the loss never used stays put."""
        if gradient is None and not self.products:
            return
        rule, values = self.rule, self.values[clients]
        if self.velocity is None:
            target, keep, scale = values, 1 - rule.rate * rule.decay, -rule.rate
        else:
            target, keep, scale = self.velocity[clients], rule.momentum, 1.0
        for output_gradient, inputs in self.products:
            target.baddbmm_(output_gradient.mT, inputs, beta=keep, alpha=scale)
            keep = 1.0
        self.products.clear()
        if keep != 1.0:
            target.mul_(keep)
        if gradient is not None:
            target.add_(gradient, alpha=scale)
        if self.offset is not None:
            target.add_(self.offset[clients], alpha=scale)
        if self.velocity is not None:
            if rule.decay:
                target.add_(values, alpha=rule.decay)
            values.add_(target, alpha=-rule.rate)


class _StackedLinear(torch.autograd.Function):
    """x W^T + b for every client, on plain tensors whose first axis is the client."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, stack: _Stack) -> Tensor:
        return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[:2])
        context.stack = inputs[3]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        context.stack.products.append((gradient, x))
        needs_x, _, needs_bias, _ = context.needs_input_grad
        return torch.bmm(gradient, weight) if needs_x else None, None, gradient.sum(1) if needs_bias else None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], x: Tensor, weight: Tensor, bias: Any, stack: _Stack) -> Any:
        def clients_first(tensor: Tensor, axis: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

        x, bias = clients_first(x, axes[0]), None if bias is None else clients_first(bias, axes[2])
        output = _StackedLinear.apply(x.reshape(len(x), -1, x.shape[-1]), weight, bias, stack)
        return output.view(*x.shape[:-1], -1), 0


def _linear_forward(layer: nn.Linear, stack: _Stack, x: Tensor) -> Tensor:
    return _StackedLinear.apply(x, layer.weight, layer.bias, stack)


class StackedTrainer:
    """Takes over the trainable parameters of `models`, which become views into the stack.

    `template` is a spare copy of the model. `offsets` holds, for each client, the constant part of each gradient.
    """

    def __init__(
        self,
        template: nn.Module,
        models: Sequence[nn.Module],
        objective: Objective,
        rule: StepRule,
        offsets: Sequence[dict[str, Tensor | None]],
    ) -> None:
        self._template, self._objective = template.train(), objective
        self._dtype, self._device = floating_type(template), next(template.parameters()).device
        self._stacks: dict[str, _Stack] = {}
        by_client = [dict(model.named_parameters()) for model in models]
        for name, parameter in template.named_parameters():
            if parameter.requires_grad:
                values = torch.stack([parameters[name].detach() for parameters in by_client])
                for parameters, view in zip(by_client, values, strict=True):
                    parameters[name].data = view
                self._stacks[name] = _Stack(values, _stack_offsets([own.get(name) for own in offsets], values), rule)
        names = {id(parameter): name for name, parameter in template.named_parameters()}
        self._slots = [
            (module._parameters, key, names[id(parameter)])
            for module in template.modules()
            for key, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        for module in template.modules():
            weight = module._parameters.get("weight")
            if (
                type(module) is nn.Linear
                and "forward" not in vars(module)
                and weight is not None
                and weight.requires_grad
            ):
                module.forward = functools.partial(_linear_forward, module, self._stacks[names[id(weight)]])  # type: ignore[method-assign]
        self._losses = torch.func.vmap(self._client_loss)

    def step(self, clients: slice, x: Tensor, y: Any) -> Tensor:
        """One step of some clients, on batches stacked along the first axis. Returns each one's loss."""
        x, y = move_batch((x, y), self._device, self._dtype)
        leaves = [stack.values[clients].requires_grad_() for stack in self._stacks.values()]
        losses = self._losses(leaves, x, y)
        gradients = torch.autograd.grad(losses.sum(), leaves, allow_unused=True)
        with torch.no_grad():
            for stack, gradient in zip(self._stacks.values(), gradients, strict=True):
                stack.step(clients, gradient)
        return losses.detach()

    def close(self) -> None:
        """Break the template's reference cycles, so that the stack is freed at once and not by the collector."""
        for module in self._template.modules():
            vars(module).pop("forward", None)
        vars(self).clear()

    def _client_loss(self, parameters: list[Tensor], x: Tensor, y: Any) -> Tensor:
        by_name = dict(zip(self._stacks, parameters, strict=True))
        for slots, key, name in self._slots:
            slots[key] = by_name[name]  # type: ignore[assignment]
        return self._objective(self._template(x), y)


def _stack_offsets(offsets: list[Tensor | None], like: Tensor) -> Tensor | None:
    if all(offset is None for offset in offsets):
        return None
    return torch.stack([torch.zeros_like(like[0]) if offset is None else offset for offset in offsets])


def equal_runs(lengths: Sequence[int]) -> Iterator[slice]:
    """The stretches of neighbours with batches of one length. Stepping those together needs no padding."""
    start = 0
    for length, group in itertools.groupby(lengths):
        end = start + len(list(group))
        if length:
            yield slice(start, end)
        start = end


def stack_batches(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.stack(list(batches))
    if isinstance(first, dict):
        return {key: stack_batches([batch[key] for batch in batches]) for key in first}
    return tuple(stack_batches(parts) for parts in zip(*batches, strict=True))

"""Trains several small clients at once, as one stacked model, with each client's own result.

`torch.func.vmap` runs the user's `forward` over the stack. Linear layers never form their weight's gradient: the
backward pass gives each layer's output gradient, and one in-place `baddbmm_` applies its product with the input.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.client.batches import move_batch
from easyfl_ext.client.stack import Stack, StepRule
from easyfl_ext.models.weights import Weights, floating_type
from easyfl_ext.tasks import Objective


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


class StackedTrainer:
    """Trains `stacked`, from `stack_parameters`, in place.

    `template` is a spare copy of the model. `offsets` holds, for each client, the constant part of each gradient.
    `local` names the parameters in which the clients differ from the start.
    """

    def __init__(
        self,
        template: nn.Module,
        stacked: Weights,
        objective: Objective,
        rule: StepRule,
        offsets: Sequence[Mapping[str, Tensor | None]] = (),
        local: Collection[str] = (),
    ) -> None:
        self._template, self._objective = template.train(), objective
        self._dtype, self._device = floating_type(template), next(template.parameters()).device
        self._stacks = {
            name: Stack(values, _stack_offsets([own.get(name) for own in offsets], values), rule, name not in local)
            for name, values in stacked.items()
        }
        # Adding it makes a layer's output part of the graph, even where nothing before that needs a gradient.
        self._zero = torch.zeros((), dtype=self._dtype, device=self._device, requires_grad=True)
        self._called: list[Stack] = []
        self._seen: list[Tensor] = []
        self._slots: list[tuple[dict[str, Any], str, str]] = []
        names = {id(parameter): name for name, parameter in template.named_parameters() if name in stacked}
        for module in template.modules():
            own = {key: names[id(value)] for key, value in module._parameters.items() if id(value) in names}
            self._slots += [(module._parameters, key, name) for key, name in own.items()]
            if type(module) is nn.Linear and "weight" in own and "forward" not in vars(module):
                vars(module)["forward"] = functools.partial(self._linear, module, self._stacks[own["weight"]])
        self._losses = torch.func.vmap(self._client_loss)

    def step(self, clients: slice, x: Tensor, y: Any) -> Tensor:
        """One step of some clients, on batches stacked along the first axis. Returns each one's loss."""
        x, y = move_batch((x, y), self._device, self._dtype)
        for stack in self._stacks.values():
            if len(x) < len(stack.values):
                stack.settle()
        leaves = [_leaf(stack, clients) for stack in self._stacks.values()]
        factors = [factor for stack in self._stacks.values() for factor in stack.deferred]
        self._called, self._seen = [], []
        losses, *seen = self._losses(x, y, *leaves, *factors)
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
        for stack in self._stacks.values():
            stack.settle()
        for module in self._template.modules():
            vars(module).pop("forward", None)
        vars(self).clear()

    def _client_loss(self, x: Tensor, y: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        by_name, factors = dict(zip(self._stacks, tensors, strict=False)), iter(tensors[len(self._stacks) :])
        self._factors = {stack: (next(factors), next(factors)) for stack in self._stacks.values() if stack.deferred}
        for slots, key, name in self._slots:
            slots[key] = by_name[name]
        return self._objective(self._template(x), y), *self._seen

    def _linear(self, layer: nn.Linear, stack: Stack, x: Tensor) -> Tensor:
        output = x @ (stack.values[0] if stack.defers else layer.weight.detach()).mT
        if stack.deferred:
            steps, inputs = self._factors[stack]
            output = output + x @ inputs.mT @ steps
        if not torch.is_grad_enabled():
            return output if layer.bias is None else output + layer.bias
        output = output + self._zero
        self._called.append(stack)
        self._seen += [x, output]
        # The model gets a new tensor, which it may change in place.
        return output.clone() if layer.bias is None else output + layer.bias


def _leaf(stack: Stack, clients: slice) -> Tensor:
    """What the model sees as the parameter. One that is out of date reads NaN, so a trial shows any use of it."""
    values = stack.values.new_full((), torch.nan).expand_as(stack.values) if stack.deferred else stack.values[clients]
    return values.requires_grad_()


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, tensor.shape[-1])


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

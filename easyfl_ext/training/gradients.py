"""For a `compute_loss` that takes its gradient at other weights than the model's. All of it can be replayed."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.torch_internals import foreach_copy_
from easyfl_ext.training.fast.tracing import Draws
from easyfl_ext.training.step import Tape


def trainable(model: nn.Module) -> list[Tensor]:
    """The parameters that require a gradient.

    Args:
        model: Any module.
    """
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradients_of(loss: Tensor, parameters: Sequence[Tensor], retain_graph: bool = False) -> dict[Tensor, Tensor]:
    """The dense gradient of each parameter that the loss uses. No `grad` is touched.

    Args:
        loss: One number.
        parameters: Each must require a gradient.
        retain_graph: Whether the loss may be differentiated again.
    """
    if not loss.requires_grad or not parameters:
        return {}
    nodes = _nodes_behind(loss)
    with torch.autocast(loss.device.type, enabled=False):
        # A function written in Python, as a reentrant checkpoint is, may hide parameters from `autograd.grad`.
        if any(isinstance(node, BackwardCFunction) for node in nodes):
            others = [node.variable for node in nodes if hasattr(node, "variable")]
            found = _by_backward(loss, parameters, others, retain_graph)
        else:
            found = torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True)
    return {own: part.to_dense() for own, part in zip(parameters, found, strict=True) if part is not None}


def _nodes_behind(loss: Tensor) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes


def _by_backward(
    loss: Tensor, parameters: Sequence[Tensor], others: Sequence[Tensor], retain_graph: bool
) -> Sequence[Tensor | None]:
    before = {own: own.grad for own in (*parameters, *others)}
    for own in before:
        own.grad = None
    try:
        loss.backward(retain_graph=retain_graph)
        return [own.grad for own in parameters]
    finally:
        for own, gradient in before.items():
            own.grad = gradient


def with_gradients(loss: Tensor, gradients: Mapping[Tensor, Tensor]) -> Tensor:
    """A loss of the same value, whose backward pass gives each tensor the gradient listed for it.

    Args:
        loss: Only its value is used.
        gradients: By parameter.
    """
    return _GivenGradients.apply(loss.detach(), list(gradients.values()), *gradients)


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor[0] for gradient in ctx.gradients)


@contextmanager
def parameters_at(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give parameters other values for a block, and their own back after it, bit for bit.

    Args:
        values: By parameter.
    """
    before = [parameter.detach().clone() for parameter in values]
    _assign(list(values), list(values.values()))
    try:
        yield
    finally:
        _assign(list(values), before)


class Passes:
    """Made before the first pass over a batch, it lets further ones start as that did."""

    def __init__(self) -> None:
        self._draws, self._weighting = Draws(), copy.deepcopy(turn_scope().task_weighting)

    @contextmanager
    def another(self, model: nn.Module | None = None) -> Iterator[None]:
        """A pass with the same dropout masks and task weights. It logs nothing, and leaves `model` its buffers.

        Args:
            model: The module whose buffers to put back, if any.
        """
        scope = turn_scope()
        buffers = [buffer for buffer in (model.buffers() if model is not None else ()) if not buffer.is_sparse]
        before, kept = [buffer.clone() for buffer in buffers], (scope.metrics, scope.task_weighting)
        scope.metrics, scope.task_weighting = Tape(), copy.deepcopy(self._weighting)
        try:
            with self._draws.again():
                yield
        finally:
            scope.metrics, scope.task_weighting = kept
            _assign(buffers, before)


def staged(key: Hashable, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `tensors`, at the same addresses in every turn, where a replayed step finds this client's values.

    Args:
        key: Names the copies among those of a turn.
        tensors: The values for this turn.
    """
    lane, values = turn_scope().lane, [tensor.detach() for tensor in tensors]
    if lane is None or not values:
        return [value.clone() for value in values]
    return lane.staged((key, *((value.shape, value.dtype) for value in values)), values)


@torch.no_grad()
def _assign(tensors: list[Tensor], values: list[Tensor]) -> None:
    if tensors:
        # Through `data`, so that a term which a mixin has already computed can still be differentiated.
        foreach_copy_([tensor.data for tensor in tensors], values)
        # Autocast keeps its half-precision copy of each weight until its block ends.
        torch.clear_autocast_cache()

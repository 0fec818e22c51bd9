"""One parameter of several clients, and SGD on it. A Linear weight's gradient comes as the factors of a product."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class StepRule:
    """SGD as torch defines it, with a proximal term that pulls like weight decay."""

    rate: float
    momentum: float = 0.0
    decay: float = 0.0


class Stack:
    """`values` has a row a client. `offset` is the constant part of each one's gradient.

    Under plain SGD a Linear weight is the one that all clients started from, plus a few outer products. While those
    are few, they are only noted, in `deferred`: one large product with the shared weight is far quicker than many
    small ones. `values` is out of date until `settle`.
    """

    def __init__(
        self, values: Tensor, offset: Tensor | None, rule: StepRule, starts_equal: bool, rate: Tensor | None = None
    ) -> None:
        """With the `rate` as a tensor, every step makes the same operations at any rate, as a graph needs."""
        self.values, self.offset, self.rule, self.rate = values, offset, rule, rate
        self.velocity = torch.zeros_like(values) if rule.momentum else None
        #: This step's (output gradient, input) pairs.
        self.products: list[tuple[Tensor, Tensor]] = []
        #: (steps, inputs), such that the weight is values + steps^T inputs.
        self.deferred: tuple[Tensor, ...] = ()
        self._room: tuple[Tensor, ...] = ()
        is_plain = offset is None and not rule.momentum and not rule.decay
        self.defers = starts_equal and values.ndim == 3 and is_plain and rate is None

    def step(self, clients: slice, gradient: Tensor | None) -> None:
        """Apply `products` and the ordinary `gradient`. A parameter that the loss never used stays put."""
        if gradient is None and not self.products:
            return
        if self.defers and gradient is None:
            self._defer()
            return
        self.settle()
        rule, values = self.rule, self.values[clients]
        if self.velocity is not None:
            target, keep, scale = self.velocity[clients], rule.momentum, 1.0
        elif self.rate is None:
            target, keep, scale = values, 1 - rule.rate * rule.decay, -rule.rate
        else:
            self._step_by_tensor(values, gradient, None if self.offset is None else self.offset[clients], self.rate)
            return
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
            if self.rate is None:
                values.add_(target, alpha=-rule.rate)
            else:
                values.addcmul_(target, self.rate, value=-1)

    def settle(self) -> None:
        """Bring `values` up to date, for good."""
        if self.deferred:
            self.values.baddbmm_(self.deferred[0].mT, self.deferred[1])
        self.deferred, self._room, self.defers = (), (), False

    def _step_by_tensor(self, values: Tensor, gradient: Tensor | None, offset: Tensor | None, rate: Tensor) -> None:
        if self.rule.decay:
            values.mul_(1 - rate * self.rule.decay)
        for output_gradient, inputs in self.products:
            values.baddbmm_((output_gradient * rate).mT, inputs, alpha=-1)
        self.products.clear()
        for term in (gradient, offset):
            if term is not None:
                values.addcmul_(term, rate, value=-1)

    def _defer(self) -> None:
        clients, outputs, inputs = self.values.shape
        # With this many rows, a pass through the factors costs half as much as one through the weight.
        most = inputs * outputs // (2 * (inputs + outputs))
        while self.products:
            gradient, given = self.products.pop(0)
            start = self.deferred[0].shape[1] if self.deferred else 0
            end = start + gradient.shape[1]
            if end > most:
                self.settle()
                for output_gradient, rows in [(gradient, given), *self.products]:
                    self.values.baddbmm_(output_gradient.mT, rows, alpha=-self.rule.rate)
                self.products.clear()
                return
            if not self._room:
                self._room = tuple(self.values.new_empty(clients, most, width) for width in (outputs, inputs))
            torch.mul(gradient, -self.rule.rate, out=self._room[0][:, start:end])
            self._room[1][:, start:end] = given
            self.deferred = tuple(side[:, :end] for side in self._room)

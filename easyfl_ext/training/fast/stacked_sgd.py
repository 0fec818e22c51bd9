"""One parameter of several clients, and SGD on it. A Linear weight's gradient comes as the factors of a product."""

from typing import cast

import torch
from torch import Tensor

from easyfl_ext.training.fast.stacked_factors import Factors, Product, StepRule
from easyfl_ext.weights.named import difference, sum_type


class Stack:
    """`values` has a row a client. `offset` is the constant part of each one's gradient.

    A Linear weight is the one that all clients started from, plus a few outer products. While those are few, they are
    only noted, in `factors`: one large product with the shared weight is far quicker than many small ones. Only the
    rows of the first `formed` clients are up to date.

    A stack either trains the clients' own models in place, or gives nothing but `norms` and a `weighted_sum`. Then
    it has a `start`, and a row of `values` is not even written until that client must be formed.
    """

    def __init__(
        self,
        values: Tensor,
        offset: Tensor | None,
        rule: StepRule,
        starts_equal: bool,
        rate: Tensor | None = None,
        start: Tensor | None = None,
    ) -> None:
        """With the `rate` as a tensor, every step makes the same operations at any rate, as a graph needs."""
        self.values, self.offset, self.rule, self.rate, self.start = values, offset, rule, rate, start
        self.velocity = torch.empty_like(values) if rule.momentum else None
        #: This step's (output gradient, input) pairs.
        self.products: list[Product] = []
        self.factors: Factors | None = None
        self.formed = 0
        is_plain = not rule.momentum and not rule.decay
        if starts_equal and values.ndim == 3 and offset is None and rate is None and (is_plain or start is not None):
            clients, outputs, inputs = values.shape
            # With this many rows, the factors are as large as the weight. One that is formed anyway gains from half.
            most = inputs * outputs // ((inputs + outputs) * (2 if start is None else 1))
            self.factors = Factors(values[0] if start is None else start, clients, most, rule)
        else:
            self.settle()
        if start is not None and rule.proximal:
            pull = start * -rule.proximal
            self.offset = pull.expand_as(values) if offset is None else offset + pull

    def factors_for(self, clients: slice) -> Factors | None:
        """Before a step: these clients' factors, or None once their rows of `values` are up to date."""
        if clients.start < self.formed or (self.start is None and clients.stop - clients.start < len(self.values)):
            self.settle(clients.stop)
        return None if clients.start < self.formed else self.factors

    def step(self, clients: slice, gradient: Tensor | None) -> None:
        """Apply `products` and the ordinary `gradient`. A parameter that the loss never used stays put."""
        if gradient is None and not self.products:
            return
        if gradient is None and (factors := self.factors_for(clients)):
            if factors.fits(clients, self.products):
                factors.step(clients, self.products)
                self.products.clear()
                return
            # Stored runs owe their bits to this: of a layer that is called twice, the first call may still fit.
            while self.start is None and factors.fits(clients, self.products[:1]):
                factors.step(clients, [self.products.pop(0)])
        self.settle(clients.stop)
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

    def settle(self, stop: int | None = None) -> None:
        """Form the clients before `stop` for good. The largest come first, so the small ones can stay factors."""
        clients = slice(self.formed, len(self.values) if stop is None or self.start is None else stop)
        if clients.start >= clients.stop:
            return
        if self.start is not None:
            self.values[clients] = self.start
        velocity = None if self.velocity is None else self.velocity[clients].zero_()
        if self.factors:
            self.factors.form(clients, self.values[clients], velocity)
        self.formed = clients.stop
        if self.formed == len(self.values):
            self.factors = None

    def norms(self) -> Tensor:
        """Of each client's change, in float64."""
        norms = self.factors.norms() if self.factors else torch.zeros(len(self.values), dtype=torch.float64)
        norms[: self.formed] = torch.linalg.vector_norm(self._formed_changes(), dim=1, dtype=torch.float64)
        return norms

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Of the clients' changes."""
        weights = weights.to(sum_type(self.values.dtype))
        parts = [self.factors.weighted_sum(weights)] if self.factors else []
        if self.formed:
            parts.append((weights[: self.formed] @ self._formed_changes()).view(self.values.shape[1:]))
        return sum(parts[1:], parts[0])

    def _formed_changes(self) -> Tensor:
        changes = difference(self.values[: self.formed], cast(Tensor, self.start))
        return changes.reshape(self.formed, self.values[0].numel())

    def _step_by_tensor(self, values: Tensor, gradient: Tensor | None, offset: Tensor | None, rate: Tensor) -> None:
        if self.rule.decay:
            values.mul_(1 - rate * self.rule.decay)
        for output_gradient, inputs in self.products:
            values.baddbmm_((output_gradient * rate).mT, inputs, alpha=-1)
        self.products.clear()
        for term in (gradient, offset):
            if term is not None:
                values.addcmul_(term, rate, value=-1)

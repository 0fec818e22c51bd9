"""What several clients have done to one Linear weight, kept as the factors of a product."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: A layer's output gradient and its input, each as (clients, rows, width).
Product = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class StepRule:
    """SGD as torch defines it. A proximal term is part of `decay`.

    With `proximal`, that part pulls towards the common start. Without, the clients' offsets must say where.
    """

    rate: float
    momentum: float = 0.0
    decay: float = 0.0
    proximal: float = 0.0


class Factors:
    """Each client's weight is (1 + drift) * start + steps^T inputs, with a row for each input that it has seen.

    Decay and momentum keep that form, so SGD runs on `drift` and `steps`. A client's velocity has the same `inputs`.
    """

    def __init__(self, start: Tensor, clients: int, most: int, rule: StepRule) -> None:
        """There is room for `most` rows a client."""
        self.start, self.most, self._rule = start, most, rule
        #: Each client's number of rows.
        self.filled = [0] * clients
        self._steps, self._inputs = (start.new_empty(clients, most, width) for width in start.shape)
        self._drift, self._drifts = start.new_zeros(clients, 1, 1), rule.decay != rule.proximal
        self._velocity = (torch.empty_like(self._steps), torch.zeros_like(self._drift)) if rule.momentum else None

    def of(self, clients: slice) -> tuple[Tensor, ...]:
        """(steps, inputs), and the drift if there is one. Nothing before the clients' first step."""
        if not (end := self._level(clients)):
            return ()
        sides = self._steps[clients, :end], self._inputs[clients, :end]
        return (*sides, self._drift[clients]) if self._drifts else sides

    def fits(self, clients: slice, products: Sequence[Product]) -> bool:
        return max(self.filled[clients]) + sum(gradient.shape[1] for gradient, _ in products) <= self.most

    def step(self, clients: slice, products: Sequence[Product]) -> None:
        """One step, whose gradient is the sum of these products."""
        rule, before = self._rule, self._level(clients)
        steps, drift = self._steps[clients], self._drift[clients]
        target, scale = (self._velocity[0][clients], 1.0) if self._velocity else (steps, -rule.rate)
        end = before
        for gradient, given in products:
            first, end = end, end + gradient.shape[1]
            torch.mul(gradient, scale, out=target[:, first:end])
            self._inputs[clients, first:end] = given
        self.filled[clients] = [end] * len(steps)
        if self._velocity:
            target[:, :before].mul_(rule.momentum).add_(steps[:, :before], alpha=rule.decay)
            steps[:, before:end] = 0
            steps[:, :end].add_(target[:, :end], alpha=-rule.rate)
        elif rule.decay:
            steps[:, :before] *= 1 - rule.rate * rule.decay
        if self._drifts:
            pull = drift * rule.decay + (rule.decay - rule.proximal)
            drift -= rule.rate * (self._velocity[1][clients].mul_(rule.momentum).add_(pull) if self._velocity else pull)

    def form(self, clients: slice, values: Tensor, velocity: Tensor | None) -> None:
        """Bring `values`, which hold the start, and a `velocity` of zeros up to date. The clients' rows are gone."""
        if not (end := self._level(clients)):
            return
        parts = [(values, self._steps, self._drift)]
        if self._velocity and velocity is not None:
            parts.append((velocity, *self._velocity))
        for whole, steps, drift in parts:
            if self._drifts:
                whole.addcmul_(drift[clients], self.start)
            whole.baddbmm_(steps[clients, :end].mT, self._inputs[clients, :end])
        self.filled[clients], self._drift[clients] = [0] * len(values), 0

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Of the clients' changes, in one product."""
        is_filled = torch.arange(self.most) < torch.tensor(self.filled)[:, None]
        rows = is_filled.flatten().nonzero()[:, 0]
        steps, inputs = (side.flatten(0, 1).index_select(0, rows) for side in (self._steps, self._inputs))
        total = steps.mul_(weights[rows // self.most, None]).T @ inputs
        return total.addcmul_(self.start, weights @ self._drift.flatten()) if self._drifts else total

    def norms(self) -> Tensor:
        """Of each client's change, in float64, and with the most that rounding can add to it in `weighted_sum`.

        Rows may be huge and cancel. Without that margin, a clipped client could spoil the others' digits.
        """
        if not (end := self._level(slice(0, len(self.filled)))):
            return torch.zeros(len(self.filled), dtype=torch.float64)
        steps, inputs = self._steps[:, :end].double(), self._inputs[:, :end].double()
        terms = (steps @ steps.mT) * (inputs @ inputs.mT)
        squares = terms.sum((1, 2))
        if self._drifts:
            drift, overlap = self._drift.flatten().double(), (self._inputs[:, :end] @ self.start.T * steps).sum((1, 2))
            squares += drift * (2 * overlap + drift * torch.linalg.vector_norm(self.start, dtype=torch.float64) ** 2)
        # By the client's own rows, without the padding: in a private run its share must not tell of its neighbours.
        rows = terms.diagonal(dim1=1, dim2=2).sqrt()
        margin = rows.count_nonzero(1) * rows.sum(1) * torch.finfo(self.start.dtype).eps
        return squares.clamp(min=0).sqrt() + margin

    def _level(self, clients: slice) -> int:
        """Pad these clients' rows with zeros to one number, and return it."""
        end = max(self.filled[clients], default=0)
        for client in range(clients.start, clients.stop):
            if self.filled[client] < end:
                for side in (self._steps, self._inputs, *(self._velocity or ())[:1]):
                    side[client, self.filled[client] : end] = 0
                self.filled[client] = end
        return end

"""How well predicted probabilities agree with what happened, for one class against the rest."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MOST_STEPS, _TOLERANCE = 100, 1e-10


def calibration_slope(odds: Tensor, is_positive: Tensor) -> float:
    """The slope of a logistic regression on the log `odds`. It has none where they part the classes entirely."""
    yes, no = odds[is_positive], odds[~is_positive]
    if not (len(yes) and len(no) and yes.min() < no.max() and no.min() < yes.max()):
        return math.nan
    spread, labels = odds.std(), is_positive.double()
    inputs, fit = torch.stack([torch.ones_like(odds), (odds - odds.median()) / spread], dim=1), odds.new_zeros(2)

    def loss(at: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(inputs @ at, labels)

    for _ in range(_MOST_STEPS):
        chances = (inputs @ fit).sigmoid()
        information = inputs.T @ (inputs * (chances * (1 - chances)).unsqueeze(1))
        step, before = torch.linalg.solve_ex(information, inputs.T @ (labels - chances))[0], loss(fit)
        if not step.isfinite().all():
            break
        if step.norm() < _TOLERANCE * (1 + fit.norm()):
            return float(fit[1] / spread)
        while loss(fit + step) > before + _TOLERANCE:
            step /= 2
        fit += step
    return math.nan


def calibration_curve(odds: Tensor, is_positive: Tensor, groups: int) -> dict[str, list[float]]:
    """The rows in about equal groups by their probability: each group's mean, its share of positives, and its size."""
    chances = odds.sigmoid()
    # Equal probabilities stay in one group.
    edges = chances.sort().values[torch.arange(1, groups) * (len(chances) - 1) // groups]
    places = torch.searchsorted(edges, chances)
    rows = places.bincount()
    predicted, observed = ((places.bincount(own) / rows)[rows > 0] for own in (chances, is_positive.double()))
    return {"predicted": predicted.tolist(), "observed": observed.tolist(), "rows": rows[rows > 0].tolist()}

"""One site's deviance, score and information at given coefficients. Each adds up over sites to the pooled one."""

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext.types import Tree

#: Bounds on exponents, so that a step that goes too far has a deviance that is large, but fits a masked sum.
_HIGHEST_LOG_MEAN, _LOWEST_LOG_RISK = 80.0, -300.0


def linear(x: Tensor, y: Tensor, coefficients: Tensor) -> Tree:
    errors = y - x @ coefficients
    return _sums(x, errors.square(), errors, torch.ones_like(y))


def logistic(x: Tensor, y: Tensor, coefficients: Tensor) -> Tree:
    # By the odds of each row's own class, as 1 - p would cancel where the fit is nearly perfect.
    signs = 2 * y - 1
    margins = signs * (x @ coefficients)
    missed = torch.sigmoid(-margins)
    return _sums(x, -2 * functional.logsigmoid(margins), signs * missed, missed * torch.sigmoid(margins))


def poisson(x: Tensor, y: Tensor, coefficients: Tensor) -> Tree:
    logs = (x @ coefficients).clamp(max=_HIGHEST_LOG_MEAN)
    means = logs.exp()
    return _sums(x, 2 * (torch.xlogy(y, y) - y * logs - y + means), y - means, means)


def cox(x: Tensor, y: Tensor, coefficients: Tensor) -> Tree:
    """The partial likelihood of one stratum, with Efron's rule for ties. `y` has the times and the events."""
    order = y[:, 0].argsort(descending=True, stable=True)
    x, (times, events) = x[order] - x.mean(0), y[order].T
    logs = x @ coefficients
    logs = (logs - logs.max()).clamp(min=_LOWEST_LOG_RISK)
    risks, is_event = logs.exp(), events > 0
    _, moment, sizes = times.unique_consecutive(return_inverse=True, return_counts=True)

    def by_moment(values: Tensor) -> Tensor:
        """Sums over the events of each distinct time."""
        return values.new_zeros(len(sizes), *values.shape[1:]).index_add(0, moment[is_event], values)

    # The l-th of d tied events has a risk set from which l/d of each of the d has gone.
    own, tied = moment[is_event], by_moment(events[is_event])
    gone = (torch.arange(len(own)) - (tied.cumsum(0) - tied)[own]) / tied[own]
    weighted = risks[:, None] * functional.pad(x, (1, 0), value=1)
    at_risk = weighted.cumsum(0)[sizes.cumsum(0)[own] - 1] - gone[:, None] * by_moment(weighted[is_event])[own]
    totals, means = at_risk[:, 0], at_risk[:, 1:] / at_risk[:, :1]
    # Each row's expected number of events turns the sum over risk sets into one over rows.
    hazards = by_moment(1 / totals).flip(0).cumsum(0).flip(0)[moment] - events * by_moment(gone / totals)[moment]
    sums = _sums(x, 2 * (totals.log() - logs[is_event]), events - risks * hazards, risks * hazards)
    return sums | {"information": sums["information"] - means.T @ means}


def _sums(x: Tensor, deviances: Tensor, residuals: Tensor, weights: Tensor) -> Tree:
    return {"deviance": deviances.sum(), "score": residuals @ x, "information": x.T @ (weights[:, None] * x)}


LIKELIHOODS = {"linear": linear, "logistic": logistic, "poisson": poisson, "cox": cox}

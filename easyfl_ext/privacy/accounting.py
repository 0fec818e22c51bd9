"""Epsilon from noise and noise from epsilon, by Opacus's accountants for the Poisson-sampled Gaussian mechanism."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType

import numpy as np

from easyfl_ext.errors import ConfigError, import_extra

#: The PRV accountant needs about 100 bytes a point, and takes the exponential of the largest loss on its grid.
MOST_GRID_POINTS, LARGEST_LOSS = 3_000_000, 500.0
LEAST_NOISE, MOST_NOISE = 0.01, 1e6
#: The noise found is within this share of the least.
TOLERANCE = 5e-4
_WHOLE_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512, 1000)
#: The noise multiplier, the sample rate and the steps of each mechanism.
_History = list[tuple[float, float, int]]


@dataclass(frozen=True)
class Budget:
    """What `steps` steps at `sample_rate` may cost at most."""

    epsilon: float
    delta: float
    sample_rate: float
    steps: int
    #: How far a bound may lie above the truth, as a share of an epsilon of up to 1.
    slack: float = 0.01


def epsilon_after(steps: int, noise_multiplier: float, budget: Budget) -> float:
    """What some of a budget's steps have spent.

    Args:
        steps: The steps taken.
        noise_multiplier: The noise's deviation over the clipping norm.
        budget: Gives the delta and the sample rate.
    """
    return epsilon_of(((noise_multiplier, budget.sample_rate, steps),), budget)


@lru_cache(maxsize=4096)
def epsilon_of(mechanisms: tuple[tuple[float, float, int], ...], budget: Budget) -> float:
    """An upper bound for several (noise multiplier, sample rate, steps) together.

    It is the PRV accountant's, or the looser Renyi one where that is out of reach.
    """
    history, delta = [one for one in mechanisms if one[2]], budget.delta
    if not (steps := sum(one[2] for one in history)):
        return 0.0
    # The bound includes this error, and the grid is as much finer as it is smaller.
    error = max(min(budget.epsilon, 1) / (1 / budget.slack), budget.epsilon / 400)
    largest_loss = _renyi_epsilon(history, delta / 4000) + 3
    points = 2 * largest_loss * math.sqrt(steps * math.log(12_000 / delta) / 2) / error
    if points <= MOST_GRID_POINTS and largest_loss <= LARGEST_LOSS:
        try:
            if math.isfinite(bound := _prv_epsilon(history, delta, error)):
                return max(bound, 0.0)
        except (RuntimeError, ValueError):
            pass  # It refuses where its rounding would matter, as with a tiny delta.
    return _renyi_epsilon(history, delta)


def close_epsilon(steps: int, noise_multiplier: float, budget: Budget) -> float:
    """`epsilon_after`, with the slack as a share of the answer, where that is well below the budget."""
    bound = min(epsilon_after(steps, noise_multiplier, budget), budget.epsilon)
    if 0 < bound < 0.8 * min(budget.epsilon, 1) or 2 * max(bound, 1) < budget.epsilon:
        return min(bound, epsilon_after(steps, noise_multiplier, replace(budget, epsilon=bound)))
    return bound


@lru_cache(maxsize=256)
def least_noise(budget: Budget, section: str = "privacy") -> float:
    """The least noise multiplier that keeps to the budget, which the config has in `section`.

    Args:
        budget: What the whole run may spend.
        section: The config section that sets it, for messages.
    """
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        return math.log(max(epsilon_after(budget.steps, math.exp(log_noise), budget), 1e-12) / budget.epsilon)

    def renyi_excess(log_noise: float) -> float:
        return _renyi_epsilon([(math.exp(log_noise), budget.sample_rate, budget.steps)], budget.delta) - budget.epsilon

    least, most = math.log(LEAST_NOISE), math.log(MOST_NOISE)
    if renyi_excess(most) > 0:
        raise ConfigError(
            f"The accountant finds no noise that gives epsilon {budget.epsilon:g} at delta {budget.delta:g}. "
            f"Raise {section}.epsilon or {section}.delta."
        )
    if renyi_excess(least) <= 0:
        return LEAST_NOISE
    # The Renyi bound is quick and close, so the costly one is asked only near the answer.
    low = high = brentq(renyi_excess, least, most, xtol=0.01)
    while excess(high) > 0:
        low, high = high, high + 0.15
    while excess(low) <= 0:
        low, high = low - 0.15, low
    log_noise = brentq(excess, low, high, xtol=TOLERANCE / 2)
    while excess(log_noise) > 0:
        log_noise += TOLERANCE / 2
    return math.exp(log_noise)


def _renyi_epsilon(history: _History, delta: float, orders: list[float] | None = None) -> float:
    with _opacus("accountants") as accountants:
        accountant = accountants.RDPAccountant()
        accountant.history = history
        return max(float(accountant.get_epsilon(delta, alphas=orders or _orders(history))), 0.0)


def _orders(history: _History) -> list[float]:
    """Any give a true bound. Fractional ones help only where there is little noise, and take seconds elsewhere."""
    return [*((1.1, 1.25, 1.5) if min(history)[0] < 0.7 else ()), *_WHOLE_ORDERS]


def _prv_epsilon(history: _History, delta: float, error: float) -> float:
    """The bound of Gopi et al. (2021). Opacus's `PRVAccountant` takes the same steps, but only on its own orders."""
    delta_error, orders, counts = delta / 1000, _orders(history), [steps for _, _, steps in history]
    # The grid of their remark 5.6, which holds the losses of all steps together and of each alone.
    alone = (_renyi_epsilon([(noise, rate, 1)], delta_error / (8 * sum(counts)), orders) for noise, rate, _ in history)
    reach = max(_renyi_epsilon(history, delta_error / 4), *alone, error) + 3
    mesh = error / np.sqrt(sum(counts) * np.log(12 / delta_error) / 2)
    with _opacus("accountants.analysis.prv") as prv:
        grid = prv.Domain.create_aligned(-reach, reach, mesh)
        losses = (prv.PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in history)
        truncated = (prv.TruncatedPrivacyRandomVariable(loss, grid.t_min, grid.t_max) for loss in losses)
        composed = prv.compose_heterogeneous([prv.discretize(loss, grid) for loss in truncated], counts)
        _, _, upper_bound = composed.compute_epsilon(delta, delta_error, error)
    return float(upper_bound)


@contextmanager
def _opacus(module: str) -> Iterator[ModuleType]:
    # Importing Opacus takes seconds, so only a server that needs it does.
    imported = import_extra(f"opacus.{module}", "privacy")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        # It advises on the orders, and takes log(0) at a rate of 1.
        warnings.simplefilter("ignore")
        yield imported

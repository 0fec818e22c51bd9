"""`server.aggregation_strategy`: the rules that need all of a round's updates, to withstand hostile ones."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need, checked
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

#: The two rules that are sums, and so stream.
MEANS = ("FedAvg", "equal")
#: Distances are taken over this many coordinates at a time, in float64.
_BLOCK = 2**16
#: The share of the weight that hostile clients may hold. With half, they would choose the geometric median.
_MOST_HOSTILE_WEIGHT = 0.45


@dataclass(frozen=True)
class Updates:
    """What a rule is given."""

    #: A row for each client: the change of all its parameters, flat, on the CPU.
    values: Tensor
    #: The rows' weights in an ordinary mean.
    weights: Tensor
    #: How many of them the rule should withstand, by `server.hostile_share`.
    hostile: int
    #: `server.trim_ratio`.
    trim_ratio: float
    #: Tensors and plain values that last from round to round, and through a resume.
    memory: Tree


@dataclass(frozen=True)
class Defence:
    combine: Callable[..., Tensor]
    fewest: Callable[[int], int]
    by_coordinate: bool
    needs: frozenset[Need] = frozenset()


def register_aggregation(
    name: str,
    combine: Callable[..., Tensor] | None = None,
    *,
    fewest: Callable[[int], int] = lambda hostile: 1,
    by_coordinate: bool = False,
    needs: Collection[Need] = (),
) -> Callable[..., Any]:
    """Make `server.aggregation_strategy: NAME` available. Also a decorator.

    Args:
        name: The value of `server.aggregation_strategy`.
        combine: Gets `Updates`, and `server.aggregation_args` as keywords, and returns the step as one flat vector.
        fewest: Gives the smallest cohort that the rule can take with that many hostile clients.
        by_coordinate: Whether it treats each coordinate alone. It then gets a tensor at a time, buffers too.
        needs: What it needs of a run, beyond holding a round's updates.
    """
    if combine is None:
        return partial(register_aggregation, name, fewest=fewest, by_coordinate=by_coordinate, needs=needs)
    if name in MEANS or not callable(combine):
        raise ConfigError("register_aggregation takes a new name, and a function from Updates to one vector.")
    registry.aggregations.add(Defence(combine, fewest, by_coordinate, checked(needs, name)), name)
    return combine


def count_of(share: float, clients: int) -> int:
    return math.floor(share * clients + 1e-9)


def squared_distances(values: Tensor) -> Tensor:
    """Between all pairs of rows."""
    blocks = (block.double() for block in values.split(_BLOCK, dim=1))
    return sum(torch.cdist(block, block).square() for block in blocks).fill_diagonal_(0)  # type: ignore[union-attr]


def mix_neighbours(values: Tensor, hostile: int) -> Tensor:
    """Nearest-neighbour mixing (Allouah et al., 2023, arXiv 2302.01772): each row's mean with those nearest to it."""
    nearest = squared_distances(values).argsort(dim=1, stable=True)[:, : len(values) - hostile]
    return values.new_zeros(len(values), len(values)).scatter_(1, nearest, 1 / nearest.shape[1]) @ values


def weighted_mean(updates: Updates) -> Tensor:
    return (updates.weights / (float(updates.weights.sum()) or 1.0)).to(updates.values) @ updates.values


def _trimmed(values: Tensor, cut: int) -> Tensor:
    cut = min(cut, (len(values) - 1) // 2)
    return values.sort(0).values[cut : len(values) - cut].mean(0)


@register_aggregation("median", by_coordinate=True)
def median(updates: Updates) -> Tensor:
    """Yin et al., 2018, arXiv 1803.01498, as is the trimmed mean."""
    return _trimmed(updates.values, len(updates.values))


@register_aggregation("trimmed_mean", by_coordinate=True)
def trimmed_mean(updates: Updates) -> Tensor:
    return _trimmed(updates.values, count_of(updates.trim_ratio, len(updates.values)))


def _fewest_for_krum(hostile: int) -> int:
    return max(2 * hostile + 2, hostile + 3)


@register_aggregation("multi_krum", fewest=_fewest_for_krum)
def multi_krum(updates: Updates, keep: int | None = None) -> Tensor:
    """Blanchard et al., 2017, arXiv 1703.02757: the mean of the `keep` updates that lie closest to their neighbours."""
    honest = len(updates.values) - updates.hostile
    # Each row's first distance is to itself.
    scores = squared_distances(updates.values).sort(1).values[:, 1 : honest - 1].sum(1)
    return updates.values[scores.argsort(stable=True)[: max(1, keep or honest)]].mean(0)


@register_aggregation("krum", fewest=_fewest_for_krum)
def krum(updates: Updates) -> Tensor:
    return multi_krum(updates, keep=1)


@register_aggregation("geometric_median")
def geometric_median(updates: Updates, passes: int | None = None, smoothing: float = 1e-5) -> Tensor:
    """Smoothed Weiszfeld steps (Pillutla et al., 2019, arXiv 1912.13445), until the updates' pulls cancel.

    They start from no change at all. The mean, or any measure of progress by distances, would be the attacker's.
    """
    if predates(3):
        return _steps_from_the_mean(updates, passes or 4, smoothing)
    values, weights = updates.values, _capped(updates.weights, updates.hostile)
    centre = torch.zeros(values.shape[1], dtype=torch.float64)
    for _ in range(passes or 100):
        pulls, force = weights / _distances(values, centre).clamp(min=smoothing), torch.zeros_like(centre)
        for row, pull in zip(values, pulls.tolist(), strict=True):
            force.add_(row - centre, alpha=pull)
        centre += force / (float(pulls.sum()) or 1.0)
        if force.norm() <= 1e-5 * weights.sum():
            break
    return centre.to(values)


def _capped(weights: Tensor, hostile: int) -> Tensor:
    """The weights, with the largest cut down until no `hostile` clients have too much of them, whatever they claim."""
    capped = weights
    for cap in weights[weights > 0].unique().flip(0).tolist():
        capped = weights.clamp(max=cap)
        if capped.topk(hostile).values.sum() <= _MOST_HOSTILE_WEIGHT * capped.sum():
            break
    return capped


def _steps_from_the_mean(updates: Updates, passes: int, smoothing: float) -> Tensor:
    """The geometric median with which runs of formats 1 and 2 began, and so go on."""
    centre, cost = weighted_mean(updates), math.inf
    for _ in range(passes):
        distances = _distances(updates.values, centre)
        before, cost = cost, float(updates.weights @ distances)
        if before - cost < 1e-6 * cost:
            break
        pulls = updates.weights / distances.clamp(min=smoothing)
        centre = (pulls / (float(pulls.sum()) or 1.0)).to(centre) @ updates.values
    return centre


@register_aggregation("centered_clipping")
def centered_clipping(updates: Updates, radius: float | None = None, passes: int = 1) -> Tensor:
    """Karimireddy et al., 2021, arXiv 2012.10333: the last step, plus the mean of the clipped differences from it.

    Without a `radius`, each pass takes the median of those differences' lengths, which has the updates' own scale.
    """
    values, centre = updates.values, updates.memory.get("centre")
    if centre is None or centre.shape != values.shape[1:]:
        centre = values.new_zeros(values.shape[1])
    centre = centre.to(values)
    for _ in range(passes):
        distances = _distances(values, centre)
        limit = float(distances.median()) if radius is None else radius
        shares = (torch.where(distances > limit, limit / distances, 1.0) / len(values)).to(values)
        centre = centre * (1 - shares.sum()) + shares @ values
    updates.memory["centre"] = centre
    return centre


def _distances(values: Tensor, centre: Tensor) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(row - centre, dtype=torch.float64) for row in values])

"""Histograms that show no single row, and the quartiles and survival curves that follow from their sums."""

import math

import torch
from torch import Tensor

from easyfl_ext.types import Tree

#: A histogram for quartiles has so many cells to each side of the mean, which span at least two deviations.
REACH = 501
QUARTILES = (0.25, 0.5, 0.75)
MOST_INTERVALS = 10_000
_NORMAL_975 = 1.959963984540054


def histogram(cells: Tensor, size: int, least: int) -> Tensor:
    """Rows by cell, where each cell has none or at least `least`.

    Neighbouring rows join in runs of that many, and count in the cell of their middle row. So fewer than `least` rows
    move past any point, and no cell shows the lowest or the highest. Too few rows for one run count nowhere.
    """
    counts = torch.bincount(cells.clamp(0, size - 1).long(), minlength=size)
    if least <= 1:
        return counts
    through, joined, start = counts.cumsum(0), torch.zeros_like(counts), 0
    for end in through.unique().tolist():
        if end - start >= least and (end == len(cells) or len(cells) - end >= least):
            joined[torch.searchsorted(through, (start + end) // 2, right=True)] += end - start
            start = end
    return joined


def grid(mean: float, deviation: float) -> tuple[float, float]:
    """The first cell's middle, in widths, and the width: a power of ten, so that rounded values are kept as they are.

    By Cantelli's inequality the quartiles lie within two deviations of the mean.
    """
    width = 10.0 ** math.floor(math.log10((deviation or abs(mean) * 1e-5 or 1.0) / 25))
    return round(mean / width) - REACH, width


def quartiles(counts: Tensor, first: float, width: float) -> list[float]:
    """As NumPy's and pandas' are, of the values rounded to `width`."""
    through = counts.cumsum(0)
    ranks = torch.tensor(QUARTILES, dtype=torch.float64) * (through[-1] - 1)
    below, above = (torch.searchsorted(through, rank.long(), right=True) for rank in (ranks.floor(), ranks.ceil()))
    cells = first + below.double() + ranks.frac() * (above - below)
    return [float(f"{cell * width:.12g}") for cell in cells.tolist()]


def intervals(mean: float, deviation: float, stated: float | None) -> tuple[float, int]:
    """The length and the number of a survival curve's intervals. Its end follows from no one's time."""
    end = mean + 3 * deviation
    power = 10.0 ** math.floor(math.log10(end / 40))
    length = stated or max(step * power for step in (1, 2, 5) if step * power <= end / 40 or step == 1)
    return length, math.ceil(end / length)


def survival_counts(y: Tensor, length: float, count: int, least: int) -> Tensor:
    """Events and censorings by interval. Later times are censored at the end.

    Too few of either are one short run, as a curve without such sites would lack those where few patients die.
    """
    # The margin keeps a time of 0.3 within three intervals of 0.1.
    cells = (y[:, 0] / length - 1e-9).ceil() - 1
    is_event = (y[:, 1] > 0) & (cells < count)
    return torch.stack([histogram(own, count, min(least, len(own))) for own in (cells[is_event], cells[~is_event])])


def kaplan_meier(counts: Tensor, length: float) -> Tree:
    """The estimate at each interval's end, with Greenwood's variance on the log-log scale."""
    at_risk = counts.sum(0).flip(0).cumsum(0).flip(0)
    events, censored, at_risk = (own[at_risk > 0] for own in (*counts, at_risk))
    survival = (1 - events / at_risk.double()).cumprod(0)
    spread = (events / (at_risk * (at_risk - events)).double()).cumsum(0).sqrt() / survival.log().abs()
    factor = (_NORMAL_975 * spread.nan_to_num()).exp()
    columns = {"at_risk": at_risk, "events": events, "censored": censored, "survival": survival}
    columns |= {"lower": survival**factor, "upper": survival ** (1 / factor)}
    times = [float(f"{(place + 1) * length:.12g}") for place in range(len(events))]
    return {"times": times} | {name: values.tolist() for name, values in columns.items()}

"""A metric's mean and spread over seeds as training goes on."""

import itertools
from typing import NamedTuple

import numpy as np

from easyfl_ext.tools.reports.grouping import RunGroup
from easyfl_ext.tools.reports.stored_runs import CLOCK, StoredRun, bytes_sent

ROUNDS, SECONDS, BYTES, SIMULATED = "rounds", "training seconds", "bytes up and down", "simulated seconds"
_MOST_POINTS = 400


class Curve(NamedTuple):
    """`spent` has the mean rounds, seconds and bytes up to each point."""

    spent: dict[str, np.ndarray]
    mean: np.ndarray
    std: np.ndarray


def curve_of(group: RunGroup, tag: str) -> Curve | None:
    """Over the rounds that every seed evaluated, so that no point is a mean of fewer seeds than its neighbours."""
    if group.failed:
        return None
    by_seed = [_points(run, tag) for run in group.runs]
    rounds = sorted(set.intersection(*map(set, by_seed)))
    if not rounds:
        return None
    kept = np.linspace(0, len(rounds) - 1, min(len(rounds), _MOST_POINTS)).round().astype(int)
    values = np.array([[points[rounds[place]] for place in kept] for points in by_seed], dtype=float)
    with np.errstate(all="ignore"):
        means = values.mean(0)
        spread = values[..., -1].std(0, ddof=1) if len(by_seed) > 1 else np.zeros(len(kept))
    return Curve(dict(zip((ROUNDS, SECONDS, BYTES, SIMULATED), means.T[:-1], strict=True)), means[:, -1], spread)


def _points(run: StoredRun, tag: str) -> dict[int, tuple[int, float, float, float, float | None]]:
    seconds = itertools.accumulate(row.get("round_seconds") or 0 for row in run.history)
    sent = itertools.accumulate(map(bytes_sent, run.history))
    return {
        row["round"]: (row["round"] + 1, so_long, so_much, row.get(CLOCK) or 0, row[tag])
        for row, so_long, so_much in zip(run.history, seconds, sent, strict=True)
        if tag in row
    }

"""Evaluation by clients, with the spread of their figures."""

import logging
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from easyfl_ext.metrics import Metrics
from easyfl_ext.server.jobs import Tested
from easyfl_ext.tasks import Objective

logger = logging.getLogger(__name__)
_LOWER_IS_BETTER = ("loss", "rmse", "mae", "mse", "error")
_SPLITS = ("train", "test", "val", "personal", "local")


def lower_is_better(tag: str) -> bool:
    """Judged by the metric's name, which follows the split's and precedes any task's."""
    metric = next((part for part in tag.lower().split("/") if part not in _SPLITS), "")
    return any(word in metric for word in _LOWER_IS_BETTER)


@dataclass
class ClientFigures:
    """An evaluation over clients: the overall figures, each client's own, and what their hooks tracked."""

    overall: dict[str, float] = field(default_factory=dict)
    by_client: dict[str, dict[str, float]] = field(default_factory=dict)
    tracked: dict[str, float] = field(default_factory=dict)


def combine(results: Iterable[Tested], objective: Objective, method: str) -> ClientFigures:
    """`method` is `weighted`, a mean over samples, or `average`, a mean over clients."""
    pooled, tracked, by_client = Metrics(), Metrics(), {}
    for tested in results:
        for failure in tested.failures:
            logger.warning("Skipped: %s", failure)
        tracked.merge(tested.tracked)
        for cid, metrics in tested.by_client.items():
            pooled.merge(metrics)
            by_client[cid] = objective.figures(metrics)
    overall = objective.figures(pooled)
    for tag in list(overall):
        values = [figures[tag] for figures in by_client.values() if tag in figures]
        if method == "average":
            overall[tag] = statistics.fmean(values)
        if "/" not in tag and all(map(math.isfinite, values)):
            overall.update(_spread(tag, values))
    return ClientFigures(overall, by_client, tracked.means())


def _spread(tag: str, values: list[float]) -> dict[str, float]:
    worst_tenth = sorted(values, reverse=lower_is_better(tag))[: math.ceil(len(values) / 10)]
    mean = statistics.fmean(values)
    return {
        f"{tag}_mean": mean,
        f"{tag}_std": math.sqrt(statistics.fmean((value - mean) ** 2 for value in values)),
        f"{tag}_worst10": statistics.fmean(worst_tenth),
    }

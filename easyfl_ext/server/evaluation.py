"""Evaluation by clients, with the spread of their figures."""

import logging
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from easyfl_ext.errors import DataError
from easyfl_ext.figures.directions import direction
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Reply, SummedReply
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.measuring import STRAYS, UNTRAINED, tag_of
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)


@dataclass
class ClientFigures:
    """An evaluation over clients: the overall figures, each client's own, and what their hooks tracked."""

    overall: dict[str, float] = field(default_factory=dict)
    by_client: dict[str, dict[str, float]] = field(default_factory=dict)
    tracked: dict[str, float] = field(default_factory=dict)
    #: The clients that have no personal model yet, and so no figures.
    untrained: int = 0
    #: Whether further clients have such data, and were not asked or did not answer.
    is_subset: bool = False
    #: How many clients the figures cover, the untrained among them.
    clients: int = 0
    #: What the overall figures were computed from.
    pooled: Metrics | None = None


def combine(replies: Iterable[Reply], objective: Objective, method: str) -> ClientFigures:
    """`method` is `weighted`, a mean over samples, or `average`, a mean over clients."""
    pooled, tracked, by_client, untrained, summed = Metrics(), Metrics(), {}, 0, 0
    for reply in replies:
        if reply.status == "failed":
            logger.warning("Skipped: %s", reply.error)
            continue
        for warning in reply.warnings:
            objective.warn_once(warning)
        if reply.measured.tallies.pop(UNTRAINED, None) is not None and not predates(3):
            untrained += 1
            continue
        tracked.merge(reply.tracked)
        pooled.merge(reply.measured)
        if isinstance(reply, SummedReply):
            summed += reply.clients
        else:
            by_client[reply.cid] = objective.figures(reply.measured)
    overall = whole_figures(pooled, objective)
    for tag in list(overall):
        values = [figures[tag] for figures in by_client.values() if tag in figures]
        if math.isfinite(overall[tag]) and any(map(math.isnan, values)):
            objective.warn_once(
                f"Some clients' own test data gives '{tag}' no value, as with one class alone. They count in the "
                "figure of the whole set, but not in its mean and spread over clients."
            )
            values = [value for value in values if not math.isnan(value)]
        if method == "average":
            overall[tag] = statistics.fmean(values or [math.nan])
        if "/" not in tag and values and all(map(math.isfinite, values)):
            overall.update(_spread(tag, values, direction(tag, objective.directions)))
    clients = len(by_client) + summed + untrained
    return ClientFigures(overall, by_client, tracked.means(), untrained, clients=clients, pooled=pooled)


def whole_figures(metrics: Metrics, objective: Objective) -> dict[str, float]:
    """The figures of all the evaluated samples, with a warning for each that has no value."""
    figures = objective.figures(metrics)
    for tag, reason in metrics.undefined.items():
        objective.warn_once(f"The metric '{tag}' has no value on the evaluated set: {reason}.")
    for name, task in objective.tasks.items():
        if task.metrics and metrics.tallies.get(tag_of(STRAYS, name)) and not predates(3):
            raise DataError(
                "Some evaluated labels are none of the model's classes, and would count as wrong answers. If your loss "
                "passes over them, set data.ignored_label. If the model gives one logit, the task's kind is binary."
            )
    return figures


def _spread(tag: str, values: list[float], way: str | None) -> dict[str, float]:
    """Without a direction there is no worst tenth, and both ends are given."""
    ordered, tenth, mean = sorted(values), math.ceil(len(values) / 10), statistics.fmean(values)
    lowest, highest = statistics.fmean(ordered[:tenth]), statistics.fmean(ordered[-tenth:])
    ends = {"worst10": lowest if way == "max" else highest} if way else {"lowest10": lowest, "highest10": highest}
    figures = {"mean": mean, "std": math.sqrt(statistics.fmean((value - mean) ** 2 for value in values)), **ends}
    return {f"{tag}_{name}": value for name, value in figures.items()}

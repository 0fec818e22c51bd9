"""What a paper gives beside a classifier's test figures: their intervals, and the ROC and calibration curves.

All come from what `auc` has gathered, so real sites send nothing more for them.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.figures import intervals
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks.calibration import calibration_curve
from easyfl_ext.tasks.measuring import DEPENDENT, is_own, tag_of
from easyfl_ext.tasks.objective import Objective
from easyfl_ext.tasks.scores import SCORES, two_classes
from easyfl_ext.tasks.task import Task
from easyfl_ext.types import Tree

#: An ROC curve is kept as its heights at so many equal steps from 0 to 1.
ROC_STEPS = 100
_MOST_GROUPS, _LEAST_IN_GROUP = 10, 10


def add_details(found: Tree, pooled: Metrics, objective: Objective, figures: Mapping[str, float], prefix: str) -> None:
    """Add an evaluation's `intervals` and `curves` to `found`, by tag. `figures` are those logged under `prefix`.

    An interval is None where the rows are not independent, as when a patient has several.
    """
    for name, task in objective.tasks.items():
        if task.kind not in ("classification", "binary") or SCORES["auc"] not in task.metrics.values():
            continue
        whole = objective.figures(pooled)
        kept = pooled.kept.get(tag_of("rows", name))
        scores = two_classes(*map(torch.cat, zip(*kept, strict=True))) if kept else None
        # A real server's task lists only the scores.
        for metric in dict.fromkeys(("accuracy", *task.metrics)):
            # A user's own test, or a mean over clients, may have put another figure in the pooled one's place.
            if (tag := tag_of(metric, name)) not in figures or figures[tag] != whole.get(tag):
                continue
            if interval := _interval(pooled, name, task, metric, whole[tag], scores):
                is_dependent = tag_of(DEPENDENT, name) in pooled.tallies
                found.setdefault("intervals", {})[f"{prefix}/{tag}"] = None if is_dependent else interval
            if scores and task.metrics.get(metric) == SCORES["auc"]:
                groups = min(_MOST_GROUPS, max(len(scores[0]) // _LEAST_IN_GROUP, 2))
                curves = {"roc": _roc_heights(*scores), "calibration": calibration_curve(*scores, groups)}
                found.setdefault("curves", {})[f"{prefix}/{tag}"] = curves


def _interval(
    pooled: Metrics, name: str, task: Task, metric: str, value: float, scores: tuple[Tensor, Tensor] | None
) -> intervals.Interval | None:
    function, outcomes = task.metrics.get(metric), pooled.tallies.get(tag_of("outcomes", name))
    if function == SCORES["auc"]:
        # Where the classes are parted entirely, DeLong's error of 0 would claim certainty.
        error = _delong_error(*scores) if scores else math.nan
        return intervals.of_area(value, len(scores[0]), error) if scores and error > 0 else None
    if function == SCORES["accuracy"]:
        return intervals.of_share(value, float(pooled.tallies[tag_of("hits", name)][1]), 100)
    if metric == "accuracy" and tag_of(metric, name) in pooled and not (function and is_own(function)):
        return intervals.of_share(value, pooled.sums()[tag_of(metric, name)][1], 100)
    for label, score in enumerate((SCORES["specificity"], SCORES["sensitivity"])):
        if function == score and outcomes is not None and outcomes.shape[1] == 2:
            return intervals.of_share(value, float(outcomes[0, label] + outcomes[2, label]))
    return None


def _delong_error(odds: Tensor, is_positive: Tensor) -> float:
    """The standard error of the AUC (DeLong et al. 1988), from each row's share of the other class that lies below."""
    sides, variance = (odds[is_positive].sort().values, odds[~is_positive].sort().values), 0.0
    for own, other in (sides, sides[::-1]):
        if len(own) < 2:
            return math.nan
        below = (torch.searchsorted(other, own) + torch.searchsorted(other, own, right=True)).double() / 2
        variance += float((below / len(other)).var()) / len(own)
    return math.sqrt(variance)


def _roc_heights(odds: Tensor, is_positive: Tensor) -> list[float]:
    places = (-odds).unique(return_inverse=True)[1]
    false, true = (np.append(0, places.bincount(side.double()).cumsum(0)) for side in (~is_positive, is_positive))
    steps = np.arange(ROC_STEPS + 1) * false[-1] / ROC_STEPS
    return (np.interp(steps, false, true) / true[-1]).round(5).tolist()

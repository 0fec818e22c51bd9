"""Differences from a chosen baseline, seed by seed, with Student's interval for their mean."""

import math
import statistics
from typing import NamedTuple

from easyfl_ext.config.comparison import as_typed
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.scores import Estimate, Row, shared_direction, task_metrics

CONFIDENCE = 0.95
#: The mean over tasks of the relative gain over the baseline.
DELTA_M = "Δm"


class Difference(NamedTuple):
    """`row` less `baseline`, over the `seeds` that both have. One seed gives no interval."""

    row: Row
    baseline: Row
    metric: str
    seeds: int
    score: Estimate
    low: float
    high: float


def compare(study: Study, rows: list[Row], against: str, metrics: list[str]) -> tuple[list[Difference], list[str]]:
    """`against` is an algorithm's name, `key=value` words, or both. The differences also join the rows' scores.

    With several tasks, Δm comes last. It goes by a task's figures among `metrics`, or else by its most telling one.
    Beside the differences it gives a sentence for each row that has none.
    """
    wanted = {}
    for word in against.split():
        name, _, value = word.partition("=") if "=" in word else ("algorithm", "", word)
        wanted[study.key_named(name)] = value
    named = [row for row in rows if all(_is(row.values.get(key), value) for key, value in wanted.items())]
    if not wanted or not named:
        raise ConfigError(f"No row is '{against}' to compare against. {suggest(against, {row.label for row in rows})}")
    differences, unpaired = [], []
    for row in (row for row in rows if row not in named):
        baseline, lead = _counterpart(study, row, named, set(wanted), against), f"{row.label} ({row.scope})"
        if isinstance(baseline, str):
            unpaired.append(f"{lead} is not compared with '{against}': {baseline}.")
            continue
        paired = {
            metric: _paired(row, baseline, metric)
            for metric in metrics
            if metric in row.scores and metric in baseline.scores
        }
        if len(by_task := task_metrics(study, baseline, metrics)) > 1 and task_metrics(study, row, metrics):
            paired[DELTA_M] = _gains(study, row, baseline, by_task)
        if lacking := [metric for metric in metrics if metric not in paired and metric in row.scores | baseline.scores]:
            unpaired.append(f"{lead} is not compared with '{against}' on {', '.join(lacking)}: only one has a figure.")
        elif not paired:
            unpaired.append(f"{lead} is not compared with '{against}': neither has a figure.")
        for metric, values in paired.items():
            if not row.has_samples_of(baseline, metric):
                unpaired.append(f"{lead} is not compared with '{against}' on {metric}: they were tested on other rows.")
                continue
            differences.append(found := _difference(row, baseline, metric, values))
            name = f"{metric} vs {against}"
            row.scores[name] = found.score
            row.scores |= {f"{name} low": Estimate(found.low, None), f"{name} high": Estimate(found.high, None)}
    return differences, unpaired


def _is(value: object, typed: str) -> bool:
    try:
        return as_typed(value) == typed or value == float(typed)
    except ValueError:
        return False


def _counterpart(study: Study, row: Row, named: list[Row], given: set[str], against: str) -> Row | str:
    """The baseline under the row's own conditions, and of several the one that shares most of its settings.

    Where there is none, it gives the reason.
    """
    # A setting that has yet to finish a run is no baseline.
    if not (finished := [other for other in named if other.seeds]):
        return "no run of it has finished"
    if not (fitting := [other for other in finished if study.same_conditions(row.values, other.values, given)]):
        values = row.values | finished[0].values
        keys = [key for key in study.conditions(values) if row.values.get(key) != finished[0].values.get(key)]
        return f"it ran with another {', '.join(key for key in keys if key not in given)}"
    if not (alike := [other for other in fitting if other.tested_on == row.tested_on]):
        return f"it was tested on {fitting[0].tested_on}, and this on {row.tested_on}"
    fitting = [other for other in alike if other.scope == row.scope] or alike
    likeness = {other: sum(row.values.get(key) == value for key, value in other.values.items()) for other in fitting}
    nearest = [other for other in fitting if likeness[other] == max(likeness.values())]
    if len(nearest) > 1:
        raise ConfigError(
            f"'{against}' has {len(nearest)} settings that '{row.label}' could be compared against. "
            f"Name one, as in --against '{nearest[0].label}', or let --tune choose."
        )
    return nearest[0]


def _paired(row: Row, baseline: Row, metric: str) -> list[float | None]:
    """The row's figure less the baseline's, at each seed that both have."""
    other = baseline.by_seed[metric]
    pairs = [(value, other[seed]) for seed, value in row.by_seed[metric].items() if seed in other]
    return [None if a is None or b is None else a - b for a, b in pairs]


def _gains(study: Study, row: Row, baseline: Row, by_task: dict[str, list[str]]) -> list[float | None]:
    """Δm at each seed that both have. A task without a figure, or with a baseline of zero, leaves it none."""
    signs = {
        metric: 1 if shared_direction(study.groups, metric) == "max" else -1
        for metrics in by_task.values()
        for metric in metrics
    }

    def gain(metric: str, seed: int) -> float:
        value, base = (side.by_seed.get(metric, {}).get(seed) for side in (row, baseline))
        return 100 * signs[metric] * (value - base) / abs(base) if value is not None and base else math.nan

    seeds = [seed for seed in row.by_seed["loss"] if seed in baseline.by_seed["loss"]]
    return [
        statistics.fmean(statistics.fmean(gain(metric, seed) for metric in metrics) for metrics in by_task.values())
        for seed in seeds
    ]


def _difference(row: Row, baseline: Row, metric: str, values: list[float | None]) -> Difference:
    from scipy.special import stdtrit

    # A failure counts even at a seed that the other side was never run with.
    failed = [None for side in (row, baseline) if side.group and side.group.failed]
    score, seeds = Estimate.of([*values, *failed]), len(values)
    quantile = float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2))
    # Folds are not independent (Nadeau and Bengio, 2003): the variance grows by the ratio of test to training rows.
    overlap = max((1 / (run.folds - 1) for run in row.group.runs if run.folds), default=0) if row.group else 0
    reach = math.nan if score.std is None else quantile * score.std * math.sqrt(1 + seeds * overlap) / math.sqrt(seeds)
    return Difference(row, baseline, metric, seeds, score, score.mean - reach, score.mean + reach)

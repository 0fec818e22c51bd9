"""Differences from a chosen baseline, seed by seed, with Student's interval for their mean."""

import math
from typing import NamedTuple

from easyfl_ext.config.comparison import as_typed
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.scores import Estimate, Row

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """`row` less `baseline`, over the `seeds` that both have. One seed gives no interval."""

    row: Row
    baseline: Row
    metric: str
    seeds: int
    score: Estimate
    low: float
    high: float


def compare(study: Study, rows: list[Row], against: str, metrics: list[str]) -> list[Difference]:
    """`against` is an algorithm's name, `key=value` words, or both. The differences also join the rows' scores."""
    wanted = {}
    for word in against.split():
        name, _, value = word.partition("=") if "=" in word else ("algorithm", "", word)
        wanted[study.key_named(name)] = value
    named = [row for row in rows if all(_is(row.values.get(key), value) for key, value in wanted.items())]
    if not wanted or not named:
        raise ConfigError(f"No row is '{against}' to compare against. {suggest(against, {row.label for row in rows})}")
    differences = []
    for row in rows:
        baseline = None if row in named else _counterpart(study, row, named, set(wanted), against)
        for metric in metrics:
            if baseline and metric in row.scores and metric in baseline.scores:
                differences.append(found := _difference(row, baseline, metric))
                name = f"{metric} vs {against}"
                row.scores[name] = found.score
                row.scores |= {f"{name} low": Estimate(found.low, None), f"{name} high": Estimate(found.high, None)}
    return differences


def _is(value: object, typed: str) -> bool:
    try:
        return as_typed(value) == typed or value == float(typed)
    except ValueError:
        return False


def _counterpart(study: Study, row: Row, named: list[Row], given: set[str], against: str) -> Row | None:
    """The baseline under the row's own conditions, and of several the one that shares most of its settings."""
    fitting = [
        other
        for other in named
        if all(
            row.values.get(key) == other.values.get(key)
            for key in study.conditions(row.values | other.values).keys() - given
        )
    ]
    # A global model that the clients test meets the same samples as their personal ones.
    fitting = [other for other in fitting if other.scope == row.scope] or [
        other
        for other in fitting
        if row.scope == "personal" and other.group and other.group.settings.get("test_mode") == "test_in_client"
    ]
    # A setting that has yet to finish a run is no baseline.
    fitting = [other for other in fitting if other.seeds]
    likeness = {other: sum(row.values.get(key) == value for key, value in other.values.items()) for other in fitting}
    nearest = [other for other in fitting if likeness[other] == max(likeness.values())]
    if len(nearest) > 1:
        raise ConfigError(
            f"'{against}' has {len(nearest)} settings that '{row.label}' could be compared against. "
            f"Name one, as in --against '{nearest[0].label}', or let --tune choose."
        )
    return nearest[0] if nearest else None


def _difference(row: Row, baseline: Row, metric: str) -> Difference:
    from scipy.special import stdtrit

    own, other = row.by_seed[metric], baseline.by_seed[metric]
    pairs = [(value, other[seed]) for seed, value in own.items() if seed in other]
    # A failure counts even at a seed that the other side was never run with.
    failed = [None for side in (row, baseline) if side.group and side.group.failed]
    score = Estimate.of([*(None if a is None or b is None else a - b for a, b in pairs), *failed])
    quantile = float(stdtrit(len(pairs) - 1, (1 + CONFIDENCE) / 2))
    reach = math.nan if score.std is None else quantile * score.std / math.sqrt(len(pairs))
    return Difference(row, baseline, metric, len(pairs), score, score.mean - reach, score.mean + reach)

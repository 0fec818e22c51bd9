"""Means and spreads over seeds, of the methods and of the baselines."""

import fnmatch
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from easyfl_ext.config.comparison import Flat
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.figures.directions import direction
from easyfl_ext.tools.reports.grouping import RunGroup, Study
from easyfl_ext.tools.reports.stored_runs import CLOCK, SCOPES, StoredRun, plain_name

_SPREAD_SUFFIXES = ("_mean", "_std", "_worst10", "_lowest10", "_highest10")
_PREFERRED = ("accuracy", "rmse", "c_index", "c_index_within_sites")
#: A run stops when these have grown enough, but more of them is not better.
_SPENT = (CLOCK, "privacy/epsilon")
TRIED, LOST, ROUND = "settings tried", "settings failed", "chosen round"
#: How many clients a personal figure leaves out, as they have no trained model.
UNTRAINED = "untrained_clients"
TEST_SET = "the test set"
WITHHELD_HINT = "A private run shows what its guarantee does not cover only if it had privacy.log_raw_figures=true."


class Estimate(NamedTuple):
    """`std` is the sample standard deviation, which one seed does not have."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Estimate":
        """A seed without a finite value is not dropped, as that would flatter a method that diverges."""
        given = list(values)
        numbers = [value for value in given if isinstance(value, int | float) and math.isfinite(value)]
        if len(numbers) < len(given) or not given:
            return cls(math.nan, None)
        return cls(statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else None)


@dataclass(eq=False)
class Row:
    """A group's `global` or `personal` figures, or a `baseline`'s, which has no group."""

    label: str
    values: Flat
    scope: str
    seeds: int
    scores: dict[str, Estimate]
    group: RunGroup | None = None
    by_seed: dict[str, dict[int, float | None]] = field(default_factory=dict)

    def add(self, metric: str, by_seed: dict[int, float | None]) -> None:
        """A seed that failed has no value, and so leaves the row without a mean."""
        by_seed = by_seed | dict.fromkeys(self.group.failed if self.group else ())
        self.by_seed[metric], self.scores[metric] = by_seed, Estimate.of(by_seed.values())

    @property
    def tested_on(self) -> str:
        """The samples behind its test figures, in words. Global and personal models compare where these are equal."""
        if self.group is None or self.scope.endswith("subset"):
            return "some clients' test sets" if self.group else TEST_SET
        settings, runs = self.group.settings, self.group.runs
        if self.scope == "global" and settings.get("test_mode") != "test_in_client":
            return TEST_SET
        if UNTRAINED in self.scores and self.scores[UNTRAINED].mean:
            return "trained clients' test sets"
        is_pooled = settings.get("test_method") != "average" and all(run.outline.get("shares_test") for run in runs)
        return TEST_SET if is_pooled else "clients' test sets"

    def has_samples_of(self, other: "Row", metric: str) -> bool:
        """Of an unseen client's rows, a method that adapts there tests a part, and another may test all."""
        if not metric.startswith("unseen/"):
            return self.tested_on == other.tested_on
        sizes = [
            {run.seed: run.outline.get("unseen_samples") for run in (row.group.runs if row.group else ())}
            for row in (self, other)
        ]
        return all(size == sizes[1].get(seed, size) for seed, size in sizes[0].items())

    def unbeaten(self, metric: str) -> list[str]:
        """The baselines that are at least as good as this row, on its own seeds."""
        # The baselines are over all clients and seeds.
        if self.scope.endswith("subset") or (self.group and self.group.failed):
            return []
        if self.group is None or metric not in self.scores or not (way := shared_direction([self.group], metric)):
            return []
        sign = -1 if way == "min" else 1
        return [
            name
            for name, scores in _baselines(self.group.runs).items()
            if metric in scores
            and math.isfinite(scores[metric].mean)
            and not sign * self.scores[metric].mean > sign * scores[metric].mean
        ]


def shared_direction(groups: Iterable[RunGroup], metric: str) -> str | None:
    """Which way the metric is better, unless no run declares that, or they disagree."""
    ways = {direction(metric, run.summary.get("directions")) for group in groups for run in group.runs} - {None}
    return ways.pop() if len(ways) == 1 and metric not in _SPENT else None


def better_sign(groups: Iterable[RunGroup], metric: str) -> int:
    """1 where more is better, and -1 where less is."""
    if way := shared_direction(groups, metric):
        return 1 if way == "max" else -1
    raise ConfigError(
        f"Nothing says which way '{metric}' is better. Use another metric, or declare that in register_task."
    )


def method_rows(study: Study, moment: str, metrics: Sequence[str] = ()) -> list[Row]:
    """Each group's test figures, and those others that `metrics` names, at the `last`, `best` or `tuned` round."""
    pairs = [
        (group, scope) for scope in SCOPES for group in study.groups if scope in (group.chosen or _scopes_of(group))
    ]
    rows = [(group, _row(group, scope, moment, metrics)) for group, scope in pairs]
    # A row without figures still shows that its seeds failed, or that its figures are private.
    return [row for group, row in rows if row.scores or (moment != "best" and (group.is_troubled or group.is_withheld))]


def _row(group: RunGroup, scope: str, moment: str, metrics: Sequence[str]) -> Row:
    row, figures = Row(group.label, group.values, scope, len(group.runs) + len(group.failed), {}, group), {}
    if moment != "best" and (not group.runs or (moment == "tuned" and not group.chosen)):
        for metric in metrics:
            row.add(metric, dict.fromkeys(run.seed for run in group.runs))
        return row
    for run in group.runs:
        when = group.chosen[scope].rounds[run.seed] if moment == "tuned" else moment
        own = run.figures(scope, when)
        others = run.other_figures(scope, when) if set(metrics) - own.keys() else {}
        figures[run.seed] = own | {name: others[name] for name in metrics if name in others and name not in own}
    for metric in dict.fromkeys(metric for of_seed in figures.values() for metric in of_seed):
        row.add(
            metric, {seed: of_seed.get(metric, 0 if metric == UNTRAINED else None) for seed, of_seed in figures.items()}
        )
    if moment == "tuned":
        row.add(ROUND, dict(group.chosen[scope].rounds))
        row.scores[TRIED] = Estimate(float(group.chosen[scope].tried), None)
        if group.chosen[scope].failed:
            row.scores[LOST] = Estimate(float(group.chosen[scope].failed), None)
    return row


def _scopes_of(group: RunGroup) -> list[str]:
    """A run that tests nothing still has a row, for what it tracked."""
    moments = [(run, moment) for run in group.runs for moment in ("last", "best")]
    return [scope for scope in SCOPES if any(run.figures(scope, moment) for run, moment in moments)] or ["global"]


def baseline_rows(study: Study) -> list[Row]:
    """Each baseline once for each problem, over all the seeds that were run on it."""
    problems: dict[str, tuple[Flat, dict[int, StoredRun]]] = {}
    for group in study.groups:
        by_seed = problems.setdefault(repr(group.problem), (group.problem, {}))[1]
        by_seed.update({run.seed: run for run in group.runs if run.summary.get("baselines")})
    return [
        Row(study.label(values := {"algorithm": name, **problem}), values, "baseline", len(by_seed), scores)
        for problem, by_seed in problems.values()
        for name, scores in _baselines(list(by_seed.values())).items()
    ]


def choose_metrics(study: Study, patterns: Sequence[str]) -> list[str]:
    """Those that match `patterns`. Without any: the overall test figures, and the most telling one of each task."""
    known = list(dict.fromkeys(metric for row in method_rows(study, "last") for metric in row.scores))
    tags = {plain_name(tag) for group in study.groups for run in group.runs for tag in run.tags}
    others = sorted(tags - {"round", *known})
    chosen = []
    for pattern in patterns:
        matches = _matching(plain_name(pattern), known) or _matching(plain_name(pattern), others)
        if not matches:
            hint = f" {WITHHELD_HINT}" if any(group.is_withheld for group in study.groups) else ""
            raise ConfigError(f"No run has the metric '{pattern}'. {suggest(pattern, [*known, *others])}{hint}")
        chosen += matches
    if chosen:
        return list(dict.fromkeys(chosen))
    by_task: dict[str, list[str]] = {}
    for metric in known:
        by_task.setdefault(metric.partition("/")[2], []).append(metric)
    overall = [metric for metric in by_task.pop("", []) if not metric.endswith((*_SPREAD_SUFFIXES, UNTRAINED))]
    chosen = [*sorted(overall, key=_rank), *(min(metrics, key=_rank) for metrics in by_task.values())]
    return [*chosen[:1], *(name for first in chosen[:1] if (name := f"unseen/{first}") in others), *chosen[1:]]


def task_metrics(study: Study, row: Row, named: Sequence[str]) -> dict[str, list[str]]:
    """By task, those of the row's figures with a direction that are `named`, or else the most telling one."""
    if "loss" not in row.by_seed:
        return {}
    by_task: dict[str, list[str]] = {}
    for metric in row.by_seed:
        if f"loss/{(task := metric.partition('/')[2])}" in row.by_seed and shared_direction(study.groups, metric):
            by_task.setdefault(task, []).append(metric)
    return {task: [one for one in own if one in named] or [min(own, key=_rank)] for task, own in by_task.items()}


def _matching(pattern: str, names: list[str]) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _rank(metric: str) -> int:
    name = metric.partition("/")[0]
    return _PREFERRED.index(name) if name in _PREFERRED else len(_PREFERRED) + (name != "loss")


def _over_seeds(figures: Sequence[Mapping[str, float | None]]) -> dict[str, Estimate]:
    metrics = dict.fromkeys(metric for of_seed in figures for metric in of_seed)
    return {metric: Estimate.of(of_seed.get(metric) for of_seed in figures) for metric in metrics}


def _baselines(runs: Sequence[StoredRun]) -> dict[str, dict[str, Estimate]]:
    stored = [run.summary.get("baselines") or {} for run in runs]
    names = dict.fromkeys(name for baselines in stored for name in baselines)
    return {name: _over_seeds([baselines.get(name, {}) for baselines in stored]) for name in names}

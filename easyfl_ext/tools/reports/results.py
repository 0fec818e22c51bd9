"""All that a report has worked out, before it is laid out as tables, a CSV file or a DataFrame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from easyfl_ext.errors import ConfigError
from easyfl_ext.tools.reports import pairing, targets, tuning
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.scores import Row, choose_metrics, method_rows, shared_direction
from easyfl_ext.tools.reports.stored_runs import COSTS
from easyfl_ext.tools.reports.targets import Target


@dataclass
class Results:
    """`rows` are by moment: `last` and `best`, or else `tuned`. Targets and differences are those of the first."""

    study: Study
    metrics: list[str]
    rows: dict[str, list[Row]]
    target: Target | None
    differences: list[pairing.Difference]
    #: A sentence for each row that could not be compared with a baseline.
    unpaired: list[str]


def work_out(
    study: Study, patterns: list[str], keys: list[str] | None, by: str, value: float | None, against: Sequence[str]
) -> Results:
    """`keys` are those to tune over, if the study is to be tuned, and `value` is the first metric's target."""
    metrics = choose_metrics(study, patterns)
    if (value is not None or against) and not metrics:
        raise ConfigError("No run has test figures to compare. Name another figure with --metric, such as train/loss.")
    if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
        raise ConfigError(f"The target is a value of the first metric, {metrics[0]}, and {value!r} is no number.")
    target = None if value is None else Target(metrics[0], value)
    if keys is not None:
        study = tuning.tune(study, keys, by, target)
    moments = ("last", "best") if keys is None else ("tuned",)
    rows = {moment: method_rows(study, moment, metrics) for moment in moments}
    main, compared = rows[moments[0]], metrics if patterns else metrics[:1]
    if keys is not None and metrics:
        _rank(main, study, metrics[0])
    if target:
        targets.add_costs(main, target)
        compared = [*compared, *map(targets.to_target, COSTS)]
    results = Results(study, metrics, rows, target, [], [])
    for name in against:
        differences, unpaired = pairing.compare(study, main, name, compared)
        results.differences += differences
        results.unpaired += unpaired
    return results


def _rank(rows: list[Row], study: Study, metric: str) -> None:
    """The best first, among the models that were tested on the same samples under the same conditions."""
    samples = list(dict.fromkeys(row.tested_on for row in rows))
    conditions = list(dict.fromkeys(repr(study.conditions(row.values)) for row in rows))
    sign = {"min": 1, "max": -1, None: 0}[shared_direction(study.groups, metric)]

    def place(row: Row) -> tuple[int, int, float]:
        mean = row.scores[metric].mean if metric in row.scores else math.nan
        part = samples.index(row.tested_on), conditions.index(repr(study.conditions(row.values)))
        return *part, sign * mean if math.isfinite(mean) else math.inf

    rows.sort(key=place)

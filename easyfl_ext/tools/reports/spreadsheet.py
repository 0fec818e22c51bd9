"""Every figure of a report, unrounded, as a CSV file with one figure a line."""

import csv
import io
from collections.abc import Mapping

from easyfl_ext.config.comparison import Flat, as_typed
from easyfl_ext.tools.reports.document import printable
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.scores import Score, baseline_rows, method_rows
from easyfl_ext.tools.reports.tables import best_chosen_by, cost_scores


def as_csv(study: Study) -> str:
    lines: list[list[object]] = [[*study.keys, "models", "round", "chosen_by", "metric", "mean", "std", "seeds"]]

    def add(values: Flat, kind: tuple[str, str, str], scores: Mapping[str, Score], seeds: int) -> None:
        keys = [values.get(key, "") for key in study.keys]
        lines.extend(
            [*keys, *kind, metric, score.mean, "" if score.std is None else score.std, seeds]
            for metric, score in scores.items()
        )

    for moment in ("last", "best"):
        for row in method_rows(study, moment):
            chooser = best_chosen_by(row.group) if row.group and moment == "best" else ""
            add(row.values, (row.scope, moment, chooser), row.scores, row.seeds)
    for row in baseline_rows(study):
        add(row.values, (row.scope, "", ""), row.scores, row.seeds)
    for group in study.groups:
        add(group.values, ("", "", ""), cost_scores(group), len(group.runs))
    file = io.StringIO()
    csv.writer(file).writerows(map(_cell, line) for line in lines)
    return file.getvalue()


def _cell(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = printable(as_typed(value))
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text

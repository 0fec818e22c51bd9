"""Every figure of a report, unrounded, as a CSV file with one figure a line, or as a record for each row."""

import csv
import io
import math
from collections.abc import Mapping

from easyfl_ext.config.comparison import Flat, as_typed
from easyfl_ext.tools.reports.document import printable
from easyfl_ext.tools.reports.results import Results
from easyfl_ext.tools.reports.scores import Row, Score, baseline_rows
from easyfl_ext.tools.reports.tables import best_chosen_by, cost_scores
from easyfl_ext.types import Tree


def as_csv(results: Results) -> str:
    study = results.study
    lines: list[list[object]] = [[*study.keys, "models", "round", "chosen_by", "metric", "mean", "std", "seeds"]]

    def add(values: Flat, kind: tuple[str, str, str], scores: Mapping[str, Score], seeds: int) -> None:
        keys = [values.get(key, "") for key in study.keys]
        lines.extend(
            [*keys, *kind, metric, score.mean, "" if score.std is None else score.std, seeds]
            for metric, score in scores.items()
        )

    for moment, rows in results.rows.items():
        for row in rows:
            add(row.values, (row.scope, moment, _chosen_by(row, moment)), row.scores, row.seeds)
    for row in baseline_rows(study):
        add(row.values, (row.scope, "", ""), row.scores, row.seeds)
    for group in study.groups:
        add(group.values, ("", "", ""), cost_scores(group), len(group.runs))
    file = io.StringIO()
    csv.writer(file).writerows(map(_cell, line) for line in lines)
    return file.getvalue()


def as_records(results: Results) -> list[Tree]:
    """A mean is under its metric's name, and a spread under that name and `std`."""
    records = []
    for moment, rows in {**results.rows, "": baseline_rows(results.study)}.items():
        for row in rows:
            record = {key: row.values.get(key) for key in results.study.keys}
            record |= {"models": row.scope, "round": moment, "chosen_by": _chosen_by(row, moment), "seeds": row.seeds}
            for metric, score in row.scores.items():
                record[metric] = score.mean
                if metric in row.by_seed or score.std is not None:
                    record[f"{metric} std"] = math.nan if score.std is None else score.std
            records.append(record)
    return records


def _chosen_by(row: Row, moment: str) -> str:
    if row.group is None or moment == "last":
        return ""
    return best_chosen_by(row.group) if moment == "best" else row.group.chosen[row.scope].criterion


def _cell(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = printable(as_typed(value))
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text

"""Every figure of a report, unrounded, as a CSV file with one figure a line, or as a record for each row."""

import math

from easyfl_ext.config.comparison import as_typed
from easyfl_ext.tools.csv_file import csv_text
from easyfl_ext.tools.reports.document import printable
from easyfl_ext.tools.reports.grouping import TROUBLES, RunGroup, Study
from easyfl_ext.tools.reports.results import Results
from easyfl_ext.tools.reports.scores import Row, baseline_rows
from easyfl_ext.tools.reports.tables import best_chosen_by, cost_scores, privacy_notice
from easyfl_ext.types import Tree


def as_csv(results: Results) -> str:
    study = results.study
    lines: list[list[object]] = [[*study.keys, "models", "round", "chosen_by", "metric", "mean", "std", "seeds"]]
    is_private = _is_private(study)
    lines[0] += _remarks(None, is_private)

    def add(row: Row, moment: str) -> None:
        start = [*(row.values.get(key, "") for key in study.keys), row.scope, moment, _chosen_by(row, moment)]
        figures = [[metric, mean, "" if std is None else std] for metric, (mean, std) in row.scores.items()]
        end = [row.seeds, *_remarks(row.group, is_private).values()]
        lines.extend([*start, *figure, *end] for figure in figures or [["", "", ""]])

    for moment, rows in {**results.rows, "": baseline_rows(study)}.items():
        for row in rows:
            add(row, moment)
    for group in (group for group in study.groups if group.runs):
        add(Row(group.label, group.values, "", len(group.runs), cost_scores(group), group), "")
    return csv_text(
        [cell if type(cell) in (int, float) else printable(as_typed(cell)) for cell in line] for line in lines
    )


def as_records(results: Results) -> list[Tree]:
    """A mean is under its metric's name, and a spread under that name and `std`."""
    records, is_private = [], _is_private(results.study)
    for moment, rows in {**results.rows, "": baseline_rows(results.study)}.items():
        for row in rows:
            record = {key: row.values.get(key) for key in results.study.keys}
            record |= {"models": row.scope, "round": moment, "chosen_by": _chosen_by(row, moment), "seeds": row.seeds}
            record |= _remarks(row.group, is_private)
            for metric, score in row.scores.items():
                record[metric] = score.mean
                if metric in row.by_seed or score.std is not None:
                    record[f"{metric} std"] = math.nan if score.std is None else score.std
            records.append(record)
    return records


def _chosen_by(row: Row, moment: str) -> str:
    if row.group is not None and moment == "best":
        return best_chosen_by(row.group)
    return row.group.chosen[row.scope].criterion if row.group and row.group.chosen and moment == "tuned" else ""


def _is_private(study: Study) -> bool:
    return any(map(privacy_notice, study.groups))


def _remarks(group: RunGroup | None, is_private: bool) -> Tree:
    """How many of a row's seeds fell short in each way, and what its guarantee covers, if any run has one."""
    remarks: Tree = {name: len(group.troubles[name]) if group else 0 for name in TROUBLES}
    return remarks | ({"privacy": privacy_notice(group)} if is_private else {})

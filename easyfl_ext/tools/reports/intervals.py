"""The table of test figures with their intervals over patients, from what each run's summary holds."""

import statistics
from collections.abc import Iterator

from easyfl_ext.figures.intervals import Interval, over_folds
from easyfl_ext.tools.reports.document import Cell, Number, ReportTable
from easyfl_ext.tools.reports.grouping import RunGroup, Study
from easyfl_ext.tools.reports.tables import key_cells, key_titles


def stored_tags(group: RunGroup, field: str) -> list[str]:
    """The tags that all of a setting's runs have under a field of their summaries. None, if a seed went wrong."""
    found = [] if group.is_troubled else [run.summary.get(field) or {} for run in group.runs]
    return [tag for tag in (found[0] if found else ()) if all(tag in own for own in found)]


def interval_tables(study: Study) -> Iterator[ReportTable]:
    header = [*key_titles(study), "tested", "metric", "rows", "estimate", "95% interval"]
    table, is_withheld = ReportTable("Intervals over patients", header, []), False
    for group in study.groups:
        for tag in stored_tags(group, "intervals"):
            if any(run.summary["intervals"][tag] is None for run in group.runs):
                is_withheld = True
            else:
                table.rows.append([*key_cells(study, group.values, group), *split_tag(tag), *_cells(group, tag)])
    if is_withheld:
        table.findings.append(
            "No interval is given where a patient has several rows, or a sample several labels. "
            "Taken as independent, they would make it too narrow."
        )
    if table.rows:
        table.notes.append(
            "At the last round, with each held-out row as one patient: DeLong's interval for the AUC, and Wilson's for "
            "the others. A seed's folds are pooled. Over several seeds, each number is the mean of theirs."
        )
    if table.rows or table.findings:
        yield table


def split_tag(tag: str) -> tuple[str, str]:
    """Its test set or kind of model, such as `test` or `personal/subset`, and its metric."""
    parts = tag.split("/")
    count = 1 + sum(part in ("personal", "subset") for part in parts[1:2])
    return "/".join(parts[:count]), "/".join(parts[count:])


def _cells(group: RunGroup, tag: str) -> list[Cell]:
    by_seed: dict[object, list[Interval]] = {}
    for run in group.runs:
        by_seed.setdefault(run.used["seed"], []).append(run.summary["intervals"][tag])
    seeds = [over_folds(folds) for folds in by_seed.values()]
    rows, *values = (statistics.fmean(own[key] for own in seeds) for key in ("rows", "estimate", "lower", "upper"))
    estimate, lower, upper = (f"{value:.{1 if seeds[0].get('scale') == 100 else 3}f}" for value in values)
    return [Number(f"{rows:.0f}"), Number(estimate), Number(f"{lower} to {upper}")]

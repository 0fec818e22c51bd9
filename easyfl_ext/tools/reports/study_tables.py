"""A report's part on `describe`, `glm` and `cox`: Table 1, the coefficients and the survival estimates."""

from collections.abc import Iterator

from easyfl_ext.tools.reports.document import Cell, Number, ReportTable
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tracking.studies import tables_of
from easyfl_ext.types import Tree


def statistics_of(study: Study, *keys: str) -> list[tuple[str, Tree]]:
    """The summaries that have the first of `keys`, once for equal ones. Where they are several, each has its run."""
    found: list[tuple[str, Tree]] = []
    for run in (run for group in study.groups for run in group.runs):
        summary = {key: run.summary[key] for key in keys if key in run.summary}
        is_built_in = run.algorithm in ("describe", "glm", "cox")
        if is_built_in and keys[0] in summary and all(summary != other for _, other in found):
            found.append((f"The run is {run.name}.", summary))
    return [(note if len(found) > 1 else "", summary) for note, summary in found]


def study_tables(study: Study) -> Iterator[ReportTable]:
    for keys in (("table_one", "kaplan_meier"), ("coefficients", "fit")):
        for note, summary in statistics_of(study, *keys):
            for table in tables_of(summary):
                rows: list[list[Cell]] = [[label, *map(Number, cells)] for label, *cells in table.rows]
                yield ReportTable(
                    table.title, table.header, rows, [*table.notes, *filter(None, [note])], table.findings
                )

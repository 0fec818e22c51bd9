"""Makes a report, and writes its files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from easyfl_ext.config.comparison import essential
from easyfl_ext.errors import ConfigError, import_extra
from easyfl_ext.storage.files import write_atomically, writing
from easyfl_ext.storage.secrets import HIDDEN
from easyfl_ext.tools.reports.document import Document, Picture, ReportTable, printable
from easyfl_ext.tools.reports.formats import as_latex, as_markdown, as_preview, as_text
from easyfl_ext.tools.reports.gains import gain_tables
from easyfl_ext.tools.reports.grouping import Study, group_runs
from easyfl_ext.tools.reports.html_page import as_html
from easyfl_ext.tools.reports.intervals import interval_tables
from easyfl_ext.tools.reports.names import Names
from easyfl_ext.tools.reports.results import Results, work_out
from easyfl_ext.tools.reports.sample_answers import answer_tables
from easyfl_ext.tools.reports.spreadsheet import as_csv, as_records
from easyfl_ext.tools.reports.stored_runs import read_runs
from easyfl_ext.tools.reports.study_tables import study_tables
from easyfl_ext.tools.reports.tables import WITHHELD, build_tables
from easyfl_ext.tools.reports.tuning import tuned_keys
from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from pandas import DataFrame

Place = str | os.PathLike[str]
#: The names of the figures that a report writes, and so replaces.
_FIGURES = (
    *("comparison", "curves", "costs", "tasks", "clients", "privacy", "partition", "holdings", "affinity"),
    *("roc", "calibration", "forest", "survival"),
)


@dataclass(frozen=True)
class Report:
    """`text` has the tables as the command line prints them, and `files` are those written under `folder`.

    `rows` has a dict for each row of results, unrounded. After tuning, `chosen` has each winner's whole config but
    its seed, as a list of grids for `sweep`.
    """

    folder: Path
    files: list[Path]
    text: str
    rows: list[Tree] = field(default_factory=list, repr=False)
    chosen: list[Tree] = field(default_factory=list, repr=False)

    def to_frame(self) -> "DataFrame":
        """`rows` as a pandas DataFrame."""
        return import_extra("pandas", "tables").DataFrame(self.rows)

    def __str__(self) -> str:
        return self.text


def report(
    runs: Place | Sequence[Place],
    out: Place | None = None,
    metrics: Sequence[str] = (),
    figures: bool = True,
    *,
    tune: bool = False,
    by: str = "",
    per: Sequence[str] = (),
    over: Sequence[str] = (),
    target: float | None = None,
    against: Sequence[str] = (),
    pool: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
    columns: int = 2,
) -> Report:
    """Compare the runs under a folder, or under several, over their seeds.

    Args:
        runs: a folder that holds runs at any depth, or several.
        out: where the files go; by default `report` in the first folder.
        metrics: the tables' columns by name or pattern, as in `["rmse/*", "val/loss"]`. The curves show the first.
        figures: whether to draw figures too.
        tune: keep each method's best setting and round, chosen on validation figures.
        by: the figure to tune by, or `rounds`, `bytes` or `seconds` to the target.
        per: keys whose values are kept apart in tuning.
        over: keys that are tuned, whatever the report would take them for.
        target: adds the cost to reach this value of the first metric.
        against: baselines for paired intervals and Δm, such as `"fedavg"` or `"fedavg lr=0.1"`.
        pool: columns of versions that you know to make no difference, such as `"client code"` or `"data version"`.
        names: what the files show for an algorithm, a metric, a task or a column, as in `{"mine": "Ours"}`.
        columns: how many of a paper's two columns a figure may span.
    """
    folders = [Path(path).expanduser() for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if (by or per or over) and not tune:
        raise ConfigError("by, per and over say how to tune. Add --tune, or tune=True.")
    if not isinstance(tune, bool):
        raise ConfigError(
            f"tune is True or False, not {tune!r}. The figure to choose by goes in by=, and keys in over=."
        )
    if columns not in (1, 2):
        raise ConfigError(f"A figure spans 1 or 2 of a paper's columns, not {columns!r}.")
    found, left_out, unstarted = read_runs(folders)
    if not any(run.is_finished for run in found):
        reasons = "".join(f"\n  {printable(name)}: {printable(reason)}" for name, reason in left_out[:10])
        raise ConfigError(f"There is no finished run under {', '.join(map(str, folders))}.{reasons}")
    study = group_runs(found, left_out, unstarted, _as_list(pool))
    study.display = Names(names or {}, sorted({run.algorithm for run in found}))
    keys = tuned_keys(study, _as_list(per), _as_list(over)) if tune else None
    results = work_out(study, _as_list(metrics), keys, by, target, _as_list(against))
    title = ", ".join(folder.resolve().name for folder in folders)
    pictures = _pictures(results, columns) if figures else []
    document = Document(f"Report: {title}", _summary(study, results), _tables(results), pictures)
    folder = (folders[0] / "report" if out is None else Path(out).expanduser()).absolute()
    files = _write(folder, document.renamed(study.display), results)
    return Report(folder, files, as_text(document), as_records(results), _chosen(results.study))


def _tables(results: Results) -> list[ReportTable]:
    return [
        *study_tables(results.study),
        *build_tables(results),
        *interval_tables(results.study),
        *gain_tables(results),
        *answer_tables(results.study),
    ]


def _pictures(results: Results, columns: int) -> list[Picture]:
    # Importing these loads matplotlib.
    from easyfl_ext.tools.reports import figure_style, figures, risk_curves, study_figures

    with figure_style.drawing(columns):
        return [
            *study_figures.study_pictures(results.study),
            *figures.draw_figures(results),
            *risk_curves.risk_pictures(results.study),
        ]


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _chosen(study: Study) -> list[Tree]:
    """Whole configs, as nothing shows which keys a grid set. As they were asked for, so a sweep finds its runs."""
    winners = [essential(group.runs[0].asked) for group in study.groups if group.chosen]
    # A key with a secret is left to the sweep's own config.
    return [
        {key: [value] for key, value in asked.items() if key not in ("seed", "data.fold") and HIDDEN not in str(value)}
        for asked in winners
    ]


def _summary(study: Study, results: Results) -> str:
    runs = [run for group in study.groups for run in group.runs]
    seeds = ", ".join(map(str, sorted({run.used["seed"] for run in runs})))
    parts = [f"Finished runs: {len(runs)}. Settings: {len(study.groups)}, by {', '.join(study.keys)}. Seeds: {seeds}."]
    if "model class" not in study.keys and (models := {run.own_classes.get("model") for run in runs} - {None}):
        parts.append(f"Model: {', '.join(sorted(map(str, models)))}.")
    if study.pooled:
        parts.append(f"Averaged over versions of: {', '.join(study.pooled)}.")
    if results.study.left_out:
        parts.append(f"Runs left out: {len(results.study.left_out)}, named below.")
    if not results.metrics:
        is_withheld = any(group.is_withheld for group in study.groups)
        parts.append(f"The figures are {WITHHELD}." if is_withheld else "No run has test figures.")
    return " ".join(parts)


def _write(folder: Path, document: Document, results: Results) -> list[Path]:
    texts = {"html": as_html(document), "md": as_markdown(document), "csv": as_csv(results), "tex": as_latex(document)}
    contents = {folder / f"report.{suffix}": text.encode() for suffix, text in texts.items()}
    contents[folder / "preview.tex"] = as_preview(document).encode()
    contents |= {folder / picture.file: picture.pdf for picture in document.pictures}
    with writing(folder):
        # A figure of an earlier report would pass for one of these runs.
        for old in list(folder.glob("figures/*.pdf")):
            if re.sub(r"-\d+$", "", old.stem) in _FIGURES:
                old.unlink(missing_ok=True)
        for file, content in contents.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
    return list(contents)

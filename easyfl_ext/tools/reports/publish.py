"""Makes a report, and writes its files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from easyfl_ext.errors import ConfigError
from easyfl_ext.storage.files import write_atomically, writing
from easyfl_ext.tools.reports.document import Document, printable
from easyfl_ext.tools.reports.formats import as_latex, as_markdown, as_text
from easyfl_ext.tools.reports.grouping import Study, group_runs
from easyfl_ext.tools.reports.page import as_html
from easyfl_ext.tools.reports.scores import choose_metrics, method_rows
from easyfl_ext.tools.reports.spreadsheet import as_csv
from easyfl_ext.tools.reports.stored import read_runs
from easyfl_ext.tools.reports.tables import build_tables

Place = str | os.PathLike[str]
_OWN_FIGURE = re.compile(r"(curves|tasks|clients|privacy|partition|affinity)(-\d+)?\.pdf")


@dataclass(frozen=True)
class Report:
    """`text` has the tables as the command line prints them, and `files` are those written under `folder`."""

    folder: Path
    files: list[Path]
    text: str

    def __str__(self) -> str:
        return self.text


def report(
    runs: Place | Sequence[Place], out: Place | None = None, metrics: Sequence[str] = (), figures: bool = True
) -> Report:
    """Compare the runs under a folder, or under several, over their seeds.

    The files go to `out`, by default `report` in the first folder. `metrics` picks the tables' columns by name or
    pattern, as in `["rmse/*"]`; the first is the one that the curves show.
    """
    folders = [Path(path).expanduser() for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    finished, left_out = read_runs(folders)
    if not finished:
        reasons = "".join(f"\n  {printable(name)}: {printable(reason)}" for name, reason in left_out[:10])
        raise ConfigError(f"There is no finished run under {', '.join(map(str, folders))}.{reasons}")
    study = group_runs(finished, left_out)
    shown = choose_metrics(method_rows(study, "last"), [metrics] if isinstance(metrics, str) else metrics)
    title = ", ".join(folder.resolve().name for folder in folders)
    document = Document(f"Report: {title}", _summary(study, bool(shown)), build_tables(study, shown), [])
    if figures:
        from easyfl_ext.tools.reports.figures import draw_figures

        document.pictures = draw_figures(study, shown)
    folder = (folders[0] / "report" if out is None else Path(out).expanduser()).absolute()
    return Report(folder, _write(folder, document, study), as_text(document))


def _summary(study: Study, has_figures: bool) -> str:
    runs = [run for group in study.groups for run in group.runs]
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    parts = [f"Finished runs: {len(runs)}. Settings: {len(study.groups)}, by {', '.join(study.keys)}. Seeds: {seeds}."]
    if study.left_out:
        parts.append(f"Runs left out: {len(study.left_out)}, named below.")
    return " ".join(parts if has_figures else [*parts, "No run has test figures."])


def _write(folder: Path, document: Document, study: Study) -> list[Path]:
    texts = {"html": as_html(document), "md": as_markdown(document), "csv": as_csv(study), "tex": as_latex(document)}
    contents = {folder / f"report.{suffix}": text.encode() for suffix, text in texts.items()}
    contents |= {folder / picture.file: picture.pdf for picture in document.pictures}
    with writing(folder):
        # A figure of an earlier report would pass for one of these runs.
        for old in list(folder.glob("figures/*.pdf")):
            if _OWN_FIGURE.fullmatch(old.name):
                old.unlink()
        for file, content in contents.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
    return list(contents)

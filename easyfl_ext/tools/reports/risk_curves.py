"""The ROC and calibration curves of tasks with two classes. Importing this loads matplotlib."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from easyfl_ext.tools.reports import figure_style
from easyfl_ext.tools.reports.document import Picture
from easyfl_ext.tools.reports.figure_style import Style, shorten
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.intervals import split_tag, stored_tags
from easyfl_ext.types import Tree

_MOST_PANELS = 12


def _draw_roc(panel: Axes, runs: list[Tree], style: Style) -> None:
    heights = np.mean([run["roc"] for run in runs], axis=0)
    panel.plot([0, *np.linspace(0, 1, len(heights))], [0, *heights], linewidth=1.3, **style)


def _draw_calibration(panel: Axes, runs: list[Tree], style: Style) -> None:
    """The runs' groups, in the order of their probability, are joined to as many as one run has."""
    curves = [run["calibration"] for run in runs]
    points = np.hstack([[curve[key] for key in ("predicted", "observed", "rows")] for curve in curves]).T
    parts = np.array_split(points[points[:, 0].argsort()], max(len(curve["rows"]) for curve in curves))
    predicted, observed = np.array([np.average(part[:, :2], 0, part[:, 2]) for part in parts]).T
    panel.plot(predicted, observed, marker="o", markersize=3, linewidth=1.1, **style)


class _Kind(NamedTuple):
    title: str
    caption: str
    labels: tuple[str, str]
    draw: Callable[[Axes, list[Tree], Style], None]


_KINDS = {
    "roc": _Kind(
        "ROC curves", "The mean curve over runs, at the last round.", ("1 - specificity", "Sensitivity"), _draw_roc
    ),
    "calibration": _Kind(
        "Calibration",
        "Held-out rows in up to ten equal groups by their predicted probability, at the last round.",
        ("Predicted probability", "Observed share"),
        _draw_calibration,
    ),
}


def risk_pictures(study: Study) -> Iterator[Picture]:
    """A panel for each task, with a line for each setting and test set."""
    by_task: dict[str, dict[str, list[Tree]]] = {}
    for group in study.groups:
        for tag in stored_tags(group, "curves"):
            tested, metric = split_tag(tag)
            label = study.display(group.label) + ("" if tested == "test" else f" ({tested})")
            runs = [run.summary["curves"][tag] for run in group.runs]
            by_task.setdefault(metric.partition("/")[2], {})[label] = runs
    labels = list(dict.fromkeys(label for lines in by_task.values() for label in lines))
    styles = {label: figure_style.line_style(place) for place, label in enumerate(labels[: figure_style.MOST_LINES])}
    tasks = list(by_task)[:_MOST_PANELS]
    is_cut = len(tasks) < len(by_task) or len(styles) < len(labels)
    for name, kind in _KINDS.items() if tasks else ():
        figure, axes = figure_style.panels(len(tasks), height=2.9)
        for panel, task in zip(axes, tasks, strict=True):
            panel.plot([0, 1], [0, 1], **figure_style.baseline_style(0))
            for label in (label for label in by_task[task] if label in styles):
                kind.draw(panel, by_task[task][label], styles[label])
            panel.set(xlabel=kind.labels[0], ylabel=kind.labels[1], title=shorten(study.display(task), 24))
            panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
        figure_style.add_legend(figure, styles)
        caption = kind.caption + " Only the first tasks and settings are drawn." * is_cut
        yield figure_style.as_picture(figure, name, kind.title, caption)

"""The figures of a report. Importing this loads matplotlib."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from easyfl_ext.datasets import overview
from easyfl_ext.tools.reports import figure_style
from easyfl_ext.tools.reports.curves import BYTES, ROUNDS, SECONDS, SIMULATED, curve_of
from easyfl_ext.tools.reports.document import Picture, printable
from easyfl_ext.tools.reports.figure_style import Style, as_picture, shorten
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.scores import Row, baseline_rows, method_rows, shared_direction
from easyfl_ext.tools.reports.stored_runs import CLOCK, SCOPES, StoredRun
from easyfl_ext.tools.reports.tables import EPSILON, cost_scores, troubles_of
from easyfl_ext.tracking import pictures
from easyfl_ext.types import Tree

_MOST_TASKS = 12
_MOST_OF_A_KIND = 6
#: An axis whose values differ by more than this factor is logarithmic.
_WIDE_RANGE = 30
_MEASURES = {
    "cosine": "The cosine between two tasks' gradients",
    "updates": "The cosine between two tasks' updates over a round",
}


def draw_figures(study: Study, metrics: list[str]) -> list[Picture]:
    """The first of `metrics` gets the most room."""
    with figure_style.drawing():
        drawn = list(_Results(study, metrics).pictures()) if metrics else []
        return [*drawn, *_partitions(study), *_affinities(study)]


class _Results:
    def __init__(self, study: Study, metrics: list[str]) -> None:
        self._study, self._metric = study, metrics[0]
        self._task_metrics = [metric for metric in metrics[1:] if "/" in metric][:_MOST_TASKS]
        groups = study.groups[: figure_style.MOST_LINES]
        self._rows = [row for row in method_rows(study, "last", metrics) if row.group in groups]
        self._legend = {group.label: f"{group.label} ({said})" for group in groups if (said := troubles_of(group))}
        self._baselines = baseline_rows(study)
        self._styles = {group.label: figure_style.line_style(place) for place, group in enumerate(groups)}
        self._styles |= {row.label: figure_style.baseline_style(place) for place, row in enumerate(self._baselines)}
        is_cut = len(groups) < len(study.groups)
        self._cut_note = f" The first {len(groups)} of {len(study.groups)} settings are drawn." if is_cut else ""
        if self._legend:
            self._cut_note += f" Nothing is drawn where a seed has no value: {'; '.join(self._legend.values())}."

    def pictures(self) -> Iterator[Picture]:
        caption = f"Lines are means over seeds, and bands one standard deviation.{self._cut_note}"
        has_clock = any(CLOCK in run.tags for group in self._study.groups for run in group.runs)
        axes = ROUNDS, SIMULATED if has_clock else SECONDS, BYTES
        plots = [(scope, self._metric, axis) for scope in SCOPES for axis in axes]
        yield from self._curves(plots, "curves", "Curves", caption)
        plots = [(scope, metric, ROUNDS) for scope in SCOPES for metric in self._task_metrics]
        yield from self._curves(plots, "tasks", "Curves by task", caption)
        yield from self._clients()
        yield from self._privacy()

    def _curves(self, plots: list[tuple[str, str, str]], name: str, title: str, caption: str) -> Iterator[Picture]:
        plots = [plot for plot in plots if self._rows_with(*plot[:2])]
        if not plots:
            return
        figure, axes = figure_style.panels(len(plots))
        used: set[str] = set()
        for panel, (scope, metric, axis) in zip(axes, plots, strict=True):
            used.update(self._draw_curves(panel, scope, metric, axis), self._draw_baselines(panel, metric))
            panel.set(xlabel=axis, ylabel=shorten(metric, 34), title=f"{scope} models")
        for metric in {plot[1] for plot in plots}:
            own = [panel for panel, plot in zip(axes, plots, strict=True) if plot[1] == metric]
            _give_one_scale(own, shared_direction(self._study.groups, metric) == "min")
        shown = [label for label in self._styles if label in used or label in self._legend]
        figure_style.add_legend(figure, {self._legend.get(label, label): self._styles[label] for label in shown})
        yield as_picture(figure, name, title, caption)

    def _name(self, row: Row) -> str:
        return shorten(self._legend.get(row.label, row.label))

    def _rows_with(self, scope: str, metric: str) -> list[Row]:
        return [row for row in self._rows if row.scope == scope and metric in row.scores]

    def _draw_curves(self, panel: Axes, scope: str, metric: str, axis: str) -> list[str]:
        ends = {}
        for row in self._rows_with(scope, metric):
            curve = (
                curve_of(row.group, row.group.runs[0].tag_of(scope, metric)) if row.group and row.group.runs else None
            )
            if curve is None or not curve.spent[axis][-1]:
                continue
            x, style = curve.spent[axis], self._styles[row.label]
            panel.plot(x, curve.mean, marker="o" if len(x) < 4 else "", markersize=3.5, linewidth=1.5, **style)
            low, high = curve.mean - curve.std, curve.mean + curve.std
            panel.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)
            ends[row.label] = x[-1]
        if ends and max(ends.values()) > _WIDE_RANGE * min(ends.values()):
            figure_style.make_logarithmic(panel, "x", "B" if axis == BYTES else "")
        else:
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=axis == ROUNDS, steps=[1, 2, 5, 10]))
            if axis == BYTES:
                panel.xaxis.set_major_formatter(EngFormatter("B"))
        return list(ends)

    def _draw_baselines(self, panel: Axes, metric: str) -> list[str]:
        rows = [row for row in self._baselines if metric in row.scores and math.isfinite(row.scores[metric].mean)]
        for row in rows:
            panel.axhline(row.scores[metric].mean, **self._styles[row.label])
        return [row.label for row in rows]

    def _clients(self) -> Iterator[Picture]:
        spreads = [(row, values) for row in self._rows if (values := _client_values(row, self._metric))]
        if not spreads:
            return
        figure, (panel,) = figure_style.panels(1, height=0.9 + 0.34 * len(spreads), width=8.5)
        for place, (row, values) in enumerate(spreads):
            colour, marks = self._styles[row.label]["color"], np.percentile(values, [0, 25, 50, 75, 100])
            panel.plot(marks[[0, 4]], [place] * 2, color=colour, linewidth=1, marker="|")
            panel.fill_between(marks[[1, 3]], place - 0.27, place + 0.27, color=colour, alpha=0.4, linewidth=0)
            panel.plot([marks[2]] * 2, [place - 0.27, place + 0.27], color=colour, linewidth=2)
        panel.set_yticks(range(len(spreads)), [f"{self._name(row)} ({row.scope})" for row, _ in spreads])
        panel.set(xlabel=f"a client's {shorten(self._metric)}", ylim=(len(spreads) - 0.4, -0.6))
        caption = "The least, the quartiles and the most of the clients' last test figures, over all seeds."
        if len(spreads) < len(self._rows):
            caption += " Global models have figures by client under test_mode=test_in_client."
        yield as_picture(figure, "clients", "Spread over clients", caption + self._cut_note)

    def _privacy(self) -> Iterator[Picture]:
        series: dict[str, list[tuple[float, Row]]] = {}
        troubled: dict[str, Style] = {}
        for row in method_rows(self._study, "last", [self._metric]):
            if row.group and self._metric in row.scores:
                cost = cost_scores(row.group).get(EPSILON)
                # Settings that differ only in how much noise they add lie on one line.
                others = {key: value for key, value in row.values.items() if not _sets_noise(key)}
                label = f"{self._study.label(others)} ({row.scope})"
                if trouble := troubles_of(row.group):
                    troubled[f"{row.label} ({trouble})"] = {"linestyle": "none"}
                series.setdefault(label, []).append((cost.mean if cost else math.inf, row))
        budgets = sorted({budget for points in series.values() for budget, _ in points if 0 < budget < math.inf})
        if not budgets:
            return
        figure, (panel,) = figure_style.panels(1, height=3.4, width=6.5)
        styles: dict[str, Style] = {}
        for place, (label, points) in enumerate(list(series.items())[: figure_style.MOST_LINES]):
            style, scores = (
                figure_style.line_style(place),
                [(budget, row.scores[self._metric]) for budget, row in points],
            )
            if private := sorted((budget, s.mean, s.std or 0.0) for budget, s in scores if 0 < budget < math.inf):
                styles[label] = {**style, "marker": "o", "markersize": 4}
                spent, means, spreads = zip(*private, strict=True)
                panel.errorbar(spent, means, spreads, capsize=3, **styles[label])
            for score in (score for budget, score in scores if budget == math.inf and math.isfinite(score.mean)):
                styles[f"{label}, not private"] = {**style, "linestyle": "--", "linewidth": 1}
                panel.axhline(score.mean, **styles[f"{label}, not private"])
        styles |= {label: self._styles[label] for label in self._draw_baselines(panel, self._metric)}
        figure_style.make_logarithmic(panel, "x")
        if len(ticks := {float(f"{budget:.2g}") for budget in budgets}) <= 10:
            panel.set_xticks(sorted(ticks))
        panel.set(xlabel="epsilon", ylabel=shorten(self._metric, 34))
        figure_style.add_legend(figure, styles | troubled)
        caption = "The last test figure against the epsilon that was spent, with one standard deviation over seeds. "
        caption += "Each run spends a budget of its own, and so does choosing among them."
        falls = shared_direction(self._study.groups, self._metric) == "min"
        name = "Error" if falls else printable(self._metric).capitalize()
        yield as_picture(figure, "privacy", f"{name} against epsilon", caption)


def _sets_noise(key: str) -> bool:
    return any(word in key.rpartition(".")[2] for word in ("epsilon", "noise"))


def _give_one_scale(axes: Sequence[Axes], falls: bool) -> None:
    """By the lines alone, since one wide band early on would flatten them all."""
    values = np.concatenate([[], *(np.asarray(line.get_ydata(), float) for panel in axes for line in panel.lines)])
    values = values[np.isfinite(values)]
    if not len(values):
        return
    low, high = values.min(), values.max()
    if falls and high > _WIDE_RANGE * low > 0:
        for panel in axes:
            figure_style.make_logarithmic(panel, "y")
        limits = low / 1.3, high * 1.3
    else:
        margin = 0.1 * (high - low or abs(high) or 1)
        limits = low - margin if low < 0 else max(0, low - margin), high + margin
    for panel in axes:
        panel.set_ylim(limits)


def _client_values(row: Row, metric: str) -> list[float]:
    """All `nan` where a seed has no value, as the others alone would flatter the row."""
    runs = row.group.runs if row.group else []
    figures = (of_client for run in runs for of_client in run.by_client.get(row.scope, {}).values())
    values = [value for of_client in figures if (value := of_client.get(metric)) is not None]
    return [math.nan] if values and metric in row.scores and math.isnan(row.scores[metric].mean) else values


def _partitions(study: Study) -> Iterator[Picture]:
    runs: dict[str, list[StoredRun]] = {}
    for group in study.groups:
        data = {key: value for key, value in group.values.items() if key.startswith(("data.", "data "))}
        for run in (run for run in group.runs if run.outline.get("ids")):
            runs.setdefault(study.label(data), []).append(run)
    for place, (label, outlined) in enumerate(list(runs.items())[:_MOST_OF_A_KIND]):
        # A centralized run has pooled its clients.
        run = min(outlined, key=lambda run: (-run.outline["clients"], run.seed))
        figure = overview.plot(run.outline)
        figure.set_size_inches(min(10.5, figure.get_figwidth()), 4.4 if len(run.outline["classes"]) > 12 else 3.2)
        title = f"Partition: {label}" if label else "Partition"
        yield as_picture(figure, _numbered("partition", place), title, f"The clients' data at seed {run.seed}.")
        if run.outline.get("tasks"):
            title, caption = (
                title.replace("Partition", "Tasks held", 1),
                f"Who has which task at seed {run.seed}. White is none of it.",
            )
            yield as_picture(overview.plot_tasks(run.outline), _numbered("holdings", place), title, caption)


def _affinities(study: Study) -> Iterator[Picture]:
    measured = {
        f"{group.label} ({said})" if (said := troubles_of(group)) else group.label: summaries
        for group in study.groups
        if (summaries := [run.summary for run in group.runs if run.summary.get("affinity")])
    }
    for place, (label, summaries) in enumerate(list(measured.items())[:_MOST_OF_A_KIND]):
        tables = [summary["affinity"] for summary in summaries]
        tasks = list(dict.fromkeys(task for table in tables for task in table))
        means = {
            printable(source): {printable(target): _known_mean(tables, source, target) for target in tasks}
            for source in tasks
        }
        meaning = _MEASURES.get(summaries[0].get("measure", ""), "How much a step on the source task helps the target")
        caption = f"{meaning}, as a mean over the seeds that measured it. A grey pair is unknown."
        yield as_picture(pictures.heat_map(means, ""), _numbered("affinity", place), f"Affinity: {label}", caption)


def _known_mean(tables: list[Tree], source: str, target: str) -> float:
    values = [table.get(source, {}).get(target) for table in tables]
    return statistics.fmean([value for value in values if value is not None and math.isfinite(value)] or [math.nan])


def _numbered(name: str, place: int) -> str:
    return f"{name}-{place + 1}" if place else name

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
from easyfl_ext.tools.reports.figure_style import Style, as_picture, numbered, shorten
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.results import Results
from easyfl_ext.tools.reports.scores import Row, baseline_rows, method_rows, shared_direction
from easyfl_ext.tools.reports.stored_runs import CLOCK, StoredRun
from easyfl_ext.tools.reports.tables import EPSILON, UNSEEN_SAMPLES, cost_scores, mixes_unseen_samples, troubles_of
from easyfl_ext.tracking import pictures
from easyfl_ext.types import Tree

_MOST_TASKS = 16
_MOST_OF_A_KIND = 6
#: An axis whose values differ by more than this factor is logarithmic.
_WIDE_RANGE = 30
_SPREAD = "Mean ± standard deviation over {.repeats}."
_MEASURES = {
    "cosine": "The cosine between two tasks' gradients",
    "updates": "The cosine between two tasks' updates over a round",
}


def draw_figures(results: Results) -> list[Picture]:
    """The first metric gets the most room."""
    drawn = list(_Results(results).pictures()) if results.metrics else []
    return [*drawn, *_partitions(results.study), *_affinities(results.study)]


class _Results:
    def __init__(self, results: Results) -> None:
        study, metrics = results.study, results.metrics
        self._study, self._metric, self._display = study, metrics[0], study.display
        self._main_metrics = [metric for metric in metrics if metric in (metrics[0], f"unseen/{metrics[0]}")]
        self._task_metrics = [metric for metric in metrics if "/" in metric and metric not in self._main_metrics[1:]]
        groups = study.groups[: figure_style.MOST_LINES]
        self._rows = [row for row in method_rows(study, "last", metrics) if row.group in groups]
        self._final_rows = [row for row in next(iter(results.rows.values())) if row.group in groups]
        self._baselines = baseline_rows(study)
        self._styles = {group.label: figure_style.line_style(place) for place, group in enumerate(groups)}
        self._styles |= {row.label: figure_style.baseline_style(place) for place, row in enumerate(self._baselines)}
        is_cut = len(groups) < len(study.groups)
        self._cut_note = f" The first {len(groups)} of {len(study.groups)} settings are drawn." if is_cut else ""
        if any(map(troubles_of, groups)):
            self._cut_note += " Nothing is drawn where a seed has no value."

    def pictures(self) -> Iterator[Picture]:
        has_clock = any(CLOCK in run.tags for group in self._study.groups for run in group.runs)
        yield from self._comparison()
        yield from self._curves(self._main_metrics, [ROUNDS], "curves", "Curves")
        yield from self._curves([self._metric], [SIMULATED if has_clock else SECONDS, BYTES], "costs", "Curves by cost")
        if self._task_metrics not in ([], [self._metric]):
            is_cut = len(self._task_metrics) > _MOST_TASKS
            title = f"Curves of the first {_MOST_TASKS} tasks" if is_cut else "Curves by task"
            yield from self._curves(self._task_metrics[:_MOST_TASKS], [ROUNDS], "tasks", title)
        yield from self._clients()
        yield from self._privacy()

    def _comparison(self) -> Iterator[Picture]:
        """The first table's main figure, with the unseen clients' beside it."""
        rows = [row for row in self._final_rows if self._metric in row.scores]
        if len(rows) < 2:
            return
        figure, (panel,) = figure_style.panels(1, 0.6 + 0.24 * len(rows), 3 + max(map(len, map(self._name, rows))) / 24)
        styles: dict[str, Style] = {}
        for number, metric in enumerate(self._main_metrics):
            style = {**figure_style.line_style(number), "linestyle": "none", "marker": "os"[number], "markersize": 4}
            styles[f"{'unseen' if number else 'seen'} clients"] = style
            shift = 0.3 * (number - (len(self._main_metrics) - 1) / 2)
            for place, row in enumerate(rows):
                if score := row.scores.get(metric):
                    panel.errorbar(score.mean, place + shift, xerr=score.std, capsize=2, **style)
        panel.set_yticks(range(len(rows)), [self._name(row) for row in rows])
        panel.set(xlabel=self._axis_name(self._metric), ylim=(len(rows) - 0.5, -0.5))
        for place in range(1, len(rows)):
            if rows[place].tested_on != rows[place - 1].tested_on:
                panel.axhline(place - 0.5, color="black", linewidth=0.8)
        figure_style.add_legend(figure, styles if len(styles) > 1 else {})
        lines = " A line parts models that were tested on different samples." * (len(_samples(rows)) > 1)
        lines += f" {UNSEEN_SAMPLES}" * mixes_unseen_samples(self._study, rows, self._main_metrics)
        yield as_picture(figure, "comparison", "Comparison", _SPREAD.format(self._study) + lines + self._cut_note)

    def _curves(self, metrics: list[str], spent: list[str], name: str, title: str) -> Iterator[Picture]:
        """Global and personal models share a panel where they were tested on the same samples."""
        plots = [
            (rows, metric, axis)
            for samples in _samples(self._rows)
            for metric in metrics
            if (rows := [row for row in self._rows if row.tested_on == samples and metric in row.scores])
            for axis in spent
        ]
        if not plots:
            return
        figure, axes = figure_style.panels(len(plots))
        styles = {self._name(row): self._style(row) for row in self._rows if troubles_of(row.group)}
        for panel, (rows, metric, axis) in zip(axes, plots, strict=True):
            styles |= self._draw_curves(panel, rows, metric, axis) | self._draw_baselines(panel, metric)
            lines = [self._axis_name(metric), *[f"on {rows[0].tested_on}"] * (len(_samples(self._rows)) > 1)]
            panel.set(xlabel=axis, **{"title" if len(lines) > 1 or name == "tasks" else "ylabel": "\n".join(lines)})
        for metric in metrics:
            alike = [
                panel for panel, plot in zip(axes, plots, strict=True) if plot[1].removeprefix("unseen/") == metric
            ]
            _give_one_scale(alike, shared_direction(self._study.groups, metric) == "min")
        figure_style.add_legend(figure, styles)
        yield as_picture(figure, name, title, _SPREAD.format(self._study) + self._cut_note)

    def _axis_name(self, metric: str) -> str:
        return shorten(self._display(metric), 30)

    def _name(self, row: Row) -> str:
        """With the kind of model, where the setting has several, and its seeds that fell short."""
        has_others = sum(other.label == row.label for other in self._rows) > 1
        remarks = "; ".join(filter(None, [row.scope * has_others, troubles_of(row.group)]))
        return shorten(self._display(row.label) + f" ({remarks})" * bool(remarks))

    def _style(self, row: Row) -> Style:
        """A setting's second kind of model has its colour, in dots."""
        first = next(other for other in self._rows if other.label == row.label)
        return self._styles[row.label] | ({} if row is first else {"linestyle": ":"})

    def _draw_curves(self, panel: Axes, rows: list[Row], metric: str, axis: str) -> dict[str, Style]:
        ends, styles = [], dict[str, Style]()
        for row in rows:
            runs = row.group.runs if row.group else []
            curve = curve_of(row.group, runs[0].tag_of(row.scope, metric)) if row.group and runs else None
            if curve is None or not curve.spent[axis][-1]:
                continue
            x, style = curve.spent[axis], styles.setdefault(self._name(row), self._style(row))
            panel.plot(x, curve.mean, marker="o" if len(x) < 4 else "", markersize=3, linewidth=1.2, **style)
            low, high = curve.mean - curve.std, curve.mean + curve.std
            panel.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)
            ends.append(x[-1])
        if ends and max(ends) > _WIDE_RANGE * min(ends):
            figure_style.make_logarithmic(panel, "x", "B" if axis == BYTES else "")
        else:
            panel.xaxis.set_major_locator(MaxNLocator(4, integer=axis == ROUNDS, steps=[1, 2, 5, 10]))
            if axis == BYTES:
                panel.xaxis.set_major_formatter(EngFormatter("B"))
        return styles

    def _draw_baselines(self, panel: Axes, metric: str) -> dict[str, Style]:
        rows = [row for row in self._baselines if metric in row.scores and math.isfinite(row.scores[metric].mean)]
        for row in rows:
            panel.axhline(row.scores[metric].mean, **self._styles[row.label])
        return {row.label: self._styles[row.label] for row in rows}

    def _clients(self) -> Iterator[Picture]:
        spreads = [(row, values) for row in self._rows if (values := _client_values(row, self._metric))]
        if not spreads:
            return
        names = [self._name(row) for row, _ in spreads]
        figure, (panel,) = figure_style.panels(1, 0.6 + 0.24 * len(names), 3 + max(map(len, names)) / 24)
        for place, (row, values) in enumerate(spreads):
            colour, marks = self._styles[row.label]["color"], np.percentile(values, [0, 25, 50, 75, 100])
            panel.plot(marks[[0, 4]], [place] * 2, color=colour, linewidth=1, marker="|")
            panel.fill_between(marks[[1, 3]], place - 0.27, place + 0.27, color=colour, alpha=0.4, linewidth=0)
            panel.plot([marks[2]] * 2, [place - 0.27, place + 0.27], color=colour, linewidth=2)
        panel.set_yticks(range(len(spreads)), names)
        panel.set(xlabel=f"{self._axis_name(self._metric)} of a client", ylim=(len(spreads) - 0.4, -0.6))
        caption = "Range and quartiles at the last round, over all seeds."
        yield as_picture(figure, "clients", "Spread over clients", caption + self._cut_note)

    def _privacy(self) -> Iterator[Picture]:
        series: dict[str, list[tuple[float, Row]]] = {}
        troubled: dict[str, Style] = {}
        for row in method_rows(self._study, "last", [self._metric]):
            if row.group and self._metric in row.scores:
                cost = cost_scores(row.group).get(EPSILON)
                # Settings that differ only in how much noise they add lie on one line.
                others = {key: value for key, value in row.values.items() if not _sets_noise(key)}
                label = f"{self._display(self._study.label(others))} ({row.scope})"
                if trouble := troubles_of(row.group):
                    troubled[f"{self._display(row.label)} ({trouble})"] = {"linestyle": "none"}
                series.setdefault(label, []).append((cost.mean if cost else math.inf, row))
        budgets = sorted({budget for points in series.values() for budget, _ in points if 0 < budget < math.inf})
        if not budgets:
            return
        figure, (panel,) = figure_style.panels(1)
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
        styles |= self._draw_baselines(panel, self._metric)
        figure_style.make_logarithmic(panel, "x")
        if len(ticks := {float(f"{budget:.2g}") for budget in budgets}) <= 10:
            panel.set_xticks(sorted(ticks))
        panel.set(xlabel="epsilon", ylabel=self._axis_name(self._metric))
        figure_style.add_legend(figure, styles | troubled)
        caption = (
            f"{_SPREAD.format(self._study)} An epsilon is that of one run, and does not cover the choice among runs."
        )
        falls = shared_direction(self._study.groups, self._metric) == "min"
        name = "Error" if falls else printable(self._metric).capitalize()
        yield as_picture(figure, "privacy", f"{name} against epsilon", caption)


def _samples(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row.tested_on for row in rows))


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
        figure.set_figheight(4 if len(run.outline["classes"]) > 12 else 2.4)
        title = f"Partition: {label}" if label else "Partition"
        yield as_picture(figure, numbered("partition", place), title, f"The clients' data at seed {run.seed}.")
        if run.outline.get("tasks"):
            title, caption = (
                title.replace("Partition", "Tasks held", 1),
                f"Who has which task at seed {run.seed}. White is none of it.",
            )
            yield as_picture(overview.plot_tasks(run.outline), numbered("holdings", place), title, caption)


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
        caption = f"{meaning}, as a mean over seeds."
        yield as_picture(
            pictures.heat_map(means, ""), numbered("affinity", place), f"Affinity: {study.display(label)}", caption
        )


def _known_mean(tables: list[Tree], source: str, target: str) -> float:
    values = [table.get(source, {}).get(target) for table in tables]
    return statistics.fmean([value for value in values if value is not None and math.isfinite(value)] or [math.nan])

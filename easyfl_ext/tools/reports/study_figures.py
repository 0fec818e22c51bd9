"""Forest plots and Kaplan-Meier curves. Importing this loads matplotlib."""

import itertools
import math
from collections.abc import Iterator

from matplotlib.ticker import LogLocator

from easyfl_ext.tools.reports import figure_style
from easyfl_ext.tools.reports.document import Picture
from easyfl_ext.tools.reports.figure_style import as_picture, numbered, shorten
from easyfl_ext.tools.reports.grouping import Study
from easyfl_ext.tools.reports.study_tables import statistics_of
from easyfl_ext.tracking.studies import FAMILIES, shown_estimate
from easyfl_ext.types import Tree

_MOST_TERMS, _MOST_CURVES = 60, 10
#: Ratios are drawn up to this far from 1.
_WIDEST = 1e4


def study_pictures(study: Study) -> Iterator[Picture]:
    for place, (note, summary) in enumerate(statistics_of(study, "coefficients", "fit")):
        yield _forest(summary, numbered("forest", place), note, study)
    places = itertools.count()
    for note, summary in statistics_of(study, "kaplan_meier", "table_one"):
        found, sites = summary["kaplan_meier"], summary["table_one"]["sites"]
        if summary["table_one"]["moved_rows"]:
            note = f"Sites have joined neighbouring times. {note}"
        pooled = [group for group in found["curves"] if group not in sites]
        by_site = [group for group in found["curves"] if group in sites]
        for groups in filter(None, [pooled[1:] or pooled, by_site * (len(by_site) > 1)]):
            yield _survival(found, groups, numbered("survival", next(places)), note, study)


def _forest(summary: Tree, name: str, note: str, study: Study) -> Picture:
    fit, terms = summary["fit"], [term for term in summary["coefficients"] if term != "(intercept)"]
    (title, measure), is_ratio, shown = FAMILIES[fit["family"]], fit["family"] != "linear", terms[:_MOST_TERMS]
    figure, (panel,) = figure_style.panels(1, height=0.7 + 0.16 * len(shown))
    ends = []
    for place, term in enumerate(shown):
        estimate = shown_estimate(summary["coefficients"][term])
        value, lower, upper = (min(max(own, 1 / _WIDEST), _WIDEST) if is_ratio else own for own in estimate)
        panel.plot([lower, upper], [place, place], color="black", linewidth=1)
        panel.plot(value, place, "s", color="black", markersize=3)
        ends += [lower, upper]
    panel.axvline(float(is_ratio), **figure_style.baseline_style(0))
    if is_ratio and (decades := math.log10(max(*ends, 1) / min(*ends, 1))) > 0.7:
        figure_style.make_logarithmic(panel, "x")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.4 else (1,)))
    panel.set_yticks(range(len(shown)), [shorten(study.display(term), 30) for term in shown])
    panel.set(xlabel=f"{measure} (95% interval)", ylim=(len(shown) - 0.5, -0.5))
    cut = f" The first {len(shown)} of {len(terms)} terms are drawn." if len(shown) < len(terms) else ""
    caption = f"{measure.capitalize()}s per unit, or against the reference level.{cut} {note}"
    return as_picture(figure, name, f"{title} of {fit['target']}", caption.strip())


def _survival(found: Tree, groups: list[str], name: str, note: str, study: Study) -> Picture:
    figure, (panel,) = figure_style.panels(1)
    styles = {}
    for place, group in enumerate(groups[:_MOST_CURVES]):
        curve, style = found["curves"][group], figure_style.line_style(place)
        times = [0, *curve["times"]]
        survival, lower, upper = ([1, *curve[key]] for key in ("survival", "lower", "upper"))
        panel.step(times, survival, where="post", **style)
        if len(groups) <= 3:
            panel.fill_between(times, lower, upper, step="post", color=style["color"], alpha=0.15, linewidth=0)
        styles[f"{study.display(group)} (n={curve['at_risk'][0]:,})"] = style
    panel.set(xlabel=shorten(study.display(found["time"])), ylabel="survival", xlim=(0, None), ylim=(0, 1.02))
    figure_style.add_legend(figure, styles)
    bands = ", with 95% intervals" if len(groups) <= 3 else ""
    cut = f" The first {_MOST_CURVES} of {len(groups)} are drawn." if len(groups) > _MOST_CURVES else ""
    return as_picture(
        figure, name, "Kaplan-Meier curves", f"Survival in steps of {found['interval']:g}{bands}.{cut} {note}".strip()
    )

"""A summary's statistics as tables of text, for the command line and for reports."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree

#: By family, the regression's name and what it estimates.
FAMILIES = {
    "linear": ("Linear regression", "coefficient"),
    "logistic": ("Logistic regression", "odds ratio"),
    "poisson": ("Poisson regression", "rate ratio"),
    "cox": ("Cox regression", "hazard ratio"),
}
WITHHELD = "withheld"
#: The times at which a table shows the survival curves.
_TIMES = 6


@dataclass
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    findings: list[str] = field(default_factory=list)


def tables_of(summary: Mapping[str, Any]) -> Iterator[TextTable]:
    if "coefficients" in summary and "fit" in summary:
        yield _regression(summary["coefficients"], summary["fit"])
    if found := summary.get("table_one"):
        yield _table_one(found, [group for group in found["rows"] if group not in found["sites"]])
        if len(found["sites"]) > 1:
            yield _table_one(found, found["sites"])
        if "kaplan_meier" in summary:
            yield _survival(summary["kaplan_meier"], found)


def study_text(summary: Mapping[str, Any]) -> str:
    """A summary's `coefficients`, `table_one` and `kaplan_meier` as tables.

    Args:
        summary: that of a run of `describe`, `glm` or `cox`.
    """
    parts = ([own.title, table(own.header, own.rows), *own.notes, *own.findings] for own in tables_of(summary))
    return "\n\n".join("\n".join(lines) for lines in parts)


def shown_estimate(row: Tree) -> tuple[float, float, float]:
    """A coefficient's ratio, or else its estimate, with the interval."""
    keys = ("ratio", "ratio_lower", "ratio_upper") if "ratio" in row else ("estimate", "lower", "upper")
    value, lower, upper = (math.inf if row[key] is None else row[key] for key in keys)
    return value, lower, upper


def _regression(coefficients: Tree, fit: Tree) -> TextTable:
    name, measure = FAMILIES[fit["family"]]
    is_linear, rows = fit["family"] == "linear", []
    for term, row in coefficients.items():
        value, lower, upper = shown_estimate(row)
        spread = min(upper - lower, upper if "ratio" in row else math.inf)
        interval = f"{_number(lower, spread)} to {_number(upper, spread)}"
        ratio = [interval] if is_linear else [_number(value, spread), interval] if "ratio" in row else ["", ""]
        estimate = [_number(row[key], row["std_error"], 3) for key in ("estimate", "std_error")]
        rows.append([term, *estimate, *ratio, "<0.001" if row["p"] < 0.001 else f"{row['p']:.3f}"])
    outcome = fit["target"] if fit["positive"] is None else f"{fit['target']}={fit['positive']}"
    gaps = f" {fit['rows_with_gaps']:,} rows with a gap are left out." if fit["rows_with_gaps"] else ""
    events = f", with {fit['events']:,} events. Each site is a stratum" if "events" in fit else ""
    kind = "training rows" if fit["holds_out"] else "rows"
    sites = f"{fit['sites']:,} sites" if fit["sites"] > 1 else "one site"
    notes = [f"The fit is to {fit['rows']:,} complete {kind} of {sites}{events}.{gaps}"]
    references = ", ".join(f"{column}={level}" for column, level in fit["references"].items())
    notes.append(
        "Numbers count per unit of their column" + (f", and levels against {references}." if references else ".")
    )
    header = ["", "coefficient", "std. error", *[measure] * (not is_linear), "95% interval", "p"]
    return TextTable(f"{name} of {outcome}", header, rows, notes)


def _table_one(found: Tree, groups: list[str]) -> TextTable:
    rows = [["rows", *(f"{found['rows'][group]:,}" for group in groups)]]
    precisions = {}
    for name, by_group in found["columns"].items():
        cells = [by_group[group] for group in groups]
        unused = [level for level, count in (by_group["all"] or {}).get("levels", {}).items() if not count]
        lines = [_lines(name, cell, unused) if cell else None for cell in cells]
        labels = next(filter(None, lines), {name: ""})
        rows += [[label, *(own[label] if own else WITHHELD for own in lines)] for label in labels]
        if any(cell and cell["gaps"] for cell in cells):
            rows.append([f"{name}, gaps", *(f"{cell['gaps']:,}" if cell else WITHHELD for cell in cells)])
        if widths := [cell["precision"] for cell in cells if cell and cell.get("quartiles")]:
            precisions[name] = max(widths)
    notes = [f"The figures are of {'the training' if found['holds_out'] else 'all'} rows, without each column's gaps."]
    if precisions:
        notes.append(f"Quartiles are to within: {', '.join(f'{name} {own:g}' for name, own in precisions.items())}.")
        notes += _moved(found, "a quartile")
    if any(WITHHELD in row[1:] for row in rows):
        notes.append(
            "A column is withheld where a cell would rest on fewer than site.min_count rows, or a site has replaced "
            "its rare values. Under masks, sites keep a rare 0/1 flag that data.categories lists."
        )
    if groups == found["sites"]:
        return TextTable("Table 1 by site", ["", *groups], rows, notes)
    if found["withheld_groups"]:
        notes.append(f"The groups by {found['withheld_groups']} are withheld: one has fewer than site.min_count rows.")
    return TextTable("Table 1", ["", *groups], rows, notes, [_far_off(own, found) for own in found["far_off"]])


def _lines(name: str, cell: Tree, unused: list[str]) -> dict[str, str]:
    if "levels" in cell:
        counts, total = {level: own for level, own in cell["levels"].items() if level not in unused}, cell["count"] or 1
        return {f"{name}={level}, n (%)": f"{own:,} ({100 * own / total:.1f})" for level, own in counts.items()}
    mean = quartiles = ""
    if cell["count"]:
        spread = cell["deviation"] or abs(cell["mean"])
        mean = f"{_number(cell['mean'], spread, 3, 1)} ({_number(cell['deviation'] or 0.0, spread, 3, 1)})"
        quartiles = "{1:.7g} [{0:.7g}, {2:.7g}]".format(*cell["quartiles"]) if cell["quartiles"] else WITHHELD
    return {f"{name}, mean (SD)": mean, f"{name}, median [Q1, Q3]": quartiles}


def _far_off(finding: Tree, found: Tree) -> str:
    column, site, count = finding["column"], finding["site"], finding["sites"]
    advice = "Check its unit, and its code for a missing value."
    if site is None:
        sites = "one site, whose own log says" if count == 1 else f"{count} sites, whose own logs say"
        return f"'{column}' lies far from the others' at {sites} so. {advice}"
    own, pooled = found["columns"][column][site], found["columns"][column]["all"]
    means = f": its mean is {own['mean']:.4g}, and that of all {pooled['mean']:.4g}" if own else ""
    return f"'{column}' lies far from the others' at {site}{means}. {advice}"


def _moved(table_one: Tree, what: str) -> list[str]:
    rows = table_one["moved_rows"]
    return [f"Under site.min_count, sites join neighbouring rows, which moves {what} by up to {rows:,} rows."] * (
        rows > 0
    )


def _survival(found: Tree, table_one: Tree) -> TextTable:
    curves = found["curves"]
    times: list[float] = max((curve["times"] for curve in curves.values()), key=len, default=[])
    stride = max(1, math.ceil(len(times) / _TIMES / 5) * 5 if len(times) > 2 * _TIMES else 1)
    rows = [
        [
            f"{group}, at {times[place]:g}",
            f"{curve['at_risk'][place]:,}",
            f"{sum(curve['events'][: place + 1]):,}",
            f"{curve['survival'][place]:.3f}",
            f"{curve['lower'][place]:.3f} to {curve['upper'][place]:.3f}",
        ]
        for group, curve in curves.items()
        for place in range(stride - 1, len(curve["times"]), stride)
    ]
    notes = [f"Times are rounded up to multiples of {found['interval']:g}.", *_moved(table_one, "a count of events")]
    findings = [
        f"Withheld, as a count of events or censorings is below site.min_count: {', '.join(found['withheld'])}. "
        "Under masks, all sites' rows count together."
    ] * bool(found["withheld"])
    header = ["", "at risk", "events", "survival", "95% interval"]
    return TextTable(f"Kaplan-Meier estimates of {found['time']}", header, rows, notes, findings)


def _number(value: float, spread: float, digits: int = 2, least: int = 2) -> str:
    """With the decimals that show so many digits of `spread`, and at least `least`."""
    decimals = digits - 1 - math.floor(math.log10(spread)) if 0 < spread < math.inf else 0
    return f"{value:.3g}" if decimals > 7 or abs(value) >= 1e9 else f"{value:.{max(decimals, least)}f}"

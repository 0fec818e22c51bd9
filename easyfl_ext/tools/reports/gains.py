"""Whether each client has gained over training alone, in a study that has runs of the algorithm `local`."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from easyfl_ext.errors import ConfigError
from easyfl_ext.tools.reports import pairing
from easyfl_ext.tools.reports.document import Cell, Number, ReportTable
from easyfl_ext.tools.reports.grouping import RunGroup
from easyfl_ext.tools.reports.results import Results
from easyfl_ext.tools.reports.scores import Row, better_sign, method_rows, shared_direction
from easyfl_ext.tools.reports.tables import key_cells, key_titles, number_column

ALONE = "local"
#: Beyond this many clients, only the verdicts are counted.
MOST_CLIENTS = 20
#: Heads a client's id where that stands in a row's scores as a metric does.
_CLIENT = "client "


def gain_tables(results: Results) -> Iterator[ReportTable]:
    study = results.study
    metric = next((metric for metric in results.metrics if shared_direction(study.groups, metric)), "")
    rows = [row for row in method_rows(study, "last") if row.scope in ("global", "personal") and metric in row.scores]
    if len({_is_alone(row) for row in rows}) < 2 or any(map(_has_changing_clients, study.groups)):
        return
    header = [*key_titles(study), "models", "client", "verdict", "alone", "together", "difference", "95% interval"]
    table, sign = ReportTable("Gain over training alone", header, []), better_sign(study.groups, metric)
    copies = [_by_client(row, metric) for row in rows]
    names = list(dict.fromkeys(name for row in copies if _is_alone(row) for name in row.scores))
    for row in (row for row in copies if not _is_alone(row) and row.values["algorithm"] != "centralized"):
        try:
            found = pairing.compare(study, [row, *filter(_is_alone, copies)], ALONE, names)[0] if names else []
        except ConfigError as error:
            table.notes.append(str(error).partition(" Name one")[0])
            continue
        if not row.scores:
            table.notes.append(
                f"{row.label} ({row.scope}) has no figures by client. They need test_mode=test_in_client, and no masks."
            )
        verdicts = [_verdict(one, sign) for one in found]
        if counts := ", ".join(f"{verdict} at {count}" for verdict, count in Counter(verdicts).most_common()):
            table.findings.append(f"{row.label} ({row.scope}), by {metric}: {counts} of {len(found)} clients.")
        if len(found) <= MOST_CLIENTS:
            _add_rows(table, key_cells(study, row.values, row.group), found, verdicts)
    table.notes.append(
        f"Each client's {metric} on its held-out rows at the last round, beside that under algorithm={ALONE}. The "
        "interval is that of paired differences between runs, and not one over patients."
    )
    yield table


def _has_changing_clients(group: RunGroup) -> bool:
    """As where each seed draws other unseen clients, or deals other samples to the same ids."""
    outlines = [run.outline for run in group.runs if "ids" in run.outline]
    return len({(frozenset(outline["ids"]), outline.get("split_seed")) for outline in outlines}) > 1


def _is_alone(row: Row) -> bool:
    return row.values["algorithm"] == ALONE


def _by_client(row: Row, metric: str) -> Row:
    """The row with a score for each client, in place of one for each metric."""
    copy = replace(row, scores={}, by_seed={})
    figures = {run.seed: run.by_client.get(row.scope, {}) for run in (row.group.runs if row.group else ())}
    for cid in dict.fromkeys(cid for own in figures.values() for cid in own):
        copy.add(_CLIENT + cid, {seed: own.get(cid, {}).get(metric) for seed, own in figures.items()})
    return copy


def _verdict(found: pairing.Difference, sign: int) -> str:
    gain = sign * found.score.mean
    if math.isnan(gain):
        return "no figure"
    if math.isnan(found.low) and gain:
        return "better in one run" if gain > 0 else "worse in one run"
    if not gain or found.low <= 0 <= found.high:
        return "no clear difference"
    return "gained" if gain > 0 else "lost"


def _add_rows(table: ReportTable, keys: list[Cell], found: list[pairing.Difference], verdicts: list[str]) -> None:
    sides = number_column([side.scores[one.metric] for one in found for side in (one.baseline, one.row)], digits=3)
    table.breaks += [len(table.rows)] if table.rows and found else []
    for one, verdict, alone, together in zip(found, verdicts, sides[::2], sides[1::2], strict=True):
        span = Number(f"{one.low:+.3g} to {one.high:+.3g}") if math.isfinite(one.low) else ""
        difference = Number(f"{one.score.mean:+.3g}") if math.isfinite(one.score.mean) else ""
        client = one.metric.removeprefix(_CLIENT)
        table.rows.append([*keys, one.row.scope, client, verdict, alone, together, difference, span])

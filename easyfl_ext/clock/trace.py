"""Devices from a trace file: a table with a row for each device, and a further one for each further absence."""

import difflib
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from easyfl_ext.clock.devices import Profile, Span
from easyfl_ext.config.settings import Settings
from easyfl_ext.datasets.readers.table_files import Table, name_key, read_table, shown
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
IDS, RATES, AWAY = (
    ("client", "device"),
    ("step_seconds", "bandwidth", "download", "upload"),
    ("away_from", "away_until"),
)
COLUMNS = (*IDS, *RATES, *AWAY)


def read_trace(options: Settings) -> tuple[dict[str, Profile], bool]:
    """The devices by id, and whether those ids are clients'. What a row leaves out comes from `options`."""
    path = Path(options.speeds)
    if not path.exists():
        raise ConfigError(f"clock.speeds is equal, lognormal or a trace file, and {path} does not exist.")
    table = read_table(path, COLUMNS, options.decimal, encoding=options.encoding)
    found = _known_columns(table)
    missing = [math.nan] * len(table)
    numbers = {name: table.numbers(name).tolist() if name in found else missing for name in (*RATES, *AWAY)}
    profiles, gaps = {}, []
    for device, rows in _rows_by_id(table, next((name for name in IDS if name in found), None)).items():
        rate = {name: _rate(table, name, numbers[name], rows) for name in RATES}
        gaps += [(device, name) for name in RATES if name in found and rate[name] is None]
        link = rate["bandwidth"] or options.bandwidth or math.inf
        speeds = rate["step_seconds"] or options.step_seconds, rate["download"] or link, rate["upload"] or link
        away = [span for row in rows for span in _absence(table, row, numbers, options.period)]
        present = _between(away, options.period)
        if not present:
            raise DataError(f"{path}: {shown(device)} is away for all of clock.period={options.period:g}. Raise that.")
        profiles[device] = Profile(*speeds, present if away else (), options.period)
    if gaps:
        logger.warning("%s gives '%s' no %s. Such gaps take clock.step_seconds or clock.bandwidth.", path, *gaps[0])
    return profiles, "client" in found


def _known_columns(table: Table) -> list[str]:
    keys = set(map(name_key, table.columns))
    found = [name for name in COLUMNS if name_key(name) in keys]
    if not set(found) - set(IDS):
        raise DataError(f"{table.path} needs a header with at least one of {', '.join((*RATES, *AWAY))}.")
    if sum(name in found for name in AWAY) == 1:
        raise DataError(f"{table.path} needs both away_from and away_until, or neither.")
    known = list(map(name_key, COLUMNS))
    for column in (column for column in table.columns if name_key(column) not in known):
        absent = [name_key(name) for name in COLUMNS if name not in found]
        if difflib.get_close_matches(name_key(column), absent, cutoff=0.75) and not predates(3):
            raise DataError(
                f"{table.path}: the column {shown(column)} would not be used. Rename or remove it. "
                f"{suggest(column, COLUMNS)}"
            )
        logger.warning("%s: the column %s is not used. %s", table.path, shown(column), suggest(column, COLUMNS))
    return found


def _rows_by_id(table: Table, column: str | None) -> dict[str, list[int]]:
    if column is None:
        return {str(row + 1): [row] for row in range(len(table))}
    ids, rows = table.text(column), dict[str, list[int]]()
    for row, code in enumerate(ids.codes.tolist()):
        if code < 0:
            raise DataError(f"{table.where(row, column)} is empty. Fill in the id, or remove the row.")
        rows.setdefault(ids.values[code], []).append(row)
    return rows


def _rate(table: Table, column: str, values: Sequence[float], rows: Sequence[int]) -> float | None:
    given = [row for row in rows if not math.isnan(values[row])]
    for row in given:
        if values[row] <= 0:
            raise DataError(f"{table.where(row, column)} must be above 0, not {values[row]:g}.")
        if values[row] != values[given[0]]:
            raise DataError(
                f"{table.where(row, column)} differs from line {table.line_of(given[0])}, which is of the same device. "
                "Give a device one value."
            )
    return values[given[0]] if given else None


def _absence(table: Table, row: int, numbers: dict[str, list[float]], period: float) -> list[Span]:
    first, last = (numbers[name][row] for name in AWAY)
    if math.isnan(first) and math.isnan(last):
        return []
    for name, time in zip(AWAY, (first, last), strict=True):
        if not 0 <= time <= period:
            raise DataError(
                f"{table.where(row, name)} must be a number of seconds from 0 to clock.period={period:g}. "
                "Correct it, or raise the period."
            )
    # As from evening to morning.
    return [(first, last)] if first <= last else [(first, period), (0.0, last)]


def _between(away: Sequence[Span], period: float) -> tuple[Span, ...]:
    """The parts of a period that none of the spans covers. They may overlap."""
    spans = sorted(away)
    returns = itertools.accumulate((last for _, last in spans), max, initial=0.0)
    gaps = zip(returns, [*(first for first, _ in spans), period], strict=True)
    return tuple((first, last) for first, last in gaps if first < last)

"""A column of dates, or of numbers such as years, as values that sort by time."""

import re

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.datasets.readers.table_files.numbers import MISSING, Codes, code_key, codes_of
from easyfl_ext.datasets.readers.table_files.table import Table
from easyfl_ext.errors import ConfigError, DataError, import_extra

#: With a space for any mark. A year of two digits could stand anywhere, so it needs `data.date_format`.
_DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%m %Y", "%b %Y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_COMPACT = r"\d{7,8}"
_MONTH = r"\d\d?\.(19|20)\d\d"
_WITHOUT_MARKS = ("%Y%m%d", "%d%m%Y", "%m%d%Y")
#: In seconds, the years 1900 and 2100, between which eight digits pass for a date.
_EARLIEST, _LATEST = -2.21e9, 4.11e9
_FIX = 'Say how its dates are written, as in data.date_format="%d/%m/%Y" or "%m/%d/%Y".'


def read_times(table: Table, column: str, date_format: str, missing_values: Codes) -> NDArray[np.float64]:
    """Numbers as they are, and dates in seconds. NaN where a cell is missing."""
    codes, texts = table.text(column)
    gaps = {*MISSING, *map(code_key, codes_of(missing_values, column))}
    codes = np.where(np.array([*(code_key(text) in gaps for text in texts), True])[codes], -1, codes)
    # 2019 and 3.5 are numbers, while the order of 31012019 or 3.2019 shows only as a date.
    is_numeric = not date_format and table.is_numeric(column)
    if is_numeric and not all(re.fullmatch(f"{_COMPACT}|{_MONTH}", text) or code_key(text) in gaps for text in texts):
        return table.numbers(column)
    readings = _readings(texts, date_format)
    unread = {form: np.isnan(seconds)[codes] & (codes >= 0) for form, seconds in readings.items()}
    fitting = [readings[form][codes] for form in readings if not unread[form].any()]
    if is_numeric and not fitting:
        return table.numbers(column)
    if not fitting:
        row = int(min(unread.values(), key=np.count_nonzero).argmax())
        problem = f'does not fit data.date_format="{date_format}"' if date_format else "is no date like its column's"
        fix = "Correct the cell or the setting." if date_format else f"If it is right: {_FIX}"
        raise DataError(f"{table.where(row, column)}: {shown(table.cell(row, column))} {problem}. {fix}")
    for other in fitting[1:]:
        if (differs := (other != fitting[0]) & (codes >= 0)).any():
            row = int(differs.argmax())
            raise DataError(
                f"{table.where(row, column)}: {shown(table.cell(row, column))} is ambiguous, as the day or the month "
                f"may come first. {_FIX}"
            )
    return np.where(codes < 0, np.nan, fitting[0])


def _readings(texts: list[str], date_format: str) -> dict[str, NDArray[np.float64]]:
    """The seconds under each format, with NaN where a text does not fit, and once more at the end for an empty cell."""
    pandas = import_extra("pandas", "tables")

    def seconds(cells: object, form: str) -> NDArray[np.float64]:
        times = pandas.to_datetime(cells, format=form, errors="coerce", utc=True)
        return (times - pandas.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)

    cells = pandas.Series([*texts, None], dtype=object)
    if date_format:
        try:
            if "%" not in date_format:
                raise ValueError("it has no part such as %Y")
            return {date_format: seconds(cells, date_format)}
        except (ValueError, re.error) as error:
            raise ConfigError(f"data.date_format cannot be {shown(date_format)}: {error}. {_FIX}") from None
    plain = cells.str.replace(r"[-/., ]+", " ", regex=True)
    iso = cells.where(cells.str.match(r"\d{4}-\d", na=False))
    readings = {"ISO8601": seconds(iso, "ISO8601")}
    if not np.isnan(readings["ISO8601"][:-1]).any():
        return readings
    # A spreadsheet leaves out the hour where it is midnight.
    readings |= {day: np.fmin.reduce([seconds(plain, day + hour) for hour in _HOURS]) for day in _DAYS}
    compact = cells.where(cells.str.fullmatch(_COMPACT, na=False)).str.zfill(8)
    for form in _WITHOUT_MARKS:
        found = seconds(compact, form)
        readings[form] = np.where((found > _EARLIEST) & (found < _LATEST), found, np.nan)
    return readings

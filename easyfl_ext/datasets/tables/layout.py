"""Finds a text table's separator and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high
from typing import TextIO

from easyfl_ext.datasets.tables.limits import LIMITS, check_limit
from easyfl_ext.datasets.tables.names import PADDING, check_distinct, clean_name, name_key, shown
from easyfl_ext.datasets.tables.numbers import MISSING, is_number
from easyfl_ext.errors import DataError

# On a tie the earlier one wins: commas also occur inside numbers and names.
SEPARATORS = ("::", "\t", ";", "|", ",")
# CSV parsers split at one character, so this one stands in for '::'.
UNIT_SEPARATOR = "\x1f"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 2**20
_SEP_LINE = re.compile(r'"?sep=(::|[\t -~])"?[,;\t ]*\n?', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # By position; "" where the header has a gap.
    has_header: bool
    first_line: int  # Where the rows start, counted from 1.

    @property
    def delimiter(self) -> str:
        return _delimiter(self.separator)


@dataclass(frozen=True)
class _Row:
    line: int
    last_line: int
    fields: int
    cells: list[str]  # Up to the last one that is not empty.

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def number_share(self) -> float:
        return sum(map(is_number, self.filled)) / len(self.filled)

    def matches(self, keys: set[str]) -> int:
        return len(keys.intersection(map(name_key, self.filled))) if keys else 0


def read_line(path: Path, file: TextIO) -> str:
    line = file.readline(LIMITS["characters in one line"] + 1)
    check_limit(path, "characters in one line", len(line))
    return line


def find_layout(path: Path, file: TextIO, expected: Sequence[str], default_names: Sequence[str]) -> Layout:
    lines = _first_lines(path, file)
    separators: Sequence[str] = SEPARATORS
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])):
        separators, lines[0] = [stated[1]], "\n"
    # A separator that is absent would read the file as one column, which the last one does anyway.
    present = [mark for mark in separators if mark == separators[-1] or any(mark in line for line in lines)]
    readings = {mark: rows for mark in present if (rows := _split(path, lines, mark))}
    if not readings or all(not line.strip(PADDING + "".join(SEPARATORS)) for line in lines):
        raise DataError(f"{path} is empty.")

    keys = {name_key(name) for name in expected if name}
    separator = max(readings, key=lambda mark: _fit(readings[mark], keys))
    rows = readings[separator]
    top = _top_row(rows, keys)
    check_limit(path, "columns", len(top.cells))
    place = f"{path}, line {top.line}"

    is_data = not top.matches(keys) and (top.number_share > 0 if default_names else top.number_share >= 0.5)
    if not is_data:
        names = [clean_name(cell) for cell in top.cells]
        check_distinct(place, names)
        # Dashes alone under the header are a rule, or a row of units that has none to give.
        below = next((row for row in rows if row.line > top.line), top)
        end = top if "".join(below.cells).strip("-") else below
        return Layout(separator, names, has_header=True, first_line=end.last_line + 1)
    usual_fields = median_high(row.fields for row in rows)
    width = max(len(row.cells) for row in rows if row.fields == usual_fields)
    if not 1 < width <= len(default_names):
        raise DataError(
            f"{place}: {shown(lines[top.line - 1].strip())} holds values, and no row above it names every column. "
            "Add a header row, and separate the columns by commas, semicolons or tabs."
        )
    # With no header to mark the start, an incomplete first row must not pass for a title.
    first = next(row for row in rows if row is top or (row.number_share > 0 and len(row.filled) > 1))
    return Layout(separator, list(default_names[:width]), has_header=False, first_line=first.line)


def _first_lines(path: Path, file: TextIO) -> list[str]:
    lines: list[str] = []
    filled = characters = 0
    while filled < _SAMPLE_LINES and characters < _SAMPLE_CHARACTERS and (line := read_line(path, file)):
        lines.append(line)
        filled += not line.isspace()
        characters += len(line)
    return lines


def _delimiter(separator: str) -> str:
    return separator if len(separator) == 1 else UNIT_SEPARATOR


def _split(path: Path, lines: list[str], separator: str) -> list[_Row]:
    delimiter = _delimiter(separator)
    cleaned = (line.replace(separator, delimiter).replace("\0", "") for line in lines)
    reader = csv.reader(cleaned, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for fields in reader:
            cells = [field.replace(delimiter, separator).strip(PADDING).strip() for field in fields]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(line, reader.line_num, len(fields), cells))
            line = reader.line_num + 1
    except csv.Error:
        # An overlong cell. Either the separator is wrong, or reading the rows will report it.
        if not rows and separator == SEPARATORS[-1] and not any(mark in lines[line - 1] for mark in SEPARATORS):
            raise DataError(f"{path}, line {line}: a cell is too long for a column name. Is this a table?") from None
    return rows


def _fit(rows: list[_Row], keys: set[str]) -> tuple[int, int]:
    """How well a separator does: the expected names that it sets free, then the rows that it cuts alike."""
    widths = Counter(row.fields for row in rows if row.fields > 1)
    return max(row.matches(keys) for row in rows), max(widths.values(), default=0)


def _top_row(rows: list[_Row], keys: set[str]) -> _Row:
    """The header or, in a file without one, the first row of values."""
    with_numbers = [row for row in rows if row.number_share > 0 and len(row.filled) > 1]
    body = with_numbers if len(with_numbers) > len(rows) / 2 else rows
    width = median_high(len(row.cells) for row in body)
    filled = median_high(len(row.filled) for row in body)

    def spans_table(row: _Row) -> bool:
        # One name may be lacking, as over the index column that pandas writes.
        return len(row.cells) >= width and len(row.filled) >= max(filled - 1, min(filled, 2))

    named = max(rows, key=lambda row: (row.matches(keys), spans_table(row)))
    if named.matches(keys):
        return named
    # Numbers alone are values, however few, and must not be passed over as a title.
    start = next(
        (at for at, row in enumerate(rows) if spans_table(row) or (row.number_share == 1 and len(row.filled) > 1)), 0
    )
    if start + 2 < len(rows) and _is_better_header(rows[start], rows[start + 1], rows[start + 2]):
        start += 1
    return rows[start]


def _is_better_header(upper: _Row, lower: _Row, values: _Row) -> bool:
    """Whether `upper` is a title or a row of group names, and the columns' own names are in `lower`."""
    if lower.number_share > 0 or values.number_share == 0 or any(cell.lower() in MISSING for cell in lower.cells):
        return False
    return len(set(lower.filled)) > len(set(upper.filled))

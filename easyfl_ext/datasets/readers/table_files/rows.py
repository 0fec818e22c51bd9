"""From the rows of a text file or a sheet to a table: finds the header, and leaves out what holds no data."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.limits import check_limit, check_shape
from easyfl_ext.datasets.readers.table_files.names import (
    PADDING,
    check_distinct,
    clean_name,
    name_key,
    shown,
    with_repeats_numbered,
)
from easyfl_ext.datasets.readers.table_files.numbers import MISSING, is_number
from easyfl_ext.datasets.readers.table_files.table import ReadOptions, Table
from easyfl_ext.errors import DataError

if TYPE_CHECKING:
    from pyarrow import Array, ListArray

logger = logging.getLogger(__name__)

SAMPLE_LINES = 200
_NO_HEADER = "If the file has no header, give its columns' names in data.columns."
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
#: An Arrow array with a list of cells for each row, and the line of each row.
Block = tuple["ListArray", NDArray[np.int64]]


@dataclass(frozen=True)
class FileLayout:
    path: Path
    separator: str  # Empty for a sheet.
    names: list[str]  # By position; "" where the header has a gap.
    header: list[str]  # The names as they are written. Empty where the file has none.
    first_line: int  # Where the rows start, counted from 1.

    def place(self, line: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'row'} {line}"


@dataclass(frozen=True)
class SampledRow:
    line: int
    line_breaks: int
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


def sample_rows(rows: Iterable[tuple[int, list[str]]]) -> list[SampledRow]:
    """Those of the rows, given as their line and cells, that are not empty."""
    sample = []
    for line, fields in rows:
        cells = [field.strip(PADDING).strip() for field in fields]
        if width := max((at for at, cell in enumerate(cells, 1) if cell), default=0):
            sample.append(SampledRow(line, "".join(fields).count("\n"), len(cells), cells[:width]))
    return sample


def find_layout(options: ReadOptions, rows: list[SampledRow], separator: str) -> FileLayout:
    path, keys, stated = options.path, options.keys, [clean_name(name) for name in options.columns]
    if not rows:
        raise DataError(f"{path} is empty.")
    top = _top_row(rows, keys)
    check_limit(path, "columns", len(top.cells))
    place = f"{path}, {'line' if separator else 'row'} {top.line}"
    if stated:
        # A file may have a header all the same, as one to predict for often has. A lone name may be a value.
        has_header = top.matches(keys) > len(top.filled) / 2
    else:
        like_values = top.number_share > 0 if options.default_names else top.number_share >= 0.5
        has_header = top.matches(keys) > 0 or not like_values
    if has_header:
        header = [clean_name(cell) for cell in top.cells]
        names = with_repeats_numbered(header) if options.numbers_repeats else header
        if not top.matches(keys):
            options.hints.append(_NO_HEADER)
        check_distinct(place, names, *options.hints)
        if top is not rows[0]:
            logger.info("%s is taken for the header, and what is above it is passed over.", place)
        below = [row for row in rows if row.line > top.line]
        # Dashes alone under the header are a rule, or a row of units that has none to give.
        end = below[0] if below and not "".join(below[0].cells).strip("-") else top
        return FileLayout(path, separator, names, header, end.line + 1 + (end.line_breaks if separator else 0))
    usual_fields = median_high(row.fields for row in rows)
    width = max(len(row.cells) for row in rows if row.fields == usual_fields or not separator)
    if stated and not width <= len(stated) <= max(width, usual_fields):
        raise DataError(f"{path} has {width} columns, and data.columns names {len(stated)}. Name each, in order.")
    check_distinct("data.columns", stated)
    if not stated and not 1 < width <= len(options.default_names):
        raise DataError(
            f"{place}: {shown((separator or ',').join(top.cells))} holds values, and no row above it names every "
            "column. Add a header row, or give the names in data.columns."
        )
    # With no header to mark the start, an incomplete first row must not pass for a title.
    starts = (row for row in rows if row is top or (len(row.filled) > 1 and row.number_share > 0))
    first = next((row for row in rows if row.fields > 1), rows[0]) if stated else next(starts)
    if first is not rows[0]:
        logger.info("%s: what is above line %d is taken for a title, and passed over.", path, first.line)
    return FileLayout(path, separator, stated or list(options.default_names[:width]), [], first.line)


def _top_row(rows: list[SampledRow], keys: set[str]) -> SampledRow:
    """The header or, in a file without one, the first row of values."""
    with_numbers = [row for row in rows if row.number_share > 0 and len(row.filled) > 1]
    body = with_numbers if len(with_numbers) > len(rows) / 2 else rows
    width = median_high(len(row.cells) for row in body)
    filled = median_high(len(row.filled) for row in body)

    def spans_table(row: SampledRow) -> bool:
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


def _is_better_header(upper: SampledRow, lower: SampledRow, values: SampledRow) -> bool:
    """Whether `upper` is a title or a row of group names, and the columns' own names are in `lower`."""
    if lower.number_share > 0 or values.number_share == 0 or any(cell.lower() in MISSING for cell in lower.cells):
        return False
    return len(set(lower.filled)) > len(set(upper.filled))


def as_block(rows: Iterable[tuple[int, list[str]]]) -> Block:
    # One flat list: a list a row would keep the garbage collector busy.
    cells, ends, lines = list[str](), [0], []
    for line, row in rows:
        cells += row
        ends.append(len(cells))
        lines.append(line)
    return pa.ListArray.from_arrays(ends, pa.array(cells, pa.string())), np.array(lines, dtype=np.int64)


def build_table(options: ReadOptions, layout: FileLayout, blocks: Iterable[Block]) -> Table:
    path, names = options.path, layout.names
    chunks: dict[str, list[Array]] = {name: [] for name in options.select([name for name in names if name])}
    positions = np.array([*map({name: at for at, name in enumerate(names)}.get, chunks)], dtype=np.int32)
    skipped_lines, count, unnamed, last_row = [], 0, set[int](), []
    for rows, lines in blocks:
        cells = pc.utf8_trim(rows.flatten(), PADDING)
        filled = pc.binary_length(cells).to_numpy() > 0
        starts, lines = _data_rows(layout, cells, filled, rows.offsets.to_numpy(), lines)
        if not len(lines):
            continue
        skipped_lines.append(pc.run_end_encode(pa.array(lines - np.arange(count, count + len(lines)))))
        count += len(lines)
        check_shape(path, count, len(names))
        by_column = cells.take(np.add.outer(positions, starts).ravel())
        for at, parts in enumerate(chunks.values()):
            parts.append(by_column.slice(at * len(starts), len(starts)))
        unnamed.update(at + 1 for at, name in enumerate(names) if not name and filled[starts + at].any())
        last_row = cells[starts[-1] : starts[-1] + len(names)].to_pylist()
    if not count:
        raise DataError(f"{path} has a header and no rows.")
    if unnamed:
        logger.warning("%s: columns without a name are left out (column %s).", path, str(sorted(unnamed))[1:-1])
    columns = {name: pa.chunked_array(parts) for name, parts in chunks.items()}
    table = Table(options, columns, layout.separator, bool(layout.header), pa.chunked_array(skipped_lines))
    # The first is the index that pandas and R write.
    table.left_out = [f"column {at}, which has no name" for at in sorted(unnamed) if at > 1]
    name, label = next((name, cell) for name, cell in zip(names, last_row, strict=True) if cell)
    # A label that other rows carry too is a category.
    if _TOTAL.fullmatch(label) and (name not in columns or pc.sum(pc.equal(columns[name], label)).as_py() == 1):
        place = layout.place(table.line_of(count - 1))
        raise DataError(f"{place}: {shown(label)} starts a row of totals. Remove it or, if it is data, move it up.")
    return table


def _data_rows(
    layout: FileLayout, cells: "Array", filled: NDArray[np.bool_], offsets: NDArray[np.int32], lines: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The first cell and the line of each row that is neither empty nor the header again."""
    width, filled_before = len(layout.names), np.concatenate(([0], np.cumsum(filled, dtype=np.int32)))
    has_values = np.diff(filled_before[offsets]) > 0
    starts, ends, lines = offsets[:-1][has_values], offsets[1:][has_values], lines[has_values]
    misfits = (ends - starts < width) | (filled_before[ends] > filled_before[np.minimum(starts + width, ends)])
    for row in np.flatnonzero(misfits)[:1]:
        found, mark = cells[starts[row] : ends[row]].to_pylist(), layout.separator
        fix = f"Put quotes around a value that contains {mark!r}." if mark else "Name every column."
        raise DataError(
            f"{layout.place(lines[row])}: {shown((mark or ',').join(found))} has {len(found)} "
            f"{'cell' if len(found) == 1 else 'cells'}, but the table has {width} columns. "
            f"{fix if len(found) > width else 'Complete or remove the line.'}"
        )
    if not layout.header or width == 1:  # A lone cell may equal its column's name by chance.
        return starts, lines
    # Files that were joined end to end keep their headers, perhaps in another case or order.
    keys, repeats = [name_key(name) for name in layout.header], []
    spellings = {spell(name) for name in layout.header if name for spell in (str, str.lower, str.upper, str.title)}
    for row in pc.indices_nonzero(pc.is_in(cells.take(starts + width - 1), pa.array(spellings))).to_pylist():
        if name_key(cells[starts[row]].as_py()) in keys:
            found = [name_key(cell) for cell in cells[starts[row] : starts[row] + width].to_pylist()]
            if found == keys:
                repeats.append(row)
            elif sorted(found) == sorted(keys):
                problem = "the header comes again with its columns in another order. Give all rows one order."
                raise DataError(f"{layout.place(lines[row])}: {problem}")
    return np.delete(starts, repeats), np.delete(lines, repeats)

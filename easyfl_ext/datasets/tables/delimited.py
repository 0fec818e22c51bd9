"""Reads the rows of a text table, block by block, so that the file is never in memory whole.

pyarrow parses a regular block. A block with anything unusual (a line break in a cell, spaces around quotes, rows of
unequal length) goes through the csv module, which is slower but knows the line of each row.
"""

import csv
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.tables.arrow import pa, pa_csv, pc
from easyfl_ext.datasets.tables.encoding import find_encoding
from easyfl_ext.datasets.tables.layout import Layout, find_layout, read_line
from easyfl_ext.datasets.tables.limits import check_shape
from easyfl_ext.datasets.tables.names import PADDING, name_key, shown
from easyfl_ext.datasets.tables.table import LineNumbers, Table
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)

BLOCK_CHARACTERS = 2**22
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)

# A string array a column, and the line of each row.
_Block = tuple[list[Any], NDArray[np.int64]]


def read_delimited(
    path: Path,
    expected: Sequence[str],
    decimal: str,
    default_names: Sequence[str],
    select: Callable[[list[str]], Sequence[str]],
) -> Table:
    with path.open(encoding=find_encoding(path)) as file:
        layout = find_layout(path, file, expected, default_names)
        chunks: dict[str, list[Any]] = {name: [] for name in select([name for name in layout.names if name])}
        positions = {name: position for position, name in enumerate(layout.names)}
        gaps = [position for position, name in enumerate(layout.names) if not name]
        gaps_with_values: set[int] = set()
        lines = LineNumbers()
        last_row: list[str] = []
        for columns, block_lines in _Rows(path, file, layout).blocks():
            lines.extend(block_lines)
            check_shape(path, len(lines), len(columns))
            for name, parts in chunks.items():
                parts.append(columns[positions[name]])
            gaps_with_values.update(gap for gap in gaps if _filled(columns[gap]).any())
            last_row = [column[-1].as_py() for column in columns]

    if not last_row:
        raise DataError(f"{path} has a header and no rows.")
    if gaps_with_values:
        numbers = ", ".join(str(gap + 1) for gap in sorted(gaps_with_values))
        logger.warning("%s: columns without a name are left out (column %s).", path, numbers)
    cells = {name: pa.chunked_array(parts) for name, parts in chunks.items()}
    _refuse_totals(f"{path}, line {lines[len(lines) - 1]}", dict(zip(layout.names, last_row, strict=True)), cells)
    return Table(path, cells, decimal=decimal, separator=layout.separator, has_header=layout.has_header, lines=lines)


def _refuse_totals(place: str, last_row: dict[str, str], cells: dict[str, Any]) -> None:
    name, label = next(((name, cell) for name, cell in last_row.items() if cell), ("", ""))
    if not _TOTAL.fullmatch(label):
        return
    # A label that other rows carry too is a category.
    if name not in cells or pc.sum(pc.equal(cells[name], label)).as_py() == 1:
        raise DataError(f"{place}: {shown(label)} starts a row of totals. Remove it or, if it is data, move it up.")


def _filled(column: Any) -> NDArray[np.bool_]:
    return pc.binary_length(column).to_numpy() > 0


class _Rows:
    """The rows below the header, with their cells trimmed, and without empty rows or repeats of the header."""

    def __init__(self, path: Path, file: TextIO, layout: Layout) -> None:
        self._path, self._file, self._layout = path, file, layout
        self._width = len(layout.names)
        self._line = layout.first_line
        mark = f"\\x{ord(layout.delimiter):02x}"
        field = rf'("([^"\n]|"")*"|[ ]*([^" {mark}\n][^{mark}\n]*)?)'
        self._regular_quoting = rf"\A({field}[{mark}\n])*\z"
        self._padded_quotes = re.compile(rf'(?<![^{mark}]) *("[^"]*(?:""[^"]*)*") *(?=[{mark}\n]|$)')

    def blocks(self) -> Iterator[_Block]:
        self._file.seek(0)
        for _ in range(self._layout.first_line - 1):
            self._file.readline()
        while text := self._file.read(BLOCK_CHARACTERS):
            text = self._prepare(text + read_line(self._path, self._file))
            columns, lines = self._parse_regular(text) or self._parse_irregular(text)
            if self._layout.separator != self._layout.delimiter and '"' in text:
                columns = [pc.replace_substring(c, self._layout.delimiter, self._layout.separator) for c in columns]
            keep = np.logical_or.reduce([_filled(column) for column in columns])
            keep[self._repeated_headers(columns, lines)] = False
            if not keep.any():
                continue
            if keep.all():
                yield columns, lines
            else:
                mask = pa.array(keep)
                yield [column.filter(mask) for column in columns], lines[keep]

    def _prepare(self, text: str) -> str:
        # Joined files keep their byte-order marks, and one before a quote would hide it.
        text = text.replace(self._layout.separator, self._layout.delimiter).replace("\0", "").replace("\ufeff", "")
        return text if text.endswith("\n") else text + "\n"

    def _parse_regular(self, text: str) -> _Block | None:
        """None unless each line is one row, and all rows are alike."""
        data = text.encode()
        # pyarrow would let a stray quote swallow the following rows without a word.
        if '"' in text and not pc.match_substring_regex(pa.scalar(data), self._regular_quoting).as_py():
            return None
        most_fields = text.count(self._layout.delimiter, 0, text.index("\n")) + 1
        if most_fields > self._width + 1000:
            return None
        try:
            parsed = pa_csv.read_csv(
                pa.BufferReader(data),
                pa_csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=len(data) + 1),
                pa_csv.ParseOptions(delimiter=self._layout.delimiter, ignore_empty_lines=False),
                pa_csv.ConvertOptions(column_types={f"f{at}": pa.string() for at in range(most_fields)}),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in parsed.columns]
        unpadded = text.isascii() and not any(mark in text for mark in set(" \t\x1a") - {self._layout.delimiter})
        if not unpadded or '"' in text:
            columns = [pc.utf8_trim(column, PADDING) for column in columns]
        if len(columns) < self._width or any(_filled(column).any() for column in columns[self._width :]):
            return None
        lines = np.arange(self._line, self._line + parsed.num_rows, dtype=np.int64)
        self._line += parsed.num_rows
        return columns[: self._width], lines

    def _parse_irregular(self, text: str) -> _Block:
        # A quoted cell may run on past the block's end.
        later_lines = map(self._prepare, iter(lambda: read_line(self._path, self._file), ""))
        source = map(self._unpad_quotes, itertools.chain(io.StringIO(text), later_lines))
        reader = csv.reader(source, delimiter=self._layout.delimiter, skipinitialspace=True, strict=True)
        first_line, line_count = self._line, text.count("\n")
        # One flat list: a list a row would keep the garbage collector busy.
        cells: list[str] = []
        lines = []
        try:
            while reader.line_num < line_count:
                row = next(reader)
                if len(row) == self._width or (row := self._fit_to_header(row)):
                    cells += row
                    lines.append(self._line)
                self._line = first_line + reader.line_num
        except csv.Error as error:
            too_long = f", or a cell has over {csv.field_size_limit():,} characters" if "limit" in str(error) else ""
            raise DataError(
                f"{self._path}, line {self._line}: a quote is not closed at the end of its cell{too_long}. "
                'Put the whole cell in quotes, and write a quote inside it as "".'
            ) from None
        columns = [pa.array(cells[at :: self._width], pa.string()) for at in range(self._width)]
        return [pc.utf8_trim(column, PADDING) for column in columns], np.array(lines, dtype=np.int64)

    def _unpad_quotes(self, line: str) -> str:
        return self._padded_quotes.sub(r"\1", line) if '" ' in line else line

    def _fit_to_header(self, row: list[str]) -> list[str]:
        """Drop a row's trailing separators; an empty row gives no cells."""
        if not "".join(row).strip(PADDING):
            return []
        if len(row) > self._width and not "".join(row[self._width :]).strip(PADDING):
            return row[: self._width]
        separator = self._layout.separator
        fix = "Complete or remove the line."
        if len(row) > self._width:
            fix = f"Put quotes around a value that contains {separator!r}."
        raise DataError(
            f"{self._path}, line {self._line}: {shown(separator.join(row))} has {len(row)} "
            f"{'cell' if len(row) == 1 else 'cells'}, but the table has {self._width} columns. {fix}"
        )

    def _repeated_headers(self, columns: list[Any], lines: NDArray[np.int64]) -> list[int]:
        """Files that were joined end to end keep their headers, perhaps in another case or order."""
        if not self._layout.has_header or self._width == 1:  # A lone cell may equal its column's name by chance.
            return []
        keys = [name_key(name) for name in self._layout.names]
        spellings = {spell(name) for name in self._layout.names if name for spell in (str, str.lower, str.upper)}
        spellings |= {name.title() for name in spellings}
        suspects = pc.indices_nonzero(pc.is_in(columns[-1], value_set=pa.array(spellings))).to_pylist()
        repeats = []
        for row in suspects:
            if name_key(columns[0][row].as_py()) not in keys:
                continue
            found = [name_key(column[row].as_py()) for column in columns]
            if found == keys:
                repeats.append(row)
            elif sorted(found) == sorted(keys):
                raise DataError(
                    f"{self._path}, line {lines[row]}: the header comes again with its columns in another order. "
                    "Give all rows one order."
                )
        return repeats

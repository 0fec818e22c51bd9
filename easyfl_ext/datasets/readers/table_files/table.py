"""A table in memory. Cells stay as they were written until a caller asks for a column as text or as numbers."""

import contextlib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.names import PADDING, find_name, name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import Codes, Spellings, codes_of
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from pyarrow import Array, ChunkedArray


class TextColumn(NamedTuple):
    """`values` are the distinct texts in order of first appearance; `codes` index them, with -1 for an empty cell."""

    codes: NDArray[np.int32]
    values: list[str]


@dataclass(frozen=True)
class ReadOptions:
    """What `read_table` is asked for."""

    path: Path
    expected: Sequence[str]  # Names that help to find the header row. They need not all be there.
    decimal: str  # "." or ","; when empty, the file's own numbers decide.
    default_names: Sequence[str] = ()  # The usual columns of a file that turns out to have no header.
    select: Callable[[list[str]], Sequence[str]] = list  # Given the header's names, returns those to keep in memory.
    columns: Sequence[str] = ()  # Every column's name, for a file that is known to have no header.
    encoding: str = ""  # When empty, it is guessed.
    missing_values: Codes = ()  # Codes that stand for a missing value, such as -200.
    real_values: Sequence[str] = ()  # Cells that mean what they say, whatever they look like.
    code_page: str = ""  # Takes the place of the guess, unless the file is Unicode.
    json_column: str = ""  # Its lists and objects are read as their JSON, where others' are left out.
    is_list: bool = False  # One column will do, so spaces are part of a cell.
    numbers_repeats: bool = False  # A name that the header repeats becomes NAME.1, NAME.2 and so on, as in pandas.
    hints: list[str] = field(default_factory=list)  # The guesses so far that could explain a column not being found.

    @cached_property
    def keys(self) -> set[str]:
        return {name_key(name) for name in (*self.expected, *self.columns) if name}


class Table:
    """Named columns of equal length. Each method takes a column by any spelling that `find` accepts."""

    def __init__(
        self,
        options: ReadOptions,
        cells: Tree,
        separator: str = "",
        has_header: bool = True,
        skipped: "ChunkedArray | None" = None,
    ) -> None:
        self.path, self.columns, self.has_header = options.path, list(cells), has_header
        self.separator = separator  # Empty for Parquet and for a sheet.
        self.code_page = ""  # The encoding of a text file that is not Unicode.
        self.left_out: list[str] = []  # The columns that hold something, and cannot be read, as a message names them.
        self._cells, self._hints = cells, options.hints
        self._decimal, self._codes = options.decimal, options.missing_values
        self._skipped = skipped  # Each row's line less its index. Parquet has none.

    def __len__(self) -> int:
        return len(next(iter(self._cells.values()), ()))

    def find(self, name: str) -> str:
        """The column's name as the file spells it, ignoring case, spaces, underscores and hyphens."""
        return find_name(self.path, name, self.columns, *self._hints)

    def line_of(self, row: int) -> int:
        """The line, from 1, on which a row (from 0) starts. Parquet has no lines, so there it is the row, from 1."""
        return int(row + (1 if self._skipped is None else self._skipped[int(row)].as_py()))

    def where(self, row: int, column: str) -> str:
        """A cell's place, to start a message with."""
        unit = "line" if self.separator else "row"
        return f"{self.path}, {unit} {self.line_of(row)}, column {shown(self.find(column))}"

    def cell(self, row: int, column: str) -> str:
        """One cell as it is written."""
        return self._strings(self.find(column), slice(row, row + 1))[0].as_py()

    def text(self, column: str) -> TextColumn:
        """A column of ids or categories. Nothing is interpreted: 007, 7 and NA are three texts."""
        codes, distinct = self._encode(self.find(column))
        merged: dict[str, int] = {}
        new_codes = [
            merged.setdefault(unicodedata.normalize("NFC", value).replace("\u00a0", " "), len(merged)) if value else -1
            for value in distinct.to_pylist()
        ]
        return TextColumn(np.array(new_codes, dtype=np.int32)[codes], list(merged))

    def is_numeric(self, column: str) -> bool:
        """Whether at least half of the cells that are not missing are meant as numbers.

        So a typing mistake gets an error from `numbers`, and does not turn a measurement into a category.
        """
        numeric, filled = self.count_numeric(column)
        return 0 < filled <= 2 * numeric

    def count_numeric(self, column: str) -> tuple[int, int]:
        """How many cells are meant as numbers, and how many are not missing."""
        column = self.find(column)
        if self._is_stored_as_numbers(column):
            filled = len(self) - self._cells[column].null_count
            return filled, filled
        codes, distinct = self._encode(column)
        spellings, counts = Spellings(distinct, codes_of(self._codes, column)), np.bincount(codes)
        return int(counts[spellings.look_numeric()].sum()), int(counts[~spellings.missing].sum())

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A column's values, with NaN where one is missing. Any other cell that is no finite number is an error."""
        column = self.find(column)
        if self._is_stored_as_numbers(column):
            values = np.array(self._cells[column].cast(pa.float64(), safe=False).to_numpy())
        else:
            values = self._parse(column)
        # Parquet's float32 puts -999.9 a little beside -999.9.
        kind = np.float32 if self._cells[column].type == pa.float32() else np.float64
        for code in codes_of(self._codes, column):
            with contextlib.suppress(ValueError):
                values[values == kind(code)] = np.nan
        if (infinite := np.isinf(values)).any():
            raise self._error(infinite, column, "is not a finite number. Correct it, or leave the cell empty.")
        return values

    def _parse(self, column: str) -> NDArray[np.float64]:
        codes, distinct = self._encode(column)
        spellings = Spellings(distinct, codes_of(self._codes, column))
        decimal = self._decimal or self._find_decimal(column, codes, spellings)
        wrong = ~(spellings.valid[decimal] | spellings.missing)
        if not wrong.any():
            return spellings.values(decimal)[codes]
        first = wrong.argmax()
        if not (spellings.valid["."][first] or spellings.valid[","][first]):
            problem = "is not a number. Write a plain one such as 2.5, or leave the cell empty."
        elif self._decimal:
            problem = f'is not a number with data.decimal "{decimal}". Correct the cell or the setting.'
        else:
            problem = f'does not use the decimal mark "{decimal}" of other cells in its column. Write them all alike.'
        raise self._error(wrong[codes], column, problem)

    def _find_decimal(self, column: str, codes: NDArray[np.int32], spellings: Spellings) -> str:
        if proven := [mark for mark in ".," if spellings.proof_of(mark).any()]:
            # Where both occur, the rarer one is the mistake to report.
            return max(proven, key=lambda mark: np.count_nonzero(spellings.proof_of(mark)[codes]))
        with_point, with_comma = spellings.ambiguous("."), spellings.ambiguous(",")
        if not (with_point.any() or with_comma.any()):
            return "."
        marks = set(self._proven_decimals)
        if self.separator in (",", " ", "") and not with_comma.any():
            marks.add(".")  # 1.234 is what a plain CSV file looks like.
        # A sheet's numbers say nothing about how the cells that hold text are meant.
        if len(marks) == 1 and (self.separator or self._skipped is None):
            return marks.pop()
        problem = 'is ambiguous: its mark may separate decimals or thousands. Set data.decimal to "." or ",".'
        raise self._error((with_point | with_comma)[codes], column, problem)

    @cached_property
    def _proven_decimals(self) -> set[str]:
        """The decimal marks that the file's number columns leave no doubt about."""
        marks: set[str] = set()
        for column, cells in self._cells.items():
            if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
                spellings = Spellings(self._encode(column)[1], codes_of(self._codes, column))
                if spellings.are_all_numbers():
                    marks.update(mark for mark in ".," if spellings.proof_of(mark).any())
        return marks

    def _error(self, wrong_rows: NDArray[np.bool_], column: str, problem: str) -> DataError:
        row = int(wrong_rows.argmax())
        return DataError(f"{self.where(row, column)}: {shown(self.cell(row, column))} {problem}")

    def _is_stored_as_numbers(self, column: str) -> bool:
        kind = self._cells[column].type
        return pa.types.is_integer(kind) or pa.types.is_floating(kind)

    def _encode(self, column: str) -> tuple[NDArray[np.int32], "Array"]:
        """Each row's index into the distinct cells, which are then all that needs a closer look."""
        chunks = self._strings(column).dictionary_encode().chunks
        return np.concatenate([chunk.indices.to_numpy() for chunk in chunks]), chunks[-1].dictionary

    def _strings(self, column: str, rows: slice = slice(None)) -> "ChunkedArray":
        cells = self._cells[column][rows]
        if self._skipped is not None:
            return cells
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
            # pandas stores whole-number ids as floats once one is missing; large ones would print as 1e+10.
            with contextlib.suppress(pa.ArrowException):
                cells = cells.cast(pa.int64())
        try:
            return pc.utf8_trim(cells.cast(pa.string()), PADDING).fill_null("")
        except pa.ArrowException:
            raise DataError(
                f"{self.path}: column {shown(column)} holds {cells.type}, not numbers or text. Leave it out."
            ) from None

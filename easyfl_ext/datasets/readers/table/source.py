"""One table file, or a folder of them, as a single sequence of rows."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.config.checking import as_texts
from easyfl_ext.datasets.readers.files import unpacked_name
from easyfl_ext.datasets.readers.table_files import Table, TextColumn, read_table, table_files
from easyfl_ext.datasets.readers.table_files.limits import check_limit, check_shape
from easyfl_ext.datasets.readers.table_files.names import clean_name, name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import MISSING, code_key, coded_columns, codes_of
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

#: The keys of `data` that say how a file is written.
FORM_KEYS = ("decimal", "columns", "encoding", "missing_values", "real_values")


def file_form(data: DictConfig) -> Tree:
    """The options of `read_table` that a config's `data` section gives.

    Args:
        data: `conf.data`.
    """
    lists: Tree = {key: as_texts(f"data.{key}", data[key]) for key in ("columns", "real_values")}
    read_codes = texts_by_column if isinstance(data.missing_values, Mapping) else as_texts
    lists["missing_values"] = read_codes("data.missing_values", data.missing_values)
    return {key: lists.get(key, data[key]) for key in FORM_KEYS}


def texts_by_column(key: str, given: object) -> dict[str, list[str]]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{key} lists values by column, as in {key}={{COLUMN: [1,2]}}. It cannot be {given!r}.")
    return {str(name): as_texts(f"{key}.{name}", given[name]) for name in given}


class TableSource:
    """The rows of each file in turn. In a file that lacks a column, that column's cells are missing."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        expected: Sequence[str],
        data: DictConfig,
        code_page: str = "",
        numbers_repeats: bool = False,
    ) -> None:
        self.form = form = file_form(data)
        self.path = Path(path).expanduser()
        self.is_folder = self.path.is_dir()
        files = table_files(self.path) if self.is_folder else [self.path]
        if not files:
            raise DataError(f"{self.path} holds no table. Give a file, or a folder with a file for each client.")
        if self.is_folder:
            check_limit(self.path, "bytes", sum(file.stat().st_size for file in files))
        options = {**form, "code_page": code_page, "numbers_repeats": numbers_repeats}
        options["json_column"] = str(data.messages_column)
        self.tables = [read_table(file, expected, **options) for file in files]
        pages = list(dict.fromkeys(table.code_page for table in self.tables if table.code_page))
        #: The encoding of the first file that is not Unicode.
        self.code_page = pages[0] if pages else ""
        self._guessed = [] if form["encoding"] or predates(3) else pages
        #: By a target's `name_key`, the values that make its positive class.
        self.positive = {name_key(name): own for name, own in texts_by_column("data.positive", data.positive).items()}
        self._keys = [{name_key(column) for column in table.columns} for table in self.tables]
        self._ends = np.cumsum([len(table) for table in self.tables])
        check_shape(self.path, len(self), len(self.tables[0].columns))
        self._check_coded_columns([*data.targets, *expected])

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def columns(self) -> list[str]:
        """Every column, as the first file that has it spells it."""
        columns: list[str] = []
        seen: set[str] = set()
        for table, keys in zip(self.tables, self._keys, strict=True):
            columns += [column for column in table.columns if name_key(column) not in seen]
            seen |= keys
        return columns

    def has(self, column: str) -> bool:
        return bool(self._having(column))

    def find(self, column: str) -> str:
        """The column's entry in `columns`."""
        return (self._having(column) or self.tables)[0].find(column)

    def require(self, column: str) -> None:
        """Refuse unless every file has the column."""
        for table in self.tables:
            table.find(column)

    def _check_coded_columns(self, known: Sequence[str]) -> None:
        """A misspelt name would leave its codes among the values. A site's file may lack a `known` one."""
        for name in coded_columns(self.form["missing_values"]):
            if not self.has(name) and name_key(name) not in map(name_key, known):
                hint = suggest(name, self.columns)
                raise ConfigError(f"data.missing_values names {shown(name)}, which {self.path} lacks. {hint}")

    def where(self, row: int, column: str) -> str:
        place = int(np.searchsorted(self._ends, row, side="right"))
        table = self.tables[place]
        return table.where(row - int(self._ends[place]) + len(table), column)

    def is_numeric(self, column: str) -> bool:
        numeric, filled = np.sum([(0, 0), *(table.count_numeric(column) for table in self._having(column))], axis=0)
        return bool(0 < filled <= 2 * numeric)

    def numbers(self, column: str) -> NDArray[np.float64]:
        key = name_key(column)
        return np.concatenate(
            [
                table.numbers(column) if key in keys else np.full(len(table), np.nan)
                for table, keys in zip(self.tables, self._keys, strict=True)
            ]
        )

    def text(self, column: str) -> TextColumn:
        """The column with its values sorted, so that their codes do not depend on the rows' order."""
        return self._joined(column, lambda text: text)

    def _joined(self, column: str, respell: Callable[[TextColumn], TextColumn]) -> TextColumn:
        key = name_key(column)
        parts = [
            respell(table.text(column)) if key in keys else TextColumn(np.full(len(table), -1, dtype=np.int32), [])
            for table, keys in zip(self.tables, self._keys, strict=True)
        ]
        values = sorted({value for part in parts for value in part.values})
        self._refuse_two_readings(column, values)
        places = {value: place for place, value in enumerate(values)}
        return TextColumn(np.concatenate([recoded(part, places) for part in parts]), values)

    def categories(self, column: str) -> TextColumn:
        """`text`, where a code for a missing value counts as an empty cell, and one file's 1.0 is another's 1."""
        text = self.text(column) if predates(3) else self._joined(column, _without_point_zero)
        codes = set(map(code_key, codes_of(self.form["missing_values"], column)))
        values = [value for value in text.values if not codes or code_key(value) not in codes]
        return TextColumn(recoded(text, {value: place for place, value in enumerate(values)}), values)

    def file_stems(self) -> TextColumn:
        """Each row's file name without its suffix."""
        files: dict[str, Path] = {}
        for table in self.tables:
            stem = clean_name(unpacked_name(table.path).stem)
            if files.setdefault(stem, table.path) != table.path:
                raise DataError(f"{files[stem]} and {table.path} would both be the client {shown(stem)}. Rename one.")
        places = {stem: place for place, stem in enumerate(sorted(files))}
        codes = np.array([places[stem] for stem in files], dtype=np.int32)
        return TextColumn(np.repeat(codes, [len(table) for table in self.tables]), list(places))

    def _refuse_two_readings(self, column: str, values: Sequence[str]) -> None:
        """A wrong guess only changes letters, until one text is read in two ways and so counts as two."""
        readings: dict[bytes, str] = {}
        for encoding in [*self._guessed, "utf-8"] if self._guessed else ():
            for value in values:
                if (other := readings.setdefault(value.encode(encoding, "backslashreplace"), value)) != value:
                    raise DataError(
                        f"{self.path}: {shown(other)} and {shown(value)} in the column {shown(column)} are one text, "
                        "read in two encodings. Set data.encoding, or save all rows as UTF-8."
                    )

    def _having(self, column: str) -> list[Table]:
        key = name_key(column)
        return [table for table, keys in zip(self.tables, self._keys, strict=True) if key in keys]


def _without_point_zero(text: TextColumn) -> TextColumn:
    """Only where every number has it, as after an export of floats. Among codes, 250 and 250.0 may differ."""
    if all(re.fullmatch(r"-?\d+[.,]0", value) or value.lower() in MISSING for value in text.values):
        return TextColumn(text.codes, [re.sub(r"[.,]0$", "", value) for value in text.values])
    return text


def recoded(column: TextColumn, places: dict[str, int]) -> NDArray[np.int32]:
    """Each row's entry in `places`, with -1 for an empty cell and for a value that has none."""
    return np.array([*(places.get(value, -1) for value in column.values), -1], dtype=np.int32)[column.codes]

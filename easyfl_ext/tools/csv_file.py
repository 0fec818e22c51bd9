"""CSV files that are safe to open in a spreadsheet. Every one that the package writes goes through here."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from easyfl_ext.datasets.readers.table.columns import Column, is_filled
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.numbers import is_number
from easyfl_ext.storage.files import writing

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_ROWS_AT_ONCE = 8192


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell. A signed number and a lone dash need none."""
    # Some spreadsheets trim blanks before they look.
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula and cell != "-" and not is_number(cell) else cell


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return file.getvalue()


def write_csv(path: Path, columns: Mapping[str, Column]) -> None:
    """Missing values become empty cells. The file appears whole or not at all."""
    texts = {
        name: np.array([*map(as_text, column.values), ""], dtype=object)
        for name, column in columns.items()
        if isinstance(column, TextColumn)
    }

    def cells(name: str, rows: slice) -> list[str]:
        column = columns[name]
        if isinstance(column, TextColumn):
            return texts[name][column.codes[rows]].tolist()
        return ["" if value != value else repr(value) for value in column[rows].tolist()]

    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(map(as_text, columns))
                for start in range(0, len(is_filled(next(iter(columns.values())))), _ROWS_AT_ONCE):
                    rows = slice(start, start + _ROWS_AT_ONCE)
                    writer.writerows(zip(*(cells(name, rows) for name in columns), strict=True))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

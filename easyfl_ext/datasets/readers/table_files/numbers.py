"""Numbers as people write them: decimal points or commas, thousands separators, words for a missing value."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.names import name_key

if TYPE_CHECKING:
    from pyarrow import Array

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
#: Codes for a missing value: for all columns, or by column, with those under `EVERY_COLUMN` for all.
Codes = Sequence[object] | Mapping[str, Sequence[object]]
EVERY_COLUMN = "*"
_MINUS = "\u2212"
_GROUP_MARKS = " \u00a0\u2009\u202f'\u2019"
_OTHER_MARK = {".": ",", ",": "."}


def _number_pattern(decimal: str) -> str:
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}([{_OTHER_MARK[decimal]}{_GROUP_MARKS}][0-9]{{3}})+)"
    return f"^[-+{_MINUS}]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+{_MINUS}]?[0-9]+)?$"


_PATTERNS = {decimal: _number_pattern(decimal) for decimal in _OTHER_MARK}
_ANY_NUMBER = re.compile("|".join(_PATTERNS.values()))
# Meant as a number, though not read as one: 12%, $5, (3.5), 3.5-, full-width digits.
_AROUND_DIGITS = rf"[-+{_MINUS}()%<>\p{{Sc}}{_GROUP_MARKS}]*"
_NEARLY_NUMBER = rf"^{_AROUND_DIGITS}\p{{Nd}}[\p{{Nd}},{_GROUP_MARKS}]*(\.[\p{{Nd}},]+)?{_AROUND_DIGITS}$"


def is_number(cell: str) -> bool:
    return _ANY_NUMBER.match(cell) is not None


def code_key(cell: str) -> str:
    """Equal for the ways to write one code for a missing value: -200, -200.0 and -200,00."""
    return re.sub(r"(?<=\d)[.,]0{1,2}$", "", cell.strip().lower())


def codes_of(codes: Codes, column: str) -> list[str]:
    """The codes for a missing value that hold in one column."""
    by_column = codes if isinstance(codes, Mapping) else {EVERY_COLUMN: codes}
    keys = (EVERY_COLUMN, name_key(column))
    return [str(code) for name, listed in by_column.items() if name_key(name) in keys for code in listed]


def coded_columns(codes: Codes) -> list[str]:
    return [name for name in codes if name != EVERY_COLUMN] if isinstance(codes, Mapping) else []


class Spellings:
    """A column's distinct cells, sorted into numbers under either decimal mark, missing values and the rest."""

    def __init__(self, cells: "Array", codes: Sequence[str]) -> None:
        self._cells = cells
        words = pa.array([*MISSING, *(code.strip().lower() for code in codes)], cells.type)
        self.missing = _mask(pc.is_in(pc.utf8_lower(cells), value_set=words))
        self.valid = {decimal: self._match(pattern) for decimal, pattern in _PATTERNS.items()}

    def look_numeric(self) -> NDArray[np.bool_]:
        return self.valid["."] | self.valid[","] | self._match(_NEARLY_NUMBER)

    def are_all_numbers(self) -> bool:
        return bool((self.valid["."] | self.valid[","] | self.missing).all())

    def proof_of(self, decimal: str) -> NDArray[np.bool_]:
        """The cells that are numbers under this decimal mark alone."""
        return self.valid[decimal] & ~self.valid[_OTHER_MARK[decimal]]

    def ambiguous(self, mark: str) -> NDArray[np.bool_]:
        """The cells in which `mark` may separate decimals or thousands: 1,234."""
        return self.valid["."] & self.valid[","] & _mask(pc.match_substring(self._cells, mark))

    def values(self, decimal: str) -> NDArray[np.float64]:
        """NaN for each cell that is no number under this decimal mark."""
        cells = pc.if_else(pa.array(self.valid[decimal]), self._cells, "nan")
        cells = pc.replace_substring_regex(cells, f"[+{_OTHER_MARK[decimal]}{_GROUP_MARKS}]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, _MINUS, "-"), ",", ".")
        return cells.cast(pa.float64()).to_numpy()

    def _match(self, pattern: str) -> NDArray[np.bool_]:
        return _mask(pc.match_substring_regex(self._cells, pattern)) & ~self.missing


def _mask(flags: "Array") -> NDArray[np.bool_]:
    return flags.to_numpy(zero_copy_only=False)

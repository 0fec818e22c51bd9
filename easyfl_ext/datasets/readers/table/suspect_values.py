"""Cells that probably do not mean what they say: codes for a missing value, ids, and slips of the pen.

A run is refused for these, so each rule must let ordinary measurements pass.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table_files.names import name_key
from easyfl_ext.datasets.readers.table_files.numbers import MISSING, code_key

_USUAL_CODE = re.compile(r"-?(9+|9+[678]|77+|88+|99+\.9+)|-(9\.9+|200|10{2,}|3276[78])|255|32767|65535")
_ID_WORD = re.compile(r"(?i:(^|[\W_])(u?id|idx)($|[\W_]))|[a-z]I[dD]$|^Unnamed: \d+$")
_COUNTED = "patient|pat|subject|person|participant|case|record|row|sample|serial|customer|user|account|accession|mrn"
_NUMBERING = re.compile(rf"({_COUNTED})?(id|no|nr|num|number|index|key|code|#)?\.?")
_PERSON = re.compile(
    r"(patient|pat|pt|u?subj(ect)?|person|participant|individual|customer|user|member|student|donor)"
    r"(u?id|no|nr|nbr|num|number|key|code|name|#)?\.?|mrn|[pe]id|(case|record|nhs)(id|no|nr|num|number)"
)
#: A series has a row for each of these, which then rise as a row's number does.
_SERIES_WORD = re.compile(r"year|month|week|day|date|hour|minute|second|time|(^|[\W_])age($|[\W_])", re.IGNORECASE)
_FEWEST_IDS, _FEWEST_UNNAMED_IDS = 10, 20
_ENDS = sorted(np.ndindex(4, 4), key=sum, reverse=True)[:-1]


def likely_codes(values: NDArray[np.float64]) -> list[float]:
    """The values, up to three at either end of the range, that stand apart as -200 or 999 would."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    # The most first, so that one code does not count among the ordinary values and hide another.
    for low, high in _ENDS:
        rest = slice(low, max(len(distinct) - high, 0))
        if len(distinct[rest]) >= 2:
            ends = [*range(low), *range(rest.stop, len(distinct))]
            if all(_is_apart(float(distinct[at]), counts[at], distinct[rest], counts[rest]) for at in ends):
                return distinct[ends].tolist()
    return []


def _is_apart(value: float, count: int, others: NDArray[np.float64], counts: NDArray[np.int64]) -> bool:
    first, last = float(others[0]), float(others[-1])
    span, gap = last - first, max(first - value, value - last)
    step, is_only_negative = span / (len(others) - 1), value < 0 <= first
    # A tail thins out, and may reach 9 or 99 by chance. A scale of answers ends at a value that many rows hold.
    edge, nearest = (counts[0], others[:10]) if value < first else (counts[-1], others[-10:])
    ends_sharply, is_clear = edge >= max(5, counts.sum() / 20), gap >= 4 * np.diff(nearest).max()
    if _USUAL_CODE.fullmatch(f"{value:.7g}") and not 0 < value < first:  # Below the rest, 99 is a small amount.
        if is_only_negative:
            return bool(gap > step and (count >= 3 or is_clear))
        is_far = gap >= span and gap >= 4 * np.diff(others).max()
        is_heap = is_clear and count >= max(5, 3 * edge)
        return bool(is_heap or (is_far and (count >= 3 or ends_sharply or gap >= 5 * span)))
    if count < 3 or len(others) < 3:
        return False
    # Among values that are never negative, -1 need not be far: a gap or a heap gives it away. -2 to 2 is a scale.
    if is_only_negative and value % 1 == 0:
        is_gap = gap > -value * step and (count >= 5 or ends_sharply or gap > 3 * step)
        is_scale = -value in others and last <= -2 * value
        return bool(not is_scale and (is_gap or (count > 3 * counts.mean() and count > 2 * edge)))
    # 0 beside doses of 100 to 120 is a dose.
    return value != 0 and len(others) >= 5 and gap >= (3 if value < 0 else 10) * span


def is_plain_code(value: float) -> bool:
    """Whether a number is a usual code, and one that a count or a score does not reach by chance."""
    return not 0 <= value < 999 and _USUAL_CODE.fullmatch(f"{value:.7g}") is not None


def missing_words(classes: Sequence[str]) -> list[str]:
    """The classes that probably stand for no class."""

    def is_suspect(value: str) -> bool:
        others = [other for other in classes if other != value]
        if value.lower() == "none":  # Python's None stands out. That of "none, mild, severe" does not.
            return value == "None" and all(other.islower() or other in ("True", "False") for other in others)
        if value == "-":
            return not any("+" in other for other in others)
        if _USUAL_CODE.fullmatch(code_key(value)):
            words = [other for other in others if not _USUAL_CODE.fullmatch(code_key(other))]
            return bool(words) and not re.search(r"\d", "".join(words))
        return value.lower() in MISSING

    return list(filter(is_suspect, classes))


def is_likely_id(name: str, values: NDArray[np.float64]) -> bool:
    """Whether whole numbers are named like an id, or all differ and count the rows or rise within a narrow range."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_IDS or (values % 1).any():
        return False
    distinct = np.unique(values)
    if _ID_WORD.search(name) and len(distinct) > 2:
        return True
    if named := _NUMBERING.fullmatch(name_key(name)):
        # Alone, "NO" may be a gas, and "key" or "index" a measure.
        counts_rows = len(distinct) == len(values) or (np.diff(values) == 1).mean() > 0.8
        return len(distinct) >= _FEWEST_IDS and bool(named[1] or counts_rows)
    if len(distinct) < max(len(values), _FEWEST_UNNAMED_IDS) or _SERIES_WORD.search(name):
        return False
    span = distinct[-1] - distinct[0]
    return bool(span < 1.1 * len(values) or (span < distinct[0] / 10 and (np.diff(values) > 0).all()))


def names_a_person(name: str) -> bool:
    return _PERSON.fullmatch(name_key(name)) is not None


def names_an_id(name: str) -> bool:
    return _ID_WORD.search(name) is not None


def are_serial_texts(values: Sequence[str]) -> bool:
    """Whether many texts are one prefix and a number, as P001 is, or hashes."""
    shapes = {re.sub(r"^[\da-f-]{12,}$|(?<=\D)\d+$", "#", value.lower()) for value in values}
    return len(values) >= _FEWEST_UNNAMED_IDS and len(shapes) == 1


def spelling_key(value: str) -> str:
    """Equal for texts that differ only in case, spaces, width, a last full stop or `.0`."""
    return code_key("".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip("."))


def look_alikes(values: Iterable[str]) -> list[list[str]]:
    """The groups of texts that may be one text, written in several ways."""
    groups: dict[str, list[str]] = {}
    for value in values:
        groups.setdefault(spelling_key(value), []).append(value)
    return [group for group in groups.values() if len(group) > 1]

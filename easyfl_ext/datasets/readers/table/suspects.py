"""Numbers that are probably no measurements: codes for a missing value, and ids."""

import re

import numpy as np
from numpy.typing import NDArray

_USUAL_CODE = re.compile(r"-?(9*9|9+[678]|77+|88+|9+\.9+)|-(200|10{2,}|3276[78])|255|32767|65535")
_ID_WORD = re.compile(r"(?i:(^|[\W_])(u?id|idx)($|[\W_]))|[a-z]I[dD]$|^Unnamed: \d+$")
_NUMBER_WORD = re.compile(r"(id|no|nr|num|number|index|key|code|record|#)\.?$", re.IGNORECASE)
_FEWEST_IDS = 10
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
    if _USUAL_CODE.fullmatch(f"{value:.7g}"):
        return gap >= span or (value < 0 <= first and gap > span / (len(others) - 1))
    if count < 3 or len(others) < 3:
        return False
    # Among values that are never negative, -1 need not be far: a gap or a heap gives it away.
    if value < 0 <= first and value % 1 == 0:
        return gap > -value * span / (len(others) - 1) or count > 3 * counts.mean()
    return len(others) >= 5 and gap >= 3 * span


def is_likely_id(name: str, values: NDArray[np.float64]) -> bool:
    """Whether whole numbers are named like an id, count the rows, or are all different within a narrow range."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_IDS or (values % 1).any():
        return False
    distinct, steps = np.unique(values), np.diff(values)
    if (_ID_WORD.search(name) and len(distinct) > 2) or (len(distinct) >= _FEWEST_IDS and (steps == 1).mean() > 0.95):
        return True
    span = distinct[-1] - distinct[0]
    is_serial = span < 1.1 * len(values) or span < distinct[0] / 10 or bool((steps > 0).all())
    return len(distinct) == len(values) and (is_serial or _NUMBER_WORD.search(name) is not None)

"""95% intervals over the rows of a test set, each as the plain values that a summary holds."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean

Interval = dict[str, float]
_Z = NormalDist().inv_cdf(0.975)


def of_share(estimate: float, rows: float, scale: float = 1.0) -> Interval:
    """Wilson's, for a share of `rows` that is given from 0 to `scale`."""
    share, pull = estimate / scale, _Z**2 / rows
    reach = _Z * math.sqrt(max(share * (1 - share), 0) / rows + pull / (4 * rows))
    lower, upper = (min(max((share + pull / 2 + side) / (1 + pull), 0), 1) * scale for side in (-reach, reach))
    return {"estimate": estimate, "lower": lower, "upper": upper, "rows": round(rows), "scale": scale}


def of_area(estimate: float, rows: float, std_error: float) -> Interval:
    """The normal one, within 0 and 1."""
    lower, upper = max(estimate - _Z * std_error, 0.0), min(estimate + _Z * std_error, 1.0)
    return {"estimate": estimate, "lower": lower, "upper": upper, "rows": round(rows), "std_error": std_error}


def over_folds(folds: Sequence[Mapping[str, float]]) -> Interval:
    """From test sets that have no row in common: the share of all their rows, or the mean of their areas."""
    rows, estimates = [fold["rows"] for fold in folds], [fold["estimate"] for fold in folds]
    if "scale" in folds[0]:
        return of_share(fmean(estimates, rows), sum(rows), folds[0]["scale"])
    return of_area(fmean(estimates), sum(rows), math.hypot(*(fold["std_error"] for fold in folds)) / len(folds))

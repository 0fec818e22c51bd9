"""Figures that carry their weights, so that means are over samples however the work was cut."""

import math
from collections.abc import Mapping
from typing import Any


def _is_root_mean_square(tag: str) -> bool:
    # After a figure's name comes a task's, and a table's column may be called rmse.
    first, *rest = tag.split("/")
    return first == "rmse" or (rest[:1] == ["rmse"] and first not in ("loss", "mae", "accuracy", "transference"))


class Metrics:
    """Weighted means by tag. A tag named `rmse` is pooled in squares, which keeps it exact."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, Any]] = {}

    def add(self, tag: str, value: Any, weight: Any = 1.0) -> None:
        """Add the mean of `weight` samples. Tensors stay on their device until `means` or `settled`."""
        self._accumulate(tag, (value * value if _is_root_mean_square(tag) else value) * weight, weight)

    def merge(self, other: "Metrics") -> None:
        for tag, (total, weight) in other._sums.items():
            self._accumulate(tag, total, weight)

    def discard(self, tag: str) -> None:
        self._sums.pop(tag, None)

    def settled(self) -> "Metrics":
        """Turn tensors into plain numbers, in place."""
        self._sums = {tag: (float(total), float(weight)) for tag, (total, weight) in self._sums.items()}
        return self

    def sums(self) -> dict[str, tuple[float, float]]:
        return dict(self.settled()._sums)

    def means(self) -> dict[str, float]:
        means = {tag: total / weight for tag, (total, weight) in self.settled()._sums.items() if weight > 0}
        return {tag: math.sqrt(mean) if _is_root_mean_square(tag) else mean for tag, mean in means.items()}

    def __contains__(self, tag: str) -> bool:
        return tag in self._sums

    def _accumulate(self, tag: str, total: Any, weight: Any) -> None:
        old_total, old_weight = self._sums.get(tag, (0.0, 0.0))
        self._sums[tag] = (old_total + total, old_weight + weight)


def prefixed(prefix: str, figures: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{tag}": value for tag, value in figures.items()}

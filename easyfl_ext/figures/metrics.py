"""Figures that carry their weights, so that means are over samples however the work was cut."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from easyfl_ext.torch_internals import tree_map_tensors
from easyfl_ext.types import Tree

#: A figure or its weight. A tensor holds one number, which stays on its device until it is read.
Number = float | Tensor


def _is_root_mean_square(tag: str) -> bool:
    # After a figure's name comes a task's, and a table's column may be called rmse.
    first, *rest = tag.split("/")
    return first == "rmse" or (rest[:1] == ["rmse"] and first not in ("loss", "mae", "accuracy", "transference"))


class Metrics:
    """Weighted means by tag. A tag named `rmse` is pooled in squares, which keeps it exact.

    A figure that is no mean, such as F1 or AUC, is computed at the end from `tallies` or from what was `kept`.
    """

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Number, Number]] = {}
        self.tallies: dict[str, Tensor] = {}
        self.kept: dict[str, list[Any]] = {}
        #: The figures that have been computed from those two as they now stand, and why any has no value.
        self.computed: dict[str, float] = {}
        self.undefined: dict[str, str] = {}

    def add(self, tag: str, value: Number, weight: Number = 1.0) -> None:
        """Add the mean of `weight` samples. Tensors stay on their device until `means` or `settled`."""
        self._accumulate(tag, (value * value if _is_root_mean_square(tag) else value) * weight, weight)

    def tally(self, key: str, counts: Tensor) -> None:
        """Add to counts that sum over batches."""
        self.tallies[key] = self.tallies.get(key, 0) + counts
        self.computed, self.undefined = {}, {}

    def keep(self, key: str, batch: object) -> None:
        """Keep a batch's tensors. They are copied, as they may lie in a reused buffer or in a worker's mapped file."""
        self.kept.setdefault(key, []).append(tree_map_tensors(lambda part: part.detach().clone(), batch))
        self.computed, self.undefined = {}, {}

    def merge(self, other: "Metrics") -> None:
        for tag, (total, weight) in other._sums.items():
            self._accumulate(tag, total, weight)
        for key, counts in other.tallies.items():
            self.tally(key, counts)
        for key, batches in other.kept.items():
            for batch in batches:
                self.keep(key, batch)

    def discard(self, tag: str) -> None:
        self._sums.pop(tag, None)

    def settled(self) -> "Metrics":
        """Turn sums into plain numbers, and bring the rest to the CPU, in place."""
        self.sums()
        if self.tallies or self.kept:
            self.tallies, self.kept = tree_map_tensors(Tensor.cpu, (self.tallies, self.kept))
        return self

    def sums(self) -> dict[str, tuple[float, float]]:
        numbers = {tag: (float(total), float(weight)) for tag, (total, weight) in self._sums.items()}
        self._sums.update(numbers)
        return numbers

    def means(self) -> dict[str, float]:
        means = {tag: total / weight for tag, (total, weight) in self.sums().items() if weight > 0}
        return {tag: math.sqrt(mean) if _is_root_mean_square(tag) else mean for tag, mean in means.items()}

    def as_plain(self) -> Tree:
        return {"sums": self.settled().sums(), "tallies": self.tallies, "kept": self.kept}

    @classmethod
    def of_plain(cls, plain: Tree) -> "Metrics":
        metrics = cls()
        metrics._sums, metrics.tallies, metrics.kept = plain["sums"], plain["tallies"], plain["kept"]
        return metrics

    def __contains__(self, tag: str) -> bool:
        return tag in self._sums

    def _accumulate(self, tag: str, total: Number, weight: Number) -> None:
        old_total, old_weight = self._sums.get(tag, (0.0, 0.0))
        self._sums[tag] = (old_total + total, old_weight + weight)


def prefixed(prefix: str, figures: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{tag}": value for tag, value in figures.items()}

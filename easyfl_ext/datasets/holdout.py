"""Shares of clients' samples to hold out: by their label mix, by whole groups, or by time."""

from dataclasses import dataclass, replace

import numpy as np

from easyfl_ext.datasets.partition import apportion, group_positions


def kept_count(count: int, share: float) -> int:
    """How many of a client's samples a share leaves it: never none of some."""
    return min(count, max(1, round(count * share)))


def held_out_count(count: int, share: float) -> int:
    """How many of a client's samples a share holds out: at least one, but never its last."""
    return max(0, min(count - 1, max(1, round(count * share))))


def hold_out(
    rows: np.ndarray, share: float, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One client's rows as (kept, held out). Each class is within one sample of its share. `labels` is by row."""
    count = held_out_count(len(rows), share)
    held = np.zeros(len(rows), dtype=bool)
    if count:
        order = _shuffled_by_class(len(rows), None if labels is None else labels[rows], rng)
        held[order[(np.arange(count) * len(rows) + rng.integers(len(rows))) // count]] = True
    return rows[~held], rows[held]


@dataclass(frozen=True, eq=False)
class RowKeys:
    """By row, its group, such as a patient, and its time. With `folds`, the test rows are those of one `fold`."""

    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    folds: int | None = None
    fold: int = 0

    def select(self, rows: np.ndarray) -> "RowKeys":
        groups, times = (None if key is None else key[rows] for key in (self.groups, self.times))
        return replace(self, groups=groups, times=times)

    def units(self, rows: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's group, numbered from 0 as they come, and each group's highest label. `labels` is by row."""
        if self.groups is None:
            return np.arange(len(rows)), None if labels is None else labels[rows]
        _, firsts, sorted_units = np.unique(self.groups[rows], return_index=True, return_inverse=True)
        units = firsts.argsort().argsort()[sorted_units]
        return units, None if labels is None else _by_unit(np.maximum, labels[rows], units)

    def hold_out(
        self, rows: np.ndarray, share: float | None, labels: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """One client's rows as (kept, held out), with whole groups on either side. Without a `share`, the fold."""
        units, labels = self.units(rows, labels)
        count, folds = int(units.max(initial=-1)) + 1, self.folds or 1
        if count < 2:
            return rows, rows[:0]
        if self.times is not None:
            times = _by_unit(np.minimum, self.times[rows], units)
            # The first block of time is only ever trained on, and no fold trains on a later one.
            ends = [count * (self.fold + block) // (folds + 1) for block in (1, 2)]
            start, stop = _cuts(times, ends if share is None else [count - held_out_count(count, share), count])
            kept, held = times < start, (start <= times) & (times < stop)
        elif share is None:
            places = _shuffled_by_class(count, labels, rng).argsort()
            kept = ~(held := (places + rng.integers(folds)) % folds == self.fold)
        else:
            kept = ~(held := np.isin(np.arange(count), hold_out(np.arange(count), share, labels, rng)[1]))
        return rows[kept[units]], rows[held[units]]


def _by_unit(combine: np.ufunc, values: np.ndarray, units: np.ndarray) -> np.ndarray:
    order = units.argsort(kind="stable")
    return combine.reduceat(values[order], np.flatnonzero(np.diff(units[order], prepend=-1)))


def _cuts(times: np.ndarray, places: list[int]) -> list[float]:
    """For each place in the order of `times`, the nearest time that parts no equal ones and leaves an earlier one."""
    distinct, starts = np.unique(np.sort(times), return_index=True)
    if len(distinct) < 2:
        return [np.inf for _ in places]
    return [distinct[1 + np.abs(starts[1:] - place).argmin()] if place < len(times) else np.inf for place in places]


def _shuffled_by_class(count: int, labels: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(count)
    return order if labels is None else order[np.argsort(labels[order], kind="stable")]


def deal(
    count: int,
    labels: np.ndarray | None,
    client_sizes: np.ndarray,
    client_labels: np.ndarray | None,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Each client's positions in a pool of `count` samples, with each class shared as the clients' own samples are.

    `client_labels` lists the clients' labels, one client after another. Without labels, and for a class that no
    client has, the shares follow `client_sizes`.
    """
    clients = len(client_sizes)
    by_size = np.repeat(np.arange(clients), client_sizes)
    if labels is None or client_labels is None:
        labels, client_labels = np.zeros(count, dtype=np.int64), np.zeros(len(by_size), dtype=np.int64)
    values, classes = np.unique(np.concatenate([labels, client_labels]), return_inverse=True)
    pool_by_class = group_positions(classes[:count], len(values))
    clients_by_class = group_positions(classes[count:], len(values))
    owners = np.empty(count, dtype=np.int64)
    for positions, held in zip(pool_by_class, clients_by_class, strict=True):
        if len(positions):
            takers, weights = np.unique(by_size[held] if len(held) else by_size, return_counts=True)
            # A new order for each class, or rounding would favour the same clients every time.
            order = rng.permutation(len(takers))
            owners[rng.permutation(positions)] = np.repeat(takers[order], apportion(len(positions), weights[order]))
    return group_positions(owners, clients)

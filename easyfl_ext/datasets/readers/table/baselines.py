"""The test figures of predictors that use no feature: the mean of all training rows, and of the client's own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.readers.table.losses import is_present
from easyfl_ext.datasets.readers.table.preprocessing import Encoding, Scale

OVERALL, BY_CLIENT = "overall mean", "this client's mean"
Figures = dict[str, float]


class _Known(NamedTuple):
    """A split's rows that have the target: their values, and their clients by number."""

    values: np.ndarray
    clients: NDArray[np.int64]


def baselines(
    train: IndexedDataset,
    test: IndexedDataset,
    targets: Mapping[str, tuple[Tensor, Encoding]],
    weights: Mapping[str, float],
) -> dict[str, Figures]:
    """Means over test rows, under the tags of a run's figures. `targets` and `weights` are by task."""
    numbers = {cid: number for number, cid in enumerate(train.users)}
    splits = [_rows_and_clients(split, numbers) for split in (train, test)]
    result: dict[str, Figures] = {OVERALL: {"loss": 0.0}, BY_CLIENT: {"loss": 0.0}}
    for task, (target, encoding) in targets.items():
        values, present = target.numpy(), is_present(target).numpy()
        fitted, tested = (_Known(values[rows[present[rows]]], clients[present[rows]]) for rows, clients in splits)
        if not len(tested.values):
            continue
        if isinstance(encoding, Scale):
            pair = _means(fitted, tested, len(numbers), encoding.unit)
        else:
            pair = _frequencies(fitted, tested, len(numbers), encoding.width)
        for total, figures in zip(result.values(), pair, strict=True):
            total["loss"] += weights.get(task, 1.0) * figures["loss"]
            total.update({f"{tag}/{task}" if task else tag: value for tag, value in figures.items()})
    return result


def _rows_and_clients(split: IndexedDataset, numbers: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    rows = [held.numpy() for held in split.rows.values()]
    return np.concatenate(rows), np.repeat([numbers[cid] for cid in split.rows], [len(held) for held in rows])


def _means(train: _Known, test: _Known, clients: int, unit: float) -> list[Figures]:
    """A client with no value of its own takes the overall mean."""
    overall = train.values.mean(dtype=np.float64)
    counts, sums = np.bincount(train.clients, minlength=clients), np.bincount(train.clients, train.values, clients)
    own = np.where(counts > 0, sums / np.maximum(counts, 1), overall)
    pair = []
    for guess in (overall, own[test.clients]):
        errors = test.values.astype(np.float64) - guess
        loss = float(np.square(errors).mean())
        pair.append({"loss": loss, "rmse": loss**0.5 * unit, "mae": float(np.abs(errors).mean()) * unit})
    return pair


def _frequencies(train: _Known, test: _Known, clients: int, classes: int) -> list[Figures]:
    """The most frequent class. For the loss, frequencies are smoothed, as a class never seen would make it infinite."""
    prior = (np.bincount(train.values, minlength=classes) + 1) / (len(train.values) + classes)
    # Only the pairs that occur are counted: a table of clients by classes could be huge.
    pairs, counts = np.unique(train.clients * classes + train.values, return_counts=True)
    owners, labels = np.divmod(pairs, classes)
    best_first = np.lexsort((-prior[labels], -counts, owners))
    voters, firsts = np.unique(owners[best_first], return_index=True)
    favourite = np.full(clients, prior.argmax())
    favourite[voters] = labels[best_first[firsts]]
    wanted = test.clients * classes + test.values
    places = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    seen = np.where(pairs[places] == wanted, counts[places], 0)
    own = (seen + prior[test.values]) / (np.bincount(train.clients, minlength=clients)[test.clients] + 1)
    return [
        {"loss": float(-np.log(chance).mean()), "accuracy": float((guess == test.values).mean()) * 100}
        for chance, guess in ((prior[test.values], prior.argmax()), (own, favourite[test.clients]))
    ]

"""Shares of clients' samples that follow their label mix."""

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
        order = rng.permutation(len(rows))
        if labels is not None:
            order = order[np.argsort(labels[rows[order]], kind="stable")]
        held[order[(np.arange(count) * len(rows) + rng.integers(len(rows))) // count]] = True
    return rows[~held], rows[held]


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

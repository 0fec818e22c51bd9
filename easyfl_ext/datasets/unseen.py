"""`data.unseen_clients`: whole clients that a run leaves out, to see how its model does at a new one."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch
from omegaconf import DictConfig, ListConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset, as_indexed
from easyfl_ext.datasets.holdout import held_out_count
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.seeding import numpy_generator

KEY = "data.unseen_clients"
Split = TypeVar("Split", bound=FederatedDataset | None)


def is_asked_for(conf: DictConfig) -> bool:
    return conf.data.get("unseen_clients") not in (None, [])


def _chosen(given: object, clients: Sequence[str], seed: int) -> list[str]:
    """The clients that the key names, or its share of them, in the data's order."""
    if isinstance(given, ListConfig):
        named = set(map(str, given))
    elif str(given) not in clients and (share := _share(given)):
        places = numpy_generator(seed, KEY).permutation(len(clients))[: held_out_count(len(clients), share) or 1]
        named = {clients[place] for place in places}
    else:
        named = {str(given)}
    if unknown := sorted(named.difference(clients)):
        raise ConfigError(
            f"{KEY} takes clients' ids, or a share between 0 and 1, and there is no client '{unknown[0]}'. "
            f"{suggest(unknown[0], clients)}"
        )
    if len(named) == len(clients):
        raise ConfigError(f"{KEY} leaves no client to train. Name fewer.")
    return [cid for cid in clients if cid in named]


def _share(given: object) -> float | None:
    with suppress(ValueError):
        return share if 0 < (share := float(str(given))) < 1 else None
    return None


def set_aside(data: DataBundle, partition: Partition | None, conf: DictConfig, adapts: bool) -> DataBundle:
    """The bundle with the unseen clients' samples in `unseen_test` and `unseen_train`.

    All of their rows are tested, unless the data has test rows of its own, or a client `adapts` on the others.
    """
    # The partition's seed, so that runs which share a partition file leave out the same clients.
    unseen = _chosen(conf.data.unseen_clients, data.train.users, partition.seed if partition else conf.seed)
    has_own_test = data.client_test is not None and (partition is None or partition.client_test is None)
    if partition and partition.dealt_test and partition.simulated:
        data = replace(data, test=data.client_test)
    elif partition and partition.dealt_test:
        # A share of a pooled test set shows nothing of how a real client's data differs.
        has_own_test = False
    train = _only(data.train, unseen)
    test, val = (_only(split, unseen) if split and split.users else None for split in (data.client_test, data.val))
    if not (has_own_test or adapts):
        parts = [part for part in (train, test, val) if part and part.pool is train.pool]
        rows = {cid: torch.cat([part.rows[cid] for part in parts if cid in part.rows]) for cid in unseen}
        test = IndexedDataset(train.pool, rows)
    if test is None or not test.rows or not test.size():
        raise ConfigError(f"The clients in {KEY} have no test samples. Set data.train_test_split, or name others.")

    def rest(split: Split) -> Split | IndexedDataset:
        # The clients of a test set may be no run's, even where the ids are the same.
        if split is None or not getattr(split, "has_own_clients", True) or not any(map(split.has_client, unseen)):
            return split
        if not (seen := [cid for cid in split.users if cid not in train.rows]):
            raise ConfigError(f"The clients in {KEY} hold all of the test or validation samples. Name others.")
        return _only(split, seen)

    client_test = rest(data.client_test)
    return replace(
        data,
        train=rest(data.train),
        test=client_test if data.test is data.client_test else rest(data.test),
        val=rest(data.val),
        client_test=client_test,
        unseen_train=train if adapts else None,
        unseen_test=test,
    )


def finish_division(data: DataBundle) -> DataBundle:
    """Run `after_division`. The unseen clients' samples go through it as held-out ones, so they enter no scale."""
    if (finish := data.after_division) is None:
        return data
    finished = finish(data := replace(data, after_division=None))
    if data.unseen_test is None:
        return finished
    unseen = finish(replace(data, test=data.unseen_test, client_test=data.unseen_test, val=data.unseen_train))
    return replace(finished, unseen_train=unseen.val, unseen_test=unseen.client_test)


def _only(data: FederatedDataset, cids: Collection[str]) -> IndexedDataset:
    kept = as_indexed(data, KEY)
    rows = {cid: kept.rows[cid] for cid in cids if cid in kept.rows}
    IndexedDataset.__init__(kept, kept.pool, rows, kept.augment)
    return kept

"""From a data set as it was built to the clients, and their held-out sets, that the config asks for."""

import copy
import hashlib
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.holdout import RowKeys, deal, kept_count
from easyfl_ext.datasets.memory import check_rows
from easyfl_ext.datasets.partition import (
    DEFAULT_NUM_OF_CLIENTS,
    SPLIT_TYPES,
    Split,
    client_id,
    group_positions,
    partition,
)
from easyfl_ext.datasets.partition_file import Partition, Rows
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.seeding import numpy_generator, seeded

logger = logging.getLogger(__name__)


def arrange(
    bundle: DataBundle, conf: DictConfig, needs_client_test: bool, partition_file: Path | None = None
) -> tuple[DataBundle, Partition | None]:
    """The bundle that a run uses, and the partition that repeats it: None where no row changed hands.

    `partition_file`, or else `data.partition_file`, takes the place of every key that divides the data.
    """
    file = partition_file or conf.data.partition_file
    if not isinstance(bundle.train, IndexedDataset):
        if file:
            raise ConfigError("This data set divides itself, so no partition file applies. Unset data.partition_file.")
        return _with_matching_test(bundle), None
    train = _Pool(bundle.train)
    if not len(train.rows):
        raise DataError("The training data has no samples.")
    if file:
        plan = Partition.load(file)
        _check_fit(plan, train, file)
        # The clients' order decides who is selected, and a tool that formats JSON may have changed it.
        plan = plan.in_order(sorted(plan.train) if plan.simulated else list(train.own))
        _warn_of_overruled_keys(plan, bundle, conf.data)
    else:
        plan = _draw(train, bundle, conf)
    arranged = _apply(plan, train, bundle)
    if arranged.test is not None and arranged.client_test is None and (needs_client_test or plan.dealt_test):
        test = _Pool(arranged.test)
        if plan.dealt_test is None:
            plan = replace(plan, dealt_test=_deal(test, train, plan), test_size=test.size, test_digest=test.digest)
        else:
            _check_same_pool(plan.test_size, plan.test_digest, test, "test", file)
        arranged.client_test = test.divided(plan.dealt_test or {})
    is_untouched = arranged.train is bundle.train and not (plan.client_test or plan.val or plan.dealt_test)
    return arranged, None if is_untouched else plan


class _Pool:
    """A data set as one pool of samples, with the rows that are in use and those of its own clients."""

    def __init__(self, data: FederatedDataset) -> None:
        self.data = data
        self.samples = data.pool if isinstance(data, IndexedDataset) else data.samples(None)
        self.size = len(self.samples)
        check_rows(self.size)
        self.own: Rows = {}
        if isinstance(data, IndexedDataset) and data.has_own_clients:
            self.own = {cid: rows.cpu().numpy() for cid, rows in data.rows.items()}
        self.rows = _joined(self.own) if self.own else np.arange(self.size)

    @cached_property
    def labels(self) -> np.ndarray | None:
        # Reading a lazy data set may run its random transforms.
        with seeded("labels"):
            labels = self.samples.labels()
        return None if labels is None else labels.numpy()

    @property
    def digest(self) -> str:
        if not self.samples.labels_are_cheap() or self.labels is None:
            return ""
        return hashlib.blake2b(self.labels.astype("<i8").tobytes(), digest_size=8).hexdigest()

    def divided(self, rows: Rows, augmented: bool = False) -> IndexedDataset:
        """The pool with other clients. A copy, so that a subclass keeps its methods."""
        data = copy.copy(self.data) if isinstance(self.data, IndexedDataset) else IndexedDataset(self.samples)
        tensors = {cid: torch.from_numpy(held) for cid, held in rows.items()}
        IndexedDataset.__init__(data, self.samples, tensors, self.data.augment if augmented else None)
        return data


def _joined(rows: Rows) -> np.ndarray:
    return np.concatenate(list(rows.values()))


def _draw(train: _Pool, bundle: DataBundle, conf: DictConfig) -> Partition:
    data, seed, keys = conf.data, conf.seed, bundle.row_keys
    if data.split_type not in (None, "niid", *SPLIT_TYPES, getattr(train.data, "own_split_type", None)):
        raise ConfigError(f"This data has no data.split_type={data.split_type}. Use one of {', '.join(SPLIT_TYPES)}.")
    simulated = not train.own or data.split_type in SPLIT_TYPES
    rows = _simulate(train, keys, data, seed) if simulated else dict(train.own)
    if simulated and train.own:
        logger.warning(
            "data.split_type=%s pools the data's own %d clients and deals their samples to %d new ones. "
            "Unset it to keep them.",
            *(data.split_type, len(train.own), len(rows)),
        )
    if not simulated and data.num_of_clients not in (None, len(rows)):
        logger.warning(
            "The data keeps its own %d clients. To get data.num_of_clients=%d, set data.split_type to one of %s.",
            *(len(rows), data.num_of_clients, ", ".join(SPLIT_TYPES)),
        )
    if data.data_amount < 1:
        for cid, held in rows.items():
            order = numpy_generator(seed, cid, "data_amount").permutation(len(held))
            rows[cid] = held[np.sort(order[: kept_count(len(held), data.data_amount)])]
    plan = Partition(rows, seed, simulated, train.size, train.digest)
    if keys.folds:
        plan.train, plan.client_test = _hold_out(plan.train, None, train, keys, seed, "folds")
    elif data.train_test_split not in (None, 1) and (bundle.client_test is None or simulated):
        share = 1 - data.train_test_split
        plan.train, plan.client_test = _hold_out(plan.train, share, train, keys, seed, "train_test_split")
    if data.validation_split > 0 and bundle.val is None:
        plan.train, plan.val = _hold_out(plan.train, data.validation_split, train, keys, seed, "validation_split")
    return plan


def _simulate(train: _Pool, keys: RowKeys, data: DictConfig, seed: int) -> Rows:
    if data.split_type == "niid":
        raise ConfigError(
            "data.split_type=niid keeps the data's own clients, and this data has none. "
            "Use dir or class for skewed labels, quantity for unequal sizes, or iid."
        )
    clients = data.num_of_clients or getattr(train.data, "default_num_of_clients", DEFAULT_NUM_OF_CLIENTS)
    split = Split(data.split_type or "iid", clients, data.alpha, data.class_per_client, data.min_size)
    units, labels = keys.units(train.rows, train.labels if split.needs_labels else None)
    shares = partition(split, int(units.max()) + 1, labels, seed)
    if keys.groups is not None:
        members = group_positions(units, int(units.max()) + 1)
        shares = [np.sort(np.concatenate([share[:0], *(members[unit] for unit in share)])) for share in shares]
    return {client_id(index): train.rows[share] for index, share in enumerate(shares)}


def _hold_out(rows: Rows, share: float | None, train: _Pool, keys: RowKeys, seed: int, key: str) -> tuple[Rows, Rows]:
    kept, held = {}, {}
    for cid in rows:
        kept[cid], held[cid] = keys.hold_out(rows[cid], share, train.labels, numpy_generator(seed, cid, key))
    if not len(_joined(held)):
        units = "different times" if keys.times is not None else "samples" if keys.groups is None else "groups"
        raise DataError(
            f"No client has {'two' if share else 'enough'} {units}, so data.{key} can hold none out. "
            "Unset it, or use fewer clients."
        )
    return kept, held


def _deal(test: _Pool, train: _Pool, plan: Partition) -> Rows:
    sizes = np.array([len(rows) for rows in plan.train.values()])
    labels = client_labels = None
    if train.labels is not None and test.labels is not None:
        labels, client_labels = test.labels[test.rows], train.labels[_joined(plan.train)]
    # The partition's seed, not the run's: all runs that share a partition file get the same test sets.
    shares = deal(len(test.rows), labels, sizes, client_labels, numpy_generator(plan.seed, "deal"))
    return {cid: test.rows[share] for cid, share in zip(plan.train, shares, strict=True)}


def _apply(plan: Partition, train: _Pool, bundle: DataBundle) -> DataBundle:
    arranged = replace(bundle)
    if plan.simulated or any(not np.array_equal(rows, train.own[cid]) for cid, rows in plan.train.items()):
        arranged.train = train.divided(plan.train, augmented=True)
    if plan.val is not None:
        arranged.val = train.divided(plan.val)
    elif isinstance(val := bundle.val, IndexedDataset) and val.users and (plan.simulated or not val.has_own_clients):
        # Its clients are not the run's, even where the ids are the same.
        arranged.val = IndexedDataset(val.samples(None))
    if plan.client_test is not None:
        arranged.client_test = train.divided(plan.client_test)
    elif plan.simulated:
        arranged.client_test = None
    if arranged.test is None:
        arranged.test = bundle.client_test if arranged.client_test is None else arranged.client_test
    return arranged if plan.simulated else _with_matching_test(arranged)


def _with_matching_test(bundle: DataBundle) -> DataBundle:
    """The bundle with `test` as the clients' too, if it has their ids. A client that it lacks gets no samples."""
    train, test = bundle.train, bundle.test
    if bundle.client_test is not None or test is None or not getattr(test, "has_own_clients", True):
        return bundle
    if not isinstance(train, IndexedDataset):
        return replace(bundle, client_test=test) if len(train.users) and test.has_client(train.users[0]) else bundle
    known = [test.has_client(cid) for cid in train.users]
    if all(known):
        return replace(bundle, client_test=test)
    if any(known) and isinstance(test, IndexedDataset):
        pool, nothing = _Pool(test), np.empty(0, dtype=np.int64)
        return replace(bundle, client_test=pool.divided({cid: pool.own.get(cid, nothing) for cid in train.users}))
    return bundle


def _check_same_pool(size: int, digest: str, pool: _Pool, name: str, file: str | Path) -> None:
    if size != pool.size:
        raise _misfit(file, f"it divides {size:,} {name} samples, and the data has {pool.size:,}")
    if digest and pool.digest and digest != pool.digest:
        raise _misfit(file, f"it was made for {name} samples with other labels, or in another order")


def _check_fit(plan: Partition, train: _Pool, file: str | Path) -> None:
    _check_same_pool(plan.train_size, plan.train_digest, train, "training", file)
    parts = [part for part in (plan.train, plan.client_test, plan.val) if part is not None]
    uses = np.bincount(np.concatenate([_joined(part) for part in parts]), minlength=train.size)
    overused = np.flatnonzero(uses > np.bincount(train.rows, minlength=train.size))
    if len(overused):
        raise _misfit(file, f"it uses row {overused[0]} more often than the data does")
    if not len(_joined(plan.train)):
        raise _misfit(file, "it gives no client a training sample")
    if plan.simulated:
        return
    if set(plan.train) != set(train.own):
        raise _misfit(file, f"only one of them has a client {min(set(plan.train) ^ set(train.own))!r}")
    for cid, own in train.own.items():
        if not np.isin(np.concatenate([part[cid] for part in parts]), own).all():
            raise _misfit(file, f"it gives client {cid!r} samples of another")


def _misfit(file: str | Path, reason: str) -> DataError:
    return DataError(
        f"The partition in {file} does not fit this data: {reason}. "
        "Use the data that it was made for, or unset data.partition_file."
    )


def _warn_of_overruled_keys(plan: Partition, bundle: DataBundle, data: DictConfig) -> None:
    overruled = {
        "num_of_clients": plan.simulated and data.num_of_clients not in (None, len(plan.train)),
        "train_test_split": (data.train_test_split or 1) < 1
        and plan.client_test is None
        and bundle.client_test is None,
        "validation_split": data.validation_split and plan.val is None and bundle.val is None,
    }
    for key in filter(overruled.get, overruled):
        logger.warning("data.%s=%s is ignored: the partition file divides the data.", key, data[key])

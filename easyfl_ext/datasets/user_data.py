"""A user's own data, in the classes that EasyFL has for it."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from types import EllipsisType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset

from easyfl_ext.datasets import hugging_face
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.collation import CollateFunction, Collation
from easyfl_ext.datasets.conversion import Process, join_samples, to_samples
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset, check_client_ids, consecutive_rows
from easyfl_ext.datasets.memory import allowed_memory, check_rows
from easyfl_ext.datasets.partition import DEFAULT_NUM_OF_CLIENTS, Split, apportion, client_id, partition
from easyfl_ext.datasets.samples import Samples, TorchSamples, Transform
from easyfl_ext.easyfl.arrays import ArraySamples, transformed
from easyfl_ext.easyfl.own_loader import in_fixed_order, with_samples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.registry import WithCollation
from easyfl_ext.seeding import numpy_generator, preserved_streams
from easyfl_ext.tasks.nested import Key, entries, held_tensors, is_movable
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
#: An iterable data set without a length is taken for endless beyond so many samples.
MOST_STREAMED = 1_000_000
#: An item that differs in each of so many samples is their index, and no class.
_INDEX_SAMPLES = 256


class FederatedTensorDataset(IndexedDataset):
    """Data in memory: by client, {"cid": {"x": ..., "y": ...}}, or pooled, {"x": ..., "y": ...}.

    A run divides pooled data by its config, unless an argument from `num_of_clients` on divides it here.

    Args:
        data: either form. `y` may be a dict, task -> target.
        transform: runs on each input as it is read. As in EasyFL it gets tensors, but numpy arrays if `process_x` is
            None or returns no tensor.
        target_transform: runs on each target as it is read.
        process_x: runs once, on all of a client's inputs.
        process_y: runs once, on all of a client's targets.
        simulated: EasyFL's, and not read, since the form of `data` tells.
        do_simulate: False keeps pooled data pooled.
        num_of_clients: how many clients to divide pooled data among.
        simulation_method: iid, dir, class or quantity, as in `data.split_type`.
        weights: the clients form that many equal groups, which hold these shares of the data.
        alpha: as `data.alpha`.
        min_size: as `data.min_size`.
        class_per_client: as `data.class_per_client`.
    """

    def __init__(
        self,
        data: Mapping[Any, object],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        process_x: Process | EllipsisType = ...,
        process_y: Process = None,
        simulated: bool = False,
        do_simulate: bool = True,
        num_of_clients: int | None = None,
        simulation_method: str | None = None,
        weights: Sequence[float] | None = None,
        alpha: float | None = None,
        min_size: int | None = None,
        class_per_client: int | None = None,
    ) -> None:
        if not isinstance(data, Mapping) or not data:
            raise DataError('Give the data as {"x": inputs, "y": targets}, or as a dict of such by client id.')
        rows: dict[str, Tensor] = {}
        are_arrays, own_process = process_x is None, None if process_x is ... else process_x

        def process(x: object) -> object:
            nonlocal are_arrays
            x = cast(Callable[[object], object], own_process)(x)
            are_arrays = isinstance(x, np.ndarray)
            return x

        process_x = own_process and process
        if _is_by_client(data):
            parts = {
                f"client {cid!r}": to_samples(part, f"client {cid!r}", process_x, process_y)
                for cid, part in data.items()
            }
            self._tensors = join_samples(parts)
            rows = consecutive_rows(dict(zip(data, map(len, parts.values()), strict=True)))
        else:
            self._tensors = to_samples(data, "the data", process_x, process_y)
        if are_arrays:
            self._tensors = ArraySamples(self._tensors.x, self._tensors.y)
        if target_transform and isinstance(self._tensors.y, dict):
            raise DataError("target_transform takes one target, and y is a dict of tasks. Use process_y instead.")
        pool: Samples = self._tensors
        if transform or target_transform:
            pool = transformed(pool, transform, target_transform)
        arguments = num_of_clients, simulation_method, weights, alpha, min_size, class_per_client
        is_stand_in = not rows and all(argument is None for argument in arguments)
        if not rows and do_simulate:
            rows = _simulate(pool, *arguments)
        super().__init__(pool, rows)
        self.has_own_clients = bool(rows) and not is_stand_in

    @property
    def data(self) -> Tree:
        """A copy of the tensors before any transform: by client, or as {"x":, "y":} where there are no clients."""

        def as_dict(rows: Tensor) -> Tree:
            return dict(zip("xy", self._tensors.fetch(rows), strict=True))

        return {cid: as_dict(rows) for cid, rows in self.rows.items()} or as_dict(torch.arange(len(self.pool)))


class FederatedTorchDataset(IndexedDataset):
    """Torch `Dataset`s, read lazily.

    Args:
        data: a dict of them by client, or one with no clients. An iterable one is read once.
        users: picks the clients and their order.
        target: the target's index or key in a sample that is no pair (x, y).
        collate_fn: joins a list of samples into a batch, where stacking them does not.
    """

    def __init__(
        self,
        data: object,
        users: Iterable[object] | None = None,
        target: Key | None = None,
        collate_fn: CollateFunction | None = None,
    ) -> None:
        self.data, collation = data, Collation(collate_fn, target)
        if not isinstance(data, Mapping):
            super().__init__(TorchSamples(_indexable(data), collation))
            return
        keys = {str(cid): cid for cid in data}
        chosen = [
            cid if cid in data else keys.get(str(cid), cid) for cid in in_fixed_order(data if users is None else users)
        ]
        if not chosen:
            raise DataError("There are no clients. Give a dict of Datasets by client id, and users that name some.")
        for cid in chosen:
            if cid not in data:
                raise DataError(f"users names {cid!r}, which has no data. The clients begin with {list(keys)[:5]}.")
        parts = {cid: TorchSamples(_indexable(data[cid])).dataset for cid in chosen}
        rows = consecutive_rows({cid: len(part) for cid, part in parts.items()})
        super().__init__(TorchSamples(ConcatDataset(parts.values()), collation), rows)


def as_bundle(value: object) -> DataBundle:
    """What a user registered, a `DataBundle` or (train, test[, val]), as a bundle of federated data sets."""
    collation = Collation()
    if isinstance(value, WithCollation):
        collation, value = Collation(value.collate_fn, value.target), value.data
    value = (value,) if hugging_face.holds_splits(value) else value
    if not isinstance(value, DataBundle):
        if not isinstance(value, tuple | list) or not 1 <= len(value) <= 3:
            raise DataError(
                f"A data set must be a DataBundle, (train, test) or (train, test, val), not this "
                f"{type(value).__name__}. Without test data give (train, None)."
            )
        value = DataBundle(*value)
    if value.train is None:
        raise DataError("The data set has no training data. Give it first: (train, test).")
    if not predates(3):
        value, collation = hugging_face.unpacked(value, collation)
    given = {name: getattr(value, name) for name in ("train", "test", "val", "client_test")}
    splits: Tree = {name: _as_federated(data, name, collation) for name, data in given.items() if data is not None}
    for data in () if predates(3) else splits.values():
        if isinstance(data, FederatedTensorDataset | FederatedTorchDataset):
            check_client_ids(data.users, 'Give each split apart, as in register_dataset(data["train"], data["test"])')
        if isinstance(data, IndexedDataset) and isinstance(data.pool, TorchSamples):
            data.pool.complete_tasks(data.rows.values())
    if collation != Collation() and not any(isinstance(data, FederatedTorchDataset) for data in splits.values()):
        raise DataError(
            "target and collate_fn are for a torch Dataset's samples, and this data has its x and y already. "
            "Leave them out."
        )
    return value if all(data is given[name] for name, data in splits.items()) else replace(value, **splits)


def find_target(data: FederatedDataset) -> Key | None:
    """The target's index or key in a user's samples, with a word in the log where the user has not stated it."""
    pool = getattr(data, "pool", None)
    if not isinstance(pool, TorchSamples) or not len(pool):
        return None
    with preserved_streams():
        batch = pool.collation.join([pool.dataset[0]] * 2)
    key, stated = pool.collation.key_in(batch), pool.collation.target
    if stated is None and key is not None:
        logger.info("The target is taken to be %r. register_dataset(..., target=KEY) names another.", key)
    elif stated is None and isinstance(batch, tuple | list) and len(batch) > 2:
        logger.warning(
            "A sample has %d items. Item 0 is taken as the input and item 1 as the target; only your own code sees the "
            "rest. register_dataset(..., target=INDEX) states which is the target, and gives the model all others.",
            len(batch),
        )
    return key


def check_target_is_clear(data: FederatedDataset) -> None:
    """Refuse samples (x, a, b) in which b could be the target as well as a. An index or a name could not."""
    pool = getattr(data, "pool", None)
    if not isinstance(pool, TorchSamples) or pool.collation.target is not None:
        return
    with preserved_streams():
        if len(pool.fetch(torch.zeros(2, dtype=torch.long))) == 2:
            return
        # Each client's Dataset counts from 0 again, so the largest is looked at alone.
        ends = pool.dataset.cumulative_sizes if isinstance(pool.dataset, ConcatDataset) else [len(pool)]
        rows = max(map(range, [0, *ends], ends), key=len)[:_INDEX_SAMPLES]
        batches = [batch for _, batch in pool.scan(torch.tensor(rows), 32)]
    for place in range(2, len(batches[0])):
        items = [tensor.flatten() for batch in batches for tensor in held_tensors(batch[place])]
        if not items:
            continue
        values = torch.cat(items)
        if values.is_floating_point() or len(values.unique()) < len(values):
            raise DataError(
                f"A sample has {len(batches[0])} items, and item 1 or item {place} could be its target. Say which, as "
                "in register_dataset(..., target=1). The model is given the others, as far as it has parameters."
            )


def _as_federated(data: object, name: str, collation: Collation) -> FederatedDataset:
    if isinstance(data, FederatedTorchDataset) and collation != Collation():
        data, pool = copy.copy(data), cast(TorchSamples, data.pool)
        target = pool.collation.target if collation.target is None else collation.target
        data.pool = TorchSamples(pool.dataset, Collation(collation.function or pool.collation.function, target))
    if isinstance(data, FederatedDataset):
        return with_samples(data)
    if isinstance(data, Mapping) and collation.function and data:
        data = {cid: _paired(part) for cid, part in data.items()} if _is_by_client(data) else _paired(data)
    is_by_client = isinstance(data, Mapping) and bool(data) and all(_is_dataset(part) for part in data.values())
    if not isinstance(data, Mapping) or (not {"x", "y"} & set(data) and (is_by_client or collation.function)):
        return FederatedTorchDataset(data, target=collation.target, collate_fn=collation.function)
    try:
        return FederatedTensorDataset(data, do_simulate=False)
    except DataError as error:
        raise DataError(f"In the {name} data: {error}") from None


def _paired(data: object) -> object:
    """{"x": ..., "y": ...} as the samples that a `collate_fn` is given."""
    if not isinstance(data, Mapping) or set(data) != {"x", "y"}:
        return data
    x, y = data["x"], data["y"]
    targets = (
        [dict(zip(y, row, strict=True)) for row in zip(*y.values(), strict=False)] if isinstance(y, Mapping) else y
    )
    if len(x) != len(targets):
        raise DataError(f"x has {len(x):,} samples, but y has {len(targets):,}. Give one for each.")
    return list(zip(x, targets, strict=True))


def _is_dataset(data: object) -> bool:
    if isinstance(data, list | tuple):
        return all(isinstance(item, tuple | Mapping) or (is_movable(item) and entries(item)) for item in data[:1])
    is_readable = hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    return is_readable and not isinstance(data, Mapping | str) and not hasattr(data, "__array__")


def _is_by_client(data: Mapping[Any, object]) -> bool:
    """Whether the keys are client ids. Clients may be called "x" and "y", and a dict under "y" may hold tasks."""
    if "x" in data:
        return isinstance(data["x"], Mapping) and "x" in data["x"]
    return any(isinstance(part, Mapping) and (key != "y" or "x" in part) for key, part in data.items())


def _indexable(data: object) -> object:
    if isinstance(data, DataLoader):
        raise DataError(
            "A run makes its own loaders. Give the Dataset, loader.dataset, in place of the DataLoader, "
            "and any collate_fn to register_dataset."
        )
    is_pair_of_arrays = isinstance(data, tuple) and all(hasattr(part, "__array__") for part in data)
    if is_pair_of_arrays or isinstance(data, Tensor | np.ndarray | Mapping | str):
        raise DataError(
            f'A {type(data).__name__} is not a Dataset of (x, y) pairs. Give arrays as {{"x": inputs, "y": targets}}, '
            "to FederatedTensorDataset or to register_dataset."
        )
    has_rows = getattr(type(data), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    if not isinstance(data, Iterable) or (has_rows and hasattr(data, "__len__")):
        return data
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise DataError(f"A {type(data).__name__} cannot be indexed, and can be read only once. Give list(samples).")
    return _read_stream(data)


def _read_stream(stream: Iterable[object]) -> list[object]:
    """Clients shuffle, resume and run in any process, so their samples need rows."""
    samples, room = list[object](), allowed_memory() // 2
    length = len(stream) if isinstance(stream, Sized) else None
    check_rows(length or 0)
    for sample in itertools.islice(stream, length):
        samples.append(sample)
        room -= sum(tensor.nbytes for tensor in held_tensors(sample))
        if room < 0 or (length is None and len(samples) > MOST_STREAMED):
            raise DataError(
                f"An iterable data set is read into memory, and this {type(stream).__name__} has not ended after "
                f"{len(samples):,} samples. Give it an end, or a __len__; or give a Dataset with __getitem__."
            )
    return samples


def _simulate(
    pool: Samples,
    clients: int | None,
    method: str | None,
    weights: Sequence[float] | None,
    alpha: float | None,
    min_size: int | None,
    class_per_client: int | None,
) -> dict[str, Tensor]:
    shares = np.asarray([1.0] if weights is None else weights, dtype=np.float64)
    if clients is None:
        clients = DEFAULT_NUM_OF_CLIENTS if len(shares) and DEFAULT_NUM_OF_CLIENTS % len(shares) == 0 else len(shares)
    if not len(shares) or not (np.isfinite(shares) & (shares > 0)).all() or clients % len(shares):
        raise ConfigError(f"weights must be above 0, and their number must divide num_of_clients ({clients}).")
    split = Split(
        method or "iid",
        clients // len(shares),
        0.5 if alpha is None else alpha,
        1 if class_per_client is None else class_per_client,
    )
    labels = pool.labels() if split.needs_labels else None
    order = numpy_generator("weights").permutation(len(pool))
    rows = []
    for index, group in enumerate(np.split(order, np.cumsum(apportion(len(pool), shares))[:-1])):
        least = min(split.min_size, len(group) // split.num_of_clients) if min_size is None else min_size
        group_labels = None if labels is None else labels.numpy()[group]
        for share in partition(replace(split, min_size=least), len(group), group_labels, seed=index):
            rows.append(torch.from_numpy(np.sort(group[share])))
    return {client_id(index): held for index, held in enumerate(rows)}

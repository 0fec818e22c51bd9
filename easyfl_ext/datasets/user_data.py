"""A user's own data, in the classes that EasyFL has for it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.conversion import Process, join_samples, to_samples
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset, consecutive_rows
from easyfl_ext.datasets.partition import DEFAULT_NUM_OF_CLIENTS, Split, apportion, client_id, partition
from easyfl_ext.datasets.samples import Samples, TorchSamples, TransformedSamples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.registry import WithTarget
from easyfl_ext.seeding import numpy_generator, preserved_streams
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)


class FederatedTensorDataset(IndexedDataset):
    """Data in memory: by client, {"cid": {"x": ..., "y": ...}}, or pooled, {"x": ..., "y": ...}.

    The form of `data` tells which, whatever `simulated` says. `y` may be a dict, task -> target. `process_x` and
    `process_y` run once, on a client's whole data; `transform` and `target_transform` on each sample as it is read.

    A run divides pooled data by its config, unless an argument from `num_of_clients` on divides it here. With
    `weights` the clients form that many equal groups, which hold those shares of the data. `do_simulate=False`
    keeps the data pooled.
    """

    def __init__(
        self,
        data: Mapping[Any, Any],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        process_x: Process = None,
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
        if _is_by_client(data):
            parts = {
                f"client {cid!r}": to_samples(part, f"client {cid!r}", process_x, process_y)
                for cid, part in data.items()
            }
            self._tensors = join_samples(parts)
            rows = consecutive_rows(dict(zip(data, map(len, parts.values()), strict=True)))
        else:
            self._tensors = to_samples(data, "the data", process_x, process_y)
        if target_transform and isinstance(self._tensors.y, dict):
            raise DataError("target_transform takes one target, and y is a dict of tasks. Use process_y instead.")
        pool: Samples = self._tensors
        if transform or target_transform:
            pool = TransformedSamples(pool, transform, target_transform)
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
    """Torch `Dataset`s of (x, y) pairs, read lazily: a dict of them by client, or one with no clients.

    `users` picks the clients and their order. `target` is the index or key of y in samples that are no such pair.
    """

    def __init__(self, data: Any, users: Iterable[Any] | None = None, target: int | str | None = None) -> None:
        self.data, self.target = data, target
        if not isinstance(data, Mapping):
            super().__init__(_torch_samples(data, target))
            return
        keys = {str(cid): cid for cid in data}
        chosen = list(data) if users is None else [cid if cid in data else keys.get(str(cid), cid) for cid in users]
        if not chosen:
            raise DataError("There are no clients. Give a dict of Datasets by client id, and users that name some.")
        for cid in chosen:
            if cid not in data:
                raise DataError(f"users names {cid!r}, which has no data. The clients begin with {list(keys)[:5]}.")
        parts = {cid: _torch_samples(data[cid], target).dataset for cid in chosen}
        rows = consecutive_rows({cid: len(part) for cid, part in parts.items()})
        super().__init__(TorchSamples(ConcatDataset(parts.values())), rows)


class _TargetSecond(Dataset[Any]):
    """Samples as (x, y, ...), with y taken from the index or key `target`."""

    def __init__(self, samples: Any, target: int | str) -> None:
        self._samples, self._target = samples, target

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        sample, key = self._samples[row], self._target
        if isinstance(sample, tuple | list):
            key = key + len(sample) if isinstance(key, int) and key < 0 else key
            items = dict(enumerate(sample))
        else:
            items = dict(sample) if isinstance(sample, Mapping) else {}
        if key not in items or len(items) < 2:
            raise DataError(
                f"target is {self._target!r}, but a sample is a {type(sample).__name__} with the items {list(items)}. "
                "It must hold the target and an input."
            )
        y = items.pop(key)
        if isinstance(sample, Mapping) and len(items) > 1:
            return items, y
        x, *rest = items.values()
        return x, y, *rest


def as_bundle(value: Any) -> DataBundle:
    """What a user registered, a `DataBundle` or (train, test[, val]), as a bundle of federated data sets."""
    target = None
    if isinstance(value, WithTarget):
        value, target = value.data, value.target
    if not isinstance(value, DataBundle):
        if not isinstance(value, tuple | list) or not 1 <= len(value) <= 3:
            raise DataError(
                f"A data set must be a DataBundle, (train, test) or (train, test, val), not this "
                f"{type(value).__name__}. Without test data give (train, None)."
            )
        value = DataBundle(*value)
    if value.train is None:
        raise DataError("The data set has no training data. Give it first: (train, test).")
    given = {name: getattr(value, name) for name in ("train", "test", "val", "client_test")}
    splits: Tree = {name: _as_federated(data, name, target) for name, data in given.items() if data is not None}
    if target is not None and not any(isinstance(data, FederatedTorchDataset) for data in splits.values()):
        raise DataError(
            "target picks y out of a torch Dataset's samples, and this data has its y already. Leave it out."
        )
    if isinstance(train := splits["train"], FederatedTorchDataset) and train.target is None and len(train.pool):
        _check_first_sample(train.pool)
    return value if all(data is given[name] for name, data in splits.items()) else replace(value, **splits)


def _check_first_sample(pool: Any) -> None:
    with preserved_streams():
        sample = pool.dataset[0]
    if isinstance(sample, Mapping):
        raise DataError(
            f"A sample is a dict with the keys {list(sample)[:8]}, and no pair (x, y). "
            "Name the target's key: register_dataset(..., target=KEY)."
        )
    if isinstance(sample, tuple | list) and len(sample) > 2:
        logger.warning(
            "A sample has %d items. Item 0 is taken as the input and item 1 as the target; only your own code sees the "
            "rest. register_dataset(..., target=INDEX) states which is the target.",
            len(sample),
        )


def _as_federated(data: Any, name: str, target: int | str | None) -> FederatedDataset:
    if isinstance(data, FederatedTorchDataset) and target is not None:
        return FederatedTorchDataset(data.data, data.users, target)
    if isinstance(data, FederatedDataset):
        return data
    if not isinstance(data, Mapping):
        return FederatedTorchDataset(data, target=target)
    if data and not {"x", "y"} & set(data) and all(_is_dataset(part) for part in data.values()):
        return FederatedTorchDataset(data, target=target)
    try:
        return FederatedTensorDataset(data, do_simulate=False)
    except DataError as error:
        raise DataError(f"In the {name} data: {error}") from None


def _is_dataset(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(isinstance(item, tuple | Mapping) for item in data[:1])
    return hasattr(data, "__getitem__") and not isinstance(data, Mapping | str) and not hasattr(data, "__array__")


def _is_by_client(data: Mapping[Any, Any]) -> bool:
    """Whether the keys are client ids. Clients may be called "x" and "y", and a dict under "y" may hold tasks."""
    if "x" in data:
        return isinstance(data["x"], Mapping) and "x" in data["x"]
    return any(isinstance(part, Mapping) and (key != "y" or "x" in part) for key, part in data.items())


def _torch_samples(data: Any, target: int | str | None) -> TorchSamples:
    if isinstance(data, IterableDataset) and type(data).__getitem__ is Dataset.__getitem__:
        raise DataError("An IterableDataset cannot be indexed. Give a Dataset with __getitem__, or list(dataset).")
    if isinstance(data, DataLoader):
        raise DataError("A run makes its own loaders. Give the Dataset, loader.dataset, in place of the DataLoader.")
    is_pair_of_arrays = isinstance(data, tuple) and all(hasattr(part, "__array__") for part in data)
    if is_pair_of_arrays or isinstance(data, Tensor | np.ndarray | Mapping | str):
        raise DataError(
            f'A {type(data).__name__} is not a Dataset of (x, y) pairs. Give arrays as {{"x": inputs, "y": targets}}, '
            "to FederatedTensorDataset or to register_dataset."
        )
    samples = TorchSamples(data)
    return samples if target is None else TorchSamples(_TargetSecond(data, target))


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

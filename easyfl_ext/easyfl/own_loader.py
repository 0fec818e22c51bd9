"""A subclass of `FederatedDataset` as EasyFL defines one: with `loader`, `size` and `users`, and no `samples`."""

import inspect
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, default_collate

from easyfl_ext.datasets.collation import CollateFunction, Collation
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Samples, TorchSamples
from easyfl_ext.errors import DataError
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks.nested import map_tensors


def with_samples(data: FederatedDataset) -> FederatedDataset:
    """`data`, wrapped if it is written for EasyFL."""
    cls = type(data)
    if cls.samples is not FederatedDataset.samples:
        return data
    if cls.loader is FederatedDataset.loader or cls.size is FederatedDataset.size:
        raise DataError(f"{cls.__name__} must define samples(cid), or as in EasyFL both loader and size.")
    return OwnLoaderDataset(data)


class OwnLoaderDataset(FederatedDataset):
    """Clients get the user's own loaders and attributes. The run's checks and the server's test read through them."""

    def __init__(self, own: Any) -> None:
        self._own, self._ids = own, {str(cid): cid for cid in in_fixed_order(own.users)}
        self._users = list(self._ids)
        self._parts = {cid: _LoaderItems(self, cid) for cid in self._users or [None]}  # type: ignore[list-item]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_own":
            raise AttributeError(name)
        return getattr(self._own, name)

    @property
    def users(self) -> list[str]:
        return self._users

    def has_client(self, cid: str) -> bool:
        return cid in self._ids

    def size(self, cid: str | None = None) -> int:
        if cid is None and self._ids:
            return sum(map(self.size, self._ids))
        return self._own.size(self._ids.get(str(cid), cid))

    def loader(self, batch_size: int, client_id: str | None = None, *arguments: object, **options: object) -> Any:
        if not arguments:
            # EasyFL always states these two, but asks no loader to take them.
            taken = inspect.signature(self._own.loader).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
            options = {"shuffle": True, **options}
            unwanted = () if takes_all else {"shuffle", "seed"} - taken.keys()
            options = {name: value for name, value in options.items() if name not in unwanted}
        client = [] if client_id is None and not arguments else [self._ids.get(str(client_id), client_id)]
        return self._own.loader(batch_size, *client, *arguments, **options)

    def samples(self, cid: str | None = None) -> Samples:
        parts = list(self._parts.values()) if cid is None or not self._ids else [self._parts[cid]]
        return TorchSamples(ConcatDataset(parts), Collation(next(filter(len, parts), parts[0]).collate))


class _LoaderItems(Dataset[object]):
    """What one client's loader gives, sample by sample: from a `DataLoader`'s data set, or else read into memory."""

    transient = ("_source",)

    def __init__(self, data: OwnLoaderDataset, cid: str | None) -> None:
        self._data, self._cid, self._size = data, cid, data.size(cid)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> object:
        return self._source[0][index]

    def collate(self, samples: list[object]) -> object:
        return self._source[1](samples)

    @cached_property
    def _source(self) -> tuple[Any, CollateFunction]:
        # Whenever it is first read, it must leave the random streams alone.
        with seeded("own loader", self._cid):
            loader = self._data.loader(1, self._cid, shuffle=False, seed=0)
            is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
            if is_indexed and loader.batch_size and len(loader.dataset) == self._size:
                return loader.dataset, loader.collate_fn
            items = [map_tensors(lambda tensor: tensor[0].clone(), batch) for batch in loader]
        if len(items) != self._size:
            raise DataError(
                f"size({self._cid!r}) is {self._size}, but that loader gives {len(items)} batches of one. "
                "Make the two agree, and have the loader follow its batch_size."
            )
        return items, default_collate


def in_fixed_order(users: Iterable[Any]) -> Sequence[Any]:
    """The order of a set changes from one start of Python to the next, and with it who is selected."""
    return sorted(users, key=str) if isinstance(users, set | frozenset) else list(users)

"""Data sets divided among clients."""

import copy
import itertools
import re
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.datasets.loader import Loader
from easyfl_ext.datasets.memory import check_rows
from easyfl_ext.datasets.samples import Batch, Samples, SubsetSamples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.inspection import overrides

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"test", "testing", "val", "valid", "validation", "dev", "eval"}


class FederatedDataset(ABC):  # noqa: B024 (a subclass has two ways to be complete)
    """Samples by client. Client ids are text.

    A subclass defines `users` and `samples`, or as in EasyFL `users`, `size` and `loader`.
    """

    #: A random change to a batch, drawn from the global streams and applied by every loader.
    augment: Callable[[Any, Any], Batch] | None = None

    @property
    def users(self) -> Sequence[str]:
        """The clients' ids, in the data set's order. Empty for data that belongs to no client."""
        return []

    def samples(self, cid: str | None = None) -> Samples:
        """One client's samples, or everyone's."""
        raise NotImplementedError

    def size(self, cid: str | None = None) -> int:
        """How many samples one client has, or all together."""
        return len(self.samples(cid))

    def total_size(self) -> int:
        return self.size(None)

    def has_client(self, cid: str) -> bool:
        return cid in self.users

    def move_to(self, device: torch.device) -> "FederatedDataset":
        """This data on `device`, if it is held in tensors that fit there."""
        return self

    def loader(
        self,
        batch_size: int,
        client_id: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        *,
        num_workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
    ) -> Loader:
        """Batches of one client's samples, or of everyone's.

        Args:
            batch_size: the samples in a batch.
            client_id: whose samples; everyone's if None.
            shuffle: whether each pass has a new order.
            seed: joins the turn's own seed in deciding the order.
            num_workers: processes that read the batches.
            transform: a function of one input, which takes the place of the data's own.
            drop_last: leave out a short last batch.
        """
        return Loader(self, batch_size, client_id, shuffle, seed, num_workers, transform, drop_last)


class IndexedDataset(FederatedDataset):
    """One pool of samples, and the rows of it that each client holds.

    Args:
        pool: all the samples.
        rows: by client id, its row numbers in the pool. Without them the pool has no clients.
        augment: a random change to a batch (x, y), which every loader applies.
    """

    #: False where the clients are a stand-in, which a run replaces by the config's partition.
    has_own_clients = True
    #: The columns of a site's table in which `site.min_count` has replaced a value. The names stay at the site.
    altered: frozenset[str] = frozenset()

    def __init__(
        self,
        pool: Samples,
        rows: Mapping[str, Tensor] | None = None,
        augment: Callable[[Any, Any], Batch] | None = None,
    ) -> None:
        self.pool, self.rows, self.augment = pool, dict(rows or {}), augment
        self.has_own_clients = bool(self.rows)
        self._users = list(self.rows)
        vars(self).pop("_all_rows", None)  # A copy may be given other rows.

    @property
    def users(self) -> list[str]:
        return self._users

    def has_client(self, cid: str) -> bool:
        return cid in self.rows

    def samples(self, cid: str | None = None) -> Samples:
        if not self.rows:
            return self.pool
        if cid is None:
            return SubsetSamples(self.pool, self._all_rows)
        if str(cid) not in self.rows:
            raise DataError(f"The data has no client {cid!r}. Its clients begin with {self._users[:5]}.")
        return SubsetSamples(self.pool, self.rows[str(cid)])

    @cached_property
    def _all_rows(self) -> Tensor:
        # An evaluation asks once for each slice of the set.
        return torch.cat(list(self.rows.values()))

    def owners(self) -> Tensor:
        """For each row of the pool, its client's place in `users`, or -1."""
        owners = torch.full((len(self.pool),), -1)
        sizes = torch.tensor([len(rows) for rows in self.rows.values()])
        owners[torch.cat(list(self.rows.values()))] = torch.repeat_interleave(sizes)
        return owners

    def move_to(self, device: torch.device) -> FederatedDataset:
        pool = self.pool.move_to(device)
        if pool is self.pool:
            return self
        moved = copy.copy(self)
        moved.pool = pool
        return moved


def as_indexed(data: FederatedDataset, key: str) -> IndexedDataset:
    """A copy in which no row of the pool is two clients'. `key` is the config's reason for it."""
    if isinstance(data, IndexedDataset) and len(torch.cat(list(data.rows.values())).unique()) == data.size():
        return copy.copy(data)
    if overrides(type(data), FederatedDataset, "loader"):
        raise ConfigError(f"This data makes its own batches, so {key} cannot apply. Unset it.")
    return IndexedDataset(data.samples(), consecutive_rows({cid: data.size(cid) for cid in data.users}), data.augment)


def check_client_ids(ids: Sequence[str], fix: str) -> None:
    """Refuse ids that name splits, as the keys of a `DatasetDict` do: the test split would be trained on."""
    words = [set(re.findall("[a-z]+", cid.lower())) for cid in ids]
    training, held_out = (sum(bool(own & kind) for own in words) for kind in (_TRAINING_WORDS, _HELD_OUT_WORDS))
    are_all_splits = bool(ids) and {cid.lower() for cid in ids} <= _TRAINING_WORDS | _HELD_OUT_WORDS
    if are_all_splits or (training and held_out and 2 * (training + held_out) >= len(ids)):
        raise DataError(
            f"{list(ids[:5])} would become clients, but are named like splits. {fix}. If they are clients, rename them."
        )


def consecutive_rows(sizes: Mapping[Any, int]) -> dict[str, Tensor]:
    """The rows of clients whose samples lie one after another in a pool.

    Args:
        sizes: each client's number of samples, by id, in the pool's order.
    """
    check_rows(sum(sizes.values()))
    ends = itertools.accumulate(sizes.values())
    rows = {str(cid): torch.arange(end - size, end) for (cid, size), end in zip(sizes.items(), ends, strict=True)}
    if len(rows) != len(sizes):
        raise DataError("Two client ids are the same once written as text, as 1 and '1' are. Rename one of them.")
    return rows

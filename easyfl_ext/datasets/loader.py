"""Batches of one client's samples, in an order that follows from the turn's address."""

import itertools
import logging
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from easyfl_ext.datasets.samples import Batch, Samples, list_tensors
from easyfl_ext.easyfl.arrays import with_other_transform
from easyfl_ext.errors import DataError
from easyfl_ext.seeding import seeded, torch_generator
from easyfl_ext.tasks.scope import TurnScope, current_turn, in_proof

logger = logging.getLogger(__name__)

BLOCK_SAMPLES, PROOF_BATCHES = 128, 16
PIPE_WARNING = (
    "The workers of client.num_workers cannot put batches in shared memory, so they send them through a pipe, which is "
    "slower. Enlarge /dev/shm (Docker's --shm-size), or raise the limit on open files (ulimit -n)."
)
LONE_SAMPLE_WARNING = (
    "A last batch held one sample, which BatchNorm cannot train on. Such a sample joins the batch before it."
)


class ClientData(Protocol):
    """What a loader reads of a `FederatedDataset`."""

    augment: Callable[[Any, Any], Batch] | None

    def samples(self, cid: str | None = None) -> Samples: ...

    def size(self, cid: str | None = None) -> int: ...


@dataclass(eq=False)
class Loader:
    """An iterable of (x, y) batches. Each pass shuffles anew, so one built once serves every round and epoch."""

    data: ClientData
    batch_size: int
    client_id: str | None = None
    shuffle: bool = True
    seed: int = 0
    num_workers: int = 0
    transform: Callable[[Any], Any] | None = None
    drop_last: bool = False
    _passes: int = 0

    @property
    def dataset(self) -> Dataset[object]:
        """The samples that one pass covers, one by one, as a `DataLoader` of the user's own takes them."""
        return _Items(self._samples())

    def _samples(self) -> Samples:
        samples = self.data.samples(self.client_id)
        return with_other_transform(samples, self.transform) if self.transform else samples

    def __len__(self) -> int:
        return len(self._batch_sizes(self.data.size(self.client_id)))

    def __iter__(self) -> Iterator[Batch]:
        turn = current_turn.get()
        return _counted(self._batches(), turn) if turn and self.shuffle else self._batches()

    def _batches(self) -> Iterator[Batch]:
        samples = self._samples()
        address = self._next_address(samples)
        count = len(samples)
        order = torch.randperm(count, generator=torch_generator(*address)) if self.shuffle else torch.arange(count)
        sizes = self._batch_sizes(count)
        if not (self.num_workers or self.data.augment or samples.draws_random or samples.is_ragged):
            return _fetch_in_blocks(samples, order, sizes)
        augment = None if self.transform else self.data.augment
        batches = _Batches(samples, list(order[: sum(sizes)].split_with_sizes(sizes)), augment, address)
        if self.num_workers and not self._is_on_accelerator():
            return _fetch_on_workers(batches, self.num_workers)
        return (batches[index] for index in range(len(batches)))

    def _is_on_accelerator(self) -> bool:
        """Whether the data has been moved to a GPU, which a forked worker cannot use."""
        samples = self.data.samples(self.client_id)
        if samples.draws_random or not len(samples):
            return False
        return not all(tensor.is_cpu for tensor in list_tensors(samples.fetch(torch.arange(1))))

    def _next_address(self, samples: Samples) -> tuple[object, ...]:
        turn = current_turn.get()
        if turn is None:
            self._passes += 1
            return (self.seed, self.client_id, self._passes)
        # The turn does the counting, so a loader built anew for each epoch reshuffles too.
        if self.shuffle or self.data.augment or samples.draws_random:
            turn.shuffles += 1
        return (*turn.address, self.seed, self.client_id, turn.shuffles)

    def _batch_sizes(self, count: int) -> list[int]:
        turn = current_turn.get()
        least = turn.min_count if turn else 1
        if self.shuffle and self.batch_size < least:
            raise DataError(f"A batch size of {self.batch_size} is below site.min_count={least}. Raise it.")
        full, rest = divmod(count, self.batch_size)
        sizes = [self.batch_size] * full
        if not rest or self.drop_last:
            return sizes
        # At a site, a short last batch would be the difference between two turns of which one stops before it.
        if full and rest < least:
            return [*sizes[:-1], self.batch_size + rest]
        if rest == 1 and full and turn is not None and turn.avoid_lone_samples:
            turn.warnings.append(LONE_SAMPLE_WARNING)
            return [*sizes[:-1], self.batch_size + 1]
        return [*sizes, rest]


def _counted(batches: Iterator[Batch], turn: TurnScope) -> Iterator[Batch]:
    # The step loop cuts a proof shorter still. This is for a loop of the user's own.
    for batch in itertools.islice(batches, PROOF_BATCHES if in_proof.get() else None):
        turn.loaded += 1
        yield batch


def _fetch_on_workers(batches: "_Batches", workers: int) -> Iterator[Batch]:
    pack = partial(_pack, workers=workers)
    # A generator of its own keeps the DataLoader from drawing on the global stream.
    loader = DataLoader(batches, batch_size=None, num_workers=workers, collate_fn=pack, generator=torch.Generator())
    has_warned = False
    for packed, is_shared in loader:
        if not (is_shared or has_warned):
            turn, has_warned = current_turn.get(), True
            (logger.warning if turn is None else turn.warnings.append)(PIPE_WARNING)
        yield pickle.loads(packed)


def _pack(batch: Batch, workers: int) -> tuple[bytes, bool]:
    """A batch in shared memory, or else by value. A worker's queue would drop one that it fails to share."""
    batch = cast(Batch, tuple(batch))
    with suppress(OSError, RuntimeError):
        # An attempt that fails leaves a file there.
        size = workers * sum(tensor.nbytes for tensor in list_tensors(batch))
        if sys.platform != "linux" or size < shutil.disk_usage("/dev/shm").free:
            return bytes(ForkingPickler.dumps(batch)), True
    return pickle.dumps(batch), False


def _fetch_in_blocks(samples: Samples, order: Tensor, sizes: list[int]) -> Iterator[Batch]:
    """Small batches cost more to fetch than to copy, so several are fetched at once."""
    start, together = 0, max(1, BLOCK_SAMPLES // max(sizes, default=1))
    for first in range(0, len(sizes), together):
        block = sizes[first : first + together]
        fetched = samples.fetch(order[start : start + sum(block)])
        start += sum(block)
        yield from _split(fetched, block)


def _split(value: Any, sizes: list[int]) -> Any:
    if isinstance(value, Tensor):
        # The parts are disjoint, so a change to one must not count, for autograd, as a change to the others.
        return value.unsafe_split_with_sizes(sizes)
    if isinstance(value, dict):
        return [dict(zip(value, parts, strict=True)) for parts in _split(tuple(value.values()), sizes)]
    return zip(*(_split(part, sizes) for part in value), strict=True)


@dataclass(eq=False)
class _Items(Dataset[object]):
    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> object:
        return self.samples.sample(range(len(self))[index])


@dataclass(eq=False)
class _Batches(Dataset[Batch]):
    """One pass. Each batch has its own random address, so it does not matter which process reads it."""

    samples: Samples
    rows: list[Tensor]
    augment: Callable[[Any, Any], Batch] | None
    address: tuple[object, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        if self.augment is None and not self.samples.draws_random:
            return self.samples.fetch(self.rows[index])
        with seeded(*self.address, "augment", index):
            batch = self.samples.fetch(self.rows[index])
            return self.augment(*batch) if self.augment else batch

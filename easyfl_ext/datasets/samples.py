"""Indexable pools of samples, read a batch at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, default_convert

from easyfl_ext.datasets.collation import Collation, UnequalSamplesError
from easyfl_ext.errors import DataError
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.tasks.labels import blank_targets, is_nan, with_blanks
from easyfl_ext.tasks.nested import Batch, Target, list_tensors, map_tensors

#: The first sample of so many clients is looked at for missing tasks, and so many from all over a split.
_SURVEYED_CLIENTS, _SPREAD_SAMPLES = 2000, 256
#: A function of one sample's input, or of its target.
Transform = Callable[..., object]


def class_labels(targets: object) -> Tensor | None:
    """`targets` as a class index a sample, or None if they are something else. Of several tasks, the first such."""
    for tensor in list_tensors(targets):
        if not tensor.is_floating_point() and tensor.ndim and tensor.numel() == len(tensor):
            return tensor.reshape(-1).long().cpu()
    return None


class Samples(ABC):
    """A sequence of samples, each of inputs and a target."""

    #: Whether `fetch` may draw from the global random streams, and so needs an address of its own.
    draws_random = False
    #: Whether a batch's shape depends on its samples, as where they are padded. Then it is never cut or stacked.
    is_ragged = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, rows: Tensor) -> Batch:
        """The samples at `rows` as one batch, in fresh memory that the caller may change."""

    @abstractmethod
    def labels(self) -> Tensor | None:
        """Each sample's class, or None where the targets are not classes."""

    def sample(self, row: int) -> object:
        """One sample, as a `DataLoader` of the user's own takes it."""
        return map_tensors(lambda tensor: tensor[0], self.fetch(torch.tensor([row])))

    def scan(self, rows: Tensor, size: int) -> Iterator[tuple[Tensor, Batch]]:
        """Some of `rows` at a time, with their batch. Samples that only a user's own loader can join come singly."""
        for part in rows.split(size) if len(rows) else ():
            try:
                batches = [(part, self.fetch(part))]
            except UnequalSamplesError:
                batches = [(row, self.fetch(row)) for row in part.split(1)]
            yield from batches

    def labels_are_cheap(self) -> bool:
        """Whether `labels` answers without reading every sample."""
        return True

    def move_to(self, device: torch.device) -> "Samples":
        """These samples on `device`, if they are plain tensors that fit there."""
        return self


class TensorSamples(Samples):
    """Samples in memory.

    Args:
        x: the inputs, one along the first axis for each sample.
        y: the targets: a tensor, or a dict of them by task.
        decode: turns a fetched (x, y) into what the model sees, so that images can be stored as bytes.
    """

    def __init__(self, x: Tensor, y: Target, decode: Callable[..., Batch] | None = None) -> None:
        self.x, self.y, self.decode = x, y, decode

    def __len__(self) -> int:
        return len(self.x)

    def fetch(self, rows: Tensor) -> Batch:
        rows = rows.to(self.x.device, non_blocking=rows.is_cpu)
        x, y = self.x.index_select(0, rows), map_tensors(lambda target: target.index_select(0, rows), self.y)
        return self.decode(x, y) if self.decode else (x, y)

    def labels(self) -> Tensor | None:
        return class_labels(self.y)

    def move_to(self, device: torch.device) -> Samples:
        size = sum(tensor.nbytes for tensor in list_tensors((self.x, self.y)))
        if device.type != "cuda" or size > torch.cuda.mem_get_info(device)[0] // 4:
            return self
        return TensorSamples(self.x.to(device), map_tensors(lambda target: target.to(device), self.y), self.decode)


class TorchSamples(Samples):
    """A map-style torch `Dataset`, read lazily."""

    draws_random = True
    #: By task, what stands for the target in a pair (x, y) that lacks it.
    blanks: Mapping[str, Tensor] | None = None

    def __init__(self, dataset: Any, collation: Collation | None = None) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise DataError(
                f"A {type(dataset).__name__} cannot be indexed. Give a Dataset with __len__ and __getitem__."
            )
        self.dataset, self.collation = dataset, collation or Collation()
        self.is_ragged = self.collation.function is not None

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, rows: Tensor) -> Batch:
        return self.collation([self._read(row) for row in rows.tolist()])

    def _read(self, row: int) -> object:
        sample = self.dataset[row]
        if not self.blanks:
            return sample
        x, y, *rest = sample
        targets = with_blanks(y, self.blanks)
        return x, targets | {task: torch.as_tensor(targets[task]).to(like) for task, like in self.blanks.items()}, *rest

    def complete_tasks(self, clients: Iterable[Tensor]) -> None:
        """Where some samples of these clients' rows are pairs that differ in their tasks, give every sample all."""
        # A user's collate_fn gets the samples as they are.
        if self.collation != Collation():
            return
        found, held = [], [rows for rows in clients if len(rows)]
        # A sample that cannot be read is for the turn that needs it to report, or to skip.
        with preserved_streams(), suppress(Exception):
            places = surveyed_rows(map(len, held), sum(map(len, held)) or len(self))
            for row in (torch.cat(held)[places] if held else places).tolist():
                found.append(default_convert(dict(self.dataset[row][1].items())))
        numeric = [{task: torch.as_tensor(own) for task, own in y.items() if _is_numeric(own)} for y in found]
        blanks = blank_targets(numeric)
        self.blanks = {
            task: blank for task, blank in blanks.items() if not all(task in y and not is_nan(y[task]) for y in numeric)
        }

    def sample(self, row: int) -> object:
        return self._read(row) if self.is_ragged else super().sample(row)

    def labels(self) -> Tensor | None:
        listed = self._listed_labels()
        if listed is not None or not len(self):
            return listed
        parts = []
        for rows, batch in self.scan(torch.arange(len(self)), 256):
            part = class_labels(batch[1])
            # A graph may have a label for each node.
            if part is None or len(part) != len(rows):
                return None
            parts.append(part)
        return torch.cat(parts)

    def labels_are_cheap(self) -> bool:
        return self._listed_labels() is not None

    def _listed_labels(self) -> Tensor | None:
        return _listed_labels(self.dataset) if self.collation == Collation() else None


def surveyed_rows(sizes: Iterable[int], total: int) -> Tensor:
    """Where to look for missing tasks among clients' samples that are read lazily, and that lie end to end."""
    spread = torch.linspace(0, total - 1, min(total, _SPREAD_SAMPLES), dtype=torch.long)
    starts = torch.tensor([0, *itertools.islice(sizes, _SURVEYED_CLIENTS)]).cumsum(0)
    return torch.cat([spread, starts[starts < total]]).unique()


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | int | float)


def _listed_labels(dataset: object) -> Tensor | None:
    """The labels of the usual kinds of `Dataset`, without loading any input."""
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[torch.as_tensor(dataset.indices, dtype=torch.long)]
    if isinstance(dataset, ConcatDataset):
        parts = [_listed_labels(part) for part in dataset.datasets]
        known = [part for part in parts if part is not None]
        return torch.cat(known) if len(known) == len(parts) else None
    if type(dataset) is TensorDataset:
        return class_labels(dataset.tensors[1:2])
    targets = getattr(dataset, "targets", None)
    if isinstance(targets, list | np.ndarray | Tensor) and getattr(dataset, "target_transform", None) is None:
        values = np.asarray(targets)
        if values.dtype.kind in "iu" and isinstance(dataset, Sized) and values.shape == (len(dataset),):
            return torch.from_numpy(values.astype(np.int64))
    return None


class _DerivedSamples(Samples):
    def __init__(self, base: Samples) -> None:
        self.base, self.is_ragged = base, base.is_ragged

    def labels_are_cheap(self) -> bool:
        return self.base.labels_are_cheap()


class SubsetSamples(_DerivedSamples):
    """Some rows of a pool."""

    def __init__(self, base: Samples, rows: Tensor) -> None:
        super().__init__(base)
        self.rows, self.draws_random = rows, base.draws_random

    def __len__(self) -> int:
        return self.rows.shape[0]

    def fetch(self, rows: Tensor) -> Batch:
        return self.base.fetch(self.rows.index_select(0, rows))

    def sample(self, row: int) -> object:
        return self.base.sample(int(self.rows[row]))

    def labels(self) -> Tensor | None:
        labels = self.base.labels()
        return None if labels is None else labels[self.rows]


class TransformedSamples(_DerivedSamples):
    """A pool whose inputs and targets pass through functions of one sample each, as torchvision's transforms do."""

    draws_random = True

    def __init__(
        self, base: Samples, transform: Transform | None = None, target_transform: Transform | None = None
    ) -> None:
        super().__init__(base)
        self.transform, self.target_transform = transform, target_transform

    def __len__(self) -> int:
        return len(self.base)

    def fetch(self, rows: Tensor) -> Batch:
        x, y = self.base.fetch(rows)
        if self.transform:
            x = default_collate([self.transform(sample) for sample in cast(Tensor, x)])
        if self.target_transform:
            y = default_collate([self.target_transform(target) for target in y])
        return x, y

    def labels(self) -> Tensor | None:
        labels = self.base.labels()
        if labels is None or not self.target_transform or not len(labels):
            return labels
        return class_labels(default_collate([self.target_transform(label) for label in labels]))

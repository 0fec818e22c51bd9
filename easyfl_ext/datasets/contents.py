"""Summarises all that a data set holds: arrays by their values, and files that are read lazily by name and size."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.digest import Digest, Summary
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.readers.taskonomy.reader import TaskonomyImages
from easyfl_ext.datasets.samples import (
    Samples,
    SubsetSamples,
    TensorSamples,
    TorchSamples,
    TransformedSamples,
)
from easyfl_ext.nested import held_tensors
from easyfl_ext.seeding import seeded
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
SPLITS = ("train", "test", "val", "client_test")
#: A data set that does not show its inputs is read, up to so many samples and bytes of a split.
MOST_SAMPLES, MOST_BYTES = 20_000, 2**25
#: Any other is read this little, which shows what its transforms do.
_FEW_SAMPLES = 8
#: A dict with more keys than this is a cache or an index, and no set of columns.
_MOST_COLUMNS = 64
_SUFFIX = re.compile(r"\.\w{1,12}\Z")


def contents_of(data: DataBundle) -> dict[str, Summary]:
    """By part: a split, an attribute of a user's `Dataset` in it, or the samples that were read from it."""
    survey = _Survey()
    for split in SPLITS:
        survey.add_split(split, getattr(data, split))
    return {name: digest.summary() for name, digest in survey.parts.items()}


def division_of(data: DataBundle) -> str:
    """A digest of which rows each client holds."""
    digest = Digest()
    for split in SPLITS:
        _add_rows(digest, getattr(data, split))
    return digest.summary().exact


def _add_rows(digest: Digest, data: object) -> None:
    if isinstance(data, IndexedDataset) and data.rows:
        digest.add_text([(cid, rows.shape[0]) for cid, rows in data.rows.items()])
        digest.add_array(torch.cat(list(data.rows.values())))


class _Survey:
    def __init__(self) -> None:
        self.parts: defaultdict[str, Digest] = defaultdict(Digest)
        #: What splits and clients share is read once. Each is held, so that no other object gets its id.
        self._met: dict[int, tuple[int, object, bool]] = {}
        self._inputs_found = 0

    def add_split(self, split: str, data: FederatedDataset | None) -> None:
        self.parts[split].add_text(data is None)
        if data is None:
            return
        _add_rows(self.parts[split], data)
        try:
            pool = data.pool if isinstance(data, IndexedDataset) else data.samples(None)
            is_new, shows_inputs = id(pool) not in self._met, self._add_source(split, pool)
            if is_new and len(pool) and (pool.draws_random or not shows_inputs):
                self._read(split, pool, shows_inputs)
        except Exception as error:
            # A sample that cannot be read is for the turn that needs it to report, or to skip.
            logger.info("Not all of the %s data could be read (%r), so a change in it may go unnoticed.", split, error)

    def _add_source(self, split: str, source: Sized) -> bool:
        """Returns whether the inputs of all its samples were found."""
        if id(source) in self._met:
            self.parts[split].add_text("again", self._met[id(source)][0])
        else:
            place = len(self._met)
            self._met[id(source)] = place, source, False
            self._met[id(source)] = place, source, self._add_new_source(split, source)
        return self._met[id(source)][2]

    def _add_new_source(self, split: str, source: Sized) -> bool:
        digest = self.parts[split]
        digest.add_text(len(source))
        if isinstance(source, TensorSamples):
            self._add_value(digest, (source.x, source.y))
        elif type(source) is TensorDataset:
            self._add_value(digest, source.tensors)
        elif isinstance(source, TaskonomyImages):
            for file in source.files():
                self._add_file(digest, os.fspath(file), ())
        elif isinstance(source, list | tuple):
            self._add_value(digest, source)
        elif isinstance(source, SubsetSamples):
            digest.add_array(source.rows)
            return self._add_source(split, source.base)
        elif isinstance(source, Subset):
            digest.add_array(torch.as_tensor(source.indices))
            return self._add_source(split, cast(Sized, source.dataset))
        elif isinstance(source, TransformedSamples):
            return self._add_source(split, source.base)
        elif isinstance(source, TorchSamples):
            return self._add_source(split, source.dataset)
        elif isinstance(source, ConcatDataset):
            return all([self._add_source(split, cast(Sized, part)) for part in source.datasets])  # noqa: C419 (each is added)
        else:
            return self._add_attributes(split, source)
        return True

    def _add_attributes(self, split: str, source: Sized) -> bool:
        """The arrays, tables, files and data sets that an object holds, and its lists with an item a sample."""
        transient = getattr(source, "transient", ())
        held: Tree = {}
        for name, value in getattr(source, "__dict__", {}).items():
            if name not in ([transient] if isinstance(transient, str) else transient):
                held |= _columns(name, value)
        folders = [value for value in held.values() if isinstance(value, str | os.PathLike) and os.path.isdir(value)]
        shows_inputs = False
        for name, value in held.items():
            if isinstance(value, Dataset | Samples) and isinstance(value, Sized):
                shows_inputs |= self._add_source(split, value)
            elif _is_content(value, len(source)):
                found = self._inputs_found
                self._add_value(self.parts[f"{split}.{name}"], value, folders)
                is_column = not isinstance(value, str | os.PathLike) and len(value) == len(source)
                shows_inputs |= is_column and self._inputs_found > found
        return shows_inputs

    def _add_value(self, digest: Digest, value: object, folders: Sequence[str | os.PathLike[str]] = ()) -> None:
        if isinstance(value, np.memmap) and value.filename:
            self._add_file(digest, os.fspath(value.filename), ())
        elif isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
            self._add_shared_array(digest, value)
        elif isinstance(value, str | os.PathLike):
            self._add_file(digest, os.fspath(value), folders)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                digest.add_text(str(key))
                self._add_value(digest, item, folders)
        elif isinstance(value, list | tuple):
            digest.add_text(len(value))
            if value and all(type(item) is float for item in value):
                digest.add_array(np.array(value))
            else:
                for item in value:
                    self._add_value(digest, item, folders)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_value(digest, value.tolist(), folders)
        elif isinstance(value, float):
            digest.add_array(np.array(value))
        elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            self._add_value(digest, np.asarray(value), folders)
        else:
            digest.add_text(value if isinstance(value, int | bytes) else type(value).__name__)
            for tensor in held_tensors(value):
                digest.add_array(tensor)

    def _add_shared_array(self, digest: Digest, array: Tensor | np.ndarray) -> None:
        """Every client's `Dataset` may hold the same large array, with its own indices."""
        self._inputs_found += array.ndim > 1
        if id(array) in self._met:
            digest.add_text("again", self._met[id(array)][0])
            return
        digest.add_array(array)
        if array.ndim and len(array) > 1000:
            self._met[id(array)] = len(self._met), array, True

    def _add_file(self, digest: Digest, text: str, folders: Sequence[str | os.PathLike[str]]) -> None:
        """A file without its folder, which may move. Text that names no file counts as it is."""
        for folder in ("", *folders) if _SUFFIX.search(text[-16:]) else ():
            with suppress(OSError, ValueError):
                size = os.stat(os.path.join(folder, text)).st_size
                digest.add_text(unicodedata.normalize("NFC", os.path.basename(text)), size)
                self._inputs_found += 1
                return
        digest.add_text(os.path.basename(text) if os.path.isabs(text) else text)

    def _read(self, split: str, pool: Samples, shows_inputs: bool) -> None:
        most = _FEW_SAMPLES if shows_inputs else min(MOST_SAMPLES, MOST_BYTES // _fetch(pool, 1)[1] or 1)
        count = min(len(pool), most)
        digest, again = (_fetch(pool, count)[0] for _ in range(2))
        if digest.summary() != again.summary():
            logger.info("The %s data draws from a generator of its own, so what it gives is not compared.", split)
            return
        self.parts[f"{split}, read at {count} samples"] = digest
        if count < len(pool) and not shows_inputs:
            logger.info(
                "The %s data holds no array or list of files, so it is recognised by %s of its %s samples. "
                "A DataBundle's digest would cover all.",
                *(split, f"{count:,}", f"{len(pool):,}"),
            )


def _fetch(pool: Samples, count: int) -> tuple[Digest, int]:
    """The digest of so many evenly spread samples, and their bytes."""
    digest, size = Digest(), 0
    with seeded("fingerprint"):
        for _, batch in pool.scan(torch.tensor([place * len(pool) // count for place in range(count)]), 32):
            for tensor in held_tensors(batch):
                digest.add_array(tensor)
                size += tensor.numel() * tensor.element_size()
    return digest, max(1, size)


def _columns(name: str, value: object) -> Tree:
    """An attribute by name. A small dict, or a data frame, gives each of its columns."""
    is_small = isinstance(value, dict) and len(value) <= _MOST_COLUMNS and all(type(key) is str for key in value)
    if hasattr(value, "items") and (is_small or hasattr(value, "columns")):
        return {f"{name}.{key}": column for key, column in value.items()}
    return {name: value}


def _is_content(value: object, samples: int) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.path.isfile(value)
    if isinstance(value, list | tuple):
        # A list with gaps is a cache that fills as samples are read.
        return len(value) == samples and not any(item is None for item in value)
    is_array = isinstance(value, Tensor | np.ndarray) or hasattr(value, "to_numpy")
    return is_array and getattr(value, "ndim", 0) > 0

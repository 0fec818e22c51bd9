"""Summarises all that a data set holds: arrays by their values, and files that are read lazily by their bytes."""

import logging
import math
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
from easyfl_ext.datasets.file_digest import digest_of_files
from easyfl_ext.datasets.readers.taskonomy.reader import TaskonomyImages
from easyfl_ext.datasets.samples import (
    Samples,
    SubsetSamples,
    TensorSamples,
    TorchSamples,
    TransformedSamples,
)
from easyfl_ext.errors import DataError
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks.nested import held_tensors
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
SPLITS = ("train", "test", "val", "client_test")
#: A data set that does not show its inputs is read whole, and refused beyond so many samples or bytes of a split.
MOST_SAMPLES, MOST_BYTES = 10_000_000, 2**36
#: First so many of its samples and bytes are read twice, which shows whether they repeat. Stored runs depend on it.
_TRIAL_SAMPLES, _TRIAL_BYTES = 20_000, 2**25
#: Any other is read this little, which shows what its transforms do.
_FEW_SAMPLES = 8
#: Rows of fewer values than this, and than an input has, may be labels or boxes of images that lie elsewhere.
_WIDE_ROW = 256
#: A dict with more keys than this is a cache or an index, and no set of columns.
_MOST_COLUMNS = 64
_SUFFIX = re.compile(r"\.\w{1,12}\Z")


def contents_of(data: DataBundle) -> dict[str, Summary]:
    """By part: a split, an attribute of a user's `Dataset` in it, the files of either, or samples that were read.

    A part keeps its meaning from release to release, and what is measured anew gets a new one.
    """
    survey = _Survey()
    for split in SPLITS:
        survey.add_split(split, getattr(data, split))
    for name, files in survey.files.items():
        survey.parts[f"the bytes of {name}"].add_text(digest_of_files(list(files)))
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


class _TooMuchToReadError(DataError):
    pass


class _Survey:
    def __init__(self) -> None:
        self.parts: defaultdict[str, Digest] = defaultdict(Digest)
        #: By part, each file once, in the order in which they were met.
        self.files: defaultdict[str, dict[str, None]] = defaultdict(dict)
        #: What splits and clients share is read once. Each is held, so that no other object gets its id.
        self._met: dict[int, tuple[int, object, float]] = {}
        self._inputs_found = 0

    def add_split(self, split: str, data: FederatedDataset | None) -> None:
        self.parts[split].add_text(data is None)
        if data is None:
            return
        _add_rows(self.parts[split], data)
        try:
            pool = data.pool if isinstance(data, IndexedDataset) else data.samples(None)
            is_new, width = id(pool) not in self._met, self._add_source(split, pool)
            if is_new and len(pool) and (pool.draws_random or not width):
                self._read(split, pool, width)
        except _TooMuchToReadError:
            raise
        except Exception as error:
            # A sample that cannot be read is for the turn that needs it to report, or to skip.
            logger.info("Not all of the %s data could be read (%r), so a change in it may go unnoticed.", split, error)

    def _add_source(self, split: str, source: Sized) -> float:
        """Returns how many values of each sample were found: 0 if none, and infinity if all."""
        if id(source) in self._met:
            self.parts[split].add_text("again", self._met[id(source)][0])
        else:
            place = len(self._met)
            self._met[id(source)] = place, source, 0
            self._met[id(source)] = place, source, self._add_new_source(split, source)
        return self._met[id(source)][2]

    def _add_new_source(self, split: str, source: Sized) -> float:
        digest = self.parts[split]
        digest.add_text(len(source))
        if isinstance(source, TensorSamples):
            self._add_value(split, (source.x, source.y))
        elif type(source) is TensorDataset:
            self._add_value(split, source.tensors)
        elif isinstance(source, TaskonomyImages):
            for file in source.files():
                self._add_file(split, os.fspath(file), ())
        elif isinstance(source, list | tuple):
            self._add_value(split, source)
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
            return min(self._add_source(split, cast(Sized, part)) for part in source.datasets)
        else:
            return self._add_attributes(split, source)
        return math.inf

    def _add_attributes(self, split: str, source: Sized) -> float:
        """The arrays, tables, files and data sets that an object holds, and its lists with an item a sample."""
        transient = getattr(source, "transient", ())
        held: Tree = {}
        for name, value in getattr(source, "__dict__", {}).items():
            if name not in ([transient] if isinstance(transient, str) else transient):
                held |= _columns(name, value)
        folders = [value for value in held.values() if isinstance(value, str | os.PathLike) and os.path.isdir(value)]
        width = 0.0
        for name, value in held.items():
            if isinstance(value, Dataset | Samples) and isinstance(value, Sized):
                width += self._add_source(split, value)
            elif _is_content(value, len(source)):
                found = self._inputs_found
                self._add_value(f"{split}.{name}", value, folders)
                is_column = not isinstance(value, str | os.PathLike) and len(value) == len(source)
                if is_column and self._inputs_found > found:
                    width += math.prod(value.shape[1:]) if getattr(value, "ndim", 0) > 1 else math.inf
        return width

    def _add_value(self, part: str, value: object, folders: Sequence[str | os.PathLike[str]] = ()) -> None:
        digest = self.parts[part]
        if isinstance(value, np.memmap) and value.filename:
            self._add_file(part, os.fspath(value.filename), ())
            self._add_bytes(part, os.fspath(value.filename))  # Its name may have no suffix.
        elif isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
            self._add_shared_array(digest, value)
        elif isinstance(value, str | os.PathLike):
            self._add_file(part, os.fspath(value), folders)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                digest.add_text(str(key))
                self._add_value(part, item, folders)
        elif isinstance(value, list | tuple):
            digest.add_text(len(value))
            if value and all(type(item) is float for item in value):
                digest.add_array(np.array(value))
            else:
                for item in value:
                    self._add_value(part, item, folders)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_value(part, value.tolist(), folders)
        elif isinstance(value, float):
            digest.add_array(np.array(value))
        elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            self._add_value(part, np.asarray(value), folders)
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
            self._met[id(array)] = len(self._met), array, math.inf

    def _add_file(self, part: str, text: str, folders: Sequence[str | os.PathLike[str]]) -> None:
        """A file without its folder, which may move. Text that names no file counts as it is."""
        digest = self.parts[part]
        for folder in ("", *folders) if _SUFFIX.search(text[-16:]) else ():
            with suppress(OSError, ValueError):
                size = os.stat(path := os.path.join(folder, text)).st_size
                digest.add_text(unicodedata.normalize("NFC", os.path.basename(text)), size)
                self._inputs_found += 1
                self._add_bytes(part, path)
                return
        digest.add_text(os.path.basename(text) if os.path.isabs(text) else text)

    def _add_bytes(self, part: str, path: str) -> None:
        if not predates(3) and os.path.isfile(path):
            self.files[part][path] = None

    def _read(self, split: str, pool: Samples, width: float) -> None:
        with seeded("fingerprint"):
            first = pool.fetch(torch.zeros(1, dtype=torch.long))
        size = max(1, sum(tensor.numel() * tensor.element_size() for tensor in held_tensors(first)))
        count = min(len(pool), _FEW_SAMPLES if width else min(_TRIAL_SAMPLES, _TRIAL_BYTES // size or 1))
        is_hidden = width < min(_WIDE_ROW, sum(tensor.numel() for tensor in held_tensors(first[0])))
        reads_all = is_hidden and count < len(pool) and not predates(3)
        if reads_all and (len(pool) > MOST_SAMPLES or len(pool) * size > MOST_BYTES):
            raise _TooMuchToReadError(
                f"The {split} data holds no array or list of files, and has too much to read for its fingerprint: over "
                f"{MOST_SAMPLES:,} samples or {MOST_BYTES // 2**30} GiB. Keep its files' paths in a list attribute, "
                'or name its version: register_dataset(DataBundle(train, test, digest="v1")).'
            )
        digest, again = (_fetch(pool, count) for _ in range(2))
        if digest.summary() != again.summary():
            logger.info("The %s data draws from a generator of its own, so what it gives is not compared.", split)
            return
        self.parts[f"{split}, read at {count} samples"] = digest
        if reads_all:
            logger.info("Reading all the %s data for its fingerprint. A DataBundle's digest would save that.", split)
            self.parts[f"{split}, read whole"] = _fetch(pool, len(pool))


def _fetch(pool: Samples, count: int) -> Digest:
    """The digest of so many evenly spread samples."""
    digest = Digest()
    with seeded("fingerprint"):
        for _, batch in pool.scan(torch.tensor([place * len(pool) // count for place in range(count)]), 32):
            for tensor in held_tensors(batch):
                digest.add_array(tensor)
    return digest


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

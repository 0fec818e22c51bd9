"""Finds NaN and infinity in data, so that they are not taken for a training that has diverged."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.samples import Samples, TensorSamples
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks.nested import Batch, Inputs, Target, held_tensors

#: Samples that a user's code makes are all read before training, if that takes about a second.
MOST_SAMPLES, MOST_BYTES = 20_000, 2**25
_BATCH_SIZE = 256


class Fault(NamedTuple):
    """A row that holds NaN or infinity in `part`. `kinds` tells which of these it has, in which tensor and column."""

    row: int
    part: str
    kinds: set[tuple[int, int, int]]


def may_hold_non_finite(data: FederatedDataset, with_gaps: Collection[str] = ()) -> bool:
    """Whether reading every sample is worth its time: the arrays behind them hold such a value, or they are few."""
    pool = source = data.pool if isinstance(data, IndexedDataset) else data.samples()
    while hasattr(source, "base"):
        source = source.base
    if isinstance(source, TensorSamples):
        if not all(_is_finite(tensor, gaps) for _, tensor, gaps in _floating_parts(source.x, source.y, with_gaps)):
            return True
    elif not all(_is_finite(array, False) for array in _held_arrays(getattr(source, "dataset", None), set())):
        return True
    if not pool.draws_random or len(pool) > MOST_SAMPLES:
        return False
    with seeded("finite"):
        first = held_tensors(data.samples().fetch(torch.zeros(1, dtype=torch.long)))
    return len(pool) * sum(tensor.numel() * tensor.element_size() for tensor in first) <= MOST_BYTES


def faults(samples: Samples, with_gaps: Collection[str] = ()) -> list[Fault]:
    """In the order of their rows. In the tasks `with_gaps`, a target that is NaN throughout is a gap."""
    found = list[Fault]()
    with seeded("finite"):
        for rows in torch.arange(len(samples)).split(_BATCH_SIZE):
            try:
                # Only in stacked samples does a value's place tell its row.
                batches = list(samples.scan(rows, 1 if samples.is_ragged else _BATCH_SIZE))
            except Exception:
                # A sample that cannot be read is for the turn that needs it to report, or to skip.
                continue
            found += (fault for own, batch in batches for fault in _faults_in(own, batch, with_gaps))
    return sorted(found, key=lambda fault: fault.row)


def first_non_finite(samples: Samples, with_gaps: Collection[str] = ()) -> str | None:
    """Words for the first place that holds NaN or infinity."""
    return next((f"NaN or infinity in {part} of sample {row}" for row, part, _ in faults(samples, with_gaps)), None)


def _faults_in(rows: Tensor, batch: Batch, with_gaps: Collection[str]) -> Iterator[Fault]:
    for number, (name, tensor, gaps) in enumerate(_floating_parts(batch[0], batch[1], with_gaps)):
        if _is_finite(tensor, gaps):
            continue
        for row, values in zip(rows.tolist(), tensor if len(rows) > 1 else [tensor], strict=False):
            marks = torch.stack([values.isposinf(), values.isneginf(), values.isnan() & ~(values.isnan().all() & gaps)])
            places = (marks if values.ndim == 1 else marks.reshape(3, -1).any(1, keepdim=True)).nonzero().tolist()
            if places:
                yield Fault(row, name, {(number, sort, column) for sort, column in places})


def _is_finite(array: Tensor | np.ndarray, has_gaps: bool) -> bool:
    if 0 in array.shape:
        return True
    if isinstance(array, np.ndarray):
        return bool(np.isfinite([array.min(), array.max()]).all())
    if not has_gaps:
        # The extremes need no second array of the same size.
        return all(extreme.isfinite() for extreme in array.aminmax())
    rows = array.reshape(len(array), -1)
    return bool((rows.isfinite().all(1) | rows.isnan().all(1)).all())


def _held_arrays(value: object, met: set[int]) -> Iterator[Tensor | np.ndarray]:
    """The floats that a user's `Dataset` has in memory. Every client's may hold the same array."""
    if id(value) in met:
        return
    met.add(id(value))
    if (isinstance(value, Tensor) and _is_dense_float(value)) or (
        type(value) is np.ndarray and value.dtype.kind == "f"
    ):
        yield value
    elif isinstance(value, Dataset):
        for held in getattr(value, "__dict__", {}).values():
            yield from _held_arrays(held, met)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from () if isinstance(item, str | int | float) else _held_arrays(item, met)


def _floating_parts(x: Inputs, y: Target, with_gaps: Collection[str]) -> list[tuple[str, Tensor, bool]]:
    targets = y if isinstance(y, Mapping) else {"": y}
    parts = [
        ("x", x, False),
        *((f"y[{task!r}]" if task else "y", own, task in with_gaps) for task, own in targets.items()),
    ]
    return [(name, one, gaps) for name, part, gaps in parts for one in held_tensors(part) if _is_dense_float(one)]


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided

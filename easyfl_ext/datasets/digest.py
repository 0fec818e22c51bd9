"""A digest of any amount of data in constant memory, which tells a change from a difference in rounding."""

import hashlib
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Values at a time: few enough to stay in the processor's cache. Stored summaries depend on it.
_BLOCK = 2**16
#: Rounding every float32 the other way moves a projection by about a tenth of this share of the norm.
_TOLERANCE = 2e-6


class Summary(NamedTuple):
    """`exact` is a hash of everything, and `frame` of all but the finite floats, which the two numbers stand for."""

    exact: str
    frame: str
    projection: float
    norm: float

    def is_close(self, other: "Summary") -> bool:
        return self.frame == other.frame and abs(self.projection - other.projection) <= _TOLERANCE * self.norm


class Digest:
    def __init__(self) -> None:
        self._frame, self._floats = hashlib.sha256(), hashlib.sha256()
        self._projection, self._squares, self._blocks = 0.0, 0.0, 0

    def add_text(self, *words: object) -> None:
        self._frame.update(f"{words!a}".encode())

    def add_array(self, array: Tensor | np.ndarray) -> None:
        """Numbers count by their shape and values, whatever their type, device and order in memory."""
        self.add_text(*array.shape)
        for block in _blocks(array):
            if block.dtype.kind == "c":
                block = np.concatenate([block.real, block.imag])
            if block.dtype.kind == "f":
                self._add_floats(block.astype("<f8"))
            else:
                self._frame.update(np.ascontiguousarray(block, "u1" if block.itemsize == 1 else "<i8").data)

    def summary(self) -> Summary:
        exact = hashlib.sha256(self._frame.digest() + self._floats.digest())
        return Summary(exact.hexdigest()[:16], self._frame.hexdigest()[:16], self._projection, math.sqrt(self._squares))

    def _add_floats(self, block: np.ndarray) -> None:
        # So large a value, like one that is not finite, is a code and no measurement. It would drown the others.
        if not (is_ordinary := np.abs(block) < 1e30).all():
            self._frame.update(np.where(is_ordinary, 0, np.nan_to_num(block, nan=1)).data)
            block[~is_ordinary] = 0
        self._floats.update(block.data)
        self._blocks += 1
        weights = _weights()
        # einsum, as BLAS would start its threads for every block.
        self._projection += float(np.einsum("i,i", block, weights[: len(block)]) * weights[-self._blocks % _BLOCK])
        self._squares += float(np.einsum("i,i", block, block))


@cache
def _weights() -> np.ndarray:
    """Of either sign and never near 0, so that each value and its place count. RandomState's stream is frozen."""
    draws = np.random.RandomState(0).uniform(-1, 1, _BLOCK)
    return draws + np.sign(draws)


def _blocks(array: Tensor | np.ndarray) -> Iterator[np.ndarray]:
    if isinstance(array, Tensor) and array.layout is not torch.strided:
        entries = array.detach().to_sparse_coo().coalesce()
        yield from (*_blocks(entries.indices()), *_blocks(entries.values()))
    elif math.prod(array.shape) > _BLOCK:
        rows = _BLOCK // math.prod(array.shape[1:])
        for start in range(0, len(array), rows or 1):
            yield from _blocks(array[start : start + rows] if rows else array[start])
    elif isinstance(array, Tensor):
        yield (array.double() if array.is_floating_point() else array).numpy(force=True).reshape(-1)
    else:
        yield np.asarray(array).reshape(-1)

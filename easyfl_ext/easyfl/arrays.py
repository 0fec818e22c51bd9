"""Data that EasyFL holds as numpy arrays, and transforms as EasyFL applies them."""

import copy
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.datasets.samples import Samples, SubsetSamples, TensorSamples, TransformedSamples
from easyfl_ext.seeding import seeded

logger = logging.getLogger(__name__)
Transform = Callable[[Any], Any]
#: A random transform may leave a sample alone, and so take anything, several times in a row.
_TRIALS = 8


class ArraySamples(TensorSamples):
    """Samples whose inputs a transform gets as numpy arrays, before any decoding."""

    def as_array(self, x: Tensor) -> np.ndarray:
        return x.cpu().numpy()

    def move_to(self, device: torch.device) -> Samples:
        moved = super().move_to(device)
        return (
            type(self)(moved.x, moved.y, self.decode)
            if isinstance(moved, TensorSamples) and moved is not self
            else self
        )


class ImageArrays(ArraySamples):
    """Images that a transform gets as bytes shaped (height, width, channels)."""

    def as_array(self, x: Tensor) -> np.ndarray:
        return super().as_array(x.movedim(-3, -1).contiguous())


@dataclass(eq=False)
class _OnArray:
    samples: ArraySamples
    transform: Transform

    def __call__(self, x: Tensor) -> object:
        return self.transform(self.samples.as_array(x))


def transformed(samples: Samples, transform: Transform | None, target_transform: Transform | None) -> Samples:
    """`samples` through transforms. One that cannot take EasyFL's arrays gets tensors, as the model would."""
    if isinstance(samples, ArraySamples) and transform and len(samples):
        stored, on_array = copy.copy(samples), _OnArray(samples, transform)
        stored.decode = None
        try:
            with seeded("transform"):
                for _ in range(_TRIALS):
                    on_array(stored.x[0].clone())
        except Exception as error:
            _say_once(f"A transform fails on a numpy array ({type(error).__name__}), so it is given tensors.")
        else:
            return TransformedSamples(stored, on_array, target_transform)
    return TransformedSamples(samples, transform, target_transform)


def with_other_transform(samples: Samples, transform: Transform) -> Samples:
    """`samples` with `transform` in place of the one that their data set has."""
    if isinstance(samples, SubsetSamples):
        return SubsetSamples(with_other_transform(samples.base, transform), samples.rows)
    # A wrapper that changes whole batches, as an attack does, stays outermost.
    if around := getattr(samples, "around", None):
        return around(lambda inner: with_other_transform(inner, transform))
    if isinstance(samples, TransformedSamples):
        return transformed(samples.base, transform, samples.target_transform)
    return transformed(samples, transform, None)


@functools.cache
def _say_once(line: str) -> None:
    logger.info(line)

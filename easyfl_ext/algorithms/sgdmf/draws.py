"""A turn's secret randomness: its batches and its noise."""

from collections.abc import Iterator

import torch
from torch import Tensor

from easyfl_ext.privacy import noise_like, secret_streams


class SecretDraws:
    """Streams that follow from a key and a turn's address, so that a turn that is run again releases nothing new.

    The downloaded table is part of the address: the same noise on two different gradients would cancel.
    """

    def __init__(self, key: bytes, cid: str, round_id: int, downloaded: Tensor) -> None:
        self._batches, self._noise = secret_streams(key, (cid, round_id), [downloaded])

    def poisson(self, count: int, rate: float) -> Tensor:
        """A mask that takes each of `count` things with probability `rate`."""
        return torch.from_numpy(self._batches.random(count) < rate)

    def shuffled_batches(self, count: int, size: int) -> Iterator[Tensor]:
        """Batches of places, epoch after epoch."""
        while True:
            order = torch.from_numpy(self._batches.permutation(count))
            yield from (order[start : start + size] for start in range(0, count, size))

    def noise(self, like: Tensor, std: float) -> Tensor:
        return noise_like(like, std, self._noise)

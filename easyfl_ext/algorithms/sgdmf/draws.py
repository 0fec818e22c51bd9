"""A turn's secret randomness: its batches and its noise."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def key_of_seed(noise_seed: int) -> bytes:
    return hashlib.blake2b(str(noise_seed).encode(), digest_size=32).digest()


class Draws:
    """Streams that follow from a key and a turn's address, so that a turn that is run again releases nothing new.

    The downloaded table is part of the address: the same noise on two different gradients would cancel.
    """

    def __init__(self, key: bytes, cid: str, round_id: int, downloaded: Tensor) -> None:
        digest = hashlib.blake2b(repr((cid, round_id)).encode(), key=key, digest_size=32)
        digest.update(downloaded.cpu().numpy().tobytes())
        # Philox takes a key of 128 bits, where torch's generator keeps 32 of a seed.
        self._batches, self._noise = (
            np.random.Generator(np.random.Philox(key=half))
            for half in np.frombuffer(digest.digest(), "<u8").reshape(2, 2)
        )

    def poisson(self, count: int, rate: float) -> Tensor:
        """A mask that takes each of `count` things with probability `rate`."""
        return torch.from_numpy(self._batches.random(count) < rate)

    def shuffled_batches(self, count: int, size: int) -> Iterator[Tensor]:
        """Batches of places, epoch after epoch."""
        while True:
            order = torch.from_numpy(self._batches.permutation(count))
            yield from (order[start : start + size] for start in range(0, count, size))

    def noise(self, like: Tensor, std: float) -> Tensor:
        return torch.from_numpy(self._noise.normal(0, std, like.shape)).to(like)

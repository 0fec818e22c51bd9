"""Randomness that follows from a secret key and an address, so that what runs again releases nothing new."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor


def key_of_seed(noise_seed: int) -> bytes:
    """A key that anyone who knows the seed can repeat."""
    return hashlib.blake2b(str(noise_seed).encode(), digest_size=32).digest()


def secret_streams(key: bytes, address: tuple[object, ...], bound_to: Iterable[Tensor] = ()) -> list[Generator]:
    """Two independent streams, one for sampling and one for noise.

    They are others if `bound_to` differs by a bit: the same noise on two different sums would cancel.
    """
    digest = hashlib.blake2b(repr(address).encode(), key=key, digest_size=32)
    for tensor in bound_to:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    # Philox takes a key of 128 bits, where torch's generator keeps 32 of a seed.
    return [Generator(np.random.Philox(key=half)) for half in np.frombuffer(digest.digest(), "<u8").reshape(2, 2)]


def noise_like(like: Tensor, std: float, stream: Generator) -> Tensor:
    """Gaussian noise of the shape, the type and the device of `like`."""
    return torch.from_numpy(stream.normal(0, std, like.shape)).to(like)


def poisson_sample(count: int, rate: float, stream: Generator) -> list[int]:
    """Each of `count` places with probability `rate`, in a time that does not grow with `count`."""
    return sorted(stream.choice(count, stream.binomial(count, rate), replace=False).tolist())

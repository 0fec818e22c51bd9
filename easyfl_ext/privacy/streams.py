"""Randomness that follows from a secret key and an address, so that what runs again releases nothing new."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.random import Generator
from randomgen import ChaCha
from torch import Tensor

from easyfl_ext.version import predates

#: Marks the key of a run from before format 3, whose lost rounds must get the noise that Philox gave them.
_FOR_PHILOX = b"a key for Philox:"


def key_of_seed(noise_seed: int) -> bytes:
    """A key that anyone who knows the seed can repeat.

    Args:
        noise_seed: A seed, which is no secret.
    """
    return hashlib.blake2b(str(noise_seed).encode(), digest_size=32).digest()


def portable_key(key: bytes) -> bytes:
    """The key as clients get it. A worker cannot tell which release began the run, so the key says that.

    Args:
        key: The run's secret key.
    """
    return _FOR_PHILOX + key if predates(3) and not key.startswith(_FOR_PHILOX) else key


def secret_streams(key: bytes, address: tuple[object, ...], bound_to: Iterable[Tensor] = ()) -> list[Generator]:
    """Two independent ChaCha20 streams, one for sampling and one for noise.

    They are others if `bound_to` differs by a bit: the same noise on two different sums would cancel.

    Args:
        key: The secret key.
        address: What the streams are for, such as a client and a round.
        bound_to: Tensors on which the noise also depends.
    """
    is_old = portable_key(key).startswith(_FOR_PHILOX)
    digest = hashlib.blake2b(
        repr(address).encode(), key=key.removeprefix(_FOR_PHILOX), digest_size=32 if is_old else 64
    )
    for tensor in bound_to:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    halves = np.frombuffer(digest.digest(), "<u8").reshape(2, -1).copy()
    return [Generator(np.random.Philox(key=half) if is_old else ChaCha(key=half, rounds=20)) for half in halves]


def noise_like(like: Tensor, std: float, stream: Generator) -> Tensor:
    """Gaussian noise of the shape, the type and the device of `like`.

    Args:
        like: Gives the shape, the type and the device.
        std: The deviation.
        stream: One of `secret_streams`.
    """
    return torch.from_numpy(stream.normal(0, std, like.shape)).to(like)


def poisson_sample(count: int, rate: float, stream: Generator) -> list[int]:
    """Each of `count` places with probability `rate`, in a time that does not grow with `count`."""
    return sorted(stream.choice(count, stream.binomial(count, rate), replace=False).tolist())

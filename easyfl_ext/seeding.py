"""Addressed randomness: a stream depends on its address alone, never on what ran before it."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

__all__ = ["derive_seed", "numpy_generator", "preserved_streams", "seeded", "torch_generator"]


def derive_seed(*address: object) -> int:
    """A 63-bit seed for an address such as (seed, round, client id, purpose), made of ints and strings.

    Args:
        address: Ints and strings, which count by their text and their order.
    """
    text = repr([str(part) for part in address])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def torch_generator(*address: object) -> torch.Generator:
    """A generator whose draws follow from the address alone, as in `(conf.seed, conf.round_id, cid, purpose)`.

    Args:
        address: As for `derive_seed`.
    """
    return torch.Generator().manual_seed(derive_seed(*address))


def numpy_generator(*address: object) -> np.random.Generator:
    """As `torch_generator`, for numpy.

    Args:
        address: As for `derive_seed`.
    """
    return np.random.default_rng(derive_seed(*address))


def seed_globals(*address: object) -> None:
    """Point the global streams of torch, numpy and `random`, which users' code draws from, at an address."""
    seed = derive_seed(*address)
    # torch.manual_seed would also queue a call, with a traceback, for every device kind that is not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class RandomState:
    """A snapshot of the global streams."""

    def __init__(self) -> None:
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        self._numpy = np.random.get_state()
        self._python = random.getstate()

    def is_current(self) -> bool:
        """Whether nothing has been drawn since the snapshot."""
        return self.is_current_on_host() and (self._cuda is None or torch.equal(torch.cuda.get_rng_state(), self._cuda))

    def is_current_on_host(self, with_torch: bool = True) -> bool:
        return (
            (not with_torch or torch.equal(torch.get_rng_state(), self._torch))
            and pickle.dumps(np.random.get_state()) == pickle.dumps(self._numpy)
            and random.getstate() == self._python
        )

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)
        state: Any = self._numpy
        # Numpy reads its key word by word, and seven times faster from a list.
        np.random.set_state((state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state)
        random.setstate(self._python)


@contextmanager
def preserved_streams() -> Iterator[None]:
    """Leave the global streams as the block found them."""
    before = RandomState()
    try:
        yield
    finally:
        before.restore()


@contextmanager
def seeded(*address: object) -> Iterator[None]:
    """Run a block on the streams of an address, leaving no trace on the streams around it.

    Args:
        address: As for `derive_seed`.
    """
    with preserved_streams():
        seed_globals(*address)
        yield

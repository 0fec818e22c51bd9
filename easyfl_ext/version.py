"""The package's version, the format of what a run stores, and the format that the run at hand began under."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

__version__ = "0.2.0"
FORMAT = 3
_began_in: ContextVar[int] = ContextVar("format", default=FORMAT)


@contextmanager
def begun_in(version: int) -> Iterator[None]:
    """For the work on a stored run, which must be read and go on as the release that began it would."""
    token = _began_in.set(version)
    try:
        yield
    finally:
        _began_in.reset(token)


def predates(version: int) -> bool:
    """Whether the run at hand was begun before format `version`. Workers and other threads do not know.

    Args:
        version: A format's number.
    """
    return _began_in.get() < version

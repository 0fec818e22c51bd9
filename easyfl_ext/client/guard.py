"""Puts a time limit on a turn, and words what a hook raises."""

import inspect
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from easyfl_ext.errors import ConfigError, DataError, EasyFLError, StateError, StorageError
from easyfl_ext.execution.numerics import warm_up_optimizers

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class TurnTimeout(BaseException):
    """Not an `Exception`, so that a hook's own `except Exception` cannot swallow it."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return
    warm_up_optimizers()
    outer_imports = _import_depth(inspect.currentframe())

    def interrupt(_: int, frame: FrameType | None) -> None:
        if _import_depth(frame) <= outer_imports:
            raise TurnTimeout(f"the turn ran past server.turn_timeout, {seconds:g} seconds")
        # A package whose import was cut short stays broken for every later turn in this process.
        signal.setitimer(signal.ITIMER_REAL, seconds)

    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _import_depth(frame: FrameType | None) -> int:
    return sum(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in traceback.walk_stack(frame))


def blame(error: BaseException, who: str, round_id: int, stage: str, otherwise: type[EasyFLError]) -> EasyFLError:
    """An error that names who failed, the round and the stage. Its text holds the traceback, to cross processes."""
    where = f"{who} failed in round {round_id}, stage {stage}"
    for kind in (ConfigError, DataError, StateError, StorageError):
        if isinstance(error, kind):
            return kind(f"{where}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE) and "contextlib" not in frame.filename]
    own = own or frames[-3:]
    summary = str(error) if isinstance(error, EasyFLError | TurnTimeout) else f"{type(error).__name__}: {error}"
    lines = "".join(traceback.format_list(own)).rstrip()
    return otherwise(f"{where}: {summary}" + (f"\nTraceback (most recent call last):\n{lines}" if lines else ""))

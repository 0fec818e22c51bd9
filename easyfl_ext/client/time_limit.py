"""`server.turn_timeout`: a time limit on a turn."""

import inspect
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from easyfl_ext.errors import TurnTimeout
from easyfl_ext.training.numerics import warm_up_optimizers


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
    (left, interval), started = signal.setitimer(signal.ITIMER_REAL, seconds), time.monotonic()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if left:
            # The program's own alarm goes on, and rings at once if it is overdue.
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - started), 1e-6), interval)


def _import_depth(frame: FrameType | None) -> int:
    return sum(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in traceback.walk_stack(frame))

"""Lasting processes that each carry out one run at a time, with the parent's registrations."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from typing import TextIO

import loky

from easyfl_ext import registry
from easyfl_ext.config.plugins import load_plugins
from easyfl_ext.errors import ConfigError
from easyfl_ext.tools.sweeps.attempt import Attempt, collected_warnings
from easyfl_ext.tools.sweeps.plan import PlannedRun
from easyfl_ext.training.numerics import Numerics
from easyfl_ext.transport.pickled import Pickled, SharedFile
from easyfl_ext.transport.process import become_worker, worker_variables

_UNSENDABLE = "Your registrations cannot be sent to workers ({!r}). Remove that part, or run with one job."
_WORKER_LOST = "Its worker process died, most likely for want of memory. Try fewer jobs."
_start_error = ""


def attempt_in_workers(
    pending: list[PlannedRun], jobs: int, attempt: Callable[[PlannedRun], Attempt]
) -> Generator[tuple[PlannedRun, Attempt], None, None]:
    """Each run with its outcome, as it ends. Closing the iterator ends the workers."""
    try:
        pickled = Pickled.of(([(entries.named, entries.unnamed) for entries in registry.ALL], Numerics.current()), True)
    except Exception as error:
        raise ConfigError(_UNSENDABLE.format(error)) from None
    briefing, waiting = SharedFile(), deque(pending)
    threads = max(run.tree["execution"]["threads"] for run in pending)
    # A pool for each worker, since loky fails all of a pool's work when one of its workers dies.
    pools: list[loky.ProcessPoolExecutor] = []
    busy: dict[Future[Attempt], tuple[loky.ProcessPoolExecutor, PlannedRun]] = {}
    try:
        pickled.write(briefing.path)
        while waiting or busy:
            while waiting and len(busy) < jobs:
                taken = [pool for pool, _ in busy.values()]
                if len(taken) == len(pools):
                    pools.append(_new_pool(briefing.path, threads))
                pool, run = next(pool for pool in pools if pool not in taken), waiting.popleft()
                busy[_submit(pool, run, attempt)] = pool, run
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                pool, run = busy.pop(future)
                failure = future.exception()
                if failure is not None:
                    pool.shutdown(kill_workers=True)
                    pools.remove(pool)
                    reason = _WORKER_LOST if isinstance(failure, BrokenProcessPool) else f"It ended with {failure!r}."
                yield run, future.result() if failure is None else Attempt("failed", reason, was_killed=True)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
        briefing.close()


def _new_pool(briefing_path: str, threads: int) -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(
        1,
        initializer=_start_worker,
        initargs=(briefing_path, os.getpid()),
        env=worker_variables(threads),
    )


def _submit(
    pool: loky.ProcessPoolExecutor, run: PlannedRun, attempt: Callable[[PlannedRun], Attempt]
) -> Future[Attempt]:
    try:
        return pool.submit(_attempt_here, run, attempt)
    except BrokenProcessPool as error:
        future: Future[Attempt] = Future()
        future.set_exception(error)
        return future


class _NoTerminal:
    """Standard error, on which several runs' progress bars would overwrite each other."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def _start_worker(briefing_path: str, parent: int) -> None:
    global _start_error
    become_worker(parent)
    sys.stderr = sys.stderr and _NoTerminal(sys.stderr)
    try:
        # The parent has already warned of broken plug-ins.
        with collected_warnings():
            load_plugins()
        registrations, numerics = Pickled.read(briefing_path).open()
    except Exception as error:
        _start_error = _UNSENDABLE.format(error)
        return
    numerics.apply()
    for entries, (named, unnamed) in zip(registry.ALL, registrations, strict=True):
        entries.named, entries.unnamed = named, unnamed


def _attempt_here(run: PlannedRun, attempt: Callable[[PlannedRun], Attempt]) -> Attempt:
    return Attempt("failed", _start_error) if _start_error else attempt(run)

"""Lasting worker processes on one machine. Data and weights are mapped into them, not copied."""

import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import psutil
import torch
import tqdm

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.config.environment import default_variables
from easyfl_ext.errors import ConfigError
from easyfl_ext.transport.backend import PoolBackend, WorkerLostError
from easyfl_ext.transport.jobs import Job, JobReport, Result
from easyfl_ext.transport.pickled import Pickled, SharedFile
from easyfl_ext.transport.worker import Briefing, JobAnswer, Worker, pack_shared

#: loky would take a large model for a leak, and restart the worker. Forked ones have the limit of this import.
_NO_LEAK_LIMIT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
with default_variables(_NO_LEAK_LIMIT):
    import loky

_worker: Worker
#: An answer file of this size marks a job that has started and not ended.
_STARTED_SIZE = 1
#: File descriptors for the pool's queues, a pass and the run's own files, and for each worker. A waiting job takes one.
_POOL_DESCRIPTORS, _WORKER_DESCRIPTORS = 24, 2


class _Ticket(NamedTuple):
    future: Future[None]
    answer: SharedFile


class ProcessBackend(PoolBackend[tuple[int, SharedFile], _Ticket]):
    def __init__(self, runtime: ClientRuntime, workers: int, forks: bool = False) -> None:
        """Workers that are forked, where `can_fork` allows it, have torch and the data at once."""
        self.workers, self._device, self._frozen = workers, runtime.device, runtime.frozen
        self._inherited = Briefing.of(runtime) if forks else None
        self._passes = itertools.count()
        self._widest = _spare_descriptors() - _POOL_DESCRIPTORS - _WORKER_DESCRIPTORS * workers
        if self._widest < 2 * workers:
            raise ConfigError(
                f"The limit on open files is {2 * workers - self._widest:.0f} too low for {workers} workers. "
                "Raise it (ulimit -n), lower execution.workers, or use execution.backend=inline."
            )
        briefing = Pickled.of(None) if forks else Briefing.pack(runtime)
        self._briefing = SharedFile()
        try:
            briefing.write(self._briefing.path)
            self._start_pool()
        except OSError as error:
            self._briefing.close()
            raise ConfigError(
                f"Workers cannot start: {error}. They need a /dev/shm that can be written, memory for the data, "
                "and room for more processes. Give them these, or use execution.backend=inline."
            ) from None

    def map(
        self, shared: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[JobReport[Result]]:
        return super().map(shared, jobs, int(min(window, self._widest)), repeats)

    def readiness(self) -> bool | None:
        """None while the workers start, and then whether they could take in the run."""
        if not self._greeting.done():
            return None
        return self._greeting.exception() is None and self._greeting.result()

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._briefing.close()

    def _start_pool(self) -> None:
        devices = None
        if self._device == "cuda":
            devices = loky.backend.get_context().SimpleQueue()
            for worker in range(self.workers):
                devices.put(f"cuda:{worker % torch.cuda.device_count()}")
        self._pool = loky.ProcessPoolExecutor(
            self.workers,
            context=multiprocessing.get_context("fork") if self._inherited else None,
            initializer=_start_worker,
            initargs=(self._inherited or self._briefing.path, os.getpid(), devices),
            env=worker_variables(torch.get_num_threads()),
        )
        self._is_stopped = False
        self._greeting: Future[bool] = self._pool.submit(_is_ready)

    def _publish(self, shared: ReceivedModel) -> tuple[int, SharedFile]:
        pickled = pack_shared(shared, self._frozen)
        if self._is_stopped:
            self._start_pool()
        file = SharedFile()
        pickled.write(file.path)
        return next(self._passes), file

    def _submit(self, published: tuple[int, SharedFile], job: Job[Result]) -> _Ticket:
        answer = SharedFile()
        try:
            future = self._pool.submit(_run_job, published[0], published[1].path, job, answer.path)
        except BrokenProcessPool as error:
            future = Future()
            future.set_exception(error)
        return _Ticket(future, answer)

    def _collect(self, ticket: _Ticket) -> Any:
        try:
            ticket.future.result()
        except BrokenProcessPool as error:
            raise WorkerLostError(str(error)) from error
        answer: JobAnswer = ticket.answer.take().open(self._frozen)
        return answer.deliver()

    def _running(self, tickets: dict[int, _Ticket]) -> list[int]:
        return [place for place, ticket in tickets.items() if os.path.getsize(ticket.answer.path) == _STARTED_SIZE]

    def _recover(self, tickets: dict[int, _Ticket], lost: int) -> list[int]:
        self._pool.shutdown(kill_workers=True)
        failed = [place for place, ticket in tickets.items() if not ticket.future.done() or ticket.future.exception()]
        for place in failed:
            tickets[place].answer.close()
        self._start_pool()
        return failed

    def _release(self, published: tuple[int, SharedFile], tickets: Sequence[_Ticket]) -> None:
        if tickets:
            # Jobs that still ran would write to descriptors that are about to be reused.
            self._pool.shutdown(kill_workers=True)
        for file in (published[1], *(ticket.answer for ticket in tickets)):
            file.close()
        self._is_stopped = bool(tickets)


def worker_variables(threads: int) -> dict[str, str]:
    """What a new loky process must find in its environment."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads)) | _NO_LEAK_LIMIT


def _spare_descriptors() -> float:
    if sys.platform == "win32":
        return math.inf
    limit = os.sysconf("SC_OPEN_MAX")
    return limit - psutil.Process().num_fds() if limit > 0 else math.inf


def can_fork() -> bool:
    """Whether a copy of this process could train: other threads may hold locks, and torch's would be lost."""
    threads = [thread for thread in threading.enumerate() if not isinstance(thread, tqdm.TMonitor)]
    return sys.platform == "linux" and len(threads) == torch.get_num_threads() == 1 and not torch.cuda.device_count()


def _start_worker(briefing: str | Briefing, parent: int, devices: Any) -> None:
    global _worker
    become_worker(parent)
    if isinstance(briefing, Briefing):
        _let_go_of_parents_output()
    opening = briefing if isinstance(briefing, Briefing) else Pickled.read(briefing)
    _worker = Worker(opening, devices and devices.get(), writes_states=True)


def _let_go_of_parents_output() -> None:
    """A forked worker must neither write to the run's logs nor hold its folder's lock."""
    with open(os.devnull, "r+b") as nothing:
        for file in psutil.Process().open_files():
            if file.fd > 2:
                os.dup2(nothing.fileno(), file.fd)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def become_worker(parent: int) -> None:
    """Make this loky process last as long as `parent` does, and no longer."""
    # Ctrl-C reaches the whole process group. The parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _is_ready() -> bool:
    return _worker.is_ready()


def _run_job(number: int, shared_path: str, job: Job[Result], answer_path: str) -> None:
    os.truncate(answer_path, _STARTED_SIZE)
    _worker.run(number, lambda: Pickled.read(shared_path), job).write(answer_path)

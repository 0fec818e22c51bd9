"""`execution.backend: auto`: start inline, and move to workers once they would repay their start-up.

The choice rests on timings, which is safe because every back end gives the same result.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.errors import ConfigError
from easyfl_ext.transport.backend import Backend, InlineBackend
from easyfl_ext.transport.jobs import Job, JobReport, Result
from easyfl_ext.transport.process import ProcessBackend, can_fork
from easyfl_ext.transport.worker import pack_shared

logger = logging.getLogger(__name__)

#: Workers take a few seconds to import torch, so they start only with this much work ahead.
WORTHWHILE_SECONDS = 6.0
#: A forked worker is ready at once, and so repays this share of that.
FORK_SHARE = 0.2
#: Sending out a pass and gathering it costs a few milliseconds.
SHORTEST_PASS_SECONDS = 0.025
#: How much work to watch before trusting an estimate.
SAMPLE_SECONDS = 0.25


class AutoBackend(Backend):
    def __init__(self, runtime: ClientRuntime, workers: int, may_fork: Callable[[], bool] = lambda: False) -> None:
        """`may_fork` says whether copies of this process would still do what it does. It is asked at each pass."""
        self._may_fork, self._is_forked = may_fork, False
        self._runtime, self.workers = runtime, workers
        self._inline = InlineBackend(runtime)
        self._pool: ProcessBackend | None = None
        self._may_start, self._has_run_inline = workers > 1, False
        self._spent: dict[type, tuple[float, float]] = {}

    def map(
        self, shared: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[JobReport[Result]]:
        if self._is_forked and not self._may_fork():
            logger.info("Ending the forked workers: a global that the model or a loss uses has changed.")
            self.close()
            self._pool, self._is_forked, self._may_start = None, False, True
        total_cost = sum(job.cost for job in jobs)
        for place, job in enumerate(jobs):
            # On a GPU a lone job goes to the workers too: this process shares its card with the first of them.
            if (len(jobs) > 1 or self._runtime.device != "cpu") and (pool := self._ready_pool()):
                if self._has_run_inline and self._runtime.device != "cpu":
                    self._runtime.leave_device()
                self._has_run_inline = False
                yield from pool.map(shared, jobs[place:], window, repeats)
                return
            started, self._has_run_inline = time.perf_counter(), True
            (result,) = self._inline.map(shared, [job], window, repeats)
            seconds_a_pass = self._pace(job, time.perf_counter() - started) * total_cost
            if self._may_start and len(jobs) > 1 and seconds_a_pass > SHORTEST_PASS_SECONDS:
                forks = can_fork() and self._may_fork()
                if seconds_a_pass * repeats > WORTHWHILE_SECONDS * (FORK_SHARE if forks else 1):
                    self._start_pool(shared, forks)
            yield result

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _pace(self, job: Job[Result], seconds: float) -> float:
        """Seconds for a unit of cost of this kind of job, or 0 while it is too early to say."""
        if type(job) not in self._spent:
            # The first job pays for lazy imports.
            self._spent[type(job)] = (0.0, 0.0)
            return 0.0
        spent, cost = self._spent[type(job)]
        spent, cost = self._spent[type(job)] = (spent + seconds, cost + job.cost)
        return spent / cost if spent > SAMPLE_SECONDS and cost else 0.0

    def _start_pool(self, shared: ReceivedModel, forks: bool) -> None:
        self._may_start = False
        try:
            pack_shared(shared, self._runtime.frozen)
            self._pool = ProcessBackend(self._runtime, self.workers, forks)
        except (ConfigError, OSError) as error:
            logger.info("Staying in one process: %s", error)
        else:
            self._is_forked = forks
            logger.info("Starting %d workers, which take over when they are ready.", self.workers)

    def _ready_pool(self) -> ProcessBackend | None:
        readiness = self._pool.readiness() if self._pool else None
        if readiness is False:
            logger.info(
                "Staying in one process: the workers could not load the run. execution.backend=process says why."
            )
            self.close()
            self._pool = None
        return self._pool if readiness else None

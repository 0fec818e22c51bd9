"""The one seam between a round and the places where its jobs run."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.errors import TrainingError
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.transport.jobs import Job, JobReport, Result

logger = logging.getLogger(__name__)
ATTEMPTS = 3


Published = TypeVar("Published")
Ticket = TypeVar("Ticket")


class Backend(ABC):
    workers = 1

    @abstractmethod
    def map(
        self, shared: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[JobReport[Result]]:
        """Each job's result, in the jobs' order.

        At most about `window` results wait for their turn at once. `repeats` is how often such a pass is yet to come.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """End every worker."""


class InlineBackend(Backend):
    def __init__(self, runtime: ClientRuntime) -> None:
        self._runtime = runtime

    def map(
        self, shared: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[JobReport[Result]]:
        for job in jobs:
            # A job in a worker would leave this process's streams alone too.
            with preserved_streams():
                result = job.run(self._runtime, shared)
            yield result


class WorkerLostError(Exception):
    """A worker ended before it had answered."""


class PoolBackend(Backend, Generic[Published, Ticket]):
    """Orders and balances the jobs of a pool of workers, and runs a lost worker's jobs again."""

    @abstractmethod
    def _publish(self, shared: ReceivedModel) -> Published:
        """Make `shared` available to the workers, once for all jobs."""

    @abstractmethod
    def _submit(self, published: Published, job: Job[Result]) -> Ticket:
        """Start a job, and return a ticket for it."""

    @abstractmethod
    def _collect(self, ticket: Ticket) -> Any:
        """Wait for a job's result. Raises `WorkerLostError`."""

    def _recover(self, tickets: dict[int, Ticket], lost: int) -> list[int]:
        """Mend the pool after job `lost` failed with its worker. Returns the jobs to submit again."""
        return [lost]

    def _running(self, tickets: dict[int, Ticket]) -> list[int]:
        """The jobs that had started and not ended when a worker was lost, where that is known."""
        return []

    def _release(self, published: Published, tickets: Sequence[Ticket]) -> None:
        """Free what a pass holds."""

    def map(
        self, shared: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[JobReport[Result]]:
        window = max(window, 2 * self.workers)
        published = self._publish(shared)
        tickets: dict[int, Ticket] = {}
        losses: Counter[int] = Counter()

        def submit(places: Sequence[int]) -> None:
            # The longest first, so that no worker is left with a long one at the end.
            for place in sorted(places, key=lambda place: -jobs[place].cost):
                tickets[place] = self._submit(published, jobs[place])

        try:
            submit(range(min(window, len(jobs))))
            place = 0
            while place < len(jobs):
                try:
                    result = self._collect(tickets[place])
                except WorkerLostError as error:
                    losses[place] += 1
                    if losses[place] == ATTEMPTS:
                        suspects = " or ".join(str(jobs[running]) for running in self._running(tickets) or [place])
                        raise TrainingError(
                            f"A worker died {ATTEMPTS} times, in {suspects}. If memory ran out, lower "
                            f"execution.workers; execution.backend=inline shows a crash directly. {error}"
                        ) from None
                    logger.warning("A worker died. Its work runs again, with the same result.")
                    submit(self._recover(tickets, place))
                    continue
                del tickets[place]
                submit(range(place + window, min(place + window + 1, len(jobs))))
                place += 1
                yield result
        finally:
            self._release(published, list(tickets.values()))

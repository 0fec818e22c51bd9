"""A server's way to its clients: cuts a cohort into jobs, runs them on the back end, and holds the saved states."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from easyfl_ext.client.base import MANAGED_ATTRIBUTES
from easyfl_ext.client.batching import model_obstacle
from easyfl_ext.client.context import Dispatch, Site
from easyfl_ext.client.turn import TRAIN_RECORD, Turn
from easyfl_ext.errors import StateError
from easyfl_ext.execution.backend import Backend, Job
from easyfl_ext.metrics import Metrics
from easyfl_ext.models.weights import structure
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.server.handles import ClientList
from easyfl_ext.server.jobs import SliceJob, Tested, TestJob, Trained, TrainJob
from easyfl_ext.storage.state_store import SavedState, StateStore

logger = logging.getLogger(__name__)

# Chunks follow from the cohort and the model alone, never from the workers, since they fix the order of the sums.
LARGEST_CHUNK, FEWEST_CHUNKS = 8, 16
LARGEST_STACK, STACK_BYTES, SLICE_SAMPLES = 25, 32 * 2**20, 1024
#: On a GPU, stacks and slices are this many times as large.
GPU_SCALE = 8
#: Where there are lanes, a job has several chunks, up to this many clients. That changes no sum.
LARGEST_JOB, JOB_BYTES = 64, 1024 * 2**20
#: Results that wait for an earlier job's may take about this much memory.
WINDOW_BYTES, LARGEST_WINDOW = 128 * 2**20, 32


class Federation:
    def __init__(self, site: Site, store: StateStore, backend: Backend, trial_batch: Any) -> None:
        """`trial_batch` is a few samples on which to try stacking a model, or None where clients train one by one."""
        self.site, self.store, self.backend, self._trial_batch = site, store, backend, trial_batch
        self._stackable: list[Any] = []
        self.clients = ClientList(self, site.data.train.users)
        #: Gives what the server would send out now.
        self.current_dispatch: Callable[[], Dispatch]
        #: Gives the run's secret key.
        self.secret: Callable[[], bytes]
        #: Where the global model and the server's mathematics are.
        self.server_device = "cpu"
        #: How many steps took each path in this process and its workers.
        self.counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._scale = GPU_SCALE if site.streams else 1

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def end_training(self) -> None:
        self.site.release()
        if counts := {path: count for path, count in sorted(self.counts.items()) if count}:
            logger.info("Steps by path: %s.", ", ".join(f"{count:,} {path}" for path, count in counts.items()))

    def train(
        self, dispatch: Dispatch, cids: Sequence[str], rule: Rule, sends_models: bool, repeats: float
    ) -> Iterator[Trained]:
        """The results of the cohort's chunks, in selection order."""
        batched = self._can_stack(dispatch.model)
        if batched:
            model_bytes = sum(weight.nbytes for weight in dispatch.weights.values())
            largest = max(2, min(LARGEST_STACK, STACK_BYTES // max(model_bytes, 1)) * self._scale)
            # An even number of stacks suits the usual numbers of cores.
            fewest = 2 if self._scale == 1 else 1
            stacks = fewest * math.ceil(len(cids) / (fewest * largest))
            chunk = size = math.ceil(len(cids) / stacks) if len(cids) > 3 else len(cids)
        else:
            chunk = _chunk_size(len(cids))
            size = chunk * self._chunks_a_job(len(cids), chunk, dispatch.model_bytes * (chunk if sends_models else 1))
        jobs = [TrainJob(*part, rule, batched, sends_models, chunk) for part in self._chunks(cids, size, "train")]
        results_each = size if sends_models else size // max(chunk, 1)
        for results in self._map(dispatch, jobs, _window(dispatch.model_bytes * results_each), repeats):
            yield from results

    def test_clients(
        self, dispatch: Dispatch, cids: Sequence[str], split: str, personal: bool, repeats: float
    ) -> Iterator[Tested]:
        jobs = [TestJob(*chunk, split, personal) for chunk in self._chunks(cids, _chunk_size(len(cids)), split)]
        return self._map(dispatch, jobs, LARGEST_WINDOW, repeats)

    def test_global(self, dispatch: Dispatch, split: str, batch_size: int, repeats: float) -> Metrics:
        count = getattr(self.site.data, split).size(None)
        step = max(1, SLICE_SAMPLES * self._scale // batch_size) * batch_size
        jobs = [SliceJob(split, start, min(start + step, count), batch_size) for start in range(0, count, step)]
        metrics = Metrics()
        for part in self._map(dispatch, jobs, LARGEST_WINDOW, repeats):
            metrics.merge(part)
        return metrics

    def client_model(self, cid: str) -> nn.Module:
        """The global model with a client's personal parts."""
        with self._visit(cid) as turn:
            return turn.receive("client_test", personal=True)

    def read_attribute(self, cid: str, name: str) -> Any:
        with self._visit(cid) as turn:
            turn.wake()
        return turn.train_record()[name] if name in turn.train_record() else getattr(turn.client, name)

    def write_attribute(self, cid: str, name: str, value: Any) -> None:
        if name in MANAGED_ATTRIBUTES and name not in TRAIN_RECORD:
            raise StateError(
                f"A client's '{name}' is set anew at each turn, so a server cannot write it. "
                "Use an attribute of your own, or the server's broadcast."
            )
        with self._visit(cid) as turn:
            model = turn.wake()
            if name in TRAIN_RECORD:
                turn.train_record()[name] = value
            else:
                setattr(turn.client, name, value)
            self.store.put(cid, turn.save(model))

    def _map(self, dispatch: Dispatch, jobs: Sequence[Job], window: int, repeats: float) -> Iterator[Any]:
        for report in self.backend.map(dispatch, jobs, window, repeats):
            self.counts.update(report.counts)
            for warning in report.warnings:
                self.warn_once(warning)
            yield report.result

    def _chunks_a_job(self, cohort: int, chunk: int, result_bytes: int) -> int:
        if self.site.streams is None:
            return 1
        clients = min(LARGEST_JOB, math.ceil(cohort / self.backend.workers))
        return max(1, min(math.ceil(clients / chunk), JOB_BYTES // max(result_bytes, 1)))

    def _can_stack(self, model: nn.Module) -> bool:
        """A server may have changed the model since the run began, so each new structure is tried."""
        if self._trial_batch is None:
            return False
        if (now := structure(model)) != self._stackable:
            if obstacle := model_obstacle(model, self.site.objective, self._trial_batch, self.site.device):
                self.warn_once(f"Clients take the ordinary path with the server's new model: {obstacle}.")
                return False
            self._stackable = now
        return True

    @contextmanager
    def _visit(self, cid: str) -> Iterator[Turn]:
        turn = Turn(
            self.site, replace(self.current_dispatch(), device=self.site.device), cid, self.store.get(cid), "visit"
        )
        with preserved_streams(), turn.active():
            yield turn

    def _chunks(self, cids: Sequence[str], size: int, split: str) -> Iterator[tuple[dict[str, SavedState | None], int]]:
        data = getattr(self.site.data, split)
        for start in range(0, len(cids), max(size, 1)):
            chunk = cids[start : start + size]
            yield {cid: self.store.get(cid) for cid in chunk}, sum(data.size(cid) for cid in chunk)


def _chunk_size(cohort: int) -> int:
    return max(1, min(LARGEST_CHUNK, cohort // FEWEST_CHUNKS))


def _window(result_bytes: int) -> int:
    return min(LARGEST_WINDOW, WINDOW_BYTES // max(result_bytes, 1))

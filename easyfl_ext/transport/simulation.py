"""The transport to simulated clients. It cuts an exchange into jobs for a back end, and encodes nothing."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from easyfl_ext.client.base import MANAGED_ATTRIBUTES
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.client.stacking import model_obstacle
from easyfl_ext.client.turn import TRAIN_RECORD, Turn
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Batch
from easyfl_ext.errors import ConfigError, StateError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.transport.backend import Backend, InlineBackend
from easyfl_ext.transport.base import Sum, SummedChunk, Summing, Transport, chunk_size
from easyfl_ext.transport.jobs import EarlierJob, Job, SliceJob, States, TestJob, TrainJob
from easyfl_ext.transport.single_uploads import SingleUploads
from easyfl_ext.weights.named import structure

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

LARGEST_STACK, STACK_BYTES, SLICE_SAMPLES = 25, 32 * 2**20, 1024
#: On a GPU, stacks and slices are this many times as large.
GPU_SCALE = 8
#: Where there are lanes, a job has several chunks, up to this many clients. That changes no sum.
LARGEST_JOB, JOB_BYTES = 64, 1024 * 2**20
#: Results that wait for an earlier job's may take about this much memory.
WINDOW_BYTES, LARGEST_WINDOW = 128 * 2**20, 32


class Simulation(Transport):
    def __init__(self, runtime: ClientRuntime, trial_batch: Batch | None, warn: Callable[[str], None]) -> None:
        """`trial_batch` is a few samples on which to try stacking a model, or None where clients train one by one."""
        self.runtime, self._trial_batch, self._warn = runtime, trial_batch, warn
        self.backend: Backend = InlineBackend(runtime)
        self._stackable: list[object] = []
        #: How many steps took each path in this process and its workers.
        self._counts: Counter[str] = Counter()
        self._scale = GPU_SCALE if runtime.streams else 1

    @contextmanager
    def running_on(self, backend: Backend) -> Iterator[None]:
        """Use a back end's workers for a time. Afterwards they, and the memory that training took, are gone."""
        self.backend = backend
        try:
            yield
        finally:
            backend.close()
            self.backend = InlineBackend(self.runtime)
            self.runtime.release()
            if counts := {path: count for path, count in sorted(self._counts.items()) if count}:
                logger.info("Steps by path: %s.", ", ".join(f"{count:,} {path}" for path, count in counts.items()))

    def clients(self, split: str) -> Sequence[str]:
        data = getattr(self.runtime.data, split)
        return () if data is None else data.users

    def size(self, cid: str, split: str) -> int:
        return getattr(self.runtime.data, split).size(cid)

    def tasks(self, cid: str) -> list[str] | None:
        return self.runtime.tasks_of(cid)

    def exchange(self, instruction: Instruction, cids: Sequence[str]) -> Iterator[Reply]:
        return (self.runtime.answer(instruction, cid) for cid in cids)

    def commit(self, cid: str) -> None:
        self.runtime.commit(cid)

    def discard(self, cid: str) -> None:
        self.runtime.discard(cid)

    def train(
        self, download: ReceivedModel, cids: Sequence[str], summing: Summing[Sum], repeats: float
    ) -> Iterator[SummedChunk[Sum]]:
        batched, sends_models = self._can_stack(download.model), download.instruction.wants_weights
        if batched:
            chunk = size = self._stack_size(len(cids), sum(weight.nbytes for weight in download.weights.values()))
        else:
            chunk = chunk_size(len(cids))
            size = chunk * self._chunks_a_job(len(cids), chunk, download.model_bytes * (chunk if sends_models else 1))
        jobs = [TrainJob(*part, summing, batched, chunk) for part in self._chunks(cids, size, "train")]
        result_bytes = download.model_bytes * (size if sends_models else size // max(chunk, 1))
        for chunks in self._map(download, jobs, min(LARGEST_WINDOW, WINDOW_BYTES // max(result_bytes, 1)), repeats):
            for total, outcomes in chunks:
                for outcome in outcomes:
                    self.runtime.stage(outcome)
                models = {outcome.reply.cid: outcome.model for outcome in outcomes if outcome.model is not None}
                yield SummedChunk([outcome.reply for outcome in outcomes], total, models)

    def train_apart(self, download: ReceivedModel, turns: Mapping[str, bytes], repeats: float) -> Iterator[Reply]:
        parts = zip(self._chunks(list(turns), 1, "train"), turns.values(), strict=True)
        jobs = [EarlierJob(*part, SingleUploads(), False, 1, encoded) for part, encoded in parts]
        for ((apart, (outcome,)),) in self._map(download, jobs, LARGEST_WINDOW, repeats):
            self.runtime.stage(outcome)
            yield apart.restore(outcome.reply)

    def test(self, download: ReceivedModel, cids: Sequence[str], repeats: float) -> Iterator[Reply]:
        jobs = [TestJob(*part) for part in self._chunks(cids, chunk_size(len(cids)), download.instruction.split)]
        for replies in self._map(download, jobs, LARGEST_WINDOW, repeats):
            yield from replies

    def evaluate(self, download: ReceivedModel, batch_size: int, repeats: float) -> Metrics:
        """The global model on the whole of a set that the server holds. The workers share the rows."""
        count = getattr(self.runtime.data, download.instruction.split).size(None)
        step = max(1, SLICE_SAMPLES * self._scale // batch_size) * batch_size
        jobs = [SliceJob(start, min(start + step, count), batch_size) for start in range(0, count, step)]
        metrics = Metrics()
        for part in self._map(download, jobs, LARGEST_WINDOW, repeats):
            metrics.merge(part)
        return metrics

    def training_data(self) -> FederatedDataset:
        return self.runtime.data.train

    def client_model(self, download: ReceivedModel, cid: str) -> nn.Module:
        with self._visit(download, cid) as turn:
            model = turn.receive(personal=True)
        if turn.scope.is_untrained:
            raise ConfigError(
                f"Client {cid!r} never trained, so its personal parts are still as they were built. "
                "With more server.rounds or server.clients_per_round, every client takes part."
            )
        return model

    def read_attribute(self, download: ReceivedModel, cid: str, name: str) -> object:
        with self._visit(download, cid) as turn:
            turn.wake()
        if name in turn.train_record():
            return turn.train_record()[name]
        if name in TRAIN_RECORD and not self.runtime.keeps_train_record:
            raise ConfigError(f"A client's '{name}' is saved only for a server class that is not self_contained.")
        return getattr(turn.client, name)

    def write_attribute(self, download: ReceivedModel, cid: str, name: str, value: object) -> None:
        if name in MANAGED_ATTRIBUTES and name not in TRAIN_RECORD:
            raise StateError(
                f"A client's '{name}' is set anew at each turn, so a server cannot write it. "
                "Use an attribute of your own, or the server's broadcast."
            )
        with self._visit(download, cid) as turn:
            model = turn.wake()
            if name in TRAIN_RECORD:
                turn.train_record()[name] = value
            else:
                setattr(turn.client, name, value)
            self.runtime.states.put(cid, turn.save(model))

    @contextmanager
    def _visit(self, download: ReceivedModel, cid: str) -> Iterator[Turn]:
        download.device = self.runtime.device
        turn = Turn(self.runtime, download, cid, self.runtime.states.get(cid), is_visit=True)
        with preserved_streams(), turn.active():
            yield turn

    def _map(
        self, download: ReceivedModel, jobs: Sequence[Job[Result]], window: int, repeats: float
    ) -> Iterator[Result]:
        for report in self.backend.map(download, jobs, window, repeats):
            self._counts.update(report.counts)
            for warning in report.warnings:
                self._warn(warning)
            yield report.result

    def _stack_size(self, clients: int, model_bytes: int) -> int:
        largest = max(2, min(LARGEST_STACK, STACK_BYTES // max(model_bytes, 1)) * self._scale)
        # An even number of stacks suits the usual numbers of cores.
        fewest = 2 if self._scale == 1 else 1
        stacks = fewest * math.ceil(clients / (fewest * largest))
        return math.ceil(clients / stacks) if clients > 3 else clients

    def _chunks_a_job(self, clients: int, chunk: int, result_bytes: int) -> int:
        if self.runtime.streams is None:
            return 1
        each = min(LARGEST_JOB, math.ceil(clients / self.backend.workers))
        return max(1, min(math.ceil(each / chunk), JOB_BYTES // max(result_bytes, 1)))

    def _can_stack(self, model: nn.Module) -> bool:
        """A server may have changed the model since the run began, so each new structure is tried."""
        if self._trial_batch is None:
            return False
        if (now := structure(model)) != self._stackable:
            if obstacle := model_obstacle(model, self.runtime.objective, self._trial_batch, self.runtime.device):
                self._warn(f"Clients take the ordinary path with the server's new model: {obstacle}.")
                return False
            self._stackable = now
        return True

    def _chunks(self, cids: Sequence[str], size: int, split: str) -> Iterator[tuple[States, int]]:
        for start in range(0, len(cids), max(size, 1)):
            chunk = cids[start : start + size]
            yield {cid: self.runtime.states.get(cid) for cid in chunk}, sum(self.size(cid, split) for cid in chunk)

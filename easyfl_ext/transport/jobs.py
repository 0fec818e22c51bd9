"""The units of work that a back end runs: a chunk of training turns, of test turns, or a slice of a test set."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from easyfl_ext.client import proof
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.client.stacking import in_stack_order, needs_no_models, train_together
from easyfl_ext.client.turn import Outcome, Turn
from easyfl_ext.errors import TrainingError, blame, first_line
from easyfl_ext.figures.ledger import Ledger, read_together
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, Reply, decode
from easyfl_ext.seeding import seed_globals
from easyfl_ext.storage.state_store import LARGE_STATE, Location, SavedState, write_states
from easyfl_ext.storage.values import Held
from easyfl_ext.tasks.scope import TurnScope, in_proof
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.transport.base import StackSum, Sum, Summing, add_to_sum
from easyfl_ext.weights import load_weights

Result = TypeVar("Result")
States = dict[str, SavedState | None]


@dataclass
class JobReport(Generic[Result]):
    """A job's result, how many of its steps took each path, and why any took a slower one."""

    result: Result
    counts: Counter[str]
    warnings: list[str]


class Job(ABC, Generic[Result]):
    """A job on a worker's engine. It is a function, so it may run anywhere, and again where memory runs short."""

    #: Roughly how long it takes beside the others of its pass.
    cost: float

    def run(self, runtime: ClientRuntime, download: ReceivedModel) -> JobReport[Result]:
        engine = runtime.engine
        result = engine.attempt(lambda: self.work(runtime, runtime.place(download)))
        return JobReport(result, *engine.take_notes())

    def without_files(self, runtime: ClientRuntime) -> "Job[Result]":
        """The same job for a machine that cannot read this one's files."""
        return self

    @abstractmethod
    def work(self, runtime: ClientRuntime, download: ReceivedModel) -> Result: ...


@dataclass
class ClientsJob(Job[Result]):
    """Some clients, in order, with their saved states."""

    states: States
    cost: float

    def __str__(self) -> str:
        return f"the turn of client {', '.join(repr(cid) for cid in self.states)}"

    def without_files(self, runtime: ClientRuntime) -> Job[Result]:
        states: States = {
            cid: state.read(runtime.state_folder) if isinstance(state, Location) else state
            for cid, state in self.states.items()
        }
        return replace(self, states=states)


@dataclass
class _Chunk(Generic[Sum]):
    """Turns whose work is on the device, and their sum. A `careful` chunk has read its ledgers turn by turn."""

    download: ReceivedModel
    states: States
    total: Sum
    careful: bool
    outcomes: list[Outcome] = field(default_factory=list)
    ledgers: list[Ledger] = field(default_factory=list)
    #: The lane that last added to the sum.
    lane: Lane | None = None

    def take(self, outcome: Outcome, ledger: Ledger, lane: Lane) -> None:
        if outcome.reply.status == "failed":
            self.outcomes.append(outcome)
            return
        self.ledgers.append(ledger)
        self.outcomes.append(outcome.judged(ledger) if self.careful else outcome)
        # Lanes add in the clients' order, however they overtake each other.
        if self.lane is not None and self.lane is not lane and self.lane.stream:
            self.lane.stream.rejoin()
        add_to_sum(self.total, self.outcomes[-1].reply, self.download.instruction)
        self.lane = lane


@dataclass
class TrainJob(ClientsJob[list[tuple[Sum, list[Outcome]]]]):
    """Chunks of `chunk` clients, each with a partial sum. Losses and the check for NaN are read once, at the end."""

    summing: Summing[Sum]
    batched: bool
    chunk: int
    #: Whether a worker may put large states into files. The next checkpoint deletes those that are not committed.
    files_states: ClassVar[bool] = True

    def run(self, runtime: ClientRuntime, download: ReceivedModel) -> JobReport[list[tuple[Sum, list[Outcome]]]]:
        def first_turns() -> tuple[list[Outcome], list[Tensor]]:
            states = dict(itertools.islice(self.states.items(), self.chunk if self.batched else proof.CLIENTS))
            totals, outcomes = zip(*replace(self, states=states).work(runtime, runtime.place(download)), strict=True)
            return list(itertools.chain(*outcomes)), [tensor for total in totals for tensor in total.tensors()]

        if proof.is_due(runtime.engine, len(self.states)):
            runtime.place(download)
            proof.prove(runtime.engine, first_turns, len(self.states))
        return super().run(runtime, download)

    def work(self, runtime: ClientRuntime, download: ReceivedModel) -> list[tuple[Sum, list[Outcome]]]:
        # Where reading costs nothing, a user's hooks need not run twice for the sake of one bad client.
        is_checked_on_cpu = runtime.engine.checks_models and runtime.streams is None
        careful = is_checked_on_cpu or download.instruction.wants_weights or runtime.turn_timeout is not None
        clients, turns = list(self.states.items()), itertools.count()
        parts = [dict(clients[start : start + self.chunk]) for start in range(0, len(clients), self.chunk)]
        chunks = [self._queue(states, runtime, download, careful, turns, True) for states in parts]
        _read(chunks, runtime)
        for place, chunk in enumerate(chunks):
            if not chunk.careful and not all(ledger.is_finite for ledger in chunk.ledgers):
                # The sum is spoilt. Turns are functions, so they can run again, each with its own check.
                chunks[place] = self._queue(chunk.states, runtime, download, True, turns, False)
                _read([chunks[place]], runtime)
        writes = runtime.writes_states and self.files_states and not in_proof.get()
        for outcome in [outcome for chunk in chunks for outcome in chunk.outcomes]:
            outcome.reply.tracked.settled()
            if writes and isinstance(outcome.state, Held) and len(outcome.state) >= LARGE_STATE:
                (outcome.state,) = write_states(runtime.state_folder, {outcome.reply.cid: outcome.state}).values()
        return [(chunk.total, chunk.outcomes) for chunk in chunks]

    def _queue(
        self,
        states: States,
        runtime: ClientRuntime,
        download: ReceivedModel,
        careful: bool,
        turns: Iterator[int],
        may_sum_stack: bool,
    ) -> _Chunk[Sum]:
        reason = ""
        if self.batched and len(states) > 1:
            total = self.summing.start(download.layout)
            takes_stack = may_sum_stack and isinstance(total, StackSum) and total.takes_stacks
            is_summed = takes_stack and needs_no_models(runtime, download)
            try:
                # Where no client's update is formed, only the sum can be checked.
                return _queue_together(_Chunk(download, states, total, careful and not is_summed), runtime, is_summed)
            except Exception as error:
                if runtime.engine.must_handle(error):
                    raise
                reason, runtime.engine.lane(0).bench = first_line(error), None
        chunk = _Chunk(download, states, self.summing.start(download.layout), careful)
        for cid, state in states.items():
            with runtime.engine.lane(next(turns)).occupied() as lane:
                _queue_turn(chunk, Turn(runtime, download, cid, state, lane), lane)
        # A client's own fault has been raised or noted by now, and was not the stack's.
        if reason and not any(outcome.reply.status == "failed" for outcome in chunk.outcomes):
            runtime.engine.warnings.append(f"A stack of clients failed, so they take the ordinary path: {reason}")
        return chunk


@dataclass
class EarlierJob(TrainJob[Sum]):
    """Turns from an earlier version of the model, whose encoded instruction the job brings along."""

    encoded: bytes
    files_states = False

    def work(self, runtime: ClientRuntime, download: ReceivedModel) -> list[tuple[Sum, list[Outcome]]]:
        instruction, model = cast(Instruction, decode(self.encoded)), download.copier.copy(runtime.device)
        load_weights(model, instruction.weights)
        earlier = ReceivedModel(instruction, model)
        earlier.unsent = download.unsent
        return super().work(runtime, runtime.place(earlier))


def _queue_turn(chunk: _Chunk[Sum], turn: Turn, lane: Lane) -> None:
    """A function of its own, so that the turn has let go of the lane's model before the next one asks for it."""
    chunk.take(turn.run(chunk.careful), turn.scope.ledger, lane)


def _queue_together(chunk: _Chunk[Sum], runtime: ClientRuntime, is_summed: bool) -> _Chunk[Sum]:
    turns = [Turn(runtime, chunk.download, cid, state) for cid, state in chunk.states.items()]
    shared = Ledger()
    for turn in turns:
        turn.scope.ledger = shared
    with runtime.engine.lane(0).occupied() as lane:
        updates = train_together(stacked := in_stack_order(turns), lane, is_summed)
        for turn in turns:
            # Each client is judged by itself, once the stack's losses are in.
            turn.scope.ledger = Ledger(after=shared)
            with turn.active():
                outcome = turn.finish(chunk.careful, has_update=not updates)
            chunk.take(outcome, turn.scope.ledger, lane)
    if updates:
        replies = {outcome.reply.cid: outcome.reply for outcome in chunk.outcomes}
        _, buffers = chunk.download.starts
        cast(StackSum, chunk.total).add_stack([replies[turn.cid] for turn in stacked], updates, buffers)
    return chunk


def _read(chunks: list[_Chunk[Sum]], runtime: ClientRuntime) -> None:
    runtime.engine.rejoin()
    for chunk in chunks:
        if not chunk.careful:
            chunk.ledgers.append(Ledger())
            chunk.ledgers[-1].require_finite(chunk.total.tensors())
    read_together(ledger for chunk in chunks for ledger in chunk.ledgers)


@dataclass
class TestJob(ClientsJob[list[Reply]]):
    def work(self, runtime: ClientRuntime, download: ReceivedModel) -> list[Reply]:
        replies = []
        for cid, state in self.states.items():
            with runtime.engine.lane(0).occupied() as lane:
                replies.append(Turn(runtime, download, cid, state, lane).run().reply)
        return replies


@dataclass
class SliceJob(Job[Metrics]):
    """The global model on the rows `start` to `stop` of a test set."""

    start: int
    stop: int
    batch_size: int

    def __post_init__(self) -> None:
        self.cost = self.stop - self.start

    def __str__(self) -> str:
        return "the server's evaluation"

    def work(self, runtime: ClientRuntime, download: ReceivedModel) -> Metrics:
        instruction = download.instruction
        samples = getattr(runtime.device_data, instruction.split).samples()
        batches = map(samples.fetch, torch.arange(self.start, self.stop).split(self.batch_size))
        scope = TurnScope((), channels_last=runtime.uses_channels_last(download), warnings=runtime.engine.warnings)
        scope.uses_onednn = runtime.uses_onednn
        with runtime.engine.lane(0).occupied() as scope.lane, scope.entered():
            seed_globals(runtime.seed, "evaluate", instruction.split, self.start)
            try:
                return evaluate(download.copy_of_model(scope.lane), batches, runtime.objective, runtime.device)
            except Exception as error:
                raise blame(error, "The server", instruction.round_id, "test_in_server", TrainingError) from error

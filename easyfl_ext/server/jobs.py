"""The units of work that a back end runs: a chunk of training turns, of test turns, or a slice of a test set."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from easyfl_ext.client.batching import train_together
from easyfl_ext.client.context import Dispatch, Site
from easyfl_ext.client.guard import blame
from easyfl_ext.client.turn import Outcome, Turn
from easyfl_ext.errors import ClientError, DataError, TrainingError, first_line
from easyfl_ext.ledger import Ledger, read_together
from easyfl_ext.metrics import Metrics
from easyfl_ext.scope import TurnScope
from easyfl_ext.seeding import seed_globals
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.storage.state_store import LARGE_STATE, Location, SavedState, write_states
from easyfl_ext.storage.values import Held
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.training.lanes import Lane

Chunk = TypeVar("Chunk", bound="ClientChunk")
States = dict[str, SavedState | None]


class Report(NamedTuple):
    """A job's result, how many of its steps took each path, and why any took a slower one."""

    result: Any
    counts: Counter[str]
    warnings: list[str]


class EngineJob(ABC):
    """A job on a worker's engine. It is a function, so where memory runs short it starts again with less."""

    def run(self, site: Site, dispatch: Dispatch) -> Report:
        engine = site.engine
        while True:
            engine.counts.clear()
            try:
                result = self.work(site, dispatch.at(site))
                is_short = False
            except Exception as error:
                if not (is_short := _asks_for_less(error, site)):
                    raise
            finally:
                engine.rejoin()
            if is_short:
                engine.shrink()
            elif not engine.must_repeat():
                break
        warnings, engine.warnings = engine.warnings, []
        return Report(result, engine.counts.copy(), warnings)

    @abstractmethod
    def work(self, site: Site, dispatch: Dispatch) -> Any: ...


def _asks_for_less(error: BaseException, site: Site) -> bool:
    is_out_of_memory = any(isinstance(cause, torch.cuda.OutOfMemoryError) for cause in (error, error.__cause__))
    return is_out_of_memory and site.engine.can_shrink()


@dataclass
class ClientChunk(EngineJob):
    """Some clients, in selection order, with their saved states."""

    states: States
    cost: float

    def __str__(self) -> str:
        return f"the turn of client {', '.join(repr(cid) for cid in self.states)}"

    def without_files(self: Chunk, site: Site) -> Chunk:
        states: States = {
            cid: state.read(site.state_folder) if isinstance(state, Location) else state
            for cid, state in self.states.items()
        }
        return replace(self, states=states)


@dataclass
class Trained:
    """A chunk's partial sum, and its clients' outcomes without their updates. `failures` are errors to be skipped."""

    aggregate: Aggregate
    outcomes: list[Outcome] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass
class _Queued:
    """A chunk whose work is on the device. A `careful` one has read its ledgers turn by turn."""

    states: States
    trained: Trained
    careful: bool
    ledgers: list[Ledger] = field(default_factory=list)
    #: The lane that last added to the partial sum.
    lane: Lane | None = None


@dataclass
class TrainJob(ClientChunk):
    """Chunks of `chunk` clients, each with a partial sum. Losses and the check for NaN are read once, at the end."""

    rule: Rule
    batched: bool
    sends_models: bool
    chunk: int

    def work(self, site: Site, dispatch: Dispatch) -> list[Trained]:
        # Where reading costs nothing, a user's hooks need not run twice for the sake of one bad client.
        is_own_on_cpu = site.engine.runs_own_code and site.streams is None
        careful = is_own_on_cpu or self.sends_models or site.turn_timeout is not None
        cids, turns = list(self.states), itertools.count()
        chunks = [cids[start : start + self.chunk] for start in range(0, len(cids), self.chunk)]
        queued = [self._queue({cid: self.states[cid] for cid in own}, site, dispatch, careful, turns) for own in chunks]
        self._read(queued, site)
        for place, part in enumerate(queued):
            if not part.careful and not all(ledger.is_finite for ledger in part.ledgers):
                # The sum is spoilt. Turns are functions, so they can run again, each with its own check.
                queued[place] = self._queue(part.states, site, dispatch, True, turns)
                self._read([queued[place]], site)
        for outcome in [outcome for part in queued for outcome in part.trained.outcomes]:
            outcome.metrics.settled()
            if isinstance(outcome.state, Held) and len(outcome.state) >= LARGE_STATE and site.writes_states:
                outcome.state = write_states(site.state_folder, {outcome.cid: outcome.state})[outcome.cid]
        return [part.trained for part in queued]

    def _read(self, queued: list[_Queued], site: Site) -> None:
        site.engine.rejoin()
        for part in queued:
            if not part.careful:
                part.ledgers.append(Ledger())
                part.ledgers[-1].require_finite(part.trained.aggregate.tensors())
        read_together(ledger for part in queued for ledger in part.ledgers)

    def _queue(self, states: States, site: Site, dispatch: Dispatch, careful: bool, turns: Any) -> _Queued:
        if self.batched and len(states) > 1:
            try:
                return self._queue_together(_Queued(states, self._blank(dispatch), careful), site, dispatch)
            except Exception as error:
                if _asks_for_less(error, site):
                    raise
                reason, site.engine.lane(0).bench = first_line(error), None
        else:
            reason = ""
        part = _Queued(states, self._blank(dispatch), careful)
        for cid in states:
            with site.engine.lane(next(turns)).occupied() as lane:
                self._queue_turn(part, Turn(site, dispatch, cid, states[cid], "train", lane), lane)
        # A client's own fault has been raised or noted by now, and was not the stack's.
        if reason and not part.trained.failures:
            site.engine.warnings.append(f"A stack of clients failed, so they take the ordinary path: {reason}")
        return part

    def _queue_turn(self, part: _Queued, turn: Turn, lane: Lane) -> None:
        try:
            with turn.active():
                turn.begin()
                turn.train()
                outcome = turn.finish(self.sends_models, part.careful)
        except (ClientError, DataError) as error:
            if not turn.site.skips_errors or _asks_for_less(error, turn.site):
                raise
            part.trained.failures.append(str(error))
        else:
            self._take(part, outcome, turn.scope.ledger, lane)

    def _queue_together(self, part: _Queued, site: Site, dispatch: Dispatch) -> _Queued:
        turns = [Turn(site, dispatch, cid, state, "train") for cid, state in part.states.items()]
        shared = Ledger()
        for turn in turns:
            turn.scope.ledger = shared
        with site.engine.lane(0).occupied() as lane:
            train_together(turns, lane)
            for turn in turns:
                # Each client is judged by itself, once the stack's losses are in.
                turn.scope.ledger = Ledger(after=shared)
                with turn.active():
                    outcome = turn.finish(self.sends_models, part.careful)
                self._take(part, outcome, turn.scope.ledger, lane)
        return part

    def _take(self, part: _Queued, outcome: Outcome, ledger: Ledger, lane: Lane) -> None:
        part.ledgers.append(ledger)
        if part.careful:
            ledger.read()
            outcome = outcome if ledger.is_finite else Outcome(outcome.cid, None)
        upload = outcome.upload
        if upload is not None and upload.model is None:
            # Lanes add in the order of selection, however they overtake each other.
            if part.lane is not None and part.lane is not lane and part.lane.stream:
                part.lane.stream.rejoin()
            part.trained.aggregate.add(upload)
            part.lane, upload.update, upload.extras = lane, {}, {}
        part.trained.outcomes.append(outcome)

    def _blank(self, dispatch: Dispatch) -> Trained:
        return Trained(Aggregate(dispatch.layout, self.rule))


@dataclass
class Tested:
    """Each client's figures on its own test data, and what its hooks tracked."""

    by_client: dict[str, Metrics] = field(default_factory=dict)
    tracked: Metrics = field(default_factory=Metrics)
    failures: list[str] = field(default_factory=list)


@dataclass
class TestJob(ClientChunk):
    split: str
    personal: bool

    def work(self, site: Site, dispatch: Dispatch) -> Tested:
        tested = Tested()
        for cid, state in self.states.items():
            with site.engine.lane(0).occupied() as lane:
                self._test(Turn(site, dispatch, cid, state, "test", lane), tested)
        return tested

    def _test(self, turn: Turn, tested: Tested) -> None:
        try:
            with turn.active():
                metrics = turn.test(self.split, self.personal)
        except (ClientError, DataError) as error:
            if not turn.site.skips_errors or _asks_for_less(error, turn.site):
                raise
            tested.failures.append(str(error))
        else:
            turn.scope.ledger.read()
            turn.site.engine.warnings += turn.scope.warnings
            tested.by_client[turn.cid] = metrics
            tested.tracked.merge(turn.scope.metrics.settled())


@dataclass
class SliceJob(EngineJob):
    """The global model on the rows `start` to `stop` of a test set."""

    split: str
    start: int
    stop: int
    batch_size: int

    @property
    def cost(self) -> float:
        return self.stop - self.start

    def __str__(self) -> str:
        return "the server's evaluation"

    def without_files(self, site: Site) -> "SliceJob":
        return self

    def work(self, site: Site, dispatch: Dispatch) -> Metrics:
        samples = getattr(site.device_data, self.split).samples()
        batches = map(samples.fetch, torch.arange(self.start, self.stop).split(self.batch_size))
        scope = TurnScope((), channels_last=site.uses_channels_last(dispatch), warnings=site.engine.warnings)
        with site.engine.lane(0).occupied() as scope.lane, scope.entered():
            seed_globals(site.seed, "evaluate", self.split, self.start)
            try:
                return evaluate(dispatch.copy_of_model(scope.lane), batches, site.objective, site.device)
            except Exception as error:
                raise blame(error, "The server", dispatch.round_id, "test_in_server", TrainingError) from error

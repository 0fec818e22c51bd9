"""The units of work that a back end runs: a chunk of training turns, of test turns, or a slice of a test set."""

import logging
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from easyfl_ext.client.batches import evaluate
from easyfl_ext.client.batching import train_together
from easyfl_ext.client.context import Dispatch, Site
from easyfl_ext.client.guard import blame
from easyfl_ext.client.turn import Outcome, Turn
from easyfl_ext.errors import ClientError, DataError, TrainingError
from easyfl_ext.metrics import Metrics
from easyfl_ext.scope import TurnScope, current_turn
from easyfl_ext.seeding import seed_globals
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.storage.state_store import LARGE_STATE, Location, SavedState, write_states

logger = logging.getLogger(__name__)
Chunk = TypeVar("Chunk", bound="ClientChunk")


@dataclass
class ClientChunk:
    """Some clients, in selection order, with their saved states."""

    states: dict[str, SavedState | None]
    cost: float

    def __str__(self) -> str:
        return f"the turn of client {', '.join(repr(cid) for cid in self.states)}"

    def without_files(self: Chunk, site: Site) -> Chunk:
        states: dict[str, SavedState | None] = {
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
class TrainJob(ClientChunk):
    rule: Rule
    batched: bool
    sends_models: bool

    def run(self, site: Site, dispatch: Dispatch) -> Trained:
        if self.batched and len(self.states) > 1:
            try:
                return self._run_together(site, dispatch)
            except Exception as error:
                # Turns are functions, so they can run again, one by one, which shows whose fault it was.
                logger.debug("A stack of clients failed, and they take the ordinary path: %s", error)
        trained = Trained(Aggregate(dispatch.layout, self.rule))
        for cid, state in self.states.items():
            turn = Turn(site, dispatch, cid, state, "train")
            try:
                with turn.active():
                    turn.begin()
                    turn.train()
                    outcome = turn.finish(self.sends_models)
            except (ClientError, DataError) as error:
                if not site.skips_errors:
                    raise
                trained.failures.append(str(error))
            else:
                self._take(outcome, trained, site)
        return trained

    def _run_together(self, site: Site, dispatch: Dispatch) -> Trained:
        turns = [Turn(site, dispatch, cid, state, "train") for cid, state in self.states.items()]
        train_together(turns)
        trained = Trained(Aggregate(dispatch.layout, self.rule))
        for turn in turns:
            with turn.active():
                outcome = turn.finish(self.sends_models)
            self._take(outcome, trained, site)
        return trained

    def _take(self, outcome: Outcome, trained: Trained, site: Site) -> None:
        upload = outcome.upload
        if upload is not None and upload.model is None:
            trained.aggregate.add(upload)
            upload.update, upload.extras = {}, {}
        if site.writes_states and isinstance(outcome.state, bytes) and len(outcome.state) >= LARGE_STATE:
            outcome.state = write_states(site.state_folder, {outcome.cid: outcome.state})[outcome.cid]
        trained.outcomes.append(outcome)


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

    def run(self, site: Site, dispatch: Dispatch) -> Tested:
        tested = Tested()
        for cid, state in self.states.items():
            turn = Turn(site, dispatch, cid, state, "test")
            try:
                with turn.active():
                    metrics = turn.test(self.split, self.personal)
            except (ClientError, DataError) as error:
                if not site.skips_errors:
                    raise
                tested.failures.append(str(error))
            else:
                tested.by_client[cid] = metrics
                tested.tracked.merge(turn.scope.metrics.settled())
        return tested


@dataclass
class SliceJob:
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

    def run(self, site: Site, dispatch: Dispatch) -> Metrics:
        samples = getattr(site.device_data, self.split).samples()
        batches = map(samples.fetch, torch.arange(self.start, self.stop).split(self.batch_size))
        seed_globals(site.seed, "evaluate", self.split, self.start)
        token = current_turn.set(TurnScope((), channels_last=site.uses_channels_last(dispatch)))
        try:
            return evaluate(dispatch.stamp.copy(site.device), batches, site.objective, site.device)
        except Exception as error:
            raise blame(error, "The server", dispatch.round_id, "test_in_server", TrainingError) from error
        finally:
            current_turn.reset(token)

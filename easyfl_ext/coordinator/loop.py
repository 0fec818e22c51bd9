"""The round loop: a step of the schedule, then the test, the logs, the budgets and the checkpoint."""

import time

from omegaconf import DictConfig

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.coordinator.session import Session
from easyfl_ext.schedules import Schedule
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.files import require_held
from easyfl_ext.tracking.console import Progress
from easyfl_ext.types import Tree

#: Between two checkpoints a run works for this many times as long as the last one took.
CHECKPOINT_SPACING = 40


def budgets(conf: DictConfig) -> Tree:
    return {"rounds": conf.server.rounds, **as_tree(conf.stop)}


class RoundLoop:
    def __init__(self, session: Session, schedule: Schedule, shelf: CheckpointShelf, outputs: Outputs) -> None:
        self._session, self._schedule, self._shelf, self._outputs = session, schedule, shelf, outputs
        self._board, self._conf = session.scoreboard, session.plan.conf
        self._driver, self._clock = session.driver, time.perf_counter()
        # Until one has been timed, a checkpoint is taken to cost what a few syncs do.
        self._next_checkpoint = self._clock + CHECKPOINT_SPACING * 0.01

    def run(self) -> None:
        board, conf = self._board, self._conf
        if board.ended_under == budgets(conf):
            return
        if board.rounds == 0:
            self._driver.run("pre_run")
        else:
            self._driver.run("on_resume")
        board.stopped_by = "server.rounds" if board.rounds >= conf.server.rounds else ""
        board.ended_under = None
        if board.stopped_by and not self._session.is_evaluated:
            self._evaluate_last_round()
        progress = Progress(board.rounds, conf.server.rounds, is_timed=not self._outputs.gate.is_closed)
        try:
            while not board.stopped_by:
                row = self._round()
                self._outputs.add_round(row, is_last=bool(board.stopped_by))
                progress.advance(board.rounds, self._outputs.shown(row))
                self._driver.cohort = None
                if not board.stopped_by and self._checkpoint_is_due():
                    self._checkpoint()
        finally:
            progress.close()
        board.ended_under = budgets(conf)
        self._checkpoint()

    def _round(self) -> Tree:
        server, driver, board = self._session.server, self._driver, self._board
        require_held(self._session.folder.path)
        driver.current_round = board.rounds
        row = driver.figures = {"round": board.rounds}
        # A user's own test leaves the model in evaluation mode, which a round without one, or a resume, would not.
        # It may also leave it on a device where the uploads' mean is not.
        driver.model.to(driver.federation.server_device).train()
        self._schedule.advance(driver)
        driver.compressed_model = None
        if "lr" in row:
            # A mean of equal rates should read as that rate.
            row["lr"] = float(f"{row['lr']:.12g}")
        board.rounds += 1
        self._session.is_evaluated = False
        evaluated = board.rounds % server.conf.server.test_every == 0
        if evaluated:
            self._evaluate()
        self._tick()
        board.stopped_by = self._reason_to_stop(evaluated)
        if board.stopped_by and not evaluated:
            self._evaluate()
        if board.stopped_by:
            self._schedule.finish(driver)
        self._driver.run("save_model")
        return row

    def _evaluate(self) -> None:
        self._session.evaluate()
        self._board.record(self._driver.figures)
        self._session.is_evaluated = True

    def _evaluate_last_round(self) -> None:
        """For a resume that ends at its checkpoint, whose round was not the last when it ran."""
        number = self._board.rounds - 1
        logged = next((row for row in self._session.folder.read_history() if row["round"] == number), {})
        # The server's hooks find the round's other figures, as they would have.
        row = self._driver.figures = {tag: value for tag, value in logged.items() if value is not None}
        row["round"] = number
        self._evaluate()
        self._outputs.amend_last_round(row)

    def _reason_to_stop(self, evaluated: bool) -> str:
        directions = self._session.plan.objective.directions
        spent = self._board.spent_budget(self._driver.figures, self._conf.stop, evaluated, directions)
        wants_to_stop = self._driver.run("should_stop") or self._driver.is_stop
        if self._board.rounds >= self._conf.server.rounds:
            return spent or "server.rounds"
        return spent or ("the server" if wants_to_stop else "")

    def _tick(self) -> None:
        now = time.perf_counter()
        self._board.seconds += now - self._clock
        self._clock = now

    def _checkpoint_is_due(self) -> bool:
        every = self._conf.checkpoint.every
        if every is None:
            return time.perf_counter() >= self._next_checkpoint
        return every > 0 and self._board.rounds % every == 0

    def _checkpoint(self) -> None:
        self._tick()
        started = time.perf_counter()
        checkpoint = self._session.checkpoint(self._outputs.journal.make_durable())
        self._shelf.save(checkpoint, self._session.states, self._conf.checkpoint.keep)
        now = time.perf_counter()
        self._next_checkpoint = now + CHECKPOINT_SPACING * (now - started)

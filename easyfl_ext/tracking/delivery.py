"""Feeds a run's trackers, so that none can stop, stall or change the training."""

import contextvars
import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from easyfl_ext.errors import StorageError, first_line
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.files import json_ready, writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import HIDDEN, without_credentials
from easyfl_ext.tracking.console import details
from easyfl_ext.tracking.trackers import TrackedRun, Tracker
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The seconds that a round waits for a tracker before it goes on beside it, and those that a run's end waits.
PATIENCE, LAST_PATIENCE = 20.0, 60.0
#: Between two deliveries a run works for this many times as long as the last one took.
SPACING = 20
#: The seconds until a tracker that failed is tried again.
PAUSE = 30.0


class Delivery:
    """One tracker's backlog, and its thread. `trackers/<name>.json` has its run's id and how far it has been sent."""

    def __init__(
        self, name: str, tracker: Tracker, run: TrackedRun, earlier: list[Tree], secrets: Collection[str] = ()
    ) -> None:
        """`earlier` are the rounds so far, and `secrets` the texts that the tracker's errors must not show."""
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._name, self._tracker, self._folder = name, tracker, RunFolder(run.folder)
        self._file = run.folder / "trackers" / f"{name.replace('/', '_')}.json"
        self._sent: Tree = {"id": "", "round": -1, "tags": []}
        with suppress(StorageError):
            self._sent |= self._folder.read_json(self._file)
        self._run = replace(run, id=self._sent["id"])
        # What an earlier attempt logged and could not deliver comes first.
        self._rows, self._pictures = list(earlier), dict[str, tuple[bytes, int]]()
        self._is_started = self._has_warned = False
        self._next_time, self._idle = 0.0, threading.Event()
        self._idle.set()
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, which an executor's threads are not: a tracker that hangs must not keep the program from ending.
        # In this context, which knows the folder that is held.
        threading.Thread(
            target=contextvars.copy_context().run, args=[self._serve], name=f"tracker {name}", daemon=True
        ).start()

    def add_round(self, row: Mapping[str, float]) -> None:
        self._rows.append(dict(row))

    def add_picture(self, tag: str, png: bytes, round_id: int) -> None:
        self._pictures[tag] = png, round_id

    def send(self) -> None:
        if self._idle.is_set() and time.monotonic() >= self._next_time and not self._carry_out(self._send, PATIENCE):
            self._warn(f"has not answered for {PATIENCE:g} s")

    def finish(self, summary: Tree) -> None:
        deadline, finished = time.monotonic() + LAST_PATIENCE, threading.Event()

        def close() -> None:
            try:
                self._send()
            finally:
                if self._is_started:
                    self._tracker.finish(json_ready(summary))
            finished.set()

        if self._idle.wait(LAST_PATIENCE):
            self._carry_out(close, deadline - time.monotonic())
        self._work.put(None)
        if not finished.is_set():
            logger.warning(
                "The tracker '%s' may lack a part of this run. %s has it all.", self._name, self._folder.metrics
            )

    def _carry_out(self, work: Callable[[], None], seconds: float) -> bool:
        """Training waits meanwhile, so that a tracker's draws from the global random streams can be undone."""
        with preserved_streams():
            self._idle.clear()
            self._work.put(work)
            return self._idle.wait(seconds)

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except BaseException as error:
                self._next_time = time.monotonic() + PAUSE
                details.info("The tracker '%s' failed.\n%s", self._name, self._hidden(traceback.format_exc()))
                self._warn(f"failed ({type(error).__name__}: {self._hidden(first_line(error))})")
            self._idle.set()

    def _hidden(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return without_credentials(text)

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            logger.warning("The tracker '%s' %s. Training goes on, and it is tried again later.", self._name, what)
        self._has_warned = True

    def _send(self) -> None:
        if not self._is_started:
            run_id, self._is_started = str(self._tracker.start(self._run) or ""), True
            if run_id != self._sent["id"]:
                self._note({"id": run_id, "round": -1, "tags": []})
        started, count = time.monotonic(), len(self._rows)
        rows, reached = _unsent(self._rows[:count], self._sent)
        if rows:
            self._tracker.log(rows)
            self._note(reached)
        del self._rows[:count]
        for tag in list(self._pictures):
            self._tracker.log_picture(tag, *self._pictures.pop(tag))
        self._next_time = time.monotonic() + SPACING * (time.monotonic() - started)

    def _note(self, sent: Tree) -> None:
        self._sent = sent
        with writing(self._file):
            self._file.parent.mkdir(exist_ok=True)
        self._folder.write_json(self._file, sent)


def _unsent(rows: list[Tree], sent: Tree) -> tuple[list[Tree], Tree]:
    """A resume repeats the rounds after its checkpoint, and may add figures to the last. Only those are news."""
    news = []
    for row in rows:
        known = sent["tags"] if row["round"] == sent["round"] else []
        figures = {tag: value for tag, value in row.items() if tag not in ("round", *known) and value is not None}
        if figures and row["round"] >= sent["round"]:
            news.append({"round": row["round"], **figures})
            sent = {**sent, "round": row["round"], "tags": [*known, *figures]}
    return news, sent

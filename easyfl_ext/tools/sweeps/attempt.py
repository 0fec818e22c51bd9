"""One run of a sweep, started or resumed, with its failure and its warnings as values."""

import logging
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
from omegaconf import OmegaConf

from easyfl_ext.config.settings import escaped
from easyfl_ext.coordinator import runs
from easyfl_ext.errors import EasyFLError
from easyfl_ext.planning.own_code import watching_code
from easyfl_ext.storage.files import writing
from easyfl_ext.storage.secrets import without_credentials
from easyfl_ext.storage.vetting import addresses
from easyfl_ext.tools.sweeps.plan import PlannedRun
from easyfl_ext.tracking.console import is_for_console
from easyfl_ext.training.numerics import warm_up_optimizers
from easyfl_ext.types import Tree

#: Beside a sweep's statuses, that of a run which another sweep is carrying out.
BUSY = "busy"


class Attempt(NamedTuple):
    status: str
    error: str = ""
    warnings: Sequence[str] = ()
    was_killed: bool = False


def attempt(run: PlannedRun, trust: bool, waits: bool) -> Attempt:
    """Unless it `waits`, it leaves a run that another sweep holds."""
    warm_up_optimizers()
    with collected_warnings() as warnings:
        try:
            with _claimed(run, waits) as is_ours:
                return Attempt(_carry_out(run, trust) if is_ours else BUSY, warnings=warnings)
        except EasyFLError as error:
            return Attempt("failed", without_credentials(str(error)))
        except Exception:
            return Attempt("failed", without_credentials(traceback.format_exc().rstrip()))


def _carry_out(run: PlannedRun, trust: bool) -> str:
    run.find_folder()
    if run.is_finished:
        return "skipped"
    with watching_code(OmegaConf.create(run.tree), run.code):
        if run.is_started:
            runs.resume(run.folder.path, _present_root(run.tree) | addresses(run.tree), trust=trust)
            return "resumed"
        runs.run(run.tree)
        return "finished"


@contextmanager
def _claimed(run: PlannedRun, waits: bool) -> Iterator[bool]:
    """Whether this process alone has the run. The lock goes by the digest, as grids name its folder differently."""
    file = run.folder.path.with_name(f".{run.digest}.lock")
    lock = filelock.FileLock(file, timeout=-1 if waits else 0)
    with writing(file), suppress(filelock.Timeout):
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(poll_interval=1)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
    # Two may hold a lock whose file is removed, which does no harm once the run has finished.
    with suppress(OSError):
        file.unlink()


def _present_root(tree: Tree) -> Tree:
    """The stored path is absolute, and the project may have moved since."""
    root = OmegaConf.create({"root": tree["data"]["root"]}).root
    return {"data": {"root": escaped(str(Path(root).expanduser().absolute()))}} if root else {}


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.addFilter(is_for_console)
        self.messages: list[str] = []
        # A run takes this for the console's handler, and adds none of its own.
        self.stream = sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keep runs' logs off the console, where they would mingle. Each run's own log file stays whole."""
    collector = _Collector()
    logging.getLogger().addHandler(collector)
    try:
        yield collector.messages
    finally:
        logging.getLogger().removeHandler(collector)

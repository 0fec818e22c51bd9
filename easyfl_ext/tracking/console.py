"""What the console shows: the log, the progress bar and tables."""

import functools
import importlib.util
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from easyfl_ext import registry
from easyfl_ext.storage.secrets import without_credentials

logger = logging.getLogger(__name__)
#: For lines that are too many or too long for the console. They go to run.log alone.
details = logging.getLogger("easyfl_ext.details")
HEADLINE_TAGS = (
    *("personal/accuracy", "personal/subset/accuracy", "test/accuracy", "test/subset/accuracy", "test/rmse"),
    *("personal/loss", "test/loss", "train/loss", "privacy/epsilon"),
)


class _Bar(tqdm):
    monitor_interval = 0  # no thread that outlives the run


def is_for_console(record: logging.LogRecord) -> bool:
    """Details, and what other libraries say short of an error, show on the console only at the level DEBUG."""
    if record.levelno >= logging.ERROR or logger.isEnabledFor(logging.DEBUG):
        return True
    package = record.name.partition(".")[0]
    if package == "easyfl_ext":
        return record.name != details.name
    return not _is_installed(package) or package in _registering_packages()


@functools.cache
def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(spec.origin or "" if spec else "").parts)


def _registering_packages() -> set[str]:
    """An installed plug-in is the user's own code, and no other library."""
    own = [entry for entries in registry.ALL for entry in (entries.unnamed, *entries.named.values())]
    own += [cls for algorithm in registry.algorithms.named.values() for cls in (algorithm.client, algorithm.server)]
    return {str(getattr(entry, "__module__", "")).partition(".")[0] for entry in own} - {"torch", "torchvision"}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # A closed pipe or a narrow encoding is no reason to lose a run.
        with suppress(OSError, ValueError):
            _Bar.write(prefix + without_credentials(self.format(record)), file=sys.stderr, nolock=True)


class RunLog(logging.Handler):
    """Holds the lines of a run's start until it has a folder, and then writes to a file there."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._waiting: list[str] = []
        self._file: TextIO | None = None

    def open(self, path: Path, mode: int = 0o666) -> None:
        opener = functools.partial(os.open, mode=mode)
        with suppress(OSError):
            self._file = open(path, "a", 1, "utf-8", "replace", opener=opener)  # noqa: SIM115 (see close)
            self._file.writelines(self._waiting)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{without_credentials(self.format(record))}\n"
        if self._file is None:
            self._waiting.append(line)
            return
        # A full disk is reported by the files that matter.
        with suppress(OSError):
            self._file.write(line)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        super().close()


@contextmanager
def run_logging(level: str) -> Iterator[RunLog]:
    """Show what the package and users' own loggers say, once each, and leave logging as it was."""
    root, own, run_log = logging.getLogger(), logging.getLogger("easyfl_ext"), RunLog()
    levels = root.level, own.level
    handlers: list[logging.Handler] = [run_log]
    consoles = [handler for handler in root.handlers if getattr(handler, "stream", None) in (sys.stderr, sys.stdout)]
    if not consoles:
        handlers.append(_ConsoleHandler())
        handlers[-1].addFilter(is_for_console)

    def was_asked_for(record: logging.LogRecord) -> bool:
        """A console that the program has set up still gets all that its own level lets through."""
        return record.levelno >= levels[0] or is_for_console(record)

    for handler in consoles:
        handler.addFilter(was_asked_for)
    own.setLevel(level)
    # Other libraries' debug lines would drown the run's.
    root.setLevel(min(root.level, max(own.level, logging.INFO)))
    for handler in handlers:
        root.addHandler(handler)
    try:
        yield run_log
    finally:
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()
        for handler in consoles:
            handler.removeFilter(was_asked_for)
        root.setLevel(levels[0])
        own.setLevel(levels[1])


@contextmanager
def withholding(lets: Callable[[logging.LogRecord], bool]) -> Iterator[RunLog]:
    """Give every handler, the program's too, only the lines that `lets` passes. The log that is yielded gets all."""
    root, whole = logging.getLogger(), RunLog()
    handlers = [*root.handlers, *logging.getLogger("easyfl_ext").handlers]
    for handler in handlers:
        handler.addFilter(lets)
    root.addHandler(whole)
    try:
        yield whole
    finally:
        root.removeHandler(whole)
        whole.close()
        for handler in handlers:
            handler.removeFilter(lets)


class Progress:
    """A bar on a terminal, and plain lines elsewhere. Both give the latest figures, and if `is_timed` the time left."""

    QUIET_SECONDS = 2.0

    def __init__(self, done: int, total: int, is_timed: bool = True) -> None:
        self._first, self._total, self._is_timed = done, total, is_timed
        self._started = self._last_line = time.monotonic()
        self._latest: dict[str, float] = {}
        shows_bar = sys.stderr is not None and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
        look = None if is_timed else "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}"
        self._bar = (
            _Bar(total=total, initial=done, unit="round", dynamic_ncols=True, bar_format=look) if shows_bar else None
        )

    def advance(self, done: int, row: Mapping[str, float]) -> None:
        self._latest.update({tag: row[tag] for tag in HEADLINE_TAGS if tag in row})
        tags = [tag for tag in HEADLINE_TAGS if tag in self._latest][:2]
        figures, now = ", ".join(f"{tag} {self._latest[tag]:.4g}" for tag in tags), time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update()
        elif not self._is_timed:
            if done % math.ceil(self._total / 100) == 0 or done == self._total:
                logger.info("%d/%d rounds%s", done, self._total, figures and f": {figures}")
        elif self._total <= 100 or done == self._total or now - self._last_line > self.QUIET_SECONDS:
            left = (now - self._started) / (done - self._first) * (self._total - done)
            logger.info("%d/%d rounds, %s left: %s", done, self._total, tqdm.format_interval(left), figures)
            self._last_line = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table as text, with the first column to the left and the others to the right.

    Args:
        header: the columns' titles.
        rows: their cells. A float shows four digits, and None nothing.
    """
    cells = [list(header), *([number(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in cells
    )

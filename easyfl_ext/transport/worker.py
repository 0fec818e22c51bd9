"""What runs inside a worker, whether a local process or a Ray actor."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.errors import ConfigError, EasyFLError
from easyfl_ext.storage import pickling
from easyfl_ext.training.numerics import Numerics, using_device
from easyfl_ext.transport.jobs import Job, Result
from easyfl_ext.transport.pickled import Pickled
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenWeights


@dataclass
class Briefing:
    """A worker's first message."""

    runtime: ClientRuntime
    numerics: Numerics
    log_levels: dict[str, int]
    pinned_classes: dict[str, bytes]

    @classmethod
    def of(cls, runtime: ClientRuntime) -> "Briefing":
        levels = {name: logging.getLogger(name).getEffectiveLevel() for name in ("", "easyfl_ext")}
        return cls(runtime, Numerics.current(), levels, pickling.pinned_definitions())

    @classmethod
    def pack(cls, runtime: ClientRuntime) -> Pickled:
        try:
            return Pickled.of(cls.of(runtime), defines_classes=True)
        except Exception as error:
            raise unsendable("The client class or the data", error) from None


def pack_shared(shared: ReceivedModel, frozen: FrozenWeights) -> Pickled:
    try:
        return Pickled.of(shared, frozen=frozen)
    except Exception as error:
        raise unsendable("The model or the server's broadcast", error) from None


def unsendable(what: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"{what} cannot be sent to workers ({error}). Remove that part, or use execution.backend=inline."
    )


class JobAnswer(NamedTuple):
    """A job's result or its error, with what it logged, for the parent to log in the jobs' order."""

    result: Any
    error: EasyFLError | None
    log: list[Tree]

    def deliver(self) -> Any:
        for fields in self.log:
            logger = logging.getLogger(fields["name"] if fields["name"] != "root" else None)
            if logger.isEnabledFor(fields["levelno"]):
                logger.handle(logging.makeLogRecord(fields))
        if self.error is not None:
            raise self.error
        return self.result


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.log: list[Tree] = []

    def emit(self, record: logging.LogRecord) -> None:
        fields = {key: getattr(record, key) for key in ("name", "levelno", "levelname", "created", "lineno")}
        self.log.append({**fields, "msg": self.format(record)})


class Worker:
    def __init__(self, briefing: Pickled | Briefing, device: str | None, writes_states: bool) -> None:
        self._recorder = _Recorder()
        self._shared: tuple[int, Any] = (-1, None)
        self._runtime: Any = None
        try:
            opened: Briefing = briefing.open() if isinstance(briefing, Pickled) else briefing
        except Exception as error:
            self._failure = unsendable("The client class or the data", error)
            return
        self._runtime = opened.runtime
        self._runtime.device, self._runtime.writes_states = device or self._runtime.device, writes_states
        pickling.pinned.update(opened.pinned_classes)
        opened.numerics.apply()
        # For the rest of the worker's life.
        self._device = ExitStack()
        self._device.enter_context(using_device(self._runtime.device))
        logging.getLogger().handlers = [self._recorder]
        for name, level in opened.log_levels.items():
            logging.getLogger(name).setLevel(level)

    def is_ready(self) -> bool:
        return self._runtime is not None

    def run(self, number: int, read_shared: Callable[[], Pickled], job: Job[Result]) -> Pickled:
        """Run a job of pass `number`, whose shared value is read once. Gives a `JobAnswer`."""
        frozen = None if self._runtime is None else self._runtime.frozen
        return Pickled.of(self._answer(number, read_shared, job), frozen=frozen)

    def _answer(self, number: int, read_shared: Callable[[], Pickled], job: Job[Result]) -> JobAnswer:
        self._recorder.log = []
        try:
            if self._runtime is None:
                raise self._failure
            if self._shared[0] != number:
                self._shared = (number, read_shared().open(self._runtime.frozen))
            return JobAnswer(job.run(self._runtime, self._shared[1]), None, self._recorder.log)
        except EasyFLError as error:
            return JobAnswer(None, error, self._recorder.log)

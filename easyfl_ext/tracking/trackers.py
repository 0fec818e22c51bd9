"""What a tracker is, and the ones that a config names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from easyfl_ext import registry
from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import ConfigError, EasyFLError, suggest
from easyfl_ext.storage.secrets import HIDDEN, without_credentials
from easyfl_ext.types import Tree

__all__ = ["TrackedRun", "Tracker", "register_tracker"]
#: The sink that the journal writes itself, since a resume has to cut its files back.
TENSORBOARD = "tensorboard"


@dataclass(frozen=True)
class TrackedRun:
    """`id` is what `start` returned when this run was last carried out, and empty the first time."""

    name: str
    folder: Path
    config: Tree
    id: str


class Tracker:
    """Sends a run's figures elsewhere. Its `__init__` takes its entry of `tracking.sink_args` as keywords.

    `__init__` should only check and import, as it also runs when a config is checked. The other methods run on one
    thread of the tracker's own. If one raises, training goes on, and the call is tried again later.
    """

    def start(self, run: TrackedRun) -> str | None:
        """Open the tracked run, or open `run.id` again, and return its id. A new id is sent all earlier rounds."""
        return None

    def log(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Take the rounds since the last call, in order. Each has `round` and its figures by tag."""

    def log_picture(self, tag: str, png: bytes, round_id: int) -> None:
        """Take a heat map, or sample predictions."""

    def finish(self, summary: Tree) -> None:
        """Close the tracked run. The `status` in `summary` is finished, failed or interrupted."""


def register_tracker(name: str, tracker: type[Tracker] | None = None) -> Callable[..., object]:
    """Make `tracking.sinks: [NAME]` available.

    Args:
        name: its name in `tracking.sinks` and `tracking.sink_args`.
        tracker: a subclass of `Tracker`. Without it, the call is a decorator.
    """
    if tracker is None and isinstance(name, str):
        return lambda decorated: register_tracker(name, decorated)
    if not (isinstance(tracker, type) and issubclass(tracker, Tracker)):
        raise ConfigError("register_tracker takes a name, and a subclass of easyfl_ext.Tracker.")
    registry.trackers.add(tracker, name)
    return tracker


def wants_tensorboard(tracking: Tree) -> bool:
    return TENSORBOARD in tracking["sinks"] and TENSORBOARD not in registry.trackers


def make_trackers(tracking: Tree) -> dict[str, Tracker]:
    """One for each sink of the `tracking` section. Nothing is opened yet, so this also serves as the check."""
    known = {TENSORBOARD, *registry.trackers}
    for key in ("sinks", "sink_args"):
        for name in (name for name in tracking[key] if name not in known):
            raise ConfigError(
                f"tracking.{key} names '{name}', which is no tracker. {suggest(name, known)} "
                "For one of your own, call register_tracker first."
            )
    names = [name for name in dict.fromkeys(tracking["sinks"]) if name in registry.trackers]
    return {name: _build_tracker(name, tracking["sink_args"].get(name) or {}) for name in names}


def _build_tracker(name: str, arguments: Tree) -> Tracker:
    cls = registry.trackers[name]
    if not isinstance(arguments, dict):
        raise ConfigError(f"tracking.sink_args.{name} must hold keys, as in tracking.sink_args.{name}.KEY=VALUE.")
    for key in (key for key, value in flatten(arguments).items() if HIDDEN in str(value)):
        raise ConfigError(f"tracking.sink_args.{name}.{key} is hidden in a run's config.yaml. Give it again.")
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        takes = ", ".join(inspect.signature(cls).parameters) or "none"
        raise ConfigError(f"tracking.sink_args.{name} does not fit ({error}). Its keys are: {takes}.") from None
    try:
        return cls(**arguments)
    except Exception as error:
        reason = str(error) if isinstance(error, EasyFLError) else f"It raised {error!r}."
        raise ConfigError(
            f"tracking.sinks has '{name}', which cannot be used. {without_credentials(reason)}"
        ) from error

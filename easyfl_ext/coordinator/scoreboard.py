"""A run's last and best evaluation, and the budgets under `stop` that end it early."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from omegaconf import DictConfig

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.figures.directions import STANDARD, Directions, direction
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
EVALUATION_PREFIXES = ("test/", "val/", "personal/", "unseen/")
DECIDING_METRICS = ("accuracy", "rmse", "loss")
#: The best round is chosen by the first of these that a run has. A choice on test data would flatter the test figures.
DECIDING_TAGS = tuple(
    f"{prefix}/{metric}"
    for prefix in ("val/personal", "val", "val/personal/subset", "val/subset")
    for metric in DECIDING_METRICS
)
#: What the runs of earlier releases go on watching, where they have none of those and no `stop.metric`.
_TEST_TAGS = tuple(
    f"{prefix}/{metric}"
    for prefix in ("personal", "personal/subset", "test", "test/subset")
    for metric in DECIDING_METRICS
)
_SPLIT_WORDS = ("train", "test", "val", "personal", "local")


@dataclass
class Scoreboard:
    """Plain values throughout, as it goes into checkpoints."""

    rounds: int = 0
    seconds: float = 0.0
    last: dict[str, float] = field(default_factory=dict)
    best: Tree | None = None
    watched_best: float | None = None
    rounds_at_last_gain: int = 0
    stopped_by: str = ""
    #: The budgets under which the run ended. Under others it may go on.
    ended_under: Tree | None = None

    def __post_init__(self) -> None:
        if self.best and self.best["split"] == "test":
            self.best = None  # From an earlier release's checkpoint.

    def record(self, row: Mapping[str, float]) -> None:
        """Take in a round that was evaluated."""
        self.last = {tag: value for tag, value in row.items() if tag.startswith(EVALUATION_PREFIXES)}
        tag = next((tag for tag in DECIDING_TAGS if tag in row), None)
        if tag is None or not math.isfinite(row[tag]):
            return
        # Values under two tags cannot be compared, as when one round's are of only some of the clients.
        lead = DECIDING_TAGS.index(self.best["metric"]) - DECIDING_TAGS.index(tag) if self.best else 1
        if lead > 0 or (self.best and not lead and _gain(row[tag], self.best["value"], direction(tag) == "min") > 0):
            self.best = {"round": row["round"], "split": "val", "metric": tag, "value": row[tag], "metrics": self.last}

    def spent_budget(self, row: Mapping[str, float], stop: DictConfig, evaluated: bool, directions: Directions) -> str:
        """The key under `stop` that ends the run after this round, if any."""
        if stop.seconds is not None and self.seconds >= stop.seconds:
            return "stop.seconds"
        if stop.target is None and stop.patience is None:
            return ""
        defaults = DECIDING_TAGS + _TEST_TAGS * predates(3)
        tag = stop.metric or next((tag for tag in defaults if tag in row), "")
        if tag not in row:
            if evaluated and self.watched_best is None:
                raise ConfigError(f"stop.metric '{tag}' is not among this run's figures. {suggest(tag, row)}")
            return ""
        minimises = (direction(tag, directions) if stop.mode == "auto" else stop.mode) == "min"
        if math.isfinite(row[tag]) and (self.watched_best is None or _gain(row[tag], self.watched_best, minimises) > 0):
            self.watched_best, self.rounds_at_last_gain = row[tag], self.rounds
        if stop.target is not None and _gain(row[tag], stop.target, minimises) >= 0:
            return "stop.target"
        is_stale = stop.patience is not None and self.rounds - self.rounds_at_last_gain >= stop.patience
        return "stop.patience" if is_stale else ""


def check_budgets(stop: DictConfig, has_validation: bool) -> None:
    is_watched = stop.patience is not None or (stop.target is not None and not predates(3))
    if not has_validation and (stop.metric.startswith("val/") or (is_watched and not stop.metric)):
        raise ConfigError(
            "Stopping on validation figures needs validation data. Set data.validation_split, "
            "or name another figure in stop.metric, such as stop.metric=test/accuracy."
        )


def check_direction(stop: DictConfig, directions: Directions, stored: Tree | None = None) -> None:
    """Ask which way the watched figure is better, unless that is declared. `stored` is a resumed run's old `stop`."""
    if not _lacks_direction(stop, directions):
        return
    if stored and stored["metric"] == stop.metric and _lacks_direction(stored, directions):
        # Only the first release could start such a run. It went by the name, and the run must end as it began.
        name = next((part for part in stop.metric.lower().split("/") if part not in _SPLIT_WORDS), "")
        stop.mode = "min" if any(word in name for word in ("loss", "mse", "mae", "error")) else "max"
        logger.warning("The run took stop.mode=%s from the name '%s'. Set it if that is wrong.", stop.mode, stop.metric)
        return
    known = [f"{split}/{name}" for split in ("val", "test") for name in (*STANDARD, *directions)]
    raise ConfigError(
        f"stop.metric '{stop.metric}' is not among the figures with a declared direction. Say which way it is better: "
        f"stop.mode=min or stop.mode=max. If it is misspelt: {suggest(stop.metric, known)}"
    )


def _lacks_direction(stop: DictConfig | Tree, directions: Directions) -> bool:
    is_watched = stop["metric"] and (stop["target"] is not None or stop["patience"] is not None)
    return bool(is_watched) and stop["mode"] == "auto" and direction(stop["metric"], directions) is None


def _gain(new: float, old: float, minimises: bool) -> float:
    return old - new if minimises else new - old

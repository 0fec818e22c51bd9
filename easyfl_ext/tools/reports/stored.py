"""Finds runs and reads what they stored as text. No data set, model or checkpoint is opened."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from easyfl_ext.config.comparison import Flat
from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import ConfigError, EasyFLError
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The prefix of each kind of model's test figures.
SCOPES = {"global": "test/", "personal": "personal/"}
_VALIDATION = {"global": "val/", "personal": "val/personal/"}
CLOCK = "clock/seconds"
#: What a run spends on its way to a target. The seconds are simulated ones.
COSTS = ("rounds", "bytes", "seconds")


@dataclass(eq=False)
class StoredRun:
    """`used` is the config as the run resolved it, and `asked` as it was before that."""

    name: str
    folder: RunFolder
    used: Flat
    asked: Flat
    own_classes: dict[str, str]
    summary: Tree
    history: list[Tree]
    by_client: dict[str, dict[str, dict[str, float | None]]]
    outline: Tree
    fingerprint: Tree

    @property
    def algorithm(self) -> str:
        return str(self.used["algorithm"])

    @property
    def seed(self) -> int:
        return int(self.used["seed"])

    @property
    def is_finished(self) -> bool:
        return bool(self.summary["status"] == "finished")

    @cached_property
    def tags(self) -> set[str]:
        return {tag for row in (*self.history, self.summary.get("metrics") or {}) for tag in row}

    @cached_property
    def totals(self) -> dict[str, float]:
        tags = ("round_seconds", "bytes/up", "bytes/down")
        if self.history and len(self.history) < self.summary["rounds"]:
            logger.warning("%s has lost rounds, so the run's costs are unknown.", self.folder.metrics)
            return dict.fromkeys(tags, math.nan)
        return {tag: sum(row.get(tag) or 0 for row in self.history) for tag in tags}

    def spent_until(self, number: int) -> dict[str, float]:
        """The `COSTS` up to the end of a round, without the seconds if the run has no clock."""
        rows = [row for row in self.history if row["round"] <= number]
        sent = sum((row.get("bytes/up") or 0) + (row.get("bytes/down") or 0) for row in rows)
        rounds = min(number + 1, self.summary["rounds"])
        spent = {"rounds": rounds, "bytes": sent if len(rows) == rounds else math.nan}
        return spent | ({"seconds": rows[-1][CLOCK]} if rows and rows[-1].get(CLOCK) is not None else {})

    def figures(self, scope: str, moment: str | int) -> dict[str, float | None]:
        """The test figures of the `global` or `personal` models, at the `last` or the `best` round or a given one."""
        prefix, metrics = SCOPES[scope], self._evaluation(moment)
        return {tag.removeprefix(prefix): value for tag, value in metrics.items() if tag.startswith(prefix)}

    def other_figures(self, scope: str, moment: str | int) -> dict[str, float | None]:
        """Those models' validation figures as `val/...`, and the latest value by then of all else that was tracked."""
        ends = {"last": self.summary["rounds"], "best": (self.summary.get("best") or {}).get("round", -1)}
        rows = [row for row in self.history if row["round"] <= (ends[moment] if isinstance(moment, str) else moment)]
        latest = {tag: value for row in (*rows, self._evaluation(moment)) for tag, value in row.items()}
        figures = {}
        for tag, value in latest.items():
            if tag.startswith("val/"):
                if tag.startswith(_VALIDATION["personal"]) == (scope == "personal"):
                    figures[f"val/{tag.removeprefix(_VALIDATION[scope])}"] = value
            elif tag != "round" and not tag.startswith(tuple(SCOPES.values())):
                figures[tag] = value
        return figures

    def tag_of(self, scope: str, metric: str) -> str:
        """Where the history has what `figures` or `other_figures` call `metric`."""
        if metric.startswith("val/"):
            return _VALIDATION[scope] + metric.removeprefix("val/")
        return metric if metric in self.tags and SCOPES[scope] + metric not in self.tags else SCOPES[scope] + metric

    def _evaluation(self, moment: str | int) -> Tree:
        if isinstance(moment, int):
            return next((row for row in self.history if row["round"] == moment), {})
        return (self.summary if moment == "last" else self.summary.get("best") or {}).get("metrics") or {}


def read_runs(folders: Sequence[Path], with_failed: bool = False) -> tuple[list[StoredRun], list[tuple[str, str]]]:
    """The finished runs at any depth under `folders`, and the name of every other run with what it lacks.

    `with_failed` puts a failed run in both lists, for tuning, where it counts as tried.
    """
    finished, left_out = [], []
    found = {path.resolve(): _name(path, top, len(folders) > 1) for top in folders for path in _run_folders(top)}
    for path, name in found.items():
        try:
            folder = RunFolder.existing(path)
            summary = folder.read_summary()
            if summary["status"] == "finished" or (with_failed and summary["status"] == "failed"):
                finished.append(_read(name, folder, summary))
            if summary["status"] != "finished":
                left_out.append((name, _why_unfinished(summary)))
        except EasyFLError as error:
            left_out.append((name, str(error).replace(f"{path}{os.sep}", "")))
        except (KeyError, TypeError, AttributeError) as error:
            left_out.append((name, f"its files are not as a run writes them ({error!r})"))
    return finished, left_out


def _run_folders(top: Path) -> Iterator[Path]:
    if not top.is_dir():
        raise ConfigError(f"There is no folder {top}. Give the folder that holds the runs, such as runs.")
    seen = set()
    for parent, children, files in os.walk(top, followlinks=True):
        children.sort()
        if (place := os.path.realpath(parent)) in seen:
            children.clear()
        elif len({"config.yaml", "run.json", "summary.json"}.intersection(files)) > 1:
            if "deployment.json" in files and "kits" in children:
                children.remove("kits")  # The folders of a local deployment's sites.
            # A run's folder may hold further runs, as when a sweep has its task_id.
            yield Path(parent)
        seen.add(place)


def _name(path: Path, top: Path, is_one_of_several: bool) -> str:
    return (path if is_one_of_several else path.relative_to(top)).as_posix() if path != top else top.resolve().name


def _read(name: str, folder: RunFolder, summary: Tree) -> StoredRun:
    manifest, used = folder.read_json(folder.manifest), flatten(folder.read_config())
    if not {"algorithm", "seed"} <= used.keys():
        raise ConfigError("config.yaml is damaged. Restore it from a copy.")
    by_client, outline = (
        folder.read_json(file) if file.exists() else {} for file in (folder.client_figures, folder.outline)
    )
    asked = used | manifest.get("filled_in", {})
    if folder.config_was_touched():
        logger.warning("%s is not as the run wrote it. The report shows what the run was made with.", folder.config)
    added = {kind: "+".join(names) for kind in ("client", "server") if (names := used.get(f"{kind}.mixins"))}
    classes = added | manifest["own_classes"] | summary.get("displaced_by", {})
    history, fingerprint = folder.read_history(), manifest.get("data", {})
    return StoredRun(name, folder, used, asked, classes, summary, history, by_client, outline, fingerprint)


def _why_unfinished(summary: Tree) -> str:
    if summary["status"] == "failed":
        return "failed: " + str(summary.get("error", "")).partition("\n")[0]
    return "still running, or killed" if summary["status"] == "running" else str(summary["status"])

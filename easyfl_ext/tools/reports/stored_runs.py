"""Finds runs and reads what they stored as text. No data set, model or checkpoint is opened."""

import fnmatch
import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from easyfl_ext.config.comparison import Flat
from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import ConfigError, EasyFLError
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.privacy.gate import Gate
from easyfl_ext.privacy.guarantee import stored_verdict
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import without_secrets
from easyfl_ext.tools.sweeps.outcomes import PATTERN
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The prefix of each kind of model's test figures.
SCOPES = {"global": "test/", "personal": "personal/"}
_VALIDATION = {"global": "val/", "personal": "val/personal/"}
# A figure over some of the clients has a row of its own.
SCOPES |= {f"{scope} subset": f"{prefix}subset/" for scope, prefix in SCOPES.items()}
_VALIDATION |= {f"{scope} subset": f"{prefix}subset/" for scope, prefix in _VALIDATION.items()}
#: By the prefix that its name keeps, where each kind of model's figures on other samples are.
_OTHER_SPLITS = {"val/": _VALIDATION, "unseen/": {scope: f"unseen/{tag[4:]}" for scope, tag in _VALIDATION.items()}}
_PREFIXES = ("", *SCOPES.values(), *(prefix for split in _OTHER_SPLITS.values() for prefix in split.values()))
_LOSSES = {f"{prefix}loss" for prefix in ("train/", *SCOPES.values(), *_VALIDATION.values())}
CLOCK = "clock/seconds"
#: What a run spends on its way to a target. The seconds are simulated ones.
COSTS = ("rounds", "bytes", "seconds")


def plain_name(tag: str) -> str:
    """A column serves global and personal models alike, so its name says neither."""
    return next(filter(tag.startswith, _OTHER_SPLITS), "") + tag.removeprefix(_prefix_of(tag))


def bytes_sent(row: Tree) -> float:
    return (row.get("bytes/up") or 0) + (row.get("bytes/down") or 0)


@functools.cache
def _prefix_of(tag: str) -> str:
    return max(filter(tag.startswith, _PREFIXES), key=len)


class Fold(int):
    """Takes the place of a run's seed, so that a report pools the folds of a setting as it does its seeds."""

    seed: int
    fold: int
    folds: int

    def __str__(self) -> str:
        return f"{self.seed} (fold {self.fold})"


def repeat_of(seed: int, folds: int | None, fold: int) -> int:
    if not folds:
        return seed
    repeat = Fold(seed * folds + fold)
    repeat.seed, repeat.fold, repeat.folds = seed, fold, folds
    return repeat


@dataclass(eq=False)
class StoredRun:
    """`used` is the config as the run resolved it, and `asked` as it was before that.

    It holds no secret, and of a private run only the figures that its gate lets out.
    """

    name: str
    folder: RunFolder
    used: Flat
    asked: Flat
    own_classes: dict[str, str]
    manifest: Tree
    gate: Gate
    summary: Tree
    history: list[Tree] = field(default_factory=list)
    by_client: dict[str, dict[str, dict[str, float | None]]] = field(default_factory=dict)
    outline: Tree = field(default_factory=dict)

    @property
    def algorithm(self) -> str:
        return str(self.used["algorithm"])

    @property
    def seed(self) -> int:
        return repeat_of(int(self.used["seed"]), self.folds, self.used.get("data.fold", 0))

    @property
    def folds(self) -> int | None:
        """A data set of the user's own may have a key of this name too."""
        is_built_in = self.used.get("data.dataset") == "table" or SERVER_KEY in self.manifest
        return self.used.get("data.folds") if is_built_in else None

    @property
    def is_finished(self) -> bool:
        return bool(self.summary["status"] == "finished")

    @property
    def is_withheld(self) -> bool:
        return self.gate.is_closed

    @property
    def guarantee(self) -> str:
        """An epsilon means little without its delta and its unit, and nothing where the run says that it is void."""
        terms = self.summary.get("privacy") or {}
        terms = {**terms, "guarantee": stored_verdict(terms)}
        return "; ".join(f"{key} {terms[key]}" for key in ("delta", "unit", "guarantee") if terms.get(key)).rstrip(".")

    @cached_property
    def has_diverged(self) -> bool:
        """Whether it ended with a loss that is not finite, which is stored as null."""
        last = (self.history[-1] if self.history else {}) | (self.summary.get("metrics") or {})
        return any(last[tag] is None or not math.isfinite(last[tag]) for tag in _LOSSES & last.keys())

    @cached_property
    def written_at(self) -> int:
        return (self.folder.summary if self.folder.summary.exists() else self.folder.config).stat().st_mtime_ns

    @cached_property
    def tags(self) -> set[str]:
        return {tag for row in (*self.history, self.summary.get("metrics") or {}) for tag in row}

    @cached_property
    def totals(self) -> dict[str, float]:
        tags = ("round_seconds", "bytes/up", "bytes/down")
        if self.is_withheld:
            return dict.fromkeys(tags, math.nan)
        if self.history and len(self.history) < self.summary["rounds"]:
            logger.warning("%s has lost rounds, so the run's costs are unknown.", self.folder.metrics)
            return dict.fromkeys(tags, math.nan)
        return {tag: sum(row.get(tag) or 0 for row in self.history) for tag in tags}

    def spent_until(self, number: int) -> dict[str, float]:
        """The `COSTS` up to the end of a round, without the seconds if the run has no clock."""
        rows = [row for row in self.history if row["round"] <= number]
        rounds = min(number + 1, self.summary["rounds"])
        spent = {"rounds": rounds, "bytes": sum(map(bytes_sent, rows)) if len(rows) == rounds else math.nan}
        if self.is_withheld:
            return {"rounds": rounds}
        return spent | ({"seconds": rows[-1][CLOCK]} if rows and rows[-1].get(CLOCK) is not None else {})

    def figures(self, scope: str, moment: str | int) -> dict[str, float | None]:
        """The test figures of the `global` or `personal` models, at the `last` or the `best` round or a given one."""
        metrics = self._evaluation(moment)
        return {plain_name(tag): value for tag, value in metrics.items() if _prefix_of(tag) == SCOPES[scope]}

    def other_figures(self, scope: str, moment: str | int) -> dict[str, float | None]:
        """Those models' `val/...` and `unseen/...` figures, and the latest value by then of all that was tracked."""
        ends = {"last": self.summary["rounds"], "best": (self.summary.get("best") or {}).get("round", -1)}
        rows = [row for row in self.history if row["round"] <= (ends[moment] if isinstance(moment, str) else moment)]
        latest = {tag: value for row in (*rows, self._evaluation(moment)) for tag, value in row.items()}
        figures = {}
        for tag, value in latest.items():
            if tag != "round" and _prefix_of(tag) in ("", *(split[scope] for split in _OTHER_SPLITS.values())):
                figures[plain_name(tag)] = value
        return figures

    def tag_of(self, scope: str, metric: str) -> str:
        """Where the history has what `figures` or `other_figures` call `metric`."""
        if split := next(filter(metric.startswith, _OTHER_SPLITS), ""):
            return _OTHER_SPLITS[split][scope] + metric.removeprefix(split)
        return metric if metric in self.tags and SCOPES[scope] + metric not in self.tags else SCOPES[scope] + metric

    def _evaluation(self, moment: str | int) -> Tree:
        if isinstance(moment, int):
            return next((row for row in self.history if row["round"] == moment), {})
        return (self.summary if moment == "last" else self.summary.get("best") or {}).get("metrics") or {}


class Unstarted(NamedTuple):
    """A sweep's run that failed before it had a folder."""

    settings: Flat
    code: Tree


def read_runs(folders: Sequence[Path]) -> tuple[list[StoredRun], list[tuple[str, str]], list[Unstarted]]:
    """The runs at any depth under `folders`, the name of each without a result and why, and those with no folder."""
    runs, left_out, unstarted = [], [], []
    found = {path.resolve(): _name(path, top, len(folders) > 1) for top in folders for path in _run_folders(top)}
    for path, name in found.items():
        try:
            if path.is_file():
                note = RunFolder(path.parent).read_json(path)
                unstarted.append(Unstarted({"seed": 0, **note["settings"]}, dict(note["code"])))
                left_out.append((name, _why_unfinished(note)))
                continue
            # With its config, even a damaged run shows in its row.
            folder = RunFolder(path)
            manifest, config = folder.read_json(folder.manifest), folder.read_config()
            runs.append(run := _without_results(name, folder, manifest, config))
            _read_results(run, config)
            if not run.is_finished:
                left_out.append((name, _why_unfinished(run.summary)))
        except EasyFLError as error:
            left_out.append((name, str(error).replace(f"{path}{os.sep}", "")))
        except (KeyError, TypeError, AttributeError) as error:
            left_out.append((name, f"its files are not as a run writes them ({error!r})"))
    return runs, left_out, unstarted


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
        if place not in seen:
            yield from (Path(parent, file) for file in sorted(fnmatch.filter(files, PATTERN)))
        seen.add(place)


def _name(path: Path, top: Path, is_one_of_several: bool) -> str:
    return (path if is_one_of_several else path.relative_to(top)).as_posix() if path != top else top.resolve().name


def _without_results(name: str, folder: RunFolder, manifest: Tree, config: Tree) -> StoredRun:
    used = _shown(flatten(config))
    if not {"algorithm", "seed"} <= used.keys():
        raise ConfigError("config.yaml is damaged. Restore it from a copy.")
    if folder.config_was_touched():
        logger.warning("%s is not as the run wrote it. The report shows what the run was made with.", folder.config)
    added = {kind: "+".join(names) for kind in ("client", "server") if (names := used.get(f"{kind}.mixins"))}
    asked, classes = used | _shown(manifest.get("filled_in", {})), added | manifest["own_classes"]
    return StoredRun(name, folder, used, asked, classes, manifest, Gate.of(config, {}), {"status": "damaged"})


def _read_results(run: StoredRun, config: Tree) -> None:
    folder = RunFolder.existing(run.folder.path)
    stored = folder.read_summary()
    run.gate = gate = Gate.of(config, stored)
    summary = gate.summary(stored)
    run.own_classes |= summary.get("displaced_by", {})
    if summary["status"] == "finished":
        run.history = [gate.row(row) for row in folder.read_history()]
        run.by_client, run.outline = (
            folder.read_json(file) if file.exists() and not gate.is_closed else {}
            for file in (folder.client_figures, folder.outline)
        )
    run.summary = summary


def _shown(settings: Flat) -> Flat:
    """The seed of the noise is left out, so that runs which differ in it alone are one row."""
    return {key: value for key, value in without_secrets(settings).items() if not key.endswith("noise_seed")}


def _why_unfinished(summary: Tree) -> str:
    if summary["status"] == "failed":
        return "failed: " + str(summary.get("error", "")).partition("\n")[0]
    return "still running, or killed" if summary["status"] == "running" else str(summary["status"])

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

    @cached_property
    def totals(self) -> dict[str, float]:
        tags = ("round_seconds", "bytes/up", "bytes/down")
        if self.history and len(self.history) < self.summary["rounds"]:
            logger.warning("%s has lost rounds, so the run's costs are unknown.", self.folder.metrics)
            return dict.fromkeys(tags, math.nan)
        return {tag: sum(row.get(tag) or 0 for row in self.history) for tag in tags}

    def figures(self, scope: str, moment: str) -> dict[str, float | None]:
        """The test figures of the `global` or `personal` models, at the `last` or the `best` round."""
        metrics = (self.summary if moment == "last" else self.summary.get("best") or {}).get("metrics") or {}
        prefix = SCOPES[scope]
        return {tag.removeprefix(prefix): value for tag, value in metrics.items() if tag.startswith(prefix)}


def read_runs(folders: Sequence[Path]) -> tuple[list[StoredRun], list[tuple[str, str]]]:
    """The finished runs at any depth under `folders`, and the name of every other run with what it lacks."""
    finished, left_out = [], []
    found = {path.resolve(): _name(path, top, len(folders) > 1) for top in folders for path in _run_folders(top)}
    for path, name in found.items():
        try:
            folder = RunFolder.existing(path)
            summary = folder.read_summary()
            if summary["status"] == "finished":
                finished.append(_read(name, folder, summary))
            else:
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

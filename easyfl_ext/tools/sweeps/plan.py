"""The runs of a sweep: the config of each, and the folder that it has or will get."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.config.comparison import Flat, as_typed, default_settings, essential, sections_of_others, short_names
from easyfl_ext.config.effects import SWITCHES
from easyfl_ext.config.resolve import as_tree, resolve
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import merge
from easyfl_ext.errors import ConfigError, EasyFLError
from easyfl_ext.planning.own_code import Code, code_of
from easyfl_ext.storage.files import writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import HIDDEN, without_secrets
from easyfl_ext.tools.sweeps.grid import Point
from easyfl_ext.types import Tree

_LONGEST_NAME = 80


@dataclass
class PlannedRun:
    """`tree` is the whole config, and `settings` the part of it that decides the result. `varied` has no secret."""

    tree: Tree
    settings: Flat
    varied: Flat
    folder: RunFolder
    warnings: list[str]
    code: Code

    @property
    def is_started(self) -> bool:
        return self.folder.config.is_file()

    @property
    def is_finished(self) -> bool:
        return self.is_started and self.folder.read_summary()["status"] == "finished"

    @property
    def digest(self) -> str:
        return self.folder.path.name.rpartition("-")[2]

    def find_folder(self) -> None:
        """Take up the folder that another sweep may have made for it meanwhile, under a name of its own grid's."""
        for path in sorted(filter(Path.is_dir, self.folder.path.parent.glob(f"*-{self.digest}"))):
            self.folder, self.tree["task_id"] = RunFolder(path), path.name


def plan_runs(base: Tree, points: list[Point]) -> list[PlannedRun]:
    """One run for each distinct config, in `<tracking.log_dir>/<task_id>`."""
    planned: dict[str, PlannedRun] = {}
    existing: dict[str, str] | None = None
    for point in points:
        with blaming(point.varied):
            # Last, so that a point which turns something off drops the keys that the other points need for it.
            switches = {key: value for key, value in point.varied.items() if key in SWITCHES}
            conf, warnings = resolve(base, point.overrides, switches)
            conf.execution.backend, conf.execution.address, conf.execution.workers = "inline", "", None
            # Not from the number of jobs, since the threads affect rounding.
            conf.execution.threads = conf.execution.threads or 1
            code = code_of(conf)
        given = flatten(as_tree(conf))
        unread = () if code.keys() & {"client", "server"} else sections_of_others(given)
        settings = essential(given, unread)
        digest = _digest(settings, code)
        if digest in planned:
            if secret := next((key for key in settings if settings[key] != planned[digest].settings.get(key)), None):
                _refuse_if_secret(secret, settings[secret])
            continue
        home = _home(conf)
        existing = _folders_by_digest(home) if existing is None else existing
        varied = masked(essential(point.varied, unread))
        name = existing.get(digest) or f"{_readable_name(conf, varied)}-{digest}"
        tree = merge(as_tree(conf), {"task_id": name, "tracking": {"log_dir": escaped(str(home))}})
        planned[digest] = PlannedRun(tree, settings, varied, RunFolder(home / name), warnings, code)
    return list(planned.values())


def masked(settings: Flat) -> Flat:
    """Without secrets, but showing that a seed of noise is set."""
    return {
        key: HIDDEN if value is None and settings[key] is not None else value
        for key, value in without_secrets(settings).items()
    }


def describe_point(varied: Flat) -> str:
    varied = masked(varied)
    return " ".join(f"{key}={as_typed(varied[key])}" for key in sorted(varied, key=lambda key: key == "seed"))


@contextmanager
def blaming(varied: Flat) -> Iterator[None]:
    """Say which point of the grid a refusal is about."""
    try:
        yield
    except EasyFLError as error:
        raise type(error)(f"With {describe_point(varied)}: {error}" if varied else str(error)) from None


def _home(conf: DictConfig) -> Path:
    name = Path(conf.task_id)
    if name.is_absolute() or ".." in name.parts or "\0" in conf.task_id:
        raise ConfigError(f"task_id '{conf.task_id}' must be a folder's name. The place goes in tracking.log_dir.")
    return (Path(conf.tracking.log_dir) / name).expanduser().absolute()


def _refuse_if_secret(key: str, value: object) -> None:
    if masked({key: value})[key] != value:
        raise ConfigError(f"Two runs differ only in a secret, in {key}, which no folder may name. Vary seed instead.")


def _digest(settings: Flat, code: Code) -> str:
    """Keys at their defaults are left out, so that a release that adds a key renames no run.

    So are secrets, which could be found from the digest by trying.
    """
    defaults = default_settings(settings["algorithm"])
    chosen = {key: value for key, value in masked(settings).items() if value != defaults.get(key)}
    # A run without code of the user's has the digest that earlier releases gave it.
    identity = json.dumps([chosen, code or [], ""], sort_keys=True, default=str)
    return hashlib.sha256(identity.encode()).hexdigest()[:10]


def _folders_by_digest(home: Path) -> dict[str, str]:
    """A run is found by its digest alone, as a wider grid would give it a longer name."""
    with writing(home):
        names = sorted(os.listdir(home)) if home.exists() else []
    return {name.rpartition("-")[2]: name for name in names if (home / name).is_dir()}


def _readable_name(conf: DictConfig, varied: Flat) -> str:
    names = short_names([key for key in varied if key not in ("algorithm", "seed")])
    words = [conf.algorithm, *(f"{name}_{as_typed(varied[key])}" for key, name in names.items())]
    safe = "-".join(re.sub(r"[^A-Za-z0-9.-]+", "_", word).strip("_.-") for word in words)
    return f"{safe[:_LONGEST_NAME].strip('-') or 'run'}-seed{conf.seed}"

"""The files of a run. docs/reference/storage.md describes their format."""

import copy
import functools
import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import safetensors
import yaml
from omegaconf import DictConfig, OmegaConf

from easyfl_ext.config.sources import read_source
from easyfl_ext.errors import ConfigError, StorageError
from easyfl_ext.storage.files import (
    PRIVATE,
    holding,
    json_ready,
    keep_private,
    sync_folder,
    to_json,
    write_atomically,
    write_weights,
    writing,
)
from easyfl_ext.storage.secrets import with_secrets, without_secrets
from easyfl_ext.storage.vetting import refuse_resolvers
from easyfl_ext.types import Tree
from easyfl_ext.version import FORMAT, begun_in
from easyfl_ext.weights import Weights
from easyfl_ext.weights.copy_on_write import memory_of

#: By name, the digest of a frozen weight, followed by those of the factors that have shifted it.
Digests = dict[str, list[str]]
#: The key in summary.json that names the tensors which clients keep, and which the global model has untrained.
KEPT = "kept_by_clients"
#: The one in C is far quicker, but not every build of PyYAML has it.
_SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def check_format(version: object, source: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise StorageError(
            f"{source} has format version {version}, and this easyfl_ext reads up to {FORMAT}. Install a newer release."
        )


def config_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class RunFolder:
    """Nothing in it names its own place, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str], beside: tuple[str, ...] = ()) -> None:
        """`beside` names what another part of the program may have put there before the run."""
        self._beside = beside
        #: Whether the user lets what is stored here call any function that it names.
        self.is_trusted = False
        self.path = Path(path).expanduser().absolute()
        self.config, self.manifest = self.path / "config.yaml", self.path / "run.json"
        self.summary, self.metrics = self.path / "summary.json", self.path / "metrics.jsonl"
        self.model = self.path / "model.safetensors"
        self.client_figures, self.log = self.path / "clients.json", self.path / "run.log"
        self.outline, self.undone = self.path / "data.json", self.path / "metrics.undone.jsonl"
        self.checkpoints, self.frozen = self.path / "checkpoints", self.path / "frozen"
        self.told, self.answers = self.path / "delivered.json", self.path / "answers.json"
        self.states, self._secret = self.checkpoints / "clients", self.checkpoints / "secret"

    def private(self, file: Path) -> Path:
        """Where the owner alone can read the whole of one of the folder's files, if others may not."""
        return self.checkpoints / file.name

    @property
    def partition(self) -> Path:
        file = self.path / "partition.json"
        return self.private(file) if os.path.exists(self.private(file)) else file

    @classmethod
    def reserve(cls, conf: DictConfig, beside: tuple[str, ...] = ()) -> "RunFolder":
        """The folder that a new run will have, not yet made. A `task_id` is made up where there is none."""
        if not conf.task_id:
            conf.task_id = f"{conf.algorithm.replace('/', '_')}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        name = Path(conf.task_id)
        if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in conf.task_id:
            raise ConfigError(f"task_id '{conf.task_id}' must be a folder's name. The place goes in tracking.log_dir.")
        folder = cls(Path(conf.tracking.log_dir) / name, beside)
        folder.refuse_if_used()
        return folder

    @classmethod
    def existing(cls, path: str | os.PathLike[str], trust: bool = False) -> "RunFolder":
        folder = cls(path)
        folder.is_trusted = trust
        if not folder.config.is_file():
            raise ConfigError(f"{path} is not a run folder: it has no config.yaml. Give <tracking.log_dir>/<task_id>.")
        check_format(folder.read_json(folder.manifest).get("format"), folder.path)
        if folder.summary.exists():
            check_format(folder.read_json(folder.summary).get("format"), folder.path)
        return folder

    def as_begun(self) -> AbstractContextManager[None]:
        """Within it, `version.predates` speaks of this stored run."""
        return begun_in(self.read_json(self.manifest)["format"])

    def refuse_if_used(self) -> None:
        # config.yaml is written last, so what a run killed before that has left holds nothing of value.
        leftovers = (".lock", self.manifest.name, self.partition.name, self.outline.name, self.checkpoints.name)
        with writing(self.path):
            names = os.listdir(self.path) if self.path.exists() else []
        if any(not name.startswith((*leftovers, *self._beside, f"{self.config.name}.")) for name in names):
            raise ConfigError(
                f"{self.path} already exists, and a run is never overwritten. "
                f"Choose another task_id, or continue it: easyfl-ext resume {self.path}"
            )

    def clear_leftovers(self) -> None:
        """Of a run that was killed before it had written config.yaml, which a new one must not take for its own."""
        for file in (self.manifest, self.partition, self.outline):
            with writing(file):
                for place in (self.path / file.name, self.private(file)):
                    place.unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[None]:
        """Make the folder, and keep other processes from writing to it."""
        with writing(self.path):
            self.states.mkdir(parents=True, exist_ok=True)
        keep_private(self.checkpoints)
        return holding(self.path, f"Another process is running {self.path}. Wait for it, or stop it first.")

    def write_manifest(self, whole: Tree, shown: Tree) -> None:
        """Write `shown`, without secrets, as run.json. If that is not the whole, the owner gets a copy that is."""
        shown = without_secrets(json_ready(shown))
        if "configs" in whole:
            shown["configs"] = list(map(_shown_config, whole["configs"]))
        if shown != json_ready(whole) or self.private(self.manifest).exists():
            self.write_json(self.private(self.manifest), whole, PRIVATE)
        self.write_json(self.manifest, shown)

    def add_to_manifest(self, fields: Tree, manifests: tuple[Tree, Tree] | None = None) -> None:
        """For fields that anyone may read, secrets apart."""
        whole, shown = manifests or (self.read_json(self.manifest), _read_json(self.manifest))
        self.write_manifest(whole | fields, shown | fields)

    def write_config(self, conf: DictConfig, manifests: tuple[Tree, Tree] | None = None) -> None:
        """Write config.yaml, and before it the copy in run.json, by which an edit to it shows. Neither has secrets.

        A new run has no run.json yet, and brings the rest of it as `manifests`: the whole, and what anyone may read.
        """
        whole = OmegaConf.to_yaml(conf)
        # Without the key before it, task_id, which is the folder's name.
        text = whole[whole.index("\nalgorithm:") + 1 :]
        earlier = self.written_configs() if self.config.exists() else []
        configs = [*(other for other in earlier if other != text), text]
        self.add_to_manifest({"configs": configs}, manifests)
        write_atomically(self.config, _shown_config(text).encode())

    def written_configs(self) -> list[str]:
        """Each config that the run wrote, whole, the latest last. Without a record, the file has to be trusted."""
        return self.read_json(self.manifest).get("configs") or [self._config_as_found()]

    def config_was_touched(self) -> bool:
        return self._config_as_found() not in (*self.written_configs(), *_read_json(self.manifest).get("configs", ()))

    def read_config(self) -> Tree:
        """The config as the run wrote it, whatever has become of config.yaml since."""
        text = self._config_as_found()
        if written := self.read_json(self.manifest).get("configs"):
            config = read_source(_loaded_config(text if text in written else written[-1]))
        else:
            config = copy.deepcopy(_parsed_config(self.config, text))
        if not self.is_trusted:
            refuse_resolvers(config, self.config)
        return config

    def read_config_file(self) -> Tree:
        """What config.yaml says now, with the secrets that it does not show."""
        whole = self.read_config()
        return with_secrets(read_source(self.config), whole, without_secrets(whole))

    def _config_as_found(self) -> str:
        try:
            return self.config.read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise StorageError(f"{self.config} cannot be read: {error.strerror}.") from None

    def write_json(self, path: Path, content: object, mode: int = 0o666) -> None:
        write_atomically(path, f"{to_json(content, indent=2)}\n".encode(), mode=mode)

    def read_json(self, path: Path) -> Tree:
        """Of run.json, the owner gets the whole."""
        return _read_json(self.private(path) if path == self.manifest and os.path.exists(self.private(path)) else path)

    def read_summary(self) -> Tree:
        if not self.summary.exists():
            return {"format": FORMAT, "status": "running"}
        summary = self.read_json(self.summary)
        # Earlier releases chose a best round on test data, where there was no other.
        return summary | {"best": None} if (summary.get("best") or {}).get("split") == "test" else summary

    def read_history(self) -> list[Tree]:
        """A dict a round. Until the run finishes, that includes the rounds which a resume has yet to repeat."""
        rows = _read_rows(self.metrics)
        if self.undone.exists() and self.read_summary()["status"] != "finished":
            rows += [row for row in _read_rows(self.undone) if not rows or row["round"] > rows[-1]["round"]]
        return rows

    def write_model(self, weights: Weights, summary: Tree, frozen: Digests, ties_once: bool = False) -> None:
        """`summary` is the server's, from which it can repeat a change of architecture.

        `frozen` names weights within the file or outside it. Without `ties_once`, `load_state_dict` finds every name.
        """
        ties = _ties(weights) if ties_once else {}
        tensors = {name: tensor for name, tensor in weights.items() if name not in ties}
        notes = {"run": to_json({"summary": summary, "frozen": frozen, "ties": ties})}
        write_weights(self.model, tensors, notes)

    def read_model(self) -> tuple[Weights, Tree]:
        """The tensors that the model file holds, and the server's summary."""
        with self._opened_model() as file:
            notes, names = _notes_of(file), file.keys()
            weights = {name: file.get_tensor(name).clone() for name in names}
        return weights | {name: weights[first] for name, first in notes["ties"].items()}, notes["summary"]

    def read_model_notes(self) -> Tree:
        with self._opened_model() as file:
            return _notes_of(file)

    @contextmanager
    def _opened_model(self) -> Iterator[safetensors.safe_open]:
        if not self.model.exists():
            if self.read_summary()["status"] == "finished":
                raise StorageError(f"{self.model} is missing. To restore it: easyfl-ext resume {self.path}")
            raise StorageError(f"{self.path} has no model yet. Finish the run first: easyfl-ext resume {self.path}")
        try:
            with safetensors.safe_open(self.model, "pt") as file:
                yield file
        except (safetensors.SafetensorError, OSError, ValueError) as error:
            raise StorageError(
                f"{self.model} is damaged ({error}). To restore it: easyfl-ext resume {self.path}"
            ) from None

    def secret(self) -> bytes:
        """The run's key. It is durable before its first use, so a resume replays what a kill has lost."""
        if not self._secret.exists():
            if any(log.exists() and log.stat().st_size for log in (self.metrics, self.undone)):
                raise StorageError(
                    f"{self._secret} is gone, so this run's secret draws cannot be replayed. Start a new run."
                )
            write_atomically(self._secret, secrets.token_bytes(32), mode=PRIVATE)
        return self._secret.read_bytes()

    def erase_secret(self) -> None:
        if self.has_secret():
            with writing(self._secret):
                self._secret.unlink()
                sync_folder(self.checkpoints)

    def has_secret(self) -> bool:
        return os.path.exists(self._secret)


def _read_json(path: Path) -> Tree:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise StorageError(f"{path} is damaged. Restore it from a copy.")
    return content


@functools.lru_cache(64)
def _parsed_config(file: Path, text: str) -> Tree:
    """A resume or a report asks many times. The file's `text` is the cache's key."""
    return read_source(file)


def _loaded_config(text: str) -> Tree:
    """What a run wrote is plain YAML, which needs none of the slow care that a typed file does. Change only a copy."""
    # Runs have most of their sections in common. Each begins a line with its key, and indents whatever it holds.
    return {key: value for part in re.split(r"(?<=\n)(?=\w)", text) for key, value in _loaded_section(part).items()}


@functools.lru_cache(256)
def _loaded_section(text: str) -> Tree:
    return yaml.load(text, _SafeLoader)


@functools.lru_cache(16)
def _shown_config(text: str) -> str:
    whole = _loaded_config(text)
    shown = without_secrets(whole)
    return text if shown == whole else OmegaConf.to_yaml(shown)


def _ties(weights: Weights) -> dict[str, str]:
    """From each further name of a tensor to its first."""
    firsts: dict[object, str] = {}
    named = {name: firsts.setdefault(memory_of(tensor), name) for name, tensor in weights.items()}
    return {name: first for name, first in named.items() if name != first}


def _notes_of(file: safetensors.safe_open) -> Tree:
    notes = file.metadata() or {}
    format_1: Tree = {"summary": json.loads(notes.get("summary", "{}")), "frozen": {}, "ties": {}}
    return format_1 | json.loads(notes.get("run", "{}"))


def _read_rows(path: Path) -> list[Tree]:
    """A last line that a kill cut short is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise StorageError(f"{path} is damaged ({error}). Restore it from a copy.") from None

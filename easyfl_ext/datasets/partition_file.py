"""Which rows each client holds, as a value and as a file."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from easyfl_ext.datasets.readers.files import read_json
from easyfl_ext.errors import DataError, StorageError
from easyfl_ext.types import Tree

FILE_NAME = "partition.json"
FORMAT = 1
_ROW_FIELDS = ("train", "client_test", "val", "dealt_test")

Rows = dict[str, np.ndarray]


@dataclass(eq=False)
class Partition:
    """Rows by client: `train`, `client_test` and `val` of the training pool, and `dealt_test` of the test pool.

    `simulated` is false where the clients are the data's own. The sizes and digests tell the pools from others; a
    digest is of the labels, and empty where they are not at hand.
    """

    train: Rows
    seed: int
    simulated: bool
    train_size: int
    train_digest: str = ""
    client_test: Rows | None = None
    val: Rows | None = None
    dealt_test: Rows | None = None
    test_size: int = 0
    test_digest: str = ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partition) and self._plain() == other._plain()

    def in_order(self, clients: list[str]) -> "Partition":
        """The same rows, with the clients in the given order."""
        parts = {key: getattr(self, key) for key in _ROW_FIELDS}
        ordered: Tree = {key: part and {cid: part[cid] for cid in clients} for key, part in parts.items()}
        return replace(self, **ordered)

    def save(self, path: str | Path) -> None:
        """Write the partition to a file, or into a folder that exists, in one atomic step."""
        file = _file_at(path)
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        try:
            draft.write_text(json.dumps(self._plain(), separators=(",", ":")) + "\n", encoding="utf-8")
            draft.replace(file)
        except OSError as error:
            raise StorageError(f"Cannot write {file}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: str | Path) -> "Partition":
        """Read a partition file, or the one in a run folder."""
        file = _file_at(path)
        # A private run keeps it among what only its owner may read.
        if not file.exists() and os.path.isfile(guarded := file.parent / "checkpoints" / file.name):
            file = guarded
        if not file.exists():
            raise DataError(
                f"There is no partition file {file}. Give data.partition_file such a file, or the folder of a run "
                "that divided its data."
            )
        stored = read_json(file)
        if not isinstance(stored, dict) or "format" not in stored:
            raise DataError(f"{file} is not a partition file. Give the {FILE_NAME} of a run.")
        if stored["format"] != FORMAT:
            raise DataError(f"{file} has format {stored['format']!r}, and this version reads format {FORMAT}.")
        kinds = {"seed": int, "simulated": bool, "train_size": int, "train_digest": str}
        kinds |= {"test_size": int, "test_digest": str, "train": dict}
        for key, kind in kinds.items():
            if type(stored.get(key)) is not kind:
                raise DataError(f"In {file}, '{key}' is missing or of the wrong type. Use the file as a run wrote it.")
        fields = {key: stored[key] for key in kinds}
        for key in _ROW_FIELDS:
            if stored.get(key) is not None:
                size = stored["test_size" if key == "dealt_test" else "train_size"]
                fields[key] = _checked_rows(stored[key], list(stored["train"]), size, f"In {file}, '{key}'")
        return cls(**fields)

    def _plain(self) -> Tree:
        facts = {key: value for key, value in vars(self).items() if key not in _ROW_FIELDS}
        rows = {key: getattr(self, key) for key in _ROW_FIELDS if getattr(self, key) is not None}
        lists = {key: {cid: held.tolist() for cid, held in by_client.items()} for key, by_client in rows.items()}
        return {"format": FORMAT, **facts, **lists}


def _file_at(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


def _checked_rows(stored: object, clients: list[str], size: int, place: str) -> Rows:
    if not isinstance(stored, dict) or not stored or set(stored) != set(clients):
        raise DataError(f"{place} must list rows for each client of 'train', and there must be a client.")
    size = min(size, sys.maxsize)
    for cid, rows in stored.items():
        if not isinstance(rows, list) or not all(type(row) is int and 0 <= row < size for row in rows):
            raise DataError(f"{place} must give client {cid!r} a list of whole numbers from 0 to {size - 1}.")
    return {cid: np.array(stored[cid], dtype=np.int64) for cid in clients}

"""Writing files so that a crash leaves the old content or the new, never a mixture."""

import errno
import functools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from easyfl_ext.errors import StorageError
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights
from easyfl_ext.weights.copy_on_write import raw_bytes

logger = logging.getLogger(__name__)
PARTIAL_SUFFIX = ".partial"
#: The errors by which a sync says that something was not written. Any other says that the mount has no such call.
_WRITE_FAILURES = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOENT)
#: The mode of a file that its owner alone can read.
PRIVATE = 0o600
_LOCK = ".lock"
#: The folders that are held, each with its lock file. That stays open, so no other file can get its inode.
_held: ContextVar[Mapping[Path, os.stat_result] | None] = ContextVar("held", default=None)


def require_held(path: Path) -> None:
    """Stop unless the held folder that `path` lies in, if any, is still the one that was locked."""
    for folder, lock in (_held.get() or {}).items():
        if path.is_relative_to(folder):
            with suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(lock, (folder / _LOCK).stat()):
                    continue
            raise StorageError(
                f"{folder} was deleted or moved while it was in use, so nothing more is written there. "
                "If you moved a run, resume it at its new place."
            )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For every block that writes to `path` or deletes it: keep it from another's folder, and word its errors."""
    try:
        require_held(path)
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror or error}. Free some space or mend the folder's permissions; "
            "what was already saved is intact."
        ) from None


def write_atomically(path: Path, *parts: bytes | memoryview, mode: int = 0o666) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


def keep_private(path: Path) -> None:
    """Let its owner alone read a file or a folder. Some mounts have no modes, and refuse the call."""
    with suppress(OSError):
        path.chmod(0o700 if path.is_dir() else PRIVATE)


def write_weights(path: Path, weights: Weights, notes: dict[str, str] | None = None) -> None:
    """A safetensors file, straight from the tensors' memory. The library would copy them, and refuses tied ones."""
    # The widest first, so that each is aligned.
    names = sorted(weights, key=lambda name: (-weights[name].itemsize, name))
    header: Tree = {"__metadata__": notes} if notes else {}
    end = 0
    for name in names:
        tensor, start, end = weights[name], end, end + weights[name].nbytes
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(path, len(text).to_bytes(8, "little"), text, *(raw_bytes(weights[name]) for name in names))


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, trial),) = safetensors.deserialize(safetensors.torch.save({"trial": torch.zeros(1, dtype=dtype)}))
    return trial["dtype"]


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows has no such call, and needs none."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _WRITE_FAILURES:
            raise
        _tell_once_of_unsynced(error.strerror)


@functools.cache
def _tell_once_of_unsynced(reason: str | None) -> None:
    logger.info("This file system cannot sync a folder (%s), so a power cut may lose the newest files.", reason)


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON: tensors and arrays become lists, and numbers that are not finite become null."""
    return json.dumps(json_ready(value), indent=indent)


def json_ready(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "items"):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(json_ready, value), key=str)
    return (
        [json_ready(item) for item in value] if hasattr(value, "__len__") and hasattr(value, "__iter__") else str(value)
    )


@contextmanager
def holding(folder: Path, refusal: str) -> Iterator[None]:
    """Make a folder, and keep other processes from it. The lock ends with this process."""
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(refusal) from None
        token = _held.set({**(_held.get() or {}), folder: (folder / _LOCK).stat()})
    try:
        yield
    finally:
        _held.reset(token)
        lock.release()

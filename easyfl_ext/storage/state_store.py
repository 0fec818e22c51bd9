"""Clients' saved states: in memory, the device's if they were made there, up to a budget, and in files beyond it."""

import os
import uuid
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from easyfl_ext.errors import StorageError
from easyfl_ext.storage.files import PRIVATE, sync_folder, writing
from easyfl_ext.storage.values import Held

#: A state of this size gets a file of its own, which can go as soon as the state is replaced. Smaller ones share one.
LARGE_STATE = 256 * 1024


class Location(NamedTuple):
    """A state within a file of the store's folder. It has a checksum once it is durable."""

    file: str
    offset: int
    length: int
    checksum: int | None = None

    def read(self, folder: Path) -> bytes:
        try:
            with open(folder / self.file, "rb") as file:
                file.seek(self.offset)
                return file.read(self.length)
        except OSError as error:
            raise StorageError(
                f"A client's saved state {folder / self.file} is unreadable: {error.strerror}."
            ) from None


SavedState = bytes | Held | Location


def write_states(folder: Path, states: Mapping[str, bytes | Held]) -> dict[str, Location]:
    """Put states into one new file."""
    name, locations, offset = f"{uuid.uuid4().hex}.state", {}, 0
    with writing(folder / name), open(folder / name, "wb", opener=partial(os.open, mode=PRIVATE)) as file:
        for cid, state in states.items():
            blob = bytes(state)
            file.write(blob)
            locations[cid] = Location(name, offset, len(blob))
            offset += len(blob)
    return locations


class StateStore:
    """The latest state of each client that has one. Files are never changed, so checkpoints can share them."""

    def __init__(self, folder: Path, memory_budget: int, index: Mapping[str, Location] | None = None) -> None:
        self.folder, self._budget = folder, memory_budget
        self._in_memory: dict[str, bytes | Held] = {}
        self._memory_used = 0
        self._on_disk: dict[str, Location] = {}
        self._live_bytes: Counter[str] = Counter()
        self._kept_files: Collection[str] = {location.file for location in (index or {}).values()}
        for cid, location in (index or {}).items():
            self._point(cid, location)

    def get(self, cid: str) -> SavedState | None:
        return self._in_memory.get(cid) or self._on_disk.get(cid)

    def put(self, cid: str, state: SavedState | None) -> None:
        self._memory_used -= len(self._in_memory.pop(cid, b""))
        self._point(cid, state if isinstance(state, Location) else None)
        if isinstance(state, bytes | Held):
            self._in_memory[cid] = state
            self._memory_used += len(state)
            if self._memory_used > self._budget:
                self._write_changed()
                self._in_memory, self._memory_used = {}, 0

    def make_durable(self) -> dict[str, Location]:
        """Write and sync the states that changed since the last call. Returns where every state lies."""
        self._write_changed(self._stragglers())
        unsynced = {cid: location for cid, location in self._on_disk.items() if location.checksum is None}
        for cid, location in unsynced.items():
            self._on_disk[cid] = location._replace(checksum=zlib.crc32(location.read(self.folder)))
        for name in {location.file for location in unsynced.values()}:
            with writing(self.folder / name), open(self.folder / name, "r+b") as file:
                os.fsync(file.fileno())
        if unsynced:
            with writing(self.folder):
                sync_folder(self.folder)
        return dict(self._on_disk)

    def keep_only(self, checkpoint_files: Collection[str]) -> None:
        """Delete the files that neither a client nor a checkpoint needs."""
        self._kept_files = checkpoint_files
        with writing(self.folder):
            for name in os.listdir(self.folder):
                if name not in self._live_bytes and name not in checkpoint_files:
                    (self.folder / name).unlink(missing_ok=True)

    def _stragglers(self) -> dict[str, bytes]:
        """The states in shared files that are mostly out of date. Moving them bounds the waste at a half."""
        shared = {location.file for location in self._on_disk.values() if location.length < LARGE_STATE}
        with writing(self.folder):
            sparse = {name for name in shared if 2 * self._live_bytes[name] < (self.folder / name).stat().st_size}
        return {cid: place.read(self.folder) for cid, place in self._on_disk.items() if place.file in sparse}

    def _write_changed(self, also: Mapping[str, bytes] | None = None) -> None:
        changed = {cid: blob for cid, blob in self._in_memory.items() if cid not in self._on_disk} | dict(also or {})
        small = {cid: blob for cid, blob in changed.items() if len(blob) < LARGE_STATE}
        for blobs in [small, *({cid: blob} for cid, blob in changed.items() if cid not in small)]:
            for cid, location in (write_states(self.folder, blobs) if blobs else {}).items():
                self._point(cid, location)

    def _point(self, cid: str, location: Location | None) -> None:
        old = self._on_disk.pop(cid, None)
        if location is not None:
            self._on_disk[cid] = location
            self._live_bytes[location.file] += location.length
        if old is not None:
            self._live_bytes[old.file] -= old.length
            if not self._live_bytes[old.file]:
                del self._live_bytes[old.file]
                if old.file not in self._kept_files:
                    with writing(self.folder):
                        (self.folder / old.file).unlink(missing_ok=True)

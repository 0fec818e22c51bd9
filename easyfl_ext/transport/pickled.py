"""Objects on their way to another process, with their tensors and arrays beside the pickle and not inside it."""

import atexit
import io
import os
import pickle
import struct
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from easyfl_ext.storage.pickling import ObjectPickler, ObjectUnpickler
from easyfl_ext.weights.frozen import FrozenWeights

_ALIGNMENT = 64
_COUNT = struct.Struct("<Q")
#: Closed files that are still there. Windows deletes none while a process has it mapped.
_undeleted: set[str] = set()


class Pickled(NamedTuple):
    body: Any
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: object, defines_classes: bool = False, frozen: FrozenWeights | None = None) -> "Pickled":
        """The `frozen` weights are only named: whoever opens it must have them."""
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        ObjectPickler(file, buffers.append, defines_classes, frozen).dump(value)
        return cls(file.getvalue(), [buffer.raw() for buffer in buffers])

    def open(self, frozen: FrozenWeights | None = None) -> Any:
        return ObjectUnpickler(self.body, frozen, self.buffers).load()

    def write(self, path: str) -> None:
        parts = [self.body, *self.buffers]
        with open(path, "r+b") as file:
            file.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(part)

    @classmethod
    def read(cls, path: str, copies: bool = False) -> "Pickled":
        """Map the file. Its pages are shared by all readers, and a reader's writes stay its own."""
        # Python's mmap would keep a file descriptor for as long as any tensor in it lives.
        mapped = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8, device="cpu")
        content = (mapped.clone() if copies else mapped).numpy().data
        count = _COUNT.unpack_from(content)[0]
        parts, end = [], _COUNT.size * (count + 1)
        for length in struct.unpack_from(f"<{count}Q", content, _COUNT.size):
            start = end + -end % _ALIGNMENT
            end = start + length
            parts.append(content[start:end])
        return cls(parts[0], parts[1:])


class SharedFile:
    """A file that workers open by `path`. On Linux it is nameless memory, which a killed run cannot leave behind."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._is_named = not (sys.platform == "linux" and hasattr(os, "memfd_create"))
        if self._is_named:
            descriptor, self.path = tempfile.mkstemp(prefix="easyfl_ext-")
            os.close(descriptor)
        else:
            self._descriptor = os.memfd_create("easyfl_ext")
            self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def take(self) -> Pickled:
        """Read the file and close it. A named one is copied, so that it can go however long its content is kept."""
        pickled = Pickled.read(self.path, copies=self._is_named)
        self.close()
        return pickled

    def close(self) -> None:
        if self._descriptor is not None:
            # Forgotten first: a signal that arrives during the call must not lead to a second close.
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
        if self._is_named:
            _undeleted.add(self.path)
            _delete_closed_files()


@atexit.register
def _delete_closed_files() -> None:
    """A worker maps a pass's file until the next pass, and the briefing until it ends."""
    for path in list(_undeleted):
        with suppress(PermissionError):
            Path(path).unlink(missing_ok=True)
            _undeleted.discard(path)

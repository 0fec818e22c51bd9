"""Objects on their way to another process, with their tensors and arrays beside the pickle and not inside it."""

import io
import mmap
import os
import pickle
import struct
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from easyfl_ext.storage.pickling import ObjectPickler

_ALIGNMENT = 64
_COUNT = struct.Struct("<Q")


class Parcel(NamedTuple):
    pickled: Any
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: Any, defines_classes: bool = False) -> "Parcel":
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        ObjectPickler(file, buffers.append, defines_classes).dump(value)
        return cls(file.getvalue(), [buffer.raw() for buffer in buffers])

    def open(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)

    def write(self, path: str) -> None:
        parts = [self.pickled, *self.buffers]
        with open(path, "r+b") as file:
            file.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(part)

    @classmethod
    def read(cls, path: str) -> "Parcel":
        """Map the file. Its pages are shared by all readers, and a reader's writes stay its own."""
        with open(path, "rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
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
        self._descriptor: int | None
        self._is_named = not (sys.platform == "linux" and hasattr(os, "memfd_create"))
        if self._is_named:
            self._descriptor, self.path = tempfile.mkstemp(prefix="easyfl_ext-")
        else:
            self._descriptor = os.memfd_create("easyfl_ext")
            self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            if self._is_named:
                try:
                    os.unlink(self.path)
                except PermissionError:
                    # Windows keeps a mapped file. It is left in the temporary folder.
                    return

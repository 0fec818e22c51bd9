"""Notices changes to Python's state, which a kept model must not carry over and a replay would not repeat."""

import dis
import enum
import functools
import logging
import operator
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable
from itertools import chain, compress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easyfl_ext.inspection import is_core

_UNCHANGING = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum, PurePath, re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, np.dtype, np.ufunc, weakref.ref),
    *(types.MethodDescriptorType, types.GetSetDescriptorType, logging.Logger, Tensor),
)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
#: Beyond this many objects, a check would cost more than it could save.
_MOST_OBJECTS = 200_000


class _Plain:
    """An object whose whole state is its `__dict__` is no larger than one of these."""


class StateWatcher:
    """A snapshot of the containers that `roots` reach. A module's `training` flag is not part of it.

    With `follows_code` it also covers what users' code among the roots can reach: class attributes, closures and
    the globals that it names. `blind_spot` is the type of an object whose state cannot be seen, if there is one.
    """

    def __init__(self, roots: Iterable[object], follows_code: bool = False, unwatched: Iterable[object] = ()) -> None:
        self.blind_spot: str | None = None
        self._follows_code = follows_code
        self._readers: list[Callable[[], object]] = []
        self._arrays: list[np.ndarray] = []
        self._containers: list[Any] = []
        self._walk(list(roots), {id(value): value for value in unwatched})
        self._empty = [container for container in self._containers if not container]
        self._dicts = [container for container in self._containers if container and isinstance(container, dict)]
        self._others = [container for container in self._containers if container and not isinstance(container, dict)]
        self._counts = [key != "training" for key in chain.from_iterable(map(dict.keys, self._dicts))]
        self._lengths, self._contents = self._look()
        self._copies = [dict(own) if isinstance(own, dict) else list(own) for own in self._containers]
        self._read = [read() for read in self._readers]
        self._array_bytes = [array.tobytes() for array in self._arrays]

    def has_changed(self) -> bool:
        lengths, contents = self._look()
        return (
            any(self._empty)
            or lengths != self._lengths
            or not all(map(operator.is_, contents, self._contents))
            or any(read() is not value for read, value in zip(self._readers, self._read, strict=True))
            or [array.tobytes() for array in self._arrays] != self._array_bytes
        )

    def restore(self) -> None:
        """Put the containers and arrays back as they were."""
        for container, content in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for array, raw in zip(self._arrays, self._array_bytes, strict=True):
            if array.flags.writeable:
                array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)

    def _look(self) -> tuple[list[int], list[object]]:
        values = compress(chain.from_iterable(map(dict.values, self._dicts)), self._counts)
        contents = [*values, *chain.from_iterable(self._dicts), *chain.from_iterable(self._others)]
        return [*map(len, self._dicts), *map(len, self._others)], contents

    def _walk(self, pending: list[object], seen: dict[int, object]) -> None:
        while pending:
            value = pending.pop()
            if isinstance(value, _UNCHANGING) or id(value) in seen:
                continue
            seen[id(value)] = value
            if len(seen) > _MOST_OBJECTS:
                self.blind_spot = "very large collection"
                return
            pending += self._parts_of(value)

    def _parts_of(self, value: Any) -> Iterable[object]:
        if isinstance(value, dict | list | set):
            self._containers.append(value)
        if isinstance(value, dict | list | set | tuple | frozenset):
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._arrays.append(value)
            return ()
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return self._parts_of_code(value) if self._follows_code and is_users_code(value) else ()
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            return value.__self__, getattr(value, "__func__", None)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod | property):
            return (value.fget if isinstance(value, property) else value.__func__,)
        is_plain = type(value).__basicsize__ <= _Plain.__basicsize__ or isinstance(value, types.SimpleNamespace)
        if isinstance(value, nn.Module) or (is_plain and hasattr(value, "__dict__")):
            return vars(value), type(value)
        self.blind_spot = type(value).__name__
        return ()

    def _parts_of_code(self, code: Any) -> list[object]:
        if isinstance(code, type):
            names = [name for name in vars(code) if not name.startswith(("__", "_abc")) or name == "__call__"]
            return [*code.__bases__, *self._follow(vars(code), names)]
        if isinstance(code, types.ModuleType):
            return []
        uses = _names_in(code.__code__)
        named = self._follow(code.__globals__, {name for name, is_global in uses if is_global})
        for module in [value for value in named if isinstance(value, types.ModuleType) and is_users_code(value)]:
            named += self._follow(vars(module), {name for name, is_global in uses if not is_global})
        cells = [functools.partial(_content_of, cell) for cell in code.__closure__ or ()]
        self._readers += cells
        return [*named, *(read() for read in cells), code.__defaults__, code.__kwdefaults__, vars(code)]

    def _follow(self, namespace: Any, names: Iterable[str]) -> list[object]:
        readers = [functools.partial(namespace.get, name) for name in names]
        self._readers += readers
        return [read() for read in readers]


def is_users_code(code: Any) -> bool:
    """Whether a class, a function or a module comes from neither the framework nor an installed library."""
    name = code.__name__ if isinstance(code, types.ModuleType) else str(code.__module__)
    is_framework = name.partition(".")[0] == "easyfl_ext" if isinstance(code, types.ModuleType) else is_core(code)
    if is_framework or name.partition(".")[0] in ("torch", "builtins", *sys.builtin_module_names):
        return False
    return not str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARIES)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[tuple[str, bool]]:
    """Each name that the code uses, with whether as a global or as an attribute."""
    own = {(step.argval, "GLOBAL" in step.opname) for step in dis.get_instructions(code) if step.opcode in dis.hasname}
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(own).union(*inner)


def _content_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None

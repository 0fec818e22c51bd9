"""A digest of a user's loaded code and of the values that it reads, whatever its file, place and comments."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import os
import sys
import types
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn

from easyfl_ext.inspection import is_built_in
from easyfl_ext.storage.allowed import is_installed
from easyfl_ext.storage.functions import globals_read
from easyfl_ext.storage.sharing import inside

#: On a class or a function, the user's word for its version, which takes the place of all that it holds and reads.
DECLARED = "code_version"
_PLAIN = (type(None), bool, int, float, complex, bytes, range, np.generic, torch.dtype, enum.Enum)
_HOLDERS = (argparse.Namespace, types.SimpleNamespace)
_HOOKS = {name for name, held in vars(nn.Module()).items() if "hooks" in name and isinstance(held, dict)}
#: Where values do not count, so many of a container's items are searched for code.
_SEARCHED_ITEMS = 64
#: Objects may form long chains. The bound keeps far from Python's own.
_DEEPEST = 60
#: The names that documented modules and classes have in stored digests, so that a new name is no edit by the user.
_RECORDED_AS = {
    "easyfl_ext.datasets.ratings": "easyfl_ext.algorithms.sgdmf.dataset",
    "easyfl_ext.datasets.tables": "easyfl_ext.datasets.readers.table_files",
    "easyfl_ext.figures.ledger.Later": "Later",
}
#: These wrap nothing, and a model has so many that asking them takes most of its time.
_BARE = (dict, list, tuple, set, OrderedDict)


def digest_of(entry: object, with_values: bool = True) -> str:
    """Without values, only the user's functions and classes count, and an entry that has none gives ""."""
    hasher = _CodeHasher(with_values)
    hasher.add(entry)
    return hasher.hash.hexdigest()[:16] if hasher.has_content else ""


class _CodeHasher:
    """Libraries count by name. Bytecode stands for a function, as a notebook has no source and a file may be newer."""

    def __init__(self, with_values: bool) -> None:
        self.hash, self.has_content = hashlib.sha256(), False
        self._with_values, self._depth = with_values, 0
        #: Each is held, so that no other object gets its id.
        self._met: dict[tuple[int, tuple[str, ...]], object] = {}
        self._own_packages: set[str] = set()
        #: The ids of a model's tensors, which may be drawn anew in each process.
        self._initial: set[int] = set()

    def add(self, value: object, names: Collection[str] = ()) -> None:
        """`names` are those in the code that reads `value`. Of a module or of parsed arguments, only they count."""
        if isinstance(value, _PLAIN):
            return self._value(repr(value)) if self._with_values else None
        if isinstance(value, str | os.PathLike):
            text = str(value)
            return self._value(os.path.basename(text) if os.path.isabs(text) else text)
        is_space = isinstance(value, types.ModuleType | argparse.Namespace) and bool(names)
        key = id(value), tuple(sorted(names)) if is_space else ()
        # Whether equal tuples are one object depends on how the code was loaded.
        if (key in self._met and not isinstance(value, tuple | frozenset)) or self._depth > _DEEPEST:
            return None
        self._met[key] = value
        self._depth += 1
        if isinstance(value, types.ModuleType) and not self._is_own(value.__name__):
            self._value(_recorded_name(value.__name__))
        elif is_space or isinstance(value, types.ModuleType):
            self._members({name: vars(value)[name] for name in names if name in vars(value)}, names)
        else:
            self._add_new(value)
        self._depth -= 1
        return None

    def _add_new(self, value: object) -> None:
        if isinstance(value, type | types.FunctionType) and DECLARED in vars(value):
            self._code(value.__name__, vars(value)[DECLARED])
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            self._add_array(value)
        elif isinstance(value, functools.partial):
            self._items([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            self._items([value.__func__, value.__self__])
        elif isinstance(value, property | functools.cached_property):
            self._items([value.fget, value.fset] if isinstance(value, property) else [value.func])
        elif type(value) not in _BARE and (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            self.add(value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped)
        elif isinstance(value, set | frozenset):
            self._value(*sorted(repr(item) for item in value if isinstance(item, (str, tuple, *_PLAIN))))
        elif isinstance(value, dict):
            self._items(pair for pair in value.items() if not _is_seed(*pair))
        elif isinstance(value, list | tuple):
            self._items(value)
        elif OmegaConf.is_config(value):
            self.add(OmegaConf.to_container(value))
        elif isinstance(value, types.BuiltinFunctionType):
            self._value(value.__name__)
        else:
            self._add_object(value)

    def _add_class(self, cls: type) -> None:
        if not is_built_in(cls) and any(map(is_built_in, cls.__mro__)):
            # An installed package that builds on this one is a user's too.
            self._own_packages.add(cls.__module__.partition(".")[0])
        if not self._is_own(cls.__module__):
            return self._value(_RECORDED_AS.get(f"{cls.__module__}.{cls.__name__}", cls.__name__))
        self._code(cls.__name__)
        self._items(cls.__bases__)
        return self._members({name: value for name, value in vars(cls).items() if _is_written(name, value)})

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        read = {name: value for name, cell in cells for value in inside(cell)}
        if not self._is_own(function.__globals__.get("__name__")):
            self._value(function.__name__)
            # A library's decorator, or a wrapper of ours, holds the user's function.
            return self._members(read if is_built_in(function) else {"": getattr(function, "__wrapped__", None)})
        names = self._add_bytecode(code, function.__doc__)
        self._items([function.__defaults__, function.__kwdefaults__])
        return self._members(globals_read(function) | read, names)

    def _add_bytecode(self, code: types.CodeType, docstring: str | None = None) -> set[str]:
        """Returns the names that it uses."""
        names = set(code.co_names)
        self._code(code.co_code, code.co_names, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                names |= self._add_bytecode(constant)
            elif isinstance(constant, frozenset):
                self._code(sorted(map(repr, constant)))
            else:
                self._code(None if constant is docstring else constant)
        return names

    def _add_object(self, value: object) -> None:
        """A library's object, such as a logger or an open file, has a state that is nobody's setting."""
        self.add(cls := type(value))
        is_open = isinstance(value, _HOLDERS) or dataclasses.is_dataclass(cls) or is_built_in(cls)
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif is_open or self._is_own(cls.__module__):
            # What a rule needs of a run changes no result, and stored digests lack it.
            skipped = ("needs",) if is_built_in(cls) else ()
            self._members({name: held for name, held in getattr(value, "__dict__", {}).items() if name not in skipped})
        elif not self._with_values:
            # Such as torchvision's data sets and Compose, which hold the user's transforms.
            self._items(getattr(value, name, None) for name in ("dataset", "datasets", "transform", "transforms"))

    def _add_module(self, module: nn.Module) -> None:
        if next(module.parameters(), None) is not None:
            self._initial.update(id(held) for part in module.modules() for held in vars(part).values())
            self._initial.update(map(id, module.buffers()))
        # Hooks lie under numbers that rise with each module that a process builds.
        hooks = {name: list(held.values()) for name, held in vars(module).items() if name in _HOOKS}
        self._members(vars(module) | hooks | {"training": None})

    def _add_array(self, array: torch.Tensor | np.ndarray) -> None:
        if not self._with_values or isinstance(array, nn.UninitializedParameter | nn.UninitializedBuffer):
            return
        self._value(tuple(array.shape), str(array.dtype))
        if not (isinstance(array, nn.Parameter) or id(array) in self._initial):
            with suppress(TypeError, ValueError, RuntimeError):  # It holds objects, or no values at all.
                if isinstance(array, torch.Tensor):
                    array = array.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                self.hash.update(np.ravel(array).view(np.uint8).data)

    def _members(self, members: Mapping[str, object], names: Collection[str] = ()) -> None:
        for name in sorted(name for name in members if not _is_seed(name, members[name])):
            self._value(name)
            self.add(members[name], names)

    def _items(self, items: Iterable[object]) -> None:
        for item in list(itertools.islice(items, None if self._with_values else _SEARCHED_ITEMS)):
            self.add(item)
        self._value("end")

    def _value(self, *words: object) -> None:
        if self._with_values:
            self._code(*words)

    def _code(self, *words: object) -> None:
        self.has_content = True
        self.hash.update(ascii(words).encode())

    def _is_own(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package == "__main__" or package in self._own_packages:
            return True
        return not (
            package in sys.stdlib_module_names or package == "easyfl_ext" or is_installed(sys.modules.get(package))
        )


def _recorded_name(module: str) -> str:
    return _RECORDED_AS.get(module, module.replace("easyfl_ext.easyfl.", "easyfl_ext.compat."))


def _is_seed(name: object, value: object) -> bool:
    """Runs that differ in a seed alone are the ones to average."""
    return isinstance(name, str) and name.lower().endswith("seed") and type(value) in (int, np.int64)


def _is_written(name: str, value: object) -> bool:
    """Whether a class's member is the user's, and no note that Python or pickle has put there."""
    return isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))

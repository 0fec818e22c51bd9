"""What a pickle from an untrusted folder may name: the reader's own program, and ordinary values of libraries."""

import enum
import gc
import importlib
import os
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from easyfl_ext import registry
from easyfl_ext.storage.renamed import present_name

#: By module, what may be called with any arguments: none of it reads a file, imports, or finds an attribute by name.
_LISTED = {
    "builtins": "Ellipsis NotImplemented abs bool bytearray bytes classmethod complex dict enumerate float frozenset "
    "int iter len list max min object property range reversed round set slice sorted staticmethod str sum tuple zip",
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "collections": "ChainMap Counter OrderedDict UserDict UserList defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "itertools": "chain count cycle islice repeat",
    "logging": "getLogger",
    "operator": "add getitem itemgetter mul neg sub truediv",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "random": "Random",
    "re": "_compile",
    "types": "GenericAlias MappingProxyType MethodType NoneType SimpleNamespace",
    "typing": "Any Callable Dict Iterable List Mapping Optional Sequence Tuple Union",
    "uuid": "UUID",
    "cloudpickle.cloudpickle": "_empty_cell_value _make_cell _make_dict_items _make_dict_keys _make_dict_values "
    "_make_empty_cell _make_function",
    "numpy": "argmax argmin average clip dtype max mean median min ndarray std sum var",
    "numpy.linalg": "norm",
    "numpy.ma.core": "MaskedArray _mareconstruct",
    **dict.fromkeys(("numpy.core.multiarray", "numpy._core.multiarray"), "_reconstruct scalar"),
    **dict.fromkeys(("numpy.core.numeric", "numpy._core.numeric"), "_frombuffer"),
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
    "torch": "Generator Size Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_qtensor _rebuild_sparse_tensor "
    "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.amp.grad_scaler": "_refresh_per_optimizer_state",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch.utils.data._utils.collate": "default_collate default_convert",
    "torch.utils.data.dataloader": "DataLoader",
    "easyfl_ext.client.penalty": "Penalty",
    "easyfl_ext.server.handles": "ClientHandle",
    "easyfl_ext.storage.attributes": "to_device",
    "easyfl_ext.storage.functions": "fill_cell new_cell",
    "easyfl_ext.storage.pickling": "rebuild_frozen rebuild_tensor",
}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme, np.ufunc, enum.Enum)
#: Modules of arithmetic, whose public functions may be called.
_FUNCTIONS = (
    *("math", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch.functional", "torch.nn.functional"),
    *("torch.nn.init", "easyfl_ext.figures.metrics", "easyfl_ext.tasks", "easyfl_ext.training.rates"),
    *("torch.nn.utils.clip_grad", "torchmetrics.metric", "torchmetrics.utilities.data"),
)
#: Packages whose classes may be called.
_CLASSES = (
    *("numpy.random", "numpy.dtypes", "torch.distributions", "torch.nn.modules", "torch.nn.parameter"),
    *("torch.nn.utils", "torch.optim", "torch.amp", "torch.utils.data.dataset", "torch.utils.data.sampler"),
    *("easyfl_ext.config.settings", "easyfl_ext.figures.ledger", "easyfl_ext.figures.metrics", "easyfl_ext.tasks"),
    *("torch.return_types", "torchmetrics.aggregation", "torchmetrics.classification", "torchmetrics.regression"),
)
#: Packages whose classes may be given a state, but not be called.
_STATES = (
    *("omegaconf", "peft", "torchvision.transforms", "easyfl_ext.algorithms", "easyfl_ext.datasets"),
    *("easyfl_ext.messages", "easyfl_ext.models", "easyfl_ext.training"),
)
#: Within those packages, what is the run's machinery and no value.
_MACHINERY = ("easyfl_ext.datasets.hub", "easyfl_ext.tasks.nested", "easyfl_ext.tasks.scope")
_LIBRARIES = ("easyfl_ext", "numpy", "torch")


def is_installed(module: types.ModuleType | None) -> bool:
    """Whether a module or a package lies where pip puts libraries."""
    space = getattr(module, "__dict__", {})
    place = f"{space.get('__path__')} {space.get('__file__')}"
    return "site-packages" in place or "dist-packages" in place


def find(module: str, name: str) -> object:
    """What a pickle means by a name, or None. No module is imported for it, but for those of the lists."""
    module, name = present_name(module, name)
    first, *rest = name.split(".")
    found: object = None
    if first in _LISTED.get(module, "").split():
        with suppress(ImportError):
            found = getattr(importlib.import_module(module), first, None)
    else:
        # A few of this package's modules are imported only when they are needed.
        if _is_within(module, ("easyfl_ext",)) and "__" not in module:
            with suppress(Exception):
                importlib.import_module(module)
        # Not getattr, on which some libraries import.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(first)
    for part in rest:
        found = getattr(found, part, None) if isinstance(found, type) else None
    return found


@dataclass(frozen=True)
class CodeKey:
    """What decides what a function's code does, without its name and its place."""

    parts: tuple[object, ...]

    @classmethod
    def of(cls, arguments: tuple[object, ...]) -> "CodeKey":
        """From the arguments of `CodeType`."""
        return cls((*arguments[:10], *arguments[-3 if sys.version_info >= (3, 11) else -2 :]))


class ReaderProgram:
    """The reader's program, as it is now: its own modules, and what it has registered."""

    def may_call(self, value: Any) -> bool:
        module, name = _module_of(value), getattr(value, "__qualname__", "")
        if id(value) in self._listed or isinstance(value, _CONSTANTS) or self.owns(module):
            return True
        if module in _MACHINERY:
            return False
        if isinstance(value, type):
            return _is_within(module, _CLASSES) or issubclass(value, enum.Enum | np.number | np.bool_)
        if not isinstance(name, str) or (last := name.rpartition(".")[2]).startswith("_"):
            return False
        if isinstance(value, types.MethodDescriptorType):
            return value.__objclass__ in (list, dict, set, *torch.Tensor.__mro__[:-1])
        if name.startswith("_VariableFunctionsClass."):  # Such as torch.tanh.
            return last != "from_file"
        is_forward = last == "forward" and _is_within(module, ("torch.nn.modules",))
        return is_forward or _is_within(module, _FUNCTIONS)

    def may_fill(self, value: object) -> bool:
        """Whether it is a class whose instances may be restored from their attributes, without its `__init__`."""
        module = _module_of(value)
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        if not isinstance(value, type) or is_standard or _is_within(module, ("torch", *_MACHINERY)):
            return False
        return (
            issubclass(value, nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
            or _is_within(module, _STATES)
            or (_is_within(module, ("transformers",)) and value.__name__.endswith("Config"))
            or (id(value) in self._imported and not _is_within(module, _LIBRARIES))
        )

    def may_import(self, module: str) -> bool:
        package = sys.modules.get(module.partition(".")[0])
        return module in sys.modules and (
            self.owns(module)
            or _is_within(module, _LIBRARIES)
            or not self._imported.isdisjoint((id(package), id(sys.modules[module])))
        )

    def owns(self, module: str) -> bool:
        return module in self._modules

    def has_functions(self, module: str) -> bool:
        return self.owns(module) or (
            module in sys.modules and module not in _MACHINERY and _is_within(module, _FUNCTIONS)
        )

    def has_code(self, code: CodeKey) -> bool:
        return code in self._codes

    def namesake(self, module: str, name: str) -> type | None:
        """Its class of that name. A script's is in another module under `--import`, and a function's in none."""
        if self.owns(module) and isinstance(found := find(module, name), type) and self.may_call(found):
            return found
        classes = self._classes.get(name, [])
        classes = [cls for cls in classes if cls.__module__ == module] or classes
        return classes[0] if len(classes) == 1 else None

    @cached_property
    def _registered(self) -> list[Any]:
        entries = [entry for kind in registry.ALL for entry in (*kind.named.values(), kind.unnamed)]
        return [entry for entry in entries if entry is not None and not registry.is_built_in(entry)]

    @cached_property
    def _modules(self) -> dict[str, types.ModuleType]:
        """Those that are not installed, and the packages of its clients and servers, which a plug-in's are."""
        halves = [half for entry in registry.algorithms.named.values() for half in (entry.client, entry.server)]
        halves += [
            half for kind in (registry.clients, registry.servers) for half in (*kind.named.values(), kind.unnamed)
        ]
        packages = {base.__module__.partition(".")[0] for half in halves if half for base in half.__mro__}
        others = {*_LIBRARIES, *sys.stdlib_module_names} - {"__main__"}
        return {
            name: module
            for name, module in list(sys.modules.items())
            if isinstance(module, types.ModuleType) and name.partition(".")[0] not in others
            if name == "__main__" or name.partition(".")[0] in packages or _is_users_file(module)
        }

    @cached_property
    def _listed(self) -> dict[int, object]:
        listed = [find(module, name) for module, names in _LISTED.items() for name in names.split() if _is_here(module)]
        return {id(value): value for value in (*listed, *self._registered) if value is not None}

    @cached_property
    def _imported(self) -> set[int]:
        return {id(value) for module in self._modules.values() for value in list(vars(module).values())}

    @cached_property
    def _classes(self) -> dict[str, list[type]]:
        found, pending = {id(object)}, [object]
        named: dict[str, list[type]] = {}
        while pending:
            for cls in type.__subclasses__(pending.pop()):
                if id(cls) not in found:
                    found.add(id(cls))
                    pending.append(cls)
                    if self.owns(_module_of(cls)):
                        named.setdefault(cls.__qualname__, []).append(cls)
        return named

    @cached_property
    def _codes(self) -> set[CodeKey]:
        """The code of its functions, and of the lambdas and local functions in those."""
        functions = (value for value in gc.get_objects() if type(value) is types.FunctionType)
        homes = ((str(function.__globals__.get("__name__")), function.__code__) for function in functions)
        own = (code for home, code in homes if self.has_functions(home))
        return {_key_of(inner) for code in own for inner in _nested(code)}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _key_of(code: types.CodeType) -> CodeKey:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_nlocals, code.co_stacksize
    constants = tuple(_key_of(one) if isinstance(one, types.CodeType) else one for one in code.co_consts)
    body = code.co_flags, code.co_code, constants, code.co_names, code.co_varnames
    return CodeKey.of((*counts, *body, getattr(code, "co_exceptiontable", b""), code.co_freevars, code.co_cellvars))


def _module_of(value: object) -> str:
    return str(getattr(value, "__module__", ""))


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _is_here(module: str) -> bool:
    """numpy 2 warns of the paths that numpy 1 pickles."""
    return not module.startswith("numpy.core.") or "numpy._core.multiarray" not in sys.modules


def _is_users_file(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and os.path.isabs(file) and not is_installed(module)

"""Pickles a kept function so that it goes on with its module's live globals, where cloudpickle would copy them.

Stored runs refer to `new_function`, `fill_function`, `new_cell` and `fill_cell` by name: keep them.
"""

import dis
import functools
import importlib
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator

import cloudpickle

from easyfl_ext.inspection import is_built_in
from easyfl_ext.storage.renamed import present_module
from easyfl_ext.storage.sharing import inside
from easyfl_ext.types import Tree

_TRAITS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")


def reduce_function(function: types.FunctionType, owner: object) -> object:
    """How to pickle a function that `owner` keeps, or None if a reader would not find its globals."""
    # A script's classes reach a worker with globals that belong to no module there, so the class is asked first.
    home = next((name for name, space in _namespaces(type(owner)) if space is function.__globals__), None)
    module = function.__globals__.get("__name__", "")
    if home is None and getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return None
    state = {trait: getattr(function, trait) for trait in _TRAITS}, globals_read(function)
    is_script = module in ("__main__", *cloudpickle.list_registry_pickle_by_value())
    script = str(function.__globals__.get("__file__")) if is_script else None
    arguments = function.__code__, function.__closure__, owner, home, module, script
    return new_function, arguments, state, None, None, fill_function


def reduce_cell(cell: types.CellType) -> object:
    """Made first and filled later, as a function that calls itself is in its own closure."""
    return new_cell, (), [inside(cell)], None, None, fill_cell


def globals_read(function: types.FunctionType) -> Tree:
    return {name: function.__globals__[name] for name in _global_names(function.__code__) & function.__globals__.keys()}


def variables_read(function: types.FunctionType) -> list[str]:
    """The globals that it reads and that are not code, and so may well change."""
    code = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
    return sorted(name for name, value in globals_read(function).items() if not isinstance(value, code))


def new_function(
    code: types.CodeType,
    closure: tuple[types.CellType, ...] | None,
    owner: object,
    home: str | None,
    module: str,
    script: str | None = None,
) -> object:
    """`script` is the file of a module that cannot be imported. A process that does not run it gets copies."""
    space = next((space for name, space in _namespaces(type(owner)) if name == home), None)
    if space is None and script is None:
        space = vars(importlib.import_module(present_module(module)))
    elif space is None:
        space = getattr(sys.modules.get(module), "__dict__", {})
        space = space if space and str(space.get("__file__")) == script else {"__name__": module}
    return types.FunctionType(code, space, closure=closure)


def fill_function(function: types.FunctionType, state: tuple[Tree, Tree]) -> None:
    traits, saved_globals = state
    for trait, value in traits.items():
        setattr(function, trait, value)
    # For a global that this process has not set.
    for name, value in saved_globals.items():
        function.__globals__.setdefault(name, value)


def new_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, state: list[Iterable[object]]) -> None:
    for content in state[0]:
        cell.cell_contents = content


def _namespaces(cls: type) -> Iterator[tuple[str, Tree]]:
    """The globals of each of the user's methods in a class, by the method's full name."""
    for base in itertools.filterfalse(is_built_in, cls.__mro__):
        for name, method in vars(base).items():
            if isinstance(method, types.FunctionType):
                yield f"{base.__name__}.{name}", getattr(inspect.unwrap(method), "__globals__", method.__globals__)


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(own).union(*(_global_names(part) for part in code.co_consts if isinstance(part, types.CodeType)))

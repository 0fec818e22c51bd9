"""What a class or a function is made of: whose it is, which hooks it overrides, and which names its code uses."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import suppress

_CACHED = type(functools.cache(print))


def is_built_in(entry: object) -> bool:
    """Whether a class or a function is part of this package."""
    return str(getattr(entry, "__module__", "")).split(".")[0] == "easyfl_ext"


def overrides(cls: type, base: type, *methods: str) -> list[str]:
    """Those of `methods` that `cls` does not take from `base`."""
    return [name for name in methods if inspect.getattr_static(cls, name) is not inspect.getattr_static(base, name)]


def lacks_consent(owner: object, flag: str, methods: Iterable[str]) -> list[str]:
    """Those of `methods` that a user wrote without setting `flag`, on that class or on a subclass of it.

    A flag vouches only for code that its author has seen: not for subclasses, nor for the classes behind a mixin.
    """
    names = list(methods)
    lacking = [name for name in names if name in vars(owner)] if not isinstance(owner, type) else []
    vouched: set[type] = {object}
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if vars(cls).get(flag) is True:
            vouched.update(cls.__mro__)
        if not (is_built_in(cls) or cls in vouched):
            lacking += [name for name in names if name in vars(cls)]
    return lacking


def is_own_hook(method: Callable[..., object], *arguments: object) -> bool:
    """Whether a user wrote this hook for these arguments. A namesake that takes others is older than the hook."""
    if is_built_in(method):
        return False
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def names_in(function: object, with_texts: bool = False) -> set[str]:
    """The globals and attributes that a function's own code names, and perhaps its literal texts."""
    return _names(plain.__code__, with_texts) if (plain := _function_of(function)) else set()


def mentions(cls: type, word: str) -> bool:
    """Whether a user's code for this class, its helpers included, has `word` as an attribute's name or as a string."""
    return word in words_of(cls)


def words_of(cls: type) -> set[str]:
    """All that a class `mentions`."""
    own = [base for base in cls.__mro__ if not is_built_in(base)]
    packages = {_package(base.__module__) for base in own}
    members = [member for base in own for member in vars(base).items()]
    reached = _reach(cls, {name for name, _ in members}, lambda name: _package(name) in packages or _is_local(name))[1]
    codes = (*(value for _, value in members), *reached)
    return {word for code in codes for word in names_in(code, with_texts=True)}


def names_reached(owner: object, method: str) -> set[str]:
    """`names_in` a method, and in the user's own methods, functions and classes that it names, and so on."""
    return _reach(owner, {method}, _is_users)[0]


def _reach(owner: object, names: set[str], follows: Callable[[str], bool]) -> tuple[set[str], set[types.FunctionType]]:
    """The names and the functions that `names` lead to from `owner`, within the modules that it `follows`."""
    seen = set[types.FunctionType]()
    spaces: dict[int, object] = {id(owner): owner}
    while True:
        found = [value for space in spaces.values() for value in _lookup(space, names)]
        known = len(seen), len(spaces)
        for value in found:
            if plain := _function_of(value):
                if plain not in seen and follows(plain.__module__):
                    seen.add(plain)
                    spaces[id(plain)] = variables = _variables(plain)
                    names |= _names(plain.__code__) | variables.keys()
            elif follows(value.__name__ if inspect.ismodule(value) else _class_of(value).__module__):
                spaces[id(value)] = value
        if known == (len(seen), len(spaces)):
            return names, seen


def names_by_class(cls: type, base: type) -> dict[type, set[str]]:
    """For `cls` and each class between it and `base`, the names that its methods use or, if a user's, reach."""
    found: dict[type, set[str]] = {own: set() for own in cls.__mro__ if own not in base.__mro__}
    for own, names in found.items():
        for name, value in vars(own).items():
            if _function_of(value):
                names |= names_in(value) if is_built_in(own) else names_reached(own, name)
    return found


def _function_of(value: object) -> types.FunctionType | None:
    """The plain function behind a method, a property or a decorator."""
    if isinstance(value, property | functools.cached_property):
        value = value.fget if isinstance(value, property) else value.func
    if isinstance(value, classmethod | staticmethod | types.MethodType):
        value = value.__func__
    plain = inspect.unwrap(value) if isinstance(value, types.FunctionType | _CACHED) else None
    return plain if isinstance(plain, types.FunctionType) else None


def _variables(function: types.FunctionType) -> dict[str, object]:
    """What a function reads from outside. A global that only shares its name with an attribute is not among it."""

    def read(code: types.CodeType) -> set[str]:
        inner = (read(part) for part in code.co_consts if isinstance(part, types.CodeType))
        return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}.union(*inner)

    variables = {name: function.__globals__[name] for name in read(function.__code__) & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return variables


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _lookup(space: object, names: set[str]) -> list[object]:
    classes = _class_of(space).__mro__
    tables = [space] if isinstance(space, dict) else [getattr(space, "__dict__", {}), *map(vars, classes)]
    return [table[name] for table in tables for name in (*names, "__call__") if name in table]


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_users(module: str | None) -> bool:
    return _package(module) not in ("easyfl_ext", "torch", "numpy", "omegaconf", "builtins")


def _is_local(module: str | None) -> bool:
    """Whether a module is the user's own, and no installed library."""
    file = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    is_installed = _package(module) in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
    return _is_users(module) and not is_installed


def _names(code: types.CodeType, with_texts: bool = False) -> set[str]:
    inner = (_names(part, with_texts) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*inner, (part for part in code.co_consts if with_texts and isinstance(part, str)))

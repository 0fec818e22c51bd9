"""What a class or a function is made of: whose it is, which hooks it overrides, and which names its code uses."""

import inspect
import types
from collections.abc import Callable, Iterable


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
    plain = inspect.unwrap(getattr(function, "__func__", function))  # type: ignore[arg-type]
    return _names(plain.__code__, with_texts) if isinstance(plain, types.FunctionType) else set()


def mentions(cls: type, word: str) -> bool:
    """Whether a method that a user wrote for this class has `word` as an attribute's name or as a string."""

    def has(code: types.CodeType) -> bool:
        inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
        return word in (*code.co_names, *code.co_consts) or any(map(has, inner))

    own = (value for base in cls.__mro__ if not is_built_in(base) for value in vars(base).values())
    methods = (inspect.unwrap(value.fget if isinstance(value, property) else value) for value in own)  # type: ignore[arg-type]
    return any(has(method.__code__) for method in methods if isinstance(method, types.FunctionType))


def names_reached(owner: object, method: str) -> set[str]:
    """`names_in` a method, and in the user's own methods, functions and classes that it names, and so on."""
    names, seen = {method}, set[types.FunctionType]()
    spaces: dict[int, object] = {id(owner): owner}
    while True:
        found = [value for space in spaces.values() for value in _lookup(space, names)]
        known = len(seen), len(spaces)
        for value in found:
            value = getattr(value, "__func__", value) if isinstance(value, classmethod | staticmethod) else value
            if isinstance(value, types.FunctionType):
                plain = inspect.unwrap(value)
                if isinstance(plain, types.FunctionType) and plain not in seen and _is_users(plain.__module__):
                    seen.add(plain)
                    names |= _names(plain.__code__)
                    variables = inspect.getclosurevars(plain).nonlocals
                    names |= variables.keys()
                    spaces |= {id(plain.__globals__): plain.__globals__, id(plain): variables}
            elif _is_users(value.__name__ if inspect.ismodule(value) else _class_of(value).__module__):
                spaces[id(value)] = value
        if known == (len(seen), len(spaces)):
            return names


def names_by_class(cls: type, base: type) -> dict[type, set[str]]:
    """For `cls` and each class between it and `base`, the names that its methods use or, if a user's, reach."""
    found: dict[type, set[str]] = {own: set() for own in cls.__mro__ if own not in base.__mro__}
    for own, names in found.items():
        for name, value in vars(own).items():
            if inspect.isfunction(getattr(value, "__func__", value)):
                names |= names_in(value) if is_built_in(own) else names_reached(own, name)
    return found


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _lookup(space: object, names: set[str]) -> list[object]:
    classes = _class_of(space).__mro__
    tables = [space] if isinstance(space, dict) else [getattr(space, "__dict__", {}), *map(vars, classes)]
    return [table[name] for table in tables for name in (*names, "__call__") if name in table]


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in ("easyfl_ext", "torch", "numpy", "omegaconf", "builtins")


def _names(code: types.CodeType, with_texts: bool = False) -> set[str]:
    inner = (_names(part, with_texts) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*inner, (part for part in code.co_consts if with_texts and isinstance(part, str)))

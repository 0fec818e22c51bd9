"""Whose a class or a function is, and which hooks it overrides."""

import inspect
from collections.abc import Iterable


def is_built_in(entry: object) -> bool:
    """Whether a class or a function is part of this package. It decides what is trusted and recorded, and no more.

    Args:
        entry: A class or a function.
    """
    return _module_of(entry)[:1] == ["easyfl_ext"]


def is_core(entry: object) -> bool:
    """Whether it is part of the framework. The built-in algorithms are not: they are treated as users' are."""
    return is_built_in(entry) and _module_of(entry)[1:2] != ["algorithms"]


def _module_of(entry: object) -> list[str]:
    return str(getattr(entry, "__module__", "")).split(".")


def overrides(cls: type, base: type, *methods: str) -> list[str]:
    """Those of `methods` that `cls` does not take from `base`."""
    return [name for name in methods if inspect.getattr_static(cls, name) is not inspect.getattr_static(base, name)]


def lacks_consent(owner: object, flag: str, methods: Iterable[str]) -> list[str]:
    """Those of `methods` that a class defines without setting `flag`, on that class or on a subclass of it.

    A flag vouches only for code that its author has seen: not for subclasses, nor for the classes behind a mixin.
    """
    names = list(methods)
    lacking = [name for name in names if name in vars(owner)] if not isinstance(owner, type) else []
    vouched: set[type] = {object}
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if vars(cls).get(flag) is True:
            vouched.update(cls.__mro__)
        if not (cls in vouched or is_core(cls)):
            lacking += [name for name in names if name in vars(cls)]
    return lacking

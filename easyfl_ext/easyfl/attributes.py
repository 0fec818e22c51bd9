"""How the base classes offer EasyFL's names. None is set on an instance, so a subclass's own always wins."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

Value = TypeVar("Value")
REMOTE = (
    "EasyFL's gRPC training has no counterpart in code: leave it out. The same classes train across machines with "
    "easyfl-ext deploy, as docs/guides/deploy.md shows."
)
DISTRIBUTED = "The run spreads clients over processes and GPUs itself: set execution.workers."
DATABASE = "There is no tracking database. What track() gets goes to metrics.jsonl and TensorBoard."


class Computed(Generic[Value]):
    """An attribute that is worked out when it is read. Unlike a property, it gives way to a value that is set."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type) -> Value:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Absent:
    """A name of EasyFL's that has no counterpart. To use it is an `AttributeError` that says what to do instead."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"EasyFL's {self._name} does not exist here. {self.advice}")


class EasyFLNames:
    """The parent of a class that holds EasyFL's names."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if EasyFLNames in cls.__bases__:
            return
        # In `class Mine(BaseServer, Helper)`, Helper comes after these names, and should still win.
        order = cls.__mro__
        holder = next(base for base in order if EasyFLNames in base.__bases__)
        for later in order[order.index(EasyFLNames) + 1 : -1]:
            for name in vars(holder).keys() & vars(later).keys():
                if not name.startswith("__") and inspect.getattr_static(cls, name) is vars(holder)[name]:
                    setattr(cls, name, vars(later)[name])


def uncalled_methods(cls: type, base: type) -> dict[str, str]:
    """The methods of `cls` that EasyFL would call and a run here does not, each with what to use instead."""
    absent = {name: value for parent in base.__mro__ for name, value in vars(parent).items() if type(value) is Absent}
    return {name: value.advice for name, value in absent.items() if callable(getattr(cls, name, None))}

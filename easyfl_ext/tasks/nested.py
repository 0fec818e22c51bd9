"""What batches and a model's outputs are made of: tensors in dicts, lists, tuples and objects."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeGuard, TypeVar, cast

from torch import Tensor, nn

Value = TypeVar("Value")
#: An entry's place in a tuple, or its name in a dict or an object.
Key = int | str


class Movable(Protocol):
    """An object that holds tensors and takes them to a device itself, as a batch of graphs does."""

    def to(self, device: str, /) -> "Movable": ...


#: What a model is given. A dict's entries may be its keywords, and a tuple's its arguments.
Inputs: TypeAlias = Tensor | Mapping[str, "Inputs"] | Sequence["Inputs"] | Movable
#: One tensor, or one for each task.
Target: TypeAlias = Tensor | Mapping[str, Tensor]
#: (inputs, target). Further items of a sample follow, for a user's own code.
Batch: TypeAlias = tuple[Inputs, Target]


def is_movable(value: object) -> TypeGuard[Movable]:
    return callable(getattr(value, "to", None)) and not isinstance(value, nn.Module | type)


def map_tensors(
    function: Callable[[Tensor], object], value: Value, other: Callable[[object], object] | None = None
) -> Value:
    """Apply `function` to every tensor in nested dicts, lists and tuples, and `other` to all else in them."""
    mapped: object = value
    if isinstance(value, Tensor):
        mapped = function(value)
    elif isinstance(value, Mapping):
        mapped = {key: map_tensors(function, item, other) for key, item in value.items()}
    elif isinstance(value, list | tuple) and type(value) in (list, tuple):
        mapped = type(value)([map_tensors(function, item, other) for item in value])
    elif other is not None:
        mapped = other(value)
    return cast(Value, mapped)


def list_tensors(value: object) -> list[Tensor]:
    """The tensors that `map_tensors` reaches, in its order."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def held_tensors(value: object) -> list[Tensor]:
    """Every tensor in nested dicts, lists and tuples, and within dataclasses and objects with a `to`.

    Args:
        value: A tensor, or whatever holds some.
    """
    tensors: list[Tensor] = []
    opened: set[int] = set()

    def look_into(holder: object) -> None:
        is_record = isinstance(holder, tuple) or dataclasses.is_dataclass(holder) or is_movable(holder)
        if is_record and id(holder) not in opened:
            opened.add(id(holder))
            map_tensors(tensors.append, entries(holder), look_into)

    map_tensors(tensors.append, value, look_into)
    return tensors


def entries(value: object) -> dict[Key, object]:
    """A dict's entries, a tuple's by their place, or an object's attributes. A tensor has none."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Tensor | type):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def entry(value: object, key: Key) -> object:
    """One entry, which may also be a named tuple's field or a property. None where there is no such."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return value.get(key)
    if isinstance(key, str):
        return getattr(value, key, None)
    return value[key] if isinstance(value, tuple | list) and -len(value) <= key < len(value) else None


def rows_of(value: Value, rows: Tensor) -> Value:
    """`value` with only the samples where `rows` is true, in each tensor that has a row for each sample."""
    return map_tensors(lambda part: part[rows] if part.shape[:1] == rows.shape else part, value)

"""Finds the objects that have more than one name, which saving each name by itself would make into several."""

import functools
import types
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_MUTABLE = (list, dict, OrderedDict, set, Tensor, np.ndarray)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def is_mutable(value: object) -> bool:
    return type(value) in _MUTABLE


def can_refill(value: object) -> bool:
    return value.flags.writeable if type(value) is np.ndarray else is_mutable(value)


def holders_by_id(plain: Mapping[str, object]) -> dict[int, list[str]]:
    """For each mutable object in these plain values, the name of its holder, once for each place where it stands."""
    holders: dict[int, list[str]] = {}
    for name, value in plain.items():
        pending = [value]
        while pending:
            value = pending.pop()
            if is_mutable(value):
                holders.setdefault(id(value), []).append(name)
            if isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                pending += [item for item in items if type(item) not in _ATOMS]
    return holders


def held_directly(holder: object) -> Iterator[object]:
    """What a function has bound, or an object has as attributes."""
    if isinstance(holder, functools.partial):
        yield from (*holder.args, *holder.keywords.values())
    elif isinstance(holder, types.MethodType | types.BuiltinMethodType):
        yield holder.__self__
    elif isinstance(holder, types.FunctionType):
        yield from (*(holder.__defaults__ or ()), *(item for cell in holder.__closure__ or () for item in inside(cell)))
    elif not isinstance(holder, type | types.ModuleType):
        yield from getattr(holder, "__dict__", {}).values()


def inside(cell: types.CellType) -> Collection[object]:
    """A closure's variable, or nothing while it is unset."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def state_of(value: Any) -> object:
    """What `refill` needs to make another object equal to `value`."""
    if isinstance(value, Tensor):
        return value.detach()
    return value.copy() if is_mutable(value) else value.state_dict()


def refill(value: Any, state: Any) -> None:
    """Restore an object in place, so that whatever else holds it sees the state."""
    if isinstance(value, Tensor):
        value.data = state
    elif isinstance(value, np.ndarray):
        value[...] = state
    elif isinstance(value, list):
        value[:] = state
    elif is_mutable(value):
        value.clear()
        value.update(state)
    else:
        value.load_state_dict(state)

"""Pickling for users' objects. Stored runs refer to `rebuild_tensor` and `find_class` by name: keep both."""

import pickle
import sys
import uuid
import warnings
import weakref
from functools import reduce
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn

from easyfl_ext.weights import is_plain_tensor, reduce_script

_TOKEN = "__easyfl_ext_token__"
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_definitions: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()


class ObjectPickler(cloudpickle.Pickler):
    """Writes tensors as raw buffers, and classes that cannot be imported so that loading reuses the live ones.

    Plain cloudpickle would, on loading, replace the methods of such a class by copies with globals of their own.
    `defines_classes` asks for that behaviour, for the first message to a process that has none of the classes.
    """

    def __init__(self, file: IO[bytes], buffer_callback: Any = None, defines_classes: bool = False) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._defines_classes = defines_classes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return reduce_script(value)
        if is_plain_tensor(value):
            raw = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
            traits = (type(value) is nn.Parameter, value.requires_grad and value.is_leaf)
            return rebuild_tensor, (pickle.PickleBuffer(raw), value.dtype, tuple(value.shape), *traits)
        if isinstance(value, type) and _travels_by_value(value):
            token = _token_of(value)
            if not self._defines_classes:
                return find_class, (token, value.__module__, value.__qualname__, _definition_of(value))
        return super().reducer_override(value)


def rebuild_tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], is_parameter: bool, trains: bool) -> Tensor:
    with warnings.catch_warnings():
        # Ray's buffers are read-only. Whatever trains works on a copy.
        warnings.simplefilter("ignore", UserWarning)
        tensor = torch.frombuffer(raw, dtype=dtype).view(shape) if all(shape) else torch.empty(shape, dtype=dtype)
    tensor = tensor.detach()
    return nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def find_class(token: str, module: str, name: str, definition: bytes) -> type:
    """The very class if this process has met it, else its namesake, else one made from its definition."""
    found = _classes.get(token) or _look_up(module, name)
    if not isinstance(found, type):
        if not definition:
            raise pickle.UnpicklingError(f"the class {name} is not defined here")
        found = _classes[token] = pickle.loads(definition)
    return found


def _look_up(module: str, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _travels_by_value(cls: type) -> bool:
    is_python_class = bool(cls.__flags__ & (1 << 9)) and not cls.__flags__ & (1 << 8)  # a mutable heap type
    return is_python_class and (
        cls.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value())
        or _look_up(cls.__module__, cls.__qualname__) is not cls
    )


def _token_of(cls: type) -> str:
    if _TOKEN not in vars(cls):
        setattr(cls, _TOKEN, uuid.uuid4().hex)
    token: str = getattr(cls, _TOKEN)
    _classes[token] = cls
    return token


def _definition_of(cls: type) -> bytes:
    if cls not in _definitions:
        try:
            _definitions[cls] = cloudpickle.dumps(cls)
        except (pickle.PicklingError, TypeError):
            # The class still serves in this process, and by name in another.
            _definitions[cls] = b""
    return _definitions[cls]

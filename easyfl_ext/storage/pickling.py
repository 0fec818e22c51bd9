"""Pickling for users' objects. Stored runs refer to `rebuild_tensor`, `rebuild_frozen` and `find_class` by name."""

import importlib
import io
import pickle
import sys
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn

from easyfl_ext.storage.renamed import present_module, present_name
from easyfl_ext.types import Tree
from easyfl_ext.weights.copy_on_write import raw_bytes
from easyfl_ext.weights.frozen import FrozenReference, FrozenWeights
from easyfl_ext.weights.named import is_frozen_parameter, is_plain_tensor, reduce_script

_TOKEN = "__easyfl_ext_token__"
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_definitions: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
#: The class or the definition that a token of an untrusted folder stands for, whatever a pickle gives with it.
pinned: dict[str, type | bytes] = {}


class ObjectPickler(cloudpickle.Pickler):
    """Writes tensors as raw buffers, and classes that cannot be imported so that loading reuses the live ones.

    Plain cloudpickle would, on loading, replace the methods of such a class by copies with globals of their own.
    `defines_classes` asks for that behaviour, for the first message to a process that has none of the classes.
    Tensors that are among the `frozen` weights are only named, and an `ObjectUnpickler` must have those too.
    """

    def __init__(
        self,
        file: IO[bytes],
        buffer_callback: Callable[[pickle.PickleBuffer], None] | None = None,
        defines_classes: bool = False,
        frozen: FrozenWeights | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._defines_classes, self._frozen = defines_classes, frozen

    def recipe_of(self, tensor: Tensor) -> FrozenReference | None:
        return self._frozen.recipe_of(tensor, compares=is_frozen_parameter(tensor)) if self._frozen else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return reduce_script(value)
        if is_plain_tensor(value):
            traits = (type(value) is nn.Parameter, value.requires_grad and value.is_leaf, dict(vars(value)))
            if recipe := self.recipe_of(value):
                return rebuild_frozen, (*recipe, *traits)
            return rebuild_tensor, (pickle.PickleBuffer(raw_bytes(value)), value.dtype, tuple(value.shape), *traits)
        if isinstance(value, type) and _travels_by_value(value):
            token = _token_of(value)
            if not self._defines_classes:
                return find_class, (token, value.__module__, value.__qualname__, _definition_of(value))
        return super().reducer_override(value)


class ObjectUnpickler(pickle.Unpickler):
    """Reads what an `ObjectPickler` of any release wrote."""

    def __init__(self, data: bytes, frozen: FrozenWeights | None, buffers: Iterable[object] = ()) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._frozen = frozen or FrozenWeights()

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(*present_name(module, name))
        # A function that is stored with its code may have modules among its globals.
        if found is cloudpickle.cloudpickle.subimport:
            return _import_present
        return partial(found, self._frozen) if found is rebuild_frozen else found


def _import_present(module: str) -> object:
    return importlib.import_module(present_module(module))


def rebuild_frozen(
    frozen: FrozenWeights, digests: tuple[str, ...], factors: tuple[Tensor, ...], *traits: Any
) -> Tensor:
    return _with_traits(frozen.build(FrozenReference(digests, factors)), *traits)


def rebuild_tensor(raw: bytes, dtype: torch.dtype, shape: tuple[int, ...], *traits: Any) -> Tensor:
    with warnings.catch_warnings():
        # Ray's buffers are read-only. Whatever trains works on a copy.
        warnings.simplefilter("ignore", UserWarning)
        tensor = torch.frombuffer(raw, dtype=dtype).view(shape) if all(shape) else torch.empty(shape, dtype=dtype)
    return _with_traits(tensor.detach(), *traits)


def _with_traits(values: Tensor, is_parameter: bool, trains: bool, marks: Tree | None = None) -> Tensor:
    tensor = nn.Parameter(values, trains) if is_parameter else values.requires_grad_(trains)
    vars(tensor).update(marks or {})
    return tensor


def find_class(token: str, module: str, name: str, definition: bytes) -> type:
    """The very class if this process has met it, else its namesake, else one made from its definition."""
    found = _look_up(*present_name(module, name)) if (meaning := meaning_of(token)) is None else meaning
    if not isinstance(found, type):
        if not (definition := found if isinstance(found, bytes) else definition):
            raise pickle.UnpicklingError(f"the class {name} is not defined here")
        found = _classes[token] = ObjectUnpickler(definition, None).load()
    return found


def meaning_of(token: str) -> type | bytes | None:
    return _classes.get(token) or pinned.get(token)


def pinned_definitions() -> dict[str, bytes]:
    """What a worker must have as `pinned`."""
    return {token: _defined(one) if isinstance(one, type) else one for token, one in pinned.items()}


def _look_up(module: str, name: str) -> object:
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
        _definitions[cls] = _defined(cls)
    return _definitions[cls]


def _defined(cls: type) -> bytes:
    try:
        return bytes(cloudpickle.dumps(cls))
    except (pickle.PicklingError, TypeError):
        # The class still serves in this process, and by name in another.
        return b""

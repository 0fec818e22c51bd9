"""Tensors and plain values as JSON beside safetensors, which load without running any code."""

import functools
import json
import struct
from collections import OrderedDict
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from easyfl_ext.figures.ledger import Later
from easyfl_ext.types import Tree

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_LENGTH = struct.Struct("<Q")
#: About what a tensor takes beside its values.
_OVERHEAD = 512


class NotPlainError(Exception):
    """A value holds something other than tensors, arrays, numbers, text and the usual containers."""


def is_storable(tensor: Tensor) -> bool:
    """Whether safetensors can write a tensor and read it back. Which types it can depends on its version."""
    return tensor.layout is torch.strided and not tensor.is_quantized and _holds_type(tensor.dtype)


@functools.cache
def _holds_type(dtype: torch.dtype) -> bool:
    try:
        trial = torch.zeros(2, 16, dtype=torch.uint8, device="cpu").view(dtype)
        back = safetensors.torch.load(safetensors.torch.save({"trial": trial}))["trial"]
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return (back.dtype, back.shape) == (dtype, trial.shape)


def encode(value: Any, tensors: list[Tensor]) -> object:
    """`value` as a JSON tree. Its tensors are appended to `tensors`, and the tree holds their places."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, Later):
        return value
    if kind is list:
        return [encode(item, tensors) for item in value]
    if kind in _SEQUENCES.values():
        return {kind.__name__: [encode(item, tensors) for item in value]}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [[encode(key, tensors), encode(item, tensors)] for key, item in value.items()]}
    if kind is Tensor and is_storable(value) and not (value.requires_grad and value.is_leaf):
        tag, tensor = "tensor" if value.is_cpu else "device_tensor", value.detach().resolve_conj()
    elif kind is bytes:
        tag, tensor = "bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in "?bBhilqefd":
        tag, tensor = "array" if kind is np.ndarray else "scalar", torch.from_numpy(np.array(value))
    else:
        raise NotPlainError
    tensors.append(tensor)
    return {tag: len(tensors) - 1}


def decode(tree: object, tensors: list[Tensor], device: str = "cpu") -> Any:
    """Undo `encode`. Tensors that were on an accelerator go to `device`."""
    if isinstance(tree, list):
        return [decode(item, tensors, device) for item in tree]
    if not isinstance(tree, dict):
        return float(tree) if type(tree) is Later else tree
    ((tag, content),) = tree.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, tensors, device))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](decode(content, tensors, device))
    tensor = tensors[content]
    if tag in ("tensor", "device_tensor"):
        return tensor if tag == "tensor" else tensor.to(device)
    array = tensor.numpy()
    return array.tobytes() if tag == "bytes" else array if tag == "array" else array[()]


def join(tree: object, tensors: list[Tensor]) -> bytes:
    """One blob: the JSON's length, the JSON, and a safetensors file if there are tensors."""
    text = json.dumps(tree, default=float).encode()
    return b"".join((_LENGTH.pack(len(text)), text, _tensor_bytes(tensors) if tensors else b""))


class Held:
    """What `join` would give, with copies of the tensors left on their device until the bytes are needed."""

    def __init__(self, tree: Tree | str, tensors: list[Tensor]) -> None:
        self._tree, self._tensors = tree, _copies(tensors)
        self._size = sum(tensor.nbytes + _OVERHEAD for tensor in tensors)

    def settle(self) -> str:
        """Write out the tree, once the ledger of any `Later` in it has been read."""
        if not isinstance(self._tree, str):
            self._tree = json.dumps(self._tree, default=float)
            self._size += len(self._tree)
        return self._tree

    def parts(self) -> tuple[Any, list[Tensor]]:
        return json.loads(self.settle()), _copies(self._tensors)

    def __len__(self) -> int:
        """About the memory that it takes."""
        self.settle()
        return self._size

    def __bytes__(self) -> bytes:
        return join(json.loads(self.settle()), self._tensors)

    def __reduce__(self) -> tuple[object, ...]:
        return bytes, (bytes(self),)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def split(blob: bytes | memoryview | Held) -> tuple[Any, list[Tensor]]:
    if isinstance(blob, Held):
        return blob.parts()
    end = _LENGTH.size + _LENGTH.unpack_from(blob)[0]
    by_place = safetensors.torch.load(bytes(blob[end:])) if len(blob) > end else {}
    return json.loads(bytes(blob[_LENGTH.size : end])), [by_place[str(place)] for place in range(len(by_place))]


def _tensor_bytes(tensors: list[Tensor]) -> bytes:
    by_place, storages = {}, set()
    for place, tensor in enumerate(map(Tensor.cpu, tensors)):
        storage = tensor.untyped_storage()
        # safetensors refuses views and tensors that share memory.
        is_whole = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        by_place[str(place)] = tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
        storages.add(storage.data_ptr())
    return safetensors.torch.save(by_place)

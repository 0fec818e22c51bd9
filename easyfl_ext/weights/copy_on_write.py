"""Tensors that are one memory until one of them is written to, and how to read them without ending that."""

import ctypes
from contextlib import suppress

import torch
from torch import Tensor

from easyfl_ext.torch_internals import address_of, is_shared, lazy_clone
from easyfl_ext.types import Device


def own_copy(tensor: Tensor, device: Device) -> Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def shared_copy(tensor: Tensor, device: Device | None = None) -> Tensor:
    """A contiguous copy that takes no memory, where torch can do that."""
    device = tensor.device if device is None else actual_device(device)
    if tensor.device == device and _can_share(tensor):
        # Torch shares only memory of its own, and not that of a mapped file.
        with suppress(RuntimeError):
            return lazy_clone(tensor.detach())
    return own_copy(tensor, device)


def cheap_copy(tensor: Tensor, device: Device) -> Tensor:
    """Shares only what is shared already: a tensor that starts to share will move at its next write."""
    return shared_copy(tensor, device) if is_shared(tensor) else own_copy(tensor, device)


def _can_share(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # A storage with a NumPy view is not resizable, and a write through that view would go unnoticed.
    is_whole = storage.resizable() and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
    # The copy that a write sets off does not run on a lane's stream.
    is_on_lane = tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(tensor.device)
    return is_whole and not (is_on_lane or tensor.is_conj() or tensor.is_neg())


def actual_device(device: Device) -> torch.device:
    """The device with its index, as tensors name it."""
    return torch.empty(0, device=device).device


def memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same view of the same memory."""
    view = tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, address_of(tensor), *view


def raw_bytes(tensor: Tensor) -> memoryview:
    """Its values in order, to be read only. `numpy` and `data_ptr` would end its sharing, or rule it out."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not tensor.numel():
        return memoryview(b"")
    start = address_of(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(start)
    memory.owner = lazy_clone(tensor) if is_shared(tensor) else tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")

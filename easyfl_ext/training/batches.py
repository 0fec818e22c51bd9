"""Getting batches to a model."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.datasets.samples import list_tensors, map_tensors
from easyfl_ext.scope import turn_scope
from easyfl_ext.types import Device
from easyfl_ext.weights import floating_type


def move_batch(batch: Any, device: Device, dtype: torch.dtype, channels_last: bool = False) -> Any:
    """(x, y, ...) on `device`, with floating tensors in the model's type. Targets keep at least float32.

    A user's own loader may give a lone tensor or a dict instead, all of which counts as input.
    """

    def move_input(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device, non_blocking=tensor.is_cpu)
        # Convolutions follow their input's layout, so the weights, which users' hooks may view, keep theirs.
        layout = torch.channels_last if channels_last and tensor.ndim == 4 else torch.preserve_format
        return tensor.to(device, dtype, non_blocking=tensor.is_cpu, memory_format=layout)

    def move_target(tensor: Tensor) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32) if tensor.is_floating_point() else None
        return tensor.to(device, wide, non_blocking=tensor.is_cpu)

    if type(batch) is not tuple and isinstance(batch, Tensor | Mapping):
        return map_tensors(move_input, batch)
    parts = (map_tensors(move_input, batch[0]), *(map_tensors(move_target, part) for part in batch[1:]))
    return batch._make(parts) if hasattr(batch, "_make") else parts


def batch_mover(model: nn.Module, device: Device) -> Callable[[Any], Any]:
    channels_last = turn_scope().channels_last
    return functools.partial(move_batch, device=device, dtype=floating_type(model), channels_last=channels_last)


def sample_count(batch: Any) -> int:
    parts = batch if isinstance(batch, tuple) else (batch,)
    return (parts[0] if isinstance(parts[0], Tensor) else list_tensors(tuple(parts))[0]).shape[0]


def local_epochs(loader: Iterable[Any], epochs: int, steps: int | None) -> Iterator[Iterator[Any]]:
    """The batches of each local epoch. A number of `steps` replaces `epochs`, and may end in mid-epoch."""
    if not steps:
        yield from (iter(loader) for _ in range(epochs))
        return
    left = steps

    def counted(batches: Iterator[Any]) -> Iterator[Any]:
        nonlocal left
        for batch in batches:
            left -= 1
            yield batch

    while left:
        before = left
        yield counted(itertools.islice(loader, left))
        if left == before:
            return


def autocast(device: Device) -> AbstractContextManager[Any]:
    """Runs a forward pass in bfloat16 under `execution.mixed_precision`."""
    return torch.autocast(torch.device(device).type, torch.bfloat16) if turn_scope().mixed_precision else nullcontext()


def widened(output: Any) -> Any:
    """A model's output in at least float32, in which losses are taken."""
    return map_tensors(lambda part: part.float() if part.dtype in (torch.float16, torch.bfloat16) else part, output)

"""Getting batches to a model."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import TypeGuard, cast

import torch
from torch import Tensor, nn

from easyfl_ext.errors import DataError
from easyfl_ext.tasks.calling import Call
from easyfl_ext.tasks.nested import Batch, Value, held_tensors, is_movable, map_tensors
from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.types import Device
from easyfl_ext.weights.named import floating_type


def move_batch(batch: Value, device: Device, dtype: torch.dtype, channels_last: bool = False) -> Value:
    """(x, y, ...) on `device`, with floating tensors in the model's type. Targets keep at least float32.

    A user's own loader may give a lone tensor, a dict or an object instead, all of which counts as input.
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

    def move_object(value: object) -> object:
        if is_movable(value):
            # A graph's `to` works in place, and a model may set its attributes.
            return copy.copy(value).to(str(device))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map_tensors(move_input, list(value), move_object))
        return value

    if not isinstance(batch, tuple | list) or (type(batch) is not tuple and is_movable(batch)):
        return cast(Value, map_tensors(move_input, batch, move_object))
    others = (map_tensors(move_target, part, move_object) for part in batch[1:])
    parts = (map_tensors(move_input, batch[0], move_object), *others)
    return cast(Value, batch._make(parts) if hasattr(batch, "_make") else parts)


def batch_mover(model: nn.Module, device: Device) -> Callable[[Batch], Batch]:
    """A function that puts a loader's batch on `device`, in the form in which the model takes it.

    Args:
        model: Gives the floating type.
        device: Where batches go.
    """
    channels_last = turn_scope().channels_last
    return functools.partial(move_batch, device=device, dtype=floating_type(model), channels_last=channels_last)


def model_output(model: nn.Module, batch: Batch) -> object:
    """What the run's model, or a copy of it, returns for a batch on its device, whatever form the inputs have.

    Args:
        model: The run's model, or a copy.
        batch: (inputs, target).
    """
    return model_call()(model, *as_pair(batch))


def model_call() -> Call:
    """How this turn's model takes its inputs."""
    objective = turn_scope().objective
    return Call() if objective is None else objective.call


def is_pair(batch: object) -> TypeGuard[Batch]:
    """A user's own loader may give anything, for their own `compute_loss`."""
    return isinstance(batch, tuple | list) and len(batch) > 1


def as_pair(batch: object) -> Batch:
    if not is_pair(batch):
        raise DataError(
            f"Your loader gives a {type(batch).__name__}, where built-in code takes (inputs, target). Have it give "
            "that pair, or leave the batching to register_dataset(..., collate_fn=, target=)."
        )
    return batch[0], batch[1]


def sample_count(batch: object) -> int:
    """How many rows a batch's loss is the mean of. The target tells, as inputs may be packed, or have time first.

    Args:
        batch: (inputs, target), or whatever a user's loader gives.
    """
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    if len(parts) > 1 and isinstance(parts[1], Tensor) and parts[1].ndim:
        return parts[1].shape[0]
    if isinstance(batch, Sized) and not isinstance(batch, Tensor | Mapping | tuple | list):
        return len(batch)
    return next(len(tensor) for tensor in held_tensors((parts[1:2], parts)) if tensor.ndim)


def local_epochs(loader: Iterable[Batch], epochs: int, steps: int | None) -> Iterator[Iterator[Batch]]:
    """The batches of each local epoch. A number of `steps` replaces `epochs`, and may end in mid-epoch."""
    if not steps:
        yield from (iter(loader) for _ in range(epochs))
        return
    left = steps

    def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
        nonlocal left
        for batch in batches:
            left -= 1
            yield batch

    while left:
        before = left
        yield counted(itertools.islice(loader, left))
        if left == before:
            return


def autocast(device: Device) -> AbstractContextManager[object]:
    """Runs a forward pass in bfloat16 under `execution.mixed_precision`."""
    return torch.autocast(torch.device(device).type, torch.bfloat16) if turn_scope().mixed_precision else nullcontext()

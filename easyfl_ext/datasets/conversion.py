"""A user's lists, arrays and tensors as checked samples."""

import copy
from collections.abc import Callable, Mapping, Sized
from typing import cast

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.errors import DataError
from easyfl_ext.tasks.labels import blank_targets, target_of, with_blanks

Process = Callable[..., object] | None


def to_samples(data: object, owner: str, process_x: Process = None, process_y: Process = None) -> TensorSamples:
    """{"x": ..., "y": ...} as tensors. `owner` names the data in errors, as in "client 'a'"."""
    if not isinstance(data, Mapping) or "x" not in data or "y" not in data:
        found = f"the keys {list(data)[:5]}" if isinstance(data, Mapping) else f"a {type(data).__name__}"
        raise DataError(f'Expected {{"x": inputs, "y": targets}} for {owner}, but found {found}.')
    x = _to_tensor(_processed(data["x"], process_x), f"x of {owner}", is_target=False)

    def to_target(values: object, name: str) -> Tensor:
        target = _to_tensor(values, f"{name} of {owner}", is_target=True)
        if len(target) != len(x):
            raise DataError(f"x of {owner} has {len(x):,} samples, but {name} has {len(target):,}. Give one for each.")
        return target

    y = _processed(data["y"], process_y)
    if isinstance(y, Mapping) and y:
        return TensorSamples(x, {task: to_target(values, f"y[{task!r}]") for task, values in y.items()})
    return TensorSamples(x, to_target(y, "y"))


def join_samples(parts: Mapping[str, TensorSamples]) -> TensorSamples:
    """The samples of all `parts`, one after another. Their keys name them in errors."""
    filled = {owner: part for owner, part in parts.items() if len(part)}
    if not filled:
        return next(iter(parts.values()))
    filled = _with_all_tasks(filled)
    first_owner, first = next(iter(filled.items()))
    for owner, part in filled.items():
        if _shapes(part) != _shapes(first):
            raise DataError(
                f"A sample of {owner} has the shapes {_shapes(part)}, but one of {first_owner} has {_shapes(first)}. "
                "All need the same shapes."
            )
    x = torch.cat([part.x for part in filled.values()])
    if isinstance(first.y, dict):
        return TensorSamples(
            x, {task: torch.cat([target_of(part.y, task) for part in filled.values()]) for task in first.y}
        )
    return TensorSamples(x, torch.cat([target_of(part.y, "") for part in filled.values()]))


def _with_all_tasks(parts: dict[str, TensorSamples]) -> dict[str, TensorSamples]:
    if not all(isinstance(part.y, dict) for part in parts.values()):
        return parts
    blanks = blank_targets(cast(dict[str, Tensor], part.y) for part in parts.values())
    rows = {task: blank[:1] for task, blank in blanks.items()}

    def completed(part: TensorSamples) -> TensorSamples:
        blank = {task: row.expand(len(part), *row.shape[1:]) for task, row in rows.items()}
        return TensorSamples(part.x, with_blanks(cast(dict[str, Tensor], part.y), blank))

    return {owner: completed(part) for owner, part in parts.items()}


def _shapes(part: TensorSamples) -> dict[str, tuple[int, ...]]:
    targets = {f"y[{task!r}]": y for task, y in part.y.items()} if isinstance(part.y, Mapping) else {"y": part.y}
    return {name: tuple(tensor.shape[1:]) for name, tensor in {"x": part.x, **targets}.items()}


def _processed(values: object, process: Process) -> object:
    """`process` gets a copy, and lists as an array where they make one, as in EasyFL."""
    if process is None or (isinstance(values, Sized) and not len(values)):
        return values
    if isinstance(values, Tensor):
        return process(values.detach().clone())
    try:
        duplicate: object = copy.deepcopy(values) if isinstance(values, Mapping) else np.array(values)
    except ValueError:
        duplicate = copy.deepcopy(values)
    return process(duplicate)


def _to_tensor(values: object, name: str, is_target: bool) -> Tensor:
    if isinstance(values, Tensor) and values.ndim:
        return values.detach()
    try:
        if isinstance(values, list | tuple) and values and all(isinstance(item, Tensor) for item in values):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        if array.dtype == object and array.ndim:
            array = np.asarray(array.tolist())
    except (ValueError, RuntimeError):
        raise DataError(
            f"The samples in {name} differ in shape. Pad or resize them to one shape, or give register_dataset a "
            "collate_fn that pads a batch."
        ) from None
    if not array.ndim:
        raise DataError(f"{name} must be a list, an array or a tensor of samples, not a {type(values).__name__}.")
    if array.dtype.kind not in "fiub":
        found = "text" if array.dtype.kind in "US" else "values that are not numbers"
        raise DataError(f"{name} holds {found}. Encode it as numbers, such as class or token indices.")
    dtype: type = np.float32 if array.dtype.kind == "f" else np.int64
    if not is_target and array.dtype in (np.uint8, np.bool_):
        # Bytes are pixels, which transforms tell by their type.
        dtype = np.uint8 if array.dtype == np.uint8 else np.float32
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))

"""Lets a GPU run's model and losses work on either side: a run tries them on the CPU, and trains them on the card."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from easyfl_ext.tasks.nested import held_tensors, list_tensors, map_tensors

_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class OnOneSide(TorchFunctionMode):
    """Where torch refuses to mix devices, the tensors go to `side`, which is "cpu" or "cuda".

    On the CPU, a tensor that is asked for on the card also stays where it is.
    """

    def __init__(self, side: str) -> None:
        super().__init__()
        self._side = side

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if self._side == "cpu":
            if name == "cuda":
                return args[0].cpu()
            if name == "to" and len(args) > 1 and _names_card(args[1]):
                args = (args[0], "cpu", *args[2:])
            if _names_card(kwargs.get("device")):
                kwargs = {**kwargs, "device": "cpu"}
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            devices = [tensor.device for tensor in list_tensors((args, kwargs))]
            home = next((device for device in devices if device.type == self._side), None)
            writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            # A write to a moved copy would be lost.
            if home is None or len(set(devices)) == 1 or (writes and devices[0] != home):
                raise
        args, kwargs = map_tensors(lambda tensor: tensor.to(home), (args, kwargs))
        return function(*args, **kwargs)


def _names_card(value: object) -> bool:
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


def side_of(value: object) -> str:
    """Where a batch's inputs or its target lie."""
    return "cpu" if all(tensor.is_cpu for tensor in held_tensors(value)) else "cuda"


def modules_with_tensors(losses: Iterable[object]) -> dict[nn.Module, torch.device]:
    """The losses that are modules with tensors, such as class weights, each with where these lie."""
    found = {}
    for loss in losses:
        # The framework's wrappers keep a loss under this name.
        module = loss if isinstance(loss, nn.Module) else getattr(loss, "loss", None)
        tensors: list[Tensor] = [*module.buffers(), *module.parameters()] if isinstance(module, nn.Module) else []
        if isinstance(module, nn.Module) and tensors:
            found[module] = tensors[0].device
    return found

"""Keeps an optimiser whole when it is saved, and on the right tensors when it is restored."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.types import Tree


def own_attributes(optimizer: Optimizer) -> Tree:
    """What to save of an optimiser. torch's `__getstate__` would lose whatever a subclass has set on itself."""
    if type(optimizer).__getstate__ is not Optimizer.__getstate__:
        return dict(optimizer.__getstate__())
    # Schedulers wrap `step`, and `__setstate__` makes the tables of hooks anew.
    return {name: value for name, value in vars(optimizer).items() if name != "step" and not name.endswith("_hooks")}


def named_trainables(value: object, path: str = "") -> dict[str, Tensor]:
    """The tensors that an optimiser may hold, in nested modules, dicts, lists and tuples, by their places."""
    if isinstance(value, Tensor):
        return {path: value} if value.requires_grad else {}
    if isinstance(value, nn.Module):
        return {f"{path}.{name}": parameter for name, parameter in value.named_parameters()}
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: tensor for key, part in parts for name, tensor in named_trainables(part, f"{path}.{key}").items()}


def swap_parameters(optimizers: Iterable[Optimizer], old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
    """Have the optimisers update, in place of each of `old`, its namesake in `new`."""
    swaps = {id(tensor): new[name] for name, tensor in old.items() if new.get(name, tensor) is not tensor}
    for optimizer in optimizers if swaps else ():
        for group in optimizer.param_groups:
            # In place, as LBFGS holds this list under a second name.
            group["params"][:] = [swaps.get(id(parameter), parameter) for parameter in group["params"]]
        for parameter in [parameter for parameter in optimizer.state if id(parameter) in swaps]:
            optimizer.state[swaps[id(parameter)]] = optimizer.state.pop(parameter)

"""The one way in which a model is called on a batch."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from easyfl_ext.tasks.devices import OnOneSide, side_of
from easyfl_ext.tasks.nested import Inputs, Key, Target, Value, entries, entry, map_tensors
from easyfl_ext.torch_internals import original_module

#: A dict or a tuple is the model's one argument, or its entries are the keywords, or the arguments in their order.
Style = Literal["auto", "whole", "keywords", "positions"]


@dataclass(frozen=True)
class Call:
    """How a model takes its inputs. A run finds it by trial; under `auto`, the model's signature decides."""

    style: Style = "auto"
    #: The entries of the inputs that the model has no parameter for.
    dropped: tuple[Key, ...] = ()
    #: The attributes of an object, such as a batch of graphs, that the model takes as keywords in its place.
    attributes: tuple[str, ...] = ()
    #: The keyword under which the model also gets the target, or its key in the dict with `target_within`.
    target_name: str | None = None
    target_within: bool = False
    #: Whether the run is on a GPU, which its model and its losses may then name, even while they are tried on the CPU.
    for_gpu: bool = False

    def __call__(self, model: nn.Module, inputs: Inputs, target: Target | None = None) -> object:
        """The model's whole output, in at least float32."""
        if self.for_gpu and side_of(inputs) == "cpu":
            with OnOneSide("cpu"):
                return replace(self, for_gpu=False)(model, inputs, target)
        if self.target_name is None and isinstance(inputs, Tensor):
            return widened(model(inputs))
        arguments, keywords = self.arguments(model, inputs, target)
        return widened(model(*arguments, **keywords))

    def arguments(
        self, model: nn.Module, inputs: Inputs, target: Target | None = None
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """The arguments and keywords of the call. Without `target`, the model is given none."""
        named: dict[str, object] = {self.target_name: target} if self.target_name and target is not None else {}
        if self.attributes:
            return (), {name: entry(inputs, name) for name in self.attributes} | named
        style = "whole" if not has_entries(inputs) else self.style
        if style == "auto":
            style = style_by_signature(model, inputs)
        if style == "whole" and self.target_within and isinstance(inputs, Mapping):
            return ({**inputs, **named},), {}
        if style == "whole":
            return (inputs,), named
        given = {key: value for key, value in entries(inputs).items() if key not in self.dropped}
        if style == "keywords" and isinstance(inputs, Mapping):
            return (), {str(key): value for key, value in given.items()} | named
        return tuple(given.values()), named


def has_entries(inputs: object) -> bool:
    """Whether these may be several inputs. A named tuple, such as a `PackedSequence`, is one."""
    return isinstance(inputs, Mapping) or type(inputs) in (tuple, list)


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Those of `forward`. A scripted model shows none."""
    try:
        return inspect.signature(original_module(model).forward).parameters
    except (TypeError, ValueError):
        return {}


def style_by_signature(model: nn.Module, inputs: Inputs) -> Style:
    parameters = list(parameters_of(model).values())
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    needs_several = len(named) > 1 and named[1].default is named[1].empty
    if not isinstance(inputs, Mapping):
        return "positions" if needs_several else "whole"
    takes_only_keywords = bool(parameters) and parameters[0].kind >= inspect.Parameter.KEYWORD_ONLY
    is_named = len(parameters) > 1 and parameters[0].name in inputs
    return "keywords" if needs_several or takes_only_keywords or is_named else "whole"


def widened(output: Value) -> Value:
    """A model's output in at least float32, in which losses are taken.

    Args:
        output: A model's output.
    """
    return map_tensors(lambda part: part.float() if part.dtype in (torch.float16, torch.bfloat16) else part, output)


def loss_in(output: object) -> Tensor | None:
    """The loss that a model has returned: its `loss`, or else a lone number that is the output or an item of it."""
    if isinstance(named := entry(output, "loss"), Tensor):
        return widened(named).mean()
    parts = output if isinstance(output, tuple | list) else [output]
    numbers = (part for part in parts if isinstance(part, Tensor) and not part.ndim and part.is_floating_point())
    return widened(next(numbers, None))

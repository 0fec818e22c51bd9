"""Terms that an algorithm adds to the local loss, declared once for the ordinary and the batched path."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Penalty:
    """proximal / 2 * |w - w_global|^2 + <linear, w>, over the trainable parameters. `linear` is by parameter name."""

    proximal: float = 0.0
    linear: Mapping[str, Tensor] = field(default_factory=dict)

    def __add__(self, other: "Penalty | None") -> "Penalty":
        """Both terms. None counts as none, so a hook may return `Penalty(...) + super().penalty()`."""
        if other is None:
            return self
        both = {name: term + other.linear[name] for name, term in self.linear.items() if name in other.linear}
        return Penalty(self.proximal + other.proximal, {**self.linear, **other.linear, **both})

    __radd__ = __add__

    def offset(self, name: str, anchor: Tensor) -> Tensor | None:
        """The constant part of a parameter's gradient, which in full is proximal * w + offset."""
        linear = self.linear.get(name)
        if not self.proximal:
            return None if linear is None else linear.to(anchor)
        return anchor * -self.proximal if linear is None else torch.add(linear.to(anchor), anchor, alpha=-self.proximal)

    def offsets(self, model: nn.Module, anchors: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """The `offset` of each trainable parameter that has one."""
        offsets = {
            parameter: self.offset(name, anchors[name].to(parameter.device))
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and name in anchors
        }
        return {parameter: offset.detach() for parameter, offset in offsets.items() if offset is not None}

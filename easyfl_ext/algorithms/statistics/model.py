"""A linear model of a table, which knows the column behind each of its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from easyfl_ext.datasets import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.registry import register_model
from easyfl_ext.types import Tree

#: `exp` of this is finite in float32.
_LARGEST_LOG = 80.0


@dataclass(frozen=True)
class Column:
    """A feature, whose inputs begin at `start`, or the target. One that holds numbers has no `levels`."""

    name: str
    start: int
    levels: tuple[str, ...] | None
    mean: float
    unit: float
    marks_gaps: bool

    @classmethod
    def of(cls, name: str, start: int, encoding: Tree) -> "Column":
        levels = tuple(encoding["values"]) if "values" in encoding else None
        unit = encoding.get("deviation") or 1.0
        return cls(name, start, levels, encoding.get("mean", 0.0), unit, encoding.get("marks_gaps", False))

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps if self.levels is None else len(self.levels)

    def read(self, x: Tensor) -> Tensor:
        """Each row's standardised number, or the place of its level, with NaN for a gap."""
        own = x[:, self.start : self.start + self.width].double()
        if self.levels is not None:
            return (own * torch.arange(self.width)).sum(1).masked_fill(~own.any(1), torch.nan)
        return own[:, 0].masked_fill(own[:, 1] > 0, torch.nan) if self.marks_gaps else own[:, 0]


@register_model(name="glm")
class LinearModel(nn.Module):
    """Gives what the target's task expects: the classes' scores, the standardised mean, or the log hazard ratio."""

    #: Whether `head` gives the logarithm of the mean, as in a Poisson regression.
    has_log_link: Tensor

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        if "table" not in spec.extra or spec.is_multi_task:
            raise ConfigError("describe, glm and cox need data.dataset=table, with one column in data.targets.")
        self.features: list[Column] = []
        width = 0
        for name, encoding in spec.extra["table"]["features"].items():
            self.features.append(Column.of(name, width, encoding))
            width += self.features[-1].width
        ((name, encoding),) = spec.extra["table"]["targets"].items()
        self.target, self.is_survival = Column.of(name, 0, encoding), "intervals" in encoding
        self.head = nn.Linear(width, 1 if self.is_survival else spec.num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("has_log_link", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        output = self.head(x)
        mean = (output.clamp(max=_LARGEST_LOG).exp() - self.target.mean) / self.target.unit
        return torch.where(self.has_log_link > 0, mean, output)

    def read_target(self, y: Tensor) -> Tensor:
        """As `Column.read`, unless the target is a time with its event."""
        return y.double() if y.is_floating_point() else y.double().masked_fill(y < 0, torch.nan)

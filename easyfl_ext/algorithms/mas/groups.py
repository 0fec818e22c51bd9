"""The global model after the split."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from easyfl_ext.models.weights import ModelStamp


class GroupedModel(nn.Module):
    """A model for each group of tasks. Together they answer for every task."""

    def __init__(self, merged: nn.Module, groups: Sequence[Sequence[str]]) -> None:
        """Each group gets a copy of the merged encoder, and its own decoders."""
        super().__init__()
        stamp = ModelStamp(merged)
        self.groups = nn.ModuleList()
        for tasks in groups:
            model: Any = stamp.copy()
            for task in [task for task in model.decoders if task not in tasks]:
                del model.decoders[task]
            self.groups.append(model)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {task: output for model in self.groups for task, output in model(x).items()}


def parts_of(model: nn.Module) -> list[nn.Module]:
    """The models that train separately."""
    return list(model.groups) if isinstance(model, GroupedModel) else [model]

"""The global model after the split."""

from collections.abc import Sequence

from torch import Tensor, nn

from easyfl_ext.tasks import keep_decoders
from easyfl_ext.weights import ModelCopier


class GroupedModel(nn.Module):
    """A model for each group of tasks. Together they answer for every task."""

    takes_channels_last = True

    def __init__(self, merged: nn.Module, groups: Sequence[Sequence[str]]) -> None:
        """Each group gets a copy of the merged encoder, and its own decoders."""
        super().__init__()
        copier = ModelCopier(merged)
        self.groups = nn.ModuleList()
        for tasks in groups:
            model = copier.copy()
            keep_decoders(model, tasks)
            self.groups.append(model)

    def forward(self, *inputs: object, **keywords: object) -> dict[str, Tensor]:
        return {task: output for model in self.groups for task, output in model(*inputs, **keywords).items()}


def parts_of(model: nn.Module) -> list[nn.Module]:
    """The models that train separately."""
    return list(model.groups) if isinstance(model, GroupedModel) else [model]

"""`client.class_weights`: a training loss in which each label counts by its class's weight."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext.tasks.labels import IGNORED, with_ignored_as
from easyfl_ext.tasks.task import Task

KINDS = ("classification", "binary")


def weighted_loss(task: Task, weights: Sequence[float], output: Tensor, target: Tensor) -> Tensor:
    """It is divided by the number of labels. By the sum of their weights, as in torch, one sample's would cancel."""
    labels = with_ignored_as(target, task.ignored)
    if task.kind == "binary":
        labels = labels.reshape(output.shape).to(output.dtype)
        losses = functional.binary_cross_entropy_with_logits(output, labels.clamp(min=0), reduction="none")
        labels = labels.round()
    else:
        labels = (labels.squeeze(1) if labels.ndim == output.ndim else labels).long()
        losses = functional.cross_entropy(output, labels.clamp(min=0), reduction="none")
    # Not a look-up in a tensor of weights, which a captured step could not copy to the device.
    factors = torch.zeros_like(losses)
    for label, weight in enumerate(weights):
        factors = factors.masked_fill(labels == label, weight)
    return (losses * factors).sum() / (labels != IGNORED).sum().clamp(min=1)

"""Finds how a user's loss adds up over batches, so that the test loss does not depend on their size."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.memory import check_fits
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective, Task
from easyfl_ext.tasks.labels import PassingOver
from easyfl_ext.tasks.measuring import OUTPUTS, is_own, tag_of
from easyfl_ext.tasks.nested import Batch, list_tensors
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.weights import ModelCopier

logger = logging.getLogger(__name__)
SAMPLES, LARGEST_BATCH = 64, 8


def settle_losses(model: nn.Module, data: DataBundle, objective: Objective) -> None:
    """A loss that is neither a mean nor a sum over samples is taken once, on the whole evaluated set."""
    names = [name for name, task in objective.tasks.items() if _is_open(task)]
    tested = data.test or data.client_test or data.val
    if not names or objective.takes_model_loss or tested is None or tested.size(None) < 2:
        return
    samples = tested.samples()
    with seeded("losses"):
        rows, trial = torch.randperm(len(samples))[:SAMPLES], _shaken(model)
        ways = [[samples.fetch(part) for part in rows.split(size)] for size in (LARGEST_BATCH, 3)]
        ways += [[samples.fetch(part) for part in rows.split(1)]] * (len(rows) <= 3)
    for name in names:
        task = objective.tasks[name]
        summed, whole = replace(task, loss_is_sum=True), replace(task, metrics={**task.metrics, "loss": task.loss})
        if _agree(trial, ways, objective, name, task):
            continue
        if _agree(trial, ways, objective, name, summed):
            objective.tasks[name] = summed
            continue
        kept = _measured(trial, ways[0], objective, name, whole).kept[tag_of(OUTPUTS, name)]
        size = sum(tensor.nbytes for tensor in list_tensors([batch[:2] for batch in kept])) * len(samples) // len(rows)
        fix = "Make it a mean over samples, or say that it is one: register_task(..., batch_means=['loss'])."
        check_fits(2 * size, "Your loss depends on what is in a batch. To take it on the whole test set", fix)
        logger.info(
            "The loss%s is no mean over samples, so a test takes it on the whole set.", name and f" of '{name}'"
        )
        objective.tasks[name] = whole


def _is_open(task: Task) -> bool:
    is_settled = task.masked or "loss" in task.batch_means or "loss" in task.metrics
    return not is_settled and is_own(task.loss.loss if isinstance(task.loss, PassingOver) else task.loss)


@torch.no_grad()
def _shaken(model: nn.Module) -> nn.Module:
    """A new model may give every sample the same loss, and then all ways of adding up agree."""
    trial = ModelCopier(model).copy()
    for parameter in trial.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return trial


def _measured(trial: nn.Module, batches: Sequence[Batch], objective: Objective, name: str, task: Task) -> Metrics:
    with seeded("losses"):
        return evaluate(trial, batches, replace(objective, tasks={name: task}), "cpu")


def _agree(trial: nn.Module, ways: Sequence[Sequence[Batch]], objective: Objective, name: str, task: Task) -> bool:
    tag, bare = tag_of("loss", name), replace(task, metrics={})
    first, *others = (_measured(trial, way, objective, name, bare).means().get(tag, math.nan) for way in ways)
    types = [parameter.dtype for parameter in trial.parameters() if parameter.is_floating_point()]
    rounding = max(1e-5, *(2 * torch.finfo(kind).eps for kind in types))
    return not math.isfinite(first) or all(math.isclose(first, other, rel_tol=rounding) for other in others)

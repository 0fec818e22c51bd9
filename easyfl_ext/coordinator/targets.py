"""Reads off the data which tasks there are, and what shapes a model must give."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Batch, list_tensors
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.tasks import CLASSIFICATION, MASK, REGRESSION, SINGLE, Objective, Task
from easyfl_ext.tasks.objective import read_weights
from easyfl_ext.tasks.taskonomy import task_names, taskonomy_tasks

logger = logging.getLogger(__name__)
PROBE_SAMPLES = 3


def first_batch(data: FederatedDataset, count: int = PROBE_SAMPLES) -> Batch:
    """A few samples. Where there are fewer, they repeat, as BatchNorm needs more than one."""
    owners: Sequence[str | None] = data.users
    for cid in owners or [None]:
        if size := data.size(cid):
            batch = data.samples(cid).fetch(torch.arange(count) % size)
            if not list_tensors(batch[0]) or not list_tensors(batch[1]):
                raise DataError("A sample's x and y must be numbers or tensors. Give the data set a transform.")
            return batch
    raise DataError("The data has no samples.")


def listed_tasks(conf: DictConfig) -> list[str]:
    by_letter = task_names(conf.client.task_str) if conf.client.task_str else []
    names = list(conf.client.tasks)
    if names and by_letter and set(names) != set(by_letter):
        raise ConfigError("client.tasks and client.task_str name different tasks. Set only one of them.")
    if len(set(names)) != len(names):
        raise ConfigError(f"client.tasks names a task twice: {names}.")
    return names or by_letter


def build_objective(data: DataBundle, y: Any, names: list[str], conf: DictConfig) -> Objective:
    """The losses of the tasks `names`, or of all the data's, for targets like `y`."""
    if not isinstance(y, Mapping):
        if len(names) > 1:
            raise ConfigError(
                f"The config names the tasks {names}, but the data has one target. "
                "Use data whose y is a dict, task -> target, such as data.dataset=rooms."
            )
        return Objective({SINGLE: registry.tasks[names[0]] if names else _find_task(SINGLE, y, data, conf)})
    present = [name for name in y if name != MASK or name in names or name in data.tasks]
    for name in names:
        if name not in present:
            raise ConfigError(f"The data has no target '{name}'. {suggest(name, present)}")
    names = names or present
    weights = read_weights(as_tree(conf.client)["task_weights"], names)
    return Objective({name: _find_task(name, y[name], data, conf) for name in names}, weights)


def _find_task(name: str, target: Any, data: DataBundle, conf: DictConfig) -> Task:
    registered = registry.tasks.named.get(name)
    if registered is not None and not registry.is_built_in(registered.loss):
        return registered
    known = {**registry.tasks.named, **taskonomy_tasks(conf.client.rotate_loss), **data.tasks}
    if name in known:
        return known[name]
    kind, task = (
        ("regression", REGRESSION)
        if list_tensors(target)[0].is_floating_point()
        else ("classification", CLASSIFICATION)
    )
    if name:
        logger.info("Task '%s' has no registered loss, and is taken as %s by its targets' type.", name, kind)
    return task


def label_range(data: DataBundle, name: str, reads_all: bool) -> tuple[int, int] | None:
    """The least and greatest class of a task over all splits. Without `reads_all`, None where that would be slow."""
    extremes: list[Tensor] = []
    for split in {id(split): split for split in (data.train, data.test, data.val, data.client_test) if split}.values():
        samples = split.samples()
        if not (reads_all or samples.labels_are_cheap()):
            return None
        labels = samples.labels() if name == SINGLE else None
        batches = (samples.fetch(rows)[1] for rows in torch.arange(len(samples)).split(512))
        for part in [labels] if labels is not None else (y if name == SINGLE else y[name] for y in batches):
            extremes += part.aminmax() if part.numel() else ()
    return (int(min(extremes)), int(max(extremes))) if extremes else None


def describe_data(data: DataBundle, batch: Batch, objective: Objective, reads_all: bool) -> DataSpec:
    """With `reads_all`, classes are counted even where every sample must be read for it."""
    outputs = {}
    for name, task in objective.tasks.items():
        shape = tuple(list_tensors(batch[1] if name == SINGLE else batch[1][name])[0].shape[1:])
        if name in data.outputs:
            outputs[name] = tuple(data.outputs[name])
        elif task.classifies:
            classes = (label_range(data, name, reads_all) or (0, -1))[1] + 1
            outputs[name] = (classes, *(shape[1:] if shape[:1] == (1,) else shape))
        else:
            outputs[name] = shape or (1,)
    return DataSpec(tuple(list_tensors(batch[0])[0].shape[1:]), outputs, dict(data.extra))

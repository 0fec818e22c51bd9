"""Reads off the data which tasks there are, and what shapes a model must give."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.config.resolve import PASSED_ON, as_tree
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.collation import UnequalSamplesError
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.figures.directions import direction
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning import choices
from easyfl_ext.tasks import MASK, SINGLE, Objective, Task, task_setup
from easyfl_ext.tasks.labels import IGNORED, target_of, with_ignored_as
from easyfl_ext.tasks.measuring import tag_of
from easyfl_ext.tasks.nested import Batch, Target, held_tensors, is_movable, list_tensors
from easyfl_ext.tasks.objective import read_weights
from easyfl_ext.tasks.scores import Score
from easyfl_ext.tasks.survival import INTERVALS
from easyfl_ext.tasks.task import KINDS
from easyfl_ext.tasks.taskonomy import task_names, taskonomy_tasks

logger = logging.getLogger(__name__)
PROBE_SAMPLES = 3


def first_batch(data: FederatedDataset, count: int = PROBE_SAMPLES) -> Batch:
    """A few samples. Where there are fewer, they repeat, as BatchNorm needs more than one."""
    owners: Sequence[str | None] = data.users
    for cid in owners or [None]:
        if size := data.size(cid):
            samples = data.samples(cid)
            try:
                batch = samples.fetch(torch.arange(count) % size)
            except UnequalSamplesError:
                # A user's own loader may pad them. Where a built-in one reads them, `check_fit` refuses.
                batch = samples.fetch(torch.zeros(count, dtype=torch.long))
            has_inputs = held_tensors(batch[0]) or is_movable(batch[0]) or samples.is_ragged
            if not has_inputs or not list_tensors(batch[1]) or (samples.is_ragged and isinstance(batch[1], list)):
                raise DataError(
                    "A batch's inputs and target must be tensors. Give the data set a transform, or register_dataset a "
                    "collate_fn, that makes them."
                )
            return batch
    raise DataError("The data has no samples.")


def probes(data: FederatedDataset, first: Batch) -> Iterator[Batch]:
    """`first`, and batches of other lengths where there may be such."""
    yield first
    samples = data.samples()
    for row in range(min(len(samples), 8) if samples.is_ragged else 0):
        yield samples.fetch(torch.full((PROBE_SAMPLES,), row))


def listed_tasks(conf: DictConfig) -> list[str]:
    client = conf.client
    names, by_letter = list(client.tasks), task_names(client.task_str) if client.task_str else []
    if names and by_letter and set(names) != set(by_letter):
        raise ConfigError("client.tasks and client.task_str name different tasks. Set only one of them.")
    if len(set(names)) != len(names):
        raise ConfigError(f"client.tasks names a task twice: {names}.")
    return names or by_letter


def build_objective(data: DataBundle, y: Target, names: list[str], conf: DictConfig) -> Objective:
    """The losses of the tasks `names`, or of all the data's, for targets like `y`."""
    if not isinstance(y, Mapping):
        if len(names) > 1:
            raise ConfigError(
                f"The config names the tasks {names}, but the data has one target. "
                "Use data whose y is a dict, task -> target, such as data.dataset=rooms."
            )
        task = registry.tasks[names[0]] if names else _find_task(SINGLE, y, data, conf)
        # Naming the kind that the data's own task has keeps that task, as a table's has its figures in real units.
        if (own := data.tasks.get(SINGLE)) is not None and task is KINDS.get(own.kind):
            task = own
        return Objective({SINGLE: _fit_to_targets(SINGLE, task, y, data, conf)})
    present = present_tasks(data, y, names)
    for name in names:
        if name not in present:
            raise ConfigError(f"The data has no target '{name}'. {suggest(name, present)}")
    names = names or present
    weights = read_weights(as_tree(conf.client)["task_weights"], names)
    tasks = {name: _fit_to_targets(name, _find_task(name, y[name], data, conf), y[name], data, conf) for name in names}
    return Objective(tasks, weights)


def present_tasks(data: DataBundle, y: Mapping[str, object], names: list[str]) -> list[str]:
    return [name for name in y if name != MASK or name in names or name in data.tasks]


def kind_setting(name: str, kind: str) -> str:
    """The setting that makes a task one of that kind."""
    return f"data.target_types.{name}={kind}" if name else f"client.tasks=[{kind}]"


def _find_task(name: str, target: Tensor, data: DataBundle, conf: DictConfig) -> Task:
    return _declared_task(name, data, conf) or KINDS[_kind_by_type(target)]


def _declared_task(name: str, data: DataBundle, conf: DictConfig) -> Task | None:
    registered = registry.tasks.named.get(name)
    if registered is not None and registered is not KINDS.get(name) and not is_built_in(registered.loss):
        return registered
    if name in conf.data.target_types and name not in data.tasks:
        return registry.tasks[conf.data.target_types[name]]
    # A target that happens to be called `binary` has declared nothing.
    if registered is KINDS.get(name) and name not in ("classification", "regression"):
        registered = None
    return {**taskonomy_tasks(conf.client.rotate_loss), **data.tasks}.get(name, registered)


def _kind_by_type(target: Tensor) -> str:
    return "regression" if list_tensors(target)[0].is_floating_point() else "classification"


def _fit_to_targets(name: str, task: Task, target: Tensor, data: DataBundle, conf: DictConfig) -> Task:
    task = task_setup.with_known_kind(task, target)
    if not isinstance(target, Tensor) or (task.kind or _kind_by_type(target)) in ("regression", "survival"):
        return task
    # Data that is registered as it is comes from a function of this package too, but declares no outputs.
    is_built_in_data = choices.is_built_in_data(conf) and name in data.outputs
    # A built-in set that brings its tasks has numbered the classes itself.
    if conf.data.ignored_label is not None and not (is_built_in_data and name in data.tasks):
        return task_setup.passing_over(task, (conf.data.ignored_label,))
    if task.kind in ("binary", "multilabel"):
        return task
    # The usual case keeps the bare loss, and so the cheapest step.
    is_bare = target.numel() == len(target) and getattr(task.loss, "ignore_index", IGNORED) == IGNORED
    if is_bare and (is_built_in_data or (name == SINGLE and _is_fully_labelled(data.train))):
        return task
    return task_setup.passing_over(task, ())


def _is_fully_labelled(data: FederatedDataset) -> bool:
    samples = data.samples()
    labels = samples.labels() if samples.labels_are_cheap() else None
    return labels is not None and not (labels == IGNORED).any()


def complete_objective(objective: Objective, data: DataBundle, spec: DataSpec, y: Target, conf: DictConfig) -> None:
    """Say which tasks were inferred, and give them the config's `metrics`."""
    targets = {name: target_of(y, name) for name in objective.tasks}
    for name in inferred_tasks(objective, data, conf):
        _announce_inferred(name, targets[name], spec)
    if (groups := data.row_keys.groups) is not None and len(np.unique(groups)) < len(groups):
        objective.tasks = {name: replace(task, repeats_patients=True) for name, task in objective.tasks.items()}
    label = conf.data.ignored_label
    if label not in (None, IGNORED) and not any(label in task.ignored for task in objective.tasks.values()):
        raise ConfigError(f"data.ignored_label is {label}, but no task of this run has class labels of your own.")
    try:
        _add_metrics(objective, targets, task_setup.listed_metrics(as_tree(conf, ["metrics"]).get("metrics")))
    except ConfigError:
        if "metrics" not in conf.get(PASSED_ON, ()):
            raise
    tags = [
        tag_of(metric, name)
        for name, task in objective.tasks.items()
        for metric, function in task.metrics.items()
        if not isinstance(function, Score)
    ]
    if unknown := [tag for tag in tags if direction(tag, objective.directions) is None]:
        logger.info(
            "No direction is declared for %s, so there is no worst10, only lowest10 and highest10. "
            "register_task(..., directions={name: 'min' or 'max'}) declares it.",
            ", ".join(unknown),
        )


def inferred_tasks(objective: Objective, data: DataBundle, conf: DictConfig) -> list[str]:
    """The tasks whose kind follows from their targets' type alone."""
    undeclared = [name for name in objective.tasks if _declared_task(name, data, conf) is None]
    return [name for name in undeclared if name or not listed_tasks(conf)]


def _announce_inferred(name: str, target: Tensor, spec: DataSpec) -> None:
    kind = _kind_by_type(target)
    if kind == "regression":
        found = "regression on the squared error, as its targets are floats"
    else:
        classes = spec.outputs[name][0]
        found = f"classification{f' into {classes:,} classes' if classes else ''}, as its targets are integers"
    logger.info(
        "%s is taken as %s. %s overrules this, where KIND is one of %s.",
        *(f"Task '{name}'" if name else "The task", found, kind_setting(name, "KIND"), ", ".join(KINDS)),
    )


def _add_metrics(objective: Objective, targets: Mapping[str, Tensor], tags: list[str]) -> None:
    guessed = {
        name: task_setup.with_known_kind(replace(task, kind=_kind_by_type(targets[name])), targets[name])
        for name, task in objective.tasks.items()
        if not task.kind and not task.masked and isinstance(targets[name], Tensor)
    }
    for name, task in task_setup.with_metrics(objective.tasks | guessed, tags).items():
        if task.metrics.keys() != objective.tasks[name].metrics.keys():
            objective.tasks[name] = task
            if name in guessed:
                logger.info(
                    "For the config's metrics, %s is read as %s, by its targets' type. "
                    "register_task(..., kind=...) overrules this.",
                    *(f"task '{name}'" if name else "the registered task", task.kind),
                )


def label_range(data: DataBundle, name: str, reads_all: bool, ignored: Sequence[int] = ()) -> tuple[int, int] | None:
    """The least and greatest label that counts, over all splits. Without `reads_all`, None where that would be slow."""
    extremes: list[int] = []
    for split in data.distinct_splits():
        samples = split.samples()
        if not (reads_all or samples.labels_are_cheap()):
            return None
        labels = samples.labels() if name == SINGLE else None
        read = (target_of(batch[1], name) for _, batch in samples.scan(torch.arange(len(samples)), 512))
        for part in read if labels is None else [labels]:
            extremes += label_extremes(part, ignored)
    return (min(extremes), max(extremes)) if extremes else None


def label_extremes(target: Tensor, ignored: Sequence[int]) -> list[int]:
    labels = with_ignored_as(target, ignored)
    counted = labels[(labels != IGNORED) & labels.isfinite()]
    return [int(extreme) for extreme in counted.aminmax()] if counted.numel() else []


def describe_data(data: DataBundle, batch: Batch, objective: Objective, reads_all: bool) -> DataSpec:
    """With `reads_all`, classes are counted even where every sample must be read for it."""
    outputs = {}
    for name, task in objective.tasks.items():
        shape = tuple(list_tensors(target_of(batch[1], name))[0].shape[1:])
        if name in data.outputs:
            outputs[name] = tuple(data.outputs[name])
        elif task.kind == "survival":
            outputs[name] = (INTERVALS,)
        elif task.classifies:
            classes = (label_range(data, name, reads_all, task.ignored) or (0, -1))[1] + 1
            outputs[name] = (classes, *(shape[1:] if shape[:1] == (1,) else shape))
        else:
            outputs[name] = shape or (1,)
    input_shape = next((tuple(tensor.shape[1:]) for tensor in held_tensors(batch[0])), ())
    return DataSpec(input_shape, outputs, dict(data.extra))

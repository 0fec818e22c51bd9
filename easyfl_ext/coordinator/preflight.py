"""Tries the model on the data before training starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.coordinator.targets import first_batch, label_range
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.metrics import Metrics
from easyfl_ext.models.weights import ModelStamp, floating_type, named_tensors
from easyfl_ext.server.aggregation import ROBUST_STRATEGIES
from easyfl_ext.storage.values import is_storable
from easyfl_ext.tasks import SINGLE, Objective
from easyfl_ext.training.batches import move_batch, widened

#: The label that `cross_entropy` passes over.
IGNORED_LABEL = -100
_SPLIT_NAMES = {"train": "training", "test": "test", "client_test": "test", "val": "validation"}


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def _shapes(value: Any) -> str:
    return ", ".join(f"{tuple(tensor.shape[1:])} of {str(tensor.dtype)[6:]}" for tensor in list_tensors(value))


def _expected_input(model: nn.Module) -> str:
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    return f" Its first layer is {first}." if first is not None and not list(first.children()) else ""


def check_tensors(model: nn.Module, conf: Any) -> None:
    """Refuse a model whose tensors a checkpoint could not hold, or the run's settings could not handle."""
    needs_real_values = (
        conf.compression.upload != "none"
        or conf.server.clip_norm is not None
        or conf.server.aggregation_strategy in ROBUST_STRATEGIES
    )
    for name, tensor in named_tensors(model).items():
        if not is_storable(tensor):
            raise ConfigError(
                f"The model's '{name}' ({tensor.dtype}, {tensor.layout}) cannot be saved. Make it dense and real, "
                "or, if it is a constant, use register_buffer(..., persistent=False)."
            )
        if tensor.is_complex() and needs_real_values:
            raise ConfigError(
                f"The model's '{name}' is complex, and compression.upload, server.clip_norm and the robust "
                "aggregation strategies need real values. Turn them off, or keep it as torch.view_as_real(...)."
            )


@torch.no_grad()
def check_fit(model: nn.Module, data: DataBundle, objective: Objective, splits: Mapping[str, bool]) -> None:
    """Refuse inputs that the model cannot take, and labels or targets that its output cannot match.

    `splits` names those that built-in code will give to the model, each with whether it also takes the tasks' losses.
    """
    trial = ModelStamp(model).copy().eval()
    judged: dict[str, Any] = {key: getattr(data, key) if splits.get(key) else None for key in _SPLIT_NAMES}
    labels_to_check, has_checked_labels = replace(data, **judged), False
    for key, takes_loss in splits.items():
        split, name = getattr(data, key), _SPLIT_NAMES[key]
        if split is None or not split.size(None):
            continue
        x, y = move_batch(first_batch(split), "cpu", floating_type(trial))[:2]
        try:
            output = widened(trial(x))
        except Exception as error:
            raise DataError(
                f"The model cannot take the {name} inputs, each of shape {_shapes(x)}: {_first_line(error)}."
                f"{_expected_input(model)} Reshape the data, or change the model."
            ) from error
        _check_structure(output, y, objective, name)
        if takes_loss:
            if not has_checked_labels:
                _check_labels(output, y, labels_to_check, objective)
                has_checked_labels = True
            _check_loss(output, y, objective)
        if key != "train":
            _check_metrics(output, y, objective)


def _check_structure(output: Any, y: Any, objective: Objective, split: str) -> None:
    if not objective.is_multi_task:
        return
    if not isinstance(output, Mapping):
        raise ConfigError(
            f"The data has the tasks {list(objective.tasks)}, but the model gives one output. "
            "It must return a dict, task -> output; model=multitask does."
        )
    for name in objective.tasks:
        if name not in output:
            raise ConfigError(f"The model has no output for the task '{name}', only {list(output)}. Set client.tasks.")
        if not isinstance(y, Mapping) or name not in y:
            raise DataError(f"The {split} data has no target for the task '{name}'.")


def _check_labels(output: Any, y: Any, data: DataBundle, objective: Objective) -> None:
    for name, task in objective.tasks.items():
        scores, labels = (output, y) if name == SINGLE else (output[name], y[name])
        if not task.classifies or not isinstance(scores, Tensor) or scores.ndim < 2:
            continue
        if name != SINGLE and name in data.outputs:
            low, high = 0, data.outputs[name][0] - 1
        else:
            declared = data.outputs[name][0] - 1 if name in data.outputs else int(labels.max())
            low, high = label_range(data, name, reads_all=False) or (int(labels.min()), declared)
        if high >= scores.shape[1] or (low < 0 and low != IGNORED_LABEL):
            raise DataError(
                f"The labels{f' of {name!r}' if name else ''} run from {low} to {high}, but the model has "
                f"{scores.shape[1]} classes (0 to {scores.shape[1] - 1}). "
                "Widen its last layer, or number the labels from 0."
            )


def _check_loss(output: Any, y: Any, objective: Objective) -> None:
    try:
        loss = objective(output, y)
    except Exception as error:
        raise DataError(
            f"The loss cannot compare the model's output, of shape {_shapes(output)}, with targets of shape "
            f"{_shapes(y)}: {_first_line(error)}. {_advice(output, objective)}"
        ) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError("A task's loss must return one number, as a tensor: the mean over the batch.")


def _check_metrics(output: Any, y: Any, objective: Objective) -> None:
    for name, task in objective.tasks.items():
        for metric, function in task.metrics.items():
            try:
                float(function(output, y) if name == SINGLE else function(output[name], y[name]))
            except Exception as error:
                raise DataError(
                    f"The metric '{metric}' gives no number for the model's output, of shape {_shapes(output)}, and "
                    f"targets of shape {_shapes(y)}: {_first_line(error)}. {_advice(output, objective)}"
                ) from error


def _advice(output: Any, objective: Objective) -> str:
    own_task = "register_task a loss and metrics of your own, and name that task in client.tasks"
    if objective.is_multi_task or isinstance(output, Tensor):
        return f"Change the last layer, or {own_task}."
    return (
        f"The model returns a {type(output).__name__}, where built-in training and evaluation expect one tensor. "
        f"To read it, {own_task}."
    )


def takes_channels_last(model: nn.Module, batch: Any, objective: Objective) -> bool:
    """Whether the model has convolutions and trains on channels-last inputs, which a `view` after one would break."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    trial = ModelStamp(model).copy().train()
    x, y = move_batch(batch, "cpu", floating_type(trial), channels_last=True)[:2]
    try:
        output = widened(trial(x))
        objective(output, y).backward()
        with torch.no_grad():
            objective.measure(widened(trial.eval()(x)), y, len(x), Metrics())
    except Exception:
        return False
    return True

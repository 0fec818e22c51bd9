"""Tries the model on the data before training starts."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.finite import faults, may_hold_non_finite
from easyfl_ext.datasets.samples import TorchSamples
from easyfl_ext.datasets.user_data import check_target_is_clear
from easyfl_ext.easyfl.datasets import check_image_folders
from easyfl_ext.errors import ConfigError, DataError, first_line
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.planning.targets import PROBE_SAMPLES, first_batch, kind_setting, label_extremes, label_range
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.storage.values import is_storable
from easyfl_ext.tasks import BINARY, SINGLE, SURVIVAL, Objective, Task
from easyfl_ext.tasks.calling import Call, has_entries, parameters_of
from easyfl_ext.tasks.labels import class_axis, target_of
from easyfl_ext.tasks.measuring import RAISES, is_own, needs_outputs
from easyfl_ext.tasks.nested import Batch, Inputs, Target, entries, held_tensors, list_tensors
from easyfl_ext.tasks.scores import Score
from easyfl_ext.tasks.task import KINDS
from easyfl_ext.training.batches import move_batch, sample_count
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, floating_type, named_tensors

logger = logging.getLogger(__name__)
#: Outputs that are kept for whole-set metrics get a warning above this size.
MUCH_MEMORY = 2**30
_BATCH_SIZE = 64
#: So many samples, from all over a split that is read lazily, show whether they make a batch.
_SPREAD_SAMPLES = 16
_SPLIT_NAMES = {
    "train": "training",
    "test": "test",
    "client_test": "test",
    "val": "validation",
    "unseen_test": "unseen",
}


def _shapes(value: object) -> str:
    return ", ".join(f"{tuple(tensor.shape[1:])} of {str(tensor.dtype)[6:]}" for tensor in held_tensors(value))


def _outline(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} of {str(value.dtype)[6:]}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {_outline(part)}' for key, part in value.items())}}}"
    if has_entries(value) and held_tensors(value):
        return f"[{', '.join(map(_outline, list(entries(value).values())[:6]))}]"
    return f"a {type(value).__name__}"


@torch.no_grad()
def try_model(model: nn.Module, call: Call, batch: Batch, split: str) -> tuple[object, Target]:
    """The model's output and the target, or an error that says what it was given."""
    x, y = move_batch(batch, "cpu", floating_type(model))[:2]
    try:
        return call(model, x, y), y
    except Exception as error:
        raise DataError(_refusal(model, call, x, y, split, error)) from error


def _refusal(model: nn.Module, call: Call, x: Inputs, y: Target, split: str, error: Exception) -> str:
    if any(tensor.dtype == torch.uint8 and tensor.ndim > 2 for tensor in held_tensors(x)):
        return (
            f"The model cannot take the {split} inputs, {_outline(x)}: {first_line(error).rstrip('.')}. They hold "
            "bytes (uint8), where most layers need floats. Convert them in the data set, as in image.float() / 255."
        )
    if isinstance(x, Tensor) and not call.target_name and not isinstance(error, TypeError):
        return (
            f"The model cannot take the {split} inputs, each of shape {_shapes(x)}: {first_line(error)}."
            f"{_expected_input(model)} Reshape the data, or change the model."
        )
    arguments, keywords = call.arguments(model, x, y)
    given = [*map(_outline, arguments), *(f"{name}={_outline(value)}" for name, value in keywords.items())]
    left_out = f" It has no parameter for {list(call.dropped)}." * bool(call.dropped)
    return (
        f"The model cannot take the {split} inputs: forward({', '.join(list(parameters_of(model))[:8])}) was given "
        f"{', '.join(given) or 'nothing'}, and raised {type(error).__name__}: {first_line(error).rstrip('.')}."
        f"{left_out} Change the samples, collate_fn or the model, so that they agree."
    )


def _expected_input(model: nn.Module) -> str:
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    return f" Its first layer is {first}." if first is not None and not list(first.children()) else ""


def check_tensors(model: nn.Module, conf: DictConfig) -> None:
    """Refuse a model whose tensors a checkpoint could not hold, or the run's settings could not handle."""
    needs_real_values = (
        conf.compression.upload != "none" or conf.server.clip_norm is not None or Rule.of(conf).holds_updates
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
    has_scores = any(isinstance(one, Score) for task in objective.tasks.values() for one in task.metrics.values())
    if has_scores and data.test is not None and splits.keys().isdisjoint({"test", "client_test"}):
        logger.warning(
            "Your own class does the testing. The config's metrics are measured only where it calls super()."
        )
    trial = ModelCopier(model).copy().eval()
    judged: Tree = {key: getattr(data, key) if splits.get(key) else None for key in _SPLIT_NAMES}
    labels_to_check, has_checked_labels = replace(data, **judged), False
    for key, takes_loss in splits.items():
        split, name = getattr(data, key), _SPLIT_NAMES[key]
        if split is None or not split.size(None):
            continue
        _check_batching(split)
        output, y = try_model(trial, objective.call, first_batch(split), name)
        _check_structure(objective.answer(output), y, objective, name)
        if takes_loss:
            if not has_checked_labels:
                _check_labels(output, y, labels_to_check, objective)
                _check_times(split, objective)
                has_checked_labels = True
            _check_loss(output, y, objective)
        if key != "train":
            _check_metrics(trial, split, output, y, objective)
        if (samples := split.samples()).is_ragged:
            # The first samples may happen to have the one length that the model takes.
            try_model(trial, objective.call, samples.fetch(torch.tensor([len(samples) // 2, len(samples) - 1])), name)
    if not predates(3):
        _check_samples(trial, data, objective, [key for key, takes_loss in splits.items() if takes_loss])


def _check_samples(trial: nn.Module, data: DataBundle, objective: Objective, keys: list[str]) -> None:
    """Refuse what would run, and give wrong figures. `keys` names the splits on which the tasks' losses are taken."""
    # Personal models are tested at the clients, wherever the global one is.
    keys = [*keys, "client_test"] if "test" in keys and data.client_test is not data.test else keys
    keys = [*keys, "unseen_test"] if {"test", "client_test"} & set(keys) else keys
    splits = {key: split for key in keys if (split := getattr(data, key)) is not None and split.size(None)}
    if "train" in splits:
        check_target_is_clear(data.train)
        check_image_folders(list(splits.values()))
    for key, split in splits.items():
        if may_hold_non_finite(split, objective.tasks_with_gaps):
            _check_values(trial, split, _SPLIT_NAMES[key], objective)


def _check_batching(data: FederatedDataset) -> None:
    if isinstance(getattr(data, "pool", None), TorchSamples):
        samples = data.samples()
        samples.fetch(torch.linspace(0, len(samples) - 1, min(len(samples), _SPREAD_SAMPLES), dtype=torch.long))


def _check_structure(output: object, y: Target, objective: Objective, split: str) -> None:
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


def _check_labels(output: object, y: Target, data: DataBundle, objective: Objective) -> None:
    for name, task in objective.tasks.items():
        scores, labels = objective.compared(output, y, name)
        is_yes_or_no = getattr(task.loss, "loss", task.loss) is BINARY.loss or (
            task.kind in ("binary", "multilabel") and any(isinstance(one, Score) for one in task.metrics.values())
        )
        if not isinstance(scores, Tensor) or not (is_yes_or_no or (task.classifies and scores.ndim > 1)):
            continue
        declared = [0, data.outputs[name][0] - 1] if name in data.outputs and not is_yes_or_no else []
        found = None if name != SINGLE and declared else label_range(data, name, False, task.ignored)
        extremes = found or [*label_extremes(labels, task.ignored), *declared] or [0]
        low, high = min(extremes), max(extremes)
        classes = 2 if is_yes_or_no else scores.shape[-1 if task.kind == "tokens" else 1]
        if low >= 0 and high < classes:
            continue
        limit = (
            f"the model has {classes} classes (0 to {classes - 1}). Widen its last layer, or number the labels from 0"
        )
        if is_yes_or_no:
            limit = f"a {task.kind} task takes 0 and 1"
        elif (classes, low, high) == (1, 0, 1):
            setting = kind_setting(name, "binary") if not is_own(task.loss) else "kind='binary'"
            limit = f"the model gives one score. If that is a logit for yes or no, set {setting}"
        stray = low if low < 0 else high
        raise DataError(
            f"The labels{f' of {name!r}' if name else ''} run from {low} to {high}, but {limit}."
            + f" If {stray} marks what has no label, set data.ignored_label={stray}." * (classes > 1)
        )


def _check_times(data: FederatedDataset, objective: Objective) -> None:
    """Swapped columns, or times in days, would train without an error."""
    for name, task in objective.tasks.items():
        if task.kind != "survival":
            continue
        samples = data.samples()
        target = target_of(samples.fetch(torch.linspace(0, len(samples) - 1, _BATCH_SIZE).long())[1], name)
        pairs = target[~target.isnan().any(1)] if target.shape[1:] == (2,) else None
        if pairs is None or (pairs < 0).any() or ((pairs[:, 1] != 0) & (pairs[:, 1] != 1)).any():
            raise DataError("A survival target is (time, event): a time from 0 on, then 1, or 0 if it is censored.")
        mean = float(pairs[:, 0].double().mean())
        if task.loss is SURVIVAL.loss and (mean > 10 or mean < 0.1):
            raise DataError(
                f"The survival times are about {mean:.3g}, where the loss expects about 1. Divide them by their mean, "
                "or give your DataBundle the task easyfl_ext.tasks.survival_task(mean_time)."
            )


def _check_values(trial: nn.Module, data: FederatedDataset, split: str, objective: Objective) -> None:
    """Name a sample whose NaN or infinity reaches the loss. A model or a loss may be made to pass over them."""
    samples, tried = data.samples(), set[tuple[int, int, int]]()
    found = faults(samples, objective.tasks_with_gaps)
    spoilt = {fault.row for fault in found}
    # Beside it, some others: a loss that masks it would be a mean over nothing.
    sound = list(itertools.islice((row for row in range(len(samples)) if row not in spoilt), PROBE_SAMPLES))
    for row, part, kinds in found:
        if kinds <= tried:
            continue
        tried |= kinds
        others = sound or [(row + step) % len(samples) for step in range(1, _SPREAD_SAMPLES)]
        if not _stays_finite(trial, samples.fetch(torch.tensor([row, *others])), split, objective):
            raise DataError(
                f"The {split} data has NaN or infinity in {part} of {_place(data, row)}, and it reaches the loss or "
                f"its gradients. Fill in or remove such samples: {len(spoilt):,} in all."
            )


def _stays_finite(trial: nn.Module, batch: Batch, split: str, objective: Objective) -> bool:
    """A `tanh` or a `where` keeps such a value from the loss, but not from the gradients."""
    x, y = move_batch(batch, "cpu", floating_type(trial))[:2]
    with torch.set_grad_enabled(split == "training"):
        loss = objective(objective.call(trial, x, y), y)
    trial.zero_grad()
    if loss.requires_grad:
        loss.backward()
    return all(value.sum().isfinite() for value in (loss, *(p.grad for p in trial.parameters())) if value is not None)


def _place(data: FederatedDataset, row: int) -> str:
    for cid in data.users:
        if row < (size := data.size(cid)):
            return f"sample {row} of client '{cid}'"
        row -= size
    return f"sample {row}"


def _check_loss(output: object, y: Target, objective: Objective) -> None:
    try:
        loss = objective(output, y)
    except Exception as error:
        output = objective.answer(output)
        raise DataError(
            f"The loss cannot compare the model's output, of shape {_shapes(output)}, with targets of shape "
            f"{_shapes(y)}: {first_line(error)}. {_advice(output, objective)}"
        ) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError("A task's loss must return one number, as a tensor: the mean over the batch.")


def _check_metrics(trial: nn.Module, data: FederatedDataset, output: object, y: Target, objective: Objective) -> None:
    for name, task in objective.tasks.items():
        scores, labels = objective.compared(output, y, name)
        for metric in task.metrics:
            try:
                _try_metric(trial, data, scores, labels, name, metric, objective)
            except Exception as error:
                raise DataError(
                    f"The metric '{metric}' gives no number for the model's output, of shape {_shapes(scores)}, and "
                    f"targets of shape {_shapes(labels)}: {first_line(error)}. {_advice(scores, objective)}"
                ) from error
        kept = [metric for metric in task.metrics if _keeps_outputs(task, metric)]
        size = sum(tensor.nbytes for tensor in list_tensors((scores, labels))) / PROBE_SAMPLES * data.size(None)
        if kept and size > MUCH_MEMORY:
            objective.warn_once(
                f"For {', '.join(kept)}, an evaluation keeps all outputs: {size / 2**30:.1f} GiB, and some times that "
                "while it computes. A metric of your own that is a mean over samples needs none, once it is named in "
                "register_task(..., batch_means=[...])."
            )


def _keeps_outputs(task: Task, metric: str) -> bool:
    return needs_outputs(task, metric) or getattr(task.metrics[metric], "evidence", "") == "rows"


def _no_loss(*_: object) -> Tensor:
    return torch.zeros(())


def _try_metric(
    trial: nn.Module,
    data: FederatedDataset,
    scores: object,
    labels: Tensor,
    name: str,
    metric: str,
    objective: Objective,
) -> None:
    function = objective.tasks[name].metrics[metric]
    task = replace(objective.tasks[name], loss=_no_loss, metrics={metric: function}, masked=False)
    if isinstance(function, Score) and task.kind == "classification" and class_axis(scores, labels) != 1:
        raise ValueError("it needs a score for each class. One logit is a task of the kind binary or multilabel")
    alone, measured = Objective({SINGLE: task}, call=objective.call), Metrics()
    alone.measure(scores, labels, PROBE_SAMPLES, measured)
    if isinstance(function, Score):
        return
    alone.figures(measured)
    if not measured.undefined.get(metric, "").startswith(RAISES):
        return
    # A few samples may be too few for it, as for an AUC where they have one class. The whole set must not be.
    samples, whole = data.samples(), replace(objective, tasks={name: task}, takes_model_loss=False)
    measured = evaluate(trial, map(samples.fetch, torch.arange(len(samples)).split(_BATCH_SIZE)), whole, "cpu")
    whole.figures(measured)
    for reason in measured.undefined.values():
        if reason.startswith(RAISES):
            raise ValueError(reason)


def _advice(output: object, objective: Objective) -> str:
    own_task = "register_task a loss and metrics of your own, and name that task in client.tasks"
    if objective.is_multi_task or isinstance(output, Tensor):
        kind = kind_setting("TASK" if objective.is_multi_task else SINGLE, "KIND")
        return f"Change the last layer; or set {kind}, where KIND is one of {', '.join(KINDS)}; or {own_task}."
    return (
        f"The model returns a {type(output).__name__}, where built-in training and evaluation expect one tensor. "
        f"Set client.output_item to that tensor's index or key, or {own_task}."
    )


def takes_channels_last(model: nn.Module, batch: Batch, objective: Objective) -> bool:
    """Whether the model has convolutions and trains on channels-last inputs, which a `view` after one would break."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    trial = ModelCopier(model).copy().train()
    x, y = move_batch(batch, "cpu", floating_type(trial), channels_last=True)[:2]
    try:
        objective(objective.call(trial, x, y), y).backward()
        with torch.no_grad():
            objective.measure(objective.call(trial.eval(), x, y), y, sample_count(batch), Metrics())
    except Exception:
        return False
    return True

"""Finds the answer in what a model returns: which item of several it is, where its classes lie, and its own loss."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.errors import ConfigError
from easyfl_ext.planning.inputs import TARGET_NAMES
from easyfl_ext.planning.targets import kind_setting
from easyfl_ext.tasks import SINGLE, Objective, Task
from easyfl_ext.tasks.calling import Call, loss_in, parameters_of
from easyfl_ext.tasks.labels import class_axis, target_of
from easyfl_ext.tasks.measuring import is_own
from easyfl_ext.tasks.nested import Batch, Key, Target, entries, entry
from easyfl_ext.tasks.scores import Score
from easyfl_ext.tasks.task_setup import with_classes_last
from easyfl_ext.training.batches import move_batch
from easyfl_ext.version import predates
from easyfl_ext.weights.named import floating_type

logger = logging.getLogger(__name__)
LOGITS = "logits"


@torch.no_grad()
def locate_answers(
    trial: nn.Module, batches: Iterable[Batch], objective: Objective, conf: DictConfig, inferred: Collection[str]
) -> None:
    """Tell `objective` how to read the output of `trial`, a copy of the model, on the first batch that shows it.

    `inferred` names the tasks whose kind nobody has stated.
    """
    stated = conf.client.output_item
    if stated is not None:
        objective.items[SINGLE] = stated
    if conf.client.model_loss and objective.is_multi_task:
        raise ConfigError("client.model_loss takes one loss from the model, and this run has several tasks. Unset it.")
    try:
        for batch in batches:
            evaluated, y = _run(trial.eval(), batch, objective)
            if not any(_fits_both_ways(part, y) for part in (evaluated, *entries(evaluated).values())):
                break
        trained = _run(trial.train(), batch, objective)[0]
    except Exception:
        # A user's own loop may call the model in another way. Where a built-in one does, `check_fit` says more.
        objective.takes_model_loss = bool(conf.client.model_loss)
        return
    if stated is not None and entry(trained, stated) is None:
        found = f"the items {list(entries(trained))}" if entries(trained) else "one tensor"
        raise ConfigError(f"client.output_item is {stated!r}, but in training mode the model returns {found}.")
    for name, part in _by_task(objective, evaluated).items():
        if name not in objective.items:
            _locate_in_evaluation(name, part, target_of(y, name), objective)
        _locate_classes(name, objective.answer(part, name), target_of(y, name), objective, name in inferred)
    if not _has_loss(objective, trained, y):
        _locate_in_training(trained, evaluated, objective)
    if not objective.is_multi_task and conf.client.model_loss is not False:
        _locate_loss(trial, trained, evaluated, y, objective, bool(conf.client.model_loss))


def _run(model: nn.Module, batch: Batch, objective: Objective) -> tuple[object, Target]:
    x, y = move_batch(batch, "cpu", floating_type(model))[:2]
    return objective.call(model, x, y), y


def _by_task(objective: Objective, output: object) -> dict[str, object]:
    if not objective.is_multi_task:
        return {SINGLE: output}
    return {name: part for name in objective.tasks if (part := entry(objective.answer(output), name)) is not None}


def _has_loss(objective: Objective, output: object, y: Target) -> bool:
    try:
        return isinstance(objective(output, y), Tensor)
    except Exception:
        return False


def _fits(task: Task, output: object, target: Target, call: Call) -> bool:
    readings = (task, with_classes_last(task)) if task.kind == "classification" else (task,)
    return any(
        _has_loss(Objective({SINGLE: replace(one, masked=False)}, call=call), output, target) for one in readings
    )


def _fits_both_ways(output: object, target: object) -> bool:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or output.ndim < 3:
        return False
    return class_axis(output, target) == 1 and target.shape == output.shape[:-1]


def _is_like(output: object, answer: object) -> bool:
    if isinstance(answer, Tensor):
        return isinstance(output, Tensor) and output.shape == answer.shape
    return isinstance(output, Mapping) and isinstance(answer, Mapping) and answer.keys() <= output.keys()


def _locate_in_evaluation(name: str, output: object, target: Target, objective: Objective) -> None:
    """A loss that takes the whole output gets it."""
    task, call = objective.tasks[name], objective.call
    if isinstance(output, Tensor) or task.masked or _fits(task, output, target, call):
        return
    if entry(output, LOGITS) is not None:
        _take_item(name, LOGITS, output, "The model returns", "by its name", objective)
        return
    fitting = (
        key for key, part in entries(output).items() if isinstance(part, Tensor) and _fits(task, part, target, call)
    )
    if (item := next(fitting, None)) is not None:
        _take_item(name, item, output, "The model returns", "the first that fits the targets", objective)


def _locate_in_training(trained: object, evaluated: object, objective: Objective) -> None:
    def locate(name: str, output: object, answer: object) -> None:
        like = (key for key in (LOGITS, *entries(output)) if _is_like(entry(output, key), answer))
        if name not in objective.items and not _is_like(output, answer) and (item := next(like, None)) is not None:
            reason = "the first that is shaped as in evaluation"
            _take_item(name, item, output, "In training mode the model returns", reason, objective)

    locate(SINGLE, trained, evaluated)
    answers = _by_task(objective, evaluated)
    for name, own in _by_task(objective, trained).items():
        locate(name, own, answers.get(name))


def _take_item(name: str, item: Key, output: object, opening: str, reason: str, objective: Objective) -> None:
    objective.items[name] = item
    logger.info(
        "%s a %s%s. Its answer is taken to be item %r, %s. %s",
        *(opening, type(output).__name__, f" for '{name}'" if name else "", item, reason),
        "A registered loss gets them all." if name else "client.output_item names another.",
    )


def _locate_classes(name: str, output: object, target: Target, objective: Objective, is_inferred: bool) -> None:
    task = objective.tasks[name]
    if task.kind != "classification" or not isinstance(output, Tensor) or output.ndim < 3:
        return
    subject = f"The output{f' for {name!r}' if name else ''}, of shape {tuple(output.shape[1:])} a sample,"
    if class_axis(output, target) == -1:
        objective.tasks[name] = with_classes_last(task)
        logger.info("%s fits the targets only with its classes on the last axis: the task is tokens.", subject)
    elif is_inferred and _fits_both_ways(output, target) and not predates(3):
        raise ConfigError(
            f"{subject} fits the targets in two ways. For (batch, classes, ...), set "
            f"{kind_setting(name, 'classification')}. For classes last, set {kind_setting(name, 'tokens')}."
        )


def _locate_loss(
    model: nn.Module, trained: object, evaluated: object, y: Target, objective: Objective, is_stated: bool
) -> None:
    """Train on the model's own loss, unless the user has registered one."""
    task = objective.tasks[SINGLE]
    if is_own(getattr(task.loss, "loss", task.loss)) and not is_stated:
        return
    # A number in a tuple may as well be a regulariser, unless the model has seen the target.
    is_loss = is_stated or objective.call.target_name or entry(trained, "loss") is not None or not entries(trained)
    if loss_in(trained) is None or not is_loss:
        if is_stated:
            raise ConfigError("client.model_loss is true, but the model returns no `loss` in training. Unset it.")
        if not objective.call.target_name and (names := [one for one in TARGET_NAMES if one in parameters_of(model)]):
            logger.info(
                "The loss is the task's. client.model_loss=true takes the model's, and gives it '%s'.", names[0]
            )
        return
    logger.info("The model returns a loss, and is trained on it. client.model_loss=false takes the task's instead.")
    has_task_loss = _has_loss(objective, evaluated, y)
    if not (is_stated or objective.call.target_name) and has_task_loss and not predates(3):
        raise ConfigError(
            "The model returns a loss without being given the target, so that loss ignores the labels. "
            "Set client.model_loss=true to train on it, or false to train on the task's."
        )
    if not has_task_loss:
        if any(isinstance(metric, Score) for metric in task.metrics.values()):
            raise ConfigError("The config's metrics need `logits` that fit the targets, beside the model's `loss`.")
        logger.info("It returns no logits that fit the targets, so its loss is the only figure.")
        objective.tasks[SINGLE] = replace(task, metrics={}, classifies=False, kind="")
    elif task.kind == "tokens" and (own := loss_in(evaluated)) is not None:
        gaps = [abs(replace(objective, predicts_next=shift)(evaluated, y) - own) for shift in (False, True)]
        objective.predicts_next = bool(gaps[1] < min(gaps[0], 1e-5 * own))
        if objective.predicts_next:
            logger.info("That loss compares each position's logits with the next label, and so do the metrics.")
    objective.takes_model_loss = True

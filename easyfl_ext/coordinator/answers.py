"""Finds the answer in what a model returns: which item of several it is, and on which axis its classes lie."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.coordinator.targets import kind_setting
from easyfl_ext.datasets.samples import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks import SINGLE, Objective
from easyfl_ext.tasks.fitting import with_classes_last
from easyfl_ext.tasks.labels import class_axis
from easyfl_ext.training.batches import move_batch, widened
from easyfl_ext.weights import ModelCopier, floating_type

logger = logging.getLogger(__name__)


@torch.no_grad()
def locate_answers(model: nn.Module, batch: Batch, objective: Objective, stated_item: int | str | None) -> None:
    """Tell `objective` how to read the model's output. `stated_item` is `client.output_item`."""
    if stated_item is not None:
        objective.items[SINGLE] = stated_item
    trial = ModelCopier(model).copy()
    x, y = move_batch(batch, "cpu", floating_type(trial))[:2]
    try:
        evaluated, trained = widened(trial.eval()(x)), widened(trial.train()(x))
    except Exception:
        # A user's own loop may call the model in another way. Where a built-in one does, `check_fit` says more.
        return
    if stated_item is not None and stated_item not in _items(trained):
        found = f"the items {list(_items(trained))}" if _items(trained) else "one tensor"
        raise ConfigError(f"client.output_item is {stated_item!r}, but in training mode the model returns {found}.")
    answer = objective.answer(evaluated)
    answers = _items(answer) if objective.is_multi_task else {SINGLE: answer}
    for name in objective.tasks.keys() & answers.keys():
        _locate_classes(name, answers[name], y[name] if name else y, objective)
    if _has_loss(objective, trained, y):
        return
    if stated_item is None:
        _locate_item(SINGLE, trained, answer, objective)
    for name, own in _items(objective.answer(trained)).items() if objective.is_multi_task else ():
        if name in objective.tasks and name in answers:
            _locate_item(name, own, answers[name], objective)


def _items(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    return dict(enumerate(output)) if isinstance(output, tuple | list) else {}


def _has_loss(objective: Objective, output: Any, y: Any) -> bool:
    try:
        return isinstance(objective(output, y), Tensor)
    except Exception:
        return False


def _is_like(output: Any, answer: Any) -> bool:
    if isinstance(answer, Tensor):
        return isinstance(output, Tensor) and output.shape == answer.shape
    return isinstance(output, Mapping) and isinstance(answer, Mapping) and answer.keys() <= output.keys()


def _locate_item(name: str, trained: Any, answer: Any, objective: Objective) -> None:
    item = next((key for key, part in _items(trained).items() if _is_like(part, answer)), None)
    if item is not None and not _is_like(trained, answer):
        objective.items[name] = item
        logger.info(
            "In training mode the model returns a %s%s. The loss is taken on item %r, the first that is shaped as in "
            "evaluation, and on no other. %s",
            *(type(trained).__name__, f" for '{name}'" if name else "", item),
            "A registered loss gets them all." if name else "client.output_item names another.",
        )


def _locate_classes(name: str, output: Any, target: Any, objective: Objective) -> None:
    task = objective.tasks[name]
    if task.kind != "classification" or class_axis(output, target) is None or output.ndim < 3:
        return
    subject = f"The output{f' for {name!r}' if name else ''}, of shape {tuple(output.shape[1:])} a sample,"
    if class_axis(output, target) == -1:
        objective.tasks[name] = with_classes_last(task)
        logger.info("%s fits the targets only with its classes on the last axis: the task is tokens.", subject)
    elif target.shape == output.shape[:-1]:
        logger.warning(
            "%s fits the targets in two ways. It is read as (batch, classes, ...). For classes last, set %s.",
            *(subject, kind_setting(name, "tokens")),
        )

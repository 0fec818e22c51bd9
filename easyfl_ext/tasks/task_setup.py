"""Fits a task to a run: how its output is read, which labels it passes over, and the metrics that the config names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.tasks.labels import IGNORED, PassingOver, count_labelled
from easyfl_ext.tasks.measuring import is_own
from easyfl_ext.tasks.scores import SCORES, find_score
from easyfl_ext.tasks.task import CLASSIFICATION, KINDS, TOKENS, Task

_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_LOGIT_LOSSES = (functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss)


def _is_among(loss: object, known: tuple[object, ...]) -> bool:
    return any(loss is other or type(loss) is other for other in known)


def with_known_kind(task: Task, target: object) -> Task:
    """With the kind that follows from the task's own fields, or from its loss where that is one of torch's."""
    if task.masked or not isinstance(target, Tensor):
        return task
    kind = task.kind
    if not kind and (task.classifies or (_is_among(task.loss, _CLASS_LOSSES) and not target.is_floating_point())):
        kind = "classification"
    elif not kind and _is_among(task.loss, _LOGIT_LOSSES):
        kind = "multilabel" if target.ndim > 1 and target.shape[1] > 1 else "binary"
    elif not kind and not is_own(task.loss):
        kind = "regression"
    if kind == task.kind and (not kind or task.classifies == KINDS[kind].classifies):
        return task
    return replace(task, kind=kind, classifies=KINDS[kind].classifies)


def passing_over(task: Task, stated: tuple[int, ...]) -> Task:
    """The task for targets that may hold -100 or a `stated` label. A user's own function gets them as they are."""
    is_torch_loss = _is_among(task.loss, _CLASS_LOSSES) and task.kind == "classification"
    mark = getattr(task.loss, "ignore_index", IGNORED) if is_torch_loss else IGNORED
    ignored = tuple(dict.fromkeys(label for label in (*task.ignored, *stated, mark) if label != IGNORED))
    if task.kind == "survival" or not (is_torch_loss or any(task.loss is known.loss for known in KINDS.values())):
        return replace(task, ignored=ignored)
    loss = PassingOver(task.loss, ignored if mark == IGNORED else (*ignored, IGNORED), mark)
    return replace(task, loss=loss, ignored=ignored, count=partial(count_labelled, ignored=ignored))


def with_classes_last(task: Task) -> Task:
    """A classification task for outputs shaped (batch, time, classes)."""
    loss = task.loss
    if loss is CLASSIFICATION.loss:
        loss = TOKENS.loss
    elif isinstance(loss, PassingOver) and loss.loss is CLASSIFICATION.loss:
        loss = replace(loss, loss=TOKENS.loss)
    metrics = {
        name: TOKENS.metrics["accuracy"] if function is CLASSIFICATION.metrics["accuracy"] else function
        for name, function in task.metrics.items()
    }
    return replace(task, loss=loss, metrics=metrics, kind="tokens")


def listed_metrics(value: object) -> list[str]:
    """The config's `metrics` as tags: from a list, text with commas, or a dict of such by task."""
    if isinstance(value, Mapping):
        return [f"{name}/{task}" for task, names in value.items() for name in listed_metrics(names)]
    names = [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"metrics must be a list of names, as in [f1, auc], not {value!r}.")
    return names


def _measures(task: Task, metric: str) -> bool:
    """A table's `rmse` and `mae` are bound to its units, so they also stand for `RMSE` and `MAE`."""
    namesake = task.metrics.get(metric.lower())
    return metric in task.metrics or (isinstance(namesake, partial) and not is_own(namesake))


def with_metrics(tasks: Mapping[str, Task], tags: list[str]) -> dict[str, Task]:
    """`f1` goes to each task that it fits, and `f1/outcome` to that task. A task's own metric of that name stays."""
    fitted = dict(tasks)
    for tag in tags:
        metric, _, only = tag.partition("/")
        if only and only not in tasks:
            raise ConfigError(
                f"metrics names '{tag}', but there is no task '{only}'. {suggest(only, filter(None, tasks))}"
            )
        names, score = [only] if only else list(tasks), find_score(metric)
        lacking = [name for name in names if not _measures(tasks[name], metric) and metric != "loss"]
        fitting = [name for name in lacking if score and tasks[name].kind in score.kinds]
        if not fitting and lacking == names:
            if score is None:
                raise ConfigError(f"metrics names '{metric}', which is no metric. {suggest(metric, SCORES)}")
            kinds = ", ".join(sorted({tasks[name].kind or "of no known kind" for name in names}))
            raise ConfigError(
                f"The metric '{tag}' is for {' or '.join(score.kinds)} tasks, and this run's are {kinds}. If that is "
                "wrong, name the kind in client.tasks, in data.target_types, or as register_task(..., kind=...)."
            )
        if score is None:
            continue
        for name in fitting:
            task = fitted[name]
            directions = {**task.directions, **({metric: score.direction} if score.direction else {})}
            fitted[name] = replace(task, metrics={**task.metrics, metric: score}, directions=directions)
    return fitted

"""Reads `client.class_weights` into a weight for each class of each task that it is for."""

import logging
import math
from collections.abc import Mapping, Sequence

import torch

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.tasks.class_weights import KINDS
from easyfl_ext.tasks.labels import IGNORED, target_of, with_ignored_as
from easyfl_ext.tasks.measuring import is_own
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
KEY, BALANCED = "client.class_weights", "balanced"


def set_class_weights(plan: RunPlan) -> None:
    given, objective = as_tree(plan.conf.client)["class_weights"], plan.objective
    # Under an earlier release, a key of this name was for the user's own class.
    if given is None or predates(3):
        return
    names = [
        name
        for name, task in objective.tasks.items()
        if task.kind in KINDS and not is_own(getattr(task.loss, "loss", task.loss))
    ]
    if not names or objective.takes_model_loss:
        raise ConfigError(f"{KEY} is for the built-in loss of a {' or '.join(KINDS)} task alone. Unset it.")
    if given != BALANCED and len(names) > 1:
        raise ConfigError(f"{KEY} lists the classes of one task, and this run has {names}. Set it to {BALANCED}.")
    for name in names:
        count = 2 if objective.tasks[name].kind == "binary" else plan.spec.outputs[name][0]
        weights = _balanced(plan, name) if given == BALANCED else _stated(given, _class_names(plan, name), count)
        objective.class_weights[name] = tuple(weights)
        logger.info("Class weights%s: [%s]", name and f" of '{name}'", ", ".join(f"{one:.4g}" for one in weights))


def _balanced(plan: RunPlan, name: str) -> list[float]:
    """Each class that occurs weighs as much as each other over all clients' training rows, and a label 1 on average."""
    samples = plan.data.train.samples()
    known = None if name else samples.labels()
    read = (target_of(batch[1], name) for _, batch in samples.scan(torch.arange(len(samples)), 512))
    counts = torch.zeros(0, dtype=torch.long)
    for target in read if known is None else [known]:
        labels = with_ignored_as(target, plan.objective.tasks[name].ignored).flatten()
        found = labels[labels != IGNORED].round().long().clamp(min=0).bincount(minlength=len(counts))
        found[: len(counts)] += counts
        counts = found
    share = int(counts.sum()) / max(int((counts > 0).sum()), 1)
    return [share / count if count else 1.0 for count in counts.tolist()]


def _class_names(plan: RunPlan, name: str) -> list[str]:
    names = plan.spec.extra.get("classes") or []
    return list(map(str, names)) if isinstance(names, list) and len(names) == plan.spec.outputs[name][0] else []


def _stated(given: object, names: list[str], count: int) -> list[float]:
    """`count` is 0 where the classes have not been counted."""
    if isinstance(given, Mapping) and count:
        names, named = names or list(map(str, range(count))), {str(key): value for key, value in given.items()}
        if unknown := [key for key in named if key not in names]:
            raise ConfigError(f"{KEY} names '{unknown[0]}', which is no class. {suggest(unknown[0], names)}")
        given = [named.get(key, 1) for key in names]
    if isinstance(given, str) or not isinstance(given, Sequence) or len(given) != (count or len(given)):
        raise ConfigError(f"{KEY} is {BALANCED}, or a list with a weight for each class, not {given!r}.")
    if not all(type(weight) in (int, float) and 0 <= weight < math.inf for weight in given) or not any(given):
        raise ConfigError(f"{KEY} must be numbers of at least 0, and not all 0. They are {given}.")
    return list(map(float, given))

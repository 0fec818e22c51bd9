"""Taskonomy's losses, chosen by letters as in the original MAS code."""

import logging

from easyfl_ext.tasks.gaps import with_gaps
from easyfl_ext.tasks.objective import Objective, read_weights
from easyfl_ext.tasks.scope import current_turn
from easyfl_ext.tasks.taskonomy import WEIGHT_ORDER, task_names, taskonomy_tasks

logger = logging.getLogger(__name__)


def get_losses(task_str: str, rotate_loss: bool = False, task_weights: object = None) -> Objective:
    """The Taskonomy losses that `task_str` spells, as the `criteria` of a `Trainer`.

    Args:
        task_str: a letter for each task, such as "sdn".
        rotate_loss: lets depth and normals be off by a pixel.
        task_weights: a dict by task, a list in the order of `task_str` or, as in the original MAS code, text with
            commas that has the chosen tasks' weights in the order sdnkertac.
    """
    names, known = task_names(task_str), taskonomy_tasks(bool(rotate_loss))
    weights = read_weights(task_weights, names)
    if isinstance(task_weights, str):
        as_spelt, order = weights, "".join(sorted(task_str, key=WEIGHT_ORDER.index))
        weights = read_weights(task_weights, task_names(order))
        if weights != as_spelt:
            scope = current_turn.get()
            (scope.warn if scope else logger.warning)(
                f"get_losses reads the text '{task_weights}' in the order {order}, as the original MAS code does, "
                f"but client.task_weights goes by {task_str}. Give a dict by task, which both read alike."
            )
    run = turn.objective if (turn := current_turn.get()) else None
    gaps = run.tasks_with_gaps if run else []
    return Objective({name: with_gaps(known[name]) if name in gaps else known[name] for name in names}, weights)

"""Losses and metrics, by task."""

from easyfl_ext.tasks.objective import SINGLE, Objective, get_losses
from easyfl_ext.tasks.task import BINARY, CLASSIFICATION, MASK, MULTILABEL, REGRESSION, TOKENS, Task, register_task

__all__ = [
    "BINARY",
    "CLASSIFICATION",
    "MASK",
    "MULTILABEL",
    "REGRESSION",
    "SINGLE",
    "TOKENS",
    "Objective",
    "Task",
    "get_losses",
    "register_task",
]

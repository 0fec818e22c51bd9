"""Losses and metrics, by task."""

from easyfl_ext.tasks.objective import SINGLE, Objective, get_losses
from easyfl_ext.tasks.task import CLASSIFICATION, MASK, REGRESSION, Task, register_task

__all__ = ["CLASSIFICATION", "MASK", "REGRESSION", "SINGLE", "Objective", "Task", "get_losses", "register_task"]

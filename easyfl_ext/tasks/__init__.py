"""Losses and metrics, by task."""

from easyfl_ext.tasks.decoders import decoder_keys, decoder_paths, keep_decoders
from easyfl_ext.tasks.mas_losses import get_losses
from easyfl_ext.tasks.objective import SINGLE, Objective
from easyfl_ext.tasks.task import (
    BINARY,
    CLASSIFICATION,
    MASK,
    MULTILABEL,
    REGRESSION,
    SURVIVAL,
    TOKENS,
    Task,
    register_task,
    survival_task,
)
from easyfl_ext.tasks.taskonomy import TASK_LETTERS, task_names

__all__ = [
    "BINARY",
    "CLASSIFICATION",
    "MASK",
    "MULTILABEL",
    "REGRESSION",
    "SINGLE",
    "SURVIVAL",
    "TASK_LETTERS",
    "TOKENS",
    "Objective",
    "Task",
    "decoder_keys",
    "decoder_paths",
    "get_losses",
    "keep_decoders",
    "register_task",
    "survival_task",
    "task_names",
]

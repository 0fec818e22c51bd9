"""For algorithms that treat a model's last layers apart: they keep them, or read what goes in or comes out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.models import HuggingFaceModel
from easyfl_ext.tasks import SINGLE
from easyfl_ext.training import is_compiled, turn_scope

__all__ = ["head_keys", "require_classes", "uncompiled"]


def head_keys(
    model: nn.Module, local_param: Sequence[str] | None, section: str, option: str = "local_param"
) -> list[str]:
    """The `state_dict` names under `local_param`: by default `head`, `decoders`, or an `hf` model's classifier.

    Args:
        model: The whole model.
        local_param: Names of its parts, or None for the usual ones.
        section: The algorithm's section, for the message.
        option: The key in it that names the parts.
    """
    keys = list(model.state_dict())
    usual = "decoders" if hasattr(model, "decoders") and not hasattr(model, "head") else "head"
    declared = model.head_names if isinstance(model, HuggingFaceModel) else None
    names = local_param or declared or [usual]
    chosen = []
    for name in names:
        matches = [key for key in keys if key == name or key.startswith(f"{name}.")]
        if not matches:
            parts = {key.split(".")[0] for key in keys}
            raise ConfigError(
                f"{section} takes '{name}' for the head, but the model has no such part. Name its last layers in "
                f"{section}.{option}, or give it an `encoder` and a `head`. {suggest(name, parts)}"
            )
        chosen += matches
    return chosen


def require_classes(reason: str) -> None:
    """In a server's `check_batch`, refuse any task but one with a score for each class. `reason` begins the message.

    Args:
        reason: The start of the message.
    """
    objective = turn_scope().objective
    if objective is None or objective.is_multi_task or objective.tasks[SINGLE].kind != "classification":
        raise ConfigError(f"{reason}, so it needs one task, of the kind classification.")


def uncompiled(model: nn.Module) -> AbstractContextManager[object]:
    """A block in which the model runs as it is written, since compiled code would not notice a new hook.

    Args:
        model: A model that may be compiled.
    """
    return torch.compiler.set_stance("force_eager") if is_compiled(model) else nullcontext()

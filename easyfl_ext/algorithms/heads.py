"""What FedRep and FedPer share: the part of a model that each client keeps."""

from collections.abc import Sequence

from torch import nn

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.models import HuggingFaceModel

__all__ = ["head_keys"]


def head_keys(
    model: nn.Module, local_param: Sequence[str] | None, section: str, option: str = "local_param"
) -> list[str]:
    """The `state_dict` names under `local_param`: by default `head`, `decoders`, or an `hf` model's classifier."""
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

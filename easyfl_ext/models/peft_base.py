"""Lets a run name the base of a user's own PEFT model, in place of storing it."""

import sys
from pathlib import Path

import safetensors
from torch import nn

from easyfl_ext.errors import import_extra
from easyfl_ext.version import predates
from easyfl_ext.weights.frozen import digest_of
from easyfl_ext.weights.named import frozen_tensors


def with_named_base(model: nn.Module) -> nn.Module:
    """Set `pretrained`. A frozen weight that the base's files lack, such as a new layer's, is `stored` all the same."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    adapted = next((part for part in model.modules() if isinstance(part, kind)), None)
    if adapted is None or hasattr(model, "pretrained") or predates(3):
        return model
    name, revision = adapted.active_peft_config.base_model_name_or_path, None
    if not name:
        return model
    if not (folder := Path(name)).is_dir():
        commit = getattr(adapted.config, "_commit_hash", None) or adapted.active_peft_config.revision
        try:
            cached = import_extra("huggingface_hub", "text").try_to_load_from_cache(
                name, "config.json", revision=commit
            )
        except ValueError:
            cached = None
        if not isinstance(cached, str):
            return model
        folder = Path(cached).parent
        revision = folder.name
    frozen, in_files = frozen_tensors(model), set[str]()
    types = {(tensor.shape, tensor.dtype) for tensor in frozen.values()}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for tensor in map(file.get_tensor, file.keys()):
                in_files.update(digest_of(tensor.to(dtype)) for shape, dtype in types if shape == tensor.shape)
    if len(stored := [key for key, tensor in frozen.items() if digest_of(tensor) not in in_files]) < len(frozen):
        vars(model)["pretrained"] = {"name": name, "revision": revision, "stored": stored}
    return model

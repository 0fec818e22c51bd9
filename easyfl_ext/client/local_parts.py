"""Puts a client's saved `local_keys` into its copy of the global model, in the shapes that they were saved with."""

import torch
from torch import nn

from easyfl_ext.errors import StateError
from easyfl_ext.models.narrowing import note_sizes
from easyfl_ext.weights import Weights, named_tensors


@torch.no_grad()
def load_local(model: nn.Module, local: Weights, may_resize: bool) -> None:
    """A model that is one row of a stack cannot be resized."""
    tensors = named_tensors(model)
    for name, saved in local.items():
        own = tensors[name]
        if saved.shape == own.shape:
            own.copy_(saved)
        elif may_resize:
            own.data = saved.to(own, copy=True)
            note_sizes(model.get_submodule(name.rpartition(".")[0]))
        else:
            raise StateError(f"the client's '{name}' has a shape of its own")

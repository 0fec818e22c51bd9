"""A global model whose clients keep parts of it has those parts untrained. They must not pass for a result."""

from collections.abc import Collection

import torch
from torch import nn

from easyfl_ext.errors import ConfigError
from easyfl_ext.weights import named_tensors

_FIX = "Take a client's own model: easyfl_ext.open_run(run_dir).client_model(cid)."


def guarded(model: nn.Module, kept: Collection[str]) -> nn.Module:
    """`model`, with its shared parts free to use. It and each module with a `kept` tensor refuse to be called."""
    if not kept:
        return model
    tensors = named_tensors(model)
    untrained = {id(tensors[name]) for name in kept}
    if all(id(parameter) in untrained for parameter in model.parameters() if parameter.requires_grad):
        raise ConfigError(f"This run's clients keep all that they train, so its global model never trained. {_FIX}")
    for name in {name.rpartition(".")[0]: name for name in kept}.values():
        owner, _, own_name = name.rpartition(".")
        for module, path in ((model, name), (model.get_submodule(owner), own_name)):
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                module.register_forward_pre_hook(_Guard(name, path, tensors[name]))
    return model


class _Guard:
    """Stands aside once the tensor has been given other values, as by `load_state_dict`, or has been removed."""

    def __init__(self, name: str, path: str, tensor: torch.Tensor) -> None:
        self._name, self._path, self._untrained = name, path, tensor.detach().clone()

    def __call__(self, module: nn.Module, inputs: object) -> None:
        tensor = named_tensors(module).get(self._path)
        if tensor is not None and torch.equal(tensor, self._untrained.to(tensor)):
            raise ConfigError(f"Clients keep '{self._name}' to themselves, so here it never trained. {_FIX}")

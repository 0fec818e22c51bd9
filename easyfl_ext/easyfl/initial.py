"""What EasyFL's `init` and `init_model` leave for a `run()` without a config."""

import torch
from torch import nn

from easyfl_ext import registry
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import ModelCopier, named_tensors, structure

layers: list[Tree] = []
#: The model that `init_model` gave out, and a copy of it as it was then.
_given_model: list[nn.Module] = []


def start_from(*config: Tree) -> None:
    layers[:] = config
    _given_model.clear()


def give_out(model: nn.Module) -> nn.Module:
    _given_model[:] = model, ModelCopier(model).copy()
    return model


def adopt_changed_model() -> None:
    """In EasyFL, the model from `init_model` is the one that trains, with whatever the program has done to it."""
    if _given_model and _differ(*_given_model):
        if layers and layers[0].get("model") in registry.models:
            layers.append({"model": ""})
        registry.register_model(_given_model[0])


def _differ(model: nn.Module, before: nn.Module) -> bool:
    pairs = zip(named_tensors(model).values(), named_tensors(before).values(), strict=True)
    return structure(model) != structure(before) or not all(torch.equal(now.cpu(), then) for now, then in pairs)

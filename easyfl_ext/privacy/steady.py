"""Keeps what a pass writes into a model from the upload, and from the other samples' gradients."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.torch_internals import lazy_clone
from easyfl_ext.training.fast.state_watcher import StateWatcher
from easyfl_ext.weights.copy_on_write import is_shared, memory_of


class SteadyModels:
    """Models as they are now, to which they can be put back. Values are compared, as `data` hides a write."""

    def __init__(self, models: Iterable[nn.Module], unwatched: Iterable[object] = ()) -> None:
        self._models = list(models)
        self._watch = StateWatcher(self._models, unwatched=unwatched)
        tensors = {own: name for model in self._models for name, own in _tensors_of(model)}
        self._kept = [(name, own, own.data, _copy(own.data)) for own, name in tensors.items()]

    def undo(self) -> list[str]:
        """Put the models back. Returns the names of the tensors whose values had changed, but not of new ones."""
        changed = []
        for name, own, home, before in self._kept:
            if not _is_same(own, before):
                changed.append(name)
                home.copy_(before)
            if memory_of(own) != memory_of(home):
                own.data = home
        if self._watch.has_changed():
            replaced = [dict(_tensors_of(model)) for model in self._models]
            self._watch.restore()
            for model, found in zip(self._models, replaced, strict=True):
                now = dict(_tensors_of(model))
                changed += [name for name, own in found.items() if name in now and not _is_same(own, now[name])]
        return changed


def _tensors_of(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Its parameters, its buffers, and the tensors that are mere attributes."""
    named = [*model.named_parameters(), *model.named_buffers()]
    for path, module in model.named_modules():
        named += [(f"{path}.{name}".lstrip("."), own) for name, own in vars(module).items() if isinstance(own, Tensor)]
    return [(name, own) for name, own in named if type(own) in (Tensor, nn.Parameter) and own.layout is torch.strided]


def _copy(tensor: Tensor) -> Tensor:
    """That of a frozen weight takes no memory until one of the two is written to."""
    return lazy_clone(tensor) if is_shared(tensor) else tensor.clone()


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    if memory_of(tensor) == memory_of(other):
        return True
    if (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(tensor, other) or bool(((tensor == other) | (tensor.isnan() & other.isnan())).all())


def renorming(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """The layers that cut each row which they look up to their `max_norm`, in place."""
    tables = (own for own in model.modules() if isinstance(own, nn.Embedding | nn.EmbeddingBag))
    return [own for own in tables if own.max_norm is not None]


def renorm_all_rows(model: nn.Module) -> None:
    """A lookup then finds what it would have made, and no row shows whether a sample has used it."""
    for layer in renorming(model):
        if layer.weight.requires_grad:
            layer.weight.data.renorm_(layer.norm_type, 0, cast(float, layer.max_norm))

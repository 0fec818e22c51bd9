"""A narrower copy of a network, whose tensors are the leading parts of the network's own."""

import math

from torch import Tensor, nn

from easyfl_ext.torch_internals import BatchOrInstanceNorm
from easyfl_ext.weights import ModelCopier

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (BatchOrInstanceNorm, nn.GroupNorm, nn.LayerNorm)


def hidden_layers(model: nn.Module) -> list[nn.Module]:
    """The linear and convolutional layers, but for the last.

    Args:
        model: its layers are taken in the order in which they were added.
    """
    return list[nn.Module](own for own in model.modules() if isinstance(own, (nn.Linear, *_CONVOLUTIONS)))[:-1]


def narrowed(model: nn.Module, rate: float) -> nn.Module:
    """A copy in which each of the `hidden_layers` keeps its first ceil(`rate` * width) channels.

    It takes the layers to run in the order in which they were added, and cuts no other kind. So try the result.

    Args:
        model: it is left as it is.
        rate: the share of each width to keep, above 0 and at most 1.
    """
    narrow = ModelCopier(model).copy(next(model.parameters()).device)
    hidden, cut, previous = hidden_layers(narrow), set[int](), None

    def kept(width: int) -> int:
        # Without the rounding, 0.1 of 30 would be 4.
        return math.ceil(round(rate * width, 6))

    def kept_inputs(width: int) -> int:
        # After a flattening, each channel has a run of neighbouring inputs.
        return width if previous is None else kept(width) if width % previous else kept(previous) * width // previous

    def keep(tensor: Tensor | None, *sizes: int) -> None:
        if tensor is not None and id(tensor) not in cut:
            cut.add(id(tensor))
            tensor.data = tensor.data[tuple(map(slice, sizes))].clone()

    shapes = {id(tensor): tensor.shape for tensor in narrow.parameters()}
    for module in narrow.modules():
        if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
            outputs, inputs = shapes.get(id(module.weight), module.weight.shape)[:2]
            width = kept(outputs) if module in hidden else outputs
            is_flat = isinstance(module, nn.Linear) or previous is None
            keep(module.weight, width, kept_inputs(inputs) if is_flat else kept(inputs))
            keep(module.bias, width)
            previous = outputs
        elif isinstance(module, _NORMS) and previous is not None:
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.ndim:
                    keep(tensor, kept_inputs(len(tensor)))
        note_sizes(module)
    return narrow


def note_sizes(module: nn.Module) -> None:
    """Bring a layer's attributes, such as `out_features`, into line with the shape that its weight now has."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor):
        return
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = weight.shape
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = weight.shape
    elif isinstance(module, _CONVOLUTIONS):
        module.groups = math.gcd(module.groups, len(weight)) if weight.shape[1] > 1 else min(module.groups, len(weight))
        module.out_channels, module.in_channels = len(weight), weight.shape[1] * module.groups
    elif isinstance(module, nn.GroupNorm):
        module.num_channels, module.num_groups = len(weight), math.gcd(module.num_groups, len(weight))
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(weight.shape)
    elif isinstance(module, BatchOrInstanceNorm):
        module.num_features = len(weight)

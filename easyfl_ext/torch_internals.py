"""Every private name of torch that this package uses, each with what to do should a release drop it.

Without them a run is slower, or takes more memory. The `CAN_` flags turn off what has no public counterpart.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module


def _find(path: str, fallback: Any = None, root: object = torch) -> Any:
    try:
        return operator.attrgetter(path)(root)
    except AttributeError:
        return fallback


def _foreach(method: str) -> Callable[..., Any]:
    """A tensor's method for a whole list of them, in one call. An argument that is a list has an entry for each."""

    def one_by_one(tensors: Sequence[Tensor], *arguments: object, **options: object) -> list[Tensor]:
        columns = [given if isinstance(given, list | tuple) else [given] * len(tensors) for given in arguments]
        return [getattr(tensor, method)(*row, **options) for tensor, *row in zip(tensors, *columns, strict=True)]

    return _find(f"_foreach_{method}", one_by_one)


foreach_add, foreach_sub, foreach_mul, foreach_norm = map(_foreach, ("add", "sub", "mul", "norm"))
foreach_add_, foreach_mul_, foreach_copy_, foreach_zero_ = map(_foreach, ("add_", "mul_", "copy_", "zero_"))
#: Tensors of one type as one vector.
flatten: Callable[[list[Tensor]], Tensor] = _find("_utils._flatten_dense_tensors", nn.utils.parameters_to_vector)

# Copy-on-write. The public way to an address would end the sharing, so it is all three or none.
lazy_clone: Callable[[Tensor], Tensor] = _find("_lazy_clone")
is_shared: Callable[[Tensor], bool] = _find("_C._is_cow_tensor")
address_of: Callable[[Tensor], int] = _find("_C._data_address")
if None in (lazy_clone, is_shared, address_of):
    lazy_clone, is_shared, address_of = Tensor.clone, lambda _: False, lambda own: own.untyped_storage().data_ptr()

# For `isinstance`. The private bases cover users' own layers too.
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
BatchNorm = _find("nn.modules.batchnorm._BatchNorm", _BATCH_NORMS)
BatchOrInstanceNorm = _find("nn.modules.batchnorm._NormBase", _BATCH_NORMS + _INSTANCE_NORMS)
Convolution = _find("nn.modules.conv._ConvNd", _CONVOLUTIONS)


def _flatten_containers(tree: Any) -> tuple[list[Any], Any]:
    if type(tree) not in (dict, list, tuple):
        return [tree], None
    parts = [_flatten_containers(part) for part in (tree.values() if type(tree) is dict else tree)]
    keys = list(tree) if type(tree) is dict else None
    return [leaf for leaves, _ in parts for leaf in leaves], (type(tree), keys, [shape for _, shape in parts])


def _unflatten_containers(leaves: Iterable[Any], shape: Any) -> Any:
    leaves = iter(leaves)
    if shape is None:
        return next(leaves)
    kind, keys, shapes = shape
    parts = [_unflatten_containers(leaves, inner) for inner in shapes]
    return kind(parts if keys is None else zip(keys, parts, strict=True))


#: A nested value's leaves and its shape, and the way back. Torch's also open the classes that libraries register.
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _find("utils._pytree.tree_flatten")
tree_unflatten: Callable[[Iterable[Any], Any], Any] = _find("utils._pytree.tree_unflatten")
if None in (tree_flatten, tree_unflatten):
    tree_flatten, tree_unflatten = _flatten_containers, _unflatten_containers


def tree_map_tensors(function: Callable[[Tensor], object], tree: Any) -> Any:
    leaves, shape = tree_flatten(tree)
    return tree_unflatten([function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], shape)


def original_module(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled(model: nn.Module) -> bool:
    """Whether a model comes from `torch.compile`, or its own `compile` has been called.

    Args:
        model: Its parts are not looked at.
    """
    return original_module(model) is not model or getattr(model, "_compiled_call_impl", None) is not None


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    """True as well where that cannot be seen."""
    hooks = [getattr(optimizer_module, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]
    return any([*hooks, *(getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post"))])


# What stacking needs: a module's hooks, its dict of parameters, and how often a tensor has been written to.
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
module_hooks = operator.attrgetter(*_MODULE_HOOKS)
parameter_slots = operator.attrgetter("_parameters")
version_of = operator.attrgetter("_version")
CAN_STACK = {*_MODULE_HOOKS, "_parameters"} <= vars(nn.Module()).keys() and hasattr(Tensor, "_version")

# What reusing a model needs: a tensor's hooks, and how many tensors are views of a storage.
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
hooks_and_shape = operator.attrgetter(*_TENSOR_HOOKS, "shape")
storage_id = operator.attrgetter("_cdata")
storage_use_count: Callable[[int], int] = _find("_C._storage_Use_Count")
CAN_REUSE = (
    all(hasattr(Tensor, name) for name in _TENSOR_HOOKS)
    and hasattr(torch.UntypedStorage, "_cdata")
    and storage_use_count is not None
)

# What replay needs, beside a reused model: to see each operation of a step.
DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", object)
TO_COPY = _find("ops.aten._to_copy.default")
CAN_TRACE = DispatchMode is not object and TO_COPY is not None

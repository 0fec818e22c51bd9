"""A model's tensors by name: which of them travel, and quick independent copies."""

import copy
import io
import pickle
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from easyfl_ext.errors import ConfigError, TrainingError
from easyfl_ext.figures.ledger import all_finite
from easyfl_ext.inspection import is_core
from easyfl_ext.torch_internals import BatchNorm, is_shared
from easyfl_ext.types import Device
from easyfl_ext.weights.copy_on_write import cheap_copy, memory_of, own_copy

#: Tensors by their `state_dict` names.
Weights = dict[str, Tensor]


def named_tensors(model: nn.Module) -> Weights:
    """The parameters and persistent buffers themselves, not copies. A tied tensor comes under each of its names.

    Args:
        model: Any module.
    """
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def distinct(tensors: Mapping[str, Tensor]) -> Weights:
    """Each tensor once, under its first name.

    Args:
        tensors: By name, as `named_tensors` gives them.
    """
    first_names: dict[int, str] = {}
    return {name: tensor for name, tensor in tensors.items() if first_names.setdefault(id(tensor), name) == name}


def changing_names(model: nn.Module, start: Mapping[str, Tensor], part: nn.Module | None = None) -> list[str]:
    """The tensors of the model, or a `part`, each by its first name: all but frozen ones that still are `start`'s.

    A model may write to a frozen parameter itself, as to a momentum encoder's.

    Args:
        model: A client's model.
        start: The weights that it began with.
        part: One of its modules, to list only that one's tensors, by its names for them.
    """
    frozen, tensors = _frozen_by_id(model), named_tensors(model)
    still = {id(own) for name, own in tensors.items() if id(own) in frozen and _is_same(own, start.get(name, own))}
    listed = tensors if part is None else named_tensors(part)
    return [name for name, tensor in distinct(listed).items() if id(tensor) not in still]


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    if not (_is_dense(tensor) and _is_dense(other)):
        return True
    return memory_of(tensor) == memory_of(other) or torch.equal(tensor, other.to(tensor.device))


def frozen_tensors(model: nn.Module) -> Weights:
    """The frozen parameters whose memory can be shared, by each of their names."""
    frozen = {key: own for key, own in _frozen_by_id(model).items() if _is_dense(own) and own.numel()}
    return {name: tensor for name, tensor in named_tensors(model).items() if id(tensor) in frozen} if frozen else {}


def _frozen_by_id(model: nn.Module) -> dict[int, Tensor]:
    return {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}


def snapshot(model: nn.Module, names: Collection[str] | None = None) -> Weights:
    """Copies of a model's tensors, all or the named ones. That of a frozen one takes no memory until it is changed.

    Args:
        model: It stays as it is.
        names: The tensors to copy, or None for all.
    """
    tensors = named_tensors(model)
    chosen = {name: tensors[name].detach() for name in (tensors if names is None else names)}
    return {name: cheap_copy(own, own.device) if _shares(own) else own.clone() for name, own in chosen.items()}


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights`, which may be only some of the model's, into it.

    Args:
        model: It is changed in place.
        weights: By `state_dict` name.
    """
    tensors = named_tensors(model)
    for name, value in weights.items():
        if not (_shares(value) and memory_of(value) == memory_of(tensors[name])):
            tensors[name].copy_(value)


def share_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_weights` for a new model, whose tensors may move: they join those of `weights` that are shared."""
    tensors = named_tensors(model)
    for name, value in weights.items():
        if (
            _shares(value)
            and _is_dense(own := tensors[name])
            and (own.dtype, own.device) == (value.dtype, value.device)
        ):
            own.data = cheap_copy(value, own.device)
    load_weights(model, weights)


def _shares(value: object) -> bool:
    return _is_dense(value) and is_shared(value)


def load_exactly(model: nn.Module, weights: Weights, source: str = "the run stored") -> None:
    """Load weights, which must be the model's, all of them.

    Args:
        model: A new model, whose tensors may move.
        weights: By `state_dict` name.
        source: Completes "The model is not the one that" in the error.
    """
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer) and name in weights:
            tensor.materialize(weights[name].shape)
    shapes, stored = (
        {name: tuple(value.shape) for name, value in side.items()} for side in (named_tensors(model), weights)
    )
    for name in {**stored, **shapes}:
        if shapes.get(name) != stored.get(name):
            raise ConfigError(
                f"The model is not the one that {source}: '{name}' is {shapes.get(name, 'absent')} here and "
                f"{stored.get(name, 'absent')} there. Register, or pass, the model that the run used."
            )
    share_weights(model, weights)


def to_vector(tensors: Mapping[str, Tensor]) -> Tensor:
    """All values in one flat tensor, in the names' order.

    Args:
        tensors: All on one device.
    """
    return torch.cat([tensor.reshape(-1) for tensor in tensors.values()])


def from_vector(vector: Tensor, like: Mapping[str, Tensor]) -> Weights:
    """Undo `to_vector`, into new tensors with the names, shapes and types of `like`.

    Args:
        vector: As many values as `like` has.
        like: Only its names, shapes, types and devices are used.
    """
    pieces = vector.split([tensor.numel() for tensor in like.values()])
    return {
        name: piece.reshape(old.shape).to(old, copy=True)
        for (name, old), piece in zip(like.items(), pieces, strict=True)
    }


def moved(start: Mapping[str, Tensor], update: Mapping[str, Tensor]) -> Weights:
    """start + update. Floating tensors keep the update's precision; integers and booleans keep their own type.

    Args:
        start: The weights before the change.
        update: The changes. Only its names are in the result.
    """
    weights = {}
    for name, change in update.items():
        old = start[name].to(change.device)
        if old.is_floating_point() or old.is_complex():
            weights[name] = old + change
        else:
            weights[name] = (old.long() + change.round().long()).to(old.dtype)
    return weights


def structure(model: nn.Module) -> list[object]:
    """What a server may change in a model beside its weights: its parts, and settings such as a dropout's rate."""
    tensors = [(name, value.shape, value.dtype, value.requires_grad) for name, value in named_tensors(model).items()]
    settings = [
        (name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name != "training"
    ]
    return [*tensors, *settings, *map(type, model.modules())]


def has_batch_norm(model: nn.Module) -> bool:
    """Whether the model has a BatchNorm layer, even a scripted one.

    Args:
        model: All its parts are looked at.
    """
    return any(
        isinstance(module, BatchNorm)
        or (isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name)
        for module in model.modules()
    )


def own_classes(model: nn.Module) -> frozenset[str]:
    """The names of its module classes that are neither torch's nor the framework's, nor set `takes_channels_last`."""
    classes = (cls for cls in set(map(type, model.modules())) if not vars(cls).get("takes_channels_last"))
    return frozenset(cls.__name__ for cls in classes if not (is_core(cls) or cls.__module__.split(".")[0] == "torch"))


def floating_type(model: nn.Module) -> torch.dtype:
    return next((parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()), torch.float32)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a parameter's changes are summed: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def difference(new: Tensor, old: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """new - old, on `new`'s device.

    Args:
        new: It is detached.
        old: On any device.
        dtype: The result's type. By default `old`'s, but at least float32.
    """
    dtype = dtype or sum_type(old.dtype)
    if new.dtype == old.dtype == dtype and new.device == old.device:
        return new.detach() - old
    return new.detach().to(dtype) - old.to(new.device, dtype)


@dataclass(frozen=True)
class Layout:
    """How a model's tensors are treated in a round. Tied tensors are listed once, under their first name.

    `parameters` and `buffers` are sent and averaged, `local` ones stay with each client, and the rest never change.
    """

    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    local: tuple[str, ...]

    @property
    def sent(self) -> tuple[str, ...]:
        return self.parameters + self.buffers

    def update(self, model: nn.Module, start: Mapping[str, Tensor]) -> Weights:
        """How far `model` has moved from `start`. Buffers go in float64, so that a small variance stays positive.

        Args:
            model: A trained copy of the global model.
            start: The global weights.
        """
        tensors = named_tensors(model)
        for name in self.sent:
            if name not in tensors or tensors[name].shape != start[name].shape:
                raise TrainingError(
                    f"The uploaded model has no '{name}' of shape {tuple(start[name].shape)}, as the global one has. "
                    "Undo the change before the upload, or in the server's decompression."
                )
        changes = {name: difference(tensors[name], start[name]) for name in self.parameters}
        for name in self.buffers:
            widest = torch.complex128 if start[name].is_complex() else torch.float64
            changes[name] = difference(tensors[name], start[name], widest)
        return changes

    @classmethod
    def of(cls, model: nn.Module, local_keys: Collection[str] = (), with_buffers: bool = True) -> "Layout":
        """The layout of a model.

        Args:
            model: Its frozen parameters are left out.
            local_keys: The tensors that stay with each client.
            with_buffers: Whether buffers are sent.
        """
        tensors = named_tensors(model)
        local_ids = {id(tensors[name]) for name in local_keys}
        # A TorchScript module's parameters are no instances of `nn.Parameter`.
        parameter_ids = set(map(id, model.parameters()))
        parameters, buffers, local = [], [], []
        # A buffer that holds infinities is a constant, such as an attention mask.
        constants = _not_finite({name: value for name, value in tensors.items() if id(value) not in parameter_ids})
        for name, tensor in distinct(tensors).items():
            is_parameter = id(tensor) in parameter_ids
            if name in constants or (is_parameter and not tensor.requires_grad):
                continue
            if id(tensor) in local_ids:
                local.append(name)
            elif is_parameter:
                parameters.append(name)
            elif with_buffers:
                buffers.append(name)
        return cls(tuple(parameters), tuple(buffers), tuple(local))


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    if all_finite(tensors.values()):
        return []
    return [name for name, tensor in tensors.items() if not torch.isfinite(tensor).all()]


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_quantized


def is_plain_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether a tensor is no more than its type, shape, values, `requires_grad` and marks such as transformers sets."""
    return _is_dense(value) and all(type(mark) in (bool, int, float, str, type(None)) for mark in vars(value).values())


def is_frozen_parameter(value: object) -> bool:
    return type(value) is nn.Parameter and not value.requires_grad


class ModelCopier:
    """Makes independent copies of a model several times faster than `copy.deepcopy`.

    The structure is pickled once, without `tensors` and `code`. A copy unpickles it around clones of the tensors.
    Within a run, the copy of a frozen parameter takes no memory until it is written to.

    Args:
        model: What to copy. Each copy has the values that its tensors have at that time.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self._parameters = model, dict(model.named_parameters())
        file = io.BytesIO()
        pickler = _HoldingPickler(file)
        try:
            pickler.dump(model)
            self._structure: bytes | None = file.getvalue()
        except (pickle.PickleError, TypeError, AttributeError, RuntimeError):
            self._structure = None
        self._held, self._holds_every_tensor = pickler.held, pickler.holds_every_tensor
        self.tensors: list[Tensor] = [value for value in self._held if isinstance(value, Tensor)]
        self.code = tuple(value for value in self._held if not isinstance(value, Tensor))

    @cached_property
    def signature(self) -> Hashable | None:
        """Equal for models that differ only in their tensors' values, and None for one that `build` cannot make."""
        if self._structure is None or not self._holds_every_tensor:
            return None
        traits = [
            (type(own), own.shape, own.dtype, own.requires_grad and own.is_leaf, vars(own)) for own in self.tensors
        ]
        return self._structure, repr(traits), self.code

    def place_of(self, parameter: str) -> int:
        return next(place for place, tensor in enumerate(self.tensors) if tensor is self._parameters[parameter])

    def build(self, device: Device, homes: Mapping[int, Tensor]) -> tuple[nn.Module, list[Tensor]]:
        """A copy, and its counterparts of `tensors`. `homes` has memory for some of them to live in, by place."""
        own = [
            _like(tensor, homes[place] if place in homes else own_copy(tensor, device))
            for place, tensor in enumerate(self.tensors)
        ]
        unpickler, tensors = _HeldUnpickler(io.BytesIO(self._structure or b"")), iter(own)
        unpickler.held = [next(tensors) if isinstance(value, Tensor) else value for value in self._held]
        return unpickler.load(), own

    def copy(
        self,
        device: Device = "cpu",
        storage: Mapping[str, Tensor] | None = None,
        copy_frozen: Callable[[Tensor, Device], Tensor] = cheap_copy,
    ) -> nn.Module:
        """An independent copy of the model.

        Args:
            device: Where the copy lies.
            storage: Tensors for some parameters to live in, by name, which already hold their values.
            copy_frozen: Copies a frozen parameter to a device.
        """
        if self._structure is None:
            frozen = [own for own in self._parameters.values() if is_frozen_parameter(own) and is_plain_tensor(own)]
            model = copy.deepcopy(self.model, {id(own): _like(own, copy_frozen(own, device)) for own in frozen})
        else:
            homes = {at: copy_frozen(own, device) for at, own in enumerate(self.tensors) if is_frozen_parameter(own)}
            model = self.build(device, homes)[0]
        if self.signature is None:
            # Tensors that are not plain, such as a subclass's, were pickled where they lay.
            model.to(device)
        for name, tensor in (storage or {}).items():
            model.get_parameter(name).data = tensor
        return model


def reduce_script(module: torch.jit.ScriptModule) -> tuple[object, ...]:
    """How a TorchScript module is pickled. `copy.deepcopy` would give it parameters that cannot train."""
    return load_script, (module.save_to_buffer(),)


def load_script(saved: bytes) -> nn.Module:
    """Named in stored runs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        return torch.jit.load(io.BytesIO(saved), map_location="cpu")


class _HoldingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.held: list[Tensor | Callable[..., object]] = []
        self.holds_every_tensor = True

    def reducer_override(self, value: object) -> Any:
        """Unlike `persistent_id`, it is never asked about numbers, texts or plain containers, nor twice."""
        if type(value) is OrderedDict or value is _held_at:
            return NotImplemented
        if isinstance(value, type | types.FunctionType) or is_plain_tensor(value):
            self.held.append(value)
            return _held_at, (len(self.held) - 1,)
        self.holds_every_tensor &= not isinstance(value, Tensor | torch.jit.ScriptModule)
        return reduce_script(value) if isinstance(value, torch.jit.ScriptModule) else NotImplemented


def _held_at(place: int) -> object:
    """Only a name in the pickle, for which `_HeldUnpickler` answers."""
    raise NotImplementedError


class _HeldUnpickler(pickle.Unpickler):
    held: list[object]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.held.__getitem__ if found is _held_at else found


def _like(original: Tensor, values: Tensor) -> Tensor:
    tensor = nn.Parameter(values, original.requires_grad) if type(original) is nn.Parameter else values
    vars(tensor).update(vars(original))
    return tensor

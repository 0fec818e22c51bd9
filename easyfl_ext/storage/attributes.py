"""Saves and restores what a client or a server sets on itself."""

import functools
import io
import pickle
import types
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from easyfl_ext.config import Settings
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.loader import Loader
from easyfl_ext.datasets.samples import Samples
from easyfl_ext.errors import StateError
from easyfl_ext.storage import values
from easyfl_ext.storage.optimizers import named_trainables, own_attributes, swap_parameters
from easyfl_ext.storage.pickling import ObjectPickler
from easyfl_ext.tasks import Objective

#: Kinds that hold no progress, so one that `__init__` rebuilds needs no saving.
_REBUILT_KINDS = (
    *(FederatedDataset, Dataset, Samples, Loader, DataLoader, Settings, Objective, torch.device, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, functools.partial),
)


class AttributeKeeper:
    """Carries the attributes of `owner` over to a later instance. Make it right after `owner`'s `__init__`.

    `managed` attributes are the framework's, and `references` are objects that a later instance will have its own of.
    """

    def __init__(self, owner: Any, label: str, managed: Collection[str], references: Mapping[str, Any]) -> None:
        self._owner, self._label = owner, label
        transient = _transient_names(type(owner))
        self._skipped = {*managed, *transient}
        self._fresh = {name: value for name, value in vars(owner).items() if name not in self._skipped}
        self.references = {"self": owner, **references}
        for name, value in self._fresh.items():
            if isinstance(value, _REBUILT_KINDS) or _has_state_dict(value):
                self.references[f"self.{name}"] = value
            if isinstance(value, nn.Module):
                self.references.update({f"self.{name}.{key}": tensor for key, tensor in value.named_parameters()})
        # A DataLoader is rebuilt, but a generator of its own must go on, or every turn would shuffle alike.
        self._loader_generators = {
            name: value.generator
            for name, value in vars(owner).items()
            if isinstance(value, DataLoader) and value.generator is not None and name not in transient
        }
        self.references.update({f"self.{name}.generator": own for name, own in self._loader_generators.items()})
        self._optimizers: list[Optimizer] = []
        self._bound_parameters: dict[str, Tensor] = {}

    def save(self, model: nn.Module | None, beside: Mapping[str, Any]) -> values.Held | None:
        """The attributes and the plain values `beside` as one blob, or None if there is nothing to keep.

        Optimisers over `model` are saved with their parameters' names.
        """
        tensors: list[Tensor] = []
        tree: dict[str, Any] = {"beside": values.encode(dict(beside), tensors)} if beside else {}
        if self._loader_generators:
            states = {name: generator.get_state() for name, generator in self._loader_generators.items()}
            tree["generators"] = values.encode(states, tensors)
        opaque: dict[str, Any] = {}
        for name, value in vars(self._owner).items():
            is_fresh = name in self._fresh and value is self._fresh[name]
            if name in self._skipped or (is_fresh and isinstance(value, _REBUILT_KINDS)):
                continue
            if is_fresh and _has_state_dict(value):
                tree.setdefault("by_state_dict", []).append(name)
                value = value.state_dict()
            mark = len(tensors)
            try:
                tree.setdefault("plain", {})[name] = values.encode(value, tensors)
            except (values.NotPlainError, RecursionError):
                del tensors[mark:]
                opaque[name] = value
        if opaque:
            tree["pickled"] = values.encode(self._pickle_all(opaque, model), tensors)
        return values.Held(tree, tensors) if tree else None

    def restore(
        self, blob: bytes | values.Held, model: nn.Module | None, device: str, may_unpickle: bool
    ) -> dict[str, Any]:
        """Set the saved attributes, with kept optimisers bound to `model`. Returns what was saved beside them."""
        tree, tensors = values.split(blob)
        saved = {name: values.decode(item, tensors, device) for name, item in tree.get("plain", {}).items()}
        if "pickled" in tree:
            if not may_unpickle:
                raise StateError(
                    f"The saved state of {self._label} holds objects of a user's own class, which are read only "
                    "when that class is registered. Register it first; on the command line, add --import FILE.py."
                )
            saved.update(self._unpickle(values.decode(tree["pickled"], tensors), model, device))
        for name, state in values.decode(tree.get("generators", {"dict": []}), tensors).items():
            if name in self._loader_generators:
                self._loader_generators[name].set_state(state)
        for name, value in saved.items():
            if name not in tree.get("by_state_dict", ()):
                self._set(name, value)
            elif self._fresh.get(name) is None:
                raise StateError(f"{self._label} saved '{name}', which its __init__ no longer builds.")
            else:
                self._fresh[name].load_state_dict(value)
        return values.decode(tree["beside"], tensors, device) if "beside" in tree else {}

    def rebind(self, model: Any) -> None:
        """Point kept optimisers at `model`, in case a hook has replaced what they were bound to, or a part of it."""
        if self._optimizers and isinstance(model, nn.Module):
            new = dict(model.named_parameters())
            swap_parameters(self._optimizers, self._bound_parameters, new)
            self._bound_parameters.update(new)

    def _set(self, name: str, value: Any) -> None:
        """Restore an attribute such that optimisers, from `__init__` or restored, still update what it holds."""
        fresh = self._fresh.get(name)
        if all(isinstance(side, Tensor) and side.requires_grad for side in (fresh, value)):
            # Any object from __init__ may hold this very tensor.
            self._fresh[name].data = value.data
            swap_parameters(self._optimizers, {name: value}, {name: self._fresh[name]})
            return
        setattr(self._owner, name, value)
        if built := [other for other in self._fresh.values() if isinstance(other, Optimizer)]:
            swap_parameters(built, named_trainables(fresh), named_trainables(value))

    def _pickle_all(self, opaque: dict[str, Any], model: nn.Module | None) -> bytes:
        """One pickle for all, so that a scheduler and its optimiser stay linked."""
        try:
            return self._pickle(opaque, model)
        except Exception as whole_error:
            culprit, error = ", ".join(opaque), whole_error
        for name, value in opaque.items():
            try:
                self._pickle(value, model)
            except Exception as own_error:
                culprit, error = name, own_error
                break
        raise StateError(
            f"The attribute '{culprit}' of {self._label} cannot be saved: {error}. "
            f"If it need not last, list it in the class: transient = ('{culprit}',)."
        )

    def _pickle(self, value: Any, model: nn.Module | None) -> bytes:
        file = io.BytesIO()
        _StatePickler(file, self.references, model).dump(value)
        return file.getvalue()

    def _unpickle(self, data: bytes, model: nn.Module | None, device: str) -> dict[str, Any]:
        unpickler = _StateUnpickler(data, self.references, model, device)
        try:
            saved: dict[str, Any] = unpickler.load()
        except Exception as error:
            raise StateError(f"The saved state of {self._label} cannot be restored: {error!r}.") from error
        self._optimizers = unpickler.optimizers
        self._bound_parameters = _parts_of(model)["parameter"]
        return saved


def _transient_names(cls: type) -> list[str]:
    listed = [vars(base).get("transient", ()) for base in cls.__mro__]
    return [name for names in listed for name in ([names] if isinstance(names, str) else names)]


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _parts_of(model: nn.Module | None) -> dict[str, dict[str, Any]]:
    if model is None:
        return {"parameter": {}, "module": {}}
    return {"parameter": dict(model.named_parameters()), "module": dict(model.named_modules())}


class _Placeholder:
    """Stands in a pickle for something that the reader supplies."""

    def __init__(self, kind: str, key: Any = None) -> None:
        self.address = (kind, key)


class _StatePickler(ObjectPickler):
    def __init__(self, file: io.BytesIO, references: Mapping[str, Any], model: nn.Module | None) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in references.items() if value is not None}
        self._parts = {
            id(part): (kind, name) for kind, parts in _parts_of(model).items() for name, part in parts.items()
        }
        self._named_copies: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Placeholder:
            return value.address
        return ("reference", self._names[id(value)]) if id(value) in self._names else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            return self._reduce_optimizer(value)
        reduced = super().reducer_override(value)
        if isinstance(value, Tensor) and not value.is_cpu and reduced is not NotImplemented:
            return to_device, (*reduced, _Placeholder("device"))
        return reduced

    def _reduce_optimizer(self, optimizer: Optimizer) -> Any:
        state = {name: self._by_name(value) for name, value in own_attributes(optimizer).items()}
        return new_optimizer, (type(optimizer), _Placeholder("optimizers")), state

    def _by_name(self, value: Any) -> Any:
        """`value` with names for the model's parts. What an optimiser shares with one that it wraps stays so."""
        if id(value) in self._parts:
            return _Placeholder(*self._parts[id(value)])
        if type(value) not in (list, dict, defaultdict, OrderedDict):
            return value
        if id(value) not in self._named_copies:
            named = value.copy()
            named.clear()
            # The original is held too, so that no other object gets its id.
            self._named_copies[id(value)] = named, value
            if isinstance(value, list):
                named.extend(map(self._by_name, value))
            else:
                named.update({self._by_name(key): self._by_name(item) for key, item in value.items()})
        return self._named_copies[id(value)][0]


def new_optimizer(cls: type[Optimizer], restored: list[Optimizer]) -> Optimizer:
    """Named in stored runs."""
    restored.append(cls.__new__(cls))
    return restored[-1]


def to_device(rebuild: Any, arguments: tuple[Any, ...], device: str) -> Tensor:
    """Named in stored runs."""
    tensor: Tensor = rebuild(*arguments)
    tensor.data = tensor.data.to(device)
    return tensor


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: Mapping[str, Any], model: nn.Module | None, device: str) -> None:
        super().__init__(io.BytesIO(data))
        self.optimizers: list[Optimizer] = []
        self._supplies: dict[str, Mapping[Any, Any]] = {
            "reference": references,
            **_parts_of(model),
            "optimizers": {None: self.optimizers},
            "device": {None: device},
        }

    def persistent_load(self, address: tuple[str, Any]) -> Any:
        kind, key = address
        if key not in self._supplies[kind]:
            raise pickle.UnpicklingError(f"it refers to the {kind} '{key}', which is no longer there")
        return self._supplies[kind][key]

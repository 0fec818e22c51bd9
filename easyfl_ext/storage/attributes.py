"""Saves and restores what a client or a server sets on itself."""

import functools
import io
import pickle
import types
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
        self._skipped = {*managed, *_transient_names(type(owner))}
        self._fresh = {name: value for name, value in vars(owner).items() if name not in self._skipped}
        self.references = {"self": owner, **references}
        for name, value in self._fresh.items():
            if isinstance(value, _REBUILT_KINDS) or _has_state_dict(value):
                self.references[f"self.{name}"] = value
            if isinstance(value, nn.Module):
                self.references.update({f"self.{name}.{key}": tensor for key, tensor in value.named_parameters()})
        self._optimizers: list[Optimizer] = []
        self._bound_model: nn.Module | None = None

    def save(self, model: nn.Module | None, beside: Mapping[str, Any]) -> bytes | None:
        """The attributes and the plain values `beside` as one blob, or None if there is nothing to keep.

        Optimisers over `model` are saved with their parameters' names.
        """
        tensors: list[Tensor] = []
        tree: dict[str, Any] = {"beside": values.encode(dict(beside), tensors)} if beside else {}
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
        return values.join(tree, tensors) if tree else None

    def restore(self, blob: bytes, model: nn.Module | None, device: str, may_unpickle: bool) -> dict[str, Any]:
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
        for name, value in saved.items():
            fresh = self._fresh.get(name)
            if name in tree.get("by_state_dict", ()):
                if fresh is None:
                    raise StateError(f"{self._label} saved '{name}', which its __init__ no longer builds.")
                fresh.load_state_dict(value)
            elif isinstance(fresh, nn.Parameter) and isinstance(value, nn.Parameter):
                # An optimiser from __init__ may hold this very parameter.
                fresh.data = value.data
            else:
                setattr(self._owner, name, value)
        return values.decode(tree["beside"], tensors, device) if "beside" in tree else {}

    def rebind(self, model: Any) -> None:
        """Point kept optimisers at `model`, if a hook has put it in place of the one that they were bound to."""
        old = self._bound_model
        if not self._optimizers or old is None or old is model or not isinstance(model, nn.Module):
            return
        new = dict(model.named_parameters())
        swaps = {id(parameter): new[name] for name, parameter in old.named_parameters() if name in new}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["params"] = [swaps.get(id(parameter), parameter) for parameter in group["params"]]
            for parameter in [parameter for parameter in optimizer.state if id(parameter) in swaps]:
                optimizer.state[swaps[id(parameter)]] = optimizer.state.pop(parameter)
        self._bound_model = model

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
        self._optimizers, self._bound_model = unpickler.optimizers, model
        return saved


def _transient_names(cls: type) -> list[str]:
    listed = [vars(base).get("transient", ()) for base in cls.__mro__]
    return [name for names in listed for name in ([names] if isinstance(names, str) else names)]


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class _Placeholder:
    """Stands in a pickle for something that the reader supplies."""

    def __init__(self, kind: str, key: Any = None) -> None:
        self.address = (kind, key)


class _StatePickler(ObjectPickler):
    def __init__(self, file: io.BytesIO, references: Mapping[str, Any], model: nn.Module | None) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in references.items() if value is not None}
        self._parameters = {id(value): name for name, value in model.named_parameters()} if model is not None else {}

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
        def by_name(parameter: Any) -> Any:
            name = self._parameters.get(id(parameter))
            return parameter if name is None else _Placeholder("parameter", name)

        state = dict(optimizer.__getstate__())
        groups = [{**group, "params": list(map(by_name, group["params"]))} for group in optimizer.param_groups]
        state["param_groups"], state["state"] = groups, optimizer.state.copy()
        state["state"].clear()
        state["state"].update({by_name(parameter): kept for parameter, kept in optimizer.state.items()})
        return new_optimizer, (type(optimizer), _Placeholder("optimizers")), state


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
            "parameter": dict(model.named_parameters()) if model is not None else {},
            "optimizers": {None: self.optimizers},
            "device": {None: device},
        }

    def persistent_load(self, address: tuple[str, Any]) -> Any:
        kind, key = address
        if key not in self._supplies[kind]:
            raise pickle.UnpicklingError(f"it refers to the {kind} '{key}', which is no longer there")
        return self._supplies[kind][key]

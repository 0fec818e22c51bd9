"""Saves and restores what a client or a server sets on itself."""

import functools
import io
import logging
import pickle
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping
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
from easyfl_ext.inspection import is_built_in
from easyfl_ext.storage import functions, sharing, values
from easyfl_ext.storage.optimizers import named_trainables, own_attributes, swap_parameters
from easyfl_ext.storage.pickling import ObjectPickler, ObjectUnpickler
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.scope import current_turn
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenReference, FrozenWeights

logger = logging.getLogger(__name__)
#: Before a name, it marks the state of what `__init__` put there, once the object goes by another name alone.
_FORMER = "former "
#: Kinds that hold no progress, so one that `__init__` rebuilds needs no saving.
_REBUILT_KINDS = (
    *(FederatedDataset, Dataset, Samples, Loader, DataLoader, Settings, Objective, torch.device, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, functools.partial),
)


class AttributeKeeper:
    """Carries the attributes of `owner` over to a later instance. Make it right after `owner`'s `__init__`.

    `managed` attributes are the framework's, and `references` are objects that a later instance will have its own of.
    So it will of the `frozen` weights, which are saved by name wherever they stand.
    """

    def __init__(
        self,
        owner: object,
        label: str,
        managed: Collection[str],
        references: Mapping[str, object],
        frozen: FrozenWeights | None = None,
    ) -> None:
        self._owner, self._label, self._frozen = owner, label, frozen or FrozenWeights()
        transient = _transient_names(type(owner))
        self._skipped = {*managed, *transient}
        self._fresh = {name: value for name, value in vars(owner).items() if name not in self._skipped}
        self.references = {"self": owner, **references}
        #: What is restored in place, each with the names by which a pickle may refer to it or to a part of it.
        self._refilled = {name: _named_parts(name, value) for name, value in self._held_in_place().items()}
        for name, value in self._fresh.items():
            if isinstance(value, _REBUILT_KINDS):
                self.references[f"self.{name}"] = value
            self.references.update(self._refilled.get(name, ()))
        # A DataLoader is rebuilt, but a generator of its own must go on, or every turn would shuffle alike.
        self._loader_generators = {
            name: value.generator
            for name, value in vars(owner).items()
            if isinstance(value, DataLoader) and value.generator is not None and name not in transient
        }
        self.references.update({f"self.{name}.generator": own for name, own in self._loader_generators.items()})
        self._optimizers: list[Optimizer] = []
        self._bound_parameters: dict[str, Tensor] = {}
        self._warned: set[str] = set()

    def save(self, model: nn.Module | None, beside: Mapping[str, object]) -> values.Held | None:
        """The attributes and the plain values `beside` as one blob, or None if there is nothing to keep.

        Optimisers over `model` are saved with their parameters' names.
        """
        tensors: list[Tensor] = []
        tree: Tree = {"beside": values.encode(dict(beside), tensors)} if beside else {}
        if self._loader_generators:
            states = {name: generator.get_state() for name, generator in self._loader_generators.items()}
            tree["generators"] = values.encode(states, tensors)
        kept: Tree = {}
        for name, value in vars(self._owner).items():
            is_fresh = name in self._fresh and value is self._fresh[name]
            if name in self._skipped or (is_fresh and isinstance(value, _REBUILT_KINDS)):
                continue
            if is_fresh and name in self._refilled:
                tree.setdefault("by_state_dict", []).append(name)
                value = sharing.state_of(value)
            elif name in self._refilled:
                tree.setdefault("replaced", []).append(name)
            kept[name] = value
        if kept:
            self._write(kept, tree, tensors, model)
            for place, tensor in enumerate(tensors if self._frozen.initial else ()):
                if recipe := self._recipe_of(tensor):
                    tree.setdefault("frozen", []).append([place, *recipe.digests])
                    tensors[place] = torch.empty(0)
        return values.Held(tree, tensors) if tree else None

    def restore(self, blob: bytes | values.Held, model: nn.Module | None, device: str, may_unpickle: bool) -> Tree:
        """Set the saved attributes, with kept optimisers bound to `model`. Returns what was saved beside them."""
        tree, tensors = values.split(blob)
        for place, digest in tree.get("frozen", ()):
            tensors[place] = self._frozen.build(FrozenReference((digest,)))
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
                self._set(name, value, name in tree.get("replaced", ()))
            elif (fresh := self._fresh.get(name.removeprefix(_FORMER))) is None:
                raise StateError(f"{self._label} saved '{name}', which its __init__ no longer builds.")
            else:
                sharing.refill(fresh, value)
        return values.decode(tree["beside"], tensors, device) if "beside" in tree else {}

    def rebind(self, model: nn.Module) -> None:
        """Point kept optimisers at `model`, in case a hook has replaced what they were bound to, or a part of it."""
        if self._optimizers and isinstance(model, nn.Module):
            new = dict(model.named_parameters())
            swap_parameters(self._optimizers, self._bound_parameters, new)
            self._bound_parameters.update(new)

    def _recipe_of(self, tensor: Tensor) -> FrozenReference | None:
        """Only a user's class copies frozen weights, as by `deepcopy`. Shifted ones are not kept for ever."""
        recipe = self._frozen.recipe_of(tensor, compares=not is_built_in(type(self._owner)))
        return None if recipe is None or recipe.factors else recipe

    def _held_in_place(self) -> Tree:
        """What `__init__` has built that has a state, and that other objects from `__init__` may hold too."""
        found = {name: value for name, value in self._fresh.items() if _has_state_dict(value) or _is_trainable(value)}
        mutable = {name: value for name, value in self._fresh.items() if sharing.can_refill(value)}
        if mutable and not is_built_in(type(self._owner)):
            given = set(map(id, self.references.values()))
            holders = [
                value
                for name, value in self._fresh.items()
                if id(value) not in given and (name in found or isinstance(value, _REBUILT_KINDS))
            ]
            held = {id(item) for holder in holders for item in sharing.held_directly(holder)}
            found |= {name: value for name, value in mutable.items() if id(value) in held}
        return found

    def _write(self, kept: Tree, tree: Tree, tensors: list[Tensor], model: nn.Module | None) -> None:
        """Plain values as they are, and in one pickle the rest, with whatever shares an object with another name."""
        plain, mark = {}, len(tensors)
        for name, value in kept.items():
            start = len(tensors)
            try:
                plain[name] = values.encode(value, tensors)
            except (values.NotPlainError, RecursionError):
                del tensors[start:]
        # Built-in classes share nothing that matters, and their states must load without a pickle.
        holders = {} if is_built_in(type(self._owner)) else sharing.holders_by_id({name: kept[name] for name in plain})
        referred = set(map(id, self.references.values())) if holders else ()
        shared = {name for key, names in holders.items() if len(names) > 1 or key in referred for name in names}
        opaque = {name: value for name, value in kept.items() if name not in plain or name in shared}
        while opaque:
            pickled, met = self._pickle_all(opaque, model)
            linked = {name: kept[name] for key in holders.keys() & met for name in holders[key]}
            linked |= self._former_states(met, opaque)
            if linked.keys() <= opaque.keys():
                break
            opaque |= dict(sorted(linked.items()))
        if not opaque.keys().isdisjoint(plain):
            del tensors[mark:]
            plain = {name: values.encode(kept[name], tensors) for name in plain if name not in opaque}
        tree["plain"] = plain
        if former := [name for name in opaque if name not in kept]:
            tree.setdefault("by_state_dict", []).extend(former)
        if opaque:
            tree["pickled"] = values.encode(pickled, tensors)

    def _former_states(self, met: set[int], known: Collection[str]) -> Tree:
        """The states of objects from `__init__` that have lost their first name, and that a pickle still refers to."""
        return {
            _FORMER + name: sharing.state_of(self._fresh[name])
            for name, parts in self._refilled.items()
            if vars(self._owner).get(name) is not self._fresh[name]
            and _FORMER + name not in known
            and not met.isdisjoint(map(id, parts.values()))
        }

    def _set(self, name: str, value: Any, is_replaced: bool) -> None:
        """Restore an attribute such that optimisers, from `__init__` or restored, still update what it holds."""
        fresh = self._fresh.get(name)
        if any(value is self._fresh[other] for other in self._refilled):
            # It was only renamed, and whatever holds it should go on doing so.
            setattr(self._owner, name, value)
            return
        if not is_replaced and all(isinstance(side, Tensor) and side.requires_grad for side in (fresh, value)):
            # Any object from __init__ may hold this very tensor.
            self._fresh[name].data = value.data
            swap_parameters(self._optimizers, {name: value}, {name: self._fresh[name]})
            return
        setattr(self._owner, name, value)
        if built := [other for other in self._fresh.values() if isinstance(other, Optimizer)]:
            swap_parameters(built, named_trainables(fresh), named_trainables(value))

    def _pickle_all(self, opaque: Tree, model: nn.Module | None) -> tuple[bytes, set[int]]:
        """One pickle for all, so that a scheduler and its optimiser stay linked, and the ids of what it has met."""
        try:
            pickler = self._pickle(opaque, model)
        except Exception as whole_error:
            culprit, error = ", ".join(opaque), whole_error
        else:
            if pickler.frozen_globals:
                self._warn_of_frozen_globals(opaque, model)
            return pickler.file.getvalue(), pickler.met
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

    def _pickle(self, value: object, model: nn.Module | None) -> "_StatePickler":
        pickler = _StatePickler(self.references, model, self._recipe_of)
        pickler.dump(value)
        return pickler

    def _warn_of_frozen_globals(self, opaque: Tree, model: nn.Module | None) -> None:
        for name, value in opaque.items():
            if name not in self._warned and (frozen := self._pickle(value, model).frozen_globals):
                self._warned.add(name)
                scope, cls = current_turn.get(), type(self._owner).__name__
                # A turn's warnings are logged once a run.
                (logger.warning if scope is None else scope.warnings.append)(
                    f"The function in {cls}.{name} is saved with a copy of the global {', '.join(sorted(frozen))}, "
                    f"so once restored it sees no later change. Define it in the file of {cls}, or in a module."
                )

    def _unpickle(self, data: bytes, model: nn.Module | None, device: str) -> Tree:
        unpickler = _StateUnpickler(data, self._frozen, self.references, model, device)
        try:
            saved: Tree = unpickler.load()
        except Exception as error:
            raise StateError(f"The saved state of {self._label} cannot be restored: {error!r}.") from error
        self._optimizers = unpickler.optimizers
        self._bound_parameters = _parts_of(model)["parameter"]
        return saved


def _transient_names(cls: type) -> list[str]:
    listed = [vars(base).get("transient", ()) for base in cls.__mro__]
    return [name for names in listed for name in ([names] if isinstance(names, str) else names)]


def _has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_trainable(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _named_parts(name: str, value: object) -> Tree:
    prefix = f"self.{name}"
    if not isinstance(value, nn.Module):
        return {prefix: value}
    return dict([*value.named_modules(prefix=prefix), *value.named_parameters(prefix), *value.named_buffers(prefix)])


def _parts_of(model: nn.Module | None) -> dict[str, Tree]:
    if model is None:
        return {"parameter": {}, "module": {}}
    return {"parameter": dict(model.named_parameters()), "module": dict(model.named_modules())}


class _Placeholder:
    """Stands in a pickle for something that the reader supplies."""

    def __init__(self, kind: str, key: str | None = None) -> None:
        self.address = (kind, key)


class _StatePickler(ObjectPickler):
    def __init__(
        self, references: Tree, model: nn.Module | None, recipe_of: Callable[[Tensor], FrozenReference | None]
    ) -> None:
        self.file, self._recipe_of = io.BytesIO(), recipe_of
        super().__init__(self.file)
        self.met: set[int] = set()
        self.frozen_globals: set[str] = set()
        self._owner = references["self"]
        self._names = {id(value): name for name, value in references.items() if value is not None}
        self._parts = {
            id(part): (kind, name) for kind, parts in _parts_of(model).items() for name, part in parts.items()
        }
        self._named_copies: dict[int, tuple[object, object]] = {}

    def recipe_of(self, tensor: Tensor) -> FrozenReference | None:
        return self._recipe_of(tensor)

    def persistent_id(self, value: object) -> object:
        if type(value) is _Placeholder:
            return value.address
        self.met.add(id(value))
        return ("reference", self._names[id(value)]) if id(value) in self._names else None

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Optimizer):
            return self._reduce_optimizer(value)
        if isinstance(value, types.CellType):
            return functions.reduce_cell(value)
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            if live := functions.reduce_function(value, self._owner):
                return live
            self.frozen_globals.update(functions.variables_read(value))
        if isinstance(value, Tensor) and not value.is_cpu and reduced is not NotImplemented:
            return to_device, (*reduced, _Placeholder("device"))
        return reduced

    def _reduce_optimizer(self, optimizer: Optimizer) -> object:
        state = {name: self._by_name(value) for name, value in own_attributes(optimizer).items()}
        return new_optimizer, (type(optimizer), _Placeholder("optimizers")), state

    def _by_name(self, value: Any) -> object:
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


def to_device(rebuild: Callable[..., Tensor], arguments: tuple[object, ...], device: str) -> Tensor:
    """Named in stored runs."""
    tensor: Tensor = rebuild(*arguments)
    tensor.data = tensor.data.to(device)
    return tensor


class _StateUnpickler(ObjectUnpickler):
    def __init__(
        self, data: bytes, frozen: FrozenWeights, references: Tree, model: nn.Module | None, device: str
    ) -> None:
        super().__init__(data, frozen)
        self.optimizers: list[Optimizer] = []
        self._supplies: dict[str, Mapping[Any, object]] = {
            "reference": references,
            **_parts_of(model),
            "optimizers": {None: self.optimizers},
            "device": {None: device},
        }

    def persistent_load(self, address: tuple[str, str | None]) -> object:
        kind, key = address
        if key not in self._supplies[kind]:
            raise pickle.UnpicklingError(f"it refers to the {kind} '{key}', which is no longer there")
        return self._supplies[kind][key]

"""Models that a worker keeps from turn to turn and refills in place, with nothing of the last client left in them."""

import gc
import itertools
import operator
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from easyfl_ext.inspection import is_core
from easyfl_ext.torch_internals import (
    address_of,
    foreach_copy_,
    hooks_and_shape,
    is_shared,
    lazy_clone,
    storage_id,
    storage_use_count,
)
from easyfl_ext.training.fast.state_watcher import StateWatcher
from easyfl_ext.weights.copy_on_write import shared_copy
from easyfl_ext.weights.named import ModelCopier, Weights, is_frozen_parameter, named_tensors

_REQUIRES_GRAD, _TRAINING = operator.attrgetter("requires_grad"), operator.attrgetter("training")
_TAME = ("torch.nn.modules.", "collections", "builtins", "copyreg")
_serials = itertools.count()


class Blueprint:
    """A pass's global model, as the source that kept models are filled from. Its tensors are on `device`.

    Frozen parameters are shared by copy-on-write, so a client that writes to one gets its own. Where they equal
    those of the `earlier` blueprint they stay the same memory, and so do the graphs that read them.
    """

    def __init__(self, copier: ModelCopier, device: str, shares: bool, earlier: "Blueprint | None" = None) -> None:
        self.copier, self.device = copier, device
        self.tensors = [tensor.detach() for tensor in copier.tensors]
        self.frozen = [place for place, tensor in enumerate(copier.tensors) if shares and is_frozen_parameter(tensor)]
        for place in self.frozen:
            self.tensors[place] = _shareable(self.tensors[place], earlier.tensors[place] if earlier else None)


def _shareable(tensor: Tensor, earlier: Tensor | None) -> Tensor:
    if earlier is not None and (address_of(earlier) == address_of(tensor) or torch.equal(earlier, tensor)):
        return earlier
    return shared_copy(tensor)


class KeptModel:
    """Call `refill` before each use.

    `storage` has tensors for some parameters to live in, by name. `is_checked` where a client may hold on to it.
    """

    def __init__(self, blueprint: Blueprint, storage: Mapping[str, Tensor] | None, is_checked: bool) -> None:
        copier, self._is_checked = blueprint.copier, is_checked
        # Self-contained clients, and torch's layers and ours, change values and flags alone, which saves looking.
        is_tame = all(is_core(code) or code.__module__.startswith(_TAME) for code in copier.code)
        self._may_change = is_checked or not is_tame
        homes = {place: lazy_clone(blueprint.tensors[place]) for place in blueprint.frozen}
        homes |= {copier.place_of(name): tensor for name, tensor in (storage or {}).items()}
        self.model, self._tensors = copier.build(blueprint.device, homes)
        # On a GPU this lets recurrent layers lay out their weights.
        self.model.to(blueprint.device)
        #: Changes whenever a tensor moves, which ends the graphs that were captured on it.
        self.serial = next(_serials)
        self.modules, self.parameters = list(self.model.modules()), list(self.model.parameters())
        self.named: Weights = named_tensors(self.model)
        #: The classes and functions that the model runs.
        self.code = copier.code
        has_hidden_draws = any(isinstance(module, nn.RNNBase) and module.dropout for module in self.modules)
        self.replay_obstacle = "a recurrent layer's dropout has a random state of its own" if has_hidden_draws else None
        self._shared = list(blueprint.frozen)
        self._first_flags, self._types = self.flags(), list(map(type, self.modules))
        self._watch = StateWatcher([self.model, *map(vars, self._tensors)])
        self._note_tensors()
        self._fill(blueprint)

    @property
    def blind_spot(self) -> str | None:
        """The type of something in the model that could carry one client's doings to the next."""
        return self._watch.blind_spot

    def flags(self) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """Each module's `training` and each tensor's `requires_grad`."""
        return tuple(map(_TRAINING, self.modules)), tuple(map(_REQUIRES_GRAD, self._tensors))

    def shared_addresses(self) -> tuple[int, ...]:
        return tuple(address_of(self._tensors[place]) for place in self._shared)

    def has_written_frozen(self) -> bool:
        return not all(is_shared(self._tensors[place]) for place in self._shared)

    def is_intact(self) -> bool:
        """Whether nothing but values and flags has changed since `refill`."""
        return not (self._may_change and self._watch.has_changed()) and self.has_its_tensors()

    def refill(self, blueprint: Blueprint) -> bool:
        """Make it a copy of the blueprint's model. Returns False if it must be given up for a new one."""
        if self._is_checked and not self._is_unheld(1):
            return False
        if self._may_change and self._watch.has_changed():
            self._watch.restore()
        if not self.has_its_tensors() or (self._is_checked and not self._is_unheld(None)):
            return False
        if not self._share_frozen(blueprint):
            return False
        if self.flags() != self._first_flags:
            for module, training in zip(self.modules, self._first_flags[0], strict=True):
                vars(module)["training"] = training
            for tensor, requires_grad in zip(self._tensors, self._first_flags[1], strict=True):
                tensor.requires_grad_(requires_grad)
        for parameter in self.parameters:
            parameter.grad = None
        self._fill(blueprint)
        return True

    @torch.no_grad()
    def _fill(self, blueprint: Blueprint) -> None:
        for own, places in self._by_type:
            foreach_copy_(own, [blueprint.tensors[place] for place in places])

    def note_holders(self) -> None:
        """Count who refers to its parts. Call it once the worker has all its references, before the first use."""
        self._holders = self._count_holders(None)

    def _note_tensors(self) -> None:
        by_type: dict[torch.dtype, list[int]] = {}
        for place in sorted(set(range(len(self._tensors))) - set(self._shared)):
            by_type.setdefault(self._tensors[place].dtype, []).append(place)
        self._by_type = [([self._tensors[place] for place in places], places) for places in by_type.values()]
        self._own = [tensor for own, _ in self._by_type for tensor in own]
        self._addresses, self._traits = list(map(address_of, self._own)), list(map(hooks_and_shape, self._tensors))
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._storage_ids = list(map(storage_id, self._storages))
        self._parts = [*self.modules, *self._tensors]

    def has_its_tensors(self) -> bool:
        return not self._may_change or (
            list(map(address_of, self._own)) == self._addresses
            and list(map(hooks_and_shape, self._tensors)) == self._traits
            and list(map(type, self.modules)) == self._types
        )

    def _share_frozen(self, blueprint: Blueprint) -> bool:
        """A frozen tensor that was written to is this model's own from then on, and is refilled like any other."""
        written = [place for place in self._shared if not is_shared(self._tensors[place])]
        if written:
            self._shared = [place for place in self._shared if place not in written]
            self.serial = next(_serials)
            self._note_tensors()
            self.note_holders()
        return self.shared_addresses() == tuple(address_of(blueprint.tensors[place]) for place in self._shared)

    def _is_unheld(self, parts: int | None) -> bool:
        """Whether the user's code has let go of the first `parts`. What it keeps must keep that round's weights."""
        if self._is_held(parts):
            # A client that refers to itself lasts until a collection.
            gc.collect(1)
            return not self._is_held(parts)
        return True

    def _is_held(self, parts: int | None) -> bool:
        return any(map(operator.gt, self._count_holders(parts), self._holders))

    def _count_holders(self, parts: int | None) -> Sequence[int]:
        counts = list(map(sys.getrefcount, self._parts[:parts]))
        return counts if parts else [*counts, *map(storage_use_count, self._storage_ids)]

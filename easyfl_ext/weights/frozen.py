"""Frozen weights are held once a process. Messages, saved states and checkpoints name them by their digests."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from easyfl_ext.errors import ConfigError, StateError, TrainingError
from easyfl_ext.figures.ledger import all_finite
from easyfl_ext.torch_internals import address_of, is_shared
from easyfl_ext.types import Device, Tree
from easyfl_ext.weights.copy_on_write import (
    actual_device,
    cheap_copy,
    memory_of,
    own_copy,
    raw_bytes,
    shared_copy,
)
from easyfl_ext.weights.named import Weights, distinct, frozen_tensors, sum_type

_CPU = torch.device("cpu")


class FrozenReference(NamedTuple):
    """A frozen weight as the digest of an initial one, followed by those of the `factors` that have shifted it."""

    digests: tuple[str, ...]
    #: Left, right, left, right and so on.
    factors: tuple[Tensor, ...] = ()


#: Weights with their recipes, by those recipes' digests and by device.
_Held = dict[tuple[tuple[str, ...], torch.device], tuple[FrozenReference, Tensor]]


def digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)} ".encode())
    digest.update(raw_bytes(tensor))
    return digest.hexdigest()[:32]


@torch.no_grad()
def shifted(weight: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """The weight plus each left @ right in turn. A matrix product would round by the device and the threads."""
    for left, right in zip(factors[::2], factors[1::2], strict=True):
        total = weight.new_zeros(weight.shape, dtype=left.dtype)
        term = torch.empty_like(total)
        for column, row in zip(left.to(weight.device).T, right.to(weight.device), strict=True):
            total += torch.outer(column, row, out=term)
        weight = total.add_(weight).to(weight.dtype)
    return weight


class FrozenWeights:
    """The weights that a run's initial model has frozen, and the latest shifted form of each.

    Models share their memory by copy-on-write, so a tensor that still lies at the same address has the same values.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        """Give it the model as it was built."""
        #: The digest of each of the initial model's frozen weights, by name.
        self.initial: dict[str, str] = {}
        self._held: _Held = {}
        self._by_memory: dict[tuple[object, ...], tuple[FrozenReference, Tensor]] = {}
        self._by_kind: dict[tuple[object, ...], list[tuple[FrozenReference, Tensor]]] = {}
        if model is not None:
            self.take(frozen_tensors(model))
        self._as_built = dict(self.initial)
        source = getattr(model, "pretrained", None)
        #: The name, revision and digest of a model that says where its frozen weights come from.
        self.pretrained: Tree | None = None
        if isinstance(source, Mapping) and {"name", "revision"} <= source.keys():
            for name in source.get("stored", ()):
                self._as_built.pop(name, None)
            self.pretrained = {"name": str(source["name"]), "revision": source["revision"], "digest": self._digest()}

    def take(self, tensors: Weights) -> None:
        """Make these the initial weights. Each of them shares this object's memory from now on."""
        held: _Held = {}
        digests = {}
        for tensor in distinct(tensors).values():
            known = self.recipe_of(tensor)
            digest = digests[id(tensor)] = known.digests[0] if known and not known.factors else digest_of(tensor)
            key = (digest,), _CPU
            if key not in held:
                held[key] = self._held.get(key) or (FrozenReference((digest,)), shared_copy(tensor, _CPU))
            if tensor.is_cpu and memory_of(tensor) != memory_of(held[key][1]):
                tensor.data = shared_copy(held[key][1])
        self.initial = {name: digests[id(tensor)] for name, tensor in tensors.items()}
        self._hold(held)

    def require(self, pretrained: Tree | None) -> None:
        """Refuse a model that was not built with the weights that a run has recorded in place of storing them."""
        if pretrained and pretrained["digest"] != self._digest():
            now = f", and this is {_described(self.pretrained)}" if self.pretrained else ""
            raise ConfigError(
                f"The model's frozen weights are not the run's. It began from {_described(pretrained)}{now}. "
                "The run does not store them, so restore that model."
            )
        self.pretrained = pretrained

    def to_store(self, digests: Iterable[str]) -> set[str]:
        """Those of `digests` that building the model is not known to give again."""
        return set(digests).difference(self._as_built.values() if self.pretrained else ())

    def __contains__(self, digest: str) -> bool:
        return ((digest,), _CPU) in self._held

    def recipe_of(self, tensor: Tensor, compares: bool = True) -> FrozenReference | None:
        """How to build `tensor`, if it shares a held weight's memory or, with `compares`, equals one bit for bit."""
        if not self._held or tensor.layout is not torch.strided:
            return None
        found = self._by_memory.get(memory_of(tensor)) if is_shared(tensor) else None
        # Should torch have moved the held one for a mere read, its old address proves nothing.
        if found and address_of(found[1]) == address_of(tensor):
            return found[0]
        alike = self._by_kind.get(_kind_of(tensor), ()) if compares else ()
        return next((recipe for recipe, held in alike if torch.equal(_bits(held), _bits(tensor))), None)

    def recipes_of(self, model: nn.Module) -> dict[str, FrozenReference]:
        """By name, for the model's frozen weights that have one."""
        tensors = frozen_tensors(model) if self._held else {}
        return {name: recipe for name, tensor in tensors.items() if (recipe := self.recipe_of(tensor))}

    def build(self, recipe: FrozenReference, device: Device = _CPU) -> Tensor:
        """The weight, in shared memory. Of its shifts, only those that are new to this process are computed."""
        digests, device = recipe.digests, actual_device(device)
        if (digests, device) not in self._held:
            if digests[0] not in self:
                raise StateError(
                    "The model here lacks one of the run's frozen weights. They are not sent, so every process must "
                    "build the same ones: from the run's seed, or from the same file."
                )
            earlier = [(digests[:end], device) for end in range(1, len(digests), 2)]
            earlier = [key for key in earlier if key in self._held]
            before, start = self._held[earlier[-1] if earlier else (digests[:1], _CPU)]
            # They may lie in a message.
            new = tuple(own_copy(factor, _CPU) for factor in recipe.factors[len(before.factors) :])
            made = FrozenReference(digests, before.factors + new), shifted(start.to(device), new)
            outdated = [key for key in earlier if len(key[0]) > 1]
            self._hold(
                {key: held for key, held in self._held.items() if key not in outdated} | {(digests, device): made}
            )
        return shared_copy(self._held[digests, device][1])

    def placed(self, tensor: Tensor, device: Device) -> Tensor:
        """A copy of a frozen weight on any device, where a held one takes memory only once."""
        recipe = self.recipe_of(tensor) if tensor.device != actual_device(device) else None
        return self.build(recipe, device) if recipe else cheap_copy(tensor, device)

    def shift(self, weight: Tensor, left: Tensor, right: Tensor) -> int:
        """weight += left @ right, in a way that its recipe follows. Returns the size of the factors."""
        if not (left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0] and weight.is_floating_point()) or (
            weight.shape != (left.shape[0], right.shape[1])
        ):
            raise TrainingError(
                f"shift_frozen needs a floating weight of the shape of left @ right, and got a weight of "
                f"{tuple(weight.shape)}, left of {tuple(left.shape)} and right of {tuple(right.shape)}."
            )
        factors = tuple(own_copy(factor, _CPU).to(sum_type(weight.dtype)) for factor in (left, right))
        if not all_finite(factors):
            raise TrainingError("shift_frozen got NaN or infinity. Try a lower learning rate (client.optimizer.lr).")
        old = self.recipe_of(weight)
        if old and _size(old.factors + factors) < weight.nbytes:
            recipe = FrozenReference((*old.digests, *map(digest_of, factors)), old.factors + factors)
            weight.data = self.build(recipe, weight.device)
        else:
            # From here on the weight is smaller than its history.
            weight.data = shifted(weight, factors)
            if old and old.factors:
                self._hold({key: held for key, held in self._held.items() if key[0] != old.digests})
        return _size(factors)

    def restore(self, initial: Mapping[str, str], read: Callable[[str], Tensor]) -> None:
        """Make a stored run's the initial weights. `read` gives the ones that building the model has not."""
        pieces = {digest: self._piece(digest) if digest in self else read(digest) for digest in set(initial.values())}
        self._start_from(initial, pieces)

    def __getstate__(self) -> tuple[dict[str, str], Weights]:
        return self.initial, {digest: self._piece(digest) for digest in self.initial.values()}

    def __setstate__(self, state: tuple[dict[str, str], Weights]) -> None:
        self._as_built, self.pretrained = {}, None
        self._start_from(*state)

    def _start_from(self, initial: Mapping[str, str], pieces: Weights) -> None:
        self.initial = dict(initial)
        self._hold(
            {((digest,), _CPU): (FrozenReference((digest,)), shared_copy(piece)) for digest, piece in pieces.items()}
        )

    def _piece(self, digest: str) -> Tensor:
        return self.build(FrozenReference((digest,)))

    def _hold(self, held: _Held) -> None:
        self._held, self._by_kind = held, {}
        self._by_memory = {memory_of(tensor): (recipe, tensor) for recipe, tensor in held.values()}
        for recipe, tensor in held.values():
            self._by_kind.setdefault(_kind_of(tensor), []).append((recipe, tensor))

    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(self._as_built, sort_keys=True).encode()).hexdigest()


@dataclass
class ShiftLog:
    """Counts what clients must download of a server's shifts: those that they missed, or the weight if smaller."""

    #: For each shift, the weight's name, the size of the factors and that of the weight.
    shifts: list[tuple[str, int, int]] = field(default_factory=list)
    #: How many of them each client has had.
    received: dict[str, int] = field(default_factory=dict)

    def deliver(self, cids: Iterable[str]) -> int:
        """The bytes that bring these clients up to date."""
        total = 0
        for cid in cids if self.shifts else ():
            missed: dict[str, int] = {}
            for name, factors, whole in self.shifts[self.received.get(cid, 0) :]:
                missed[name] = min(missed.get(name, 0) + factors, whole)
            total += sum(missed.values())
            self.received[cid] = len(self.shifts)
        return total


def _described(pretrained: Tree) -> str:
    revision = f" at revision {pretrained['revision']}" if pretrained["revision"] else ""
    return f"{pretrained['name']}{revision} (digest {pretrained['digest'][:12]})"


def _kind_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _bits(tensor: Tensor) -> Tensor:
    """As numbers, -0 would equal 0, and NaN would not equal itself."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.itemsize, torch.int32))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

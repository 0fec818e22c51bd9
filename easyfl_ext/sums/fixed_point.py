"""Named values as whole numbers, whose sums are exact in any order and can be taken under masks."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.errors import TrainingError
from easyfl_ext.messages import MessageError

Path = tuple[str | int, ...]
#: Most values take 8 bytes. Those in float64, such as figures and buffers, are few and of any size, and take 48.
NARROW_BYTES, NARROW_FRACTION, WIDE_BYTES, WIDE_FRACTION = 8, 32, 48, 160
#: At most, a vector is this many times as large as its values.
GROWTH = WIDE_BYTES // 8
#: By kind, the bytes and the fractional bits of a number. `exact` values are fractions.
_FORMS = {
    "int64": (NARROW_BYTES, 0),
    **dict.fromkeys(("float32", "complex64"), (NARROW_BYTES, NARROW_FRACTION)),
    **dict.fromkeys(("float64", "complex128", "exact"), (WIDE_BYTES, WIDE_FRACTION)),
}
#: Every vector begins with this many zeros, which show whether the masks have cancelled.
_ZEROS, _CHUNK = 2, 2**17


class OutOfRange(TrainingError):
    """A value cannot be summed without the sum wrapping round."""


class Slot(NamedTuple):
    """A place in a sum."""

    path: Path
    kind: str
    shape: tuple[int, ...]

    @property
    def numbers(self) -> int:
        return math.prod(self.shape) * (2 if self.kind.startswith("complex") else 1)

    @property
    def is_wide(self) -> bool:
        return _FORMS[self.kind][0] == WIDE_BYTES

    @property
    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@lru_cache(2**16)
def slot_of(text: str) -> Slot:
    """Undo `Slot.text`, or raise a `MessageError`."""
    try:
        path, kind, shape = json.loads(text)
        slot = Slot(tuple(path), kind, tuple(shape))
        is_shaped = len(shape) <= 16 and all(type(size) is int and 0 <= size < 2**40 for size in shape)
        if is_shaped and kind in _FORMS and path and all(type(part) in (str, int) for part in path):
            return slot
    except (ValueError, TypeError, RecursionError):
        pass
    raise MessageError("it names something that cannot be summed")


@dataclass(frozen=True)
class Term:
    """One client's part of a slot: `factor` times `values`."""

    values: Tensor | Sequence[Fraction]
    factor: float = 1.0


Terms = dict[Slot, Term]


def term(path: Path, values: Tensor | Sequence[Fraction], factor: float = 1.0) -> Terms:
    if not isinstance(values, Tensor):
        return {Slot(path, "exact", (len(values),)): Term(values)}
    least = torch.float32 if values.is_floating_point() or values.is_complex() else torch.int64
    values = values.detach().to("cpu", torch.promote_types(values.dtype, least))
    return {Slot(path, str(values.dtype).removeprefix("torch."), tuple(values.shape)): Term(values, factor)}


def size_of(slots: Sequence[Slot]) -> int:
    """The bytes of a vector."""
    return _ZEROS * NARROW_BYTES + sum(slot.numbers * _FORMS[slot.kind][0] for slot in slots)


class Vector:
    """The narrow numbers, each modulo 2^64, and then the wide ones, as the digits of one long number."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.places: dict[Slot, slice] = {}
        ends = [_ZEROS, 0]
        for slot in slots:
            start = ends[slot.is_wide]
            ends[slot.is_wide] += slot.numbers
            self.places[slot] = slice(start, start + slot.numbers)
        self._narrow, self._wide, self._wide_count = np.zeros(ends[0], "<u8"), 0, ends[1]
        self._digits: bytes | None = None

    @classmethod
    def of(cls, slots: Sequence[Slot], terms: Mapping[Slot, Term], parties: int) -> "Vector":
        """One of so many parties' terms, with zeros where it has none. No sum of as many vectors can wrap."""
        vector = cls(slots)
        wide = [0] * vector._wide_count
        for slot, place in vector.places.items():
            numbers, start = wide if slot.is_wide else vector._narrow.view("<i8"), place.start
            for part in _in_chunks(terms[slot]) if slot in terms and slot.numbers else ():
                rounded = _rounded(slot, part, parties)
                numbers[start : start + len(rounded)] = rounded
                start += len(rounded)
        # Each digit is lifted above zero to be written, and all are lowered again at once.
        half = 1 << 8 * WIDE_BYTES - 1
        digits = b"".join((number + half).to_bytes(WIDE_BYTES, "little") for number in wide)
        vector._wide = int.from_bytes(digits, "little") - vector._halves()
        return vector

    def add_mask(self, read: Callable[[int], bytes], subtracts: bool) -> None:
        """`read` gives the mask's next so many bytes."""
        operation = np.subtract if subtracts else np.add
        for start in range(0, len(self._narrow), _CHUNK):
            part = self._narrow[start : start + _CHUNK]
            operation(part, np.frombuffer(read(part.nbytes), "<u8"), out=part)
        wide = int.from_bytes(read(self._wide_count * WIDE_BYTES), "little")
        self._wide, self._digits = self._wide + (-wide if subtracts else wide), None

    def add_bytes(self, content: memoryview) -> None:
        """Add the vector whose `parts` these were."""
        self._narrow += np.frombuffer(content[: self._narrow.nbytes], "<u8")
        self._wide, self._digits = self._wide + int.from_bytes(content[self._narrow.nbytes :], "little"), None

    def merge(self, other: "Vector") -> None:
        self._narrow += other._narrow
        self._wide, self._digits = self._wide + other._wide, None

    def parts(self) -> tuple[memoryview, bytes]:
        """Its bytes."""
        return self._narrow.data.cast("B"), self._written(self._wide)

    @property
    def begins_with_zeros(self) -> bool:
        return not self._narrow[:_ZEROS].any()

    def fractions(self, slot: Slot) -> list[Fraction]:
        """The values of a wide slot, exactly."""
        return [Fraction(number, 1 << WIDE_FRACTION) for number in self._wide_numbers(slot)]

    def tensor(self, slot: Slot, divisor: float = 1.0) -> Tensor:
        """A slot's values in its own type, once they have been divided in float64."""
        if slot.is_wide:
            values = torch.tensor([float(number) for number in self._wide_numbers(slot)], dtype=torch.float64)
        else:
            values = torch.from_numpy(self._narrow.view("<i8")[self.places[slot]])
        if slot.kind == "int64":
            return values.clone().view(slot.shape)
        result = torch.empty(slot.shape, dtype=getattr(torch, slot.kind), device="cpu")
        reals = (torch.view_as_real(result) if result.is_complex() else result).view(-1)
        for part, sums in zip(reals.split(_CHUNK), values.split(_CHUNK), strict=True):
            part.copy_(sums.double().div_(math.ldexp(divisor, _FORMS[slot.kind][1])))
        return result

    def _wide_numbers(self, slot: Slot) -> list[int]:
        if self._digits is None:
            self._digits = self._written(self._wide + self._halves())
        place, half = self.places[slot], 1 << 8 * WIDE_BYTES - 1
        starts = range(place.start * WIDE_BYTES, place.stop * WIDE_BYTES, WIDE_BYTES)
        return [int.from_bytes(self._digits[start : start + WIDE_BYTES], "little") - half for start in starts]

    def _halves(self) -> int:
        return int.from_bytes((bytes(WIDE_BYTES - 1) + b"\x80") * self._wide_count, "little")

    def _written(self, wide: int) -> bytes:
        size = self._wide_count * WIDE_BYTES
        return (wide & (1 << 8 * size) - 1).to_bytes(size, "little")


def _in_chunks(whole: Term) -> list[Term]:
    """A whole tensor's copies in float64 and int64 would take four times its memory, and miss the cache."""
    if not isinstance(whole.values, Tensor):
        return [whole]
    return [Term(part, whole.factor) for part in whole.values.flatten().split(_CHUNK)]


def _rounded(slot: Slot, term: Term, parties: int) -> np.ndarray | list[int]:
    size, fraction = _FORMS[slot.kind]
    bound, values = ((1 << 8 * size - 1) - 1) // parties, term.values
    if not isinstance(values, Tensor):
        numbers = [round(value * (1 << fraction)) for value in values]
        ends: list[float] = [min(numbers), max(numbers)]
    else:
        if slot.kind != "int64":
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            values = values.to(torch.float64, copy=True).mul_(math.ldexp(term.factor, fraction)).round_()
        # Python compares a float with a whole number exactly.
        ends = [end.item() for end in values.aminmax()]
    if not all(abs(end) <= bound for end in ends):
        raise OutOfRange(
            f"A value of {'/'.join(map(str, slot.path))}, times its weight, is not finite or beyond "
            f"{bound / 2**fraction:.3g}, the most that a masked sum over {parties} clients takes. If training has "
            "diverged, lower the learning rate. Else send smaller values, or in float64."
        )
    if not isinstance(values, Tensor):
        return numbers
    return list(map(int, values.flatten().tolist())) if slot.is_wide else values.flatten().long().numpy()

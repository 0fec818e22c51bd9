"""Numbers that lie on a device, and what to do with them. Reading makes the host wait, so many are read at once."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.torch_internals import flatten

#: Tensors below this size are joined before they are summed, which takes fewer calls.
_SMALL_TENSOR = 8192


class Ledger:
    """Its actions run in the order in which they were entered, and `after` those of another ledger."""

    def __init__(self, after: "Ledger | None" = None) -> None:
        self._after = after
        self._entries: list[tuple[Tensor | None, Callable[..., object]]] = []
        #: False once something given to `require_finite` has been read and was not.
        self.is_finite = True

    def add(self, values: Tensor, use: Callable[[list[float]], object]) -> None:
        """Have `use` called with the numbers of a vector that nothing will change."""
        self._entries.append((values, use))

    def then(self, action: Callable[[], object]) -> None:
        """Have `action` run once all earlier entries have."""
        self._entries.append((None, action))

    def require_finite(self, tensors: Iterable[Tensor]) -> None:
        for totals in _totals(tensors):
            self.add(totals, self._judge)

    def read(self) -> None:
        read_together([self])

    def _judge(self, totals: list[float]) -> None:
        self.is_finite &= all(map(math.isfinite, totals))


def read_together(ledgers: Iterable[Ledger]) -> None:
    entries = []
    for ledger in ledgers:
        for own in filter(None, (ledger._after, ledger)):
            entries += own._entries
            own._entries = []
    vectors = [values for values, _ in entries if values is not None]
    if len({values.device for values in vectors}) > 1:
        device = next(values.device for values in vectors if not values.is_cpu)
        vectors = [values.to(device, non_blocking=True) for values in vectors]
    numbers, start = torch.cat(vectors).tolist() if vectors else [], 0
    for values, use in entries:
        if values is None:
            use()
        else:
            end = start + values.shape[0]
            use(numbers[start:end])
            start = end


class Later:
    """A number that follows from a ledger's entries. `float` gives it, and reads the ledger if it must."""

    def __init__(self, ledger: Ledger, compute: Callable[[], float]) -> None:
        self._ledger, self._compute = ledger, compute

    def __float__(self) -> float:
        self._ledger.read()
        return float(self._compute())


def settle(values: list[Any]) -> None:
    """Replace each `Later` in a list by its number, in place.

    Args:
        values: Its other entries stay as they are.
    """
    values[:] = [float(value) if type(value) is Later else value for value in values]


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether the tensors are free of NaN and infinity.

    Args:
        tensors: On any devices. Those of integers are passed over.
    """
    ledger = Ledger()
    ledger.require_finite(tensors)
    ledger.read()
    return ledger.is_finite


@torch.no_grad()
def _totals(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sums, by device. A sum is not finite if any term is not, and costs far less than a test of each."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    totals = []
    for (_, dtype), alike in kinds.items():
        if dtype.is_floating_point or dtype.is_complex:
            small = [tensor for tensor in alike if tensor.numel() < _SMALL_TENSOR]
            parts = [tensor for tensor in alike if tensor.numel() >= _SMALL_TENSOR]
            parts += [flatten(small)] if small else []
            wide = torch.promote_types(dtype, torch.float32)
            sums = torch.stack([part.sum(dtype=wide) for part in parts])
            totals.append(sums.abs() if dtype.is_complex else sums)
    return totals

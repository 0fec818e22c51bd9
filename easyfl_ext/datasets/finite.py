"""Finds NaN and infinity in data, so that they are not taken for a training that has diverged."""

from collections.abc import Collection, Mapping

import torch

from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Samples, TensorSamples
from easyfl_ext.nested import Inputs, Target, held_tensors
from easyfl_ext.seeding import seeded

_BATCH_SIZE = 256


def memory_holds_non_finite(data: FederatedDataset, with_gaps: Collection[str] = ()) -> bool:
    """A quick look at data that lies in tensors. What is generated or read lazily is not looked at."""
    pool = getattr(data, "pool", None)
    while hasattr(pool, "base"):
        pool = pool.base  # type: ignore[union-attr]
    if not isinstance(pool, TensorSamples):
        return False
    tensors = [tensor for _, tensor in _floating_parts(pool.x, pool.y, with_gaps) if tensor.numel()]
    return not all(extreme.isfinite() for tensor in tensors for extreme in tensor.aminmax())


def first_non_finite(samples: Samples, with_gaps: Collection[str] = ()) -> tuple[int, str] | None:
    """The first row that holds NaN or infinity, and words for where. In the tasks `with_gaps`, NaN is a gap."""
    with seeded("finite"):
        # Only in stacked samples does a value's place tell its row.
        for rows, batch in samples.scan(torch.arange(len(samples)), 1 if samples.is_ragged else _BATCH_SIZE):
            for name, tensor in _floating_parts(batch[0], batch[1], with_gaps):
                if len(places := (~tensor.isfinite()).nonzero()):
                    row = int(rows[places[0, 0] if len(rows) > 1 else 0])
                    return row, f"NaN or infinity in {name} of sample {row}"
    return None


def _floating_parts(x: Inputs, y: Target, with_gaps: Collection[str]) -> list[tuple[str, torch.Tensor]]:
    targets = y if isinstance(y, Mapping) else {"": y}
    parts = {"x": x} | {f"y[{task!r}]" if task else "y": own for task, own in targets.items() if task not in with_gaps}
    return [(name, one) for name, part in parts.items() for one in held_tensors(part) if _is_dense_float(one)]


def _is_dense_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided

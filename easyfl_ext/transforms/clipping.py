"""`server.clip_norm`: no one client moves the model further than this."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from easyfl_ext.messages import Reply
from easyfl_ext.torch_internals import foreach_mul_
from easyfl_ext.transforms.base import Transform
from easyfl_ext.weights import Layout


@dataclass(frozen=True)
class Clipping(Transform):
    limit: float

    def on_arrival(self, reply: Reply, layout: Layout) -> None:
        clip([reply.update[name] for name in layout.parameters], self.limit)


def clip(changes: Sequence[Tensor], limit: float) -> None:
    """Scale tensors, in place, so that their joint norm is at most `limit`."""
    if changes:
        norms = torch.stack([torch.linalg.vector_norm(change, dtype=torch.float64) for change in changes])
        foreach_mul_(list(changes), (limit / torch.linalg.vector_norm(norms)).clamp(max=1))

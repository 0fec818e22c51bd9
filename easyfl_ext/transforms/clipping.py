"""`server.clip_norm`: no one client moves the model further than this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from easyfl_ext.messages import Reply
from easyfl_ext.torch_internals import foreach_mul_
from easyfl_ext.transforms.base import Transform
from easyfl_ext.weights import Layout


class Scaling(Transform, ABC):
    """A transform that, on arrival, multiplies the parameters' update by a number that follows from its norm."""

    @abstractmethod
    def scale(self, reply: Reply, norm: float) -> float:
        """In place of `on_arrival`, for an update that is not formed: do all else, and return that number."""


@dataclass(frozen=True)
class Clipping(Scaling):
    limit: float

    def on_arrival(self, reply: Reply, layout: Layout) -> None:
        clip([reply.update[name] for name in layout.parameters], self.limit)

    def scale(self, reply: Reply, norm: float) -> float:
        return self.limit / norm if norm > self.limit else 1.0


def clip(changes: Sequence[Tensor], limit: float) -> None:
    """Scale tensors, in place, so that their joint norm is at most `limit`."""
    if changes:
        norms = torch.stack([torch.linalg.vector_norm(change, dtype=torch.float64) for change in changes])
        foreach_mul_(list(changes), (limit / torch.linalg.vector_norm(norms)).clamp(max=1))

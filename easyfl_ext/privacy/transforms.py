"""What `privacy` does to each client's reply."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from easyfl_ext.conflicts import Combination
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.needs import Need
from easyfl_ext.torch_internals import foreach_mul_, foreach_norm
from easyfl_ext.transforms.base import Transform
from easyfl_ext.transforms.clipping import Scaling
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout

#: The tag of the share of updates that were within the bound.
UNCLIPPED = "train/unclipped"


@dataclass(frozen=True)
class PrivateClipping(Scaling):
    """Whatever a client sends, it adds at most `limit` to the sum, and weighs as any other does."""

    limit: float
    #: What a client's own weight is held against.
    combination: Combination = field(default_factory=Combination)

    def on_arrival(self, reply: Reply, layout: Layout) -> None:
        self._equalise(reply)
        if changes := [reply.update[name] for name in layout.parameters]:
            reply.tracked.add(UNCLIPPED, self._clip(changes))

    def scale(self, reply: Reply, norm: float) -> float:
        self._equalise(reply)
        reply.tracked.add(UNCLIPPED, float(norm <= self.limit))
        return 1.0 if norm <= self.limit else self.limit / norm

    def _equalise(self, reply: Reply) -> None:
        if reply.weight != 1:
            self.combination.require(Need.OWN_WEIGHT, "The client")
        reply.weight, reply.buffer_weight, reply.shares = 1.0, 1.0, {}
        reply.tracked.discard(UNCLIPPED)

    def _clip(self, changes: list[Tensor]) -> float | Tensor:
        """Returns 1 if that changed nothing, and else 0."""
        norms = foreach_norm(changes, 2, dtype=torch.float64)
        if not changes[0].is_cpu:  # Reading the norm would make the host wait.
            share = self.limit / torch.linalg.vector_norm(torch.stack(norms))
            foreach_mul_(changes, share.clamp(max=1))
            return (share >= 1).double()
        if (norm := math.hypot(*map(float, norms))) > self.limit:
            foreach_mul_(changes, self.limit / norm)
        return float(norm <= self.limit)


class NoShares(Transform):
    """How many of a client's samples have a task is no public count, so it cannot weigh that task's decoder."""

    def before_sending(self, reply: Reply, instruction: Instruction, memory: Tree) -> None:
        reply.shares = {}

"""In place of a sum, for a server that must see who is who before it adds anything up."""

from dataclasses import dataclass, field

from torch import Tensor

from easyfl_ext.messages import Reply
from easyfl_ext.tasks.nested import list_tensors
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, Weights


@dataclass
class SingleUploads:
    """A `PartialSum` that keeps each client's update and extras as they came."""

    parts: dict[str, tuple[Weights, Tree]] = field(default_factory=dict)

    def start(self, layout: Layout) -> "SingleUploads":
        return SingleUploads()

    def add(self, reply: Reply) -> None:
        self.parts[reply.cid] = reply.update, reply.extras

    def tensors(self) -> list[Tensor]:
        return list_tensors(self.parts)

    def restore(self, reply: Reply) -> Reply:
        """Give a reply back what was taken from it."""
        if reply.cid in self.parts:
            reply.update, reply.extras = self.parts.pop(reply.cid)
        return reply

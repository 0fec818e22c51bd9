"""What every transform of an update has."""

from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout


class Transform:
    """A change to clients' updates that holds for every algorithm. It overrides the side, or sides, that it acts on."""

    def before_sending(self, reply: Reply, instruction: Instruction, memory: Tree) -> None:
        """At the client: change `reply`. `memory` holds plain values, and is saved with the client's state."""

    def on_arrival(self, reply: Reply, layout: Layout) -> None:
        """For the server, before `reply.update` joins the others. It may run in a worker, so it keeps no state."""

"""All that a server knows of its run beside the model and the config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from easyfl_ext.attacks.adversary import Adversary
from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.server.handles import ClientList
from easyfl_ext.tasks import Objective
from easyfl_ext.transport.base import Transport
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenWeights, ShiftLog

if TYPE_CHECKING:
    from easyfl_ext.clock.timing import Clock


@dataclass(eq=False)
class RunContext:
    """A server's `_federation`. It holds no client's data or state: those are behind `transport`."""

    transport: Transport
    client_class: type[BaseClient]
    objective: Objective
    seed: int
    #: Where models are trained and evaluated, and where the global model and the server's mathematics are.
    device: str
    server_device: str
    #: Which of `test` and `val` the server holds itself, and what evaluates a model on one, given a batch size.
    own_splits: frozenset[str]
    evaluate: Callable[[ReceivedModel, int, float], Metrics]
    #: Gives what the server would send out now.
    current_download: Callable[[], ReceivedModel]
    #: Before round 0, gives each part of a model that has been split its own weights, if `init_from` has parts too.
    start_parts: Callable[[nn.Module], None]
    #: Gives the run's secret key.
    secret: Callable[[], bytes]
    warn_once: Callable[[str], None]
    #: Hostile clients that see the honest updates before they send their own. The simulation plays them at the server.
    colluders: Adversary | None = None
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    shifts: ShiftLog = field(default_factory=ShiftLog)
    #: Whether the run is private, and under `privacy.unit: client` the norm that bounds this round's updates.
    is_private: bool = False
    private_norm: float | None = None
    #: Plain values that the schedule carries from round to round. Checkpoints keep them.
    schedule_state: Tree = field(default_factory=dict)
    #: Simulated time, where the run has any, and whether turns are under way between its rounds.
    clock: "Clock | None" = None
    is_asynchronous: bool = False
    clients: ClientList = field(init=False)

    def __post_init__(self) -> None:
        self.clients = ClientList(self, self.transport.clients("train"))

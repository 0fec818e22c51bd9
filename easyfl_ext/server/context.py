"""All that a server knows of its run beside the model and the config."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.conflicts import Combination, Setting
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.inspection import lacks_consent, overrides
from easyfl_ext.needs import Need
from easyfl_ext.server.handles import ClientList
from easyfl_ext.tasks import Objective
from easyfl_ext.transport.base import Transport
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights.frozen import FrozenWeights, ShiftLog

#: A client with one of these, and without `standard_steps`, may use the decoder of a task that it lacks.
_LOSS_HOOKS = ("train", "pretrain_setup", "run_epochs", "compute_loss", "load_loss_fn")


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
    #: What the run has, against which a need is held where it is used, and the needs that pass for now.
    combination: Combination = field(default_factory=Combination)
    waived: frozenset[Need] = frozenset()
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    shifts: ShiftLog = field(default_factory=ShiftLog)
    #: Plain values that the schedule and the features carry from round to round. Checkpoints keep them.
    schedule_state: Tree = field(default_factory=dict)
    clients: ClientList = field(init=False)

    def __post_init__(self) -> None:
        self.clients = ClientList(self, self.transport.clients("train"))

    def require(self, need: Need, who: str) -> None:
        if need not in self.waived:
            self.combination.require(need, who)

    def tasks_of(self, cid: str) -> Sequence[str]:
        """The tasks that a client trains. All count as its own where it does not tell, as in a private run."""
        held = self.transport.tasks(cid)
        return [task for task in self.objective.tasks if held is None or task in held]

    def leave_out_decoders(self, download: ReceivedModel, cids: Iterable[str]) -> None:
        """Take from each client's part of a download for training the decoders that its turn has no use for."""
        instruction, client = download.instruction, self.client_class
        # Masks cancel only where all clients get the same instruction.
        is_common = instruction.wants_weights or Setting.MASKS in self.combination.traits
        if not self.objective.is_multi_task or is_common or predates(3):
            return
        # Held-out rows may have further tasks, and a personal model must answer for them.
        is_tested = instruction.conf["local_test"] or overrides(client, BaseClient, "personalize")
        if is_tested or lacks_consent(client, "standard_steps", _LOSS_HOOKS):
            return
        for cid in cids:
            if len(tasks := self.tasks_of(cid)) < len(self.objective.tasks):
                download.leave_out_decoders(cid, tasks)

    def read_attribute(self, cid: str, name: str) -> object:
        self.require(Need.READS_CLIENTS, f"The server's use of a client's '{name}'")
        return self.transport.read_attribute(self.current_download(), cid, name)

    def write_attribute(self, cid: str, name: str, value: object) -> None:
        self.require(Need.WRITES_CLIENTS, f"The server's use of a client's '{name}'")
        self.transport.write_attribute(self.current_download(), cid, name, value)

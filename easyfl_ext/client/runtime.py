"""The clients' side of a run. A runtime owns clients' data and saved states, and answers instructions for them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from easyfl_ext.client import proof
from easyfl_ext.client.environment import TurnEnvironment
from easyfl_ext.client.received import ReceivedModel, unsent_decoders
from easyfl_ext.client.turn import Outcome, Turn
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.state_store import SavedState, StateStore
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenReference
from easyfl_ext.weights.named import (
    load_exactly,
    named_tensors,
)

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ClientRuntime(TurnEnvironment):
    """A simulation has one for all its clients. Its workers get a copy, without `states` and `build_model`."""

    states: StateStore
    #: Gives a new model, in the shape that the server's summary describes.
    build_model: Callable[[Tree], nn.Module]
    _staged: dict[str, SavedState | None] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.state_folder = self.states.folder

    def answer(self, instruction: Instruction, cid: str, model: nn.Module | None = None) -> Reply:
        """One client's turn, from the message alone. Its new state waits for `commit`.

        `model` is what `build_model` gives, for a caller that has it already.
        """
        model = self.build_model(instruction.summary) if model is None else model
        self.fill(model, instruction)
        download, engine = ReceivedModel(instruction, model), self.engine

        def take_turn() -> Outcome:
            placed = self.place(download)
            with preserved_streams(), engine.lane(0).occupied() as lane:
                turn = Turn(self, placed, cid, self.states.get(cid), lane)
                outcome = turn.run().judged(turn.scope.ledger)
            engine.rejoin()
            return outcome

        if instruction.action == "train" and proof.is_due(engine, clients=1):
            self.place(download)
            proof.prove(engine, lambda: ([take_turn()], []), clients=1)
        outcome = engine.attempt(take_turn)
        # Not in the reply: they tell of this machine, and an error's text may tell of its data.
        for warning in engine.take_notes()[1]:
            logger.warning(warning)
        if instruction.action == "train":
            self.stage(outcome)
        if outcome.model is not None:
            tensors = named_tensors(outcome.model)
            outcome.reply.weights = {name: tensors[name].detach() for name in instruction.layout.sent}
        return outcome.reply

    def fill(self, model: nn.Module, instruction: Instruction) -> None:
        """Give a new model the instruction's weights, of which those train that its layout lists."""
        layout = instruction.layout
        frozen = {name: self.frozen.build(FrozenReference(*recipe)) for name, recipe in instruction.frozen.items()}
        load_exactly(model, unsent_decoders(model, instruction) | instruction.weights | frozen, "the server sent")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in layout.parameters or name in layout.local)

    def stage(self, outcome: Outcome) -> None:
        if outcome.reply.status == "done":
            self._staged[outcome.reply.cid] = outcome.state

    def commit(self, cid: str) -> None:
        """The server has accepted the client's last reply, so the state that went with it is now the client's."""
        self.states.put(cid, self._staged.pop(cid))

    def discard(self, cid: str) -> None:
        """The client's last reply does not count, so it stays as it was."""
        self._staged.pop(cid, None)

    def release(self) -> None:
        """Give back the memory that only training needs."""
        self._staged.clear()
        self.leave_device()

    def __getstate__(self) -> Tree:
        left_behind = ("device_data", "engine", "loss_homes", "states", "build_model", "_staged")
        return {name: value for name, value in vars(self).items() if name not in left_behind}

"""The clients' side of a run. A runtime owns clients' data and saved states, and answers instructions for them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.turn import Outcome, Turn
from easyfl_ext.config.settings import Settings, settings_copier
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.inspection import is_built_in, overrides
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.state_store import SavedState, StateStore
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.decoders import decoder_paths
from easyfl_ext.training.fast.cuda import Stream
from easyfl_ext.training.fast.kept import Blueprint, KeptModel
from easyfl_ext.training.fast.lanes import Engine, Lane
from easyfl_ext.transforms import Transform
from easyfl_ext.types import Tree
from easyfl_ext.weights.copy_on_write import actual_device
from easyfl_ext.weights.frozen import FrozenReference, FrozenWeights
from easyfl_ext.weights.named import (
    ModelCopier,
    Weights,
    has_batch_norm,
    load_exactly,
    named_tensors,
    own_classes,
    sum_type,
)


@dataclass
class ClientRuntime:
    """A simulation has one for all its clients. Its workers get a copy, without `states` and `build_model`."""

    client_class: type[BaseClient]
    data: DataBundle
    objective: Objective
    seed: int
    device: str
    states: StateStore
    #: Gives a new model, in the shape that the server's summary describes.
    build_model: Callable[[Tree], nn.Module]
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    transforms: tuple[Transform, ...] = ()
    weighs_equally: bool = False
    skips_errors: bool = False
    turn_timeout: float | None = None
    #: Where batches may be channels-last: the user's own module classes that have been tried on such.
    channels_last_classes: frozenset[str] | None = None
    mixed_precision: bool = False
    #: Whether the user's own classes are in play, so that their pickled objects may be read.
    may_unpickle: bool = False
    #: Whether a server might ask a client for its last `train_loss` and `train_time`.
    keeps_train_record: bool = False
    #: True in a worker that can reach `state_folder`. It writes large states there, and does not send them back.
    writes_states: bool = False
    #: What lanes are made of, where the device has them, how many there are, and whether they replay their steps.
    streams: type[Stream] | None = None
    lanes: int = 1
    graphs: bool = False
    state_folder: Path = field(init=False)
    _staged: dict[str, SavedState | None] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.state_folder = self.states.folder

    def answer(self, instruction: Instruction, cid: str, model: nn.Module | None = None) -> Reply:
        """One client's turn, from the message alone. Its new state waits for `commit`.

        `model` is what `build_model` gives, for a caller that has it already.
        """
        model = self.build_model(instruction.summary) if model is None else model
        self.fill(model, instruction)
        download = ReceivedModel(instruction, model).at(self)
        with preserved_streams(), self.engine.lane(0).occupied() as lane:
            turn = Turn(self, download, cid, self.states.get(cid), lane)
            outcome = turn.run().judged(turn.scope.ledger)
        self.engine.rejoin()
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
        load_exactly(model, instruction.weights | frozen, "the server sent")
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

    @cached_property
    def engine(self) -> Engine:
        """What this process keeps between turns."""
        # A turn that is cut short may leave its model in any state, as a user's own client may.
        is_unknown = not is_built_in(self.client_class) or self.turn_timeout is not None
        return Engine(self.device, self.streams, self.lanes, self.graphs, is_unknown)

    @cached_property
    def shapes_local_parts(self) -> bool:
        return bool(overrides(self.client_class, BaseClient, "shape_local_parts"))

    def release(self) -> None:
        """Give back the memory that only training needs."""
        self._staged.clear()
        if engine := vars(self).pop("engine", None):
            engine.close()

    @cached_property
    def device_data(self) -> DataBundle:
        """The data, on the device where it fits. Each worker works this out for its own device."""
        splits = {name: getattr(self.data, name) for name in ("train", "test", "val", "client_test")}
        device = torch.device(self.device)
        return replace(self.data, **{name: data.move_to(device) for name, data in splits.items() if data})

    def uses_channels_last(self, download: "ReceivedModel") -> bool:
        """Not once a server has brought in a class that was never tried, whose `view` might break."""
        return self.channels_last_classes is not None and download.own_classes <= self.channels_last_classes

    def __getstate__(self) -> Tree:
        left_behind = ("device_data", "engine", "states", "build_model", "_staged")
        return {name: value for name, value in vars(self).items() if name not in left_behind}


class ReceivedModel:
    """An instruction, with its weights as a model.

    A simulation hands over the server's own module, so there a server may send any architecture.
    `weights` has all its tensors, and `instruction` only names those that are among the `frozen` ones.
    """

    def __init__(
        self, instruction: Instruction, model: nn.Module, device: str = "cpu", frozen: FrozenWeights | None = None
    ) -> None:
        self.model, self.device, self.layout = model, device, instruction.layout
        self.weights = {name: tensor.detach() for name, tensor in named_tensors(model).items()}
        named = {name: (*recipe,) for name, recipe in frozen.recipes_of(model).items()} if frozen else {}
        sent = {name: tensor for name, tensor in self.weights.items() if name not in named}
        self.instruction = replace(instruction, weights=sent, frozen=named)
        self.blueprint: Blueprint | None = None
        self._placed: ReceivedModel | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # The module stands for the weights and for the shape.
        return ReceivedModel, (replace(self.instruction, weights={}, summary={}, frozen={}), self.model, self.device)

    def at(self, runtime: ClientRuntime) -> "ReceivedModel":
        """The same with the model on the runtime's device, and ready to fill the engine's models."""
        if self._placed is None:
            model, device = self.model, actual_device(runtime.device)
            if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
                model = ModelCopier(model).copy(device, copy_frozen=runtime.frozen.placed)
            self._placed = ReceivedModel(self.instruction, model, runtime.device)
            # Tensors that all lanes use are made before any of them starts.
            _ = self.instruction.action == "train" and self._placed.starts, runtime.device_data
        self._placed.blueprint = runtime.engine.blueprint(self._placed.copier)
        return self._placed

    def copy_of_model(self, lane: Lane | None) -> nn.Module:
        """A model for a turn to do with as it likes: the lane's own, refilled, or else a new one."""
        return lane.lend(self.blueprint) if lane and self.blueprint else self.copier.copy(self.device)

    @torch.no_grad()
    def update_of(self, kept: KeptModel) -> Weights:
        """`layout.update` of a model that is known to have the global one's tensors, in two calls."""
        if any(self.weights[name].dtype is torch.bool for name in self.layout.buffers):
            return self.layout.update(kept.model, self.weights)
        update: Weights = {}
        for names, starts in zip((self.layout.parameters, self.layout.buffers), self.starts, strict=True):
            if names:
                update.update(zip(names, torch._foreach_sub([kept.named[name] for name in names], starts), strict=True))
        return update

    @cached_property
    def starts(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters and the buffers that are sent, in the types in which their changes are summed."""
        parameters, buffers = (
            [self.weights[name] for name in names] for names in (self.layout.parameters, self.layout.buffers)
        )
        widened = [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in buffers]
        return [tensor.to(sum_type(tensor.dtype)) for tensor in parameters], widened

    @cached_property
    def copier(self) -> ModelCopier:
        return ModelCopier(self.model)

    @cached_property
    def copy_conf(self) -> Callable[[], Settings]:
        return settings_copier(self.instruction.conf)

    @cached_property
    def has_batch_norm(self) -> bool:
        return has_batch_norm(self.model)

    @cached_property
    def own_classes(self) -> frozenset[str]:
        return own_classes(self.model)

    @cached_property
    def decoder_tensors(self) -> dict[str, list[str]]:
        """The names of the tensors in each task's decoder."""
        paths = decoder_paths(self.model)
        return {task: [name for name in self.weights if name.startswith(path)] for task, path in paths.items()}

    @cached_property
    def model_bytes(self) -> int:
        """The size of the tensors that travel."""
        return sum(self.weights[name].nbytes for name in self.layout.sent)

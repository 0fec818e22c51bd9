"""What a turn is given: the run's constants, and what the server sent out this round."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.compression import Codec
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.models.weights import Layout, ModelStamp, Weights, has_batch_norm, named_tensors, own_classes, sum_type
from easyfl_ext.registry import is_built_in
from easyfl_ext.tasks import Objective
from easyfl_ext.training.cuda import Stream
from easyfl_ext.training.kept import Blueprint, KeptModel
from easyfl_ext.training.lanes import Engine, Lane


@dataclass
class Site:
    """All that stays the same throughout a run. Each worker gets it once."""

    client_class: type[BaseClient]
    data: DataBundle
    objective: Objective
    seed: int
    device: str
    state_folder: Path
    codec: Codec | None = None
    error_feedback: bool = True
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

    @cached_property
    def engine(self) -> Engine:
        """What this process keeps between turns."""
        # A turn that is cut short may leave its model in any state, as a user's own client may.
        is_unknown = not is_built_in(self.client_class) or self.turn_timeout is not None
        return Engine(self.device, self.streams, self.lanes, self.graphs, is_unknown)

    def release(self) -> None:
        """Give back the memory that only training needs."""
        if engine := vars(self).pop("engine", None):
            engine.close()

    @cached_property
    def device_data(self) -> DataBundle:
        """The data, on the device where it fits. Each worker works this out for its own device."""
        splits = {name: getattr(self.data, name) for name in ("train", "test", "val", "client_test")}
        device = torch.device(self.device)
        return replace(self.data, **{name: data.move_to(device) for name, data in splits.items() if data})

    def uses_channels_last(self, dispatch: "Dispatch") -> bool:
        """Not once a server has brought in a class that was never tried, whose `view` might break."""
        return self.channels_last_classes is not None and dispatch.own_classes <= self.channels_last_classes

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("device_data", "engine")}


@dataclass
class Dispatch:
    """What the server sends out for one pass over clients."""

    round_id: int
    model: nn.Module
    layout: Layout
    conf: dict[str, Any]
    broadcast: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    blueprint: Blueprint | None = None

    def at(self, site: Site) -> "Dispatch":
        """The same with the model on the site's device, and ready to fill the engine's models."""
        placed: Dispatch | None = vars(self).get("placed")
        if placed is None:
            placed = vars(self)["placed"] = replace(self, device=site.device)
            device = torch.empty(0, device=site.device).device
            if any(tensor.device != device for tensor in (*self.model.parameters(), *self.model.buffers())):
                placed.model = ModelStamp(self.model).copy(device)
            # Tensors that all lanes use are made before any of them starts.
            _ = placed.starts, site.device_data
        placed.blueprint = site.engine.blueprint(placed.stamp)
        return placed

    def copy_of_model(self, lane: Lane | None) -> nn.Module:
        """A model for a turn to do with as it likes: the lane's own, refilled, or else a new one."""
        return lane.lend(self.blueprint) if lane and self.blueprint else self.stamp.copy(self.device)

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
    def stamp(self) -> ModelStamp:
        return ModelStamp(self.model)

    @cached_property
    def weights(self) -> Weights:
        """The model's own tensors, to be read only."""
        return {name: tensor.detach() for name, tensor in named_tensors(self.model).items()}

    @cached_property
    def has_batch_norm(self) -> bool:
        return has_batch_norm(self.model)

    @cached_property
    def own_classes(self) -> frozenset[str]:
        return own_classes(self.model)

    @cached_property
    def decoder_tensors(self) -> dict[str, list[str]]:
        """The names of the tensors in each task's decoder."""
        return {
            task: [f"{path}.{task}.{key}" for key in decoder.state_dict()]
            for path, module in self.model.named_modules()
            if isinstance(module, nn.ModuleDict) and path.rpartition(".")[2] == "decoders"
            for task, decoder in module.items()
        }

    @cached_property
    def model_bytes(self) -> int:
        """The size of the tensors that travel."""
        return sum(self.weights[name].nbytes for name in self.layout.sent)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("stamp", "weights", "placed")}

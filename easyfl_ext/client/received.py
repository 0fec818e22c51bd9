"""What a client gets from the server: an instruction, with its weights as a model."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from easyfl_ext.config.settings import Settings, settings_copier
from easyfl_ext.messages import Instruction
from easyfl_ext.tasks.decoders import decoder_paths
from easyfl_ext.torch_internals import foreach_sub
from easyfl_ext.training.fast.lanes import Engine, Lane
from easyfl_ext.training.fast.reused_models import Blueprint, KeptModel
from easyfl_ext.weights.copy_on_write import actual_device
from easyfl_ext.weights.frozen import FrozenWeights
from easyfl_ext.weights.named import (
    ModelCopier,
    Weights,
    has_batch_norm,
    load_weights,
    named_tensors,
    own_classes,
    sum_type,
)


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
        #: By client, the tensors that it gets in place of the model's. Its update then is a group of its own.
        self.by_client: dict[str, Weights] = {}
        #: In what `for_client` gives, that client's entry of those.
        self._replaced: Weights = {}

    def __reduce__(self) -> tuple[object, ...]:
        # The module stands for the weights and for the shape.
        instruction = replace(self.instruction, weights={}, summary={}, frozen={})
        return ReceivedModel, (instruction, self.model, self.device), {"by_client": self.by_client}

    def for_client(self, cid: str) -> "ReceivedModel":
        """What one client gets. Its `model` is still the common one, so that all clients train in one pass."""
        if cid not in self.by_client:
            return self
        view = copy.copy(self)
        view.by_client = {}
        view._replaced = {name: value.to(self.weights[name]) for name, value in self.by_client[cid].items()}
        view.weights = self.weights | view._replaced
        view.instruction = replace(self.instruction, weights=self.instruction.weights | view._replaced, group=cid)
        return view

    def __copy__(self) -> "ReceivedModel":
        """It shares all that has been worked out from the model's shape."""
        twin = object.__new__(type(self))
        vars(twin).update({name: value for name, value in vars(self).items() if name != "starts"}, _placed=None)
        return twin

    def placed(self, device: str, frozen: FrozenWeights, engine: Engine) -> "ReceivedModel":
        """The same with the model on a device, and ready to fill the engine's models."""
        if self._placed is None:
            model, actual = self.model, actual_device(device)
            if any(tensor.device != actual for tensor in (*model.parameters(), *model.buffers())):
                model = ModelCopier(model).copy(actual, copy_frozen=frozen.placed)
            self._placed = ReceivedModel(self.instruction, model, device)
            self._placed.by_client = self.by_client
            # Tensors that all lanes use are made before any of them starts.
            _ = self.instruction.action == "train" and self._placed.starts
        self._placed.blueprint = engine.blueprint(self._placed.copier)
        return self._placed

    def copy_of_model(self, lane: Lane | None) -> nn.Module:
        """A model for a turn to do with as it likes: the lane's own, refilled, or else a new one."""
        return self.fitted(lane.lend(self.blueprint) if lane and self.blueprint else self.copier.copy(self.device))

    def fitted(self, model: nn.Module) -> nn.Module:
        """A copy of `self.model`, changed in place into the model that the client was sent."""
        if self._replaced:
            load_weights(model, self._replaced)
        return model

    @torch.no_grad()
    def update_of(self, kept: KeptModel) -> Weights:
        """`layout.update` of a model that is known to have the global one's tensors, in two calls."""
        if any(self.weights[name].dtype is torch.bool for name in self.layout.buffers):
            return self.layout.update(kept.model, self.weights)
        update: Weights = {}
        for names, starts in zip((self.layout.parameters, self.layout.buffers), self.starts, strict=True):
            if names:
                update.update(zip(names, foreach_sub([kept.named[name] for name in names], starts), strict=True))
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

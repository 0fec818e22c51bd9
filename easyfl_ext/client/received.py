"""What a client gets from the server: an instruction, with its weights as a model."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from easyfl_ext.config.settings import Settings, settings_copier
from easyfl_ext.messages import Instruction, Reply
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
        #: By client, the tensors that it neither gets nor uploads.
        self.unsent: dict[str, frozenset[str]] = {}
        #: In what `for_client` gives, that client's entries of those two.
        self._replaced: Weights = {}
        self._left_out = frozenset[str]()

    def __reduce__(self) -> tuple[object, ...]:
        # The module stands for the weights and for the shape.
        instruction = replace(self.instruction, weights={}, summary={}, frozen={})
        return (
            ReceivedModel,
            (instruction, self.model, self.device),
            {"by_client": self.by_client, "unsent": self.unsent},
        )

    def leave_out_decoders(self, cid: str, tasks: Collection[str]) -> None:
        """Have a client get, train and upload the decoders of these `tasks` alone."""
        others = {name for task, names in self.decoder_tensors.items() if task not in tasks for name in names}
        # A tensor that is tied to one outside of those decoders is still needed.
        tensors = named_tensors(self.model)
        unneeded = {id(tensors[name]) for name in self.layout.sent}
        unneeded -= {id(tensor) for name, tensor in tensors.items() if name not in others}
        if names := frozenset(name for name in others if id(tensors[name]) in unneeded):
            self.unsent[cid] = names

    def for_client(self, cid: str) -> "ReceivedModel":
        """What one client gets. Its `model` is still the common one, so that all clients train in one pass."""
        if cid not in self.by_client and cid not in self.unsent:
            return self
        view = object.__new__(ReceivedModel)
        # All that follows from the model's shape is shared.
        vars(view).update({name: value for name, value in vars(self).items() if name not in ("starts", "model_bytes")})
        view.by_client, view.unsent, view._placed, view._left_out = {}, {}, None, self.unsent.get(cid, frozenset())
        view._replaced = {name: value.to(self.weights[name]) for name, value in self.by_client.get(cid, {}).items()}
        view.weights, layout = self.weights | view._replaced, self.layout
        parameters, buffers = (
            tuple(name for name in names if name not in view._left_out) for names in (layout.parameters, layout.buffers)
        )
        view.layout = replace(layout, parameters=parameters, buffers=buffers)
        sent = {name: view.weights[name] for name in self.instruction.weights if name not in view._left_out}
        group = cid if cid in self.by_client else self.instruction.group
        view.instruction = replace(self.instruction, weights=sent, layout=view.layout, group=group)
        return view

    def complete(self, reply: Reply) -> Reply:
        """Give an upload the common layout again: what its client was not sent has no change, and no weight."""
        if reply.status == "done" and (left_out := self.unsent.get(reply.cid)):
            starts = zip(self.layout.sent, itertools.chain(*self.starts), strict=True)
            reply.update = {
                name: torch.zeros_like(start) if name in left_out else reply.update[name] for name, start in starts
            }
            reply.shares |= dict.fromkeys(left_out, 0.0)
        return reply

    def placed(self, device: str, frozen: FrozenWeights, engine: Engine) -> "ReceivedModel":
        """The same with the model on a device, and ready to fill the engine's models."""
        if self._placed is None:
            model, actual = self.model, actual_device(device)
            if any(tensor.device != actual for tensor in (*model.parameters(), *model.buffers())):
                model = ModelCopier(model).copy(actual, copy_frozen=frozen.placed)
            self._placed = ReceivedModel(self.instruction, model, device)
            # Tensors that all lanes use are made before any of them starts.
            _ = self.instruction.action == "train" and self._placed.starts
        self._placed.by_client, self._placed.unsent = self.by_client, self.unsent
        self._placed.blueprint = engine.blueprint(self._placed.copier)
        return self._placed

    def copy_of_model(self, lane: Lane | None) -> nn.Module:
        """A model for a turn to do with as it likes: the lane's own, refilled, or else a new one."""
        return self.fitted(lane.lend(self.blueprint) if lane and self.blueprint else self.copier.copy(self.device))

    def fitted(self, model: nn.Module) -> nn.Module:
        """A copy of `self.model`, changed in place into the model that the client was sent."""
        if self._replaced:
            load_weights(model, self._replaced)
        # As at a real site, which has other values there.
        for name, tensor in named_tensors(model).items() if self._left_out else ():
            if name in self._left_out:
                tensor.requires_grad_(False)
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


def unsent_decoders(model: nn.Module, instruction: Instruction) -> Weights:
    """The tensors of a new model's decoders for which the instruction has no values, as the client needs none."""
    paths, known = (
        tuple(decoder_paths(model).values()),
        {*instruction.weights, *instruction.frozen, *instruction.layout.sent},
    )
    return {
        name: own.detach() for name, own in named_tensors(model).items() if name.startswith(paths) and name not in known
    }

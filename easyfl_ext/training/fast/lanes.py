"""What a worker keeps between turns. A lane holds models, optimiser state and graphs, and on a GPU a stream.

The host queues one whole turn on a lane and goes on to the next lane without waiting, so the card works on several
clients at once. Nothing is read back until all of a job's turns are queued.
"""

import contextlib
import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.errors import CardError
from easyfl_ext.torch_internals import CAN_REUSE, foreach_copy_
from easyfl_ext.training.fast import cuda
from easyfl_ext.training.fast.cuda import Stream
from easyfl_ext.training.fast.replay import Replayer
from easyfl_ext.training.fast.reused_models import Blueprint, KeptModel
from easyfl_ext.training.optimizers import Buffers, KeptUpdater, Updater
from easyfl_ext.weights import ModelCopier

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
#: A turn that asks for more models or optimisers than this gets new ones.
MOST_LENT = 4
#: A server may send out several architectures to train, as HeteroFL's five widths, and another to test.
MOST_BLUEPRINTS = 6
MOST_BUFFERS = 16


class Lane:
    def __init__(self, engine: "Engine") -> None:
        self.counts, self.checks_models = engine.counts, engine.checks_models
        self.device_type = torch.device(engine.device).type
        self.stream = engine.streams(engine.device) if engine.streams else None
        self.replayer = Replayer(self.stream, engine.device, self.counts) if self.stream and engine.graphs else None
        #: The kept models that the turn in progress has been given.
        self.lent: list[KeptModel] = []
        #: Part of every graph's key, so that none outlives the buffers that it uses.
        self.generation = 0
        self.has_written_frozen = False
        #: What the stacked path keeps.
        self.bench: Any = None
        self._models: dict[Hashable, list[KeptModel]] = {}
        self._buffers: dict[Hashable, Any] = {}
        self._updaters: list[KeptUpdater] = []

    @contextlib.contextmanager
    def occupied(self) -> Iterator["Lane"]:
        """One turn's use of the lane."""
        if len(self._buffers) > MOST_BUFFERS:
            self.forget()
        try:
            with self.stream.entered() if self.stream else contextlib.nullcontext():
                yield self
        finally:
            if self.stream:
                used = [*self.lent, *(self.bench.kept if self.bench else ())]
                self.has_written_frozen |= any(kept.has_written_frozen() for kept in used)
            self.lent, self._updaters = [], []

    def lend(self, blueprint: Blueprint) -> nn.Module:
        """A copy of the blueprint's model, which is the turn's own to change."""
        signature, place = blueprint.copier.signature, len(self.lent)
        if not CAN_REUSE or signature is None or place == MOST_LENT:
            return blueprint.copier.copy(blueprint.device)
        models = self._models.setdefault(signature, [])
        if place < len(models) and not (models[place].blind_spot or models[place].refill(blueprint)):
            self.forget()
            del models[place:]
        if place == len(models):
            models.append(KeptModel(blueprint, None, self.checks_models))
            models[place].note_holders()
        if models[place].blind_spot:
            return blueprint.copier.copy(blueprint.device)
        self.lent.append(models[place])
        return models[place].model

    def keeper_of(self, model: nn.Module) -> KeptModel | None:
        """What keeps `model`, if it is lent to this turn and nothing but its values and flags has changed."""
        return next((kept for kept in self.lent if kept.model is model and kept.is_intact()), None)

    def updater(self, optimizer: Optimizer) -> tuple[Updater, Hashable | None]:
        """What steps the optimiser, and the key of its buffers if they outlast the turn."""
        fused = self.stream is not None
        if not KeptUpdater.suits(optimizer, fused):
            return Updater(optimizer), None
        used = [updater.optimizer for updater in self._updaters]
        place = next((place for place, other in enumerate(used) if other is optimizer), len(used))
        lent = {id(parameter) for kept in self.lent if kept.has_its_tensors() for parameter in kept.parameters}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if place == MOST_LENT or not lent.issuperset(map(id, parameters)):
            is_on_device = all(parameter.device.type == self.device_type for parameter in parameters)
            return (KeptUpdater(optimizer, Buffers(), fused) if is_on_device else Updater(optimizer)), None
        key = place, KeptUpdater.key(optimizer)
        updater = KeptUpdater(optimizer, self._kept(key, Buffers), fused)
        self._updaters[place : place + 1] = [updater]
        return updater, key

    def staged(self, key: Hashable, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The values of `tensors`, in buffers whose addresses last as long as this lane's graphs do."""
        buffers = self._kept(key, lambda: [torch.empty_like(tensor) for tensor in tensors])
        foreach_copy_(buffers, list(tensors))
        return list(buffers)

    def forget(self) -> None:
        """Drop the graphs and what they used, because a model that they were made for is gone."""
        self._buffers.clear()
        self.generation += 1
        if self.replayer:
            self.replayer.forget()

    def keep_only(self, signatures: Sequence[Hashable]) -> None:
        if any(signature not in signatures for signature in self._models):
            self._models = {signature: kept for signature, kept in self._models.items() if signature in signatures}
            self.forget()

    def _kept(self, key: Hashable, make: Callable[[], object]) -> Any:
        if key not in self._buffers:
            self._buffers[key] = make()
        return self._buffers[key]


class Engine:
    """A worker's lanes. `checks_models` says that a client might change a model, or hold on to it."""

    def __init__(
        self, device: str, streams: type[Stream] | None, lanes: int, graphs: bool, checks_models: bool
    ) -> None:
        self.device, self.streams = device, streams
        self.width, self.graphs, self.checks_models = lanes if streams else 1, graphs, checks_models
        #: How many steps took each path, and what to tell the user.
        self.counts: Counter[str] = Counter()
        self.warnings: list[str] = []
        #: On how many lanes the fast path has been checked against ordinary steps.
        self.proven_lanes = 0
        self._shares_frozen = True
        self._lanes: list[Lane] = []
        self._blueprints: dict[Hashable, Blueprint] = {}

    def lane(self, number: int) -> Lane:
        """The lane for a job's turn of that number."""
        while len(self._lanes) <= number % self.width:
            self._lanes.append(Lane(self))
        return self._lanes[number % self.width]

    def blueprint(self, copier: ModelCopier) -> Blueprint:
        """What this pass's models are filled from. Call it outside any lane."""
        if copier.signature is None:
            return Blueprint(copier, self.device, False)
        earlier = self._blueprints.pop(copier.signature, None)
        blueprint = (
            earlier
            if earlier and earlier.copier is copier
            else Blueprint(copier, self.device, self._shares_frozen, earlier)
        )
        self._blueprints = dict([*self._blueprints.items(), (copier.signature, blueprint)][-MOST_BLUEPRINTS:])
        for lane in self._lanes:
            lane.keep_only(list(self._blueprints))
        return blueprint

    def rejoin(self) -> None:
        """Have whatever follows wait for all lanes."""
        for lane in self._lanes:
            if lane.stream:
                lane.stream.rejoin()

    def rotate(self) -> None:
        """Give each lane the turns that its neighbour had."""
        self._lanes = [*self._lanes[1:], *self._lanes[:1]]

    @property
    def is_fast(self) -> bool:
        """Whether it uses graphs or several lanes, and so has a plainer way to the same result."""
        return self.graphs or len(self._lanes) > 1

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do `work`, which runs turns, and again in a plainer way where memory or a shared weight calls for it."""
        counts = self.counts.copy()
        while True:
            refused, is_short = cuda.refused_allocations(self.device), False
            try:
                try:
                    result = work()
                finally:
                    self.rejoin()
            except Exception as error:
                if self._has_lost_card():
                    logger.error("The GPU has failed: %s", error)
                    raise _card_error("The GPU failed while lanes or graphs were in use", 1, False) from error
                if not (is_short := self._could_avoid(error)):
                    raise
                refused += any(isinstance(cause, torch.cuda.OutOfMemoryError) for cause in cuda.causes(error))
            if cuda.refused_allocations(self.device) > refused:
                self._note_other_algorithm()
            if is_short:
                # The failed turn's frames may hold its tensors in a cycle.
                gc.collect()
                self.shrink_to(*self._less())
            elif any(lane.has_written_frozen for lane in self._lanes):
                # Torch copies a shared weight that is written to on another stream than the lane's: a race.
                self.close()
                self._shares_frozen = False
                self._blueprints.clear()
            else:
                return result
            self.counts.clear()
            self.counts.update(counts)

    def take_notes(self) -> tuple[Counter[str], list[str]]:
        """The counts and the warnings since the last call."""
        counts, warnings, self.warnings = self.counts.copy(), self.warnings, []
        self.counts.clear()
        return counts, warnings

    def must_handle(self, error: BaseException) -> bool:
        """Whether an error is for `attempt` to deal with, and no fault of a client's or of a stack's."""
        return self._could_avoid(error) or self._has_lost_card()

    def close(self) -> None:
        """End the graphs now. One that a later collection ended could take a newer lane's workspace with it."""
        for lane in self._lanes:
            lane.forget()
        self._lanes.clear()

    def restart(self, width: int, graphs: bool) -> None:
        """Go on with new lanes."""
        self.close()
        self.width, self.graphs = width, graphs
        cuda.give_back_memory(self.device)

    def shrink_to(self, width: int, graphs: bool) -> None:
        self.restart(width, graphs)
        how = f"{width} lane{'s' * (width > 1)}{'' if graphs else ' and ordinary steps'}"
        self.warnings.append(f"Memory ran short, so the run goes on with {how}. The result is the same.")

    def _less(self) -> tuple[int, bool]:
        """The next way to use less memory: half the lanes, or on the last lane no graphs."""
        return max(1, min(self.width, len(self._lanes)) // 2), self.graphs and self.width > 1

    def _could_avoid(self, error: BaseException) -> bool:
        return self.streams is not None and (self.width > 1 or self.graphs) and cuda.lacks_memory(error)

    def _has_lost_card(self) -> bool:
        return self.is_fast and not cuda.is_usable(self.device)

    def _note_other_algorithm(self) -> None:
        """Where cuDNN is refused memory, torch takes another algorithm without a word, until the process ends."""
        cause = "Memory ran short on the GPU, and cuDNN may have turned to an algorithm that rounds differently"
        if self.is_fast:
            width, graphs = self._less()
            raise _card_error(cause, width, graphs and len(self._lanes) > 1)
        self.warnings.append(f"{cause}. With more free memory, the result may differ in its last bits.")


def _card_error(cause: str, width: int, graphs: bool) -> CardError:
    keys = f"{'' if graphs else 'execution.graphs=false '}execution.lanes={width}"
    return CardError(f"{cause}. Resume the run in a new process with {keys}, which changes no result.")

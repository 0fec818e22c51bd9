"""What all turns in a process have in common: the client's class, the data, the device and the run's rules."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.missing_tasks import task_shares
from easyfl_ext.inspection import lacks_consent, overrides
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.devices import modules_with_tensors
from easyfl_ext.training.fast.cuda import Stream, give_back_memory
from easyfl_ext.training.fast.lanes import Engine
from easyfl_ext.transforms import Transform
from easyfl_ext.weights.frozen import FrozenWeights

#: The shares of so many clients are kept, so that their samples are not read again at each turn.
REMEMBERED_CLIENTS = 10_000


def is_self_contained(cls: type) -> bool:
    """Whether each of the methods that it adds to the framework's is vouched for by `self_contained = True`."""
    names = [name for name in dir(cls) if name == "__init__" or not name.startswith("__")]
    members = [getattr(cls, name, None) for name in lacks_consent(cls, "self_contained", names)]
    return not any(inspect.isroutine(member) or isinstance(member, property) for member in members)


@dataclass(kw_only=True)
class TurnEnvironment:
    """The part of a `ClientRuntime` that a turn may use."""

    client_class: type[BaseClient]
    data: DataBundle
    objective: Objective
    seed: int
    device: str
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    transforms: tuple[Transform, ...] = ()
    weighs_equally: bool = False
    #: Whether every client counts as having all tasks: its own are a secret, or it needs the others' decoders too.
    hides_tasks: bool = False
    is_masked: bool = False
    skips_errors: bool = False
    turn_timeout: float | None = None
    #: Where batches may be channels-last: the module classes that have been tried on such.
    channels_last_classes: frozenset[str] | None = None
    mixed_precision: bool = False
    uses_onednn: bool = False
    #: Whether the user's own classes are in play, so that their pickled objects may be read.
    may_unpickle: bool = False
    #: Whether a server might ask a client for its last `train_loss` and `train_time`.
    keeps_train_record: bool = False
    #: Whether a turn that passes over `client.task_weighting` ends the run.
    requires_weighting: bool = False
    #: Whether a stack may add up its clients' updates itself, which rounds differently.
    sums_stacks: bool = False
    #: True in a worker that can reach `state_folder`. It writes large states there, and does not send them back.
    writes_states: bool = False
    #: What lanes are made of, where the device has them, how many there are, and whether they replay their steps.
    streams: type[Stream] | None = None
    lanes: int = 1
    graphs: bool = False
    state_folder: Path = field(init=False)
    _task_shares: dict[str, dict[str, float]] = field(default_factory=dict, init=False)

    @cached_property
    def engine(self) -> Engine:
        """What this process keeps between turns."""
        # A turn that is cut short may leave its model in any state, as a client that promises nothing may.
        is_unknown = not is_self_contained(self.client_class) or self.turn_timeout is not None
        return Engine(self.device, self.streams, self.lanes, self.graphs, is_unknown)

    @cached_property
    def shapes_local_parts(self) -> bool:
        return bool(overrides(self.client_class, BaseClient, "shape_local_parts"))

    @cached_property
    def device_data(self) -> DataBundle:
        """The data, on the device where it fits. Each worker works this out for its own device."""
        splits = {name: getattr(self.data, name) for name in ("train", "test", "val", "client_test")}
        device = torch.device(self.device)
        return replace(self.data, **{name: data.move_to(device) for name, data in splits.items() if data})

    @cached_property
    def loss_homes(self) -> dict[nn.Module, torch.device]:
        """Losses whose tensors are on the card while turns run, so that graphs can hold them, and where they were."""
        return modules_with_tensors(task.loss for task in self.objective.tasks.values() if self.device != "cpu")

    def task_shares(self, cid: str) -> dict[str, float]:
        """For each optional task of several, the share of a client's training samples that have it."""
        if not (self.objective.is_multi_task and self.objective.tasks_with_gaps):
            return {}
        if cid not in self._task_shares:
            if len(self._task_shares) >= REMEMBERED_CLIENTS:
                self._task_shares.clear()
            self._task_shares[cid] = task_shares(self.data.train.samples(cid), self.objective)
        return self._task_shares[cid]

    def tasks_of(self, cid: str) -> list[str] | None:
        """The tasks that a client has training samples of. None where that is all of them, or a secret."""
        lacking = [] if self.hides_tasks else [task for task, share in self.task_shares(cid).items() if not share]
        return [task for task in self.objective.tasks if task not in lacking] if lacking else None

    def uses_channels_last(self, download: ReceivedModel) -> bool:
        """Not once a server has brought in a class that was never tried, whose `view` might break."""
        return self.channels_last_classes is not None and download.own_classes <= self.channels_last_classes

    def place(self, download: ReceivedModel) -> ReceivedModel:
        """Bring the model and the data to the device, before any lane starts."""
        _ = self.device_data
        for loss in self.loss_homes:
            loss.to(self.device)
        return download.placed(self.device, self.frozen, self.engine)

    def leave_device(self) -> None:
        """Give back what `place` and the turns took on the device, for another process to use."""
        if engine := vars(self).pop("engine", None):
            engine.close()
        del engine
        vars(self).pop("device_data", None)
        # A card that has failed has an error of its own to show.
        with suppress(RuntimeError):
            for loss, home in vars(self).pop("loss_homes", {}).items():
                loss.to(home)
        give_back_memory(self.device)

"""The same jobs on a Ray cluster. No node needs the driver's files: data, code and states travel through Ray."""

import ipaddress
import itertools
import logging
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.config.environment import default_variables
from easyfl_ext.errors import ConfigError, TrainingError, import_extra
from easyfl_ext.training.numerics import allowed_cores
from easyfl_ext.transport.backend import PoolBackend, WorkerLostError
from easyfl_ext.transport.jobs import Job, Result
from easyfl_ext.transport.pickled import Pickled
from easyfl_ext.transport.worker import Briefing, Worker, pack_shared

logger = logging.getLogger(__name__)

#: How long to wait for the cluster to place a worker, when there is none. It may have to start a machine.
PATIENCE_SECONDS = 600.0
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
#: Ray's switch, despite its name, for a single node that listens on loopback alone. Ray reads it on import.
_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def _variables(address: str) -> dict[str, str]:
    return _QUIET if address else _QUIET | {_SWITCH: "0"}


def import_ray(address: str) -> ModuleType:
    with default_variables(_variables(address)):
        return import_extra("ray", "ray")


def check_ray(address: str) -> None:
    """Refuse to start a cluster that other machines could reach."""
    ray = import_ray(address)
    if not joins_cluster(address) and not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise ConfigError(
            f"A local Ray cluster would be open to the network, as Ray was imported without {_SWITCH}=0. "
            "Set that variable before the import, call ray.init() yourself, or use execution.backend=process."
        )


def joins_cluster(address: str) -> bool:
    """Whether a run takes a cluster as it finds it, and does not start one on this machine."""
    return bool(address or import_ray(address).is_initialized())


def cluster_device(address: str) -> str:
    """What `device: auto` means on a cluster."""
    with _connected(address) as ray:
        gpus = ray.cluster_resources().get("GPU", 0)
    device = "cuda" if gpus else "cpu"
    logger.info("The Ray cluster has %d GPUs now, so clients train on %s. The key device overrules it.", gpus, device)
    return device


@contextmanager
def _connected(address: str, cores: int | None = None) -> Iterator[ModuleType]:
    """Ray, on the program's own connection if it has one."""
    ray = import_ray(address)
    if ray.is_initialized():
        yield ray
        return
    local = {} if address else {"num_cpus": cores, "include_dashboard": False}
    try:
        with _keeping_sigterm(), default_variables(_variables(address)):
            try:
                ray.init(address or "local", configure_logging=False, **local)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(f"No Ray cluster answers at execution.address '{address}': {error}") from None
        yield ray
    finally:
        with _keeping_sigterm():
            ray.shutdown()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray sets handlers of its own, which abort or exit with other codes. The program's is put back, and is told."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        yield
    except SystemExit:
        if signal.signal(signal.SIGTERM, handler) is not handler:
            signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


def _for_ray(pickled: Pickled) -> Pickled:
    """Arrays lie once in each node's object store, and its workers map them."""
    return Pickled(pickled.body, [np.frombuffer(buffer, np.uint8) for buffer in pickled.buffers])


class _Actor:
    def __init__(self, briefing: Pickled, device: str) -> None:
        self._worker = Worker(briefing, device, writes_states=False)

    def greet(self) -> None:
        """Returns once the actor has been placed and has started."""

    def run(self, number: int, shared: Pickled, job: Pickled) -> Pickled:
        return _for_ray(self._worker.run(number, lambda: shared, job.open()))


@dataclass(eq=False)
class _Member:
    actor: Any
    #: Waits are on futures, since within Ray's own an exit on a signal loses its code.
    greeting: futures.Future[None]
    load: float = 0.0


class _ActorCall(NamedTuple):
    answer: futures.Future[Pickled]
    member: _Member
    cost: float


class RayBackend(PoolBackend[tuple[int, object], _ActorCall]):
    """`classes` are the user's: the modules in their folders are sent by value, as no node can import them."""

    def __init__(
        self,
        runtime: ClientRuntime,
        address: str,
        workers: int | None,
        cohort: int,
        classes: Sequence[type],
        device: str,
    ) -> None:
        """`device` is the workers'. The runtime's is this process's, which may have no GPU."""
        self._runtime, self._passes, self._cohort = runtime, itertools.count(), cohort
        self._members: list[_Member] = []
        threads, on_gpu = torch.get_num_threads(), device != "cpu"
        self._device, self._needs = "cuda" if on_gpu else "cpu", {"CPU": threads, **({"GPU": 1} if on_gpu else {})}
        # A local cluster cannot grow. Another may, for workers that wait to be placed.
        may_grow = joins_cluster(address)
        with ExitStack() as cleanup:
            for module in _own_modules(classes):
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            briefing = _for_ray(Briefing.pack(runtime))
            self._ray = cleanup.enter_context(_connected(address, max(allowed_cores(), (workers or 1) * threads)))
            cleanup.callback(self._dismiss)
            self._briefing = self._ray.put(briefing)
            placing = {"num_cpus": threads, "num_gpus": int(on_gpu), "scheduling_strategy": "SPREAD"}
            self._actor_class = self._ray.remote(**placing)(_Actor)
            room = self._room()
            if not room and not may_grow:
                raise ConfigError(f"Ray finds no room on this machine for a worker with {self._described_needs()}.")
            self._follows_room = workers is None
            self._hire(workers if workers and may_grow else max(1, min(workers or cohort, room)))
            if room < self.workers:
                logger.warning(
                    "The Ray cluster has room for %d of the %d workers asked for (execution.workers), each with %s. "
                    "The others start when it has scaled up.",
                    *(room, self.workers, self._described_needs()),
                )
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def _described_needs(self) -> str:
        return " and ".join(f"{amount} {resource}" for resource, amount in self._needs.items())

    def _room(self) -> int:
        resources = self._ray.cluster_resources()
        return min(int(resources.get(resource, 0) // amount) for resource, amount in self._needs.items())

    def _hire(self, workers: int) -> None:
        while len(self._members) < workers:
            self._members.append(self._new_member())
        self.workers = len(self._members)

    def _dismiss(self) -> None:
        while self._members:
            self._ray.kill(self._members.pop().actor)

    def _new_member(self) -> _Member:
        actor = self._actor_class.remote(self._briefing, self._device)
        return _Member(actor, actor.greet.remote().future())

    def _started_members(self) -> list[_Member]:
        """Jobs go only to workers that have started, so one that the cluster cannot place holds nothing up."""
        greetings = [member.greeting for member in self._members]
        if not futures.wait(greetings, PATIENCE_SECONDS, futures.FIRST_COMPLETED).done:
            raise TrainingError(
                f"The Ray cluster placed no worker with {self._described_needs()} in {PATIENCE_SECONDS:g} s. "
                "See `ray status`, and the keys device and execution.threads."
            )
        return [member for member in self._members if member.greeting.done()]

    def _publish(self, shared: ReceivedModel) -> tuple[int, object]:
        if self._follows_room and self.workers < self._cohort:
            self._hire(min(self._cohort, self._room()))
        return next(self._passes), self._ray.put(_for_ray(pack_shared(shared, self._runtime.frozen)))

    def _submit(self, published: tuple[int, object], job: Job[Result]) -> _ActorCall:
        member = min(self._started_members(), key=lambda member: member.load)
        member.load += job.cost
        pickled = _for_ray(Pickled.of(job.without_files(self._runtime)))
        return _ActorCall(member.actor.run.remote(*published, pickled).future(), member, job.cost)

    def _collect(self, ticket: _ActorCall) -> Any:
        errors = self._ray.exceptions
        try:
            pickled = ticket.answer.result()
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise WorkerLostError(str(error)) from error
        ticket.member.load -= ticket.cost
        # The store's memory is read-only, and is freed sooner if the result does not point into it.
        own = Pickled(pickled.body, [buffer.copy() for buffer in pickled.buffers])
        return own.open(self._runtime.frozen).deliver()

    def _recover(self, tickets: dict[int, _ActorCall], lost: int) -> list[int]:
        dead = tickets[lost].member
        self._ray.kill(dead.actor)
        self._members[self._members.index(dead)] = self._new_member()
        return [place for place, ticket in tickets.items() if ticket.member is dead]


def _own_modules(classes: Sequence[type]) -> list[ModuleType]:
    def source(module: object) -> Path | None:
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        return Path(file).resolve() if isinstance(file, str) and file.endswith(".py") and os.path.isabs(file) else None

    installed = [Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve()]

    def is_own(file: Path | None) -> bool:
        return (
            file is not None
            and not {"site-packages", "dist-packages"} & set(file.parts)
            and not any(file.is_relative_to(folder) for folder in installed)
        )

    roots = [source(sys.modules.get(name)) for name in ("__main__", *(cls.__module__ for cls in classes))]
    folders = {Path.cwd().resolve(), *(file.parent for file in roots if file and is_own(file))}
    known = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if (file := source(module)) and name == module.__name__ and name not in known and is_own(file)
        if any(file.is_relative_to(folder) for folder in folders)
    ]

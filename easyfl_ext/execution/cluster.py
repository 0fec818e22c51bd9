"""The same jobs on a Ray cluster. No node needs the driver's files: data, code and states travel through Ray."""

import itertools
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from easyfl_ext.errors import ConfigError, TrainingError, import_extra
from easyfl_ext.execution.backend import Job, PoolBackend, WorkerLostError
from easyfl_ext.execution.numerics import allowed_cores
from easyfl_ext.execution.parcel import Parcel
from easyfl_ext.execution.worker import Briefing, Worker, pack_shared

#: How long to wait for the cluster to place a worker, when none is left.
PATIENCE_SECONDS = 300.0


def import_ray(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not address:
        # Ray's switch, despite its name, for a single node that listens on loopback alone.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    return import_extra("ray", "ray")


def _for_ray(parcel: Parcel) -> Parcel:
    """Arrays lie once in each node's object store, and its workers map them."""
    return Parcel(parcel.pickled, [np.frombuffer(buffer, np.uint8) for buffer in parcel.buffers])


class _Actor:
    def __init__(self, briefing: Parcel, device: str) -> None:
        self._worker = Worker(briefing, device, writes_states=False)

    def greet(self) -> None:
        """Returns once the actor has been placed and has started."""

    def run(self, number: int, shared: Parcel, job: Parcel) -> Parcel:
        return _for_ray(Parcel.of(self._worker.run(number, lambda: shared, job.open())))


@dataclass(eq=False)
class _Member:
    actor: Any
    greeting: Any
    load: float = 0.0


class _Ticket(NamedTuple):
    answer: Any
    member: _Member
    cost: float


class RayBackend(PoolBackend):
    """`classes` are the user's: the modules in their folders are sent by value, as no node can import them."""

    def __init__(self, site: Any, address: str, workers: int | None, cohort: int, classes: Sequence[type]) -> None:
        self._ray, self._site, self._passes = import_ray(address), site, itertools.count()
        self._members: list[_Member] = []
        self._by_value = _own_modules(classes)
        self._owns_connection = not self._ray.is_initialized()
        threads, on_gpu = torch.get_num_threads(), site.device != "cpu"
        for module in self._by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            briefing = _for_ray(Briefing.pack(site))
            if self._owns_connection:
                self._connect(address, max(allowed_cores(), (workers or 1) * threads))
            resources = self._ray.cluster_resources()
            room = int(resources.get("GPU", 0) if on_gpu else resources.get("CPU", 0) // threads)
            if not room:
                raise ConfigError(f"The Ray cluster has no room for a worker on {site.device} with {threads} threads.")
            self.workers = min(workers or cohort, room)
            self._briefing, self._device = self._ray.put(briefing), "cuda" if on_gpu else "cpu"
            self._actor_class = self._ray.remote(num_cpus=threads, num_gpus=int(on_gpu), scheduling_strategy="SPREAD")(
                _Actor
            )
            self._members = [self._new_member() for _ in range(self.workers)]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for member in self._members:
            self._ray.kill(member.actor)
        for module in self._by_value:
            cloudpickle.unregister_pickle_by_value(module)
        self._members, self._by_value = [], []
        if self._owns_connection:
            self._ray.shutdown()

    def _connect(self, address: str, cores: int) -> None:
        local = {} if address else {"num_cpus": cores, "include_dashboard": False}
        try:
            self._ray.init(address or "local", configure_logging=False, **local)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"No Ray cluster answers at execution.address '{address}': {error}") from None

    def _new_member(self) -> _Member:
        actor = self._actor_class.remote(self._briefing, self._device)
        return _Member(actor, actor.greet.remote())

    def _started_members(self) -> list[_Member]:
        """Jobs go only to workers that have started, so one that the cluster cannot place holds nothing up."""
        waiting = [member.greeting for member in self._members if member.greeting is not None]
        if waiting:
            if len(waiting) == len(self._members) and not self._ray.wait(waiting, timeout=PATIENCE_SECONDS)[0]:
                raise TrainingError(f"The Ray cluster placed no worker in {PATIENCE_SECONDS:g} s. See `ray status`.")
            started = self._ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
            for member in self._members:
                member.greeting = None if member.greeting in started else member.greeting
        return [member for member in self._members if member.greeting is None]

    def _publish(self, shared: Any) -> tuple[int, Any]:
        return next(self._passes), self._ray.put(_for_ray(pack_shared(shared)))

    def _submit(self, published: tuple[int, Any], job: Job) -> _Ticket:
        member = min(self._started_members(), key=lambda member: member.load)
        member.load += job.cost
        parcel = _for_ray(Parcel.of(job.without_files(self._site)))
        return _Ticket(member.actor.run.remote(*published, parcel), member, job.cost)

    def _collect(self, ticket: _Ticket) -> Any:
        errors = self._ray.exceptions
        try:
            parcel = self._ray.get(ticket.answer)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise WorkerLostError(str(error)) from error
        ticket.member.load -= ticket.cost
        # The store's memory is read-only, and is freed sooner if the result does not point into it.
        return Parcel(parcel.pickled, [buffer.copy() for buffer in parcel.buffers]).open().deliver()

    def _recover(self, tickets: dict[int, _Ticket], lost: int) -> list[int]:
        dead = tickets[lost].member
        self._ray.kill(dead.actor)
        self._members[self._members.index(dead)] = self._new_member()
        return [place for place, ticket in tickets.items() if ticket.member is dead]


def _own_modules(classes: Sequence[type]) -> list[ModuleType]:
    def source(module: Any) -> Path | None:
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

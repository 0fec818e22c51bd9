"""Asynchronous training: clients start and finish at their own times, and the server waits for none of them."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from easyfl_ext.clock.flights import Flights
from easyfl_ext.clock.timing import Clock
from easyfl_ext.config.settings import as_settings
from easyfl_ext.errors import TrainingError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Reply, encode
from easyfl_ext.schedules import AsynchronousServer
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.server.driver import ServerDriver
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.transforms import Transform
from easyfl_ext.weights.named import Weights, difference, structure

#: After this many random draws for each free place, the free clients are so few that all are looked through.
DRAWS_A_PLACE = 20


class AsynchronousRounds:
    """A client is busy from its start until its update has been applied, so a step has each client at most once."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._flights, self._state = clock, Flights(clock), clock.federation.schedule_state
        self._structure: list[object] = []
        self._bytes_down = 0
        self._state.setdefault("version", 0)

    def advance(self, driver: ServerDriver) -> None:
        server = cast(AsynchronousServer, driver.server)
        driver.run("pre_train")
        started, tracked, staleness, bytes_up, self._bytes_down = time.perf_counter(), Metrics(), list[int](), 0, 0
        arrivals = min(server.conf.server.clients_per_round, len(driver.clients))
        size = min(server.buffer_size(server.conf), arrivals)
        for first in range(0, arrivals, size):
            cohort = driver.cohort = self._new_cohort(driver, first // size)
            staleness += self._fill_buffer(driver, cohort, min(size, arrivals - first))
            driver.selected = [ClientHandle(driver.federation, cid) for cid in cohort.sizes]
            if cohort.sizes:
                driver.aggregate()
            self._state["version"] += 1
            tracked.merge(cohort.tracked)
            bytes_up += cohort.bytes_up
        if not staleness:
            cohort.explain_emptiness()
        self._flights.save()
        for tag, value in tracked.means().items():
            server.track(tag, value)
        driver.figures |= {"bytes/up": bytes_up, "bytes/down": self._bytes_down, "clock/seconds": self._clock.now}
        driver.figures |= {"clock/staleness": statistics.fmean(staleness)} if staleness else {}
        driver.figures["round_seconds"] = time.perf_counter() - started
        driver.run("post_train")

    def finish(self, driver: ServerDriver) -> None:
        pass

    def _new_cohort(self, driver: ServerDriver, step: int) -> Cohort:
        before, self._structure = self._structure, structure(driver.model)
        if before and before != self._structure:
            raise TrainingError(
                "The server has changed the model's architecture or settings, which clients that are under way "
                "cannot follow. Change only its weights, or use a synchronous algorithm."
            )
        download = driver.download()
        download.instruction = replace(download.instruction, action="train", step=step)
        return Cohort(driver.federation, download, driver.server.conf, driver.features)

    def _fill_buffer(self, driver: ServerDriver, cohort: Cohort, size: int) -> list[int]:
        """Take in up to `size` arrivals. Returns the staleness of those that count."""
        clock, flights, conf = self._clock, self._flights, driver.server.conf
        repeats = conf.server.rounds - driver.current_round
        resting, staleness, rule = set[str](), list[int](), cohort.aggregate.rule
        # An update is clipped as it was sent, before its staleness shrinks it.
        cohort.aggregate.rule = replace(rule, transforms=())
        while cohort.answered < size:
            # Whoever arrives at one moment is in before anybody starts.
            if flights.next_time > clock.now and (comeback := self._start(driver, cohort, resting)) < flights.next_time:
                clock.now = comeback
            elif not flights:
                break
            elif arrived := flights.advance(cohort.download, repeats):
                flight, reply, sent = arrived
                resting.add(reply.cid)
                if reply.status == "done":
                    staleness.append(self._state["version"] - flight.version)
                    _weigh(driver, cohort, rule.transforms, reply, staleness[-1], sent)
                cohort.receive(reply)
        return staleness

    def _start(self, driver: ServerDriver, cohort: Cohort, resting: set[str]) -> float:
        """Give the free places to clients. If some stay free, returns when the next client that is away comes back."""
        clock, flights, server = self._clock, self._flights, cast(AsynchronousServer, driver.server)
        idle = len(driver.clients) - len(flights) - len(resting)
        free, comeback = min(server.concurrency(server.conf) - len(flights), idle), math.inf
        if free <= 0:
            return math.inf
        instruction, version = cohort.download.instruction, self._state["version"]
        conf = as_settings(instruction.conf)
        for cid in self._draws(driver, free):
            if cid in flights.cids or cid in resting:
                continue
            if not clock.is_present(cid):
                comeback = min(comeback, clock.fleet.devices(cid).after(clock.now))
            elif not cohort.admit([cid]):
                resting.add(cid)
            else:
                if not flights.has(version):
                    flights.publish(version, encode(replace(instruction, summary={}, frozen={})))
                planned = clock.planned_batches(cid, conf, cohort.download.has_batch_norm)
                flights.start(cid, version, cohort.bytes_to[cid], planned)
                self._bytes_down += cohort.bytes_to[cid]
                if not (free := free - 1):
                    return math.inf
        return comeback

    def _draws(self, driver: ServerDriver, count: int) -> Iterator[str]:
        """Clients at random, in a time that does not grow with their number. In the end, each has come up."""
        clients = driver.clients
        if not driver.server.conf.server.random_selection:
            yield from map(cid_of, clients)
            return
        generator = numpy_generator(driver.federation.seed, self._state["version"], self._flights.started, "selection")
        lucky = generator.integers(len(clients), size=DRAWS_A_PLACE * count).tolist()
        everyone = itertools.chain.from_iterable(map(generator.permutation, [len(clients)]))
        yield from (cid_of(clients[int(place)]) for place in itertools.chain(lucky, everyone))


def _weigh(
    driver: ServerDriver, cohort: Cohort, transforms: Sequence[Transform], reply: Reply, staleness: int, sent: Weights
) -> None:
    """Turn a client's change of the weights that it was `sent` into its step from the present ones."""
    layout, mixes = cohort.layout, cast(AsynchronousServer, driver.server).mixes_models
    reply.update = {name: change.to(cohort.start[name].device) for name, change in reply.update.items()}
    for transform in transforms:
        transform.on_arrival(reply, layout)
    weight = float(driver.run("staleness_weight", staleness))
    for name, change in reply.update.items():
        # Statistics always move towards the client's, and no further, so that a variance stays positive.
        is_buffer = name in layout.buffers
        if staleness and (mixes or is_buffer):
            change = change - difference(cohort.start[name], sent[name], change.dtype)
        reply.update[name] = change * (min(weight, 1.0) if is_buffer else weight)

"""Simulated time. A turn's length follows from its batches and its bytes, and never from the wall clock."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from easyfl_ext.clock.devices import Fleet
from easyfl_ext.config.settings import Settings, as_settings
from easyfl_ext.messages import Reply
from easyfl_ext.server.aggregation import Aggregate
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.transport.base import SummedChunk, add_to_sum
from easyfl_ext.transport.single_uploads import SingleUploads
from easyfl_ext.version import predates

#: A backward pass takes about twice the work of a forward pass.
FORWARD_SHARE = 1 / 3


@dataclass
class Clock:
    """The time is in the federation's `schedule_state`, so checkpoints keep it."""

    federation: RunContext
    fleet: Fleet
    #: In a synchronous round, how many clients the server wants.
    places: int = 0

    @property
    def now(self) -> float:
        return self.federation.schedule_state.get("seconds", 0.0)

    @now.setter
    def now(self, seconds: float) -> None:
        self.federation.schedule_state["seconds"] = seconds

    @property
    def is_selective(self) -> bool:
        """Whether a round may close before all its clients are in."""
        return self.fleet.options.deadline is not None or self.fleet.options.over_selection > 1

    def to_start(self, places: int) -> int:
        """How many clients start in a round that wants this many."""
        self.places = places
        # 1.1 * 10 is a little more than 11.
        return math.ceil(round(self.fleet.options.over_selection * places, 9))

    def is_present(self, cid: str) -> bool:
        return not self.fleet.has_absences or self.fleet.devices(cid).is_present(self.now)

    def candidates(self, clients: Sequence[ClientHandle]) -> Sequence[ClientHandle]:
        """The clients that are there. If none is, the time passes until one comes back."""
        if not self.fleet.has_absences or not len(clients):
            return clients
        returns = [self.fleet.devices(cid_of(client)).after(self.now) for client in clients]
        self.now = now = min(returns)
        return [client for client, time in zip(clients, returns, strict=True) if time == now]

    def planned_batches(self, cid: str, conf: Settings, has_batch_norm: bool) -> int:
        """What the config asks of a turn."""
        size = self.federation.transport.size(cid, "train")
        an_epoch = size // conf.batch_size if conf.drop_last else math.ceil(size / conf.batch_size)
        if has_batch_norm and size % conf.batch_size == 1 and not conf.drop_last:
            an_epoch -= 1  # A lone sample joins the batch before it.
        steps = (conf.local_steps or 0) * conf.virtual_batch_multiplier
        return sum(steps or epochs * an_epoch for epochs in self.federation.client_class.run_epochs_calls(conf))

    def arrival(self, reply: Reply, start: float, bytes_down: int, planned: int) -> float:
        """When a reply reaches the server. A turn whose batches went uncounted is taken to have run as planned."""
        batches = reply.batches or (0 if predates(3) else reply.loaded)
        if reply.status == "done" and not batches:
            self.federation.warn_once(
                "Clients train in a loop of their own and on a loader of their own, so the clock counts the batches "
                "that the config asks for (client.local_epoch and client.batch_size, or client.local_steps)."
            )
        device = self.fleet.devices(reply.cid)
        return device.after(start, device.seconds(bytes_down, batches or planned, reply.bytes))

    def poll(self, asked: Mapping[str, tuple[int, int, float]]) -> None:
        """Wait for clients that answer a question. Each has its bytes down, its bytes up and the batches it read."""
        start = self.now
        for cid, (bytes_down, bytes_up, batches) in asked.items():
            device = self.fleet.devices(cid)
            seconds = device.seconds(bytes_down, batches * FORWARD_SHARE, bytes_up)
            self.now = max(self.now, device.after(start, seconds))

    def race(self, cohort: Cohort, cids: Sequence[str]) -> Iterator[SummedChunk[Aggregate]]:
        """A synchronous round's deliveries, without those that come too late. The round's time then has passed."""
        start, rule, conf = self.now, cohort.aggregate.rule, as_settings(cohort.download.instruction.conf)

        def arrival(reply: Reply) -> float:
            planned = self.planned_batches(reply.cid, conf, cohort.download.has_batch_norm)
            return self.arrival(reply, start, cohort.bytes_to[reply.cid], planned)

        if not self.is_selective:
            for delivery in cohort.deliveries(cids, rule):
                self.now = max([self.now, *map(arrival, delivery.replies)])
                yield delivery
            return
        # Only a finished turn shows its bytes, so no update may join a sum before the winners are known.
        entries = (
            _Entry(arrival(reply), delivery.total.restore(reply), delivery.models.get(reply.cid))
            for delivery in cohort.deliveries(cids, SingleUploads())
            for reply in delivery.replies
        )
        timely = self._first_in(entries, start + (self.fleet.options.deadline or math.inf))
        cohort.late = len(cids) - len(timely)
        for entry in timely:
            download = cohort.download_of(entry.reply.cid)
            total = rule.start(download.layout)
            add_to_sum(total, entry.reply, download.instruction)
            yield SummedChunk([entry.reply], total, {} if entry.model is None else {entry.reply.cid: entry.model})

    def _first_in(self, entries: Iterable["_Entry"], deadline: float) -> list["_Entry"]:
        """Those that arrive before the round closes, in their own order. Of two at one time, the earlier is first."""
        places = self.places if self.fleet.options.over_selection > 1 else math.inf
        kept, closes, last = list[_Entry](), (deadline, math.inf), self.now
        for place, entry in enumerate(entries):
            kept.append(replace(entry, place=place))
            last = max(last, entry.time)
            if len(kept) >= places and len(done := sorted(e.rank for e in kept if e.reply.status == "done")) >= places:
                closes = min(closes, done[self.places - 1])
            elif kept[-1].rank <= closes:
                continue
            for late in (other for other in kept if other.rank > closes):
                self.federation.transport.discard(late.reply.cid)
            kept = [other for other in kept if other.rank <= closes]
        self.now = min(closes[0], last)
        return kept


@dataclass
class _Entry:
    time: float
    reply: Reply
    model: nn.Module | None
    place: int = 0

    @property
    def rank(self) -> tuple[float, float]:
        return self.time, self.place

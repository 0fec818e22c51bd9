"""The turns that are under way in an asynchronous run, and the versions of the model that they started from.

A turn is a function, so a flight is only a few numbers until it is nearly due, and runs again after a resume.
"""

import heapq
from typing import NamedTuple, cast

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.clock.timing import Clock
from easyfl_ext.messages import Instruction, Reply, decode
from easyfl_ext.weights import Weights

#: The turns that are due next run together, so that workers have something to share. It changes no result.
RUN_AHEAD = 16


class Flight(NamedTuple):
    """`time` is when its planned training ends, and once it `is_timed` by its real batches and bytes, its arrival."""

    time: float
    number: int
    cid: str
    version: int
    start: float
    bytes_down: int
    planned: int
    is_timed: bool = False


class Flights:
    def __init__(self, clock: Clock) -> None:
        self._clock, state = clock, clock.federation.schedule_state
        self._heap = [Flight(*flight) for flight in state.get("flights", ())]
        #: By version, the encoded instruction, for as long as a flight needs it.
        self._versions: dict[int, bytes] = state.setdefault("versions", {})
        self._users: dict[int, int] = state.setdefault("version_users", {})
        self.started: int = state.get("started", 0)
        self.cids = {flight.cid for flight in self._heap}
        self._replies: dict[str, Reply] = {}

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def next_time(self) -> float:
        return self._heap[0].time if self._heap else float("inf")

    def has(self, version: int) -> bool:
        return version in self._versions

    def publish(self, version: int, encoded: bytes) -> None:
        self._versions[version], self._users[version] = encoded, 0

    def start(self, cid: str, version: int, bytes_down: int, planned: int) -> None:
        now, device = self._clock.now, self._clock.fleet.devices(cid)
        due = device.after(now, device.seconds(bytes_down, planned))
        heapq.heappush(self._heap, Flight(due, self.started, cid, version, now, bytes_down, planned))
        self.started += 1
        self._users[version] += 1
        self.cids.add(cid)

    def advance(self, download: ReceivedModel, repeats: float) -> tuple[Flight, Reply, Weights] | None:
        """Let the time pass until the next event. An arrival gives its flight, its reply and the weights it got."""
        flight = self._heap[0]
        # The server may have waited for answers to a question meanwhile.
        self._clock.now = max(self._clock.now, flight.time)
        if flight.cid not in self._replies:
            due = heapq.nsmallest(RUN_AHEAD, self._heap)
            turns = {other.cid: self._versions[other.version] for other in due if other.cid not in self._replies}
            self._clock.federation.leave_out_decoders(download, turns)
            replies = self._clock.federation.transport.train_apart(download, turns, repeats)
            self._replies.update((reply.cid, reply) for reply in replies)
        if not flight.is_timed:
            arrival = self._clock.arrival(self._replies[flight.cid], flight.start, flight.bytes_down, flight.planned)
            heapq.heapreplace(self._heap, flight._replace(time=max(arrival, flight.time), is_timed=True))
            return None
        heapq.heappop(self._heap)
        self.cids.remove(flight.cid)
        sent = cast(Instruction, decode(self._versions[flight.version]))
        self._users[flight.version] -= 1
        if not self._users[flight.version]:
            del self._users[flight.version], self._versions[flight.version]
        return flight, self._replies.pop(flight.cid), sent.weights

    def save(self) -> None:
        """Put what a checkpoint needs into the schedule's state."""
        self._clock.federation.schedule_state.update(flights=list(map(list, self._heap)), started=self.started)

"""Simulated clients' devices: how fast each computes and sends, and when it is away."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from easyfl_ext.config.settings import Settings
from easyfl_ext.seeding import derive_seed, numpy_generator

#: Bytes a second on a link of 1 Mbit/s.
MEGABIT = 1e6 / 8
#: A wait this short is the rounding of a time, and none.
_INSTANT = 1e-6
Span = tuple[float, float]


@dataclass(frozen=True)
class Profile:
    """One device. Its links are in Mbit/s. It is there in the `present` spans of each `period`, or else always."""

    step_seconds: float
    download: float
    upload: float
    present: Sequence[Span] = ()
    period: float = math.inf
    #: How far into its period the device is when the run begins.
    shift: float = 0.0

    def seconds(self, bytes_down: int, batches: float, bytes_up: int = 0) -> float:
        return (bytes_down / self.download + bytes_up / self.upload) / MEGABIT + batches * self.step_seconds

    def after(self, start: float, seconds: float = 0.0) -> float:
        """When the device, which pauses while it is away, has worked for `seconds` since `start` and is there."""
        if not self.present:
            return start + seconds
        laps, now = divmod(start + self.shift, self.period)
        owed = seconds + sum(min(max(now - first, 0.0), last - first) for first, last in self.present)
        more, owed = divmod(owed, sum(last - first for first, last in self.present))
        for first, last in self.present:
            if owed < last - first:
                break
            owed -= last - first
        end = (laps + more) * self.period + first + owed - self.shift
        return end if end > start + seconds + _INSTANT else start + seconds

    def is_present(self, time: float) -> bool:
        return self.after(time) == time


#: A client's device, by the client's id.
Devices = Callable[[str], Profile]


@dataclass(frozen=True)
class Fleet:
    """All clients' devices, and the section `clock` that they come from."""

    options: Settings
    devices: Devices
    #: Whether any of them is ever away.
    has_absences: bool
    #: Of the trace file's devices, where there is one.
    digest: str


def generated_devices(options: Settings, seed: int) -> Devices:
    """Equal or log-normal ones, each made when it is asked for, so that any number of clients costs nothing."""
    link = options.bandwidth or math.inf
    median = Profile(options.step_seconds, link, link)
    if options.speeds == "equal":
        return lambda cid: median

    def lognormal(cid: str) -> Profile:
        slowness, narrowness = numpy_generator(seed, cid, "device").lognormal(0.0, options.spread, 2).tolist()
        return Profile(median.step_seconds * slowness, link / narrowness, link / narrowness)

    return lognormal


def sometimes_away(devices: Devices, options: Settings, seed: int) -> Devices:
    """Each is away for one stretch of `away_share` of every period, at a time of its own."""
    period = options.period
    present = ((0.0, period * (1 - options.away_share)),)
    return lambda cid: replace(
        devices(cid), present=present, period=period, shift=period * derive_seed(seed, cid, "away") / 2**63
    )

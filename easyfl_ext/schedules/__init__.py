"""When clients train, and when their updates reach the model."""

from easyfl_ext.schedules.asynchronous import AsynchronousServer
from easyfl_ext.schedules.synchronous import Schedule, SynchronousRounds

__all__ = ["AsynchronousServer", "Schedule", "SynchronousRounds"]

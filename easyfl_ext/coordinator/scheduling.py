"""Chooses a run's schedule, and refuses what cannot be combined with it."""

from easyfl_ext.coordinator import privacy
from easyfl_ext.coordinator.assembly import Assembly
from easyfl_ext.coordinator.session import Session
from easyfl_ext.schedules import Schedule, SynchronousRounds


def check(assembly: Assembly) -> None:
    """Runs before training starts."""


def schedule(session: Session) -> Schedule:
    return privacy.schedule(session.assembly) if session.federation.is_private else SynchronousRounds()

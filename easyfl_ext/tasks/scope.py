"""The turn in progress, for objects that users build themselves and so cannot be handed it: loaders and trainers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from easyfl_ext.figures.ledger import Ledger
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks.objective import Objective


@dataclass
class TurnScope:
    """A turn's random address, how it should run its batches, and what it has to report."""

    address: tuple[object, ...]
    objective: Objective | None = None
    #: The tasks that the client trains, where it lacks some and that is no secret.
    tasks: tuple[str, ...] | None = None
    #: The hook that is running.
    stage: str = ""
    avoid_lone_samples: bool = False
    #: `site.min_count`, in a run that has it: no batch, and no mean of one class, may rest on fewer rows.
    min_count: int = 1
    #: Whether the server gets what this turn sends only within a sum over all clients.
    is_masked: bool = False
    #: Whether the personal model has parts of the client's own that never trained. `personalize` may say so too.
    is_untrained: bool = False
    #: The batches that shuffled loaders have given out, for whatever loop.
    loaded: int = 0
    channels_last: bool = False
    mixed_precision: bool = False
    uses_onednn: bool = False
    shuffles: int = 0
    #: The batches that the step loop has trained on.
    batches: int = 0
    metrics: Metrics = field(default_factory=Metrics)
    warnings: list[str] = field(default_factory=list)
    after_upload: list[Callable[[], None]] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    #: The worker's `Lane` that the turn runs in, if any.
    lane: Any = None
    #: True while built-in code trains, which needs no loss as a number before the ledger is read.
    may_defer: bool = False
    #: Gives a trainer's `Step` what the client adds to it, such as `pre_step` and `post_step`.
    adapt_step: Callable[[Any], None] = lambda _: None
    #: The client's `TaskWeighting`, unless its tasks' weights are fixed.
    task_weighting: Any = None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    @contextmanager
    def entered(self) -> Iterator["TurnScope"]:
        token = current_turn.set(self)
        try:
            yield self
        finally:
            current_turn.reset(token)


current_turn: ContextVar[TurnScope | None] = ContextVar("current_turn", default=None)
#: True while turns run only to check a GPU's fast path. They are cut short, and nothing of them is kept.
in_proof: ContextVar[bool] = ContextVar("in_proof", default=False)


def turn_scope() -> TurnScope:
    """The turn in progress. Outside a run, as in a unit test, it is a blank one whose reports go nowhere."""
    return current_turn.get() or TurnScope(())

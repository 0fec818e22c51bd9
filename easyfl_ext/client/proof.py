"""Before a process relies on lanes and graphs, it shows on its own card that they give the bits of ordinary steps.

A turn is a function, so some of the run's first turns can be taken both ways, cut short, and thrown away.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from easyfl_ext.client.turn import Outcome
from easyfl_ext.errors import CardError, first_line
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.values import Held
from easyfl_ext.tasks.nested import list_tensors
from easyfl_ext.tasks.scope import in_proof
from easyfl_ext.training.fast import cuda
from easyfl_ext.training.fast.lanes import Engine
from easyfl_ext.weights.copy_on_write import raw_bytes

logger = logging.getLogger(__name__)
#: How many clients take part, unless they train as one stack.
CLIENTS = 4
#: Even clients of a single step get as far as a replay in so many passes.
PASSES = 3
#: A lane holds the memory of its ordinary steps, that of its graphs, and the copies by which those are checked.
LANE_MEMORY = 3
#: Runs the turns. Gives their outcomes, and the tensors of any sums that their uploads went into.
Turns = Callable[[], tuple[Sequence[Outcome], Sequence[Tensor]]]


def is_due(engine: Engine, clients: int) -> bool:
    """Before the first job of so many clients. One with a single client shows nothing of lanes side by side."""
    lanes = min(clients, engine.width)
    return engine.streams is not None and engine.proven_lanes < min(lanes, 2) and (engine.graphs or lanes > 1)


def prove(engine: Engine, turns: Turns, clients: int) -> None:
    """Leave the engine on its fast path only if `turns` give the same bits there. Place the model and data first."""
    engine.proven_lanes, token = min(clients, engine.width), in_proof.set(True)
    warnings = list(engine.warnings)
    try:
        with preserved_streams():
            fault = "" if _agree(engine, turns) else "gave other bits than ordinary steps"
    except CardError:
        raise
    except Exception as error:
        fault = f"failed ({first_line(error)[:200]})"
    finally:
        in_proof.reset(token)
    captured, has_replayed = engine.counts["captured"], engine.counts["replayed"] > 0
    engine.counts.clear()
    if fault:
        engine.restart(1, graphs=False)
        engine.warnings[:] = [
            *warnings,
            f"In the check at the start, lanes and graphs {fault}, so the run takes ordinary steps on one lane. "
            "execution.graphs=false execution.lanes=1 skips the check.",
        ]
    elif engine.is_fast:
        engine.counts["captured"] = captured
        logger.info("Checked on this card: lanes%s give the bits of ordinary steps.", " and graphs" * has_replayed)


def _agree(engine: Engine, turns: Turns) -> bool:
    def digest() -> bytes:
        return _digest(*turns())

    width, graphs = engine.width, engine.graphs
    # Ordinary steps go first, so that cuDNN chooses its algorithms while memory is plentiful.
    engine.restart(1, graphs=False)
    before = cuda.held_memory(engine.device)
    expected = engine.attempt(digest)
    needed = LANE_MEMORY * (cuda.held_memory(engine.device) - before)
    engine.restart(width, graphs)
    if needed > 0 and (room := cuda.free_memory(engine.device) // needed) < width:
        engine.shrink_to(max(room, 1), graphs and room > 0)
    for done in range(PASSES):
        if engine.attempt(digest) != expected:
            return False
        if done and (engine.counts["replayed"] or not engine.graphs):
            break
        # The next pass shows whether a lane passes anything on from one client to another.
        engine.rotate()
    return True


def _digest(outcomes: Sequence[Outcome], sums: Sequence[Tensor]) -> bytes:
    """Of all that turns compute. What else they log or save may be a time, which never repeats."""
    digest = hashlib.blake2b()
    for outcome in outcomes:
        losses = {tag: value for tag, value in outcome.reply.tracked.settled().means().items() if "loss" in tag}
        digest.update(repr((outcome.reply.status, losses)).encode())
    for tensor in (*sums, *(tensor for outcome in outcomes for tensor in _tensors_of(outcome))):
        digest.update(raw_bytes(tensor))
    return digest.digest()


def _tensors_of(outcome: Outcome) -> Iterable[Tensor]:
    yield from list_tensors((outcome.reply.update, outcome.reply.extras))
    if outcome.model is not None:
        yield from (parameter for parameter in outcome.model.parameters() if parameter.requires_grad)
    if isinstance(outcome.state, Held):
        # Its other tensors may be the bytes of pickled objects.
        yield from (tensor for tensor in outcome.state.parts()[1] if tensor.is_floating_point())

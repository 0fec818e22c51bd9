"""Evaluates a model. On a GPU its forward pass is replayed, and many batches are measured at once."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.inspection import is_core
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Batch, Target, Value, list_tensors
from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.training.batches import as_pair, batch_mover, sample_count
from easyfl_ext.training.fast.products import chosen_kernel
from easyfl_ext.training.fast.replay import Program, not_replayed, own_copy
from easyfl_ext.training.step import model_obstacle, models_code, models_key
from easyfl_ext.types import Device

#: Outputs and targets that wait to be measured together take about this much memory.
JOINED_BYTES = 32 * 2**20
Prediction = tuple[object, Target, int]


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    objective: Objective,
    device: Device,
    loss_fn: Callable[..., Tensor] | None = None,
) -> Metrics:
    """The model's losses and metrics over samples, with dropout off and statistics at rest.

    Args:
        model: It is left in the mode that it had.
        batches: Each is (inputs, target).
        objective: The tasks, with their losses and metrics.
        device: Where the model lies.
        loss_fn: From (output, target) to a batch's mean loss, in place of the objective's.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    metrics, forward, lane = Metrics(), _forward_of(model, objective), turn_scope().lane
    given = 2 if objective.call.target_name else 1
    predictions: Iterable[Prediction] = (
        (forward(batch[:given]), batch[1], sample_count(batch))
        for batch in map(batch_mover(model, device), map(as_pair, batches))
    )
    is_plain_mean = not objective.takes_model_loss and all(is_core(t.loss) for t in objective.tasks.values())
    if loss_fn not in (None, objective):
        # A client's own loss function may depend on what is in a batch, so it gets the batches as one.
        joins = not type(loss_fn).__module__.startswith("torch.")
    else:
        joins = bool(lane and lane.stream and is_plain_mean)
    if joins:
        predictions = _joined(predictions)
    for output, target, count in predictions:
        objective.measure(output, target, count, metrics, loss_fn)
    for module, was_training in modes:
        module.training = was_training
    return metrics.settled()


def _forward_of(model: nn.Module, objective: Objective) -> Callable[[tuple[object, ...]], object]:
    """A function of (inputs,), or of (inputs, target) for a model that takes both."""

    def forward(given: tuple[object, ...]) -> object:
        with chosen_kernel():
            return objective.call(model, *cast(Batch, given))

    scope = turn_scope()
    lane = scope.lane
    if lane is None or lane.stream is None:
        return forward
    obstacle = model_obstacle(model, lane)
    if lane.replayer is None or obstacle:
        if lane.replayer and obstacle:
            scope.warn(not_replayed(obstacle))
        return lambda given: forward(own_copy(given))
    program = Program(
        ("evaluation", models_key(model, lane)), [model], models_code(lane.lent), counted_as="evaluation "
    )
    replay = lane.replayer.start(program, scope.warn)
    return lambda given: replay.run(forward, given)


def _joined(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    for outline, alike in itertools.groupby(predictions, _outline):
        for first in alike:
            size = sum(tensor.nbytes for tensor in list_tensors(first[:2]))
            group = [first, *itertools.islice(alike, JOINED_BYTES // max(size, 1) if outline else 0)]  # noqa: B031
            outputs, targets, counts = zip(*group, strict=True)
            yield (_join(outputs), _join(targets), sum(counts)) if len(group) > 1 else first


def _outline(prediction: Prediction) -> list[object] | None:
    """Equal for predictions that can be joined along their first axis, and None for any that cannot."""
    outline: list[object] = []
    for side in prediction[:2]:
        for name, part in side.items() if isinstance(side, dict) else [("", side)]:
            if not isinstance(part, Tensor) or part.shape[:1] != (prediction[2],):
                return None
            outline.append((name, part.shape[1:], part.dtype))
    return outline


def _join(parts: tuple[Value, ...]) -> Value:
    if isinstance(parts[0], dict):
        return cast(Value, {key: _join(tuple(cast(dict[str, Tensor], own)[key] for own in parts)) for key in parts[0]})
    return cast(Value, torch.cat(cast(tuple[Tensor, ...], parts)))

"""What a site's reply must be like before a server uses it."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from easyfl_ext import messages
from easyfl_ext.deploy.description import first_difference, kinds_of
from easyfl_ext.deploy.protocol import printable
from easyfl_ext.figures.ledger import all_finite
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, MessageError, Reply
from easyfl_ext.sums.figures import is_evidence
from easyfl_ext.tasks import Objective
from easyfl_ext.transforms.codecs import Coding
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import Weights, sum_type

MOST_TAGS, LONGEST_TAG, MOST_WARNINGS, DEEPEST_EXTRAS = 100_000, 300, 20, 8


def expected_tensors(instruction: Instruction) -> Weights:
    """Tensors without memory, of the types and shapes that a reply to this instruction has."""
    layout, expected = instruction.layout, {}
    for name in layout.sent if instruction.action == "train" else ():
        own = instruction.weights[name]
        kind = sum_type(own.dtype) if name in layout.parameters else torch.promote_types(own.dtype, torch.float64)
        expected[name] = torch.empty((), dtype=own.dtype if instruction.wants_weights else kind).expand(own.shape)
    return expected


def checked(
    message: bytes | memoryview, cid: str, instruction: Instruction, coding: Coding | None, objective: Objective
) -> Reply:
    """The reply of the client `cid`, whatever it calls itself, or else a `MessageError`."""
    reply = messages.decode(message)
    if not isinstance(reply, Reply) or reply.status == "failed":
        raise MessageError("it holds no reply")
    if reply.status == "not_finite" and instruction.action == "train":
        return Reply(cid, "not_finite")
    reply.cid, reply.warnings = cid, list(map(printable, reply.warnings[:MOST_WARNINGS]))
    amounts = (reply.weight, reply.buffer_weight, reply.size, reply.bytes, reply.batches, *reply.shares.values())
    if not all(0 <= amount < 1e30 for amount in amounts):
        raise MessageError("one of its weights or counts is negative, or beyond any size")
    expected = expected_tensors(instruction)
    if reply.code:
        _decode(reply, coding, {name: expected[name] for name in instruction.layout.parameters if name in expected})
    sent, other = (reply.weights, reply.update) if instruction.wants_weights else (reply.update, reply.weights)
    if instruction.wants_weights:
        # A client's `compression` may have narrowed the types.
        sent.update({name: own.to(expected[name].dtype) for name, own in sent.items() if _is_like(own, expected, name)})
    if difference := first_difference(kinds_of(expected), kinds_of(sent)) or first_difference({}, kinds_of(other)):
        raise MessageError(f"its tensors are not the model's: {printable(difference)}")
    extras = [tensor for _, tensor in _extras(reply.extras)]
    _check_figures(reply.tracked, objective)
    _check_figures(reply.measured, objective)
    if instruction.action == "train" and not all_finite([*sent.values(), *extras]):
        return Reply(cid, "not_finite")
    return reply


def check_sum(reply: Reply, instruction: Instruction, objective: Objective) -> None:
    """The masked sum of all sites' replies. Nobody can tell which site is at fault."""
    expected = kinds_of(expected_tensors(instruction)) if reply.update else {}
    if difference := first_difference(expected, kinds_of(reply.update)):
        raise MessageError(f"its tensors are not the model's: {printable(difference)}")
    _check_figures(reply.tracked, objective)
    _check_figures(reply.measured, objective)


def misfits(replies: Mapping[str, Reply]) -> dict[str, str]:
    """Extras and tallies are summed over sites. By site, what has another shape than it has at most of them."""
    shapes = {site: _summed_shapes(reply) for site, reply in replies.items()}
    votes: dict[str, Counter[object]] = {}
    for own in shapes.values():
        for name, shape in own.items():
            votes.setdefault(name, Counter())[shape] += 1
    usual = {name: counts.most_common(1)[0][0] for name, counts in votes.items()}
    odd = {site: [name for name, shape in own.items() if shape != usual[name]] for site, own in shapes.items()}
    return {site: f"its {printable(names[0])} is not shaped as the others'" for site, names in odd.items() if names}


def _summed_shapes(reply: Reply) -> Tree:
    shapes: Tree = {}
    for path, tensor in _extras(reply.extras):
        shapes |= {f"extras{json.dumps(path[:end], default=str)}": "dict" for end in range(1, len(path))}
        shapes[f"extras{json.dumps(path, default=str)}"] = tuple(tensor.shape)
    for part in ("measured", "tracked"):
        shapes |= {f"{part}[{key}]": tuple(counts.shape) for key, counts in getattr(reply, part).tallies.items()}
        shapes |= {f"{part}[{key}]": own[0][0].shape[1] for key, own in getattr(reply, part).kept.items()}
    return shapes


def _is_like(tensor: Tensor, expected: Weights, name: str) -> bool:
    return name in expected and tensor.is_floating_point() and expected[name].is_floating_point()


def _decode(reply: Reply, coding: Coding | None, like: Weights) -> None:
    if coding is None:
        raise MessageError("it is compressed, and compression.upload is none")
    try:
        reply.update, reply.code = coding.decoded(reply.code, like) | reply.update, b""
    except Exception as error:
        raise MessageError(f"the codec cannot read its update ({type(error).__name__})") from None


def _extras(extras: Tree, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    for name, value in list(extras.items()):
        if isinstance(value, dict) and len(path) < DEEPEST_EXTRAS:
            yield from _extras(value, (*path, name))
            if not value:
                del extras[name]
        elif isinstance(value, Tensor) and _is_summable(value):
            yield (*path, name), value
        else:
            raise MessageError("its extras hold more than tensors in dicts")


def _is_summable(tensor: Tensor) -> bool:
    try:
        torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.int64)
    except RuntimeError:
        return False
    return True


def _check_figures(metrics: Metrics, objective: Objective) -> None:
    tags, weights = [*metrics.sums(), *metrics.tallies], [weight for _, weight in metrics.sums().values()]
    if len(tags) > MOST_TAGS or not all(len(tag) <= LONGEST_TAG and tag.isprintable() for tag in tags):
        raise MessageError("its figures have too many names, or ones that cannot be logged")
    has_rows = not all(is_evidence(key, batches, objective) for key, batches in metrics.kept.items())
    if has_rows or not all(0 <= weight < math.inf for weight in weights):
        raise MessageError("its figures are not weighted means and counts")
    try:
        trial = Metrics()
        trial.merge(metrics)
        objective.figures(trial)
    except Exception as error:
        raise MessageError(f"its figures cannot be computed ({type(error).__name__})") from None

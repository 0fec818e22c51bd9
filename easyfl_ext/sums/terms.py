"""A client's reply as terms of sums, and those sums as one reply of all clients."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import TrainingError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Reply, SummedReply
from easyfl_ext.sums import figures
from easyfl_ext.sums.fixed_point import WIDE_FRACTION, Path, Terms, Vector, term
from easyfl_ext.sums.holders import FLAG, Holders
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.measuring import STRAYS, UNTRAINED, tag_of
from easyfl_ext.tasks.scores import bins_of_histogram, histograms_of_bins
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout

UPDATE = "update"
#: Below this total, the rounding of the weighted updates would show in their mean.
LEAST_WEIGHT = 2**-10
#: A figure beyond this counts as not finite.
_LARGEST = 1e50
#: The cells of a task's histograms of scores: in all, and at least and at most in one.
_CELLS, _FEWEST_CELLS, _MOST_CELLS = 2**19, 2**8, 2**14
_PLAIN = "or train without masks: server.secure_aggregation=false, with site.shares_updates at each real site."


def require_done(reply: Reply) -> None:
    if reply.status != "done":
        raise TrainingError(
            f"Client '{reply.cid}' returned NaN or infinity, and a masked sum cannot leave a client out. "
            "Start a new run with a lower learning rate (client.optimizer.lr), or client.clip_grad."
        )


def of_training(reply: Reply, layout: Layout) -> Terms:
    if reply.group:
        raise TrainingError(f"A client has joined a group, which a masked sum cannot keep apart. Join none, {_PLAIN}")
    terms: Terms = {}
    for names, weight in ((layout.parameters, reply.weight), (layout.buffers, reply.buffer_weight)):
        for name in (name for name in names if name in reply.update):
            if share := weight * reply.shares.get(name, 1.0):
                terms |= term(("weight", name), torch.tensor(share, dtype=torch.float64))
                # A client that has left a tensor as it was hides nobody's change.
                terms |= term((UPDATE, name), reply.update[name], share) if _has_nonzero(reply.update[name]) else {}
    sent = set(layout.sent)
    for path, values in _leaves(reply.extras, ("extras",)):
        # Nor does it hide anybody's extra for that tensor, such as a control variate.
        is_idle = path[-1] in sent and not _has_nonzero(values)
        terms |= _flag("zero", *path) if is_idle else term(path, values)
    return terms | _of_figures("tracked", reply.tracked)


def training_reply(total: Vector, holders: Holders, zeros: dict[str, Tensor]) -> Reply:
    """The weighted mean of the updates, with `zeros` where there is none, and the sums of the rest."""
    has_updates = any(slot.path[0] == "weight" for slot in holders.counts)
    reply = Reply("", update=dict(zeros) if has_updates else {}, buffer_weight=1.0)
    reply.tracked = _figures("tracked", total, holders)
    weights = {slot.path[1]: float(total.tensor(slot)) for slot in total.places if slot.path[0] == "weight"}
    # Buffers are summed in float64, and weigh apart.
    narrow = [weights[slot.path[1]] for slot in total.places if slot.path[0] == UPDATE and not slot.is_wide]
    if narrow and max(narrow) < LEAST_WEIGHT:
        raise TrainingError(
            f"The clients' aggregation_weight sums to less than {LEAST_WEIGHT:.0e}, too little for the rounding of a "
            f"masked sum. Scale it up, {_PLAIN}"
        )
    lone = {slot.path for slot in holders.lone}
    for path in (path for path in holders.flags("zero") if path not in lone):
        _put(reply.extras, path[1:], zeros[str(path[-1])])
    for slot in total.places:
        if slot.path[0] == UPDATE:
            reply.update[str(slot.path[1])] = total.tensor(slot, weights[slot.path[1]])
        elif slot.path[0] == "extras":
            _put(reply.extras, slot.path[1:], total.tensor(slot))
    return reply


def of_test(reply: Reply, rows: int, objective: Objective, spec: DataSpec) -> Terms:
    """`reply` has the figures that `figures.told_figures` lets out, of so many rows."""
    measured = reply.measured
    if UNTRAINED in measured.tallies:
        return _flag(UNTRAINED)
    terms = _flag("evaluated") | _of_figures("tracked", reply.tracked)
    for key in figures.flags_of(objective):
        terms |= _flag(STRAYS, key) if measured.tallies.pop(key, 0) else {}
    for kind in sorted(figures.withheld_evidence([measured], objective)):
        terms |= _flag("withheld", kind)
    # Nobody knows yet whether another client withholds its evidence.
    figures.add_own_values(measured, rows, objective, {score.evidence for *_, score in figures.scores(objective)})
    for task, evidence in dict.fromkeys((task, score.evidence) for task, _, score in figures.scores(objective)):
        for parts in measured.kept.get(key := tag_of(evidence, task), ()):
            if not _are_modest(*parts):
                terms |= _flag("withheld", evidence)
            elif evidence == "moments":
                terms |= term(("measured", key, "moments"), _raw_moments(*parts))
            else:
                cells = max(_FEWEST_CELLS, min(_MOST_CELLS, _CELLS // math.prod(spec.outputs.get(task, ()))))
                for column, side, counts in histograms_of_bins(parts[0], cells):
                    terms |= term(("measured", key, "histogram", column, side), counts)
    return terms | _of_figures("measured", measured)


def test_replies(total: Vector, holders: Holders, objective: Objective) -> Iterator[Reply]:
    for _ in range(holders.flags(UNTRAINED).get((), 0)):
        (untrained := Reply("")).measured.tally(UNTRAINED, torch.ones((), dtype=torch.long))
        yield untrained
    measured = _figures("measured", total, holders)
    for key, *_ in holders.flags(STRAYS):
        measured.tally(str(key), torch.ones((), dtype=torch.long))
    withheld = {str(kind) for kind, *_ in holders.flags("withheld")}
    # The histogram of a class that one client alone has is that client's, and the others' would miss the class.
    withheld |= {"rows" for slot in holders.lone if slot.path[0] == "measured" and slot.path[1] in measured.kept}
    figures.settle_evidence(measured, withheld, objective)
    # Without a task that one client alone has, the figures are not those of the whole set.
    lone = [slot.path[1] for slot in holders.lone if slot.path[0] == "measured" and slot.path[-1] == "mean"]
    is_whole = not any(str(tag).partition("/")[0] == "loss" for tag in lone)
    if not is_whole:
        objective.warn_once("The figures of a set or a task that one client alone has stay with that client.")
    count = holders.flags("evaluated").get((), 0) if is_whole else 0
    yield SummedReply("", measured=measured, tracked=_figures("tracked", total, holders), clients=count)


def _has_nonzero(values: Tensor) -> bool:
    """`any` would read on after the first."""
    return any(part.any() for part in values.flatten().split(2**16))


def _flag(*path: str | int) -> Terms:
    return term((FLAG, *path), [])


def _leaves(extras: Tree, path: Path) -> Iterator[tuple[Path, Tensor]]:
    for name, value in extras.items():
        if type(name) not in (str, int):
            raise TrainingError(f"In a masked sum the keys of extras are texts or whole numbers, not {name!r}.")
        yield from _leaves(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]


def _put(extras: dict[Any, Any], path: Path, values: Tensor) -> None:
    for name in path[:-1]:
        extras = extras.setdefault(name, {})
    extras[path[-1]] = values


def _are_modest(*tensors: Tensor) -> bool:
    return all(bool((tensor.double().abs() < _LARGEST**0.5).all()) for tensor in tensors)


def _of_figures(part: str, metrics: Metrics) -> Terms:
    terms: Terms = {}
    for tag, (total, weight) in metrics.sums().items():
        if weight:
            is_finite = abs(total) < _LARGEST
            pair = torch.tensor([total if is_finite else 0.0, weight], dtype=torch.float64)
            terms |= term((part, tag, "mean"), pair) | ({} if is_finite else _flag("not_finite", part, tag))
    for key, counts in ((key, counts) for key, counts in metrics.tallies.items() if counts.any()):
        is_finite = bool((counts.double().abs() < _LARGEST).all())
        terms |= term((part, key, "tally"), counts if is_finite else torch.zeros_like(counts))
        terms |= {} if is_finite else _flag("not_finite", part, key)
    return terms


def _figures(part: str, total: Vector, holders: Holders) -> Metrics:
    not_finite, plain = holders.flags("not_finite"), Metrics().as_plain()
    for slot in (slot for slot in total.places if slot.path[0] == part):
        _, tag, form, *rest = slot.path
        if form == "moments":
            plain["kept"][tag] = [_central_moments(total.fractions(slot))]
            continue
        values = total.tensor(slot)
        if form == "mean":
            plain["sums"][tag] = (math.nan if (part, tag) in not_finite else float(values[0]), float(values[1]))
        elif form == "tally":
            plain["tallies"][tag] = values * math.nan if (part, tag) in not_finite else values
        else:
            earlier = plain["kept"].get(tag, [()])[0]
            plain["kept"][tag] = [(torch.cat([*earlier, bins_of_histogram(int(rest[0]), int(rest[1]), values)]),)]
    return Metrics.of_plain(plain)


def sums_of(count: float, mean: float, squares: float) -> list[Fraction]:
    """Some numbers' count, sum and sum of squares, from their squares about their mean. Floats would cancel."""
    return [Fraction(count), total := Fraction(count) * Fraction(mean), Fraction(squares) + total * Fraction(mean)]


def moments_of(count: Fraction, total: Fraction, raw: Fraction) -> tuple[float, float, float]:
    """Undo `sums_of`."""
    mean = total / count if count else Fraction()
    squares = raw - total * mean
    # Equal numbers leave only what the rounding of the sums has made.
    return float(count), float(mean), float(squares) if squares > (1 + abs(mean)) / 2 ** (WIDE_FRACTION - 16) else 0.0


def _raw_moments(*parts: Tensor) -> list[Fraction]:
    return [number for row in torch.cat(parts).T.tolist() for number in (*sums_of(*row[:3]), *map(Fraction, row[3:]))]


def _central_moments(raw: list[Fraction]) -> tuple[Tensor, ...]:
    rows = [(*moments_of(*raw[at : at + 3]), *map(float, raw[at + 3 : at + 5])) for at in range(0, len(raw), 5)]
    return torch.tensor(rows, dtype=torch.float64).T.split(1)

"""The metrics that the config's `metrics` can name. Each gathers what it needs from a batch, and computes at the end.

Gathering is plain torch and stays on the device. torchmetrics takes seconds to import, so only computing does so.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext.tasks.calibration import calibration_slope
from easyfl_ext.tasks.labels import IGNORED
from easyfl_ext.tasks.survival import c_index, risk_score

_ROWS_AT_ONCE, _MOST_BINS = 4096, 100
#: A histogram spans the scores from minus this to this, which are log odds of up to 1,490.
_SPAN = 8.0
#: What sites tell in place of `c_index`, whose pairs across two sites nobody can compare.
WITHIN_SITES = "c_index_within_sites"


@dataclass(frozen=True)
class Rows:
    """A batch as a table of `values`, with a column a class, label or output.

    `truth` has a class for each row, or the shape of `values`. It is -100 where a label is `ignored`.
    """

    values: Tensor
    truth: Tensor
    ignored: tuple[int, ...] = ()

    @classmethod
    def of(cls, kind: str, output: Tensor, target: Tensor, ignored: tuple[int, ...]) -> "Rows":
        if kind == "tokens":
            return cls(output.flatten(0, -2), target.flatten().long(), ignored)
        if kind == "classification":
            return cls(_by_channel(output), target.flatten().long(), ignored)
        if kind == "survival":
            return cls(risk_score(output.reshape(len(target), -1)), target.double())
        target = target.reshape(output.shape)
        if kind == "regression":
            return cls(_by_channel(output), _by_channel(target))
        labels = torch.where(target == IGNORED, IGNORED, (target > 0.5).long())
        if kind == "multilabel":
            return cls(_by_channel(output), _by_channel(labels))
        # One logit is the two classes' scores 0 and itself.
        return cls(functional.pad(output.reshape(-1, 1), (1, 0)), labels.flatten())


def _by_channel(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)


@dataclass(frozen=True)
class Score:
    """`gather` gives a tensor, which is summed over batches, or a tuple of them, which are joined along their rows.

    Scores with the same `evidence` share it. `compute` is NaN where the set gives the score no value, as `needs` says.
    """

    evidence: str
    gather: Callable[[Rows], Tensor | tuple[Tensor, ...]]
    compute: Callable[..., Tensor | float]
    kinds: tuple[str, ...]
    direction: str = "max"
    needs: str = "a labelled sample"


def _outcomes(rows: Rows) -> Tensor:
    """For each class, its true positives, false positives and false negatives."""
    is_labelled = rows.truth != IGNORED
    if rows.truth.ndim > 1:
        said, true = (rows.values > 0) & is_labelled, rows.truth == 1
        return torch.stack([said & true, said & ~true, ~said & true]).sum(1)
    said, true = rows.values.argmax(1), rows.truth.clamp(0, rows.values.shape[1] - 1)
    is_wrong = is_labelled & (said != rows.truth)
    counts = torch.zeros(3, rows.values.shape[1], dtype=torch.long, device=said.device)
    counts.scatter_add_(
        1, torch.stack([said, said, true]), torch.stack([said == rows.truth, is_wrong, is_wrong]).long()
    )
    for label in rows.ignored:
        if 0 <= label < counts.shape[1]:
            counts[:, label] = 0
    return counts


def _by_class(metric_name: str, outcomes: Tensor) -> Tensor:
    """A class against the rest is one label of a multi-label metric, whose counts need no table of all pairs."""
    from torchmetrics import classification

    metric = getattr(classification, metric_name)(
        outcomes.shape[1], average="none", validate_args=False, sync_on_compute=False
    )
    tp, fp, fn = outcomes
    # No score here reads the true negatives.
    state = {"tp": tp, "fp": fp, "fn": fn, "tn": torch.zeros_like(tp)}
    if "confmat" in metric.metric_state:
        state = {"confmat": torch.stack([state["tn"], fp, fn, tp], dim=1).view(-1, 2, 2)}
    # One more true negative marks the metric as updated, which `compute` asks for.
    metric.update(*torch.zeros(2, 1, outcomes.shape[1], dtype=torch.long))
    metric.merge_state(state)
    return metric.compute().double().reshape(-1)


def _macro(metric_name: str, outcomes: Tensor) -> Tensor:
    """The mean over the classes that occur or are predicted."""
    return _by_class(metric_name, outcomes)[outcomes.sum(0) > 0].mean()


def _balanced_accuracy(outcomes: Tensor) -> Tensor:
    return _by_class("MultilabelRecall", outcomes)[outcomes[0] + outcomes[2] > 0].mean() * 100


def _rate(is_of_positives: bool, outcomes: Tensor) -> Tensor:
    """Sensitivity or specificity: of two classes the second's, and of more the mean over those that occur."""
    hits, alarms, misses = outcomes.double()
    positives = hits + misses
    rates = hits / positives if is_of_positives else 1 - alarms / (positives.sum() - positives)
    return rates[1] if len(rates) == 2 else rates[positives > 0].mean()


def _sum_and_count(values: Tensor, rows: Rows) -> Tensor:
    is_labelled = rows.truth != IGNORED
    return torch.stack([torch.where(is_labelled, values.double(), 0).sum(), is_labelled.sum(dtype=torch.float64)])


def _hits(rows: Rows) -> Tensor:
    said = (rows.values > 0).long() if rows.truth.ndim > 1 else rows.values.argmax(1)
    return _sum_and_count(said == rows.truth, rows)


def _hits_among(best: int, rows: Rows) -> Tensor:
    """Of equal scores the later class comes first, as in scikit-learn. NaN is no hit."""
    classes = torch.arange(rows.values.shape[1], device=rows.values.device)
    true = rows.truth.unsqueeze(1)
    own = rows.values.gather(1, true.clamp(0, len(classes) - 1))
    ahead = torch.where(classes > true, rows.values >= own, rows.values > own).sum(1)
    return _sum_and_count((ahead < best) & ~own.isnan().squeeze(1) & (rows.truth < len(classes)), rows)


def _percentage(tally: Tensor) -> Tensor:
    return tally[0] / tally[1] * 100


def _surprise(rows: Rows) -> Tensor:
    return _sum_and_count(functional.cross_entropy(rows.values, rows.truth, reduction="none"), rows)


def _perplexity(tally: Tensor) -> Tensor:
    return (tally[0] / tally[1]).exp()


def _squared_misses(rows: Rows) -> Tensor:
    """Summed over the classes, of which two count once, as one's probability tells the other's."""
    if rows.truth.ndim > 1:
        return _sum_and_count((rows.values.double().sigmoid() - rows.truth).square(), rows)
    classes = torch.arange(rows.values.shape[1], device=rows.values.device)
    misses = (rows.values.double().softmax(1) - (classes == rows.truth.unsqueeze(1)).double()).square().sum(1)
    return _sum_and_count(misses / 2 if len(classes) == 2 else misses, rows)


def _mean(tally: Tensor) -> Tensor:
    return tally[0] / tally[1]


def _all_rows(rows: Rows) -> tuple[Tensor, ...]:
    return rows.values, rows.truth


def _times(rows: Rows) -> tuple[Tensor, ...]:
    return rows.values, *rows.truth.unbind(1)


def _log_odds(logits: Tensor) -> Tensor:
    """They order samples as the softmax does, but do not round a confident model's answers to a tie at 1."""
    scores = logits.double()
    best = scores.argmax(1, keepdim=True)
    logs = scores.log_softmax(1)
    of_best = scores.gather(1, best) - scores.scatter(1, best, -math.inf).logsumexp(1, keepdim=True)
    return (logs - (-logs.exp()).log1p()).scatter(1, best, of_best).to(logits.dtype)


def _sides(values: Tensor, truth: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each class against the rest: its number, the log odds, and which rows have it. Of two classes, the second."""
    is_multilabel = truth.ndim > 1
    scores = values if is_multilabel else torch.cat([_log_odds(part) for part in values.split(_ROWS_AT_ONCE)])
    for column in [1] if values.shape[1] == 2 and not is_multilabel else range(values.shape[1]):
        labels = truth[:, column] if is_multilabel else truth
        is_labelled = labels != IGNORED
        odds = scores[is_labelled, column].double().clamp(-1e12, 1e12)
        yield column, odds, labels[is_labelled] == (1 if is_multilabel else column)


def in_bins(values: Tensor, truth: Tensor, least: int) -> Tensor:
    """The rows of a class, and those of the rest, in bins of `least` or more neighbouring scores, if there are as many.

    A bin is (the class, whether its rows have it, their number, their scores' mean, and their deviation).
    """
    bins = []
    for column, odds, is_positive in _sides(values, truth):
        for side in (False, True):
            ordered = odds[is_positive == side].asinh().sort().values
            count = min(max(len(ordered) // least, 1), _MOST_BINS)
            for part in ordered.tensor_split(count) if len(ordered) else ():
                # About the first score, so that equal scores stay equal.
                shifts = part - part[0]
                bins.append((column, side, len(part), float(part[0] + shifts.mean()), float(shifts.std(correction=0))))
    return torch.tensor(bins, dtype=torch.float64).reshape(-1, 5)


def _sides_of_bins(bins: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """As `_sides`, with each bin's rows spread evenly, to its mean and deviation."""
    for column in bins[:, 0].unique().tolist():
        own = bins[bins[:, 0] == column]
        sizes = own[:, 2].long()
        _, side, count, mean, deviation = own.repeat_interleave(sizes, 0).T
        places = torch.arange(len(count)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes) - (count - 1) / 2
        yield int(column), mean + deviation * places * (12 / (count.square() - 1).clamp(min=1)).sqrt(), side > 0


def histograms_of_bins(bins: Tensor, cells: int) -> Iterator[tuple[int, int, Tensor]]:
    """For each class and side, the bins' rows counted in equal cells, which can be summed over sites."""
    for column, scores, is_positive in _sides_of_bins(bins):
        places = ((scores / _SPAN + 1) * cells / 2).floor().clamp(0, cells - 1).long()
        for side in is_positive.unique().tolist():
            yield column, int(side), places[is_positive == side].bincount(minlength=cells)


def bins_of_histogram(column: int, side: int, counts: Tensor) -> Tensor:
    places = counts.nonzero().flatten()
    middles = ((places.double() + 0.5) * 2 / len(counts) - 1) * _SPAN
    ones = torch.ones_like(middles)
    return torch.stack([column * ones, side * ones, counts[places].double(), middles, 0 * ones], dim=1)


def _odds_by_class(*evidence: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The log odds and the rows of each class, from all rows' outputs and labels, or from real sites' bins."""
    if len(evidence) > 1:
        return (side[1:] for side in _sides(*evidence))
    return ((scores.sinh(), is_positive) for _, scores, is_positive in _sides_of_bins(*evidence))


def two_classes(*evidence: Tensor) -> tuple[Tensor, Tensor] | None:
    """The second class's log odds and its rows, if there are no more classes."""
    has_two = evidence[0].shape[1] == 2 if len(evidence) > 1 else evidence[0][:, 0].unique().tolist() == [1]
    return next(_odds_by_class(*evidence)) if has_two else None


def _mean_slope(*evidence: Tensor) -> float:
    slopes = [calibration_slope(*side) for side in _odds_by_class(*evidence) if side[1].any()]
    return math.fsum(slopes) / len(slopes) if slopes else math.nan


def _ranking(function_name: str, needs_negatives: bool, *evidence: Tensor) -> float:
    """The mean over the classes that have a value, from all rows' outputs and labels, or from real sites' bins."""
    from torchmetrics.functional import classification

    figures = []
    for _, odds, is_positive in _sides(*evidence) if len(evidence) > 1 else _sides_of_bins(*evidence):
        if not is_positive.any() or (needs_negatives and is_positive.all()):
            continue
        if odds.isnan().any():
            return math.nan
        # Into 0 to 1 in the same order. Outside it, torchmetrics would apply a sigmoid, which makes ties.
        squeezed = (odds / (1 + odds.abs()) + 1) / 2
        figures.append(float(getattr(classification, function_name)(squeezed, is_positive, validate_args=False)))
    return math.fsum(figures) / len(figures) if figures else math.nan


def _moments(rows: Rows) -> tuple[Tensor, ...]:
    """One row: each output's count, mean, squares about that mean, squared error and absolute error."""
    is_present, truth = ~rows.truth.isnan(), rows.truth.double()
    count = is_present.sum(0, dtype=torch.float64)
    mean = truth.nansum(0) / count.clamp(min=1)
    spread, errors = (torch.where(is_present, truth - other, 0) for other in (mean, rows.values))
    sums = count, mean, spread.square().sum(0), errors.square().sum(0), errors.abs().sum(0)
    return tuple(part.unsqueeze(0) for part in sums)


def joined_moments(counts: Tensor, means: Tensor, spreads: Tensor, *errors: Tensor) -> tuple[Tensor, ...]:
    """The rows of `_moments` as that of one batch."""
    mean = (counts * means).sum(0) / counts.sum(0).clamp(min=1)
    sums = counts.sum(0), mean, (spreads + counts * (means - mean).square()).sum(0), *(own.sum(0) for own in errors)
    return tuple(part.unsqueeze(0) for part in sums)


def _r2(*moments: Tensor) -> Tensor:
    # Not torchmetrics' own, which calls any fit perfect whose squared errors sum to less than 0.0001.
    count, mean, total, squared, _ = joined_moments(*moments)
    return (1 - squared / total)[total > count * (mean * 1e-14).square()].mean()


def _rmse(counts: Tensor, means: Tensor, spreads: Tensor, squared: Tensor, absolute: Tensor) -> Tensor:
    return (squared.sum() / counts.sum()).sqrt()


def _mae(counts: Tensor, means: Tensor, spreads: Tensor, squared: Tensor, absolute: Tensor) -> Tensor:
    return absolute.sum() / counts.sum()


_MANY_CLASSES = ("classification", "tokens")
_ONE_ANSWER = (*_MANY_CLASSES, "binary")
_DIAGNOSES = ("classification", "binary")
_LABELS = (*_ONE_ANSWER, "multilabel")
SCORES = {
    "accuracy": Score("hits", _hits, _percentage, _LABELS),
    "precision": Score("outcomes", _outcomes, partial(_macro, "MultilabelPrecision"), _LABELS),
    "recall": Score("outcomes", _outcomes, partial(_macro, "MultilabelRecall"), _LABELS),
    "f1": Score("outcomes", _outcomes, partial(_macro, "MultilabelF1Score"), _LABELS),
    "miou": Score("outcomes", _outcomes, partial(_macro, "MultilabelJaccardIndex"), _LABELS),
    "balanced_accuracy": Score("outcomes", _outcomes, _balanced_accuracy, _ONE_ANSWER),
    "sensitivity": Score("outcomes", _outcomes, partial(_rate, True), _DIAGNOSES, needs="a positive sample"),
    "specificity": Score("outcomes", _outcomes, partial(_rate, False), _DIAGNOSES, needs="a negative sample"),
    "brier": Score("squares", _squared_misses, _mean, _LABELS, "min", "finite outputs"),
    # It is best at 1, and so has no direction.
    "calibration_slope": Score("rows", _all_rows, _mean_slope, _LABELS, "", "two classes whose scores overlap"),
    "auc": Score(
        "rows", _all_rows, partial(_ranking, "binary_auroc", True), _LABELS, needs="two classes, and finite outputs"
    ),
    "average_precision": Score(
        "rows",
        _all_rows,
        partial(_ranking, "binary_average_precision", False),
        _LABELS,
        needs="a positive sample, and finite outputs",
    ),
    "top5": Score("top5", partial(_hits_among, 5), _percentage, _MANY_CLASSES),
    "perplexity": Score("surprise", _surprise, _perplexity, _MANY_CLASSES, "min", "finite outputs"),
    "r2": Score("moments", _moments, _r2, ("regression",), needs="targets that differ, and finite outputs"),
    "rmse": Score("moments", _moments, _rmse, ("regression",), "min", "finite outputs"),
    "mae": Score("moments", _moments, _mae, ("regression",), "min", "finite outputs"),
    "c_index": Score(
        "times", _times, c_index, ("survival",), needs="an event that some row outlives, and finite outputs"
    ),
}
_SPELLINGS = {name.replace("_", ""): name for name in SCORES} | {
    "meaniou": "miou",
    "auroc": "auc",
    "rocauc": "auc",
    "ap": "average_precision",
}


def find_score(name: str) -> Score | None:
    """The score of that name, in any case and with or without separators. `top3` is as good as `top5`."""
    bare = re.sub(r"[-_ ]", "", name.lower())
    if match := re.fullmatch(r"top([2-9]|[1-9]\d+)(accuracy)?", bare):
        return Score(f"top{match[1]}", partial(_hits_among, int(match[1])), _percentage, _MANY_CLASSES)
    return SCORES.get(_SPELLINGS.get(bare, ""))

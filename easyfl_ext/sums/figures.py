"""Test figures across sites: the counts and bins that a site tells in place of its rows, and how they are pooled."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.measuring import FLAGS, UNTRAINED, tag_of
from easyfl_ext.tasks.scores import WITHIN_SITES, Score, in_bins, joined_moments
from easyfl_ext.tasks.survival import concordance

#: Ends the name of a metric that is the mean of the sites' own values, and not the figure of their pooled rows.
BY_SITE = "_by_site"
#: The server unfolds bins into rows.
MOST_BINNED = 2 * 10**7


def told_figures(measured: Metrics, objective: Objective, spec: DataSpec, rows: int, least: int) -> Metrics:
    """What may leave of an evaluation of `rows` rows: means over them all, and evidence that rests on `least`."""
    figures, told = objective.figures(measured), Metrics.of_plain({"sums": measured.sums(), "tallies": {}, "kept": {}})
    for flag in measured.tallies.keys() & {UNTRAINED, *flags_of(objective)}:
        told.tally(flag, measured.tallies[flag].clamp(max=1))
    # The sum of only some tasks' losses would pass for the whole loss.
    has_whole_loss = any(tag_of("loss", name) in measured.computed for name in objective.tasks)
    for name, task in objective.tasks.items():
        if has_whole_loss and (loss := tag_of("loss", name)) in told:
            told.discard(loss)
            told.add(tag_of("loss" + BY_SITE, name), *((figures[loss], rows) if loss in figures else (0.0, 0.0)))
        # Many pixels or tokens may all be one patient's.
        shape = spec.outputs.get(name, ())
        is_by_row = len(shape) == 1 and task.kind != "tokens" and (task.kind != "binary" or shape[0] <= 2)
        for metric, function in task.metrics.items():
            if (tag := tag_of(metric, name)) not in measured.computed:
                continue
            has_rare_class = False
            if isinstance(function, Score) and (key := tag_of(function.evidence, name)):
                if key in told.tallies or key in told.kept:
                    continue
                if function.evidence == "times":
                    value, pairs = _own_concordance(measured, key, figures[tag], least)
                    told.add(tag_of(WITHIN_SITES, name), value, pairs)
                    if not pairs:
                        objective.warn_once(f"'{WITHIN_SITES}' leaves out a site with too few held-out events.")
                    continue
                evidence, counts = _evidence(measured, key, function.evidence, rows, least, is_by_row or least == 1)
                has_rare_class = bool(((counts > 0) & (counts < least)).any())
                if evidence is not None and not has_rare_class:
                    told.tally(key, evidence) if isinstance(evidence, Tensor) else told.keep(key, evidence)
                    continue
            # A weight of zero tells the server only that the pooled figure is not to be had.
            is_told = not has_rare_class and not math.isnan(figures[tag])
            told.add(tag_of(metric + BY_SITE, name), *((figures[tag], rows) if is_told else (0.0, 0.0)))
    return told


def _own_concordance(measured: Metrics, key: str, value: float, least: int) -> tuple[float, float]:
    """Weighed by its pairs, so that the mean over sites is the concordance over all pairs within a site."""
    risk, time, event = (torch.cat(part) for part in zip(*measured.kept[key], strict=True))
    return (value, concordance(risk, time, event)[1]) if event.sum() >= least and not math.isnan(value) else (0.0, 0.0)


def _evidence(
    measured: Metrics, key: str, kind: str, rows: int, least: int, is_by_row: bool
) -> tuple[Tensor | tuple[Tensor, ...] | None, Tensor]:
    """A score's evidence in the form that may leave, if it has one, and the numbers of rows on which its parts rest."""
    parts = [torch.cat(part) for part in zip(*measured.kept.get(key, ()), strict=True)]
    if kind in ("hits", "surprise", "squares") or kind.startswith("top"):
        return measured.tallies[key], measured.tallies[key][1]
    if kind == "moments":
        return joined_moments(*parts), parts[0].sum(0)
    if kind == "outcomes" and is_by_row:
        hits, _, misses = outcomes = measured.tallies[key]
        return outcomes, torch.cat([hits + misses, rows - hits - misses])
    if kind == "rows" and is_by_row and parts[0].numel() <= MOST_BINNED:
        bins = in_bins(parts[0], parts[1], least)
        return (bins,), bins[:, 2]
    return None, torch.empty(0)


def is_evidence(key: str, batches: list[object], objective: Objective) -> bool:
    """Whether what a site has sent under a key of `kept` is one set of bins or of moments."""
    kind = next((score.evidence for name, _, score in scores(objective) if tag_of(score.evidence, name) == key), "")
    parts = batches[0] if len(batches) == 1 and isinstance(batches[0], tuple | list) else ()
    if not all(isinstance(part, Tensor) and part.dtype == torch.float64 and part.ndim == 2 for part in parts):
        return False
    if kind == "rows" and len(parts) == 1 and parts[0].shape[1] == 5:
        counts = parts[0][:, 2]
        return bool((counts >= 1).all() and counts.sum() <= MOST_BINNED)
    return kind == "moments" and len(parts) == 5 and all(part.shape == (1, parts[0].shape[1]) for part in parts)


def make_poolable(evaluations: Collection[tuple[Metrics, int]], objective: Objective) -> None:
    """Where one site has kept a score's evidence, the others' would give a figure that lacks that site.

    Each evaluation comes with its number of rows.
    """
    if kinds := withheld_evidence([measured for measured, _ in evaluations], objective):
        for measured, rows in evaluations:
            add_own_values(measured, rows, objective, kinds)
            settle_evidence(measured, kinds, objective)


def withheld_evidence(evaluations: Collection[Metrics], objective: Objective) -> set[str]:
    """The kinds of evidence that some site has kept."""
    return {
        score.evidence
        for name, metric, score in scores(objective)
        if any(tag_of(metric + BY_SITE, name) in measured for measured in evaluations)
    }


def add_own_values(measured: Metrics, rows: int, objective: Objective, kinds: Collection[str]) -> None:
    """Beside one site's evidence of these kinds, put the figures that it gives."""
    figures = objective.figures(measured)
    for name, metric, score in scores(objective):
        if score.evidence in kinds and not math.isnan(value := figures.get(tag_of(metric, name), math.nan)):
            measured.add(tag_of(metric + BY_SITE, name), value, rows)


def settle_evidence(measured: Metrics, withheld: Collection[str], objective: Objective) -> None:
    """Of each score leave the evidence or, where some site has withheld that, the sites' own values."""
    for name, metric, score in scores(objective):
        if score.evidence not in withheld:
            measured.discard(tag_of(metric + BY_SITE, name))
            continue
        objective.warn_once(
            f"'{metric}' is not pooled, as some site's counts by class might rest on fewer than site.min_count rows. "
            f"'{metric}{BY_SITE}' is the mean of the sites that tell their own value, if any does."
        )
        measured.tallies.pop(tag_of(score.evidence, name), None)
        measured.kept.pop(tag_of(score.evidence, name), None)
    measured.computed, measured.undefined = {}, {}


def flags_of(objective: Objective) -> list[str]:
    return [tag_of(flag, name) for name in objective.tasks for flag in FLAGS]


def tags_by_class(objective: Objective) -> list[str]:
    kinds = ("outcomes", "rows", "times")
    return [tag_of(metric, name) for name, metric, own in scores(objective) if own.evidence in kinds]


def scores(objective: Objective) -> Iterator[tuple[str, str, Score]]:
    for name, task in objective.tasks.items():
        yield from ((name, metric, own) for metric, own in task.metrics.items() if isinstance(own, Score))

"""Chooses which tasks train together."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.errors import ConfigError
from easyfl_ext.seeding import numpy_generator

Affinity = Mapping[str, Mapping[str, float | None]]
Norms = Mapping[str, float | None]
Groups = list[list[str]]
Matrix = NDArray[np.float64]
#: The exact search takes about 3^tasks steps for each split: seconds here, and hours a few tasks later.
MOST_TASKS = 16
#: Updates are searched exactly up to this many tasks, and beyond by climbing from this many starts.
MOST_EXACT, STARTS = 13, 32


def group_tasks(affinity: Affinity, splits: int, update_norms: Norms | None = None) -> Groups:
    """The partition into exactly `splits` groups with the highest total score.

    A task of which nothing is known joins the largest group. Tasks, and groups by their first task, come sorted.

    Args:
        affinity: Source task -> target task -> how much the source helps, or None where that is unknown.
        splits: The number of groups.
        update_norms: Under `mas.measure=updates`, the summary's norms by task. The affinity is then the cosines.
    """
    tasks = sorted(affinity)
    check_splits(len(tasks), splits, by_updates=update_norms is not None)
    for source, target in itertools.permutations(tasks, 2):
        if (score := affinity[source].get(target, math.nan)) is not None and not math.isfinite(score):
            raise ConfigError(f"The affinity table has no finite score from '{source}' to '{target}'.")
    if splits == 1:
        return [tasks]
    known = [task for task in tasks if (_both_ways(affinity, task) if update_norms is None else update_norms[task])]
    unknown = [task for task in tasks if task not in known]
    if len(known) <= splits:
        groups = [[task] for task in known]
    elif update_norms is None:
        groups = _search(known, splits, lambda group: _transference_score(affinity, group))
    else:
        rule = UpdateRule(affinity, update_norms)
        groups = _search(known, splits, rule.score) if len(known) <= MOST_EXACT else rule.climb(splits)
    groups += [[unknown.pop()] for _ in range(splits - len(groups))]
    max(groups, key=len).extend(unknown)
    return sorted(map(sorted, groups))


def check_splits(tasks: int, splits: int, by_updates: bool) -> None:
    if not 1 <= splits <= tasks:
        raise ConfigError(f"{tasks} tasks cannot form {splits} groups. Set mas.splits between 1 and {tasks}.")
    if tasks > MOST_TASKS and splits > 1 and not by_updates:
        raise ConfigError(
            f"Grouping by transference takes at most {MOST_TASKS} tasks, not {tasks}. "
            "Set mas.measure=updates, or name the groups in mas.groups."
        )


def worthwhile_splits(affinity: Affinity, update_norms: Norms, most: int, min_gain: float) -> tuple[int, list[float]]:
    """The number of groups from which one more gains too little, and the tasks' mean score for each number tried."""
    rule, scores = UpdateRule(affinity, update_norms), list[float]()
    for splits in range(1, min(most, len(rule.places)) + 1):
        groups = group_tasks(affinity, splits, update_norms)
        scores.append(sum(map(rule.score, groups)) / len(rule.places))
        if splits > 1 and scores[-1] - scores[-2] < min_gain:
            return splits - 1, scores
    return max(len(scores), 1), scores


class UpdateRule:
    """A task scores the cosine between its update and the sum of its group's.

    So one that is alone scores 1, and a large update drowns a small one, as it does in training.
    """

    def __init__(self, affinity: Affinity, update_norms: Norms) -> None:
        tasks = sorted(task for task in affinity if update_norms[task])
        self.places = {task: place for place, task in enumerate(tasks)}
        self._cosines = np.array([[affinity[source][target] for target in tasks] for source in tasks], dtype=float)
        norms = np.array([update_norms[task] for task in tasks], dtype=float)
        # A group's score is its sum of `_along`, over the root of its sum of `_products`.
        self._along = self._cosines * (norms[:, None] + norms) / 2
        self._products = self._cosines * np.outer(norms, norms)

    def score(self, group: Sequence[str]) -> float:
        """The sum of its tasks' scores."""
        places = [self.places[task] for task in group if task in self.places]
        pairs = np.ix_(places, places)
        return float(_over_root(self._along[pairs].sum(), self._products[pairs].sum()))

    def climb(self, splits: int) -> Groups:
        """The best of several local optima. Every other start is random, and the rest gather tasks that are alike."""
        tasks, generator, found = list(self.places), numpy_generator("groups"), []
        for start in range(STARTS):
            labels = generator.permutation(len(tasks)) % splits
            if start % 2:
                labels = self._around_centres(int(generator.integers(len(tasks))), splits)
            while move := self._best_move(labels, splits):
                labels[move[0]] = move[1]
            found.append([list(itertools.compress(tasks, labels == group)) for group in range(splits)])
        return max(found, key=lambda groups: sum(map(self.score, groups)))

    def _around_centres(self, first: int, splits: int) -> NDArray[np.intp]:
        """Each task's group, by the nearest of some tasks that lie far apart."""
        centres = [first]
        while len(centres) < splits:
            nearness = self._cosines[centres].max(0)
            nearness[centres] = np.inf
            centres.append(int(nearness.argmin()))
        labels = self._cosines[centres].argmax(0)
        labels[centres] = range(splits)
        return labels

    def _best_move(self, labels: NDArray[np.intp], splits: int) -> tuple[int, int] | None:
        """The task, and its new group, that raise the total most."""
        members = np.eye(splits)[labels]

        def sums(matrix: Matrix) -> tuple[Matrix, Matrix]:
            """Each group's as it is, and by task as it would be if that task left it or joined it."""
            with_task = matrix @ members
            whole = (with_task * members).sum(0)
            return whole, whole + (2 - 4 * members) * with_task + matrix.diagonal()[:, None]

        now, then = map(_over_root, sums(self._along), sums(self._products))
        gains = then - now + ((then - now) * members).sum(1, keepdims=True)
        gains[(members > 0) | (members.sum(0)[labels] == 1)[:, None]] = 0
        return divmod(int(gains.argmax()), splits) if gains.max() > 1e-6 else None


def _over_root(along: Matrix, square: Matrix) -> Matrix:
    """Updates that cancel out help none of their tasks."""
    return along / np.sqrt(np.where(square > 1e-14, square, np.inf))


def _both_ways(affinity: Affinity, task: str) -> list[float]:
    scores = (own for other in affinity if other != task for own in (affinity[task][other], affinity[other][task]))
    return [score for score in scores if score is not None]


def _transference_score(affinity: Affinity, group: Sequence[str]) -> float:
    """The sum of its tasks' scores: the mean transference from the others or, if none is known, to and from all."""
    total = 0.0
    for task in group:
        inside = [score for source in group if source != task and (score := affinity[source][task]) is not None]
        total += statistics.fmean(inside or _both_ways(affinity, task))
    return total


def _search(tasks: Sequence[str], splits: int, group_score: Callable[[Sequence[str]], float]) -> Groups:
    """Exact, by dynamic programming over subsets."""

    def members(subset: int) -> list[str]:
        return [task for place, task in enumerate(tasks) if subset >> place & 1]

    @cache
    def score(subset: int) -> float:
        return group_score(members(subset))

    @cache
    def best(subset: int, count: int) -> tuple[float, tuple[int, ...]]:
        if count == 1:
            return score(subset), (subset,)
        # The group of the first task is chosen first, so each partition is met once.
        rest = others = subset & (subset - 1)
        found: tuple[float, tuple[int, ...]] = (-math.inf, (subset,))
        while rest:
            if rest.bit_count() >= count - 1:
                total, groups = best(rest, count - 1)
                if total + score(subset ^ rest) > found[0]:
                    found = (total + score(subset ^ rest), (subset ^ rest, *groups))
            rest = (rest - 1) & others
        return found

    return [members(subset) for subset in best(2 ** len(tasks) - 1, splits)[1]]

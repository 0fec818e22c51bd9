"""Chooses which tasks train together."""

import math
from collections.abc import Mapping
from functools import cache

from easyfl_ext.errors import ConfigError

Affinity = Mapping[str, Mapping[str, float]]
#: The search takes about 3^tasks steps for each split: seconds here, and hours a few tasks later.
MOST_TASKS = 16


def group_score(affinity: Affinity, group: list[str]) -> float:
    """The sum of its tasks' scores: the mean transference from the others or, alone, to and from all tasks."""
    if len(group) > 1:
        return sum(affinity[source][target] for source in group for target in group if source != target) / (
            len(group) - 1
        )
    (task,) = group
    others = [other for other in affinity if other != task]
    return sum(affinity[task][other] + affinity[other][task] for other in others) / max(2 * len(others), 1)


def group_tasks(affinity: Affinity, splits: int) -> list[list[str]]:
    """The partition into exactly `splits` groups with the highest total score, from source -> target -> score.

    It is exact, by dynamic programming over subsets. Tasks, and groups by their first task, come in sorted order.

    Args:
        affinity: Source task -> target task -> how much the source helps.
        splits: The number of groups.
    """
    tasks = sorted(affinity)
    check_splits(len(tasks), splits)
    for source in tasks:
        for target in tasks:
            if source != target and not math.isfinite(affinity[source].get(target, math.nan)):
                raise ConfigError(f"The affinity table has no finite score from '{source}' to '{target}'.")

    def members(subset: int) -> list[str]:
        return [task for place, task in enumerate(tasks) if subset >> place & 1]

    @cache
    def score(subset: int) -> float:
        return group_score(affinity, members(subset))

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


def check_splits(tasks: int, splits: int) -> None:
    if not 1 <= splits <= tasks:
        raise ConfigError(f"{tasks} tasks cannot form {splits} groups. Set mas.splits between 1 and {tasks}.")
    if tasks > MOST_TASKS and splits > 1:
        raise ConfigError(
            f"Exact grouping takes at most {MOST_TASKS} tasks, not {tasks}. Name the groups in mas.groups."
        )

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easyfl_ext import ConfigError
from easyfl_ext.algorithms.mas import group_tasks
from tests.algorithms.mas.mas_support import brute_force, by_pair, total_score
from tests.support import reference


def table(tasks, score):
    return {source: {target: score(source, target) for target in tasks} for source in tasks}


@pytest.mark.parametrize("case", reference("grouping"))
def test_matches_the_original_implementation(case):
    assert group_tasks(case["affinity"], case["splits"]) == case["groups"]


@settings(max_examples=60)
@given(st.data())
def test_no_partition_scores_higher(data):
    tasks = list("fedcba"[: data.draw(st.integers(1, 6))])
    splits = data.draw(st.integers(1, len(tasks)))
    # Whole numbers make ties.
    scores = data.draw(st.sampled_from([st.floats(-5, 5), st.floats(-5, -1), st.integers(-1, 1)]))
    affinity = table(tasks, lambda *_: data.draw(scores))

    groups = group_tasks(affinity, splits)

    assert len(groups) == splits
    assert all(groups)
    assert sorted(itertools.chain(*groups)) == sorted(tasks)
    pairs = by_pair(affinity)
    assert total_score(pairs, groups) == pytest.approx(total_score(pairs, brute_force(pairs, tasks, splits)), abs=1e-9)


def test_nine_tasks_in_four_groups():
    tasks, generator = list("abcdefghi"), random.Random(0)
    affinity = table(tasks, lambda *_: generator.gauss(0, 1))

    assert group_tasks(affinity, 4) == brute_force(by_pair(affinity), tasks, 4)


@pytest.mark.parametrize(
    ("affinity", "splits", "message"),
    [
        (table("ab", lambda *_: 1), 3, "between 1 and 2"),
        (table("ab", lambda *_: 1), 0, "between 1 and 2"),
        (table("ab", lambda *_: math.nan), 2, "from 'a' to 'b'"),
        ({"a": {"b": 1}, "b": {}}, 2, "from 'b' to 'a'"),
        (table("abcdefghijklmnopq", lambda *_: 1), 2, "mas.groups"),
    ],
)
def test_what_cannot_be_grouped_is_refused(affinity, splits, message):
    with pytest.raises(ConfigError, match=message):
        group_tasks(affinity, splits)


@pytest.mark.parametrize("seed", range(5))
def test_an_unknown_pair_is_not_taken_for_any_number(seed):
    """If it were, adding one number to all that is known would change the groups."""
    generator = random.Random(seed)
    scores = table("abcdef", lambda *_: generator.choice([None, generator.gauss(0, 1)]))

    def moved(by):
        return table("abcdef", lambda *pair: (own := by_pair(scores)[pair]) and own + by)

    assert group_tasks(moved(-10), 2) == group_tasks(scores, 2) == group_tasks(moved(10), 2)

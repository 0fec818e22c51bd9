import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easyfl_ext.datasets.partition import SPLIT_TYPES, Split, client_id, partition
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import SEEDED

LABELS = np.arange(6000) % 10


def counts(split, labels=LABELS, seed=0):
    shares = partition(split, len(labels), labels, seed)
    return np.array([np.bincount(labels[share], minlength=labels.max() + 1) for share in shares])


def niid_bench(labels, clients, alpha, rng):
    """The published procedure, as a table of clients by classes."""
    while True:
        table = np.zeros((clients, 10), dtype=int)
        for label, size in enumerate(np.bincount(labels)):
            shares = rng.dirichlet([alpha] * clients) * (table.sum(1) < len(labels) / clients)
            cuts = (np.cumsum(shares / shares.sum()) * size).astype(int)[:-1]
            table[:, label] = [len(part) for part in np.split(np.arange(size), cuts)]
        if table.sum(1).min() >= 10:
            return table


@SEEDED
@given(
    st.sampled_from(["iid", "dir", "quantity"]),
    st.lists(st.integers(-2, 7), min_size=1, max_size=120),
    st.integers(1, 30),
    st.sampled_from([1e-9, 0.01, 0.5, 1e6]),
    st.floats(0, 1),
)
def test_any_possible_split_places_each_sample_once_and_meets_min_size(kind, labels, clients, alpha, tightness):
    min_size = int(tightness * (len(labels) // clients))
    shares = partition(Split(kind, clients, alpha, min_size=min_size), len(labels), np.array(labels), 0)
    assert len(shares) == clients
    assert sorted(np.concatenate(shares)) == list(range(len(labels)))
    assert min(map(len, shares)) >= min_size


@SEEDED
@given(st.lists(st.integers(12, 60), min_size=1, max_size=8), st.integers(8, 12), st.integers(1, 8))
def test_class_split_gives_each_client_exactly_its_number_of_classes(class_sizes, clients, each):
    each, labels = min(each, len(class_sizes)), np.repeat(np.arange(len(class_sizes)), class_sizes)
    table = counts(Split("class", clients, class_per_client=each, min_size=1), labels)
    assert (table > 0).sum(1).tolist() == [each] * clients
    assert table.sum(0).tolist() == class_sizes


@pytest.mark.parametrize("kind", SPLIT_TYPES)
def test_the_seed_alone_decides(kind):
    first, again, other = (np.concatenate(partition(Split(kind), 6000, LABELS, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("alpha", [0.1, 0.5])
def test_dirichlet_is_as_skewed_as_niid_bench(alpha):
    def skew(tables):
        tables = np.array(list(tables))
        return (tables.max(2) / tables.sum(2)).mean(), tables.sum(2).std()

    rng = np.random.default_rng(0)
    theirs = skew(niid_bench(LABELS, 10, alpha, rng) for _ in range(150))
    ours = skew(counts(Split("dir", alpha=alpha), seed=seed) for seed in range(150))
    assert ours == pytest.approx(theirs, rel=0.08)


def test_a_client_with_its_even_share_gets_no_later_class():
    table = counts(Split("dir", 20, alpha=0.1, min_size=0))
    was_full = table.cumsum(1) - table >= 6000 / 20
    assert was_full.any()
    assert not table[was_full].any()


def test_iid_sizes_are_equal_and_quantity_sizes_are_not():
    assert set(counts(Split("iid", 7)).sum(1)) == {857, 858}
    sizes = counts(Split("quantity")).sum(1)
    assert sizes.max() > 5 * sizes.min()


@pytest.mark.parametrize("kind", SPLIT_TYPES)
def test_a_tight_split_among_thousands_takes_under_a_second(kind):
    labels, start = np.arange(60_000) % 10, time.process_time()
    shares = partition(Split(kind, 3000, alpha=0.01, min_size=20), 60_000, labels, 0)
    assert time.process_time() - start < 1
    assert {len(share) for share in shares} == {20}


def test_class_split_shares_a_class_unevenly_to_meet_min_size():
    labels = np.repeat([0, 1, 2], [100, 2, 30])
    table = counts(Split("class", 2, class_per_client=2, min_size=66), labels)
    assert table.sum(1).tolist() == [66, 66]
    assert (table > 0).sum(1).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("split", "labels", "message"),
    [
        (Split("dir", 601), LABELS, "6,000 samples cannot give 601 clients 10 each"),
        (Split("class", class_per_client=11), LABELS, "only 10 classes"),
        (Split("class", 3), LABELS, "Raise data.class_per_client to 4"),
        (Split("class", 2, class_per_client=1), np.repeat([0, 1], [5997, 3]), "fewer than 10 samples"),
        (Split("class", 4000, min_size=0), LABELS, "too few samples"),
        (Split("dir"), None, "Use iid or quantity"),
    ],
)
def test_an_impossible_split_is_refused_with_the_fix(split, labels, message):
    with pytest.raises(DataError, match=message):
        partition(split, 6000, labels, 0)


def test_bad_settings_are_refused():
    with pytest.raises(ConfigError, match="Did you mean 'dir'"):
        Split("dirr")
    with pytest.raises(ConfigError, match="above 0"):
        Split("dir", alpha=0)


def test_ids_are_easyfls():
    assert [client_id(0), client_id(123)] == ["f0000000", "f0000123"]

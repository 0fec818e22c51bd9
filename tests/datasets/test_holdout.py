import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from easyfl_ext.datasets.holdout import deal, hold_out
from tests.datasets.data_support import SEEDED


@SEEDED
@given(st.lists(st.integers(0, 4), min_size=2, max_size=80), st.floats(0.01, 0.99), st.integers(0, 99))
def test_a_held_out_share_follows_the_label_mix_and_empties_neither_side(labels, share, seed):
    labels = np.array(labels)
    kept, held = hold_out(np.arange(len(labels)), share, labels, np.random.default_rng(seed))
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(kept) and len(held)
    assert abs(len(held) - share * len(labels)) < 1
    expected = np.bincount(labels, minlength=5) * len(held) / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=5) - expected).max() < 1


def test_a_lone_sample_is_kept():
    kept, held = hold_out(np.array([7]), 0.9, None, np.random.default_rng(0))
    assert (kept.tolist(), held.tolist()) == ([7], [])


def test_each_class_is_dealt_as_the_clients_hold_it_and_an_unknown_one_by_size():
    labels = np.repeat([0, 1, 9], 12)
    shares = deal(36, labels, np.array([4, 0, 2]), np.array([0, 0, 0, 1, 1, 1]), np.random.default_rng(0))
    assert [np.bincount(labels[share], minlength=10)[[0, 1, 9]].tolist() for share in shares] == [
        [12, 4, 8],
        [0, 0, 0],
        [0, 8, 4],
    ]
    assert sorted(np.concatenate(shares)) == list(range(36))


def test_without_labels_the_deal_follows_the_sizes():
    assert [len(share) for share in deal(20, None, np.array([30, 10]), None, np.random.default_rng(0))] == [15, 5]

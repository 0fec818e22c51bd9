from itertools import chain

import numpy as np
import pytest
import torch

from easyfl_ext.datasets.arrange import arrange
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.datasets.user_data import FederatedTensorDataset, FederatedTorchDataset
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import data_conf, numbered, numbers_by_client, read

OWN = {"a": 60, "../b": 38, "tiny": 2, "empty": 0}


def every_number(*parts):
    return sorted(chain.from_iterable(numbers for part in parts for numbers in numbers_by_client(part).values()))


def class_counts(data):
    return np.array([np.bincount(read(data, cid)[1], minlength=5) for cid in data.users])


def test_pooled_data_goes_to_ten_equal_clients_and_the_input_stays_as_it_was():
    bundle = DataBundle(numbered(200), numbered(50))
    before = dict(vars(bundle)), dict(vars(bundle.train))
    arranged, _ = arrange(bundle, data_conf(), needs_client_test=False)
    assert {cid: arranged.train.size(cid) for cid in arranged.train.users} == {f"f000000{n}": 20 for n in range(10)}
    assert every_number(arranged.train) == list(range(200))
    assert arranged.test is bundle.test and arranged.client_test is None
    assert (vars(bundle), vars(bundle.train)) == before


@pytest.mark.parametrize("split_type", [None, "niid"])
def test_own_clients_pass_through_whatever_min_size_says(split_type):
    bundle = DataBundle(numbered(100, sizes=OWN), numbered(100, sizes=OWN))
    arranged, plan = arrange(bundle, data_conf(split_type=split_type), needs_client_test=True)
    assert arranged.train is bundle.train and arranged.client_test is bundle.test
    assert plan is None and bundle.client_test is None


def test_a_number_of_clients_that_does_not_apply_gets_a_warning(caplog):
    arrange(DataBundle(numbered(100, sizes=OWN)), data_conf(num_of_clients=7), False)
    assert "keeps its own 4 clients" in caplog.text


def test_new_clients_do_not_inherit_the_held_out_sets_of_old_ones_with_the_same_ids():
    old = {"f0000000": 50, "f0000001": 50}
    bundle = DataBundle(*(numbered(100, classes=2, sizes=old) for _ in range(3)))
    arranged, _ = arrange(bundle, data_conf(split_type="class", class_per_client=1, num_of_clients=2), True)
    assert sorted(class_counts(arranged.train)[:, 0]) == [0, 50]
    assert np.array_equal(class_counts(arranged.client_test), class_counts(arranged.train))
    assert (arranged.val.users, arranged.val.size()) == ([], 100)


def test_stand_in_clients_give_way_to_the_config():
    def pooled(count):
        return FederatedTensorDataset({"x": np.arange(count), "y": np.arange(count) % 5})

    arranged, _ = arrange(DataBundle(pooled(90), pooled(30)), data_conf(num_of_clients=3), True)
    assert [len(held["x"]) for held in arranged.train.data.values()] == [30, 30, 30]
    assert every_number(arranged.client_test) == list(range(30))


def test_data_amount_takes_a_share_of_each_client_and_a_smaller_share_is_part_of_a_larger():
    bundle = DataBundle(numbered(100, sizes=OWN))
    tenth, half = (numbers_by_client(arrange(bundle, data_conf(data_amount=n), False)[0].train) for n in (0.1, 0.5))
    assert [len(numbers) for numbers in tenth.values()] == [6, 4, 1, 0]
    assert all(set(tenth[cid]) <= set(half[cid]) for cid in OWN)


def test_held_out_sets_are_disjoint_follow_the_label_mix_and_are_not_augmented():
    bundle = DataBundle(numbered(2000), numbered(50))
    bundle.train.augment = max
    conf = data_conf(split_type="dir", alpha=0.2, train_test_split=0.75, validation_split=0.2)
    arranged, _ = arrange(bundle, conf, False)
    parts = arranged.train, arranged.client_test, arranged.val
    assert every_number(*parts) == list(range(2000))
    assert [part.size() for part in parts] == pytest.approx([1200, 500, 300], abs=8)
    assert np.abs(class_counts(arranged.client_test) - sum(map(class_counts, parts)) / 4).max() < 1.5
    assert [part.augment for part in parts] == [max, None, None]
    assert arranged.test is bundle.test


def test_without_a_test_set_the_server_gets_the_union_of_the_personal_ones():
    arranged, _ = arrange(DataBundle(numbered(200)), data_conf(train_test_split=0.8), False)
    assert sorted(read(arranged.test)[0].tolist()) == every_number(arranged.client_test)
    assert arranged.test.size() == 40


def test_the_builders_held_out_sets_win():
    bundle = DataBundle(numbered(100, sizes=OWN), val=numbered(9), client_test=numbered(100, sizes=OWN))
    arranged, plan = arrange(bundle, data_conf(train_test_split=0.5, validation_split=0.5), True)
    assert (arranged.val, arranged.client_test, arranged.test) == (bundle.val, bundle.client_test, bundle.client_test)
    assert plan is None


def test_a_client_that_the_test_data_lacks_gets_an_empty_set():
    bundle = DataBundle(numbered(100, sizes=OWN), numbered(5, sizes={"stranger": 2, "a": 3}))
    arranged, _ = arrange(bundle, data_conf(), True)
    assert numbers_by_client(arranged.client_test) == {"a": [2, 3, 4], "../b": [], "tiny": [], "empty": []}


def test_a_pooled_test_set_is_dealt_by_label_mix_without_changing_the_training_split():
    bundle, conf = DataBundle(numbered(2000), numbered(500)), data_conf(split_type="dir", alpha=0.1)
    arranged, _ = arrange(bundle, conf, True)
    assert every_number(arranged.client_test) == list(range(500))
    assert np.abs(class_counts(arranged.client_test) - class_counts(arranged.train) / 4).max() <= 1
    assert numbers_by_client(arranged.train) == numbers_by_client(arrange(bundle, conf, False)[0].train)


def test_targets_that_are_not_classes_are_dealt_by_size():
    test = IndexedDataset(TensorSamples(torch.arange(50), torch.ones(50)))
    arranged, _ = arrange(DataBundle(numbered(100, sizes=OWN), test), data_conf(), True)
    assert [arranged.client_test.size(cid) for cid in OWN] == [30, 19, 1, 0]


def test_reading_a_lazy_sets_labels_leaves_the_global_stream_alone():
    class Noisy:
        def __len__(self):
            return 100

        def __getitem__(self, row):
            return torch.rand(1), row % 5

    before = torch.get_rng_state()
    arranged, _ = arrange(DataBundle(FederatedTorchDataset(Noisy())), data_conf(split_type="class"), False)
    assert torch.equal(before, torch.get_rng_state())
    assert (class_counts(arranged.train) > 0).sum(1).tolist() == [2] * 10


def test_a_data_set_that_arranges_itself_is_never_read(tmp_path):
    class Endless(FederatedDataset):
        users = ("a",)

        def samples(self, cid=None):
            raise AssertionError("read")

    bundle = DataBundle(Endless(), numbered(10))
    assert arrange(bundle, data_conf(split_type="dir", data_amount=0.5), True) == (bundle, None)
    with pytest.raises(ConfigError, match="divides itself"):
        arrange(bundle, data_conf(), True, tmp_path)


@pytest.mark.parametrize(
    ("count", "keys", "error", "message"),
    [
        (100, {"split_type": "niid"}, ConfigError, "Use dir or class"),
        (0, {}, DataError, "no samples"),
        (10, {"min_size": 1, "train_test_split": 0.5}, DataError, "No client has two samples"),
    ],
)
def test_mistakes_are_named(count, keys, error, message):
    with pytest.raises(error, match=message):
        arrange(DataBundle(numbered(count)), data_conf(**keys), False)

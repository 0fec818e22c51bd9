import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.user_data import FederatedTensorDataset, FederatedTorchDataset, as_bundle
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import numbered, numbers_by_client, read

POOLED = {"x": np.arange(200), "y": np.arange(200) % 10}
ONE = {"x": [[1.0, 2.0]], "y": [0]}


def torch_set(*numbers):
    return TensorDataset(torch.tensor(numbers), torch.tensor(numbers) % 2)


def sizes(data):
    return [data.size(cid) for cid in data.users]


def test_clients_keep_their_order_and_samples_and_may_be_empty():
    given = {"y": {"x": [], "y": []}, 7: {"x": [[1, 2]], "y": [3]}, "x": {"x": [[0.5, 4]] * 2, "y": [0, 1]}}
    data = pickle.loads(pickle.dumps(FederatedTensorDataset(given, simulated=True)))
    assert (data.users, sizes(data), data.has_own_clients) == (["y", "7", "x"], [0, 1, 2], True)
    x, y = read(data, "7")
    assert (x.tolist(), y.tolist(), x.dtype, y.dtype) == ([[1, 2]], [3], torch.float32, torch.int64)
    assert data.data["x"]["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("x", "y", "types"),
    [
        (np.ones((2, 3))[::-1], np.ones(2, np.uint8), (torch.float32, torch.int64)),
        (np.ones((2, 3), np.uint8), [0.5, 1], (torch.uint8, torch.float32)),
        (np.ones((2, 3), ">i4"), [True, False], (torch.int64, torch.int64)),
        (torch.ones(2, 3).double(), torch.ones(2).int(), (torch.float64, torch.int32)),
        ([torch.ones(3).bfloat16()] * 2, np.array([1, 2], object), (torch.bfloat16, torch.int64)),
    ],
)
def test_types(x, y, types):
    assert tuple(part.dtype for part in read(FederatedTensorDataset({"x": x, "y": y}))) == types


def test_y_may_be_a_dict_of_tasks():
    part = {"x": [[1.0]], "y": {"kind": [2], "depth": [[0.5]]}}
    for given in part, {"a": part, "b": {"x": [], "y": []}}:
        y = read(FederatedTensorDataset(given))[1]
        assert {task: target.tolist() for task, target in y.items()} == part["y"]
    with pytest.raises(DataError, match="Use process_y"):
        FederatedTensorDataset(part, target_transform=abs)


def test_pooled_data_has_stand_in_clients_or_none():
    data = FederatedTensorDataset(POOLED)
    assert (sizes(data), data.has_own_clients) == ([20] * 10, False)
    pooled = FederatedTensorDataset(POOLED, do_simulate=False)
    assert (pooled.users, pooled.data["x"].tolist()) == ([], list(range(200)))


def test_explicit_arguments_are_honoured_and_kept():
    data = FederatedTensorDataset(POOLED, num_of_clients=5, simulation_method="class", class_per_client=2)
    assert data.has_own_clients
    assert [len(read(data, cid)[1].unique()) for cid in data.users] == [2] * 5
    weighted = FederatedTensorDataset(POOLED, num_of_clients=6, weights=[0.1, 0.2, 0.7])
    assert sizes(weighted) == [10, 10, 20, 20, 70, 70]
    assert sorted(read(weighted)[0].tolist()) == list(range(200))
    with pytest.raises(ConfigError, match="must divide num_of_clients"):
        FederatedTensorDataset(POOLED, num_of_clients=5, weights=[0.5, 0.5])


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_functions_that_work_in_place_change_neither_the_users_data_nor_the_next_batch(make):
    def double(values):
        values *= 2
        return values

    given = {"x": make((2, 1)), "y": make(2)}
    data = FederatedTensorDataset(given, transform=double, target_transform=double, process_x=double)
    for _ in range(2):
        x, y = next(iter(data.loader(2)))
        assert (x.tolist(), y.tolist()) == ([[4], [4]], [2, 2])
    assert given["x"].sum() == given["y"].sum() == 2


def test_process_functions_may_encode_text():
    data = FederatedTensorDataset(
        {"a": {"x": ["ab", "ba"], "y": ["no", "yes"]}},
        process_x=lambda texts: [[ord(letter) for letter in text] for text in texts],
        process_y=lambda answers: answers == "yes",
    )
    assert [part.tolist() for part in read(data)] == [[[97, 98], [98, 97]], [0, 1]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": {"x": [1, 2], "y": [1]}}, "x of client 'a' has 2 samples, but y has 1"),
        ({"x": [1], "y": {"t": [1, 2]}}, r"y\['t'\] has 2"),
        ({"x": [[1], [1, 2]], "y": [0, 1]}, "differ in shape"),
        ({"x": [torch.ones(1), torch.ones(2)], "y": [0, 1]}, "differ in shape"),
        ({"x": [1], "y": ["cat"]}, "y of the data holds text"),
        ({"x": [None], "y": [1]}, "not numbers"),
        ({"x": 3, "y": 1}, "list, an array or a tensor"),
        ({"X": [1], "y": [1]}, r"found the keys \['X', 'y'\]"),
        ({"a": ONE, "b": {"x": [1]}}, "for client 'b'"),
        ({"a": ONE, "b": {"x": [[1.0]], "y": [0]}}, "client 'b' has the shapes"),
        ({1: ONE, "1": ONE}, "same once written as text"),
        ({}, "Give the data as"),
    ],
)
def test_malformed_data_is_named(given, message):
    with pytest.raises(DataError, match=message):
        FederatedTensorDataset(given)


def test_torch_data_sets_by_client():
    given = {1: torch_set(5, 6), "b": torch_set(), "c": torch_set(7)}
    data = FederatedTorchDataset(given)
    assert (sizes(data), read(data, "c")[0].tolist()) == ([2, 0, 1], [7])
    assert list(numbers_by_client(FederatedTorchDataset(given, ["c", "1"])).items()) == [("c", [7]), ("1", [5, 6])]
    with pytest.raises(DataError, match="'d', which has no data"):
        FederatedTorchDataset(given, ["d"])


def test_as_bundle_takes_every_form():
    bundle = as_bundle((torch_set(1, 2), {"a": torch_set(3)}, POOLED))
    assert (bundle.train.users, bundle.train.size(), bundle.train.has_own_clients) == ([], 2, False)
    assert numbers_by_client(bundle.test) == {"a": [3]}
    assert (bundle.val.users, bundle.val.size()) == ([], 200)
    assert as_bundle(({"a": ONE}, None)).train.users == ["a"]
    ready = DataBundle(numbered(3))
    assert as_bundle(ready) is ready and as_bundle((ready.train, None)) == ready


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (POOLED, r"give \(train, None\)"),
        ((None, POOLED), "no training data"),
        ((POOLED, {"x": [1]}), "In the test data"),
        ((DataLoader(torch_set(1)), None), "loader.dataset"),
        ((np.ones(3), np.ones(3)), "Give arrays as"),
        (((np.ones(3), np.ones(3)), None), "Give arrays as"),
        ((iter([]), None), "cannot be indexed"),
    ],
)
def test_as_bundle_refuses_other_forms(value, message):
    with pytest.raises(DataError, match=message):
        as_bundle(value)

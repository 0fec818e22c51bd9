"""EasyFL's data classes, data names and transforms."""

import json
import pickle

import numpy as np
import pytest
import torch
from easyfl_ext.datasets.dataset import FederatedDataset
from easyfl_ext.datasets.simulation import data_simulation
from easyfl_ext.datasets.utils.util import load_dict, save_dict
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import easyfl_ext
from easyfl_ext import BaseClient, DataError
from easyfl_ext.datasets import FederatedImageDataset, FederatedTensorDataset, FederatedTorchDataset
from easyfl_ext.easyfl.named_data import ALPHABET
from tests.support import BASE, SIZES, assert_close, assert_same_run, client_data, register_problem, run


def first_batch(data, cid=None, **options):
    return next(iter(data.loader(100, cid, shuffle=False, **options)))


def load(**keys):
    easyfl_ext.init({**BASE, "data": keys})
    return easyfl_ext.init_dataset()


class WithDataLoaders(FederatedDataset):
    def __init__(self, data):
        super().__init__()
        self.by_number, self.origin = dict(enumerate(data.values())), "mine"

    @property
    def users(self):
        return set(self.by_number)

    def size(self, cid):
        return len(self.by_number[cid]["y"])

    def loader(self, batch_size, client_id=None, shuffle=True, seed=0):
        return DataLoader(TensorDataset(*self.by_number[client_id].values()), batch_size, shuffle)


class WithLists(WithDataLoaders):
    def loader(self, batch_size, client_id, shuffle):
        return list(super().loader(batch_size, client_id, shuffle))


class ForTheServer(FederatedDataset):
    def __init__(self, data):
        self.tensors = [torch.cat([part[name] for part in data.values()]) for name in "xy"]

    def size(self, cid=None):
        return len(self.tensors[0])

    def loader(self, batch_size, shuffle=True):
        yield from zip(*(tensor.split(batch_size) for tensor in self.tensors), strict=True)


@pytest.mark.parametrize(
    ("train", "test", "test_mode"),
    [(WithDataLoaders, ForTheServer, "test_in_server"), (WithLists, WithLists, "test_in_client")],
)
def test_a_data_set_with_easyfls_three_members_trains_as_the_built_in_one(train, test, test_mode):
    whole_batches = {"client.batch_size": 64, "test_mode": test_mode, "execution.batched": True}
    register_problem()
    expected = run(whole_batches)
    easyfl_ext.register_dataset(train(client_data()), test(client_data(dict.fromkeys(SIZES, 5), seed=1)))
    result = run(whole_batches)
    assert_close(result, expected)
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-4)
    assert result.data.train.origin == "mine"
    assert_same_run(easyfl_ext.resume(run({"server.rounds": 1}).run_dir, {"server.rounds": 3}), run())


@pytest.mark.slow
def test_such_a_data_set_gives_one_result_on_workers():
    register_problem()
    easyfl_ext.register_dataset(WithDataLoaders(client_data()), WithLists(client_data(seed=1)))
    assert_same_run(run({"execution.backend": "process", "execution.workers": 2}), run())


def test_such_a_data_set_is_refused_where_it_is_incomplete_or_miscounts():
    class Miscounting(WithLists):
        def size(self, cid):
            return 3

    for data, message in ((FederatedDataset(), "both loader and size"), (Miscounting(client_data()), "7 batches")):
        easyfl_ext.register_dataset(data)
        with pytest.raises(DataError, match=message):
            run()


def test_an_attack_reaches_a_loaders_transform_and_refuses_an_own_loader():
    class Untransformed(BaseClient):
        def load_loader(self, conf):
            return self.train_data.loader(64, self.cid, transform=lambda x: x)

    settings = {"client.batch_size": 64, "attack": {"type": "label_flip", "share": 0.5}, "server.rounds": 1}
    register_problem()
    easyfl_ext.register_dataset(numbered := dict(enumerate(client_data().values())))
    expected = run(settings)
    easyfl_ext.register_dataset(WithDataLoaders(numbered))
    with pytest.raises(easyfl_ext.ConfigError, match="a loader of your own"):
        run(settings)
    easyfl_ext.register_dataset(FederatedTensorDataset(numbered, transform=torch.neg))
    easyfl_ext.register_client(Untransformed)
    assert_close(run(settings), expected)


def test_clients_given_as_a_set_come_in_one_order():
    data = {f"client {number}": [(0.0, 0)] for number in range(9)}
    assert FederatedTorchDataset(data, set(data)).users == list(data)


def write_images(root, **counts):
    for shade, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (4, 4), 255 * shade // 2).save(root / name / f"{number}.PNG")
    (root / ".ipynb_checkpoints").mkdir()
    (root / name / "notes.txt").touch()
    return root


def pixels(image):
    assert isinstance(image, Image.Image)
    return torch.tensor(np.array(image)).flatten() / 255


def test_image_folders_by_client_with_test_folders_under_other_ids(tmp_path):
    roots = [write_images(tmp_path / "a", cat=2, dog=3), write_images(tmp_path / "b", ant=1, bee=2, cow=1)]
    train = FederatedImageDataset(roots, True, transform=pixels, client_ids=["a", "b"])
    assert train.classes == {"a": ["cat", "dog"], "b": ["ant", "bee", "cow"]}
    assert train.data["a"]["y"] == [0, 0, 1, 1, 1] and train.data["b"]["x"][0] == str(roots[1] / "ant/0.PNG")
    assert first_batch(train, "b")[0][:, 0].tolist() == pytest.approx([0, 127 / 255, 127 / 255, 1])
    assert first_batch(train, "b", transform=lambda image: image.width)[0].tolist() == [4] * 4

    class Querying(BaseClient):
        def test(self, conf, device):
            query = f"{self.cid}_query"
            assert first_batch(self.test_data, query)[1].tolist() == self.test_data.data[query]["y"]
            self.test_loss = self.test_data.size(query)

    test = FederatedImageDataset(roots, True, transform=pixels, client_ids=["a_query", "b_query"])
    easyfl_ext.register_dataset(train, test)
    easyfl_ext.register_model(nn.Linear(16, 3))
    easyfl_ext.register_client(Querying)
    assert run(test_mode="test_in_client", test_method="average").metrics["test/loss"] == 4.5


def test_one_image_folder_is_divided_and_bad_ones_are_named(tmp_path):
    root = write_images(tmp_path / "all", cat=3, dog=3)
    data = FederatedImageDataset(str(root), False, num_of_clients=2, simulation_method="class")
    assert sorted(part["y"] for part in data.data.values()) == [[0] * 3, [1] * 3]
    assert data.class_to_idx == {"cat": 0, "dog": 1}
    assert first_batch(FederatedImageDataset(root, False, do_simulate=False))[0].shape == (6, 3, 4, 4)
    (root / "cat/0.PNG").write_text("no image")
    with pytest.raises(DataError, match=r"cat.0\.PNG"):
        first_batch(data)
    with pytest.raises(DataError, match="holds no images as CLASS/FILE"):
        FederatedImageDataset(root / "dog", False)
    with pytest.raises(DataError, match="an id of its own"):
        FederatedImageDataset([root, root], True, client_ids=["a"])


@pytest.mark.parametrize("method", ["iid", "dir", "class"])
def test_data_simulation_gives_each_sample_to_one_client(method, tmp_path):
    x, y = [f"file {row}" for row in range(80)], [row % 4 for row in range(80)]
    users, data = data_simulation(x, y, 4, method, min_size=5)
    assert users == list(data) == ["f0000000", "f0000001", "f0000002", "f0000003"]
    pairs = [pair for part in data.values() for pair in zip(part["x"], part["y"], strict=True)]
    assert sorted(pairs) == sorted(zip(x, y, strict=True))
    assert (method == "class") == all(len(set(part["y"])) == 1 for part in data.values())
    save_dict(users, tmp_path / "users")
    assert load_dict(tmp_path / "users") == users


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, torch.Tensor),
        ({"process_x": None}, np.ndarray),
        ({"process_x": torch.tensor}, torch.Tensor),
        ({"process_x": np.abs}, np.ndarray),
    ],
)
def test_a_loaders_transform_replaces_the_data_sets_and_gets_what_process_x_left(options, kind):
    def times(factor):
        return lambda x: x * factor if isinstance(x, kind) else x * 0

    data = FederatedTensorDataset({"a": {"x": [[1.0]], "y": [1]}}, times(2), lambda y: y + 1, **options)
    assert [part.item() for part in first_batch(data, "a")] == [2, 2]
    assert [part.item() for part in first_batch(data, "a", transform=times(3))] == [3, 2]
    assert first_batch(data, "a", transform=torch.neg)[0].item() == -1


def test_cifar_in_easyfls_folder_reaches_a_transform_as_its_bytes(tmp_path):
    folder = tmp_path / "data/cifar10/cifar-10-batches-py"
    folder.mkdir(parents=True)
    stored = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    for name in ("test_batch", *(f"data_batch_{number}" for number in "12345")):
        (folder / name).write_bytes(pickle.dumps({"data": stored, "labels": [3, 4]}, 2))
    data = load(dataset="cifar10", num_of_clients=1, augment=True).train
    expected = np.tile(stored.reshape(2, 3, 32, 32).transpose(0, 2, 3, 1), (5, 1, 1, 1))
    views, _ = first_batch(data, "f0000000", transform=lambda x: (np.array(Image.fromarray(x)), x))
    assert np.array_equal(views[0], expected) and np.array_equal(data.data["f0000000"]["x"], expected)
    assert data.data["f0000000"]["y"].tolist() == [3, 4] * 5
    assert first_batch(data, transform=torch.neg)[0].shape == (10, 3, 32, 32)


def write_shards(folder, user_data):
    for split in ("train", "test"):
        (folder / split).mkdir(parents=True)
        (folder / split / "all.json").write_text(json.dumps({"users": list(user_data), "user_data": user_data}))


def test_femnist_is_found_where_easyfl_prepared_it_and_is_not_divided_again(tmp_path):
    with pytest.raises(DataError, match=r"femnist is not in .*data, and is not downloaded"):
        load(dataset="femnist")
    for split in ("iid", "niid"):
        writers = {f"{split} {number}": {"x": [[0.5] * 784] * 4, "y": [number] * 4} for number in range(2)}
        write_shards(tmp_path / f"data/femnist/femnist_{split}_100_10_1_0.05_0.1_sample_0.9", writers)
    with pytest.raises(DataError, match="fit 2 of the folders"):
        load(dataset="femnist")
    first = run({"server.rounds": 1}, data={"dataset": "femnist", "split_type": "iid", "data_amount": 0.05})
    result = easyfl_ext.resume(first.run_dir, {"server.rounds": 2})
    assert result.clients == ["iid 0", "iid 1"] and result.model.head.out_features == 62
    assert result.data.train.data["iid 1"]["x"].shape == (4, 1, 28, 28)


def test_shakespeare_is_numbered_as_in_leaf_and_rnn_learns_it(tmp_path, caplog):
    roles = {"HAMLET": {"x": ["to b", "o be", " be$"] * 4, "y": ["e", "\n", "}"] * 4}, "GHOST": {"x": [], "y": []}}
    write_shards(tmp_path / "plays/data", roles)
    keys = {"dataset": "shakespeare", "root": "plays"}
    result = run({"client.optimizer.lr": 0.5, "model_args.lstm_unit": 8}, data=keys)
    x, y = first_batch(result.data.train, "HAMLET")
    assert len(ALPHABET) == 80 and x.dtype == torch.int64
    assert (x[2].tolist(), y[:3].tolist()) == ([1, 54, 57, 1], [57, 0, 79])
    assert result.history[-1]["test/loss"] < result.history[0]["test/loss"]
    write_shards(tmp_path / "uneven", {"A": {"x": ["ab", "c"], "y": ["a", "b"]}})
    with pytest.raises(DataError, match="texts of one length"):
        load(dataset="shakespeare", root="uneven")

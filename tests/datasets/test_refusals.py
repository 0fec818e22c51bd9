"""Data that would give wrong figures, or never finish loading, is refused before a run folder exists."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

import easyfl_ext
from easyfl_ext import ConfigError, DataError, FederatedTensorDataset
from easyfl_ext.datasets import finite
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.datasets.readers.files import MOST_JSON_LEVELS, parse_json
from easyfl_ext.datasets.readers.leaf import read_leaf
from easyfl_ext.datasets.user_data import as_bundle, check_target_is_clear
from easyfl_ext.easyfl.datasets import FederatedImageDataset
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.version import begun_in
from tests.support import Net, client_data, run

ONE_ROUND = {"server.rounds": 1, "tracking.sinks": []}


def refused(message, settings=None, error=DataError):
    with pytest.raises(error, match=message):
        run(ONE_ROUND | (settings or {}))
    assert not list(Path().rglob("run.json"))


class Computed(Dataset):
    """Holds no NaN, and makes one of a value of 99."""

    def __init__(self, x, y):
        self.x, self.y = x.nan_to_num(99), y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row].where(self.x[row] != 99, torch.nan), self.y[row]


@pytest.mark.parametrize("form", [lambda x, y: {"x": x, "y": y}, TensorDataset, Computed])
@pytest.mark.parametrize("split", ["training", "test", "validation"])
def test_one_nan_is_refused_with_its_place(split, form):
    splits = {name: client_data() for name in ("training", "test", "validation")}
    splits[split]["c"]["x"][17, 2] = torch.nan
    easyfl_ext.register_dataset(*({cid: form(*own.values()) for cid, own in data.items()} for data in splits.values()))
    refused(f"The {split} data has NaN or infinity in x of sample 17 of client 'c'")


def test_a_large_dataset_is_searched_where_its_arrays_hold_nan(monkeypatch):
    monkeypatch.setattr(finite, "MOST_SAMPLES", 0)
    data = client_data()
    data["d"]["x"][8] = torch.nan
    easyfl_ext.register_dataset({cid: TensorDataset(*own.values()) for cid, own in data.items()})
    refused("sample 8 of client 'd'")
    easyfl_ext.register_dataset({cid: Computed(**own) for cid, own in data.items()})
    with pytest.raises(DataError, match="sample 8"):
        run(ONE_ROUND)


class Filling(Net):
    def forward(self, x):
        return super().forward(torch.cat([x[:, :1].nan_to_num(), x[:, 1:]], 1))


def test_a_nan_that_the_model_fills_in_trains_and_hides_no_other_fault():
    data = client_data()
    data["a"]["x"][:, 0] = torch.nan
    easyfl_ext.register_model(Filling)
    # The tanh makes the loss finite, and the gradient NaN.
    data["a"]["x"][5, 1] = torch.inf
    easyfl_ext.register_dataset(data)
    refused("sample 5 of client 'a'")
    data["a"]["x"][5, 1] = 0
    easyfl_ext.register_dataset(data)
    assert run(ONE_ROUND).model.head.weight.isfinite().all()


@pytest.mark.parametrize("keys", [["train", "test"], ["train"], ["Train", "validation_matched", "unsupervised"]])
@pytest.mark.parametrize("form", [dict, FederatedTensorDataset])
def test_splits_do_not_become_clients(keys, form):
    data = form(client_data(dict.fromkeys(keys, 2)))
    with pytest.raises(DataError, match=r'register_dataset\(data\["train"\], data\["test"\]\)'):
        as_bundle([data])
    with begun_in(2):
        assert as_bundle([data]).train.users == keys


@pytest.mark.parametrize("keys", [["val", "ann"], ["test_1", "test_2"], ["train_fan", "dev_ops", *"abc"]])
def test_clients_may_have_such_a_word_in_their_names(keys):
    assert as_bundle([client_data(dict.fromkeys(keys, 2))]).train.users == keys


def test_byte_images_are_blamed_on_their_type():
    samples = [{"image": torch.zeros(1, 28, 28, dtype=torch.uint8), "label": row % 3} for row in range(20)]
    easyfl_ext.register_dataset(samples, target="label")
    refused(r"image: .* of uint8.*float\(\) / 255", {"data.num_of_clients": 2})


@pytest.mark.parametrize(
    ("folders", "dtype", "message"),
    [(["a/cat", "a/dog", "b/dog"], np.uint8, "'dog' is number 1 in one root"), (["a/cat", "b/cat"], np.uint16, "dark")],
)
def test_easyfls_image_folders_are_checked(folders, dtype, message):
    for folder in map(Path, folders):
        folder.mkdir(parents=True)
        Image.fromarray(np.full((4, 4), 200, dtype)).save(folder / "0.png")
    easyfl_ext.register_dataset(FederatedImageDataset(["a", "b"]))
    easyfl_ext.register_model(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2)))
    refused(message)


def test_a_character_that_leaf_lacks_is_no_target():
    for split in ("train", "test"):
        Path(split).mkdir()

    def write(strays):
        role = {"x": ["ab"] * 200, "y": ["$"] * strays + [" "] * (200 - strays)}
        for split in ("train", "test"):
            Path(split, "all.json").write_text(json.dumps({"user_data": {"HAMLET": role}}))

    keys = {"data.dataset": "shakespeare", "data.root": ".", "model_args.lstm_unit": 2, "client.batch_size": 200}
    write(50)
    refused("25% of the targets", keys)
    write(1)
    assert run(ONE_ROUND | keys).data.test.samples().labels()[:2].tolist() == [-100, 1]


@given(st.integers(1, 2 * MOST_JSON_LEVELS), st.text('[]{}"\\é', max_size=200))
def test_json_is_refused_by_its_depth_and_not_by_its_texts(depth, text):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    if depth <= MOST_JSON_LEVELS:
        assert parse_json(json.dumps(value), "it") == value
    else:
        with pytest.raises(DataError, match="levels deep"):
            parse_json(json.dumps(value), "it")


@pytest.mark.parametrize(
    ("text", "message"), [("[" * 100_000, "64 levels"), ("9" * 5000, "digits")], ids=["deep", "long"]
)
def test_absurd_json_files_are_refused(text, message):
    Path("train").mkdir()
    Path("train/partition.json").write_text(text, "utf-16")
    for read, path in [(read_leaf, Path()), (Partition.load, "train")]:
        with pytest.raises(DataError, match=message):
            read(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clock.away_share": 0.1}, "up to 10,000,000 clients"),
        ({"clock.over_selection": 1e12}, "clock.over_selection"),
        ({"algorithm": "fedbuff", "fedbuff.concurrency": 10**12}, "fedbuff.concurrency"),
    ],
)
def test_what_would_visit_a_trillion_clients_is_refused(settings, message):
    small = {"model": "mlp", "data.image_size": 4, "data.samples_per_client": 4, "data.num_of_clients": 10**12}
    refused(message, small | settings, ConfigError)


def test_a_dataset_of_absurd_length_is_refused():
    class Endless(Dataset):
        def __len__(self):
            return 10**15

        def __getitem__(self, row):
            return torch.zeros(4), 0

    easyfl_ext.register_dataset({"a": Endless()})
    refused("__len__", error=ConfigError)
    easyfl_ext.register_dataset(Endless())
    refused("too much to read")


@pytest.mark.parametrize("third", [torch.arange, lambda size: torch.arange(size) % 3])
def test_an_index_that_starts_anew_at_each_client_is_no_target(third):
    data = {cid: TensorDataset(*own.values(), third(len(own["y"]))) for cid, own in client_data().items()}
    with nullcontext() if third is torch.arange else pytest.raises(DataError, match="could be its target"):
        check_target_is_clear(as_bundle([data]).train)


def test_the_partition_of_a_private_run_is_found_among_its_checkpoints():
    x, y = client_data({"a": 20})["a"].values()
    easyfl_ext.register_dataset(TensorDataset(x, y))
    easyfl_ext.register_model(Net)
    folder = run(ONE_ROUND | {"data.num_of_clients": 2}).run_dir
    written = json.loads((folder / "partition.json").read_text())
    (folder / "partition.json").rename(folder / "checkpoints/partition.json")
    assert {cid: rows.tolist() for cid, rows in Partition.load(folder).train.items()} == written["train"]


@pytest.mark.parametrize(("batch_size", "sizes"), [(4, None), (5, [5, 7]), (7, [7, 5])])
def test_no_batch_at_a_site_is_below_its_least_count(batch_size, sizes):
    loader = as_bundle([client_data({"a": 12})]).train.loader(batch_size, "a", shuffle=True)
    outcome = nullcontext() if sizes else pytest.raises(DataError, match=r"site\.min_count=5")
    with TurnScope((0,), min_count=5).entered(), outcome:
        assert [len(y) for _, y in loader] == sizes

import json

import pytest

from easyfl_ext.datasets.arrange import arrange
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.errors import DataError, StorageError
from tests.datasets.data_support import data_conf, numbered, numbers_by_client

POOLED = DataBundle(numbered(300), numbered(100))
OWN = DataBundle(numbered(60, sizes={"Zoë": 30, "a/b": 20, "007": 10}), numbered(100))


def contents(bundle):
    return [numbers_by_client(part) for part in (bundle.train, bundle.client_test, bundle.val)]


def saved(folder, bundle=POOLED, needs_client_test=True, **keys):
    arranged, plan = arrange(bundle, data_conf(**keys), needs_client_test)
    plan.save(folder / "partition.json")
    return arranged, plan


@pytest.mark.parametrize(
    ("bundle", "keys"),
    [
        (POOLED, {"split_type": "dir", "train_test_split": 0.7, "validation_split": 0.1, "data_amount": 0.9}),
        (POOLED, {"split_type": "class", "num_of_clients": 5}),
        (OWN, {"data_amount": 0.5}),
        (OWN, {"split_type": "iid", "num_of_clients": 2}),
    ],
)
def test_a_run_folder_gives_the_same_rows_under_any_seed(tmp_path, bundle, keys):
    first, plan = saved(tmp_path, bundle, **keys)
    again, loaded = arrange(bundle, data_conf(seed=9, partition_file=tmp_path), True)
    assert contents(again) == contents(first) != contents(arrange(bundle, data_conf(seed=9, **keys), True)[0])
    assert again.train.users == first.train.users
    assert loaded == plan


def test_test_sets_that_the_file_lacks_are_dealt_alike_under_any_seed(tmp_path):
    saved(tmp_path, needs_client_test=False, split_type="dir")
    again, _ = arrange(POOLED, data_conf(seed=9, partition_file=tmp_path), True)
    assert contents(again) == contents(arrange(POOLED, data_conf(split_type="dir"), True)[0])


def test_the_argument_wins_over_the_key_and_overruled_keys_get_a_warning(tmp_path, caplog):
    first, _ = saved(tmp_path)
    conf = data_conf(partition_file="gone.json", num_of_clients=3, validation_split=0.5)
    assert contents(arrange(POOLED, conf, True, tmp_path / "partition.json")[0]) == contents(first)
    assert "num_of_clients=3 is ignored" in caplog.text and "validation_split=0.5 is ignored" in caplog.text


@pytest.mark.parametrize("bundle", [POOLED, OWN])
def test_the_order_of_the_files_keys_does_not_matter(tmp_path, bundle):
    first, _ = saved(tmp_path, bundle)
    file = tmp_path / "partition.json"
    file.write_text(json.dumps(json.loads(file.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))))
    again, _ = arrange(bundle, data_conf(partition_file=file), True)
    assert again.train.users == again.client_test.users == first.train.users


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    _, plan = saved(tmp_path, OWN)
    file = tmp_path / "partition.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert Partition.load(file) == plan


@pytest.mark.parametrize(
    ("made_for", "used_on", "message"),
    [
        (POOLED, DataBundle(numbered(301)), "300 training samples, and the data has 301"),
        (POOLED, DataBundle(numbered(300, classes=4)), "other labels"),
        (POOLED, DataBundle(numbered(300), numbered(99)), "100 test samples"),
        (OWN, DataBundle(numbered(60, sizes={"Zoë": 30, "a/b": 20, "7": 10})), "a client '007'"),
        (OWN, DataBundle(numbered(60, sizes={"Zoë": 20, "a/b": 30, "007": 10})), "'Zoë' samples of another"),
    ],
)
def test_a_file_for_other_data_is_refused(tmp_path, made_for, used_on, message):
    saved(tmp_path, made_for)
    with pytest.raises(DataError, match=f"does not fit this data.*{message}"):
        arrange(used_on, data_conf(partition_file=tmp_path), True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"seed": None}, "'seed' is missing"),
        ({"train": {"a": [300]}}, "from 0 to 299"),
        ({"train": {"a": [1.5]}}, "whole numbers"),
        ({"train": {"a": [4], "b": [4]}}, "row 4 more often"),
        ({"train": {"a": []}}, "no client a training sample"),
        ({"val": {"stranger": [1]}}, "each client of 'train'"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    saved(tmp_path, needs_client_test=False)
    file = tmp_path / "partition.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(DataError, match=message):
        arrange(POOLED, data_conf(partition_file=file), False)


@pytest.mark.parametrize(("text", "message"), [(None, "no partition file"), ("[]", "not a partition"), ("{", "line 1")])
def test_other_files_are_refused(tmp_path, text, message):
    if text:
        (tmp_path / "partition.json").write_text(text)
    with pytest.raises(DataError, match=message):
        Partition.load(tmp_path)


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(StorageError, match="gone"):
        saved(tmp_path / "gone")

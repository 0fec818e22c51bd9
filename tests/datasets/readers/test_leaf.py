import json
import pickle
from pathlib import Path

import pytest
import torch

from easyfl_ext.datasets.readers.leaf import leaf
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import data_conf, read

FEMNIST = Path(__file__).parents[4] / "shared" / "data" / "femnist"
ONE = {"x": [[0.5, 2]], "y": [1]}


def write_shard(file, encoding="utf-8", **user_data):
    file.parent.mkdir(parents=True, exist_ok=True)
    shard = {"users": list(user_data), "user_data": dict(reversed(user_data.items()))}
    file.write_text(json.dumps(shard, ensure_ascii=False), encoding)


@pytest.mark.parametrize(("folder", "grey"), [(".", 51 / 255), ("data", 0.123)])
def test_femnist_is_images_in_62_classes(tmp_path, folder, grey):
    write_shard(tmp_path / folder / "train/0.json", b={"x": [[grey] * 28 + [1] * 756], "y": [3]})
    write_shard(tmp_path / folder / "train/1.json", a={"x": [[1.0] * 784], "y": [5.0]})
    bundle = pickle.loads(pickle.dumps(leaf(data_conf(root=tmp_path))))
    x, y = read(bundle.train)
    expected = torch.ones(2, 1, 28, 28)
    expected[0, 0, 0] = grey
    torch.testing.assert_close(x, expected)
    assert (y.tolist(), y.dtype, bundle.outputs, bundle.test) == ([3, 5], torch.int64, {"": (62,)}, None)


def test_users_keep_their_order_and_may_span_shards_or_be_empty(tmp_path):
    write_shard(tmp_path / "train/0.json", "utf-8-sig", Zoë=ONE, none={"x": [], "y": []}, a=ONE)
    write_shard(tmp_path / "train/1.JSON", "utf-16", Zoë={"x": [[7, 8]], "y": [0]})
    write_shard(tmp_path / "test/0.json", a={"x": [[1.0, 1.0]], "y": [4]})
    (tmp_path / "train/._0.json").write_bytes(b"\0\5")
    bundle = leaf(data_conf(root=tmp_path))
    assert (bundle.train.users, bundle.test.users, bundle.outputs) == (["Zoë", "none", "a"], ["a"], {"": (5,)})
    assert read(bundle.train, "Zoë")[0].tolist() == [[0.5, 2], [7, 8]]


def test_the_list_of_users_may_spell_an_accent_differently(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/0.json").write_text(json.dumps({"users": ["Zoe\u0308"], "user_data": {"Zoë": ONE}}))
    assert leaf(data_conf(root=tmp_path)).train.users == ["Zoë"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"users": ["a"], "user_da', "not valid JSON at line 1"),
        ("[]", "not a LEAF shard"),
        ('{"users": ["a"], "user_data": {}}', "lists the user 'a'"),
        ('{"user_data": {}}', "no .json shard with samples"),
        ('{"user_data": {"a": {"x": [[1, 2]], "y": [1, 2]}}}', "user 'a' in .* has 1 samples, but y has 2"),
        ('{"user_data": {"a": {"x": ["to be"], "y": ["o"]}}}', "holds text"),
        ('{"user_data": {"a": {"x": [[NaN, 1]], "y": [1]}}}', "finite numbers"),
        ('{"user_data": {"a": {"x": [[1, 2, 3]], "y": [1]}}}', "shards of one data set"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, text, message):
    write_shard(tmp_path / "train/0.json", a=ONE)
    (tmp_path / "test").mkdir()
    (tmp_path / "test/0.json").write_text(text)
    with pytest.raises(DataError, match=message) as raised:
        leaf(data_conf(root=tmp_path))
    assert str(tmp_path / "test") in str(raised.value)


def test_a_wrong_root_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"needs data\.root"):
        leaf(data_conf())
    with pytest.raises(DataError, match="is not a folder"):
        leaf(data_conf(root=tmp_path / "gone"))
    with pytest.raises(DataError, match="has no train/"):
        leaf(data_conf(root=tmp_path))


@pytest.mark.skipif(not FEMNIST.is_dir(), reason="needs the real FEMNIST sample, which is not in the repository")
def test_the_real_writers():
    bundle = leaf(data_conf(root=FEMNIST))
    assert (len(bundle.train.users), bundle.train.size(), bundle.test.size()) == (10, 1513, 173)
    assert bundle.train.pool.x.dtype == torch.uint8
    for user, stored in json.loads(min((FEMNIST / "test").iterdir()).read_text())["user_data"].items():
        x, y = read(bundle.test, user)
        torch.testing.assert_close(x.flatten(1), torch.tensor(stored["x"]))
        assert y.tolist() == stored["y"]

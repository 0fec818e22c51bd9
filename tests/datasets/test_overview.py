from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from easyfl_ext.datasets.builtin.synthetic import synthetic
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.overview import describe, draw
from easyfl_ext.datasets.user_data import FederatedTensorDataset
from easyfl_ext.errors import ConfigError, StorageError
from tests.datasets.data_support import data_conf, numbered


def bundle_of(targets, **fields):
    return DataBundle(FederatedTensorDataset({cid: {"x": y, "y": y} for cid, y in targets.items()}), **fields)


def test_the_table():
    targets = {"ann": [1, 1, 1, 0], "two\nlines": [0], "none": []}
    bundle = bundle_of(targets, client_test=numbered(2, sizes={"ann": 2}), extra={"classes": ["cat", "dog"]})
    assert describe(bundle).splitlines() == [
        "Clients: 3",
        "Samples: train 5, personal test 2",
        "Training samples a client: least 0, median 1, most 4",
        "",
        "client      train  personal test  classes  label mix",
        "ann             4              2        2  dog: 75%, cat: 25%",
        r"two\nlines      1              0        1  cat: 100%",
        "none            0              0        0",
    ]


def test_targets_that_are_not_classes_have_sizes_alone(tmp_path):
    bundle = bundle_of({"a": [0.5, 1.5]})
    assert describe(bundle).splitlines()[-2:] == ["client  train", "a           2"]
    draw(bundle, tmp_path / "new" / "sizes.png")
    assert (np.asarray(Image.open(tmp_path / "new" / "sizes.png").convert("RGB")) == (31, 119, 180)).all(2).any()


def test_a_million_clients_get_a_short_table():
    lines = describe(synthetic(data_conf(num_of_clients=1_000_000))).splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("Clients: 1,000,000", "... and 999,980 more", 26)


def test_the_areas_of_the_bars_follow_the_counts(tmp_path):
    draw(bundle_of({"a": [0] * 4 + [1], "b": [0] * 2 + [1]}), tmp_path / "mix.png")
    pixels = np.asarray(Image.open(tmp_path / "mix.png").convert("RGB"))
    blue, orange = ((pixels == colour).all(2).sum() for colour in [(31, 119, 180), (255, 127, 14)])
    assert blue / orange == pytest.approx(3, rel=0.05)


def test_ids_and_class_names_stay_text(tmp_path):
    from matplotlib import rc_context

    ids, classes = ["$x$", r"$\bad$", "<b>"], ["_first", "$y$"]
    with rc_context({"svg.fonttype": "none"}):
        draw(bundle_of({cid: [0, 1] for cid in ids}, extra={"classes": classes}), tmp_path / "mix.svg")
    assert {*ids, *classes} <= {element.text for element in ElementTree.parse(tmp_path / "mix.svg").iter()}


def test_a_bad_path_is_named(tmp_path):
    bundle = bundle_of({"a": list(range(30))})
    with pytest.raises(ConfigError, match=r"Use \.png"):
        draw(bundle, tmp_path / "mix.txt")
    (tmp_path / "taken.png").mkdir()
    with pytest.raises(StorageError, match=r"taken\.png"):
        draw(bundle, tmp_path / "taken.png")

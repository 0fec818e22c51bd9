"""The options under `data.taskonomy`, and `configs/mas_paper.yaml`, on generated folders in the real format."""

import re

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext.errors import EasyFLError
from easyfl_ext.tasks.task import MASK
from tests.datasets.readers.test_taskonomy_data import (
    everything,
    filled,
    identities,
    load,
    write,
    write_numbered,
    write_twins,
)
from tests.support import REPOSITORY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_a_list_chooses_the_buildings(tmp_path, encoding):
    write_numbered(tmp_path, ("a", "b", "c"), points=2, views=1)
    (tmp_path / "own.txt").write_bytes('# mine\r\n "c"\t\r\n\r\na,  # twice\r\na'.encode(encoding))
    assert load(tmp_path, taskonomy={"buildings": "own.txt"}).train.users == ["a", "c"]
    assert load(tmp_path, taskonomy={"buildings": ["c", "b"]}, num_of_clients=1).train.users == ["b"]


def test_held_out_images_go_by_their_place_among_the_sorted_files(tmp_path, caplog):
    write_numbered(tmp_path, points=2, views=11)
    (tmp_path / "depth_zbuffer/allensville/point_0_view_1_domain_depth_zbuffer.png").unlink()
    ranges = {"test_images": [1, 4], "val_images": [0, 1]}
    bundle = load(tmp_path, taskonomy=ranges)
    assert (identities(bundle.val), identities(bundle.test)) == ([(0, 0, 0)], [(0, 0, 10), (0, 0, 2)])
    assert (bundle.train.size(), identities(bundle.train)[0]) == (18, (0, 0, 3))
    assert "trained on" not in caplog.text
    leaky = load(tmp_path, taskonomy={**ranges, "train_on_all": True}, samples_per_client=3)
    assert identities(leaky.train) == identities(leaky.val) + identities(leaky.test)
    assert "trained on" in caplog.text


def test_bilinear_resizing_blends_classes_and_holes_as_the_original_does(tmp_path):
    rgb, classes, depth = filled((0, 0, 0), side=16), filled(1, side=16), filled(1500, np.uint16, 16)
    rgb[:, 8:], classes[:, 8:], depth[:, 8:] = 240, 17, 65535
    write_twins(tmp_path, {"rgb": rgb, "segment_semantic": classes, "depth_zbuffer": depth})
    options = {"resize": "bilinear", "inputs": "unit"}
    # Halving weighs four pixels by 1, 3, 3 and 1 eighths, so an eighth crosses the edge.
    x, y = everything(load(tmp_path, taskonomy=options).train)
    assert (x[0, 0, 0, 2:6] * 255).tolist() == pytest.approx([0, 30, 210, 240])
    assert y["segment_semantic"][0, 0, 2:6].tolist() == [1, 3, 15, 17]
    assert y[MASK][0, 0, 0, 2:6].tolist() == [True, False, False, False]
    half = load(tmp_path, taskonomy={**options, "half_sized_output": True})
    assert torch.equal(everything(half.train)[0], x)
    assert {target.shape[-2:] for target in everything(half.train)[1].values()} == {half.outputs["rgb"][1:], (4, 4)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buildings": "absent.txt"}, "absent.txt, which cannot be read"),
        ({"buildings": "empty.txt"}, "names no building"),
        ({"buildings": "typo.txt"}, "Line 2 of typo.txt names the building 'alensville'"),
        ({"test_images": [1000, 2000]}, "lower data.taskonomy.test_images"),
        ({"test_images": [0, 9]}, "leave no image"),
        ({"test_images": [3]}, "a start and a later end"),
        ({"test_images": [1, 3], "val_images": [0, 2]}, "overlap"),
        ({"train_on_all": True}, "needs data.taskonomy.test_images"),
    ],
)
def test_bad_options_are_explained(tmp_path, options, message):
    write_numbered(tmp_path, points=2, views=1)
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "typo.txt").write_text("\nalensville")
    with pytest.raises(EasyFLError, match=re.escape(message)):
        load(tmp_path, taskonomy=options)


@pytest.mark.slow
def test_the_papers_config_trains_splits_and_outlives_its_file_of_buildings(tmp_path):
    """Only sizes differ from the file: those of the images, of the ranges and of the run."""
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for building, point in np.ndindex(3, 4):
        rgb = np.roll(noise, 5 * point + building, 0)
        grey = rgb[..., 0].astype(np.uint16)
        labels = {"segment_semantic": rgb[..., 0] // 16, "depth_zbuffer": grey * 9, "normal": rgb}
        for task, pixels in {"rgb": rgb, "keypoints2d": grey, "edge_texture": grey * 5, **labels}.items():
            write(tmp_path / "data", task, pixels, point, building=f"house{building}")
    (listed := tmp_path / "clients.txt").write_text("house0\nhouse2\n")
    options = {"buildings": listed.name, "test_images": [2, 4], "val_images": [0, 1]}
    smaller = {
        "data": {"root": "data", "image_size": 32, "taskonomy": options},
        "server": {"rounds": 2, "test_every": 1, "clients_per_round": 1},
        "mas.merge_rounds": 1,
        "client.num_workers": 0,
        "execution": {"backend": "inline", "threads": 1},
    }
    conf = easyfl_ext.load_config(REPOSITORY / "configs" / "mas_paper.yaml", {**smaller, "task_id": "paper"})
    result = easyfl_ext.run(conf)
    assert (list(result.clients), len(result.model.groups)) == (["house0", "house2"], 2)
    assert result.history[1]["train/loss"] < result.history[0]["train/loss"]
    listed.unlink()
    assert easyfl_ext.evaluate("runs/paper")["test/loss"] == result.history[-1]["test/loss"]

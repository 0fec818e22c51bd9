"""The `taskonomy` reader, on folders written in the real file format."""

import os
import pickle
import re

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from easyfl_ext import registry
from easyfl_ext.config.schema import Config
from easyfl_ext.datasets.readers import taskonomy
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.tasks.task import MASK

LAYOUTS = ["{task}/{building}", "{building}/{task}", "{task}/taskonomy/{building}"]


def filled(value, dtype=np.uint8, side=512):
    return np.full((side, side, *np.shape(value)), value, dtype)


def write(root, task, pixels, point=0, view=0, building="allensville", layout=LAYOUTS[0], domain=None):
    domain = domain or {"segment_semantic": "segmentsemantic"}.get(task, task)
    path = root / layout.format(task=task, building=building) / f"point_{point}_view_{view}_domain_{domain}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)
    return path


def write_twins(root, images, **where):
    """The least that loads: one point to train on, and one just like it to test on."""
    images = {"rgb": filled((255, 51, 0)), **images}
    return {task: [write(root, task, pixels, point, **where) for point in (0, 1)] for task, pixels in images.items()}


def write_numbered(root, buildings=("allensville",), points=10, views=2, layout=LAYOUTS[0]):
    """Small files whose pixels tell their building, point and view."""
    for index, building in enumerate(buildings):
        for point, view in np.ndindex(points, views):
            where = (point, view, building, layout)
            write(root, "rgb", filled((index, point, view), side=4), *where)
            write(root, "depth_zbuffer", filled(1000 * index + 10 * point + view, np.uint16, 4), *where)


def load(root, task_str="", seed=0, client=None, **data):
    settings = {
        "seed": seed,
        "data": {"root": str(root), "image_size": 8, "augment": False, **data},
        "client": {"task_str": task_str, **(client or {})},
    }
    return taskonomy.build_taskonomy(OmegaConf.merge(OmegaConf.structured(Config), settings))


def everything(data, cid=None):
    return next(iter(data.loader(1000, cid, shuffle=False)))


def identities(data, cid=None):
    """(building, point, view) of each image from `write_numbered`, after checking that its depth is its own."""
    x, y = everything(data, cid)
    found = ((x[:, :, 0, 0] * 0.25 + 0.5) * 255).round().long()
    if "depth_zbuffer" in y:
        stored = (y["depth_zbuffer"][:, 0, 0, 0] * 1000 + 1500).round().long()
        assert torch.equal(stored, found @ torch.tensor([1000, 10, 1]))
    return [tuple(row) for row in found.tolist()]


def test_all_nine_targets_follow_the_formulas(tmp_path):
    images = {
        "segment_semantic": filled(17),
        "depth_zbuffer": filled(4000, np.uint16),
        "normal": filled((255, 0, 51)),
        "keypoints2d": filled(40050, np.uint16),
        "edge_texture": filled(2858, np.uint16),
        "edge_occlusion": filled(1000, np.uint16),
        "reshading": filled((51, 102, 153)),
        "principal_curvature": filled((153, 102, 7)),
    }
    expected = {
        "depth_zbuffer": [2.5],
        "normal": [1, -1, -0.6],
        "keypoints2d": [400],
        "edge_texture": [2],
        "edge_occlusion": [(1000 - 56.0248) / 239.1265],
        "reshading": [(0.4 - 0.4962) / 0.2846],
        "rgb": [1, 0.2, 0],
        "principal_curvature": [(0.6 - 0.5175) / 0.1373, (0.4 - 0.4987) / 0.0359],
    }
    write_twins(tmp_path, images)
    bundle = load(tmp_path, image_size=None)
    x, y = everything(bundle.train)
    assert x[0, :, 9, 9].tolist() == pytest.approx([2, -1.2, -2])
    assert torch.equal(y["segment_semantic"], torch.full((1, 256, 256), 17))
    assert torch.equal(y[MASK], torch.ones(1, 1, 256, 256, dtype=torch.bool))
    for task, values in expected.items():
        assert bundle.outputs[task] == (len(values), 256, 256)
        torch.testing.assert_close(y[task], torch.tensor(values).float().view(1, -1, 1, 1).expand(-1, -1, 256, 256))
    assert registry.datasets["taskonomy"] is taskonomy.build_taskonomy
    assert bundle.default_model == "resnet_multitask"


@pytest.mark.parametrize("size", [8, 100, 512])
def test_holes_are_masked_and_do_not_bleed(tmp_path, size):
    depth, normal = filled(2**13 - 1, np.uint16), filled((255, 255, 255))
    depth[:, :131], normal[:, :131] = 65535, 128
    depth[-128:], depth[200, 300] = 2**13, 65535
    write_twins(tmp_path, {"depth_zbuffer": depth, "normal": normal})
    _, y = everything(load(tmp_path, "dn", image_size=size).train)
    mask = y[MASK][0, 0]
    assert not mask[:, : size // 4].any()
    assert not mask[-size // 4 :].any()
    assert mask.float().mean() == pytest.approx(0.75 * 381 / 512, abs=0.01)
    assert (y["depth_zbuffer"][0, 0][mask] - 6.691).abs().max() < 1e-4
    assert (y["normal"][0][:, mask] - 1).abs().max() < 1e-4
    assert not y["depth_zbuffer"][0, 0][~mask].any()


@pytest.mark.parametrize(
    ("folder", "domain"), [("mask", "mask"), ("mask_valid", "mask_valid"), ("mask_valid", "depth_zbuffer")]
)
def test_the_mask_joins_depth_and_mask_image_even_when_depth_is_no_task(tmp_path, folder, domain):
    depth, allowed = filled(1000, np.uint16), filled(255, side=256)
    depth[:256], allowed[:, :128] = 65535, 0
    write_twins(tmp_path, {"depth_zbuffer": depth, "reshading": filled(9)})
    for point in (0, 1):
        write(tmp_path, folder, allowed, point, domain=domain)
    _, y = everything(load(tmp_path, "r").train)
    expected = torch.zeros(8, 8, dtype=torch.bool)
    expected[4:, 4:] = True
    assert set(y) == {"reshading", MASK}
    assert torch.equal(y[MASK][0, 0], expected)


def test_without_depth_the_mask_image_serves_or_else_a_key(tmp_path, caplog):
    write_twins(tmp_path, {"normal": filled((1, 2, 3))})
    assert everything(load(tmp_path, "n", taskonomy={"unmasked": True}).train)[1][MASK].all()
    for bare in (2, 1):
        with pytest.raises(DataError, match=rf"{bare} images .* cannot be masked.*data\.taskonomy\.unmasked"):
            load(tmp_path, "n")
        write(tmp_path, "mask_valid", filled(0))
    write_twins(tmp_path, {"mask_valid": filled(0)})
    assert not everything(load(tmp_path, "n").train)[1][MASK].any()
    assert not caplog.text


def test_classes_are_never_blended(tmp_path):
    classes = filled(1)
    classes[:, 100:] = 17
    write_twins(tmp_path, {"segment_semantic": classes})
    assert everything(load(tmp_path, "s").train)[1]["segment_semantic"][0, 0].tolist() == [1, 1] + [17] * 6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_disjoint_splits_by_point(tmp_path, layout):
    write_numbered(tmp_path, ("allensville", "beechwood"), layout=layout)
    (tmp_path / "README.txt").write_text("not a building")
    bundle = load(tmp_path)
    assert bundle.train.users == ["allensville", "beechwood"]
    assert bundle.client_test is bundle.test
    for index, cid in enumerate(bundle.train.users):
        splits = [identities(data, cid) for data in (bundle.train, bundle.val, bundle.test)]
        assert sorted(image for split in splits for image in split) == [(index, *view) for view in np.ndindex(10, 2)]
        assert [len({point for _, point, _ in split}) for split in splits] == [8, 1, 1]


def test_the_split_follows_the_seed_and_the_shares_but_not_the_listing_order(tmp_path, monkeypatch):
    write_numbered(tmp_path, points=20, views=1)
    shares = {"train_test_split": 0.6, "validation_split": 0.25}
    bundle = load(tmp_path, **shares)
    assert (bundle.train.size(), bundle.val.size(), bundle.test.size()) == (9, 3, 8)
    assert identities(load(tmp_path, seed=1, **shares).test) != identities(bundle.test)
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listdir(folder)[::-1])
    assert identities(load(tmp_path, **shares).test) == identities(bundle.test)


def test_limits_on_buildings_and_images(tmp_path):
    write_numbered(tmp_path, ("c", "a", "b"))
    whole, limited = load(tmp_path), load(tmp_path, num_of_clients=2, samples_per_client=5)
    assert limited.train.users == ["a", "b"]
    assert (limited.train.size("b"), limited.val.size("b"), limited.test.size("b")) == (5, 1, 1)
    assert set(identities(limited.train)) < set(identities(whole.train))
    assert set(identities(limited.test)) < set(identities(whole.test))


def test_a_named_building_without_labels_and_an_absurd_image_size_are_refused(tmp_path):
    write_numbered(tmp_path, ("a", "b"))
    for path in tmp_path.glob("depth_zbuffer/a/*"):
        path.unlink()
    with pytest.raises(DataError, match="names a, which has no training image"):
        load(tmp_path, "d", taskonomy={"buildings": ["a", "b"]})
    with pytest.raises(ConfigError, match=r"Lower data\.image_size"):
        load(tmp_path, "d", image_size=10**7)


def test_images_without_a_label_are_left_out_with_one_warning(tmp_path, caplog):
    write_numbered(tmp_path, ("a", "b"))
    for path in [*tmp_path.glob("depth_zbuffer/a/*"), *tmp_path.glob("depth_zbuffer/b/point_3_*")]:
        path.unlink()
    bundle = load(tmp_path, "d", num_of_clients=1)
    assert bundle.train.users == ["b"]
    assert caplog.messages == ["Left out 22 of 40 Taskonomy images that lack a label (22 without depth_zbuffer)."]
    unlabelled = load(tmp_path, "a")
    assert identities(bundle.train) == [image for image in identities(unlabelled.train, "b") if image[1] != 3]


def test_only_the_tasks_asked_for_are_read_and_only_when_needed(tmp_path):
    files = write_twins(tmp_path, {"keypoints2d": filled(50, np.uint16), "depth_zbuffer": filled(9, np.uint16)})
    for path in files["depth_zbuffer"]:
        path.write_bytes(b"broken")
    bundle = load(tmp_path, "d", client={"tasks": ["keypoints2d"]})
    assert list(everything(bundle.train)[1]) == list(bundle.tasks) == list(bundle.outputs) == ["keypoints2d"]
    assert list(load(tmp_path).tasks) == ["depth_zbuffer", "keypoints2d", "rgb"]


@pytest.mark.parametrize(
    ("task", "spoil", "message"),
    [
        ("depth_zbuffer", lambda path: path.write_bytes(path.read_bytes()[:200]), "Cannot read"),
        ("rgb", lambda path: path.write_bytes(b""), "Cannot read"),
        ("segment_semantic", lambda path: path.unlink(), "Cannot read"),
        ("depth_zbuffer", lambda path: Image.fromarray(filled(9)).save(path), "16-bit grey"),
        ("segment_semantic", lambda path: Image.fromarray(filled(18)).save(path), "class 18"),
    ],
)
def test_a_broken_file_is_named(tmp_path, task, spoil, message):
    files = write_twins(tmp_path, {"depth_zbuffer": filled(9, np.uint16), "segment_semantic": filled(1)})
    bundle = load(tmp_path)
    for path in files[task]:
        spoil(path)
    with pytest.raises(DataError, match=message) as error:
        everything(bundle.train)
    assert any(str(path) in str(error.value) for path in files[task])


def test_bad_folders_and_tasks_are_explained(tmp_path):
    def refused(message, root=tmp_path, **settings):
        with pytest.raises(DataError, match=re.escape(message)):
            load(root, **settings)

    refused("Set data.root", "")
    refused("not a folder", tmp_path / "absent")
    refused("no building with an rgb folder")
    (tmp_path / "rgb" / "allensville").mkdir(parents=True)
    refused("no file named like")
    write(tmp_path, "rgb", filled((0, 0, 0), side=4))
    refused("at least two points")
    refused("has a normal folder", task_str="n")
    refused("Did you mean 'normal'", client={"tasks": ["normals"]})
    write(tmp_path, "keypoints2d", filled(0, np.uint16, 4), view=1)
    refused("1 without keypoints2d")


def test_training_batches_are_flipped_sample_by_sample(tmp_path):
    rgb, classes, depth = filled((0, 0, 0), side=8), filled(1, side=8), filled(9, np.uint16, 8)
    rgb[:, 0], classes[:, 0], depth[:, 0] = 255, 2, 65535
    images = {"rgb": rgb, "segment_semantic": classes, "depth_zbuffer": depth, "normal": filled((255,) * 3, side=8)}
    for point in range(20):
        for task, pixels in images.items():
            write(tmp_path, task, pixels, point)
    bundle = load(tmp_path, augment=None)
    x, y = everything(bundle.train)
    flipped = x[:, 0, 0, -1] > 0
    assert 0 < flipped.sum() < len(x)
    assert torch.equal(y["segment_semantic"][:, 0, -1] == 2, flipped)
    assert torch.equal(y[MASK][:, 0, 0, 0], flipped)
    assert y["normal"][:, :, 4, 4].tolist() == [[-1 if each else 1, 1, 1] for each in flipped]
    assert bundle.test.augment is bundle.val.augment is load(tmp_path, augment=False).train.augment is None


def test_a_pickled_copy_reads_the_same_from_another_folder(tmp_path, monkeypatch):
    write_numbered(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    train = load("data", augment=True).train
    pickled, expected = pickle.dumps(train), everything(train)
    monkeypatch.chdir(tmp_path / "data")
    torch.testing.assert_close(everything(pickle.loads(pickled)), expected, rtol=0, atol=0)

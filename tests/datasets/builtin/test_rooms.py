import dataclasses
import math

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from easyfl_ext import registry
from easyfl_ext.config.schema import Config
from easyfl_ext.datasets.builtin.rooms.camera import HALF_VIEW, Cameras, place_cameras
from easyfl_ext.datasets.builtin.rooms.dataset import draw_building
from easyfl_ext.datasets.builtin.rooms.furniture import Label, Part, Piece
from easyfl_ext.datasets.builtin.rooms.raycast import cast
from easyfl_ext.datasets.builtin.rooms.render import render
from easyfl_ext.datasets.builtin.rooms.scene import Faces
from easyfl_ext.datasets.builtin.rooms.targets import derive_targets
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks.task import MASK
from easyfl_ext.tasks.taskonomy import CHANNELS


def rooms(seed=0, client=None, **data):
    settings = {"seed": seed, "client": client or {}, "data": {"num_of_clients": 2, "samples_per_client": 8, **data}}
    return registry.datasets["rooms"](OmegaConf.merge(OmegaConf.structured(Config), settings))


def everything(data, cid=None):
    return next(iter(data.loader(10_000, cid, shuffle=False)))


@pytest.fixture(scope="module")
def default():
    return rooms(num_of_clients=None, samples_per_client=None)


def staged(*parts):
    """A bare room of 8 m each way that holds `parts`, and a camera in its middle that faces +z."""
    size = np.full(3, 8, np.float32)
    pieces = [Piece((part,)) for part in parts]
    room = dataclasses.replace(draw_building(0, "any")[0], size=size, faces=Faces(size), pieces=pieces)
    return room, Cameras(*np.array([(4, 4, 4), (-1, 0, 0), (0, 1, 0), (0, 0, 1)], np.float32)[..., None])


BALL = Part(Label.BALL, "plastic", (3, 3, 6), (5, 5, 8), is_sphere=True)


def test_defaults_and_shapes(default):
    assert len(default.train.users) == 8
    assert default.test.users == default.train.users
    assert {(default.train.size(cid), default.test.size(cid)) for cid in default.train.users} == {(96, 24)}
    x, y = everything(default.train)
    assert x.shape == (768, 3, 32, 32)
    assert abs(x.mean()) < 0.3
    assert set(y) == {*CHANNELS, MASK}
    classes = y["segment_semantic"]
    assert (classes.shape, classes.dtype) == ((768, 32, 32), torch.long)
    assert classes.unique().tolist() == list(Label)
    assert 0.9 < y[MASK].float().mean() < 0.99
    assert (classes[~y[MASK][:, 0]] == Label.UNLABELLED).float().mean() > 0.95
    for name in set(CHANNELS) - {"segment_semantic"}:
        assert (y[name].shape[1:], y[name].dtype) == (default.outputs[name], torch.float32)
        assert 0.15 < (y[name] - y[name].median()).abs().mean() < 0.6, name


def test_no_view_is_repeated_within_or_across_splits(default):
    images = torch.cat([everything(default.train)[0], everything(default.test)[0]])
    assert len({image.numpy().tobytes() for image in images}) == 960


def test_a_building_depends_on_the_seed_but_not_on_other_buildings_or_threads():
    first = everything(rooms().train, "building_1")
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        again = everything(rooms(num_of_clients=3).train, "building_1")
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first[0], everything(rooms(seed=1).train, "building_1")[0])


def test_test_views_share_their_own_buildings_look(default):
    def wall_colours(data):
        batches = (everything(data, cid) for cid in data.users)
        colours = torch.stack(
            [y["rgb"].movedim(1, -1)[y["segment_semantic"] == Label.WALL].mean(0) for _, y in batches]
        )
        return colours / colours.sum(1, keepdim=True)

    assert torch.cdist(wall_colours(default.test), wall_colours(default.train)).argmin(1).tolist() == list(range(8))


@pytest.mark.parametrize("size", [4, 9, 65])
def test_any_image_size_and_a_single_view_work(size):
    x, y = everything(rooms(image_size=size, samples_per_client=1).test)
    assert x.shape == (2, 3, size, size)
    assert all(target.shape[-2:] == (size, size) and target.isfinite().all() for target in y.values())


def test_rays_stop_at_the_nearest_surface():
    behind_ball = Part(Label.DOOR, "door", (3, 3, 7.5), (5, 5, 7.9))
    beside = Part(Label.TABLE, "wood", (1, 3, 3), (2.5, 5, 5))
    room, _ = staged(BALL, behind_ball, beside)
    rays = np.array([(0, 0, 1), (-1, 0, 0), (1, 0, 0), (0, -2, 0), (0, 0, -1)], np.float32).T
    hits = cast(room, np.full_like(rays, 4), rays)
    np.testing.assert_allclose(hits.distance, [2, 1.5, 4, 2, 4], atol=1e-5)
    np.testing.assert_allclose(hits.normal, -np.sign(rays), atol=1e-5)
    assert hits.label[:2].tolist() == [Label.BALL, Label.TABLE]


def test_a_ball_before_a_wall_has_the_targets_of_school_geometry():
    y = {name: target[0] for name, target in derive_targets(render(*staged(BALL), 65)).items()}
    metres = (y["depth_zbuffer"][0] * 1000 + 1500) / 512
    assert (metres[32, 32].item(), metres[0, 0].item()) == pytest.approx((2, 4), abs=1e-4)
    radius_in_pixels = math.tan(math.asin(1 / 3)) / HALF_VIEW * 65 / 2
    assert (y["segment_semantic"] == Label.BALL).sum() == pytest.approx(math.pi * radius_in_pixels**2, rel=0.02)
    # At the ball's front, a pixel spans this angle of its unit radius, whichever way.
    turn_per_pixel = 2 * HALF_VIEW / 65 * 2
    assert (y["principal_curvature"][:, 32, 32].atanh() / 8).tolist() == pytest.approx([turn_per_pixel] * 2, rel=0.05)
    assert y["principal_curvature"][:, 3, 3].tolist() == [0, 0]
    for edges in ("edge_occlusion", "edge_texture"):
        assert y[edges][0, 32, 32:].argmax() == pytest.approx(radius_in_pixels, abs=2)


def test_windows_are_holes_where_they_are_painted():
    room, camera = staged()
    room.faces.paint(5, np.ones(3), Label.UNLABELLED, u=(4, 8), v=(4, 8), is_glass=True)
    y = derive_targets(render(room, camera, 16))
    expected = torch.ones(16, 16, dtype=torch.bool)
    expected[:8, :8] = False  # facing +z, +x is to the left
    assert torch.equal(y[MASK][0, 0], expected)
    assert torch.equal(y["depth_zbuffer"][0, 0] != 0, expected)


def test_normals_agree_with_finite_differences_of_depth():
    _, y = everything(rooms(image_size=96, samples_per_client=4).train)
    depth = (y["depth_zbuffer"].double() * 1000 + 1500) / 512
    steps = HALF_VIEW * (torch.arange(96) - 47.5) / 48
    points = torch.cat([depth * steps, -depth * steps[:, None], -depth], 1)
    rightward, downward = torch.gradient(points, dim=(3, 2))
    expected = nn.functional.normalize(torch.linalg.cross(downward, rightward, dim=1), dim=1)
    agreement = (expected * y["normal"]).sum(1, keepdim=True)[y[MASK]]
    assert (agreement > 0.999).float().mean() > 0.8  # the rest lie on edges


def test_cameras_never_stand_in_furniture():
    poses = np.random.default_rng(0).random((500, 5))
    for room in (room for index in range(8) for room in draw_building(0, str(index))):
        positions = place_cameras(room.size, poses).position.T
        for part in (part for piece in room.pieces for part in piece.parts):
            assert not ((positions > part.low) & (positions < part.high)).all(1).any()


def test_augmenting_gives_the_view_of_a_mirrored_world():
    assert rooms().train.augment is None
    bundle = rooms(augment=True)
    assert bundle.test.augment is None
    room = draw_building(0, "any")[0]
    cameras = place_cameras(room.size, np.random.default_rng(0).random((16, 5)))
    plain = derive_targets(render(room, cameras, 66))
    mirrored = derive_targets(render(room, dataclasses.replace(cameras, right=-cameras.right), 66))
    with seeded(0):
        x, y = bundle.train.augment(plain["rgb"], plain)
    flipped = (x != plain["rgb"]).flatten(1).any(1)
    assert 0 < flipped.sum() < 16
    for name, target in y.items():
        assert torch.equal(target[~flipped], plain[name][~flipped])
        assert (target[flipped].float() - mirrored[name][flipped].float()).abs().mean() < 1e-3, name


def test_rotate_loss_reaches_the_tasks():
    target = torch.arange(25.0).view(1, 1, 5, 5)
    for rotate, expected in ((True, 0), (False, 1)):
        loss = rooms(client={"rotate_loss": rotate}, samples_per_client=1).tasks["depth_zbuffer"].loss
        assert loss(target + 1, target, None) == expected


def test_a_tiny_network_beats_the_best_constant_on_the_sparse_targets(default):
    names = ["keypoints2d", "edge_texture", "edge_occlusion", "principal_curvature"]

    def losses(output, y):
        parts = output.split([CHANNELS[name] for name in names], 1)
        return torch.stack([((part - y[name]).abs() * y[MASK]).mean() for name, part in zip(names, parts, strict=True)])

    with seeded(0):
        layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Conv2d(16, 5, 3, 1, 1), nn.Upsample(scale_factor=2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader = default.train.loader(8)
    for x, y in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        losses(model(x), y).sum().backward()
        optimizer.step()
    x, y = everything(default.test)
    medians = torch.cat([y[name] for name in names], 1).transpose(0, 1).flatten(1).median(1).values
    ratios = losses(model.eval()(x), y) / losses(medians.view(1, -1, 1, 1), y)
    assert ratios.max() < 0.95, ratios

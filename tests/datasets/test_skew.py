"""`data.feature_skew`, and a user's transform by client."""

from pathlib import Path

import pytest
import torch
from scipy import ndimage

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.cli import main
from easyfl_ext.datasets import transformed_by_client
from tests.coordinator.test_resume import interrupted
from tests.deploy.in_process import AS_DEPLOYED, deployed
from tests.support import assert_identical, assert_same_run, run

#: Two bumps off the centre of an image that is wider than high, on a background below zero.
ROWS, COLUMNS = torch.meshgrid(torch.arange(25.0), torch.arange(31.0), indexing="ij")
IMAGE = sum((-((ROWS - row) ** 2 + (COLUMNS - column) ** 2) / 8).exp() for row, column in [(12, 21), (12, 17)]) - 1
CONF = {"model": "mlp", "model_args.hidden": [4], "data.num_of_clients": 4, "server.rounds": 1, "client.batch_size": 16}


def pool(count, channels=1):
    return {"x": IMAGE.expand(count, channels, -1, -1).clone(), "y": torch.arange(count) % 3}


def inputs(split, cid=None):
    samples = split.samples(cid)
    return samples.fetch(torch.arange(len(samples)))[0]


def skewed(kind, channels=1, **settings):
    easyfl_ext.register_dataset(pool(60, channels), pool(24, channels))
    return run(CONF | {"data.feature_skew": kind} | settings).data


def test_each_client_has_one_rotation_in_all_its_splits_as_scipy_does_it():
    settings = {"data.validation_split": 0.2, "data.split_type": "dir", "data.unseen_clients": 0.25}
    data, angles = skewed("rotation", algorithm="local", **settings), set()

    for splits in [(data.train, data.val, data.client_test), (data.unseen_train, data.unseen_test)]:
        for cid in splits[0].users:
            images = torch.cat([inputs(split, cid) for split in splits])[:, 0]
            row, column = ndimage.center_of_mass(images[0].numpy() + 1)
            angles.add(angle := float(torch.tensor(complex(column - 15, 12 - row)).angle().rad2deg()))
            expected = torch.from_numpy(ndimage.rotate(IMAGE.numpy(), angle, reshape=False, order=1, cval=-1))
            torch.testing.assert_close(images, expected.expand_as(images), atol=0.02, rtol=0)

    assert len(angles) == 4 and 20 < max(map(abs, angles)) <= 90
    assert torch.equal(inputs(data.test), inputs(data.client_test))


def test_noise_differs_by_client_and_by_image_and_stays_the_same_at_each_reading():
    data = skewed("noise")
    noises = [inputs(data.train, cid) - IMAGE for cid in data.train.users]
    levels = [float(noise.std() / (IMAGE.max() - IMAGE.min())) for noise in noises]
    assert max(levels) < 0.26 and max(levels) > 1.5 * min(levels) and not torch.equal(noises[0][0], noises[0][1])
    samples = data.train.samples(data.train.users[0])
    assert torch.equal(samples.fetch(torch.tensor([3]))[0][0] - IMAGE, noises[0][3])


def test_a_tint_is_a_share_of_one_colour_and_a_test_set_of_nobodys_has_every_clients():
    data = skewed("colour", channels=3, **{"data.skew_strength": 2, "data.train_test_split": 0.8})
    tints = [inputs(data.train, cid) - 0.2 * IMAGE for cid in data.train.users]
    assert all(tint.std((0, 2, 3)).max() < 1e-6 < tint[0, :, 0, 0].std() for tint in tints)
    assert torch.equal(inputs(data.test).unique(dim=0), inputs(data.train).unique(dim=0)) and not data.test.users


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.zeros(40, 5), torch.arange(40) % 2, r"these are \(5,\)"),
        (torch.zeros(40, 8, 8, 3), torch.arange(40) % 2, "channels, height, width"),
        (torch.zeros(40, 1, 8, 8), torch.zeros(40, 1, 8, 8), "would not turn along"),
    ],
)
def test_what_cannot_be_rotated_is_refused(x, y, message):
    easyfl_ext.register_dataset({"x": x, "y": y}, None)
    with pytest.raises(ConfigError, match=message):
        run(CONF | {"data.feature_skew": "rotation"})


def test_a_users_transform_wraps_a_built_in_set():
    def register(transform):
        easyfl_ext.register_dataset(lambda conf: transformed_by_client("synthetic", conf, transform))

    conf = CONF | {"data.samples_per_client": 8}
    plain = run(conf).data
    register(lambda x, cid: x + int(cid[-1]))
    shifted = run(conf).data
    for name in ("train", "client_test"):
        for cid in plain.train.users:
            assert torch.equal(inputs(getattr(shifted, name), cid), inputs(getattr(plain, name), cid) + int(cid[-1]))
    register(lambda x, cid: x[..., :1])
    with pytest.raises(DataError, match="must return what it gets"):
        run(conf)


@pytest.mark.slow
def test_a_skewed_run_is_the_same_resumed_on_workers_and_at_sites():
    easyfl_ext.register_dataset(pool(60), pool(24))
    conf = CONF | {"data.feature_skew": "noise", "server.rounds": 3, "checkpoint.every": 1}
    whole = run(conf)
    interrupted(lambda: run(conf, task_id="broken"), 2)
    assert_same_run(easyfl_ext.resume("runs/broken"), whole)
    assert_identical(run(conf | {"execution.backend": "process", "execution.workers": 2}), whole)
    conf["server.secure_aggregation"] = False
    assert_same_run(run(AS_DEPLOYED | conf), deployed(conf)[0], personal=False)


@pytest.mark.slow
def test_the_data_command_draws_images_only_where_there_are_some():
    assert main(["data", "data.dataset=rooms", "data.image_size=8", "data.feature_skew=colour"]) == 0
    easyfl_ext.register_dataset({"x": torch.zeros(100, 5), "y": torch.arange(100) % 2}, None)
    assert main(["data", "--out", "plain.png"]) == 0
    assert [file.name for file in Path().glob("*_samples.png")] == ["partition_samples.png"]

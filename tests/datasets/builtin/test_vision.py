import gzip
import pickle
import socket
import struct
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from easyfl_ext.datasets.builtin import vision
from easyfl_ext.datasets.pixels import CropAndFlip
from easyfl_ext.datasets.readers import vision_files
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.version import begun_in
from tests.datasets.data_support import data_conf, read, write_idx_set

DEBIAN = vision_files.DEBIAN_FASHION_MNIST


@pytest.fixture(autouse=True)
def downloads(monkeypatch, tmp_path):
    """Stands in for torchvision's data sets, offline, on a machine with no copy of any."""

    def offline(root, download):
        raise RuntimeError("Error downloading:\nno route to host")

    fakes = SimpleNamespace(MNIST=offline, FashionMNIST=offline, CIFAR10=offline, CIFAR100=offline)
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=fakes))
    monkeypatch.setattr(vision_files, "DEBIAN_FASHION_MNIST", tmp_path / "debian")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return fakes


@pytest.mark.parametrize(("folder", "zipped"), [(".", True), (".", False), ("MNIST/raw", False)])
def test_idx_files_are_read_and_normalised(tmp_path, folder, zipped):
    written = write_idx_set(tmp_path / folder, zipped)
    bundle = pickle.loads(pickle.dumps(vision.mnist(data_conf(root=tmp_path))))
    for data, (images, labels) in zip((bundle.train, bundle.test), written.values(), strict=True):
        x, y = read(data)
        np.testing.assert_allclose(x, (images[:, None] / 255 - 0.1307) / 0.3081, atol=1e-5)
        assert (y.tolist(), x.dtype, y.dtype) == (labels.tolist(), torch.float32, torch.int64)
        assert (data.pool.x.dtype, data.users, data.augment) == (torch.uint8, [], None)


@pytest.mark.parametrize(
    ("classes", "folder", "files", "key"),
    [
        (10, "cifar-10-batches-py", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], "labels"),
        (100, "cifar-100-python", ["train", "test"], "fine_labels"),
    ],
)
def test_cifar_batches_are_read_by_channel(tmp_path, classes, folder, files, key):
    (tmp_path / folder).mkdir()
    red = np.repeat(np.array([[255, 0, 0]], np.uint8), 1024, axis=1)
    for label, name in enumerate(files):
        (tmp_path / folder / name).write_bytes(pickle.dumps({"data": red, key: [label], "coarse_labels": [9]}, 2))
    build = getattr(vision, f"cifar{classes}")
    bundle = build(data_conf(root=tmp_path))
    x, y = read(bundle.train)
    assert (y.tolist(), read(bundle.test)[1].tolist()) == (list(range(len(files) - 1)), [len(files) - 1])
    assert x.shape[1:] == (3, 32, 32) and (x[:, 0] > 1.8).all() and (x[:, 1:] < -1.5).all()
    assert bundle.outputs == {"": (classes,)}
    (tmp_path / folder / files[0]).write_bytes(pickle.dumps(Fraction(1, 2)))
    with pytest.raises(DataError, match=r"refers to fractions\.Fraction"):
        build(data_conf(root=tmp_path))


@pytest.mark.parametrize("zipped", [True, False])
def test_idx_files_are_found_under_their_dotted_names(tmp_path, zipped):
    written = write_idx_set(tmp_path, zipped)
    for file in list(tmp_path.glob("*-idx*")):
        file.rename(tmp_path / file.name.replace("-idx", ".idx"))
    np.testing.assert_array_equal(vision.mnist(data_conf(root=tmp_path)).test.pool.x[:, 0], written["t10k"][0])


@pytest.mark.parametrize(
    ("classes", "folder", "files", "coarse"),
    [
        (10, "cifar-10-batches-bin", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], b""),
        (100, "cifar-100-binary", ["train", "test"], b"\x13"),
    ],
)
def test_the_binary_cifar_is_read(tmp_path, classes, folder, files, coarse):
    (tmp_path / folder).mkdir()
    images = np.random.default_rng(0).integers(256, size=(len(files), 2, 3, 32, 32), dtype=np.uint8)
    for label, name in enumerate(files):
        records = b"".join(coarse + bytes([label]) + image.tobytes() for image in images[label])
        (tmp_path / folder / f"{name}.bin").write_bytes(records)
    build = getattr(vision, f"cifar{classes}")
    bundle = build(data_conf(root=tmp_path))
    np.testing.assert_array_equal(torch.cat([bundle.train.pool.x, bundle.test.pool.x]), np.concatenate(images))
    assert [*bundle.train.pool.y, *bundle.test.pool.y] == np.repeat(range(len(files)), 2).tolist()
    for damaged in (records[:-5], b""):
        (tmp_path / folder / f"{files[0]}.bin").write_bytes(damaged)
        with pytest.raises(DataError, match=rf"Cannot read .*{files[0]}\.bin"):
            build(data_conf(root=tmp_path))


def test_fashion_mnist_comes_from_debian_only_without_a_root(tmp_path):
    write_idx_set(tmp_path / "debian", count=8)
    write_idx_set(tmp_path / "mine", count=4)
    roots = tmp_path / "mine", "", "./data", Path("data").absolute()
    assert [vision.fashion_mnist(data_conf(root=root)).train.size() for root in roots] == [4, 8, 8, 8]
    with pytest.raises(DataError, match=r"typo.*unset it"):
        vision.fashion_mnist(data_conf(root=tmp_path / "typo"))
    with begun_in(2):
        assert vision.fashion_mnist(data_conf(root=tmp_path / "typo")).train.size() == 8


@pytest.mark.parametrize(("count", "message"), [(1, "more values"), (2**32 - 1, "claims")])
def test_an_idx_file_is_unpacked_no_further_than_its_header_says(tmp_path, count, message):
    write_idx_set(tmp_path)
    packed = gzip.compress(struct.pack(">4I", 2051, count, 28, 28) + bytes(2**20))
    # Whoever read to the end would find it missing.
    (tmp_path / "train-images-idx3-ubyte").write_bytes(packed[:-20])
    with pytest.raises(DataError, match=message):
        vision.mnist(data_conf(root=tmp_path))


def test_a_cifar_file_is_unpacked_no_further_than_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(vision_files, "_MOST_CIFAR_BYTES", 2**20)
    for name in ("train.gz", "test.gz"):
        (tmp_path / name).write_bytes(gzip.compress(bytes(2**21))[:-20])
    with pytest.raises(DataError, match="more than 1 MiB"):
        vision.cifar100(data_conf(root=tmp_path))


def test_an_absurd_image_size_is_refused(tmp_path):
    write_idx_set(tmp_path)
    with pytest.raises(ConfigError, match=r"Lower data\.image_size"):
        vision.mnist(data_conf(root=tmp_path, image_size=10**7))


def test_a_download_goes_to_the_cache_once(tmp_path, downloads):
    roots = []

    def download(root, download):
        roots.append(root)
        write_idx_set(tmp_path / root / "MNIST" / "raw")

    downloads.MNIST = download
    assert [vision.mnist(data_conf()).train.size() for _ in range(2)] == [12, 12]
    assert roots == [str(tmp_path / "cache" / "easyfl_ext")]


def test_offline_the_error_names_all_three_sources():
    timeout = socket.getdefaulttimeout()
    with pytest.raises(DataError, match=r"data\.root.*debian.*download failed.*no route.*dataset-fashion-mnist"):
        vision.fashion_mnist(data_conf())
    assert socket.getdefaulttimeout() == timeout


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda content: b"<html>"])
def test_a_damaged_file_is_named(tmp_path, zipped, damage):
    write_idx_set(tmp_path, zipped)
    file = next(tmp_path.glob("train-images*"))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DataError, match=r"Cannot read .*train-images"):
        vision.mnist(data_conf(root=tmp_path))


def test_options_resize_and_augment_and_digits_are_never_flipped(tmp_path):
    write_idx_set(tmp_path)
    conf = data_conf(root=tmp_path, augment=True, image_size=32)
    digits, clothes = vision.mnist(conf), pickle.loads(pickle.dumps(vision.fashion_mnist(conf)))
    assert (digits.train.augment.flip, clothes.train.augment.flip, clothes.test.augment) == (False, True, None)
    assert next(iter(clothes.train.loader(5)))[0].shape == (5, 1, 32, 32)


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_crop_and_nothing_else(flip):
    image, fill = torch.arange(24.0).view(2, 3, 4), torch.tensor([-1.0, -2.0])
    padded = torch.stack([functional.pad(image[channel], [1] * 4, value=fill[channel]) for channel in range(2)])
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    crops += [crop.flip(2) for crop in crops if flip]
    torch.manual_seed(0)
    x, _ = CropAndFlip(1, fill.view(2, 1, 1), flip)(image.expand(300, 2, 3, 4), None)
    assert torch.equal(x.unique(dim=0), torch.stack(crops).unique(dim=0))


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's package dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    bundle = vision.fashion_mnist(data_conf(root=DEBIAN))
    assert bundle.train.pool.labels().bincount().tolist() == [6000] * 10
    x, y = read(bundle.test)
    assert (len(y), y[:5].tolist()) == (10_000, [9, 2, 1, 1, 6])
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=0.01)

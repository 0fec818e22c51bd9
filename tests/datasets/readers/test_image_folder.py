import pickle
import struct
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from easyfl_ext.datasets.readers.image_folder import image_folder
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.version import begun_in
from tests.datasets.data_support import data_conf, read


def write_images(root, *folders, count=1):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("L", (6, 4), number).save(root / folder / f"{number}.png")


def read_one(root, image, name, **options):
    """The bytes, as (row, column, channel), that a model is given for `image`."""
    write_images(root, "train/a", "train/b")
    (root / "test/a").mkdir(parents=True)
    image.save(root / "test/a" / name, **options)
    x, _ = read(image_folder(data_conf(root=root, image_size=8)).test)
    return ((x[0].permute(1, 2, 0) + 1) * 127.5).round()


def test_by_class_a_fifth_is_held_out_whatever_the_seed(tmp_path):
    write_images(tmp_path, "dog", "cat", count=10)
    bundle, other = (pickle.loads(pickle.dumps(image_folder(data_conf(seed, root=tmp_path)))) for seed in (0, 1))
    x, y = read(bundle.train)
    assert (x.shape, x.dtype, y.bincount().tolist()) == ((16, 3, 32, 32), torch.float32, [8, 8])
    assert (bundle.train.users, bundle.outputs, bundle.extra) == ([], {"": (2,)}, {"classes": ["cat", "dog"]})
    assert len({*bundle.train.pool.files, *bundle.test.pool.files}) == 20
    assert bundle.test.pool.files == other.test.pool.files


def test_by_client_all_share_one_numbering_of_the_classes(tmp_path):
    write_images(tmp_path, "007/dog", "Zoe\u0308/cat", "Zoe\u0308/dog", count=5)
    bundle = image_folder(data_conf(root=tmp_path))
    assert {cid: read(bundle.test, cid)[1].tolist() for cid in bundle.train.users} == {"007": [1], "Zoë": [0, 1]}


def test_top_folders_are_the_splits_and_only_train_is_augmented(tmp_path):
    write_images(tmp_path, "Train/ann/cat", "Train/bob/dog", "test/dog", "validation/ann/cat", count=3)
    bundle = image_folder(data_conf(root=tmp_path, augment=True))
    parts = bundle.train, bundle.test, bundle.val
    assert [(part.users, part.size()) for part in parts] == [(["ann", "bob"], 6), ([], 3), (["ann"], 3)]
    assert [part.augment is not None for part in parts] == [True, False, False]
    assert next(iter(bundle.train.loader(2, "bob")))[1].tolist() == read(bundle.test)[1].tolist()[:2] == [1, 1]


def test_clutter_is_passed_over(tmp_path, caplog):
    write_images(tmp_path, "a", "b", ".thumbnails", "__MACOSX/a", "a/.ipynb_checkpoints")
    for name in "a/._0.png", "a/Thumbs.db", "README.txt", "b/photo.xml":
        (tmp_path / name).write_bytes(b"x")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    bundle = image_folder(data_conf(root=tmp_path))
    assert bundle.train.size() + bundle.test.size() == 2
    assert "Skipped 1 files" in caplog.text and "photo.xml" in caplog.text


@pytest.mark.parametrize("name", ["photo.HEIC", "scan.nii.gz", "download"])
def test_a_picture_that_would_be_skipped_is_refused(tmp_path, name):
    write_images(tmp_path, "a", "b")
    Image.new("RGB", (4, 4)).save(tmp_path / "b" / name, "png") if name == "download" else (
        tmp_path / "b" / name
    ).touch()
    with pytest.raises(DataError, match=f"{name} is a picture"):
        image_folder(data_conf(root=tmp_path))


def test_folders_named_like_splits_do_not_become_clients(tmp_path):
    write_images(tmp_path, "training/0", "training/1", "testing/0", "testing/1")
    with pytest.raises(DataError, match="named like splits"):
        image_folder(data_conf(root=tmp_path))


@pytest.mark.parametrize("place", ["train/bob/a", "test/a"])
def test_one_dark_scanner_among_others_is_refused(tmp_path, place):
    write_images(tmp_path, "train/ann/a", "train/ann/b", "train/bob/a", "test/a", count=40)
    Image.fromarray(np.full((4, 4), 60000, np.uint16)).save(tmp_path / "train/ann/a/deep.png")
    Image.fromarray(np.full((4, 4), 1000, np.uint16)).save(tmp_path / place / "deep.png")
    with pytest.raises(DataError, match=rf"{place}/deep.png.*image_bits=10"):
        image_folder(data_conf(root=tmp_path))
    image_folder(data_conf(root=tmp_path, image_bits=16))
    with begun_in(2):
        image_folder(data_conf(root=tmp_path))


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (5, 9), 70), "grey.PNG", (70, 70, 70)),
        (Image.new("1", (5, 9), 1), "bits.bmp", (255, 255, 255)),
        (Image.new("RGB", (90, 70), (200, 100, 0)), "photo.JPEG", (200, 100, 0)),
        (Image.new("CMYK", (9, 9), (255, 0, 0, 0)), "print.jpg", (0, 255, 255)),
        (Image.new("RGBA", (5, 9), (0, 0, 255, 51)), "faint.png", (204, 204, 255)),
        (Image.new("RGB", (5, 9), (0, 128, 255)).quantize(), "palette.gif", (0, 128, 255)),
        (Image.fromarray(np.full((5, 9), 100 * 257, np.uint16)), "deep.png", (100, 100, 100)),
        (Image.fromarray(np.full((5, 9), 0.2, np.float32)), "float.tif", (51, 51, 51)),
    ],
)
def test_every_kind_of_image_keeps_its_colour(tmp_path, image, name, colour):
    assert (read_one(tmp_path, image, name) - torch.tensor(colour)).abs().max() <= 2


def test_a_photo_is_turned_upright(tmp_path):
    bright_left = Image.fromarray(np.tile(np.repeat(np.array([255, 0], np.uint8), 8), (16, 1)))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = read_one(tmp_path, bright_left, "turned.jpg", exif=exif)
    assert pixels[:3].min() > 240 and pixels[5:].max() < 15


STORED_AS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("kind", ["grey", "deep", "colour"])
def test_a_tiff_is_turned_upright(tmp_path, kind, compression):
    shape, dtype = (6, 10, 3) if kind == "colour" else (6, 10), np.uint16 if kind == "deep" else np.uint8
    upright = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    expected = read_one(tmp_path / "1", Image.fromarray(upright), "a.tif")
    for tag, store in STORED_AS.items():
        stored = Image.fromarray(store(upright).copy())
        found = read_one(tmp_path / str(tag), stored, "a.tif", tiffinfo={274: tag}, compression=compression)
        assert torch.equal(found, expected), tag


@pytest.mark.parametrize(("name", "bits"), [("a.tif", 12), ("a.png", 10), ("a.png", 14), ("a.tif", 16)])
def test_unused_bits_are_refused_and_a_key_restores_the_contrast(tmp_path, caplog, name, bits):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for folder in ("train/a", "train/b", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(np.rint(ramp * (2**bits - 1)).astype(np.uint16)).save(tmp_path / folder / name)
    x, _ = read(image_folder(data_conf(root=tmp_path, image_size=8, image_bits=bits)).test)
    np.testing.assert_allclose(x[0, 0], 2 * ramp - 1, atol=0.01)
    assert not caplog.text
    with pytest.raises(DataError, match=f"image_bits={bits}") if bits < 16 else nullcontext():
        image_folder(data_conf(root=tmp_path))
    with pytest.raises(DataError, match=r"data\.image_bits"):
        read(image_folder(data_conf(root=tmp_path, image_bits=8)).test)


def test_dark_16_bit_colour_is_refused_as_no_key_scales_it(tmp_path):
    write_images(tmp_path, "train/a", "train/b", "test/a")
    # Pillow cannot write such a file.
    chunks = b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(b"\0" + b"\3\0" * 3), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (tmp_path / "train/a/deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(DataError, match=r"deep\.png.* 768 of 65535.*only grey"):
        image_folder(data_conf(root=tmp_path, image_bits=10))
    assert image_folder(data_conf(root=tmp_path, image_bits=16)).train.size() == 3


def test_an_absurd_image_size_is_refused(tmp_path):
    write_images(tmp_path, "a", "b")
    with pytest.raises(ConfigError, match=r"Lower data\.image_size"):
        image_folder(data_conf(root=tmp_path, image_size=10**7))


def test_a_tiff_that_states_12_bits_is_scaled_by_them(tmp_path, caplog):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 110, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    for folder in ("train/a", "train/b", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.tif").write_bytes(b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + b"\x00\x0f\xff")
    x, _ = read(image_folder(data_conf(root=tmp_path, image_size=8)).test)
    assert (x.min().item(), x.max().item()) == pytest.approx((-1, 1)) and not caplog.text


@pytest.mark.parametrize("kept_bytes", [0, 45])
def test_a_broken_image_is_named_when_it_is_read(tmp_path, kept_bytes):
    write_images(tmp_path, "train/a", "train/b", "test/b")
    file = tmp_path / "test/b/0.png"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    bundle = image_folder(data_conf(root=tmp_path))
    with pytest.raises(DataError, match=r"test.b.0\.png"):
        read(bundle.test)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "holds no images"),
        (["."], "out of place"),
        (["a", "b", "b/more"], r"more.0\.png is out of place"),
        (["a"], "has one class"),
        (["test/a", "test/b"], "has no train/"),
        (["train/cat", "train/dog", "test/Cat"], "Did you mean 'cat'"),
        (["train/a", "val/a", "valid/a"], "Keep one"),
    ],
)
def test_a_wrong_layout_is_named(tmp_path, folders, message):
    write_images(tmp_path, *folders)
    with pytest.raises(DataError, match=message):
        image_folder(data_conf(root=tmp_path))

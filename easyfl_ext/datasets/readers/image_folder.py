"""Images in folders: by class, or by client and then class."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset, check_client_ids
from easyfl_ext.datasets.holdout import hold_out
from easyfl_ext.datasets.hub import names_pretrained
from easyfl_ext.datasets.memory import check_image_size
from easyfl_ext.datasets.pixels import ZERO_TO_ONE, CropAndFlip
from easyfl_ext.datasets.readers.files import root_folder, split_folders, unpacked_name, visible_entries
from easyfl_ext.datasets.readers.image_files import IMAGE_SUFFIXES, TO_UNIT_RANGE, ImageFileSamples, opened, unused_bits
from easyfl_ext.errors import DataError, suggest
from easyfl_ext.registry import register_dataset
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)

TEST_SHARE = 0.2
_LAYOUT = "images as CLASS/FILE or CLIENT/CLASS/FILE"
_NO_CLIENT = ""
#: Kinds of picture that Pillow may not recognise.
_OTHER_PICTURES = (".arw", ".avif", ".cr2", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".nii", ".svg")


@dataclass(frozen=True)
class _Image:
    client: str
    class_name: str
    file: Path


@register_dataset(name="image_folder")
def image_folder(conf: DictConfig) -> DataBundle:
    """A user's images under `data.root`, or under its train/, test/ and val/."""
    root = root_folder(conf.data.root, "image_folder", _LAYOUT)
    folders = split_folders(root)
    if "train" not in folders:
        if folders and len(folders) == sum(entry.is_dir() for entry in visible_entries(root)):
            raise DataError(f"{root} has no train/ beside its {' and '.join(folders)} data. Add one.")
        folders = {"train": root}
    splits = {name: _list_images(folder) for name, folder in folders.items()}
    classes = {name: index for index, name in enumerate(sorted({entry.class_name for entry in splits["train"]}))}
    if len(classes) < 2:
        raise DataError(f"{folders['train']} has one class, {next(iter(classes))!r}. Give {_LAYOUT}, in two or more.")
    size, bits = conf.data.image_size or (224 if names_pretrained(conf) else 32), conf.data.image_bits
    check_image_size(size, min(conf.client.batch_size, len(splits["train"])))
    for entries in () if predates(3) else splits.values():
        check_client_ids(list(_rows_by_client(entries)), f"Name the folders in {root} train, test and val")
        _check_bits(entries, bits)
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out_test(splits["train"], classes)
    data = {name: _as_dataset(entries, classes, size, bits) for name, entries in splits.items() if entries}
    decode = ZERO_TO_ONE if names_pretrained(conf) else TO_UNIT_RANGE
    for split in data.values():
        cast(ImageFileSamples, split.pool).decode = decode
    if conf.data.augment:
        data["train"].augment = CropAndFlip(max(1, size // 8), decode.black, flip=True)
    outputs: dict[str, tuple[int, ...]] = {"": (len(classes),)}
    return DataBundle(data["train"], data.get("test"), data.get("val"), outputs=outputs, extra={"classes": [*classes]})


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    # A link to a folder above would lead round for ever.
    if folder.resolve() not in above:
        for entry in visible_entries(folder):
            yield from walk(entry, (*above, folder.resolve())) if entry.is_dir() else [entry]


def _list_images(folder: Path) -> list[_Image]:
    files = list(walk(folder))
    others = [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES and file.parent != folder]
    if not predates(3) and (picture := next(filter(_is_picture, filter(Path.is_file, others)), None)):
        raise DataError(
            f"{picture} is a picture, but only {', '.join(IMAGE_SUFFIXES)} are read. Convert such files, or move "
            f"them out of {folder}."
        )
    if others:
        logger.warning("Skipped %d files that are not images, such as %s.", len(others), others[0])
    places = {file: file.relative_to(folder).parts[:-1] for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    if not places:
        raise DataError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}). Give a folder with {_LAYOUT}.")
    depth = Counter(map(len, places.values())).most_common(1)[0][0]
    entries = []
    for file, place in places.items():
        if len(place) != depth or depth not in (1, 2):
            raise DataError(f"{file} is out of place. {folder} must hold {_LAYOUT}, all in the same way.")
        # macOS and Linux spell the same accented name in different ways.
        names = [unicodedata.normalize("NFC", name) for name in place]
        entries.append(_Image(names[0] if depth == 2 else _NO_CLIENT, names[-1], file))
    return entries


def _is_picture(file: Path) -> bool:
    with suppress(DataError), opened(str(file)):
        return True
    return unpacked_name(file).suffix.lower() in _OTHER_PICTURES


def _check_bits(entries: list[_Image], bits: int | None) -> None:
    """Client by client, as each may have a scanner of its own."""
    for rows in () if bits == 16 else _rows_by_client(entries).values():
        if found := unused_bits([str(entries[row].file) for row in rows], colour_only=bits is not None):
            fix = (
                "data.image_bits scales only grey images" if bits else f"Set data.image_bits={found[1]} if all are grey"
            )
            raise DataError(
                f"{found[0]} {fix}. Or save them at their full range, or set data.image_bits=16 to keep them dark."
            )


def _rows_by_client(entries: list[_Image]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, entry in enumerate(entries):
        rows.setdefault(entry.client, []).append(row)
    return rows


def _hold_out_test(entries: list[_Image], classes: dict[str, int]) -> tuple[list[_Image], list[_Image]]:
    """The same images for every seed, so that runs compare and a partition file stays valid."""
    labels = np.array([classes[entry.class_name] for entry in entries])
    train, test = [], []
    for client, rows in _rows_by_client(entries).items():
        kept, held = hold_out(np.array(rows), TEST_SHARE, labels, numpy_generator("image_folder", client))
        train += [entries[row] for row in kept]
        test += [entries[row] for row in held]
    return train, test


def _as_dataset(entries: list[_Image], classes: dict[str, int], image_size: int, bits: int | None) -> IndexedDataset:
    for entry in entries:
        if entry.class_name not in classes:
            raise DataError(
                f"The class of {entry.file.parent} has no training images. {suggest(entry.class_name, classes)}"
            )
    labels = torch.tensor([classes[entry.class_name] for entry in entries])
    pool = ImageFileSamples([str(entry.file) for entry in entries], labels, image_size, bits)
    rows = {client: torch.tensor(held) for client, held in _rows_by_client(entries).items() if client != _NO_CLIENT}
    return IndexedDataset(pool, rows)

"""Hugging Face's `Dataset` and `DatasetDict`, and the partitioners of flwr-datasets, as a user registers them."""

import io
import itertools
import logging
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.collation import Collation
from easyfl_ext.datasets.contents import SPLITS
from easyfl_ext.datasets.federated import IndexedDataset, check_client_ids, consecutive_rows
from easyfl_ext.datasets.memory import check_fits
from easyfl_ext.datasets.pixels import ZERO_TO_ONE
from easyfl_ext.datasets.readers.image_files import LEAST_BRIGHTNESS, as_rgb
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.errors import DataError, first_line
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: Images of several sizes are resized to a square of this side.
COMMON_SIZE = 224
_SPLIT_NAMES = {"train": "train", "test": "test", "validation": "val", "valid": "val", "val": "val", "dev": "val"}
_OWN_WAY = "To read it in your own way, use with_transform, or give register_dataset a collate_fn."


def unpacked(bundle: DataBundle, collation: Collation) -> tuple[DataBundle, Collation]:
    """The bundle with Hugging Face's objects in forms that a run reads, and what is left for a collation to do."""
    if holds_splits(bundle.train):
        bundle = _with_splits(bundle, bundle.train)
    splits = {name: parts for name in SPLITS if (parts := _by_client(getattr(bundle, name)))}
    if not splits:
        return bundle, collation
    first = next(part for parts in splits.values() for part in parts.values() if len(part))
    with preserved_streams():
        row = first[0]
    is_as_stored = not collation.function and first.format["type"] != "custom"
    if not collation.function and collation.target is None:
        classes = [name for name in row if _is(first.features.get(name), "ClassLabel")]
        usual = [name for name in ("labels", "label") if name in row] or classes * (len(classes) == 1)
        collation = replace(collation, target=next(iter(usual), None))
    images = [name for name in row if is_as_stored and _holds_images(first.features[name])]
    if len(images) == 1 and collation.target != images[0]:
        return _with_images(bundle, splits, first, images[0], collation.target), Collation()
    if is_as_stored and first.format["type"] is None:
        kept = [name for name in row if not isinstance(row[name], str) or name == collation.target]
        if not set(kept) - {collation.target}:
            raise DataError(
                "The Dataset's only inputs are texts. Tokenise them with its map, or write it to a file with "
                "to_parquet and set data.dataset=text."
            )
        splits = {
            name: {cid: part.with_format("torch", kept) for cid, part in parts.items()}
            for name, parts in splits.items()
        }
    return replace(bundle, **{name: parts.get(None, parts) for name, parts in splits.items()}), collation


def holds_splits(value: object) -> bool:
    return _is(value, "DatasetDict") or _is(value, "IterableDatasetDict")


def _is(value: object, kind: str) -> bool:
    """Without importing the library, whose name a module of the user's may have."""
    library = sys.modules.get("datasets")
    return hasattr(library, "DatasetDict") and isinstance(value, getattr(library, kind))


def _with_splits(bundle: DataBundle, given: Any) -> DataBundle:
    if "train" not in given:
        raise DataError(
            f"A DatasetDict holds splits, and {list(given)[:5]} has no 'train'. Give them apart, as in "
            "register_dataset(data[NAME], data[OTHER]). If they are clients, give dict(data)."
        )
    splits: Tree = {"train": given["train"]}
    for name in sorted(given.keys() - {"train"}):
        if (role := _SPLIT_NAMES.get(name)) and role not in splits and getattr(bundle, role) is None:
            splits[role] = given[name]
        else:
            logger.info("The DatasetDict's split '%s' is not used.", name)
    return replace(bundle, **splits)


def _by_client(data: Any) -> dict[Any, Any]:
    """A pooled `Dataset` is under None. Empty for other kinds of data."""
    if hasattr(data, "load_partition") and hasattr(data, "is_dataset_assigned"):
        if not data.is_dataset_assigned():
            raise DataError('The partitioner has no data. Set it first: partitioner.dataset = data["train"].')
        return {index: data.load_partition(index) for index in range(data.num_partitions)}
    if _is(data, "DatasetDict"):
        raise DataError("A DatasetDict holds all the splits. Give it first, or give one of them, as data['test'].")
    parts = data if isinstance(data, dict) else {None: data}
    return parts if all(_is(part, "Dataset") for part in parts.values()) and any(map(len, parts.values())) else {}


def _holds_images(feature: Any) -> bool:
    return _is(feature, "Image") or getattr(feature, "dtype", "") in ("binary", "large_binary")


def _with_images(bundle: DataBundle, splits: Tree, first: Any, column: str, target: object) -> DataBundle:
    """Each image is decoded once, and held as bytes."""
    if target not in first.features:
        raise DataError(f"Name the target among the columns {first.column_names}: register_dataset(..., target=NAME).")
    stored = {name: [part.with_format(None) for part in parts.values()] for name, parts in splits.items()}
    filled = [part for parts in stored.values() for part in parts if len(part)]
    spread = [part[row * len(part) // 8][column] for part in filled[:: len(filled) // 8 + 1] for row in range(8)]
    seen = [_opened(cell, column) for cell in spread]
    peak = max((np.asarray(image).max() for image in seen if image.mode.startswith("I")), default=0)
    if 0 < peak < LEAST_BRIGHTNESS:
        raise DataError(f"The 16-bit images in '{column}' reach only {peak}, so they would come out dark. {_OWN_WAY}")
    channels = 1 if all(image.mode == "L" for image in seen) else 3
    size = seen[0].size if len({image.size for image in seen}) == 1 else (COMMON_SIZE, COMMON_SIZE)
    count, shape = sum(map(len, filled)), (channels, size[1], size[0])
    check_fits(count * channels * size[0] * size[1], f"{count:,} images of shape {shape}", _OWN_WAY)
    logger.info(
        "The input is '%s', of shape %s and from 0 to 1, and the target '%s'. %s", column, shape, target, _OWN_WAY
    )
    made: Tree = {}
    for name, parts in splits.items():
        x, y = torch.empty(sum(map(len, stored[name])), *shape, dtype=torch.uint8), []
        for place, row in enumerate(itertools.chain(*(part.select_columns([column, target]) for part in stored[name]))):
            image = as_rgb(_opened(row[column], column)).resize(size, Image.Resampling.BILINEAR)
            x[place] = torch.from_numpy(
                np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
            ).movedim(2, 0)
            y.append(row[target])
        rows = {} if None in parts else consecutive_rows({cid: len(part) for cid, part in parts.items()})
        check_client_ids(list(rows), "Give the DatasetDict itself, or each split apart")
        made[name] = IndexedDataset(TensorSamples(x, _as_target(y, target), ZERO_TO_ONE), rows)
    if _is(classes := first.features[target], "ClassLabel"):
        made |= {"outputs": {"": (classes.num_classes,)}, "extra": {"classes": classes.names} | bundle.extra}
    return replace(bundle, **made)


def _opened(cell: Any, column: str) -> Image.Image:
    """From a PIL image, a file's bytes, or the two-key dict of an `Image(decode=False)`."""
    cell = cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell
    try:
        image = cell if isinstance(cell, Image.Image) else Image.open(io.BytesIO(cell) if type(cell) is bytes else cell)
        image.load()
    except (OSError, AttributeError) as error:
        raise DataError(f"A cell of '{column}' is no image ({first_line(error)}). Filter such rows out.") from None
    return image


def _as_target(values: list[Any], name: object) -> Tensor:
    try:
        return torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise DataError(
            f"The target '{name}' must have numbers in every row. For names of classes, use class_encode_column."
        ) from None

"""Turns one view's PNG files into an input and its targets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from easyfl_ext.datasets.readers.taskonomy.folders import DEPTH, RGB, Building
from easyfl_ext.datasets.readers.taskonomy.images import normalise, to_input
from easyfl_ext.errors import DataError
from easyfl_ext.tasks.task import MASK
from easyfl_ext.tasks.taskonomy import CHANNELS, taskonomy_tasks

MASKED_TASKS = frozenset(name for name, task in taskonomy_tasks().items() if task.masked)
_SEGMENTATION = "segment_semantic"
_FIRST_INVALID_DEPTH = 2**13
# A format's description, and Pillow's modes for it.
_SIXTEEN_BIT = "16-bit grey", ("I;16", "I;16B", "I")
_COLOUR = "8-bit RGB", ("RGB", "RGBA")
_FORMATS = {
    **dict.fromkeys((DEPTH, "keypoints2d", "edge_texture", "edge_occlusion"), _SIXTEEN_BIT),
    **dict.fromkeys((RGB, "normal", "principal_curvature"), _COLOUR),
    "reshading": ("8-bit RGB or grey", ("RGB", "RGBA", "L")),
    _SEGMENTATION: ("one channel of class indices", ("L", "P", *_SIXTEEN_BIT[1])),
}


@dataclass(frozen=True)
class Preparation:
    """How files become an input of `size` and targets of `target_size`."""

    size: int
    target_size: int
    #: As the original MAS code does: each file is resized as it is read, so classes blend and holes bleed.
    is_bilinear: bool
    centres_input: bool


class TaskonomyImages(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    """The given views of each building, one building after another. A file is opened when its view is asked for."""

    def __init__(
        self, buildings: Sequence[Building], views: Mapping[str, Sequence[str]], tasks: Sequence[str], how: Preparation
    ) -> None:
        self.buildings, self.tasks, self.how = list(buildings), list(tasks), how
        # Millions of names pickle quickly as arrays, and stay shared between forked workers.
        self._views = np.array([view.encode() for building in buildings for view in views[building.name]])
        self._owners = np.arange(len(buildings), dtype=np.int32).repeat([len(views[each.name]) for each in buildings])

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        building, view = self.buildings[self._owners[index]], self._views[index].decode()
        needs_mask, how, size = not MASKED_TASKS.isdisjoint(self.tasks), self.how, self.how.target_size
        stored = {
            task: _read_task(task, building.file(task, view), size if how.is_bilinear else None)
            for task in self._sources(building)
        }
        valid = _valid_pixels(stored, building.mask_files(view)) if needs_mask else torch.ones(1, 1, 1)
        mask = _average(valid, size) > 0.5
        y = {}
        for task in self.tasks:
            if task == _SEGMENTATION:
                y[task] = _nearest(stored[task], (size, size))[0].long()
            elif task in MASKED_TASKS:
                y[task] = normalise(task, _average_valid(stored[task], valid, size)) * mask
            else:
                y[task] = normalise(task, _average(stored[task], size))
        is_shrunk = how.is_bilinear and how.size != size
        colours = _read_task(RGB, building.file(RGB, view), how.size) if is_shrunk else stored[RGB]
        x = normalise(RGB, _average(colours, how.size))
        return to_input(x) if how.centres_input else x, {**y, MASK: mask} if needs_mask else y

    def files(self) -> Iterator[Path]:
        """Every file that a sample reads."""
        for owner, name in zip(self._owners, self._views, strict=True):
            building, view = self.buildings[owner], name.decode()
            yield from (building.file(task, view) for task in self._sources(building))
            yield from () if MASKED_TASKS.isdisjoint(self.tasks) else building.mask_files(view)

    def _sources(self, building: Building) -> list[str]:
        needs_depth = not MASKED_TASKS.isdisjoint(self.tasks) and DEPTH in building.folders
        return list(dict.fromkeys([RGB, *self.tasks, *([DEPTH] if needs_depth else [])]))


def _read(path: Path, size: int | None = None) -> tuple[Tensor, str]:
    """The stored values as (channels, height, width), without alpha, and Pillow's name for their format."""
    try:
        with Image.open(path) as image:
            # Straight to float: by way of int16, the 65535 of a hole would become -1.
            values, mode = np.asarray(_bilinear(image, size) if size else image).astype(np.float32), image.mode
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read {path} ({error}). Download it again, or delete it to skip its image.") from None
    return torch.from_numpy(np.atleast_3d(values)).permute(2, 0, 1)[:3].contiguous(), mode


def _bilinear(image: Image.Image, size: int) -> Image.Image:
    # Pillow would weigh colours by their alpha, and only its later releases resize 16 bits.
    mode = "I" if image.mode in _SIXTEEN_BIT[1] else "RGB" if image.mode == "RGBA" else None
    return (image.convert(mode) if mode else image).resize((size, size), Image.Resampling.BILINEAR)


def _read_task(task: str, path: Path, size: int | None) -> Tensor:
    values, mode = _read(path, size)
    description, modes = _FORMATS[task]
    if mode not in modes:
        raise DataError(f"{path} has image mode {mode}, but {task} is stored as {description}. Use the original file.")
    if task == _SEGMENTATION and values.max() >= CHANNELS[task]:
        raise DataError(
            f"{path} holds class {int(values.max())}, but the classes end at {CHANNELS[task] - 1}. "
            "Use the original file."
        )
    return values.mean(0, keepdim=True) if task == "reshading" else values[: CHANNELS[task]]


def _valid_pixels(stored: Mapping[str, Tensor], mask_files: Sequence[Path]) -> Tensor:
    """1 where the depth and every mask image allow a pixel, else 0, at the files' own size."""
    valid = (stored[DEPTH] < _FIRST_INVALID_DEPTH).float() if DEPTH in stored else torch.ones_like(stored[RGB][:1])
    for path in mask_files:
        valid *= _nearest(_read(path)[0][:1], valid.shape[1:]) > 0
    return valid


def _nearest(image: Tensor, shape: Sequence[int]) -> Tensor:
    if image.shape[1:] == shape:
        return image
    return functional.interpolate(image[None], tuple(shape), mode="nearest-exact")[0]


def _average(image: Tensor, size: int) -> Tensor:
    # Sums of many 16-bit values outgrow a float's digits.
    return functional.adaptive_avg_pool2d(image.double(), (size, size)).float()


def _average_valid(image: Tensor, valid: Tensor, size: int) -> Tensor:
    """Resize by the mean of the valid pixels alone, so that a hole does not bleed into its surroundings."""
    return _average(_nearest(image, valid.shape[1:]) * valid, size) / _average(valid, size).clamp(min=1e-12)

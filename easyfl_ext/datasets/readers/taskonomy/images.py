"""The conventions for images and targets that `taskonomy` and `rooms` share."""

from collections.abc import Mapping

import torch
from torch import Tensor

#: A target is (stored value - offset) / scale, with one entry for each channel or one for all.
OFFSET_AND_SCALE: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "depth_zbuffer": ((1500,), (1000,)),
    "normal": ((127.5,), (127.5,)),
    "keypoints2d": ((50,), (100,)),
    "edge_texture": ((718,), (1070,)),
    "edge_occlusion": ((56.0248,), (239.1265,)),
    "reshading": ((255 * 0.4962,), (255 * 0.2846,)),
    "rgb": ((0,), (255,)),
    "principal_curvature": ((255 * 0.5175, 255 * 0.4987), (255 * 0.1373, 255 * 0.0359)),
}


def normalise(task: str, stored: Tensor) -> Tensor:
    """The target for pixel values as Taskonomy's files store them, shaped (..., channels, height, width)."""
    offset, scale = (torch.tensor(values).view(-1, 1, 1) for values in OFFSET_AND_SCALE[task])
    return (stored - offset) / scale


def to_input(rgb: Tensor) -> Tensor:
    """What a model sees of colours between 0 and 1."""
    return (rgb - 0.5) / 0.25


def random_flip(x: Tensor, y: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Mirror each sample of a batch, with all its targets, on the toss of a coin from torch's global stream."""
    rows = (torch.rand(len(x)) < 0.5).nonzero().flatten().to(x.device)

    def mirror(images: Tensor) -> Tensor:
        return images.index_copy(0, rows, images.index_select(0, rows).flip(-1))

    targets = {name: mirror(target) for name, target in y.items()}
    if "normal" in targets:
        targets["normal"][rows, 0] *= -1
    return mirror(x), targets

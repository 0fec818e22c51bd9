"""The nine Taskonomy targets of rendered views."""

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.datasets.builtin.rooms.render import Views
from easyfl_ext.datasets.readers.taskonomy.images import normalise
from easyfl_ext.tasks.task import MASK
from easyfl_ext.tasks.taskonomy import taskonomy_tasks

_STORED_DEPTH_PER_METRE = 512


def derive_targets(views: Views) -> dict[str, Tensor]:
    """Every task's target and the mask, on about the scale of the real ones. Masked targets are 0 in holes."""
    grey = views.rgb.mean(0)
    targets = {
        "segment_semantic": torch.from_numpy(views.label.astype(np.int64)),
        "depth_zbuffer": normalise("depth_zbuffer", _batch(views.depth * _STORED_DEPTH_PER_METRE)),
        "normal": _batch(views.normal),
        "keypoints2d": _batch(_spread(_blobs(_blur(grey)), typical=0.012)),
        "edge_texture": _batch(_spread(_slope(grey), typical=0.06)),
        "edge_occlusion": _batch(_spread(_slope(np.log(views.depth)), typical=0.12)),
        "reshading": normalise("reshading", _batch(views.reshading * 255)),
        "rgb": _batch(views.rgb),
        "principal_curvature": _batch(np.tanh(8 * _curvatures(views.normal))),
    }
    mask = _batch(views.valid)
    for name, task in taskonomy_tasks().items():
        if task.masked:
            targets[name] *= mask
    return {**targets, MASK: mask}


def _batch(images: np.ndarray) -> Tensor:
    """Images with or without a leading channel axis, as (views, channels, height, width)."""
    return torch.from_numpy(images[:, None] if images.ndim == 3 else images.swapaxes(0, 1)).contiguous()


def _spread(response: np.ndarray, typical: float) -> np.ndarray:
    """Widen and flatten a sparse response. Under L1, thin peaks teach a small model nothing but the background."""
    return 2 * np.tanh(_blur(response) / (2 * typical)) - 0.5


def _slope(images: np.ndarray) -> np.ndarray:
    return np.hypot(*_gradient(images))


def _blobs(images: np.ndarray) -> np.ndarray:
    """The root of the Hessian's determinant, the response behind SURF keypoints."""
    (xx, xy), (_, yy) = (_gradient(slope) for slope in _gradient(images))
    return np.sqrt(np.abs(xx * yy - xy * xy))


def _curvatures(normal: np.ndarray) -> np.ndarray:
    """The greatest and the least rate, per pixel, at which the smoothed normal turns. Convex is positive."""
    (xx, yx), (xy, yy) = _gradient(_blur(_blur(normal[:2])))
    mean, half_gap = (xx + yy) / 2, np.hypot(xx - yy, xy + yx) / 2
    return _blur(np.stack([mean + half_gap, mean - half_gap]))


def _gradient(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change per pixel to the right, and upward."""
    return np.gradient(images, axis=-1), -np.gradient(images, axis=-2)


def _blur(images: np.ndarray) -> np.ndarray:
    """A binomial filter with a standard deviation of one pixel."""
    images = np.pad(images, [(0, 0)] * (images.ndim - 2) + [(2, 2)] * 2, mode="edge")
    for _ in range(4):
        images = images[..., 1:, :] + images[..., :-1, :]
        images = images[..., 1:] + images[..., :-1]
    return images / 256

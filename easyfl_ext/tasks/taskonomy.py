"""The nine Taskonomy tasks: their letters, channels and losses."""

import torch
from torch import Tensor
from torch.nn import functional

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks.task import Task

#: Letter -> the name of a Taskonomy task.
TASK_LETTERS: dict[str, str] = {
    "s": "segment_semantic",
    "d": "depth_zbuffer",
    "n": "normal",
    "k": "keypoints2d",
    "t": "edge_texture",
    "e": "edge_occlusion",
    "r": "reshading",
    "a": "rgb",
    "c": "principal_curvature",
}
CHANNELS: dict[str, int] = {
    "segment_semantic": 18,
    "depth_zbuffer": 1,
    "normal": 3,
    "keypoints2d": 1,
    "edge_texture": 1,
    "edge_occlusion": 1,
    "reshading": 1,
    "rgb": 3,
    "principal_curvature": 2,
}
IGNORED_CLASS = 0
#: The order in which the original MAS code reads weights that are given as text.
WEIGHT_ORDER = "sdnkertac"


def task_names(task_str: str) -> list[str]:
    """The tasks that a string of letters such as "sdn" stands for, in its order.

    Args:
        task_str: keys of `TASK_LETTERS`, each at most once.
    """
    for letter in task_str:
        if letter not in TASK_LETTERS:
            known = ", ".join(f"{key} ({name})" for key, name in TASK_LETTERS.items())
            raise ConfigError(f"client.task_str '{task_str}' has the unknown letter '{letter}'. Choices: {known}.")
        if task_str.count(letter) > 1:
            raise ConfigError(f"client.task_str '{task_str}' repeats the letter '{letter}'. Give each task once.")
    return [TASK_LETTERS[letter] for letter in task_str]


def count_labelled_pixels(target: Tensor) -> Tensor:
    return torch.count_nonzero(target != IGNORED_CLASS)


def segmentation_loss(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy, averaged over the pixels that are not class 0. Zero where there are none."""
    classes = (target.squeeze(1) if target.ndim == output.ndim else target).long()
    # Torch's own mean is NaN without labelled pixels, and its own sum is not repeatable on a GPU.
    by_pixel = functional.cross_entropy(output, classes, ignore_index=IGNORED_CLASS, reduction="none")
    return by_pixel.sum() / count_labelled_pixels(classes).clamp(min=1)


def l1_loss(output: Tensor, target: Tensor) -> Tensor:
    return masked_l1_loss(output, target, None)


def masked_l1_loss(output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over all pixels, masked or not, of mask * |error|."""
    # Reshaping keeps a target without its channel axis from broadcasting across the batch.
    return _masked_errors(output, target.reshape(output.shape), mask).mean()


def shifted_l1_loss(output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Masked L1 on the target less its border, with each image's output shifted by up to a pixel to fit best."""
    height, width = output.shape[-2:]
    inner = target.reshape(output.shape)[..., 1:-1, 1:-1]
    inner_mask = None if mask is None else mask[..., 1:-1, 1:-1].to(inner.dtype)
    pixels = torch.arange(height * width, device=output.device).view(height, width)
    windows = [(..., slice(y, y + height - 2), slice(x, x + width - 2)) for y in range(3) for x in range(3)]
    # Only the winning shift has a gradient, so the search keeps no graph.
    with torch.no_grad():
        planar = output.contiguous()
        losses = [_masked_errors(planar[window], inner, inner_mask).sum((1, 2, 3)) for window in windows]
        best = torch.stack([pixels[window].flatten() for window in windows])[torch.stack(losses).argmin(0)]
    shifted = output.flatten(2).gather(2, best.unsqueeze(1).expand(-1, output.shape[1], -1))
    return _masked_errors(shifted.view(inner.shape), inner, inner_mask).mean()


def _masked_errors(output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    errors = (output - target).abs()
    return errors if mask is None else errors * mask.to(errors.dtype)


def taskonomy_tasks(rotate_loss: bool = False) -> dict[str, Task]:
    """All nine tasks by name. `rotate_loss` lets depth and normals be off by a pixel."""
    plain, masked = Task(l1_loss), Task(masked_l1_loss, masked=True)
    geometric = Task(shifted_l1_loss, masked=True) if rotate_loss else masked
    return {
        "segment_semantic": Task(
            segmentation_loss, count=count_labelled_pixels, classifies=True, ignored=(IGNORED_CLASS,)
        ),
        "depth_zbuffer": geometric,
        "normal": geometric,
        "keypoints2d": plain,
        "edge_texture": plain,
        "edge_occlusion": masked,
        "reshading": masked,
        "rgb": plain,
        "principal_curvature": masked,
    }


for _name, _task in taskonomy_tasks().items():
    registry.tasks.add(_task, _name)

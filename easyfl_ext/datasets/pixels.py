"""What happens to a batch of images between storage and the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.datasets.samples import Batch


class Normalize:
    """Decodes bytes to float32, less each channel's mean and over its deviation, both on a scale of 0 to 1."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        deviation = torch.tensor(std, dtype=torch.float32).view(-1, 1, 1)
        self.scale = 1 / (255 * deviation)
        self.black = -torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1) / deviation

    def __call__(self, x: Tensor, y: Any) -> Batch:
        scale, black = (part.to(x.device, non_blocking=True) for part in (self.scale, self.black))
        return x.float().mul_(scale).add_(black), y


#: For a pretrained backbone, which normalises images in its own way.
ZERO_TO_ONE = Normalize((0.0,), (1.0,))


@dataclass(eq=False)
class CropAndFlip:
    """Pads each image with `fill`, a value a channel, and crops it back at a random place. `flip` mirrors half."""

    padding: int
    fill: Tensor
    flip: bool

    def __call__(self, x: Tensor, y: Any) -> Batch:
        count, channels, height, width = x.shape
        pad = self.padding
        padded = (
            self.fill.to(x, non_blocking=True).expand(count, channels, height + 2 * pad, width + 2 * pad).contiguous()
        )
        padded[:, :, pad : pad + height, pad : pad + width] = x
        # Drawn on the CPU, so that every device sees the same crops.
        top, left = torch.randint(2 * pad + 1, (2, count)).to(x.device, non_blocking=True)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        x = windows[torch.arange(count, device=x.device), :, top, left]
        if self.flip:
            x = torch.where(torch.rand(count, 1, 1, 1).to(x.device, non_blocking=True) < 0.5, x.flip(3), x)
        return x, y

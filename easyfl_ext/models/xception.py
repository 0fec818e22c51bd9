"""`xception`: the small Xception (Chollet, 2017, arXiv 1610.02357) with which the MAS paper trains on Taskonomy.

Its tensors have the names and the order that they have in the original MAS code, so that code's weights load.
"""

import logging
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.models.layers import WithChannels, image_shape
from easyfl_ext.models.multitask import MultiTaskModel, task_outputs
from easyfl_ext.registry import register_model

logger = logging.getLogger(__name__)
FEATURES, STRIDE = 256, 16
#: By a block's number: its inputs and outputs. One that widens also halves the map.
BLOCKS = {1: (48, 96), 2: (96, 192), 3: (192, 512), **dict.fromkeys((8, 9, 10, 11), (512, 512))}
#: A decoder's first three doublings: the width of each, and the outputs and kernel of the convolution behind it.
STAGES = ((96, 64, 3), (64, 64, 5), (64, 32, 5))
SHORTCUT = 16


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _separable(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    by_channel = nn.Conv2d(inputs, inputs, kernel, padding=kernel // 2, groups=inputs, bias=False)
    return _named(conv1=by_channel, pointwise=nn.Conv2d(inputs, outputs, 1, bias=False))


class XceptionBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        self.halves = inputs != outputs
        if self.halves:
            self.skip, self.skipbn = nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        self.rep = nn.Sequential(
            *([] if is_first else [nn.ReLU()]),
            *(_separable(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(_separable(outputs, outputs), nn.BatchNorm2d(outputs)),
            *([nn.Conv2d(outputs, outputs, 2, 2)] if self.halves else []),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.rep(x) + (self.skipbn(self.skip(x)) if self.halves else x)


def _encoder(channels: int) -> nn.Sequential:
    return _named(
        channels=WithChannels(),
        conv1=nn.Conv2d(channels, 24, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(24),
        relu1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(24, 48, 3, 1, 1, bias=False),
        bn2=nn.BatchNorm2d(48),
        relu2=nn.ReLU(inplace=True),
        **{f"block{number}": XceptionBlock(*widths, is_first=number == 1) for number, widths in BLOCKS.items()},
        conv3=_separable(512, FEATURES),
        bn3=nn.BatchNorm2d(FEATURES),
        relu3=nn.ReLU(inplace=True),
    )


class XceptionDecoder(nn.Module):
    """Doubles the map four times, or three, and joins the result to a narrow shortcut from the features."""

    def __init__(self, shape: tuple[int, ...], is_half_sized: bool) -> None:
        super().__init__()
        self.size, self.has_channels = tuple(shape[-2:]), len(shape) == 3
        self.conv_decode_res, self.conv_decode_res2 = _separable(FEATURES, SHORTCUT), _separable(FEATURES, 96)
        self.bn_conv_decode_res, self.bn_conv_decode_res2 = nn.BatchNorm2d(SHORTCUT), nn.BatchNorm2d(96)
        layers: dict[str, nn.Module] = {}
        for number, (inputs, outputs, kernel) in enumerate(STAGES, 1):
            # The third doubling narrows the map itself.
            width = outputs if number == 3 else inputs
            layers[f"upconv{number}"] = nn.ConvTranspose2d(inputs, width, 2, 2)
            layers[f"bn_upconv{number}"] = nn.BatchNorm2d(width)
            layers[f"conv_decode{number}"] = _separable(width, outputs, kernel)
            layers[f"bn_decode{number}"] = nn.BatchNorm2d(outputs)
        if not is_half_sized:
            layers |= {"upconv4": nn.ConvTranspose2d(32, 32, 2, 2), "bn_upconv4": nn.BatchNorm2d(32)}
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.path = tuple(layers)
        self.conv_decode4 = _separable(32 + SHORTCUT, shape[0] if self.has_channels else 1, 5)

    def forward(self, features: Tensor) -> Tensor:
        x = self.bn_conv_decode_res2(self.conv_decode_res2(features))
        for name in self.path:
            x = getattr(self, name)(x)
            x = x.relu_() if name.startswith("bn_") else x
        shortcut = _resized(self.bn_conv_decode_res(self.conv_decode_res(features)), x.shape[-2:])
        output = _resized(self.conv_decode4(torch.cat([x, shortcut.relu()], 1)), self.size)
        return output if self.has_channels else output.squeeze(1)


def _resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[-2:] == size else functional.interpolate(maps, size, mode="bilinear")


@register_model(name="xception")
def xception(spec: DataSpec, half_sized_output: bool | None = None) -> MultiTaskModel:
    """`half_sized_output` leaves out each decoder's last doubling. By default, targets of half the size do."""
    channels, rows, columns = image_shape(spec)
    if rows % STRIDE or columns % STRIDE:
        raise ConfigError(
            f"xception halves an image four times, so its sides must be multiples of {STRIDE}, not {rows} x {columns}. "
            "Set data.image_size, or use model=multitask."
        )
    outputs = task_outputs(spec)
    if half_sized_output is None:
        widths = [shape[-1] for shape in outputs.values() if len(shape) > 1]
        if half_sized_output := bool(widths) and 2 * max(widths) <= columns:
            logger.info("xception's output is half-sized, as the targets are. See model_args.half_sized_output.")
    encoder = _encoder(channels)
    decoders = {
        task: XceptionDecoder(shape, bool(half_sized_output))
        if len(shape) > 1
        else _named(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(FEATURES, shape[0]))
        for task, shape in outputs.items()
    }
    model = MultiTaskModel(encoder, decoders)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model

"""Built-in multi-task models: one `encoder`, and `decoders` by task."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.models.layers import WithChannels, dense_layers, image_shape, norm_layer
from easyfl_ext.registry import register_model
from easyfl_ext.tasks.scope import turn_scope

RESNET_WIDTHS = {"resnet18": 512, "resnet34": 512, "resnet50": 2048, "resnet101": 2048}


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, scale: float) -> Tensor:
        context.scale = scale
        return features.view_as(features)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.scale, None


def _trained(tasks: Iterable[str]) -> int:
    """A task that the client lacks adds nothing to the gradient, and so must not shrink it."""
    held = turn_scope().tasks
    return sum(held is None or task in held for task in tasks)


class Decoders(nn.ModuleDict):
    """A `ModuleDict` that takes any task name, such as a table's column `dose.mg` or `type`."""

    def __setitem__(self, key: str, module: nn.Module) -> None:
        self._modules[key] = module


class MultiTaskModel(nn.Module):
    """Answers with a dict, task -> output. The gradient that enters the encoder is scaled by 1 / sqrt(tasks).

    Args:
        encoder: gives the features that all tasks share.
        decoders: by task, a module from those features to its output.
    """

    def __init__(self, encoder: nn.Module, decoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoders = Decoders(decoders)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = self.encoder(x)
        if features.requires_grad and (trained := _trained(self.decoders)) > 1:
            features = _ScaleGradient.apply(features, trained**-0.5)
        return {task: decoder(features) for task, decoder in self.decoders.items()}


class Pointwise(nn.Linear):
    """A 1 x 1 convolution as one matrix product, which on a CPU is the quicker way for small maps."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class PixelShuffle(nn.PixelShuffle):
    """The same values by one copy, which for channels-last maps is the quicker way."""

    def forward(self, input: Tensor) -> Tensor:
        (count, _, rows, columns), scale = input.shape, self.upscale_factor
        blocks = input.reshape(count, -1, scale, scale, rows, columns).permute(0, 1, 4, 2, 5, 3)
        return blocks.reshape(count, -1, rows * scale, columns * scale)


class ImageDecoder(nn.Module):
    """Features to a map of the target's size. Its last layer fills `scale` x `scale` pixels for each position."""

    def __init__(self, body: Sequence[nn.Module], features: int, shape: tuple[int, ...], scale: int) -> None:
        super().__init__()
        self.size = tuple(shape[-2:])
        channels = shape[0] if len(shape) == 3 else 1
        self.layers = nn.Sequential(*body, Pointwise(features, channels * scale**2), PixelShuffle(scale))
        self.has_channels = len(shape) == 3

    def forward(self, features: Tensor) -> Tensor:
        output = self.layers(features)
        if output.shape[-2:] != self.size:
            output = functional.interpolate(output, self.size, mode="bilinear")
        return output if self.has_channels else output.squeeze(1)


def _convolution(inputs: int, outputs: int, norm: str, stride: int = 1, kernel: int = 3) -> list[nn.Module]:
    bias, padding = norm == "none", (kernel - 1) // 2
    layer = (
        Pointwise(inputs, outputs, bias)
        if kernel == 1
        else nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=bias)
    )
    return [layer, *norm_layer(norm, outputs, spatial=True), nn.ReLU(inplace=True)]


def task_outputs(spec: DataSpec) -> dict[str, tuple[int, ...]]:
    if not spec.is_multi_task:
        raise ConfigError(
            "A multi-task model needs data whose y is a dict, task -> target. "
            "Use data.dataset=rooms or multi_fashion, or a single-task model such as lenet."
        )
    return spec.outputs


@register_model(name="multitask")
def multitask(spec: DataSpec, width: int | None = None, norm: str | None = None) -> MultiTaskModel:
    """A small model that trains on a CPU: convolutional for images, else fully connected."""
    if len(spec.input_shape) < 2:
        return _for_vectors(spec, width or 64, norm or "none")
    return _for_images(spec, width or 32, norm or "batch")


def _for_vectors(spec: DataSpec, width: int, norm: str) -> MultiTaskModel:
    encoder = nn.Sequential(*dense_layers([math.prod(spec.input_shape), width, width], norm))
    decoders = {
        task: nn.Sequential(nn.Linear(width, math.prod(shape)), nn.Unflatten(1, shape))
        for task, shape in task_outputs(spec).items()
    }
    return MultiTaskModel(encoder, decoders)


def _for_images(spec: DataSpec, width: int, norm: str) -> MultiTaskModel:
    channels, rows, columns = image_shape(spec, smallest=4)
    encoder = nn.Sequential(
        WithChannels(),
        *_convolution(channels, width // 2, norm, stride=2, kernel=4),
        *_convolution(width // 2, width, norm, stride=2, kernel=4),
        *_convolution(width, width, norm),
        *_convolution(width, width, norm),
    )
    cells = math.ceil(rows // 4 / 3) * math.ceil(columns // 4 / 3)
    decoders: dict[str, nn.Module] = {}
    for task, shape in task_outputs(spec).items():
        if len(shape) == 1:
            pool = nn.AvgPool2d(3, ceil_mode=True)
            decoders[task] = nn.Sequential(pool, nn.Flatten(), nn.Linear(width * cells, shape[0]))
        else:
            decoders[task] = ImageDecoder(_convolution(width, width, norm, kernel=1), width, shape, scale=4)
    return MultiTaskModel(encoder, decoders)


@register_model(name="resnet_multitask")
def resnet_multitask(spec: DataSpec, encoder: str = "resnet18", weights: str | None = None) -> MultiTaskModel:
    """A torchvision ResNet with upsampling decoders, for real Taskonomy. `weights` names pretrained ones."""
    from torchvision import models

    if encoder not in RESNET_WIDTHS:
        raise ConfigError(f"model_args.encoder cannot be '{encoder}'. {suggest(encoder, RESNET_WIDTHS)}")
    net, features = models.get_model(encoder, weights=weights), RESNET_WIDTHS[encoder]
    channels = image_shape(spec)[0]
    stem = net.conv1 if channels == 3 else nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    stages = [net.bn1, net.relu, net.maxpool, net.layer1, net.layer2, net.layer3, net.layer4]
    decoders: dict[str, nn.Module] = {}
    for task, shape in task_outputs(spec).items():
        if len(shape) == 1:
            decoders[task] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, shape[0]))
            continue
        body = _convolution(features, 128, "batch", kernel=1)
        for inputs, outputs in pairwise((128, 128, 64, 32, 16)):
            body += [nn.Upsample(scale_factor=2), *_convolution(inputs, outputs, "batch")]
        decoders[task] = ImageDecoder(body, 16, shape, scale=2)
    return MultiTaskModel(nn.Sequential(WithChannels(), stem, *stages), decoders)

"""Built-in single-task models. Each has an `encoder` and a `head`, and sizes itself from the data."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.models.layers import WithChannels, dense_layers, image_shape, norm_layer
from easyfl_ext.registry import register_model


class Classifier(nn.Module):
    """`head(encoder(x))`, with a linear head.

    Args:
        encoder: gives a vector for each sample.
        features: that vector's length.
        spec: has the number of classes.
    """

    def __init__(self, encoder: nn.Module, features: int, spec: DataSpec) -> None:
        super().__init__()
        if spec.is_multi_task:
            raise ConfigError("The data has several tasks, but this model has one output. Use model=multitask.")
        self.encoder = encoder
        self.head = nn.Linear(features, spec.num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


@register_model(name="mlp")
def mlp(spec: DataSpec, hidden: Sequence[int] = (200, 200), norm: str = "none") -> Classifier:
    widths = [math.prod(spec.input_shape), *hidden]
    return Classifier(nn.Sequential(nn.Flatten(), *dense_layers(widths, norm)), widths[-1], spec)


def _two_convolutions(spec: DataSpec, channels: Sequence[int], hidden: Sequence[int], norm: str) -> Classifier:
    depth, height, width = image_shape(spec, smallest=4)
    # Below 16 pixels nothing would be left after two unpadded stages.
    padding = 0 if min(height, width) >= 16 else 2
    layers: list[nn.Module] = [WithChannels()]
    for inputs, outputs in pairwise([depth, *channels]):
        # Pooling before the ReLU gives the same values for a quarter of the work.
        layers += [nn.Conv2d(inputs, outputs, 5, padding=padding), *norm_layer(norm, outputs, spatial=True)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        height, width = (height - 4 + 2 * padding) // 2, (width - 4 + 2 * padding) // 2
    dense = dense_layers([channels[-1] * height * width, *hidden], "none")
    return Classifier(nn.Sequential(*layers, nn.Flatten(), *dense), hidden[-1], spec)


@register_model(name="lenet")
def lenet(spec: DataSpec, norm: str = "none") -> Classifier:
    """LeNet-5 with ReLU and max pooling: 44,426 parameters on Fashion-MNIST."""
    return _two_convolutions(spec, (6, 16), (120, 84), norm)


@register_model(name="lenet_bn")
def lenet_bn(spec: DataSpec) -> Classifier:
    return lenet(spec, norm="batch")


@register_model(name="cnn")
def cnn(spec: DataSpec, norm: str = "none") -> Classifier:
    """The network of the FedAvg paper: 32 and 64 channels of 5 x 5, then 512 hidden units."""
    return _two_convolutions(spec, (32, 64), (512,), norm)


@register_model(name="resnet18")
def resnet18(spec: DataSpec, norm: str = "batch") -> Classifier:
    """ResNet-18 for small images: a 3 x 3 stem and no first pooling."""
    from torchvision import models

    if norm not in ("batch", "group"):
        raise ConfigError(f"model_args.norm of resnet18 is batch or group, not '{norm}'.")
    make_norm: Callable[[int], nn.Module] = nn.BatchNorm2d if norm == "batch" else _group_norm
    net = models.resnet18(norm_layer=make_norm)
    stem = nn.Conv2d(image_shape(spec)[0], 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    stages = [net.bn1, net.relu, net.layer1, net.layer2, net.layer3, net.layer4, net.avgpool]
    return Classifier(nn.Sequential(WithChannels(), stem, *stages, nn.Flatten()), 512, spec)


def _group_norm(channels: int) -> nn.Module:
    return norm_layer("group", channels, spatial=True)[0]

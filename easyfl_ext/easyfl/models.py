"""EasyFL's `BaseModel`, and those of its networks that have no namesake among the built-in ones."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.models.classifiers import Classifier
from easyfl_ext.models.layers import WithChannels, dense_layers, image_shape
from easyfl_ext.registry import register_model


class BaseModel(nn.Module):
    """EasyFL's parent of models. It adds nothing: any `nn.Module` will do."""


@register_model(name="simple_cnn")
def simple_cnn(spec: DataSpec, channels: int = 32) -> Classifier:
    """Three 3 x 3 convolutions and one hidden layer: 122,570 parameters on CIFAR-10."""
    depth, *sides = image_shape(spec, smallest=18)
    height, width = (((side - 2) // 2 - 2) // 2 - 2 for side in sides)
    layers: list[nn.Module] = [WithChannels()]
    for inputs, outputs in pairwise([depth, channels, 2 * channels]):
        layers += [nn.Conv2d(inputs, outputs, 3), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(2 * channels, 2 * channels, 3), nn.Flatten()]
    dense = dense_layers([2 * channels * height * width, 2 * channels], "none")
    return Classifier(nn.Sequential(*layers, *dense), 2 * channels, spec)


class _LastState(nn.Module):
    def __init__(self, embedding: nn.Embedding, lstm: nn.LSTM) -> None:
        super().__init__()
        self.embedding, self.lstm = embedding, lstm

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lstm(self.embedding(tokens))[0][:, -1]


@register_model(name="rnn")
def rnn(
    spec: DataSpec, embedding_dim: int = 8, lstm_unit: int = 256, n_layers: int = 2, voc_size: int = 0
) -> Classifier:
    """LEAF's LSTM for the next character. Unless `voc_size` is given, there are as many tokens as classes."""
    if len(spec.input_shape) != 1 or spec.is_multi_task:
        raise ConfigError(f"rnn takes a row of token indices and has one task, but the data has {spec}.")
    embedding = nn.Embedding(voc_size or spec.num_classes, embedding_dim)
    lstm = nn.LSTM(embedding_dim, lstm_unit, n_layers, batch_first=True)
    model = Classifier(_LastState(embedding, lstm), lstm_unit, spec)
    for weight in (embedding.weight, model.head.weight):
        nn.init.uniform_(weight, -0.1, 0.1)
    nn.init.zeros_(model.head.bias)
    return model


class _Block(nn.Module):
    """A residual block: two 3 x 3 convolutions, or a bottleneck of three that widens fourfold."""

    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        plan = plan if is_bottleneck else [(width, 3, stride), (width, 3, 1)]
        self.depth, self.outputs = len(plan), inputs
        for number, (outputs, kernel, step) in enumerate(plan, 1):
            self.add_module(f"conv{number}", nn.Conv2d(self.outputs, outputs, kernel, step, kernel // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            self.outputs = outputs
        self.shortcut = nn.Sequential()
        if (stride, inputs) != (1, self.outputs):
            self.shortcut.extend([nn.Conv2d(inputs, self.outputs, 1, stride, bias=False), nn.BatchNorm2d(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for number in range(1, self.depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            branch = functional.relu(branch + self.shortcut(x) if number == self.depth else branch)
        return branch


class ResNet(BaseModel):
    """A ResNet for 32 x 32 images. Its tensors have the names of EasyFL's, so weights saved there load."""

    def __init__(self, blocks: tuple[int, ...], is_bottleneck: bool, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)
        self.feature_dim = 64
        for stage, count in enumerate(blocks):
            self.add_module(f"layer{stage + 1}", layer := nn.Sequential())
            for place in range(count):
                block = _Block(self.feature_dim, 64 * 2**stage, 2 if stage and not place else 1, is_bottleneck)
                layer.append(block)
                self.feature_dim = block.outputs
        self.avgpool, self.fc = nn.AvgPool2d(4), nn.Linear(self.feature_dim, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(self.bn1(self.conv1(x)))
        for stage in range(4):
            x = getattr(self, f"layer{stage + 1}")(x)
        return self.fc(self.avgpool(x).flatten(1))


ResNet18, ResNet34 = (partial(ResNet, blocks, False) for blocks in ((2, 2, 2, 2), (3, 4, 6, 3)))
ResNet50, ResNet101, ResNet152 = (
    partial(ResNet, blocks, True) for blocks in ((3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3))
)

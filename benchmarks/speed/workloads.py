"""The workloads, as plain PyTorch, and what every contender shares."""

import functools
import gzip
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
RESULT_MARK = "RESULT "
DEVICE = os.environ.get("SPEED_DEVICE", "cpu")
#: Tries a workload at a small size, which shows that it runs and not how fast.
IS_SHRUNK = bool(os.environ.get("SPEED_SHRUNK"))
GREY, COLOUR, VECTOR = (1, 28, 28), (3, 32, 32), (32,)
#: The sizes of twenty unequal clients.
SKEWED = (
    83,
    214,
    397,
    566,
    731,
    905,
    1178,
    1432,
    1719,
    2046,
    2373,
    2705,
    3051,
    3388,
    3742,
    4119,
    4513,
    4927,
    5384,
    6027,
)


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU())
        self.head = nn.Linear(200, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        )
        self.head = nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


def wide_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def dropout_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(12544, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def resnet18() -> nn.Module:
    from torchvision import models

    net = models.resnet18(num_classes=10)
    net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return net


def twelve_norms() -> nn.Module:
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(32, 10))


@dataclass(frozen=True)
class Workload:
    model_class: Callable[[], nn.Module]
    shape: tuple[int, ...]
    sizes: Sequence[int]
    cohort: int
    batch_size: int
    lr: float
    momentum: float = 0.0

    @property
    def clients(self) -> int:
        return len(self.sizes)

    def shrunk(self) -> "Workload":
        sizes = tuple(min(size, self.batch_size * 3 // 2) for size in self.sizes[:4])
        return replace(self, sizes=sizes, cohort=2)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model_class().to(DEVICE)

    def client_data(self, client: int) -> tuple[Tensor, Tensor]:
        return self._clients_data[client]

    @functools.cached_property
    def _clients_data(self) -> list[tuple[Tensor, Tensor]]:
        x, y = (part.to(DEVICE).split(list(self.sizes)) for part in images(self.shape, "train", sum(self.sizes)))
        return list(zip(x, y, strict=True))

    def train(
        self,
        model: nn.Module,
        client: int,
        loss_of: Callable[[Tensor, Tensor], Tensor] | None = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> None:
        """One epoch of plain SGD on tensor slices."""
        x, y = self.client_data(client)
        optimizer = torch.optim.SGD(model.parameters(), self.lr, self.momentum)
        for rows in torch.randperm(len(x), device=DEVICE).split(self.batch_size):
            optimizer.zero_grad()
            (loss_of(x[rows], y[rows]) if loss_of else functional.cross_entropy(model(x[rows]), y[rows])).backward()
            before_step()
            optimizer.step()


WORKLOADS = {
    "many": Workload(MLP, GREY, (60,) * 1000, 100, 10, 0.05),
    "few": Workload(LeNet, GREY, (6000,) * 10, 10, 64, 0.01, 0.9),
    "skewed": Workload(wide_cnn, GREY, SKEWED, 20, 10, 0.005),
    "dropout": Workload(dropout_cnn, COLOUR, (50,) * 1000, 50, 10, 0.05),
    "resnet": Workload(resnet18, COLOUR, (500,) * 100, 10, 50, 0.01, 0.9),
    "norms": Workload(twelve_norms, VECTOR, (16,) * 200, 100, 16, 0.01),
}
if IS_SHRUNK:
    WORKLOADS = {name: workload.shrunk() for name, workload in WORKLOADS.items()}


def is_real(shape: tuple[int, ...]) -> bool:
    return shape == GREY and DATA.exists()


def images(shape: tuple[int, ...], split: str, count: int) -> tuple[Tensor, Tensor]:
    """Fashion-MNIST where it is installed and has that shape, and else generated data."""
    if not is_real(shape):
        centres = torch.randn(10, *shape, generator=torch.Generator().manual_seed(0))
        generator = torch.Generator().manual_seed(1 + (split == "train"))
        y = torch.randint(10, (count,), generator=generator)
        return torch.randn(count, *shape, generator=generator).add_(centres[y], alpha=0.2), y

    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((DATA / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    x, y = read("images-idx3", 16).view(-1, *GREY)[:count], read("labels-idx1", 8)[:count]
    return x.float().div_(255).sub_(0.286).div_(0.353), y.long()


def arguments() -> tuple[Workload, int, str]:
    """The workload, the number of rounds and the algorithm."""
    return WORKLOADS[sys.argv[1]], int(sys.argv[2]), sys.argv[3]


class Stopwatch:
    """Marks the start of training and the end of each round, so that a round's time leaves nothing out."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def mark(self) -> None:
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        self.marks.append(time.time())

    @torch.no_grad()
    def report(self, model: nn.Module) -> None:
        x, y = images(arguments()[0].shape, "t10k", 100 if IS_SHRUNK else 10_000)
        model.to(DEVICE).eval()
        correct = torch.cat([model(part.to(DEVICE)).argmax(1).cpu() for part in x.split(500)]) == y
        result = {"marks": self.marks, "accuracy": float(correct.double().mean()) * 100}
        print(RESULT_MARK + json.dumps(result), flush=True)

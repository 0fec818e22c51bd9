"""The two workloads, as plain PyTorch, and what every contender shares."""

import functools
import gzip
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
RESULT_MARK = "RESULT "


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


@dataclass(frozen=True)
class Workload:
    model_class: Callable[[], nn.Module]
    clients: int
    cohort: int
    batch_size: int
    lr: float
    momentum: float

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model_class()

    def client_data(self, client: int) -> tuple[Tensor, Tensor]:
        x, y = images("train")
        size = len(x) // self.clients
        return x[client * size : (client + 1) * size], y[client * size : (client + 1) * size]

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
        for rows in torch.randperm(len(x)).split(self.batch_size):
            optimizer.zero_grad()
            (loss_of(x[rows], y[rows]) if loss_of else functional.cross_entropy(model(x[rows]), y[rows])).backward()
            before_step()
            optimizer.step()


WORKLOADS = {"many": Workload(MLP, 1000, 100, 10, 0.05, 0.0), "few": Workload(LeNet, 10, 10, 64, 0.01, 0.9)}


@functools.cache
def images(split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((DATA / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    return read("images-idx3", 16).view(-1, 1, 28, 28).float().div_(255).sub_(0.286).div_(0.353), read(
        "labels-idx1", 8
    ).long()


def arguments() -> tuple[Workload, int, str]:
    """The workload, the number of rounds and the algorithm."""
    return WORKLOADS[sys.argv[1]], int(sys.argv[2]), sys.argv[3]


class Stopwatch:
    """Marks the start of training and the end of each round, so that a round's time leaves nothing out."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def mark(self) -> None:
        self.marks.append(time.time())

    @torch.no_grad()
    def report(self, model: nn.Module) -> None:
        x, y = images("t10k")
        correct = torch.cat([model.eval()(part).argmax(1) for part in x.split(500)]) == y
        print(
            RESULT_MARK + json.dumps({"marks": self.marks, "accuracy": float(correct.double().mean()) * 100}),
            flush=True,
        )

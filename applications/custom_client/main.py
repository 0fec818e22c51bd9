"""A client of your own, in EasyFL's style: its own training loop, with label smoothing."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

import easyfl_ext
from easyfl_ext import CPU, BaseClient

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "custom_client.yaml"


class SmoothingClient(BaseClient):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.turns = 0  # Saved after each turn, and restored at the next.

    def train(self, conf: Any, device: Any = CPU) -> None:
        _, optimizer = self.pretrain_setup(conf, device)
        loss_fn = nn.CrossEntropyLoss(label_smoothing=0.1)
        for _ in range(conf.local_epoch):
            losses = []
            for x, y in self.train_loader:
                optimizer.zero_grad()
                loss = loss_fn(self.model(x.to(device)), y.to(device))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            self.train_loss.append(sum(losses) / len(losses))

    def post_train(self) -> None:
        self.turns += 1
        self.track("turns", self.turns)


if __name__ == "__main__":
    easyfl_ext.register_client(SmoothingClient)
    print(easyfl_ext.run(easyfl_ext.load_config(CONFIG, sys.argv[1:])).describe())

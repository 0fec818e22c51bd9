"""A client as EasyFL's users write theirs, for `--import`. It keeps state from turn to turn."""

import random
from typing import Any

import torch

import easyfl_ext
from easyfl_ext.client.base import BaseClient
from easyfl_ext.distributed.distributed import CPU


class OwnClient(BaseClient):
    def __init__(self, cid: str, conf: Any, train_data: Any, test_data: Any, device: Any, **options: Any) -> None:
        super().__init__(cid, conf, train_data, test_data, device, **options)
        self.turns = 0

    def train(self, conf: Any, device: Any = CPU) -> None:
        self.turns += 1
        loss_fn = self.load_loss_fn(conf)
        optimizer = torch.optim.SGD(self.model.parameters(), conf.optimizer.lr / self.turns, momentum=0.9)
        self.model.train()
        for x, y in self.train_data.loader(conf.batch_size, self.cid, shuffle=True):
            assert isinstance(x, torch.Tensor)
            optimizer.zero_grad()
            loss_fn(self.model(x + random.random() * torch.randn_like(x)), y).backward()
            optimizer.step()


easyfl_ext.register_client(OwnClient, name="own")

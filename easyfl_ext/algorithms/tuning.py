"""What FedBABU and Per-FedAvg share: a personal model that is tuned from the global one when it is asked for."""

from dataclasses import replace

import torch

from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.seeding import seeded
from easyfl_ext.training import Metrics, turn_scope
from easyfl_ext.weights import has_batch_norm

__all__ = ["fine_tune"]


def fine_tune(client: BaseClient, epochs: int = 1, steps: int | None = None, rate: float | None = None) -> None:
    """In `personalize`: train `client.model` on the client's training data, at `rate` or the unscheduled one.

    Nothing is logged. The draws follow from the seed and the client alone, so every split, and `client_model`, gets
    the same model. A client with too few samples to train on keeps the global one.

    Args:
        client: The client whose model is tuned.
        epochs: Passes over its training data.
        steps: A number of steps, in place of the epochs.
        rate: The learning rate.
    """
    conf, data, has_norm = client.conf, client.train_data, has_batch_norm(client.model)
    if not data.has_client(client.cid) or data.size(client.cid) <= has_norm:
        return
    address = conf.seed, client.cid, "tuning"
    scope = replace(turn_scope(), address=address, shuffles=0, metrics=Metrics(), avoid_lone_samples=has_norm)
    steady = Settings(conf.optimizer, lr_type="constant", lr=conf.optimizer.lr if rate is None else rate)
    client.conf = Settings(conf, local_steps=steps, optimizer=steady)
    with scope.entered(), seeded(*address), torch.enable_grad():
        client.loss_fn, optimizer = client.pretrain_setup(client.conf, client.device)
        client.run_epochs(optimizer, epochs, tag="train/personal_loss")
    client.conf = conf

"""Clients that lack tasks: how much of each they have, and `data.tasks_per_client`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, as_indexed
from easyfl_ext.datasets.samples import Samples
from easyfl_ext.errors import ConfigError
from easyfl_ext.seeding import numpy_generator, seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.labels import without_rows
from easyfl_ext.tasks.nested import Batch


def task_shares(samples: Samples, objective: Objective) -> dict[str, float]:
    """For each optional task, the share of the samples that have it."""
    counts = dict.fromkeys(objective.tasks_with_gaps, 0.0)
    with seeded("tasks") if samples.draws_random else nullcontext():
        for rows, batch in samples.scan(torch.arange(len(samples)), 256):
            for task in counts:
                counts[task] += objective.having(task, batch[1], len(rows))
    return {task: count / max(len(samples), 1) for task, count in counts.items()}


def deal_tasks(data: DataBundle, tasks: Sequence[str], each: int, seed: int) -> DataBundle:
    """The bundle in which each client has the targets of `each` tasks. The server's test set keeps them all."""
    tasks, clients = sorted(tasks), data.train.users
    if each * len(clients) < len(tasks):
        raise ConfigError(
            f"With data.tasks_per_client={each}, {len(clients):,} clients cannot hold all {len(tasks):,} tasks. "
            "Raise it, or name fewer in client.tasks."
        )
    held, numbers = _draw(len(clients), len(tasks), each, seed), {cid: place for place, cid in enumerate(clients)}

    def dealt(split: FederatedDataset | None) -> FederatedDataset | None:
        if split is None or not any(cid in numbers for cid in split.users):
            return split
        indexed = as_indexed(split, "data.tasks_per_client")
        owners = torch.tensor([*(numbers.get(cid, len(clients)) for cid in indexed.rows), len(clients)])[
            indexed.owners()
        ]
        indexed.pool = _DealtSamples(indexed.pool, owners, dict(zip(tasks, held.T, strict=True)))
        return indexed

    train = cast(FederatedDataset, dealt(data.train))
    return replace(data, train=train, val=dealt(data.val), client_test=dealt(data.client_test))


def _draw(clients: int, tasks: int, each: int, seed: int) -> Tensor:
    """Whether a client holds a task. Each run of a few clients shares out all the tasks. A last row is for no one."""
    a_run = math.ceil(tasks / each)
    orders = np.tile(np.arange(tasks), (math.ceil(clients / a_run), 1))
    orders = numpy_generator(seed, "tasks_per_client").permuted(orders, axis=1)
    chosen = torch.from_numpy(orders[:, np.arange(a_run * each) % tasks].reshape(-1, each)[:clients])
    held = torch.zeros(clients, tasks, dtype=torch.bool).scatter_(1, chosen, True)
    return torch.cat([held, held.new_ones(1, tasks)])


class _DealtSamples(Samples):
    """A pool without the targets that a row's owner does not hold. `held` says by task which owners do."""

    def __init__(self, base: Samples, owners: Tensor, held: Mapping[str, Tensor]) -> None:
        self.base, self.owners, self.held = base, owners, held
        self.draws_random, self.is_ragged = base.draws_random, base.is_ragged

    def __len__(self) -> int:
        return len(self.base)

    def fetch(self, rows: Tensor) -> Batch:
        x, y, *rest = cast("tuple[Any, ...]", self.base.fetch(rows))
        owners = self.owners[rows.cpu()]
        targets = dict(cast(Mapping[str, Tensor], y))
        for task in self.held.keys() & targets.keys():
            if not isinstance(targets[task], Tensor) or len(targets[task]) != len(rows):
                raise ConfigError(f"data.tasks_per_client needs a row for each sample, which '{task}' lacks. Unset it.")
            targets[task] = without_rows(targets[task], ~self.held[task][owners])
        return cast(Batch, (x, targets, *rest))

    def labels(self) -> Tensor | None:
        return self.base.labels()

    def labels_are_cheap(self) -> bool:
        return self.base.labels_are_cheap()

    def move_to(self, device: torch.device) -> Samples:
        base = self.base.move_to(device)
        return self if base is self.base else _DealtSamples(base, self.owners, self.held)

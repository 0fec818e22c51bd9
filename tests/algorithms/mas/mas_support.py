"""A tiny problem of three regression tasks, and MAS's steps in plain PyTorch."""

import copy
import itertools
import statistics

import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import FederatedTensorDataset
from easyfl_ext.algorithms.mas import Trainer
from easyfl_ext.config.settings import as_settings
from easyfl_ext.tasks import REGRESSION, Objective
from tests.plain_support import InOrder, batches
from tests.support import run, seeded_model

TASKS = ["a", "b", "c"]
SIZES = {"p": 8, "q": 14, "r": 22}
BATCH, RATE, MOMENTUM, DECAY = 4, 0.1, 0.9, 1e-4


class TaskNet(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        extra = [nn.BatchNorm1d(5), nn.Dropout(0.3)] if noisy else []
        self.encoder = nn.Sequential(nn.Linear(4, 5), *extra, nn.Tanh())
        self.decoders = nn.ModuleDict({task: nn.Linear(5, 2) for task in TASKS})
        if noisy:
            self.decoders["c"] = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.3), self.decoders["c"])

    def forward(self, x):
        features = self.encoder(x)
        return {task: decoder(features) for task, decoder in self.decoders.items()}


def task_data(sizes=SIZES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    data = {}
    for cid, size in sizes.items():
        x = torch.randn(size, 4, generator=generator)
        data[cid] = {"x": x, "y": {"a": x[:, :2].tanh(), "b": x[:, 2:] / 2, "c": x[:, :2] / 2 + 0.2}}
    return data


DATA, TEST_DATA = task_data(), task_data(seed=1)


def register_tasks(model=None, shuffled=False):
    model = seeded_model(TaskNet) if model is None else model
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset((FederatedTensorDataset if shuffled else InOrder)(DATA), InOrder(TEST_DATA))
    return model


def run_mas(settings=None):
    return run({"server.clients_per_round": len(SIZES), **(settings or {})}, algorithm="mas")


def make_trainer(model, loader, rate=RATE, decay=DECAY, **conf):
    settings = as_settings({"local_epoch": 1, "optimizer": {"lr_type": "constant"}, **conf})
    optimizer = torch.optim.SGD(model.parameters(), rate, MOMENTUM, weight_decay=decay)
    return Trainer("p", settings, loader, model, optimizer, Objective(dict.fromkeys(TASKS, REGRESSION)), "cpu")


def losses_of(model, x, y):
    return {task: functional.mse_loss(output, y[task]) for task, output in model(x).items()}


def plain_lookahead(model, x, y, rate=RATE, decay=DECAY):
    """(source, target) -> transference, from a copy of the model for each source. Every pass has one dropout mask."""
    scores = {}
    for source in model.decoders:
        ahead = copy.deepcopy(model)
        ahead.zero_grad()
        with torch.random.fork_rng():
            before = losses_of(ahead, x, y)
        before[source].backward()
        torch.optim.SGD(ahead.encoder.parameters(), rate, weight_decay=decay).step()
        with torch.random.fork_rng():
            after = losses_of(ahead, x, y)
        scores |= {(source, target): (1 - after[target].item() / before[target].item()) / rate for target in after}
    return scores


def plain_turn(model, cid, rate=RATE, epochs=1, every=None, batch_size=BATCH, weights=None):
    """A trained copy of the model, and its mean lookahead on every `every`-th batch."""
    model, measured = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(model.parameters(), rate, MOMENTUM, weight_decay=DECAY)
    for number, (x, y) in enumerate(list(batches(DATA[cid], batch_size)) * epochs):
        if every and number % every == 0:
            measured.append(plain_lookahead(model, x, y, rate))
        optimizer.zero_grad()
        sum((weights or {}).get(task, 1) * loss for task, loss in losses_of(model, x, y).items()).backward()
        optimizer.step()
    return model, mean_scores(measured)


def mean_scores(tables):
    return {pair: statistics.fmean(table[pair] for table in tables) for pair in (tables[0] if tables else ())}


def by_pair(table):
    return {(source, target): score for source, row in table.items() for target, score in row.items()}


def total_score(scores, groups):
    """A partition's score, from (source, target) -> transference."""
    tasks, total = [task for group in groups for task in group], 0.0
    for group in groups:
        for task in group:
            if len(group) > 1:
                total += statistics.fmean(scores[other, task] for other in group if other != task)
            elif len(tasks) > 1:
                pairs = [pair for pair in itertools.permutations(tasks, 2) if task in pair]
                total += statistics.fmean(scores[pair] for pair in pairs)
    return total


def partitions(tasks):
    if not tasks:
        yield []
        return
    for rest in partitions(tasks[1:]):
        yield [[tasks[0]], *rest]
        for place, group in enumerate(rest):
            yield [[tasks[0], *group], *rest[:place], *rest[place + 1 :]]


def brute_force(scores, tasks, splits):
    candidates = [groups for groups in partitions(tasks) if len(groups) == splits]
    return sorted(max(candidates, key=lambda groups: total_score(scores, groups)))

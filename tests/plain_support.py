"""What lets a run be compared with a plain PyTorch loop: fixed batches, fixed cohorts, and weights as dicts."""

import copy

import torch

import easyfl_ext
from easyfl_ext import BaseServer, FederatedTensorDataset, registry


class InOrder(FederatedTensorDataset):
    """Never shuffles, so a plain loop can cut the same batches."""

    def loader(self, batch_size, client_id=None, shuffle=True, seed=0, **options):
        return super().loader(batch_size, client_id, False, seed, **options)


def batches(data, size):
    x, y = data["x"], data["y"]
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        yield x[rows], {task: target[rows] for task, target in y.items()} if isinstance(y, dict) else y[rows]


def server_of(algorithm):
    return registry.algorithms[algorithm].server or BaseServer


def fix_cohorts(algorithm, cohorts):
    """Have the algorithm's server take the clients `cohorts[r]` in round r."""

    class Scheduled(server_of(algorithm)):
        def selection(self, clients, clients_per_round):
            return [client for client in clients if client.cid in cohorts[self._current_round]]

    easyfl_ext.register_server(Scheduled)


def state(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def with_state(model, values):
    copied = copy.deepcopy(model)
    copied.load_state_dict(values)
    return copied


def mean(states, weights):
    """The weighted mean of `states`, in each entry's own type."""
    averaged = {}
    for name, first in states[0].items():
        total = sum(weight * values[name].double() for values, weight in zip(states, weights, strict=True))
        value = total / sum(weights)
        averaged[name] = (value if first.is_floating_point() else value.round()).to(first.dtype)
    return averaged


def zeros(model):
    return {name: torch.zeros_like(value) for name, value in model.named_parameters()}

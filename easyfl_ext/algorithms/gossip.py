"""Gossip: each client trains a model of its own, and then averages it with its neighbours' by Metropolis weights.

The server only stands in for the network. The global model is the plain mean of the clients' models.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.config import option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server import BaseServer, Group
from easyfl_ext.weights import Weights, difference, moved


@dataclass
class GossipOptions:
    graph: str = option("ring", choices=("ring", "complete", "random"))
    #: A client's mean number of neighbours in a random graph.
    degree: float = option(4.0, above=0)


class GossipServer(BaseServer):
    needs = (Need.FIXED_ARCHITECTURE, Need.PEERS)
    self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.models: dict[str, Weights] = {}
        #: What a client starts from at its first turn, since the mean never reaches one.
        self.initial: Weights = {}

    def weights_for_client(self, cid: str) -> Weights:
        return self.models.get(cid, self.initial)

    def graph(self, count: int) -> Tensor:
        """Whether two of the round's clients, in the order of their ids, are neighbours. It is symmetric."""
        options, edges = self.conf.gossip, torch.ones(count, count, dtype=torch.bool)
        if options.graph == "ring":
            edges = torch.eye(count, dtype=torch.bool).roll(1, 1)
            edges = edges | edges.T
        elif options.graph == "random":
            draws = numpy_generator(self.conf.seed, self._current_round, "gossip").random((count, count))
            edges = torch.from_numpy(draws * (count - 1) < options.degree)
        return edges.triu(1) | edges.triu(1).T

    def combine_groups(self, groups: Mapping[str, Group], start: Weights) -> Weights:
        self.initial = self.initial or {name: start[name].clone() for name in self.sent_names()}
        edges = self.graph(len(groups))
        degrees = edges.sum(1)
        mixing = edges / (1 + torch.maximum(degrees[:, None], degrees)).double()
        mixing += torch.diag(1 - mixing.sum(1))
        before = [self.weights_for_client(cid) for cid in groups]
        trained = [old | moved(old, group.update) for old, group in zip(before, groups.values(), strict=True)]
        self.models.update({cid: {} for cid in groups})
        mean = {}
        for name, old in self.initial.items():
            # As distances from the initial tensor, so that one which nobody has changed stays bit for bit.
            offsets = torch.stack([difference(model[name], old) for model in trained])
            for cid, offset in zip(groups, torch.tensordot(mixing.to(offsets), offsets, 1), strict=True):
                self.models[cid].update(moved(self.initial, {name: offset}))
            mean[name] = torch.stack([difference(model[name], old) for model in self.models.values()]).mean(0)
        # A model crosses each edge both ways. Like any transfer it counts once, and nothing comes from a server.
        self.track("bytes/up", int(degrees.sum()) * sum(tensor.nbytes for tensor in self.initial.values()))
        self.track("bytes/down", 0)
        return moved(self.initial, mean)


register_algorithm("gossip", server=GossipServer, options=GossipOptions, defaults={"server": {"client_share": 1.0}})

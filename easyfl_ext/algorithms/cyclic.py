"""Cyclic weight transfer (Chang et al., 2018): one model goes from client to client, and a round is one visit."""

from collections.abc import Sequence

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer, ClientHandle


class CyclicServer(BaseServer):
    needs = (Need.SINGLE_ARRIVALS,)
    on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        conf.server.clients_per_round = 1

    def selection(self, clients: Sequence[ClientHandle], clients_per_round: int) -> Sequence[ClientHandle] | None:
        # A clock's over-selection asks for spare clients, which are the next in line.
        places = range(self._current_round, self._current_round + min(clients_per_round, len(clients)))
        return super().selection([clients[place % len(clients)] for place in places], clients_per_round)


register_algorithm("cyclic", server=CyclicServer, defaults={"server": {"clients_per_round": 1}})

"""Power-of-Choice (Cho et al., 2020, arXiv 2010.01243): of some candidates, those with the highest loss train.

It is a server mixin for any algorithm, `server.mixins=[powerofchoice]`. As an algorithm, it stands in front of FedAvg.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.config import option
from easyfl_ext.datasets import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server import BaseServer, ClientHandle


@dataclass
class PowerOfChoiceOptions:
    #: How many clients are asked for their loss in a round. By default twice as many as train.
    candidates: int | None = option(None, at_least=1)


class PowerOfChoiceServer(BaseServer):
    needs = (Need.QUESTIONS,)
    on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        clients = conf.data.num_of_clients or 0
        check_fits(clients * ID_BYTES, f"Drawing {clients:,} clients by their sizes", "Lower data.num_of_clients.")
        if (conf.powerofchoice.candidates or conf.server.clients_per_round) < conf.server.clients_per_round:
            raise ConfigError(
                f"powerofchoice.candidates must be at least server.clients_per_round, {conf.server.clients_per_round}."
            )

    def selection(self, clients: Sequence[ClientHandle], clients_per_round: int) -> Sequence[ClientHandle] | None:
        wanted = max(self.conf.powerofchoice.candidates or 2 * clients_per_round, clients_per_round)
        candidates = self.draw_by_size(clients, wanted)
        if len(candidates) > clients_per_round:
            answers = self.ask_clients("loss", candidates)
            losses = {cid: float(answer.get("loss", np.nan)) for cid, answer in answers.items()}
            # Who has no finite loss could not train either, and comes last.
            losses = {cid: loss for cid, loss in losses.items() if np.isfinite(loss)}
            candidates.sort(key=lambda client: -losses.get(client.cid, -np.inf))
        return super().selection(candidates[:clients_per_round], clients_per_round)

    def draw_by_size(self, clients: Sequence[ClientHandle], count: int) -> list[ClientHandle]:
        """Without replacement. A client without samples is never drawn."""
        sizes = np.array([self._federation.transport.size(client.cid, "train") for client in clients], dtype=float)
        places = np.flatnonzero(sizes)
        if self.conf.server.random_selection and count < len(places):
            generator = numpy_generator(self.conf.seed, self._current_round, "candidates")
            places = generator.choice(len(sizes), count, replace=False, p=sizes / sizes.sum())
        return [clients[place] for place in places[:count].tolist()]


register_algorithm("powerofchoice", server=PowerOfChoiceServer, options=PowerOfChoiceOptions)

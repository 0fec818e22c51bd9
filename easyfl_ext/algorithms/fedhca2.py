"""FedHCA² (Lu et al., 2024, arXiv 2311.13250): each client has its own model, and learns how much to take from others.

Encoders share a step that goes against no client, and decoders share theirs by cross attention. The global model,
which a client gets at its first turn, is the mean of the round's new models.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.config import option
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer, Group
from easyfl_ext.tasks import SINGLE, decoder_paths
from easyfl_ext.weights import Weights, difference, from_vector, moved, to_vector

#: Of the SGD that learns the shares, as the authors set it.
MOMENTUM, WEIGHT_DECAY = 0.9, 1e-4
ENCODER = ""


@dataclass
class FedHCA2Options:
    c: float = option(0.4, at_least=0, below=1)
    alpha: float = option(0.1, at_least=0, at_most=1)
    beta: float = option(0.1, at_least=0, at_most=1)
    lr: float = option(0.01, at_least=0)


class FedHCA2Server(BaseServer):
    needs = (Need.FIXED_ARCHITECTURE,)
    self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.models: dict[str, Weights] = {}
        #: By client, and then for `ENCODER` and each layer of its decoders: what the others last offered it,
        self.offers: dict[str, dict[str, Weights]] = {}
        #: and the share of that which it takes, alpha or beta, with the share's velocity.
        self.shares: dict[str, dict[str, list[float]]] = {}

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        if max(len(conf.client.tasks), len(conf.client.task_str)) > 1 and not decoder_paths(model):
            raise ConfigError("FedHCA² must tell the tasks' decoders apart. Keep them in model.decoders, a ModuleDict.")

    def weights_for_client(self, cid: str) -> Weights:
        return self.models.get(cid, {})

    def combine_groups(self, groups: Mapping[str, Group], start: Weights) -> Weights:
        paths, parameters = decoder_paths(self._model) or {SINGLE: "head."}, self.global_parameters()
        task_of = {name: task for name in start for task, path in paths.items() if name.startswith(path)}
        tasks = {cid: frozenset(self.client_tasks(cid)) for cid in groups}
        changes = {
            cid: {name: change for name, change in group.update.items() if task_of.get(name) in {None, *tasks[cid]}}
            for cid, group in groups.items()
        }
        for cid in groups:
            self._learn_shares(cid, changes[cid])
            self.offers[cid] = {}
        if encoder := [name for name in parameters if name not in task_of]:
            self._share_encoders(changes, encoder, tasks)
        places = {name: name.removeprefix(paths[task_of[name]]) for name in parameters if name in task_of}
        self._share_decoders(changes, places)
        offsets = {}
        for cid, change in changes.items():
            for part, offer in self.offers[cid].items():
                first = self.conf.fedhca2.alpha if part == ENCODER else self.conf.fedhca2.beta
                share = self.shares.setdefault(cid, {}).setdefault(part, [first, 0.0])[0]
                change.update({name: change[name] + share * step for name, step in offer.items()})
            self.models[cid] = model = moved(start | self.models.get(cid, {}), change)
            offset = {name: difference(value, start[name], change[name].dtype) for name, value in model.items()}
            offsets[cid] = replace(groups[cid], update=offset)
        return super().combine_groups(offsets, start)

    def _learn_shares(self, cid: str, change: Weights) -> None:
        """Minus the client's change stands for its loss's gradient at the model that it was sent."""
        for part, offer in self.offers.get(cid, {}).items():
            share, velocity = self.shares[cid][part]
            gradient = -sum(float((change[name] * step).sum()) for name, step in offer.items())
            velocity = MOMENTUM * velocity + gradient + WEIGHT_DECAY * share
            self.shares[cid][part] = [min(max(share - self.conf.fedhca2.lr * velocity, 0.0), 1.0), velocity]

    def _share_encoders(self, changes: dict[str, Weights], names: list[str], tasks: dict[str, frozenset[str]]) -> None:
        """Offers all the same step, and gives clients with the same tasks their mean change."""
        encoders = [{name: change[name] for name in names} for change in changes.values()]
        rows = torch.stack(list(map(to_vector, encoders)))
        offer = from_vector(_conflict_averse(rows, self.conf.fedhca2.c), encoders[0])
        means = {held: rows[[tasks[cid] == held for cid in changes]].mean(0) for held in set(tasks.values())}
        for cid, change in changes.items():
            self.offers[cid][ENCODER] = offer
            change.update(from_vector(means[tasks[cid]], encoders[0]))

    def _share_decoders(self, changes: dict[str, Weights], places: dict[str, str]) -> None:
        """Each tensor attends to those of its shape at its place in any client's decoders."""
        alike: dict[object, list[tuple[str, str]]] = {}
        for cid, change in changes.items():
            for name in filter(places.__contains__, change):
                alike.setdefault((places[name], change[name].shape), []).append((cid, name))
        for members in alike.values():
            rows = torch.stack([changes[cid][name].flatten() for cid, name in members])
            attended = (rows @ rows.T / rows.shape[1] ** 0.5).softmax(1) @ rows
            for (cid, name), row in zip(members, attended, strict=True):
                self.offers[cid].setdefault(name.rpartition(".")[0], {})[name] = row.view_as(changes[cid][name])


def _conflict_averse(rows: Tensor, c: float) -> Tensor:
    """Of the steps within `c` times its length of the rows' mean, the best for the row that it serves worst."""
    from scipy.optimize import minimize

    mean = rows.mean(0)
    if not (c and mean.any()):
        return mean
    # In units of the mean's length, so that the solver's tolerance suits updates of any size.
    scaled = rows.double() / mean.double().norm()
    gram, even = (scaled @ scaled.T).numpy(), np.full(len(rows), 1 / len(rows))

    def cost(w: np.ndarray) -> tuple[float, np.ndarray]:
        length = np.sqrt(max(w @ gram @ w, 1e-12))
        return w @ gram @ even + c * length, gram @ (even + c * w / length)

    simplex = {"bounds": [(0, 1)] * len(rows), "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
    worst = torch.from_numpy(minimize(cost, even, jac=True, tol=1e-12, **simplex).x) @ scaled
    return (mean + c * mean.norm() * (worst / worst.norm().clamp(min=1e-6)).to(mean)) / (1 + c**2)


register_algorithm("fedhca2", server=FedHCA2Server, options=FedHCA2Options)

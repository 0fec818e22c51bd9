"""IFCA (Ghosh et al., 2020, arXiv 2006.04088): of several global models, each client trains the one that fits it best.

The run's global model is the one that has been chosen most often. The others are in the broadcast.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.client import BaseClient
from easyfl_ext.config import option
from easyfl_ext.datasets import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer, Group
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, load_weights, moved, snapshot

logger = logging.getLogger(__name__)


@dataclass
class IFCAOptions:
    clusters: int = option(2, at_least=1)


class IFCAClient(BaseClient):
    transient = ("cluster",)
    personalizes_from_run = self_contained = True
    #: The model that this turn has chosen.
    cluster = ""

    def pre_train(self) -> None:
        # First, so that whatever else the client does starts from the chosen model.
        self.choose_cluster()
        super().pre_train()
        self.aggregation_weight = 1.0

    def personalize(self) -> None:
        self.choose_cluster()
        super().personalize()

    def answer_question(self, question: str) -> Tree:
        self.choose_cluster()
        return super().answer_question(question)

    def choose_cluster(self) -> None:
        if self.cluster:
            return
        if "main_cluster" not in self.received:
            raise ConfigError("IFCA's client chooses among the models of IFCA's server. Set algorithm=ifca.")
        main, others = self.received["main_cluster"], self.received["other_clusters"]
        models, losses = {main: snapshot(self.model, next(iter(others.values()), ())), **others}, {}
        for cluster in sorted(models, key=int) if others and self.train_data.size(self.cid) else ():
            load_weights(self.model, models[cluster])
            losses[cluster] = loss if math.isfinite(loss := self.training_loss()) else math.inf
        self.cluster = min(losses, key=losses.__getitem__, default=main)
        self.join_group(self.cluster, models[self.cluster] or None)


class IFCAServer(BaseServer):
    needs = (Need.SEVERAL_MODELS, Need.FIXED_ARCHITECTURE)
    on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        clusters, size = conf.ifca.clusters, sum(weight.nbytes + ID_BYTES for weight in model.state_dict().values())
        check_fits(clusters * size, f"{clusters:,} models", "Lower ifca.clusters.")

    def pre_run(self) -> None:
        super().pre_run()
        if not issubclass(self._federation.client_class, IFCAClient):
            raise ConfigError("Only IFCA's client chooses among this server's models. Add ifca to client.mixins.")
        clusters = [str(number) for number in range(self.conf.ifca.clusters)]
        first, trained = snapshot(self._model, self.sent_names()), self.global_parameters()
        others = {
            cluster: {name: _shuffled(own) if name in trained else own.clone() for name, own in first.items()}
            for cluster in clusters[1:]
        }
        self.broadcast.update(main_cluster="0", other_clusters=others)
        self.summary["turns_by_cluster"] = dict.fromkeys(clusters, 0)

    def combine_groups(self, groups: Mapping[str, Group], start: Weights) -> Weights:
        turns, main = self.summary["turns_by_cluster"], self.broadcast["main_cluster"]
        models = {main: {name: start[name].clone() for name in self.sent_names()}, **self.broadcast["other_clusters"]}
        if unknown := sorted(groups.keys() - models.keys()):
            logger.warning("Uploads for the clusters %s, which the server does not have, are dropped.", unknown)
            groups = {cluster: group for cluster, group in groups.items() if cluster in models}
        for cluster, group in groups.items():
            new = moved(models[cluster], group.update)
            models[cluster] = {name: new.get(name, old).to(old.dtype) for name, old in models[cluster].items()}
            turns[cluster] += group.clients
        self.track("ifca/clusters_chosen", len(groups))
        main = max(turns, key=turns.__getitem__)
        mean = models.pop(main)
        self.broadcast.update(main_cluster=main, other_clusters=models)
        return mean


def _shuffled(weight: Tensor) -> Tensor:
    """Another draw from the same initialisation, whatever that was: each unit gets its inputs' weights in new order."""
    if weight.ndim < 2:
        return weight.clone()
    rows = weight.flatten(1)
    return rows.gather(1, torch.rand(rows.shape).argsort(1).to(rows.device)).view_as(weight)


register_algorithm("ifca", client=IFCAClient, server=IFCAServer, options=IFCAOptions)

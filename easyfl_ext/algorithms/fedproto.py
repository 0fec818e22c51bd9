"""FedProto (Tan et al., 2022, arXiv 2105.00243): clients keep their models, and share each class's mean feature."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.algorithms.heads import require_classes, uncompiled
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.training import staged, turn_scope
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights

#: How far below the nearest prototype's score that of a class lies which the client does not have.
ABSENT = 30.0


@dataclass
class FedProtoOptions:
    lam: float = option(1.0, at_least=0)
    #: A client predicts the nearest prototype among its own classes, or by the head that it has trained.
    predict: str = option("prototype", choices=("prototype", "head"))
    #: The model's last layer, whose input is the feature.
    head: str = "head"


class FedProtoClient(BaseClient):
    needs = (Need.EXTRAS, Need.NO_UPDATES, Need.FIXED_ARCHITECTURE)
    transient = ("anchors", "totals", "last_totals")
    needed_hooks = ("compute_loss", "run_epochs")
    replayable = standard_steps = personalizes_from_run = self_contained = True
    #: Its loss adds to the forward pass of the next `compute_loss`, whose graph must therefore still be there.
    reads_features = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The classes that this client has trained on. As keys of prototypes, they are text.
        self.classes: list[str] = []
        # Each has a row for each class: a prototype and a 1, or the summed features and their number.
        self.anchors = self.totals = self.last_totals = torch.empty(0, 1)

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        return [*super().local_keys(model, conf), *model.state_dict()]

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        head = dict(model.named_modules()).get(conf.fedproto.head)
        if not isinstance(head, nn.Linear) or head.bias is None:
            raise ConfigError(
                f"FedProto's features are the inputs of the last layer, but '{conf.fedproto.head}' is no nn.Linear "
                "with a bias. Name the model's last layer in fedproto.head."
            )

    def pre_train(self) -> None:
        super().pre_train()
        head = self.last_layer()
        blank = torch.zeros(head.out_features, head.in_features + 1, device=self.device)
        self.anchors, self.totals = staged("fedproto", [blank, blank])
        for label, prototype in self.received.get("prototypes", {}).items():
            self.anchors[int(label), :-1], self.anchors[int(label), -1] = prototype, 1

    def compute_loss(self, batch: Batch) -> Tensor:
        if not len(self.anchors):  # A mixin tunes a personal model, outside any training turn.
            return super().compute_loss(batch)
        seen: list[Tensor] = []
        hook = self.last_layer().register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
        with hook, uncompiled(self.model):
            loss = super().compute_loss(batch)
        if not seen or seen[0].ndim != 2:
            raise ConfigError("The layer in fedproto.head must be called with one feature vector for each sample.")
        features, labels = seen[0].float(), cast(Tensor, batch[1]).reshape(-1, 1)
        with torch.autocast(features.device.type, enabled=False):
            is_of = (labels == torch.arange(len(self.anchors), device=labels.device)).float()
            self.totals.addmm_(is_of.T, nn.functional.pad(features.detach(), (0, 1), value=1))
            anchors = is_of @ self.anchors
        return loss + self.conf.fedproto.lam * (anchors[:, -1:] * (features - anchors[:, :-1]).square()).mean()

    def _finish_epoch(self) -> None:
        super()._finish_epoch()
        self.last_totals = self.totals.clone()
        self.totals.zero_()

    def post_train(self) -> None:
        super().post_train()
        totals, least = enumerate(self.last_totals.cpu()), turn_scope().min_count
        own = {str(label): row[:-1] / row[-1] for label, row in totals if row[-1] >= least}
        self.extras.update(prototypes=own, holders={label: torch.tensor(1, dtype=torch.uint8) for label in own})
        self.classes = sorted({*self.classes, *own})

    @torch.no_grad()
    def personalize(self) -> None:
        """The head comes to score class c by |f|^2 - |f - P_c|^2, which is linear in the feature f."""
        super().personalize()
        known, head = self.received.get("prototypes", {}), self.last_layer()
        own = {int(label): known[label].to(head.weight) for label in self.classes if label in known}
        if self.conf.fedproto.predict == "head" or not own:
            return
        prototypes = torch.stack(list(own.values()))
        weights, biases = 2 * prototypes, -prototypes.square().sum(1)
        # The mean of the scores never exceeds the best of them.
        head.weight[:], head.bias[:] = weights.mean(0), biases.mean() - ABSENT
        head.weight[list(own)], head.bias[list(own)] = weights, biases

    def last_layer(self) -> nn.Linear:
        return cast(nn.Linear, self.model.get_submodule(self.conf.fedproto.head))


class FedProtoServer(BaseServer):
    on_device = self_contained = True

    @classmethod
    def check_batch(cls, model: nn.Module, x: object, conf: DictConfig) -> None:
        super().check_batch(model, x, conf)
        require_classes("FedProto has a prototype for each class")

    def pre_run(self) -> None:
        super().pre_run()
        if not issubclass(self._federation.client_class, FedProtoClient):
            raise ConfigError("Only FedProto's client sends this server prototypes. Add fedproto to client.mixins.")

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        """A class that none of the round's clients has keeps its prototype."""
        known = self.broadcast.setdefault("prototypes", {})
        head = cast(nn.Linear, self._model.get_submodule(self.conf.fedproto.head))
        totals, holders = extras.get("prototypes", {}), extras.get("holders", {})
        # A real site may send anything, and what is broadcast must fit every client's head.
        for label in totals:
            is_class = label in map(str, range(head.out_features))
            if is_class and holders.get(label, 0) > 0 and totals[label].shape == (head.in_features,):
                known[label] = totals[label] / holders[label]
        super().apply_update(mean, extras)


register_algorithm("fedproto", client=FedProtoClient, server=FedProtoServer, options=FedProtoOptions)

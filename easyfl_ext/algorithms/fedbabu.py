"""FedBABU (Oh et al., 2022, arXiv 2106.06042): the body trains under one frozen head, and clients then tune both."""

from dataclasses import dataclass

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.algorithms.heads import head_keys
from easyfl_ext.algorithms.tuning import fine_tune
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.training import trainable
from easyfl_ext.weights import Weights, named_tensors


@dataclass
class FedBabuOptions:
    head: list[str] | None = None
    personal_epoch: int = option(5, at_least=0)
    personal_lr: float | None = option(None, at_least=0)


class FedBabuClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    personalizes_from_run = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        if cls.step_kind is not BaseClient.step_kind:
            raise ConfigError(
                f"FedBABU tunes by plain steps, and {cls.__name__} has several kinds. Change client.mixins."
            )
        if any(own.requires_grad for own in _head(model, conf.fedbabu.head).values()):
            raise ConfigError("FedBABU's server is what freezes the head. Add fedbabu to server.mixins.")

    def personalize(self) -> None:
        super().personalize()
        options = self.conf.fedbabu
        for parameter in _head(self.model, options.head).values():
            parameter.requires_grad_(True)
        fine_tune(self, options.personal_epoch, rate=options.personal_lr)


class FedBabuServer(BaseServer):
    on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        """The config gets the names of what is frozen here, so that tuning thaws nothing that the user froze."""
        head = {name: own for name, own in _head(model, conf.fedbabu.head).items() if own.requires_grad}
        for parameter in head.values():
            parameter.requires_grad_(False)
        if not head or not trainable(model):
            raise ConfigError("FedBABU needs a trainable head and a trainable body. Name the head in fedbabu.head.")
        conf.fedbabu.head = list(head)
        super().check_setup(model, conf)


def _head(model: nn.Module, names: list[str] | None) -> Weights:
    tensors, parameters = named_tensors(model), set(map(id, model.parameters()))
    keys = head_keys(model, names, "fedbabu", "head")
    return {key: tensors[key] for key in keys if id(tensors.get(key)) in parameters}


register_algorithm("fedbabu", client=FedBabuClient, server=FedBabuServer, options=FedBabuOptions)

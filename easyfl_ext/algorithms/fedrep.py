"""FedRep (Collins et al., 2021, arXiv 2102.07078): each client fits its own head, then the shared body."""

from dataclasses import dataclass

import torch
from torch import nn

from easyfl_ext.algorithms.heads import head_keys
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training.rates import round_factor
from easyfl_ext.types import CPU, Device


@dataclass
class FedRepOptions:
    """What is left unset follows the `client` section."""

    local_param: list[str] | None = None
    epoch_linear: int = option(1, at_least=0)
    epoch_feature: int | None = option(None, at_least=0)
    lr_linear: float | None = option(None, at_least=0)
    lr_feature: float | None = option(None, at_least=0)
    weight_decay: float | None = option(None, at_least=0)


class FedRepClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    standard_steps = self_contained = True
    unused_hooks = ("pretrain_setup", "load_optimizer", "scheduled_rate")

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        return [*super().local_keys(model, conf), *head_keys(model, conf.fedrep.local_param, "fedrep")]

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        if conf.optimizer.type != "SGD" or conf.optimizer.lr_type == "custom" or conf.optimizer.args:
            raise ConfigError(
                "FedRep takes plain SGD at its own two rates: client.optimizer must be SGD, without args or the "
                "custom schedule."
            )

    @classmethod
    def run_epochs_calls(cls, conf: Settings) -> list[int]:
        return [conf.fedrep.epoch_linear, _body_epochs(conf)]

    def train(self, conf: Settings, device: Device = CPU) -> None:
        options = conf.fedrep
        self.model.train()
        self.train_loader = self.load_loader(conf)
        if self.loss_fn is None:
            self.loss_fn = self.load_loss_fn(conf)
        tensors = self.model.state_dict(keep_vars=True)
        in_head = {id(tensors[key]) for key in self.local_keys(self.model, conf)}
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        head = [parameter for parameter in trainable if id(parameter) in in_head]
        body = [parameter for parameter in trainable if id(parameter) not in in_head]
        losses = self._fit(head, body, options.epoch_linear, options.lr_linear)
        self.train_loss = losses + self._fit(body, head, _body_epochs(conf), options.lr_feature)

    def _fit(
        self, moving: list[nn.Parameter], frozen: list[nn.Parameter], epochs: int, rate: float | None
    ) -> list[float]:
        if not moving or not epochs:
            return []
        defaults, decay = self.conf.optimizer, self.conf.fedrep.weight_decay
        rate = (defaults.lr if rate is None else rate) * round_factor(self.conf)
        optimizer = torch.optim.SGD(moving, rate, weight_decay=defaults.weight_decay if decay is None else decay)
        for parameter in frozen:
            parameter.requires_grad_(False)
        losses = self.run_epochs(optimizer, epochs, self.penalty())
        for parameter in frozen:
            parameter.requires_grad_(True)
        return losses


def _body_epochs(conf: Settings) -> int:
    return conf.local_epoch if conf.fedrep.epoch_feature is None else conf.fedrep.epoch_feature


# Without momentum, the usual rate of 0.01 is slow.
register_algorithm(
    "fedrep", client=FedRepClient, options=FedRepOptions, defaults={"client": {"optimizer": {"lr": 0.05}}}
)

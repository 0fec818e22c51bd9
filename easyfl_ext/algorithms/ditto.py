"""Ditto (Li et al., 2021, arXiv 2012.04221): beside FedAvg, each client trains v_k on L + lam / 2 * |v_k - w|^2."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from easyfl_ext.algorithms.checks import refuse_sample_privacy
from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import Settings, option
from easyfl_ext.registry import register_algorithm
from easyfl_ext.types import CPU, Device
from easyfl_ext.weights import Weights, changing_names, load_weights, snapshot


@dataclass
class DittoOptions:
    lam: float = option(0.1, at_least=0)
    personal_epoch: int | None = option(None, at_least=1)


class DittoClient(BaseClient):
    """A personal model starts from the global one of the client's first turn."""

    standard_steps = self_contained = True
    needed_hooks = ("run_epochs",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.personal_weights: Weights = {}

    @classmethod
    def run_epochs_calls(cls, conf: Settings) -> list[int]:
        return [*super().run_epochs_calls(conf), conf.ditto.personal_epoch or conf.local_epoch]

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        if cls.personalizes_from_run:
            refuse_sample_privacy(conf, "Ditto calls personalize in a training turn, where a mixin's reads the data")

    def personalize(self) -> None:
        super().personalize()
        load_weights(self.model, self.personal_weights)

    def train(self, conf: Settings, device: Device = CPU) -> None:
        super().train(conf, device)
        upload, steps, self.model = self.model, self.steps_taken, self.downloaded_model().train()
        self.personalize()
        epochs = conf.ditto.personal_epoch or conf.local_epoch
        self.run_epochs(self.load_optimizer(conf), epochs, Penalty(proximal=conf.ditto.lam), tag="train/personal_loss")
        self.personal_weights = snapshot(self.model, changing_names(self.model, self._global_weights()))
        self.require_finite(own for own in self.model.parameters() if own.requires_grad)
        # Mixins such as SCAFFOLD read the upload's steps.
        self.model, self.steps_taken = upload, steps


register_algorithm("ditto", client=DittoClient, options=DittoOptions)

"""APFL (Deng et al., 2020, arXiv 2003.13461): beside FedAvg, a client trains v so that a v + (1 - a) w_k fits it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.algorithms.checks import require_dense_steps, require_one_phase, require_one_repeater
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training import (
    Passes,
    gradients_of,
    parameters_at,
    sample_count,
    trainable,
    turn_scope,
    with_gradients,
)
from easyfl_ext.weights import Weights, changing_names, load_weights, snapshot


@dataclass
class ApflOptions:
    alpha: float = option(0.5, at_least=0, at_most=1)
    adaptive: bool = False


class ApflClient(BaseClient):
    """One optimiser steps w_k, v and, if it adapts, a. v starts from the global model of the client's first turn."""

    needs = (Need.FIXED_ARCHITECTURE,)
    transient = ("own_model",)
    needed_hooks = ("run_epochs", "load_optimizer")
    replayable = standard_steps = repeats_loss = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # v, with the buffers of the mixed model.
        self.own_weights: Weights = {}
        self.mixed_weights: Weights = {}
        self.learnt_share: Tensor | None = None
        self.own_model: nn.Module | None = None

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_dense_steps(conf, "APFL")
        require_one_repeater(cls)
        require_one_phase(cls, conf, "APFL")

    def personalize(self) -> None:
        super().personalize()
        load_weights(self.model, self.own_weights | self.mixed_weights)

    def pre_train(self) -> None:
        super().pre_train()
        self.own_model = self.downloaded_model().train()
        load_weights(self.own_model, self.own_weights)
        if self.conf.apfl.adaptive:
            share = self.conf.apfl.alpha if self.learnt_share is None else float(self.learnt_share)
            self.learnt_share = torch.tensor(share, device=self.device, requires_grad=True)
        else:
            self.learnt_share = None

    def load_optimizer(self, conf: Settings) -> Optimizer:
        optimizer = super().load_optimizer(conf)
        if self.own_model is not None:
            groups = optimizer.param_groups
            groups[0]["params"] += trainable(self.own_model)
            if conf.apfl.adaptive:
                groups.append(groups[0] | {"params": [self.learnt_share], "weight_decay": 0.0})
        return optimizer

    def compute_loss(self, batch: Batch) -> Tensor:
        passes = Passes()
        loss = super().compute_loss(batch)
        if self.own_model is None:
            return loss
        mixed, shared, self.model = self._mixed(self.own_model), self.model, self.own_model
        with parameters_at(mixed), passes.another():
            personal_loss = super().compute_loss(batch)
            found = gradients_of(personal_loss, list(mixed))
        self.model = shared
        turn_scope().metrics.add("train/personal_loss", personal_loss.detach(), sample_count(batch))
        # From the mixed weights, the chain rule leads on to v and a.
        return loss + with_gradients(torch.zeros_like(loss), {mixed[own]: part for own, part in found.items()})

    def pre_step(self) -> None:
        super().pre_step()
        if self.own_model is not None and self.conf.clip_grad:
            nn.utils.clip_grad_norm_(self.own_model.parameters(), self.conf.clip_grad)

    def post_step(self) -> None:
        super().post_step()
        if self.learnt_share is not None:
            self.learnt_share.data.clamp_(0, 1)

    def post_train(self) -> None:
        super().post_train()
        if (own := self.own_model) is None:
            return
        mixed = self._mixed(own)
        self.mixed_weights = {name: mixed[v].detach() for name, v in own.named_parameters() if v in mixed}
        self.own_weights, self.own_model = snapshot(own, changing_names(own, self._global_weights())), None
        self.require_finite(self.mixed_weights.values())
        if self.learnt_share is not None:
            self.learnt_share = self.learnt_share.detach()
            self.track("apfl/alpha", self.learnt_share)
        turn_scope().batches *= 2  # The simulated clock charges both passes.

    def _mixed(self, own: nn.Module) -> dict[Tensor, Tensor]:
        share = self.conf.apfl.alpha if self.learnt_share is None else self.learnt_share
        pairs = zip(own.parameters(), map(Tensor.detach, self.model.parameters()), strict=True)
        return {v: w + share * (v - w) for v, w in pairs if v.requires_grad}


register_algorithm("apfl", client=ApflClient, options=ApflOptions)

"""FedSAM (Qu et al., 2022, arXiv 2206.02618): a client steps from w_k along the gradient at w_k + rho g / |g|."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.checks import require_dense_steps, require_one_repeater
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training import Passes, gradients_of, parameters_at, trainable, turn_scope, with_gradients


@dataclass
class FedSamOptions:
    rho: float = option(0.1, at_least=0)


class FedSamClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    replayable = standard_steps = repeats_loss = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_dense_steps(conf, "FedSAM")
        require_one_repeater(cls)

    def compute_loss(self, batch: Batch) -> Tensor:
        passes, weights = Passes(), trainable(self.model)
        loss = super().compute_loss(batch)
        # A mixin in front, such as MOON, may build its term on this pass's features.
        ascent = gradients_of(loss, weights, retain_graph=type(self).compute_loss is not FedSamClient.compute_loss)
        with torch.no_grad():
            scale = self.conf.fedsam.rho / (nn.utils.get_total_norm(ascent.values()).float() + 1e-12)
            uphill = {weight: weight + scale * gradient for weight, gradient in ascent.items()}
        with parameters_at(uphill), passes.another(self.model):
            return with_gradients(loss, gradients_of(super().compute_loss(batch), weights))

    def post_train(self) -> None:
        super().post_train()
        turn_scope().batches *= 2  # The simulated clock charges both passes.


register_algorithm("fedsam", client=FedSamClient, options=FedSamOptions)

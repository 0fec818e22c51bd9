"""pFedMe (Dinh et al., 2020, arXiv 2006.08848): w_k follows the personal model x, which is held near it.

On each batch, x takes a few steps on L + lam / 2 * |x - w_k|^2, and w_k then one along lam (w_k - x).
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.checks import (
    require_dense_steps,
    require_one_phase,
    require_one_repeater,
)
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.training import (
    Passes,
    gradients_of,
    parameters_at,
    staged,
    trainable,
    turn_scope,
    with_gradients,
)
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, changing_names, load_weights, snapshot


@dataclass
class PFedMeOptions:
    lam: float = option(15.0, at_least=0)
    personal_steps: int = option(5, at_least=1)
    personal_lr: float = option(0.03, above=0)
    server_lr: float = option(1.0, above=0)


class PFedMeClient(BaseClient):
    """x starts each turn from the global model."""

    needs = (Need.CARRIED_BATCHES, Need.FIXED_ARCHITECTURE)
    transient = ("personal",)
    needed_hooks = ("run_epochs",)
    replayable = standard_steps = repeats_loss = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.personal_weights: Weights = {}
        # During a turn: x, by the model's parameter.
        self.personal: dict[Tensor, Tensor] = {}

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        require_dense_steps(conf, "pFedMe")
        require_one_repeater(cls)
        require_one_phase(cls, conf, "pFedMe")
        for other in cls.__mro__[: cls.__mro__.index(PFedMeClient)]:
            if vars(other).get("reads_features"):
                raise ConfigError(
                    f"{other.__name__} adds to a forward pass that pFedMe has used up. Put pfedme in front: make it "
                    "the mixin, and the other the algorithm."
                )
        if conf.pfedme.lam * conf.pfedme.personal_lr >= 2:
            raise ConfigError(
                f"pFedMe's personal steps would diverge. Set pfedme.personal_lr below {1 / conf.pfedme.lam:.3g}."
            )

    def personalize(self) -> None:
        super().personalize()
        load_weights(self.model, self.personal_weights)

    def pre_train(self) -> None:
        super().pre_train()
        weights = trainable(self.model)
        self.personal = dict(zip(weights, staged("pfedme", weights), strict=True))

    def compute_loss(self, batch: Batch) -> Tensor:
        if not self.personal:
            return super().compute_loss(batch)
        options, personal, passes, losses = self.conf.pfedme, self.personal, Passes(), []
        for step in range(options.personal_steps):
            with parameters_at(personal), passes.another(self.model) if step else nullcontext():
                losses.append(super().compute_loss(batch))
                found = gradients_of(losses[-1], list(personal))
            with torch.no_grad():
                for w, gradient in found.items():
                    personal[w].lerp_(w, options.personal_lr * options.lam).sub_(gradient, alpha=options.personal_lr)
        return with_gradients(losses[0], {w: options.lam * (w.detach() - personal[w]) for w in found})

    def post_train(self) -> None:
        super().post_train()
        with parameters_at(self.personal):
            self.personal_weights = snapshot(self.model, changing_names(self.model, self._global_weights()))
        self.personal = {}
        turn_scope().batches *= self.conf.pfedme.personal_steps  # The simulated clock charges every pass.


class PFedMeServer(BaseServer):
    on_device = self_contained = True

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        for name, weight in self.global_parameters().items():
            mean[name] = weight + self.conf.pfedme.server_lr * (mean[name] - weight)
        super().apply_update(mean, extras)


register_algorithm("pfedme", client=PFedMeClient, server=PFedMeServer, options=PFedMeOptions)

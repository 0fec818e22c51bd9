"""MOON (Li et al., 2021, arXiv 2103.16257): features are pulled to the global model's, and from the client's last."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.algorithms.heads import uncompiled
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.datasets import Batch
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.training import held_tensors
from easyfl_ext.weights import Weights, changing_names, load_weights, snapshot


@dataclass
class MoonOptions:
    mu: float = option(0.1, at_least=0)
    tau: float = option(0.5, above=0)


class MoonClient(BaseClient):
    needs = (Need.KEPT_WEIGHTS, Need.FIXED_ARCHITECTURE)
    transient = ("frozen_encoders",)
    replayable = standard_steps = self_contained = True
    #: Its loss adds to the forward pass of the next `compute_loss`, whose graph must therefore still be there.
    reads_features = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.previous_encoder: Weights = {}
        self.frozen_encoders: list[nn.Module] = []

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        super().check_setup(model, conf)
        for part in ("encoder", "head"):
            if not isinstance(getattr(model, part, None), nn.Module):
                raise ConfigError(
                    f"MOON compares features, but the model has no `{part}`. "
                    "Give it submodules `encoder` and `head`, with forward(x) = head(encoder(x))."
                )
        if isinstance(model.encoder, torch.jit.ScriptModule):
            raise ConfigError("MOON reads the encoder's output by a hook, which TorchScript lacks. Do not script it.")

    def pre_train(self) -> None:
        super().pre_train()
        if self.previous_encoder:
            self.frozen_encoders = [_encoder(self.downloaded_model()).eval() for _ in range(2)]
            load_weights(self.frozen_encoders[1], self.previous_encoder)

    def compute_loss(self, batch: Batch) -> Tensor:
        if not self.frozen_encoders:
            return super().compute_loss(batch)
        # The model's own forward runs, whatever it does around its encoder, and the hook sees what that is given.
        seen: list[Any] = []
        hook = _encoder(self.model).register_forward_hook(lambda _, *call: seen.extend(call), with_kwargs=True)
        with hook, uncompiled(self.model):
            loss = super().compute_loss(batch)
        inputs, keywords, output = seen[:3]
        with torch.no_grad():
            anchors = [_features(encoder(*inputs, **keywords)) for encoder in self.frozen_encoders]
        likeness = torch.stack([functional.cosine_similarity(_features(output), anchor) for anchor in anchors], dim=1)
        contrast = -functional.log_softmax(likeness.float() / self.conf.moon.tau, dim=1)[:, 0].mean()
        return loss + self.conf.moon.mu * contrast

    def post_train(self) -> None:
        super().post_train()
        encoder = _encoder(self.model)
        names = changing_names(self.model, self._global_weights(), encoder)
        self.previous_encoder, self.frozen_encoders = snapshot(encoder, names), []


def _features(output: object) -> Tensor:
    """Of an encoder that returns several things, as a recurrent one or a transformer does, the first."""
    return held_tensors(output)[0].flatten(1)


def _encoder(model: nn.Module) -> nn.Module:
    return cast(nn.Module, model.encoder)


register_algorithm("moon", client=MoonClient, options=MoonOptions)

"""FedEx-LoRA (Singhal et al., 2024, arXiv 2410.09432): W takes up what averaging the factors misses.

After the average, W += c (mean(B_k A_k) - mean(B) mean(A)), so that W + c B A is the mean of the clients' own.
"""

from collections import Counter

import torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.errors import ConfigError
from easyfl_ext.models.lora import NO_LORA, dense_layers
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer
from easyfl_ext.weights import named_tensors

NAME = "FedEx-LoRA"


class FedExLoraServer(BaseServer):
    needs = (Need.UNCLIPPED_UPLOADS, Need.SAME_VERSION)
    keep_uploads = on_device = self_contained = True

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        if not (layers := dense_layers(model, NAME)):
            raise ConfigError(f"{NAME} {NO_LORA}")
        uses = Counter(map(id, named_tensors(model).values()))
        for layer in layers:
            if layer.weight.requires_grad or uses[id(layer.weight)] > 1 or layer.weight.element_size() < 4:
                raise ConfigError(
                    f"{NAME} adds small changes to '{layer.name}', so that must be frozen, float32, and tied to no "
                    "other weight. Change its type, or leave it out of target_modules."
                )

    @torch.no_grad()
    def _add_residuals(self) -> None:
        cohort = self._uploads()
        shares = torch.tensor([cohort.weights[cid] for cid in cohort.models], dtype=torch.float64)
        if len(shares) < 2 or not shares.sum():
            return
        shares = (shares / shares.sum()).view(-1, 1, 1)
        for uploads in zip(*(dense_layers(model, NAME) for model in cohort.models.values()), strict=True):
            layer = uploads[0]
            a = torch.stack([own.a for own in uploads]).cpu().double()
            b = torch.stack([own.b for own in uploads]).cpu().double()
            # The residual is sum p_k (B_k - mean B)(A_k - A_0). Its first term is zero, which saves r columns.
            left = (layer.scale * shares * (b - (shares * b).sum(0)))[1:].transpose(0, 1).flatten(1).to(layer.weight)
            right = (a - a[0])[1:].flatten(0, 1).to(layer.weight)
            self.shift_frozen(layer.name, *((right.T, left.T) if layer.is_transposed else (left, right)))

    def aggregation(self) -> None:
        super().aggregation()
        self._add_residuals()


register_algorithm(
    "fedexlora", server=FedExLoraServer, defaults={"data.dataset": "text", "server.aggregation_strategy": "equal"}
)

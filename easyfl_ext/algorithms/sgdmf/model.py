"""The two tables, and the set that their rows are kept in."""

import math

import torch
from torch import Tensor, nn

from easyfl_ext.algorithms.sgdmf.dataset import ITEM, USER
from easyfl_ext.datasets import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.registry import register_model


@torch.no_grad()
def project(table: Tensor, highest: float) -> Tensor:
    """In place, negative entries to 0 and each row's norm down to sqrt(highest). So 0 <= u . v <= highest."""
    table.clamp_(min=0)
    table.div_((table.norm(dim=1, keepdim=True) / math.sqrt(highest)).clamp_(min=1))
    return table


@register_model(name="mf")
class MatrixFactorization(nn.Module):
    """A rating is the product of a user's row and an item's. The input is a batch of (user, item)."""

    def __init__(self, spec: DataSpec, factors: int = 10) -> None:
        super().__init__()
        if not {"users", "items", "highest"} <= spec.extra.keys():
            raise ConfigError("The model mf needs ratings. Set data.dataset=ratings.")
        if not isinstance(factors, int) or factors < 1:
            raise ConfigError(f"model_args.factors must be a whole number of at least 1, not {factors!r}.")
        self.embed_user = _table(spec.extra["users"], factors, spec.extra["highest"])
        self.embed_item = _table(spec.extra["items"], factors, spec.extra["highest"])

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.embed_user(pairs[:, USER]) * self.embed_item(pairs[:, ITEM])).sum(1)

    def table(self, column: int) -> Tensor:
        return (self.embed_user if column == USER else self.embed_item).weight


def _table(rows: int, factors: int, highest: float) -> nn.Embedding:
    # Every prediction starts near 3 of 5. The data's own mean would be a leak.
    start = math.sqrt(highest / 5) * (math.sqrt(3 / factors) + 0.05 * torch.randn(rows, factors))
    return nn.Embedding.from_pretrained(project(start, highest), freeze=False)

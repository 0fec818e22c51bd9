"""MaT-FL (Cai et al., CVPR Workshops 2023), as FMTL-Bench has it: clients with like encoders average them.

Decoders stay with their clients. The global encoder, which a client gets at its first turn, is the round's mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.algorithms.heads import head_keys
from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings, option
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer, Group
from easyfl_ext.weights import Weights, difference, moved, to_vector


@dataclass
class MaTFLOptions:
    clusters: int = option(2, at_least=1)
    local_param: list[str] | None = None


class MaTFLClient(BaseClient):
    needs = (Need.FIXED_ARCHITECTURE,)
    self_contained = True

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> list[str]:
        return [*super().local_keys(model, conf), *head_keys(model, conf.matfl.local_param, "matfl")]


class MaTFLServer(BaseServer):
    self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.encoders: dict[str, Weights] = {}

    def weights_for_client(self, cid: str) -> Weights:
        return self.encoders.get(cid, {})

    def combine_groups(self, groups: Mapping[str, Group], start: Weights) -> Weights:
        # Each client's trained encoder, as its distance from the global one.
        offsets = {}
        for cid, group in groups.items():
            trained = moved(start | self.encoders.get(cid, {}), group.update)
            offsets[cid] = {
                name: difference(value, start[name], group.update[name].dtype) for name, value in trained.items()
            }
        names = list(self.global_parameters())
        vectors = [to_vector({name: offset[name] for name in names}) for offset in offsets.values()] if names else []
        labels = _clusters(torch.stack(vectors), self.conf.matfl.clusters) if names else [0] * len(offsets)
        equal = {cid: Group(offset, weight=1.0, clients=1) for cid, offset in offsets.items()}
        for label in set(labels):
            members = [cid for cid, other in zip(equal, labels, strict=True) if other == label]
            mean = super().combine_groups({cid: equal[cid] for cid in members}, start)
            self.encoders.update(dict.fromkeys(members, mean))
        return super().combine_groups(equal, start)


def _clusters(vectors: Tensor, count: int) -> list[int]:
    """A label for each row, by average linkage on the cosine distances of the rows less their mean."""
    from scipy.cluster.hierarchy import cut_tree, linkage

    if len(vectors) <= count:
        return list(range(len(vectors)))
    directions = functional.normalize(vectors - vectors.mean(0)).double()
    rows, columns = torch.triu_indices(len(vectors), len(vectors), 1)
    distances = (1 - directions @ directions.T)[rows, columns].clamp(min=0)
    return cut_tree(linkage(distances.numpy(), "average"), count).ravel().tolist()


register_algorithm("matfl", client=MaTFLClient, server=MaTFLServer, options=MaTFLOptions)

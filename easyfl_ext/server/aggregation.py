"""Combines clients' updates. A mean streams; a median must hold them all."""

import math
from dataclasses import dataclass, field

import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.messages import Reply
from easyfl_ext.transforms import Transform, transforms_of
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, Weights

ROBUST_STRATEGIES = ("median", "trimmed_mean")
Names = tuple[str, ...]


@dataclass(frozen=True)
class Rule:
    """`server.aggregation_strategy`, with its settings."""

    strategy: str = "FedAvg"
    trim_ratio: float = 0.2
    #: What each update goes through first.
    transforms: tuple[Transform, ...] = ()

    @classmethod
    def of(cls, conf: DictConfig) -> "Rule":
        return cls(conf.server.aggregation_strategy, conf.server.trim_ratio, transforms_of(conf, "on_arrival"))

    def start(self, layout: Layout) -> "Aggregate":
        return Aggregate(layout, self)


@dataclass
class Aggregate:
    """The updates of some clients, and the sum of their extras. Adding in one order gives one result, bit for bit."""

    layout: Layout
    rule: Rule
    #: Where the sums are kept. Without one, they stay where the updates were made.
    device: str | None = None
    extras: Tree = field(default_factory=dict)
    #: By the names of tensors that weigh alike, so that one call adds them all.
    _sums: dict[Names, list[Tensor]] = field(default_factory=dict)
    _weights: dict[Names, float] = field(default_factory=dict)
    _held: dict[str, list[Tensor]] = field(default_factory=dict)

    def add(self, reply: Reply) -> None:
        """Take in one client's reply, whose tensors become this object's to change."""
        update, layout = reply.update, self.layout
        _add_extras(self.extras, reply.extras, self.device)
        if not update:
            return
        for transform in self.rule.transforms:
            transform.on_arrival(reply, layout)
        for names, weight in ((layout.parameters, reply.weight), (layout.buffers, reply.buffer_weight)):
            groups = (
                [((name,), weight * reply.shares.get(name, 1.0)) for name in names]
                if reply.shares
                else [(names, weight)]
            )
            for group, share in groups:
                if share and self.rule.strategy in ROBUST_STRATEGIES:
                    for name in group:
                        self._held.setdefault(name, []).append(update[name].cpu())
                elif group:
                    self._accumulate(group, [update[name] for name in group], share, share)

    def merge(self, other: "Aggregate") -> None:
        _add_extras(self.extras, other.extras, self.device)
        for name, changes in other._held.items():
            self._held.setdefault(name, []).extend(changes)
        for names, totals in other._sums.items():
            self._accumulate(names, totals, 1.0, other._weights[names])

    def tensors(self) -> list[Tensor]:
        """If these are finite, so was every upload."""
        return list_tensors([self._sums, self._held, self.extras])

    def result(self) -> Weights:
        """The combined update. It is zero for a tensor that no upload had a weight for."""
        means: Weights = {}
        weights: dict[str, float] = {}
        for names, totals in self._sums.items():
            for name, total in zip(names, totals, strict=True):
                means[name] = means[name] + total if name in means else total
                weights[name] = weights.get(name, 0.0) + self._weights[names]
        means = {name: total / (weights[name] or 1.0) for name, total in means.items()}
        return means | {
            name: self._middle(torch.stack(changes)).to(self.device) for name, changes in self._held.items()
        }

    def _accumulate(self, names: Names, changes: list[Tensor], factor: float, weight: float) -> None:
        self._weights[names] = self._weights.get(names, 0.0) + weight
        if self.device is not None:
            changes = [change.to(self.device) for change in changes]
        if names in self._sums:
            torch._foreach_add_(self._sums[names], changes, alpha=factor)
        else:
            self._sums[names] = list(torch._foreach_mul(changes, factor))

    def _middle(self, stacked: Tensor) -> Tensor:
        """The coordinate-wise trimmed mean (Yin et al., 2018). A median is one that trims all it can."""
        most = (len(stacked) - 1) // 2
        cut = (
            most
            if self.rule.strategy == "median"
            else min(most, math.floor(self.rule.trim_ratio * len(stacked) + 1e-9))
        )
        return stacked.sort(0).values[cut : len(stacked) - cut].mean(0)


def _add_extras(totals: Tree, extras: Tree, device: str | None) -> None:
    for name, value in extras.items():
        if isinstance(value, dict):
            _add_extras(totals.setdefault(name, {}), value, device)
        elif name in totals and (totals[name].shape, totals[name].dtype) == (
            value.shape,
            torch.result_type(totals[name], value),
        ):
            # In place: a new sum would free the old one while another lane still reads it.
            totals[name].add_(value.to(totals[name].device))
        elif name in totals:
            totals[name] = totals[name] + value.to(totals[name].device)
        else:
            wide = torch.promote_types(value.dtype, torch.float32 if value.is_floating_point() else torch.int64)
            totals[name] = value.to(device, wide, copy=True)

"""Combines clients' updates. A mean streams; a median must hold them all."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.models.weights import Layout, Weights

ROBUST_STRATEGIES = ("median", "trimmed_mean")


@dataclass(frozen=True)
class Rule:
    """`server.aggregation_strategy`, with its settings."""

    strategy: str = "FedAvg"
    trim_ratio: float = 0.2
    clip_norm: float | None = None

    @classmethod
    def of(cls, server_conf: Any) -> "Rule":
        return cls(server_conf.aggregation_strategy, server_conf.trim_ratio, server_conf.clip_norm)


@dataclass
class Aggregate:
    """The updates of some clients, and the sum of their extras. Adding in one order gives one result, bit for bit."""

    layout: Layout
    rule: Rule
    count: int = 0
    extras: dict[str, Any] = field(default_factory=dict)
    _sums: Weights = field(default_factory=dict)
    _weight: float = 0.0
    _buffer_weight: float = 0.0
    _held: list[Weights] = field(default_factory=list)

    def add(self, update: Weights, weight: float, buffer_weight: float, extras: dict[str, Any]) -> None:
        """Take in one client's update, whose tensors become this object's to change."""
        self.count += 1
        _add_extras(self.extras, extras)
        if self.rule.clip_norm is not None:
            _clip([update[name] for name in self.layout.parameters if name in update], self.rule.clip_norm)
        if self.rule.strategy in ROBUST_STRATEGIES:
            self._held.append({name: change.cpu() for name, change in update.items()})
            return
        self._weight += weight
        self._buffer_weight += buffer_weight
        buffers = set(self.layout.buffers)
        for name, change in update.items():
            self._accumulate(name, change, buffer_weight if name in buffers else weight)

    def merge(self, other: "Aggregate") -> None:
        self.count += other.count
        self._weight += other._weight
        self._buffer_weight += other._buffer_weight
        self._held += other._held
        _add_extras(self.extras, other.extras)
        for name, total in other._sums.items():
            self._accumulate(name, total.cpu(), 1.0)

    def result(self) -> Weights:
        """The combined update. A tensor whose uploads all had weight 0 is left out."""
        if self._held:
            return {name: self._middle(torch.stack([held[name] for held in self._held])) for name in self._held[0]}
        totals = dict.fromkeys(self.layout.parameters, self._weight)
        totals.update(dict.fromkeys(self.layout.buffers, self._buffer_weight))
        return {name: total / totals[name] for name, total in self._sums.items() if totals[name]}

    def _accumulate(self, name: str, change: Tensor, weight: float) -> None:
        if name in self._sums:
            self._sums[name].add_(change, alpha=weight)
        else:
            self._sums[name] = change * weight

    def _middle(self, stacked: Tensor) -> Tensor:
        """The coordinate-wise trimmed mean (Yin et al., 2018). A median is one that trims all it can."""
        most = (len(stacked) - 1) // 2
        cut = (
            most
            if self.rule.strategy == "median"
            else min(most, math.floor(self.rule.trim_ratio * len(stacked) + 1e-9))
        )
        return stacked.sort(0).values[cut : len(stacked) - cut].mean(0)


def _clip(changes: list[Tensor], limit: float) -> None:
    norm = math.sqrt(sum(float(torch.linalg.vector_norm(change, dtype=torch.float64)) ** 2 for change in changes))
    if norm > limit:
        for change in changes:
            change.mul_(limit / norm)


def _add_extras(totals: dict[str, Any], extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if isinstance(value, dict):
            _add_extras(totals.setdefault(name, {}), value)
        elif name in totals:
            totals[name] = totals[name] + value
        else:
            wide = torch.promote_types(value.dtype, torch.float32 if value.is_floating_point() else torch.int64)
            totals[name] = value.to(wide, copy=True)

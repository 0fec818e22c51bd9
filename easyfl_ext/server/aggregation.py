"""Combines clients' updates. A mean streams; a median must hold them all."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.client.upload import Upload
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
    extras: dict[str, Any] = field(default_factory=dict)
    _sums: Weights = field(default_factory=dict)
    _weights: dict[str, float] = field(default_factory=dict)
    _held: dict[str, list[Tensor]] = field(default_factory=dict)

    def add(self, upload: Upload) -> None:
        """Take in one client's upload, whose tensors become this object's to change."""
        update, buffers = upload.update, set(self.layout.buffers)
        _add_extras(self.extras, upload.extras)
        if self.rule.clip_norm is not None:
            _clip([change for name, change in update.items() if name not in buffers], self.rule.clip_norm)
        for name, change in update.items():
            weight = (upload.buffer_weight if name in buffers else upload.weight) * upload.shares.get(name, 1.0)
            if weight and self.rule.strategy in ROBUST_STRATEGIES:
                self._held.setdefault(name, []).append(change.cpu())
            else:
                self._accumulate(name, change, weight, weight)

    def merge(self, other: "Aggregate") -> None:
        _add_extras(self.extras, other.extras)
        for name, changes in other._held.items():
            self._held.setdefault(name, []).extend(changes)
        for name, total in other._sums.items():
            self._accumulate(name, total.cpu(), 1.0, other._weights[name])

    def result(self) -> Weights:
        """The combined update. It is zero for a tensor that no upload had a weight for."""
        means = {name: total / (self._weights[name] or 1.0) for name, total in self._sums.items()}
        return means | {name: self._middle(torch.stack(changes)) for name, changes in self._held.items()}

    def _accumulate(self, name: str, change: Tensor, factor: float, weight: float) -> None:
        self._weights[name] = self._weights.get(name, 0.0) + weight
        if name in self._sums:
            self._sums[name].add_(change, alpha=factor)
        else:
            self._sums[name] = change * factor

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

"""Combines clients' updates. A mean streams; any other rule must hold them all."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.config.resolve import built_in_section
from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.errors import TrainingError
from easyfl_ext.inspection import overrides
from easyfl_ext.messages import Reply
from easyfl_ext.server import rules
from easyfl_ext.server.rules import MEANS
from easyfl_ext.torch_internals import foreach_add_, foreach_mul
from easyfl_ext.training.fast.stacked_trainer import StackedUpdates
from easyfl_ext.transforms import Attack, Transform
from easyfl_ext.transforms.clipping import Clipping, Scaling
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights import Layout, Weights, from_vector, to_vector

logger = logging.getLogger(__name__)
Names = tuple[str, ...]


@dataclass(frozen=True)
class Rule:
    """`server.aggregation_strategy`, with its settings."""

    strategy: str = "FedAvg"
    trim_ratio: float = 0.2
    #: What each update goes through first.
    transforms: tuple[Transform, ...] = ()

    arguments: Tree = field(default_factory=dict)
    mixes: bool = False
    hostile_share: float = 0.2
    #: Whether the rule needs each client's parameters as one vector.
    takes_whole_updates: bool = False

    @classmethod
    def of(cls, conf: DictConfig, last: Sequence[Transform] = ()) -> "Rule":
        """The config's rule. The transforms `last` follow `server.clip_norm`, so that nothing can undo them."""
        server = conf.server
        arriving = (*(() if server.clip_norm is None else [Clipping(server.clip_norm)]), *last)
        strategy, mixes, arguments = server.aggregation_strategy, server.mixing == "nnm", dict(server.aggregation_args)
        is_whole = mixes or not (strategy in MEANS or registry.aggregations[strategy].by_coordinate)
        return cls(strategy, server.trim_ratio, arriving, arguments, mixes, server.hostile_share, is_whole)

    @property
    def holds_updates(self) -> bool:
        return self.mixes or self.strategy not in MEANS

    def fewest(self, clients: int) -> int:
        """The smallest cohort that withstands as many hostile clients as one of this size may have."""
        hostile = rules.count_of(self.hostile_share, clients)
        return 1 if self.strategy in MEANS else registry.aggregations[self.strategy].fewest(hostile)

    def start(self, layout: Layout) -> "Aggregate":
        return Aggregate(layout, self)


@dataclass(frozen=True)
class Group:
    """The uploads of a round that belong to one group, combined by the run's rule."""

    #: How far they move the model that the group started from.
    update: Weights
    #: Their summed weight in a mean, and their number.
    weight: float
    clients: int


@dataclass
class Aggregate:
    """The updates of some clients, and the sum of their extras. Adding in one order gives one result, bit for bit."""

    layout: Layout
    rule: Rule
    #: Where the sums are kept. Without one, they stay where the updates were made.
    device: str | None = None
    extras: Tree = field(default_factory=dict)
    #: The updates that name a group, which are kept apart.
    groups: dict[str, "Aggregate"] = field(default_factory=dict)
    _weight: float = 0.0
    _clients: int = 0
    #: By the names of tensors that weigh alike, so that one call adds them all.
    _sums: dict[Names, list[Tensor]] = field(default_factory=dict)
    _weights: dict[Names, float] = field(default_factory=dict)
    #: For a rule that needs them all: each client's change of a tensor, and its weight.
    _held: dict[str, list[tuple[Tensor, float]]] = field(default_factory=dict)

    def add(self, reply: Reply) -> None:
        """Take in one client's reply, whose tensors become this object's to change."""
        _add_extras(self.extras, reply.extras, self.device)
        if reply.update:
            (self._group(reply.group, reply.update) if reply.group else self)._add_update(reply)

    @property
    def takes_stacks(self) -> bool:
        """Whether the rule needs no more of an update than its norm."""
        return not self.rule.holds_updates and all(isinstance(own, Scaling) for own in self.rule.transforms)

    def add_stack(self, replies: Sequence[Reply], updates: StackedUpdates, buffers: Sequence[Tensor]) -> None:
        """Take in the `updates` that these replies came without. None has changed the global model's `buffers`."""
        scales, done = [], [reply for reply in replies if reply.status == "done"]
        for reply, norm in zip(replies, updates.norms() if self.rule.transforms else [0] * len(replies), strict=True):
            scale = float(reply.status == "done")
            for transform in self.rule.transforms if scale else ():
                scale *= cast(Scaling, transform).scale(reply, norm * scale)
            scales.append(scale * reply.weight)
        total, weight = updates.weighted_sum(scales), sum(reply.weight for reply in done)
        self._weight, self._clients = self._weight + weight, self._clients + len(done)
        self._accumulate(self.layout.parameters, [total[name] for name in self.layout.parameters], 1.0, weight)
        if buffers:
            zeros = list(map(torch.zeros_like, buffers))
            self._accumulate(self.layout.buffers, zeros, 1.0, sum(reply.buffer_weight for reply in done))

    def _group(self, name: str, sent: Collection[str]) -> "Aggregate":
        if name not in self.groups:
            parameters = tuple(own for own in self.layout.parameters if own in sent)
            buffers = tuple(own for own in self.layout.buffers if own in sent)
            self.groups[name] = Aggregate(Layout(parameters, buffers, ()), self.rule, self.device)
        return self.groups[name]

    def _add_update(self, reply: Reply) -> None:
        update, layout = reply.update, self.layout
        for transform in self.rule.transforms:
            transform.on_arrival(reply, layout)
        self._weight, self._clients = self._weight + reply.weight, self._clients + 1
        for names, weight in ((layout.parameters, reply.weight), (layout.buffers, reply.buffer_weight)):
            groups = (
                [((name,), weight * reply.shares.get(name, 1.0)) for name in names]
                if reply.shares
                else [(names, weight)]
            )
            for group, share in groups:
                if self.rule.holds_updates and (
                    share or (self.rule.takes_whole_updates and names is layout.parameters)
                ):
                    for name in group:
                        self._held.setdefault(name, []).append((update[name].cpu(), share))
                elif group:
                    self._accumulate(group, [update[name] for name in group], share, share)

    def merge(self, other: "Aggregate") -> None:
        _add_extras(self.extras, other.extras, self.device)
        self._weight, self._clients = self._weight + other._weight, self._clients + other._clients
        for name, group in other.groups.items():
            self._group(name, group.layout.sent).merge(group)
        for name, changes in other._held.items():
            self._held.setdefault(name, []).extend(changes)
        for names, totals in other._sums.items():
            self._accumulate(names, totals, 1.0, other._weights[names])

    def tensors(self) -> list[Tensor]:
        """If these are finite, so was every upload."""
        return list_tensors([self._sums, self._held, self.extras, [group.tensors() for group in self.groups.values()]])

    def by_group(self, memory: Tree) -> dict[str, Group]:
        """Each group's result, with the uploads that named none under the empty name."""
        parts = {name: part for name, part in {"": self, **self.groups}.items() if part._clients}
        return {
            name: Group(part.result(memory.setdefault(name, {})), part._weight, part._clients)
            for name, part in sorted(parts.items())
        }

    def result(self, memory: Tree) -> Weights:
        """The combined update. It is zero for a tensor that no upload had a weight for. A rule may write `memory`."""
        means: Weights = {}
        weights: dict[str, float] = {}
        for names, totals in self._sums.items():
            for name, total in zip(names, totals, strict=True):
                means[name] = means[name] + total if name in means else total
                weights[name] = weights.get(name, 0.0) + self._weights[names]
        means = {name: total / (weights[name] or 1.0) for name, total in means.items()}
        held = dict(self._held)
        if self.rule.takes_whole_updates and self.layout.parameters:
            whole = {name: held.pop(name) for name in self.layout.parameters}
            apart = {} if predates(3) else _trained_by_some(whole)
            if common := {name: entries for name, entries in whole.items() if name not in apart}:
                means |= self._of_whole_updates(common, memory)
            means |= {name: torch.zeros_like(whole[name][0][0]) for name in apart}
            held |= {name: entries for name, entries in apart.items() if entries}
        for name, entries in held.items():
            changes, shares = zip(*entries, strict=True)
            updates = self._updates(torch.stack(changes).reshape(len(changes), -1), shares, memory)
            # No distance tells which buffers, or decoders of a few, to trust. Under such rules they take the median.
            is_by_distance = (
                self.rule.strategy not in MEANS and not registry.aggregations[self.rule.strategy].by_coordinate
            )
            means[name] = (rules.median(updates) if is_by_distance else self._apply(updates)).view(changes[0].shape)
        return {name: change.to(self.device) for name, change in means.items()}

    def _accumulate(self, names: Names, changes: list[Tensor], factor: float, weight: float) -> None:
        self._weights[names] = self._weights.get(names, 0.0) + weight
        if self.device is not None:
            changes = [change.to(self.device) for change in changes]
        if names in self._sums:
            foreach_add_(self._sums[names], changes, alpha=factor)
        else:
            self._sums[names] = list(foreach_mul(changes, factor))

    def _of_whole_updates(self, held: dict[str, list[tuple[Tensor, float]]], memory: Tree) -> Weights:
        rows = [dict(zip(held, entries, strict=True)) for entries in zip(*held.values(), strict=True)]
        changes = [{name: change for name, (change, _) in row.items()} for row in rows]
        if len(rows) < self.rule.fewest(len(rows)):
            logger.warning("Only %d uploads arrived, too few for %s. The round is lost.", len(rows), self.rule.strategy)
            return {name: torch.zeros_like(change) for name, change in changes[0].items()}
        weights = [max(weight for _, weight in row.values()) for row in rows]
        updates = self._updates(torch.stack(list(map(to_vector, changes))), weights, memory)
        if self.rule.mixes:
            updates = replace(updates, values=rules.mix_neighbours(updates.values, updates.hostile))
        return from_vector(self._apply(updates), changes[0])

    def _updates(self, values: Tensor, weights: Sequence[float], memory: Tree) -> rules.Updates:
        hostile = rules.count_of(self.rule.hostile_share, len(values))
        return rules.Updates(values, torch.tensor(weights, dtype=torch.float64), hostile, self.rule.trim_ratio, memory)

    def _apply(self, updates: rules.Updates) -> Tensor:
        if self.rule.strategy in MEANS:
            return rules.weighted_mean(updates)
        step = registry.aggregations[self.rule.strategy].combine(updates, **self.rule.arguments)
        if not isinstance(step, Tensor) or step.shape != updates.values.shape[1:]:
            raise TrainingError(f"The rule {self.rule.strategy} must return one vector, as long as a client's update.")
        return step


def mean_of_holders(groups: Collection[Group], start: Weights) -> Weights:
    """An update of `start`'s shapes: each entry is the weighted mean of the groups whose tensors reach that far."""
    update = {}
    for name in dict.fromkeys(name for group in groups for name in group.update):
        holders = [(group.update[name], group.weight) for group in groups if name in group.update]
        total = holders[0][0].new_zeros(start[name].shape)
        weights = torch.zeros_like(total.real)
        for change, weight in holders:
            corner = tuple(map(slice, change.shape))
            total[corner] += weight * change
            weights[corner] += weight
        update[name] = total / weights.where(weights > 0, 1)
    return update


def settings_on_updates(conf: DictConfig) -> dict[str, str]:
    """The keys in use that act on clients' updates, each with its kind: `codec`, `clipping`, `rule` or `attack`.

    Args:
        conf: The run's config.
    """
    server, options = conf.server, built_in_section(conf, "attack")
    attack = Attack if options is None or options.type == "none" else registry.attacks[options.type]
    uses = overrides(attack, Attack, "collude", "corrupt")
    in_use = {
        "compression.upload": conf.compression.upload != "none" and "codec",
        "server.clip_norm": server.clip_norm is not None and "clipping",
        "server.aggregation_strategy": server.aggregation_strategy not in MEANS and "rule",
        "server.mixing": server.mixing == "nnm" and "rule",
        "attack.type": bool(uses) and "attack",
    }
    return {key: kind for key, kind in in_use.items() if kind}


def _trained_by_some(held: dict[str, list[tuple[Tensor, float]]]) -> dict[str, list[tuple[Tensor, float]]]:
    """The decoders' tensors that some clients have no weight in, with the others' changes. A zero is no vote."""
    weights = [max(weight for _, weight in row) for row in zip(*held.values(), strict=True)]
    voters = sum(map(bool, weights))
    trained = {name: [entry for entry in entries if entry[1]] for name, entries in held.items()}
    return {name: entries for name, entries in trained.items() if len(entries) < voters}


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

"""A change that one client alone makes to a tensor stays with it, as an offset from the global tensor."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.messages import Instruction
from easyfl_ext.sums.fixed_point import Terms
from easyfl_ext.sums.holders import Holders
from easyfl_ext.sums.terms import UPDATE
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import ModelCopier, Weights, load_weights, moved, named_tensors

Restore = Callable[[nn.Module, Tree], nn.Module]


def in_present_shape(offsets: Weights, instruction: Instruction, initial: nn.Module, restore: Restore) -> Weights:
    """The offsets under the names that their tensors have now, as after MAS has put the decoders into groups."""
    if not offsets:
        return {}
    shapes = {name: instruction.weights[name].shape for name in instruction.layout.sent}
    fitting = {name: offset for name, offset in offsets.items() if shapes.get(name) == offset.shape}
    if former := {name: offsets[name] for name in offsets.keys() - fitting.keys() & named_tensors(initial).keys()}:
        load_weights(marked := ModelCopier(initial).copy(), former)
        marks = {name: named_tensors(marked)[name].detach().clone() for name in former}
        for name, tensor in named_tensors(restore(marked, instruction.summary)).items():
            if name in shapes and (old := next((old for old in marks if torch.equal(tensor, marks[old])), None)):
                fitting[name] = former[old]
    return fitting


def with_offsets(instruction: Instruction, offsets: Weights) -> Instruction:
    return replace(instruction, weights=instruction.weights | moved(instruction.weights, offsets))


def next_offsets(offsets: Weights, terms: Terms, holders: Holders) -> Weights:
    """A tensor that others change too is the global one again, as its offset would stand out in a sum."""
    changed = {str(slot.path[1]): slot for slot in terms if slot.path[0] == UPDATE}
    lone = {name: cast(Tensor, terms[slot].values) for name, slot in changed.items() if holders.counts[slot] == 1}
    kept = {name: offset for name, offset in offsets.items() if name not in changed}
    return kept | {name: offsets[name] + change if name in offsets else change for name, change in lone.items()}

"""A model's tensors by name: which of them travel, and quick independent copies."""

from easyfl_ext.figures.ledger import all_finite
from easyfl_ext.weights.named import (
    Layout,
    ModelCopier,
    Weights,
    changing_names,
    difference,
    distinct,
    from_vector,
    has_batch_norm,
    load_exactly,
    load_weights,
    moved,
    named_tensors,
    snapshot,
    to_vector,
)

__all__ = [
    "Layout",
    "ModelCopier",
    "Weights",
    "all_finite",
    "changing_names",
    "difference",
    "distinct",
    "from_vector",
    "has_batch_norm",
    "load_exactly",
    "load_weights",
    "moved",
    "named_tensors",
    "snapshot",
    "to_vector",
]

"""The namesake of `easyfl.distributed`. Spreading work over processes is `easyfl_ext.transport`'s job."""

from easyfl_ext.distributed.distributed import CPU
from easyfl_ext.easyfl.reductions import (
    reduce_models,
    reduce_models_only_params,
    reduce_value,
    reduce_values,
    reduce_weighted_values,
)
from easyfl_ext.easyfl.slurm import setup

__all__ = [
    "CPU",
    "reduce_models",
    "reduce_models_only_params",
    "reduce_value",
    "reduce_values",
    "reduce_weighted_values",
    "setup",
]

"""The namesake of `easyfl.distributed`. Spreading work over processes is `easyfl_ext.transport`'s job."""

from easyfl_ext.distributed.distributed import CPU

__all__ = ["CPU"]

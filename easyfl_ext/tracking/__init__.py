"""What a run tells: the log, the progress bar, metrics.jsonl and TensorBoard."""

from easyfl_ext.tracking.console import details, table

__all__ = ["details", "table"]

"""What a run tells: the log, the progress bar, metrics.jsonl, TensorBoard and other trackers."""

from easyfl_ext.tracking import to_mlflow, to_wandb  # noqa: F401 (registers the built-in ones)
from easyfl_ext.tracking.console import details, table
from easyfl_ext.tracking.studies import study_text
from easyfl_ext.tracking.trackers import TrackedRun, Tracker, register_tracker

__all__ = ["TrackedRun", "Tracker", "details", "register_tracker", "study_text", "table"]

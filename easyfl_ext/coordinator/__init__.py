"""Config -> objects -> run -> RunResult. The only place that wires the parts together."""

from easyfl_ext.coordinator.result import RunResult, load_model
from easyfl_ext.coordinator.runs import init, open_run, reset, resume, run

__all__ = ["RunResult", "init", "load_model", "open_run", "reset", "resume", "run"]

"""Config -> objects -> run -> RunResult. The only place that wires the parts together."""

from easyfl_ext.coordinator.result import RunResult, load_model
from easyfl_ext.coordinator.runs import check, init, open_run, reset, resume, run

__all__ = ["RunResult", "check", "init", "load_model", "open_run", "reset", "resume", "run"]

"""Runs a grid of configs across the cores."""

from easyfl_ext.tools.sweeps.runner import SweepResult, SweepRun, sweep

__all__ = ["SweepResult", "SweepRun", "sweep"]

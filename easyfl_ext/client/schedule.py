"""Stored runs may name `PlateauSchedule` under this path. The schedules are in `training/schedule.py`."""

from easyfl_ext.training.schedule import LR_CONSTANT, LR_CUSTOM, LR_POLY, PlateauSchedule, round_factor

__all__ = ["LR_CONSTANT", "LR_CUSTOM", "LR_POLY", "PlateauSchedule", "round_factor"]

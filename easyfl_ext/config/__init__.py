"""The typed config: its schema, reading it from files and overrides, and checking it."""

from easyfl_ext.config.resolve import load_config
from easyfl_ext.config.schema import option
from easyfl_ext.config.settings import Settings

__all__ = ["Settings", "load_config", "option"]

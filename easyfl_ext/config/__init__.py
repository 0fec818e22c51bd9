"""The typed config: its schema, reading it from files and overrides, and checking it."""

from easyfl_ext.config.resolve import load_config
from easyfl_ext.config.schema import option
from easyfl_ext.config.settings import Settings, escaped

__all__ = ["Settings", "escaped", "load_config", "option"]

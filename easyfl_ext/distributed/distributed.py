"""EasyFL's name for the default device."""

from easyfl_ext.types import CPU

__all__ = ["CPU"]

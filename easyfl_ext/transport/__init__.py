"""Carries instructions to clients and replies back. A simulation does so inline, on processes or on Ray."""

from easyfl_ext.transport.base import Transport

__all__ = ["Transport"]

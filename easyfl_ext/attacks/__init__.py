"""The section `attack`: hostile clients, and the built-in attacks."""

from easyfl_ext.attacks import builtin  # noqa: F401 (registers them)

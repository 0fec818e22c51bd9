"""`rooms`: generated indoor scenes with all nine Taskonomy targets. Each client is a building."""

from easyfl_ext.datasets.builtin.rooms.dataset import build_rooms

__all__ = ["build_rooms"]

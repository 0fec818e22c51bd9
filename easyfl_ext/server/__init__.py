"""The server, and the round that runs it."""

from easyfl_ext.server.base import DATA_SIZE, MODEL, BaseServer
from easyfl_ext.server.rules import Updates, register_aggregation

__all__ = ["DATA_SIZE", "MODEL", "BaseServer", "Updates", "register_aggregation"]

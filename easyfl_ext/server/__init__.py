"""The server, and the round that runs it."""

from easyfl_ext.server.aggregation import Group, settings_on_updates
from easyfl_ext.server.base import DATA_SIZE, MODEL, BaseServer
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.server.rules import Updates, register_aggregation

__all__ = [
    "DATA_SIZE",
    "MODEL",
    "BaseServer",
    "ClientHandle",
    "Group",
    "Updates",
    "register_aggregation",
    "settings_on_updates",
]

"""The server, and the round that runs it."""

from easyfl_ext.server.base import DATA_SIZE, MODEL, BaseServer

__all__ = ["DATA_SIZE", "MODEL", "BaseServer"]

"""The client, and the turn that runs it."""

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.penalty import Penalty

__all__ = ["BaseClient", "Penalty"]

"""The data set `table`: a user's own file, or a folder with a file a client. docs/guides/tables.md gives the rules."""

from easyfl_ext.datasets.readers.table.dataset import table

__all__ = ["table"]

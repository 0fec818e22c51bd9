"""Tables and ratings files as people save them. docs/tables.md gives the rules."""

from easyfl_ext.datasets.tables.ratings import Ratings, read_ratings
from easyfl_ext.datasets.tables.reader import read_table, table_files
from easyfl_ext.datasets.tables.table import Table, TextColumn

__all__ = ["Ratings", "Table", "TextColumn", "read_ratings", "read_table", "table_files"]

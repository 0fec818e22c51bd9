"""Tables and ratings files as people save them. docs/reference/table-files.md gives the rules."""

from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.datasets.readers.table_files.ratings import USUAL_NAMES, Ratings, read_ratings
from easyfl_ext.datasets.readers.table_files.reader import read_table, table_files
from easyfl_ext.datasets.readers.table_files.table import Table, TextColumn

__all__ = [
    "USUAL_NAMES",
    "Ratings",
    "Table",
    "TextColumn",
    "name_key",
    "read_ratings",
    "read_table",
    "shown",
    "table_files",
]

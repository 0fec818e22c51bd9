"""The short name of `easyfl_ext.datasets.readers.table_files`."""

from easyfl_ext.datasets.readers.table_files import *  # noqa: F403

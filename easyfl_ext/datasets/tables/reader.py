"""The one way in for every table file."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from easyfl_ext.datasets.tables.delimited import read_delimited
from easyfl_ext.datasets.tables.files import check_file, is_parquet
from easyfl_ext.datasets.tables.parquet import read_parquet
from easyfl_ext.datasets.tables.table import Table
from easyfl_ext.errors import ConfigError, DataError


def read_table(
    path: str | os.PathLike[str],
    expected: Sequence[str] = (),
    decimal: str = "",
    *,
    default_names: Sequence[str] = (),
    select: Callable[[list[str]], Sequence[str]] = list,
) -> Table:
    """Read a CSV, TSV or Parquet file, whatever its suffix.

    Args:
        expected: names that help to find the header row. They need not all be there.
        decimal: "." or ","; when empty, the file's own numbers decide.
        default_names: the columns of a file that has no header. Without them such a file is refused.
        select: given the header's names before any row is read, returns those to keep in memory.
    """
    if decimal not in ("", ".", ","):
        raise ConfigError(f'data.decimal must be "." or ",", not {decimal!r}.')
    file = Path(os.path.expanduser(path))
    try:
        check_file(file)
        if is_parquet(file):
            return read_parquet(file, decimal, select)
        return read_delimited(file, expected, decimal, default_names, select)
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror or error}.") from None

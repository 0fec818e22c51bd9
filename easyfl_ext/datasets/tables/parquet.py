"""Reads a Parquet file."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from easyfl_ext.datasets.tables.arrow import pa, pa_parquet
from easyfl_ext.datasets.tables.limits import check_shape
from easyfl_ext.datasets.tables.names import check_distinct, clean_name
from easyfl_ext.datasets.tables.table import Table
from easyfl_ext.errors import DataError

_UNNAMED = re.compile(r"(__index_level_\d+__)?")


def read_parquet(path: Path, decimal: str, select: Callable[[list[str]], Sequence[str]]) -> Table:
    with path.open("rb") as stream:
        try:
            file = pa_parquet.ParquetFile(stream)
            check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
            stored = [name for name in file.schema_arrow.names if not _UNNAMED.fullmatch(clean_name(name))]
            names = [clean_name(name) for name in stored]
            check_distinct(str(path), names)
            if not names or not file.metadata.num_rows:
                raise DataError(f"{path} has no rows.")
            stored_as = dict(zip(names, stored, strict=True))
            selected = select(names)
            content = file.read([stored_as[name] for name in selected], use_threads=False)
            content.validate(full=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise DataError(f"{path} is a damaged or incomplete Parquet file ({reason}). Export it again.") from None
    return Table(path, {name: content[stored_as[name]] for name in selected}, decimal=decimal)

"""The one way in for every table file."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from easyfl_ext.datasets.readers.files import NOT_DATA, open_unpacked, unpacked_name, visible_entries
from easyfl_ext.datasets.readers.table_files.arrow import pa, pa_parquet
from easyfl_ext.datasets.readers.table_files.delimited import read_delimited
from easyfl_ext.datasets.readers.table_files.json_lines import is_json_lines, read_json_lines
from easyfl_ext.datasets.readers.table_files.limits import check_limit, check_shape
from easyfl_ext.datasets.readers.table_files.names import check_distinct, clean_name, name_key
from easyfl_ext.datasets.readers.table_files.table import ReadOptions, Table
from easyfl_ext.datasets.readers.table_files.workbook import read_workbook
from easyfl_ext.errors import ConfigError, DataError

_EXPORT = "Save the table as CSV, Parquet or .xlsx."
_OTHER_FORMATS = (
    (rb"\xd0\xcf\x11\xe0", "an old Excel workbook, or one with a password", _EXPORT),
    (rb"(?s)\x1f\x8b|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[ \0]", "an archive", "Unpack it first."),
    (rb"%PDF-", "a PDF document", _EXPORT),
    (rb"SQLite format 3", "an SQLite database", _EXPORT),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)", "HTML or XML", _EXPORT),
    (rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"', "a JSON list", f"{_EXPORT} JSON lines, an object a line, will do too."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with: git lfs pull"),
)


def table_files(folder: str | os.PathLike[str]) -> list[Path]:
    """A folder's files by name, without hidden files, documentation and code.

    Args:
        folder: its subfolders are not searched.
    """
    entries = visible_entries(Path(folder).expanduser())
    return [entry for entry in entries if entry.is_file() and not NOT_DATA.fullmatch(unpacked_name(entry).name)]


def read_table(path: str | os.PathLike[str], expected: Sequence[str] = (), decimal: str = "", **form: Any) -> Table:
    """Read CSV, TSV, JSON lines, Parquet or .xlsx, compressed or not, by its content.

    Args:
        path: the file.
        expected: names that help to find the header row. They need not all be there.
        decimal: "." or ",". When empty, the file's own numbers decide.
        **form: `columns` names every column of a file without a header. `encoding` takes the place of the guess.
            `missing_values` are codes such as -200, in a list or by column. `select` gets the header's names, and
            returns those to keep.
    """
    if decimal not in ("", ".", ","):
        raise ConfigError(f'data.decimal must be "." or ",", not {decimal!r}.')
    file = Path(os.path.expanduser(path))
    if not os.path.isfile(file):
        kind = "is a folder" if os.path.isdir(file) else "is not a regular file" if os.path.exists(file) else ""
        raise DataError(f"{file} {kind or 'does not exist'}. Name a table file.")
    check_limit(file, "bytes", file.stat().st_size)
    with open_unpacked(file) as stream:
        head = stream.read(4096)
        for signature, kind, fix in _OTHER_FORMATS:
            if re.match(signature, head):
                raise DataError(f"{file} is {kind}, which is not read. {fix}")
        stream.seek(0)
        # A text header may start with PAR1 as well, but no control byte follows it.
        read = _read_parquet if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", head) else read_delimited
        read = read_workbook if head.startswith(b"PK\x03\x04") else read
        read = read_json_lines if is_json_lines(head) else read
        return read(stream, ReadOptions(file, expected, decimal, **form))


def _read_parquet(stream: BinaryIO, options: ReadOptions) -> Table:
    path = options.path
    try:
        file = pa_parquet.ParquetFile(stream)
        check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
        stored = [name for name in file.schema_arrow.names if clean_name(re.sub(r"^__index_level_\d+__$", "", name))]
        names = [clean_name(name) for name in stored]
        check_distinct(str(path), names)
        if not names or not file.metadata.num_rows:
            raise DataError(f"{path} has no rows.")
        stored_as = dict(zip(names, stored, strict=True))
        selected = options.select(names)
        content = file.read([stored_as[name] for name in selected], use_threads=False)
        content.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(f"{path} is a damaged or incomplete Parquet file ({reason}). Export it again.") from None
    cells = {name: content[stored_as[name]] for name in selected}
    for name, column in cells.items():
        if name_key(name) == name_key(options.json_column) and pa.types.is_nested(column.type):
            cells[name] = pa.chunked_array([[json.dumps(cell, default=str) for cell in column.to_pylist()]])
    return Table(options, cells)

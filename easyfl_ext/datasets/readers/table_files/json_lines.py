"""JSON lines as a table: an object is a row, and its keys are the columns."""

import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from easyfl_ext.datasets.readers.files import parse_json
from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.delimited import find_encoding
from easyfl_ext.datasets.readers.table_files.limits import LIMITS, check_limit, check_shape
from easyfl_ext.datasets.readers.table_files.names import PADDING, check_distinct, clean_name, name_key, shown
from easyfl_ext.datasets.readers.table_files.table import ReadOptions, Table
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree

_START = re.compile(r"""\s*((#|//|```).*\n\s*)?\{\s*("|'[^'\n]*'\s*:)""")
# Numbers stay as they were written, as in any other table. pyarrow's reader would refuse ids such as 7 and "b".
_AS_WRITTEN = {"parse_int": str, "parse_float": str, "parse_constant": lambda word: None if word == "NaN" else word}


def is_json_lines(head: bytes) -> bool:
    """Also below a comment or a code fence, which is then named as the fault, as Python's single quotes are."""
    return _START.match(head.decode(json.detect_encoding(head), "ignore")) is not None


def read_json_lines(stream: BinaryIO, options: ReadOptions) -> Table:
    path, rows = options.path, dict(_objects(stream, options))
    keys = [key for key in dict.fromkeys(key for row in rows.values() for key in row) if clean_name(key)]
    check_shape(path, len(rows), len(keys))
    check_distinct(str(path), [clean_name(key) for key in keys])
    nested = [key for key in keys if any(isinstance(row.get(key), list | dict) for row in rows.values())]
    nested = [key for key in nested if name_key(key) != name_key(options.json_column)]
    if nested:
        options.hints.append(f"Keys that hold lists or objects are left out: {', '.join(map(shown, nested))}.")
    stored_as, cells = {clean_name(key): key for key in keys if key not in nested}, {}
    for name in options.select(list(stored_as)):
        column = pa.chunked_array([[_cell(row.get(stored_as[name])) for row in rows.values()]], pa.string())
        cells[name] = pc.utf8_trim(column, PADDING)
    table = Table(options, cells, ",", skipped=pa.chunked_array([[line - row for row, line in enumerate(rows)]]))
    table.left_out = [f"the key {shown(key)}, which holds lists or objects" for key in nested]
    return table


def _objects(stream: BinaryIO, options: ReadOptions) -> Iterator[tuple[int, Tree]]:
    """Each line's number and object."""
    for number, line in enumerate(_lines(stream, options), 1):
        if line := line.strip(PADDING):
            place = f"{options.path}, line {number}"
            try:
                row, problem = parse_json(line, place, **_AS_WRITTEN), "it holds another kind of value"
            except json.JSONDecodeError as error:
                row, problem = None, f"{error.msg}, column {error.colno}"
            if not isinstance(row, dict):
                how = "with json.dumps(row), not as Python prints it" if re.match(r"\{\s*'", line) else "on each line"
                raise DataError(f"{place} is no JSON object ({problem}). Write one whole object {how}.")
            yield number, row


def _lines(stream: BinaryIO, options: ReadOptions) -> Iterator[str]:
    # JSON is Unicode, unless the user has said otherwise, of this file or of those that a run was trained on.
    encoding = options.encoding or (
        find_encoding(stream, options) if options.code_page else json.detect_encoding(stream.read(4))
    )
    stream.seek(0)
    try:
        file = io.TextIOWrapper(stream, encoding)
        while line := file.readline(LIMITS["characters in one line"] + 1):
            check_limit(options.path, "characters in one line", len(line))
            check_limit(options.path, "bytes", stream.tell())
            yield line
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{options.path} cannot be read as {encoding} ({error}). Set data.encoding.") from None


def _cell(value: object) -> bytes:
    # Half of an emoji, where a program has cut a text, has no UTF-8 and becomes a question mark.
    return ("" if value is None else value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")

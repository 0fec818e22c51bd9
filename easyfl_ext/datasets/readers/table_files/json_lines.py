"""JSON lines as a table: an object is a row, and its keys are the columns."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.limits import check_shape
from easyfl_ext.datasets.readers.table_files.names import PADDING, check_distinct, clean_name, shown
from easyfl_ext.datasets.readers.table_files.table import Request, Table
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree

# Numbers stay as they were written, as in any other table. pyarrow's reader would refuse ids such as 7 and "b".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word)


def is_json_lines(head: bytes) -> bool:
    """Also below a comment or a code fence, which is then named as the fault."""
    return re.match(r'\s*((#|//|```).*\n\s*)?\{\s*"', head.decode(json.detect_encoding(head), "ignore")) is not None


def read_json_lines(stream: BinaryIO, request: Request) -> Table:
    path, rows = request.path, dict(_objects(stream.read(), request))
    keys = [key for key in dict.fromkeys(key for row in rows.values() for key in row) if clean_name(key)]
    check_shape(path, len(rows), len(keys))
    check_distinct(str(path), [clean_name(key) for key in keys])
    nested = [key for key in keys if any(isinstance(row.get(key), list | dict) for row in rows.values())]
    if nested:
        request.hints.append(f"Keys that hold lists or objects are left out: {', '.join(map(shown, nested))}.")
    stored_as, cells = {clean_name(key): key for key in keys if key not in nested}, {}
    for name in request.select(list(stored_as)):
        column = pa.chunked_array([[_cell(row.get(stored_as[name])) for row in rows.values()]], pa.string())
        cells[name] = pc.utf8_trim(column, PADDING)
    return Table(request, cells, ",", skipped=pa.chunked_array([[line - row for row, line in enumerate(rows)]]))


def _objects(content: bytes, request: Request) -> Iterator[tuple[int, Tree]]:
    """Each line's number and object."""
    encoding = request.encoding or json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{request.path} cannot be read as {encoding} ({error}). Set data.encoding.") from None
    # Not `splitlines`, which also splits at marks that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line := line.strip(PADDING):
            try:
                row, problem = _DECODER.decode(line), "it holds another kind of value"
            except json.JSONDecodeError as error:
                row, problem = None, f"{error.msg}, column {error.colno}"
            if not isinstance(row, dict):
                raise DataError(
                    f"{request.path}, line {number} is no JSON object ({problem}). Write one whole object on each line."
                )
            yield number, row


def _cell(value: str | bool | None) -> bytes:
    # Half of an emoji, where a program has cut a text, has no UTF-8 and becomes a question mark.
    return ("" if value is None else json.dumps(value) if isinstance(value, bool) else value).encode(errors="replace")

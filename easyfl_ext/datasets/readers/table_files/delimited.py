"""Splits a text table into cells, block by block, so that the file is never in memory whole."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from easyfl_ext.datasets.readers.table_files import rows
from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.limits import LIMITS, check_limit
from easyfl_ext.datasets.readers.table_files.names import PADDING
from easyfl_ext.datasets.readers.table_files.table import Request, Table
from easyfl_ext.decoding import guess_encoding
from easyfl_ext.errors import ConfigError, DataError

BLOCK_CHARACTERS = 2**22
# On a tie the earlier one wins: commas also occur inside numbers and names.
SEPARATORS = ("::", "\t", ";", "|", ",")
_SEP_LINE = re.compile(r'"?sep=(::|[\t -~])"?[,;\t ]*\n?', re.IGNORECASE)
_SAMPLE_SIZE = 2**20


def read_delimited(stream: BinaryIO, request: Request) -> Table:
    path = request.path
    encoding = request.encoding or guess_encoding(_telling_lines(path, stream), path, "set data.encoding")
    try:
        # Bytes that do not decode become lone surrogates, which `_lines` reports with their place.
        file = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise ConfigError(f"data.encoding cannot be {encoding!r}. Give a name such as utf-8 or cp1252.") from None
    if not encoding.lower().startswith("utf"):
        request.hints.append(f"The file was read in the encoding {encoding}; data.encoding sets another.")
    usual_limit = csv.field_size_limit(LIMITS["characters in one line"])
    try:
        file.seek(0)
        separator, sample = _find_separator(request, _lines(path, file, 1))
        layout = rows.find_layout(request, sample, separator)
        return rows.build_table(request, layout, _blocks(path, file, layout))
    except UnicodeError as error:
        raise DataError(f"{path} is damaged, or not in {encoding} ({error}). Set data.encoding.") from None
    finally:
        csv.field_size_limit(usual_limit)


def _telling_lines(path: Path, stream: BinaryIO) -> bytes:
    """The first lines, and those that are not plain ASCII, which may come late. Repeats would only mislead."""
    lines, size = [stream.readline(_SAMPLE_SIZE) for _ in range(20)], 0
    while size < _SAMPLE_SIZE and (chunk := stream.read(_SAMPLE_SIZE) + stream.readline(_SAMPLE_SIZE)):
        check_limit(path, "bytes", stream.tell())
        found = [] if chunk.isascii() else [line for line in io.BytesIO(chunk) if not line.isascii()]
        lines, size = lines + found, size + sum(map(len, found))
    return b"".join({line.translate(None, b"0123456789"): line for line in lines}.values())


def _lines(path: Path, file: TextIO, line: int, at_least: int = 0) -> Iterator[str]:
    """The file's lines from number `line` on: one at a time, or in blocks of `at_least` characters."""
    while text := file.read(at_least) + (last := file.readline(LIMITS["characters in one line"] + 1)):
        check_limit(path, "characters in one line", len(last))
        if not text.isascii() and (bad := re.search("[\udc80-\udcff]", text)):
            line += text.count("\n", 0, bad.start())
            raise DataError(f"{path}, line {line}: the file is binary, or not {file.encoding}. Set data.encoding.")
        line += text.count("\n")
        # Joined files keep their byte-order marks, and one before a quote would hide it.
        yield text.replace("\0", "").replace("\ufeff", "").removesuffix("\n") + "\n"


def _find_separator(request: Request, source: Iterator[str]) -> tuple[str, list[rows.Row]]:
    lines, filled, size = [], 0, 0
    while filled < rows.SAMPLE_LINES and size < _SAMPLE_SIZE and (line := next(source, "")):
        lines.append(line)
        filled, size = filled + (not line.isspace()), size + len(line)
    # A separator that is absent would read the file as one column, which the comma does anyway.
    marks = [mark for mark in SEPARATORS if mark == "," or any(mark in line for line in lines)]
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])):
        marks, lines[0] = [stated[1]], "\n"
    if all(not line.strip(PADDING + "".join(SEPARATORS)) for line in lines):
        raise DataError(f"{request.path} is empty.")
    readings = {mark: rows.sample_rows(_split(request.path, lines, mark, 1, strict=False)) for mark in marks}

    def fit(mark: str) -> tuple[int, int]:
        """The expected names that a separator sets free, then the rows that it cuts alike."""
        widths = Counter(row.fields for row in readings[mark] if row.fields > 1)
        return max((row.matches(request.keys) for row in readings[mark]), default=0), max(widths.values(), default=0)

    best = max(readings, key=fit)
    fewest = 3 if request.default_names and best == "," else 2  # In `1 7 4,5` the comma is a decimal one.
    # Spaces occur inside cells of every kind, so they separate only where nothing else gives enough columns.
    needs_columns = len(request.keys) > 1 and not request.is_list
    if needs_columns and fit(best)[0] < 2 and all(row.fields < fewest for row in readings[best][-2:]):
        spaced = rows.sample_rows(_split(request.path, lines, " ", 1, strict=False))
        if all(row.fields >= fewest for row in spaced[-1:]):
            return " ", spaced
    return best, readings[best]


def _split(path: Path, lines: Iterable[str], mark: str, first: int, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells."""
    # The csv module splits at one character, and takes no space after a closing quote.
    single = mark if len(mark) == 1 else "\x1f"
    padded = re.compile(rf'(?<![^\x{ord(single):02x}]) *("[^"]*(?:""[^"]*)*") *(?=[\x{ord(single):02x}\n]|$)')
    if mark == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    elif mark != single:
        lines = (line.replace(mark, single) for line in lines)
    lines = (padded.sub(r"\1", line) if '" ' in line else line for line in lines)
    reader, line = csv.reader(lines, delimiter=single, skipinitialspace=True, strict=strict), first
    try:
        for cells in reader:
            yield line, cells if mark == single else [cell.replace(single, mark) for cell in cells]
            line = first + reader.line_num
    except csv.Error:
        raise DataError(
            f"{path}, line {line}: a quote is not closed at the end of its cell. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _blocks(path: Path, file: TextIO, layout: rows.Layout) -> Iterator[rows.Block]:
    file.seek(0)
    line, mark = layout.first_line, layout.separator
    for _ in range(line - 1):
        file.readline()
    texts = _lines(path, file, line, BLOCK_CHARACTERS)
    for text in texts:
        plain = pc.split_pattern(pa.array([text[:-1]]), "\n").flatten()
        cells = pc.split_pattern(plain, mark) if mark != " " else pc.ascii_split_whitespace(pc.ascii_trim(plain, " \t"))
        if '"' in text and not pc.all(pc.match_substring_regex(cells.values, '^([^"]*|"[^"]*")$')).as_py():
            # A quoted cell may run on past any block's end, so the slower csv module takes all the rest.
            lines = itertools.chain.from_iterable(map(io.StringIO, itertools.chain([text], texts)))
            rest, size = _split(path, lines, mark, line, strict=True), 1 + BLOCK_CHARACTERS // (8 * len(layout.names))
            while len((block := rows.as_block(itertools.islice(rest, size)))[1]):
                yield block
            return
        unquoted = pa.ListArray.from_arrays(cells.offsets, pc.ascii_trim(cells.values, '"')) if '"' in text else cells
        yield unquoted, np.arange(line, line + len(plain))
        line += len(plain)

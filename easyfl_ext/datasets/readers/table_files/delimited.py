"""Splits a text table into cells, block by block, so that the file is never in memory whole."""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from easyfl_ext.config.decoding import guess_encoding
from easyfl_ext.datasets.readers.table_files import rows
from easyfl_ext.datasets.readers.table_files.arrow import pa, pc
from easyfl_ext.datasets.readers.table_files.limits import LIMITS, check_limit
from easyfl_ext.datasets.readers.table_files.names import PADDING
from easyfl_ext.datasets.readers.table_files.table import ReadOptions, Table
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)

BLOCK_CHARACTERS = 2**22
# On a tie the earlier one wins: commas also occur inside numbers and names.
SEPARATORS = ("::", "\t", ";", "|", ",")
_SEP_LINE = re.compile(r'"?sep=(::|[\t -~])"?[,;\t ]*\n?', re.IGNORECASE)
_SAMPLE_SIZE, _HEAD_LINES = 2**20, 20
# Beside a zero byte these are halves of UTF-16, which must stay whole.
_BETWEEN_WORDS = re.compile(rb'(?<!\0)[-\d.,;:"\t\r\n]+(?!\0)')


def read_delimited(stream: BinaryIO, options: ReadOptions) -> Table:
    path = options.path
    encoding = options.encoding or find_encoding(stream, options)
    try:
        # Bytes that do not decode become lone surrogates, which `_lines` reports with their place.
        file = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise ConfigError(f"data.encoding cannot be {encoding!r}. Give a name such as utf-8 or cp1252.") from None
    if code_page := "" if encoding.lower().startswith("utf") else encoding:
        options.hints.append(f"The file was read in the encoding {encoding}; data.encoding sets another.")
    usual_limit = csv.field_size_limit(LIMITS["characters in one line"])
    try:
        separator, sample, plain_marks = _find_separator(options, file)
        if separator in plain_marks:
            logger.info("%s: quotation marks do not enclose whole cells, so they are read as text.", path)
            options.hints.append("Its quotation marks do not enclose whole cells, so they were read as text.")
        layout = rows.find_layout(options, sample, separator)
        table = rows.build_table(options, layout, _blocks(path, file, layout, separator not in plain_marks))
        table.code_page = code_page
        return table
    except UnicodeError as error:
        raise DataError(f"{path} is damaged, or not in {encoding} ({error}). Set data.encoding.") from None
    finally:
        csv.field_size_limit(usual_limit)


def find_encoding(stream: BinaryIO, options: ReadOptions) -> str:
    return guess_encoding(_sample(options.path, stream), options.path, "set data.encoding", options.code_page)


def _sample(path: Path, stream: BinaryIO) -> bytes:
    """The words of the first lines, and of those that are not plain ASCII, which may come late.

    Repeats, numbers and separators are part of no language, and would only mislead the guess.
    """
    lines, size = list[bytes](), 0
    for at, piece in enumerate(_pieces(path, stream)):
        if at < _HEAD_LINES:
            lines.append(piece)
        elif not piece.isascii():
            found = [line for line in io.BytesIO(piece) if not line.isascii()]
            lines, size = lines + found, size + sum(map(len, found))
            if size >= _SAMPLE_SIZE:
                break
    sample = b"".join({line.translate(None, b"0123456789"): line for line in lines}.values())
    return sample if predates(3) else b" ".join(dict.fromkeys(_BETWEEN_WORDS.split(sample)))


def _pieces(path: Path, stream: BinaryIO) -> Iterator[bytes]:
    """The first lines one by one, and then the rest in blocks."""
    unbroken = 0
    for at in itertools.count():
        piece = stream.read(_SAMPLE_SIZE if at >= _HEAD_LINES else 0) + stream.readline(_SAMPLE_SIZE)
        if not piece:
            return
        unbroken = 0 if b"\n" in piece or b"\r" in piece else unbroken + len(piece)
        check_limit(path, "characters in one line", unbroken // 4)  # No character has more bytes.
        check_limit(path, "bytes", stream.tell())
        yield piece


def _lines(path: Path, file: TextIO, line: int, at_least: int = 0) -> Iterator[str]:
    """The file's lines from number `line` on: one at a time, or in blocks of `at_least` characters."""
    while text := file.read(at_least) + (last := file.readline(LIMITS["characters in one line"] + 1)):
        check_limit(path, "characters in one line", len(last))
        check_limit(path, "bytes", file.buffer.tell())
        if not text.isascii() and (bad := re.search("[\udc80-\udcff]", text)):
            line += text.count("\n", 0, bad.start())
            raise DataError(f"{path}, line {line}: the file is binary, or not {file.encoding}. Set data.encoding.")
        line += text.count("\n")
        # Joined files keep their byte-order marks, and one before a quote would hide it.
        yield text.replace("\0", "").replace("\ufeff", "").removesuffix("\n") + "\n"


def _find_separator(options: ReadOptions, file: TextIO) -> tuple[str, list[rows.SampledRow], set[str]]:
    """The separator, the first rows, and the separators under which a quotation mark is plain text."""
    file.seek(0)
    path, source, lines, filled, size = options.path, _lines(options.path, file, 1), [], 0, 0
    while filled < rows.SAMPLE_LINES and size < _SAMPLE_SIZE and (line := next(source, "")):
        lines.append(line)
        filled, size = filled + (not line.isspace()), size + len(line)
    # A separator that is absent would read the file as one column, which the comma does anyway.
    marks = [mark for mark in SEPARATORS if mark == "," or any(mark in line for line in lines)]
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])):
        marks, lines[0] = [stated[1]], "\n"
    if all(not line.strip(PADDING + "".join(SEPARATORS)) for line in lines):
        raise DataError(f"{options.path} is empty.")
    plain = {"\t"} if "\t" in marks and not predates(3) and _has_stray_quotes(path, file) else set()
    readings = {
        mark: rows.sample_rows(
            enumerate((line[:-1].split(mark) for line in lines), 1)
            if mark in plain
            else _split(path, lines, mark, 1, strict=False)
        )
        for mark in marks
    }

    def fit(mark: str) -> tuple[int, int]:
        """The expected names that a separator sets free, then the rows that it cuts alike."""
        widths = Counter(row.fields for row in readings[mark] if row.fields > 1)
        return max((row.matches(options.keys) for row in readings[mark]), default=0), max(widths.values(), default=0)

    best = max(readings, key=fit)
    fewest = 3 if options.default_names and best == "," else 2  # In `1 7 4,5` the comma is a decimal one.
    # Spaces occur inside cells of every kind, so they separate only where nothing else gives enough columns.
    needs_columns = len(options.keys) > 1 and not options.is_list
    if needs_columns and fit(best)[0] < 2 and all(row.fields < fewest for row in readings[best][-2:]):
        spaced = rows.sample_rows(_split(options.path, lines, " ", 1, strict=False))
        if all(row.fields >= fewest for row in spaced[-1:]):
            return " ", spaced, plain
    return best, readings[best], plain


def _has_stray_quotes(path: Path, file: TextIO) -> bool:
    """Whether a tab-separated file was written without quoting, as many are, and holds quotation marks all the same."""
    file.seek(0)
    texts = itertools.dropwhile(lambda text: '"' not in text, _lines(path, file, 1, BLOCK_CHARACTERS))
    try:
        for _, cells in _split(path, itertools.chain.from_iterable(map(io.StringIO, texts)), "\t", 1, strict=True):
            # Two stray marks may pair up, but then each line between them is a whole row.
            spanned = list(filter(None, "\t".join(cells).split("\n")))
            if len(spanned) > 1 and min(line.count("\t") for line in spanned) >= len(cells) - 1 > 0:
                return True
    except _QuoteError:
        return True
    return False


class _QuoteError(DataError):
    """A quotation mark opens a cell, and none closes it."""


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
        raise _QuoteError(
            f"{path}, line {line}: a quote is not closed at the end of its cell. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _blocks(path: Path, file: TextIO, layout: rows.FileLayout, has_quoting: bool) -> Iterator[rows.Block]:
    file.seek(0)
    line, mark = layout.first_line, layout.separator
    for _ in range(line - 1):
        file.readline()
    texts = _lines(path, file, line, BLOCK_CHARACTERS)
    for text in texts:
        plain = pc.split_pattern(pa.array([text[:-1]]), "\n").flatten()
        cells = pc.split_pattern(plain, mark) if mark != " " else pc.ascii_split_whitespace(pc.ascii_trim(plain, " \t"))
        is_quoted = has_quoting and '"' in text
        if is_quoted and not pc.all(pc.match_substring_regex(cells.values, '^([^"]*|"[^"]*")$')).as_py():
            # A quoted cell may run on past any block's end, so the slower csv module takes all the rest.
            lines = itertools.chain.from_iterable(map(io.StringIO, itertools.chain([text], texts)))
            rest, size = _split(path, lines, mark, line, strict=True), 1 + BLOCK_CHARACTERS // (8 * len(layout.names))
            while len((block := rows.as_block(itertools.islice(rest, size)))[1]):
                yield block
            return
        unquoted = pa.ListArray.from_arrays(cells.offsets, pc.ascii_trim(cells.values, '"')) if is_quoted else cells
        yield unquoted, np.arange(line, line + len(plain))
        line += len(plain)

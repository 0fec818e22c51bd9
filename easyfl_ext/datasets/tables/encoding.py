"""Finds a text file's encoding."""

import codecs
import logging
import re
from pathlib import Path

import charset_normalizer

from easyfl_ext.datasets.tables.files import read_head
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_WINDOWS = [*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "gb18030", "cp949", "cp950"]
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")
# What other alphabets look like in cp1252: runs of accents, or symbols inside a word.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4}|[a-zA-Z][£¥³¹¼¾¿¯][a-zA-Z]|\ufffd")
_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 2**16
_RESAVE = "Save the file again as UTF-8."


def find_encoding(path: Path) -> str:
    """An encoding in which the whole file decodes."""
    head = read_head(path)
    stated = next((name for marks, name in _MARKS if head.startswith(marks)), None) or _unmarked_wide(head)
    start = head.decode(stated or "latin-1", errors="replace")
    if len(_CONTROL.findall(start)) > len(start) / 50 or start.count("\0") > len(start) / 2:
        raise DataError(f"{path} is a binary file. Save the table as CSV or Parquet.")

    encoding = stated or "utf-8"
    bad_line = _undecodable_line(path, encoding)
    if bad_line is None:
        return encoding
    guess = None if stated else _guess_windows(_non_ascii_lines(path))
    if guess is None or _undecodable_line(path, guess) is not None:
        raise DataError(f"{path}, line {bad_line}: the text is damaged, or in an unknown or mixed encoding. {_RESAVE}")
    logger.warning("%s is not UTF-8 and is read as %s. If its letters look wrong, save it as UTF-8.", path, guess)
    return guess


def _unmarked_wide(head: bytes) -> str | None:
    """UTF-32 or UTF-16 without a mark shows in where the zero bytes of digits and separators fall."""
    zeros = [head[offset::4].count(0) / max(len(head) // 4, 1) for offset in range(4)]
    if zeros[2] > 0.9 and zeros[3] > 0.9:
        return "utf-32-le"
    if zeros[0] > 0.9 and zeros[1] > 0.9:
        return "utf-32-be"
    even, odd = (zeros[0] + zeros[2]) / 2, (zeros[1] + zeros[3]) / 2
    if abs(odd - even) > 0.2:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _undecodable_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                decoder.decode(chunk)
        decoder.decode(b"", final=True)
        return None
    except UnicodeError:
        pass
    line = 1
    with path.open(encoding=encoding, errors="replace") as text:
        while part := text.read(_CHUNK_BYTES):
            good, bad, _ = part.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return line


def _non_ascii_lines(path: Path) -> bytes:
    """Only these lines tell code pages apart, and they may come late in the file."""
    sample = bytearray()
    with path.open("rb") as file:
        while len(sample) < _SAMPLE_BYTES and (chunk := file.read(_SAMPLE_BYTES) + file.readline(_CHUNK_BYTES)):
            if not chunk.isascii():
                sample += b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
    return bytes(sample)


def _guess_windows(sample: bytes) -> str | None:
    as_utf8 = sample.decode("utf-8", errors="replace")
    invalid = as_utf8.count("\ufffd")
    if sum(not character.isascii() for character in as_utf8) >= 2 * invalid:
        return None  # Largely UTF-8: a code page would give one name two spellings.
    # Statistics on a few accents pick a code page at random, so the commonest one gets the first try.
    if not _NOT_WESTERN.search(sample.decode("cp1252", errors="replace")):
        return "cp1252"
    best = charset_normalizer.from_bytes(sample, cp_isolation=_WINDOWS).best()
    return best.encoding if best else None

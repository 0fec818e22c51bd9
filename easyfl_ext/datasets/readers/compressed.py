"""Opens a file that may be compressed. The content decides: browsers unpack a download and keep its name."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from easyfl_ext.errors import DataError

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
#: The names of documentation, code and clutter, which lie beside data in folders and archives.
NOT_DATA = re.compile(
    r"\..*|~\$.*|_success|_(common_)?metadata|(readme|licen[cs]e)(\.\w+)?"
    r"|.*\.(md|rst|names|pdf|docx?|html?|json|ya?ml|py|ipynb|png|jpe?g)",
    re.IGNORECASE,
)


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in PACKED_SUFFIXES else file


@contextmanager
def open_unpacked(path: Path) -> Iterator[Any]:
    """A binary file with the content of a gzip, bz2, xz or zip file, or else with the file's own."""
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((opener for mark, opener in _OPENERS.items() if re.match(mark, start)), None)
            with opener(file) if opener else file as content:
                yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or f"{error}. Replace it with a whole copy"
        raise DataError(f"Cannot read {path}: {reason}.") from None


def _open_zip(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if name[-1:] != "/" and not NOT_DATA.fullmatch(Path(name).name)]
    if {"[Content_Types].xml", "mimetype"} & set(names):  # A workbook is a zip file too, and is read whole.
        file.seek(0)
        return file
    if len(names) != 1:
        raise DataError(f"{file.name} is a zip archive of {len(names)} data files ({', '.join(names[:5])}). Unpack it.")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise DataError(f"{file.name} has a password, or a rare kind of compression. Unpack it.") from None


_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"PK(\x03\x04|\x05\x06)": _open_zip,
}

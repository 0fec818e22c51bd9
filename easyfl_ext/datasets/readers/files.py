"""What every reader needs: finding the files under `data.root`, and opening them as people have saved them."""

import bz2
import gzip
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import numpy as np

from easyfl_ext.errors import ConfigError, DataError

_SPLIT_NAMES = {"train": "train", "test": "test", "val": "val", "valid": "val", "validation": "val"}
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
MOST_JSON_LEVELS = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
#: The names of documentation, code and clutter, which lie beside data in folders and archives.
NOT_DATA = re.compile(
    r"\..*|~\$.*|_success|_(common_)?metadata|(readme|licen[cs]e)(\.\w+)?"
    r"|.*\.(md|rst|names|pdf|docx?|html?|json|ya?ml|py|ipynb|png|jpe?g)",
    re.IGNORECASE,
)


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in PACKED_SUFFIXES else file


@contextmanager
def open_unpacked(path: Path) -> Iterator[BinaryIO]:
    """A binary file with the content of a gzip, bz2, xz or zip file, or else with the file's own.

    The content decides, since browsers unpack a download and keep its name.
    """
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((opener for mark, opener in _OPENERS.items() if re.match(mark, start)), None)
            with opener(file) if opener else file as content:
                yield cast(BinaryIO, content)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or f"{error}. Replace it with a whole copy"
        raise DataError(f"Cannot read {path}: {reason}.") from None


def _open_zip(file: BinaryIO) -> IO[bytes]:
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


_OPENERS: dict[bytes, Callable[[BinaryIO], IO[bytes] | BufferedIOBase]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"PK(\x03\x04|\x05\x06)": _open_zip,
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easyfl_ext"


def root_folder(root: str, dataset: str, layout: str) -> Path:
    """`data.root` as an absolute path, which holds in a worker too. `layout` says what belongs in it."""
    if not root:
        raise ConfigError(f"data.dataset={dataset} needs data.root: a folder with {layout}.")
    folder = Path(root).expanduser().absolute()
    if not folder.is_dir():
        raise DataError(f"data.root ({folder}) is not a folder. Give one with {layout}.")
    return folder


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files and those that file managers leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from None
    return [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES]


def split_folders(root: Path) -> dict[str, Path]:
    """The folders under `root` that are named for a split, by "train", "test" and "val"."""
    found: dict[str, Path] = {}
    for entry in visible_entries(root):
        split = _SPLIT_NAMES.get(entry.name.lower())
        if split and entry.is_dir() and found.setdefault(split, entry) != entry:
            raise DataError(f"Both {found[split]} and {entry} hold the {split} data. Keep one of them.")
    return found


def parse_json(text: str, place: object, **options: Any) -> object:
    """`json.loads`, for text that may nest deeply enough to exhaust the stack. `place` names it in the error."""
    if text.count("[") + text.count("{") > MOST_JSON_LEVELS:
        marks = re.sub(rb"\\.", b"", text.encode("utf-8", "replace")).translate(None, _NOT_STRUCTURE)
        brackets = np.frombuffer(b"".join(marks.split(b'"')[::2]), np.uint8)
        if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > MOST_JSON_LEVELS:
            raise DataError(f"{place} nests lists or objects more than {MOST_JSON_LEVELS} levels deep. Flatten it.")
    return json.loads(text, **options)


def read_json(path: Path) -> object:
    """The value of a JSON file, which may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        return parse_json(text, path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Mend it, or get a whole copy."
        ) from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not JSON in UTF-8. Save it as that.") from None
    except DataError:
        raise
    except ValueError:
        raise DataError(f"{path} holds a number with thousands of digits. Mend it, or get a whole copy.") from None

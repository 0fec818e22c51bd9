"""What kind of file a path is, by its content, and which files of a folder are tables."""

import os
import re
from pathlib import Path

from easyfl_ext.datasets.tables.limits import check_limit
from easyfl_ext.errors import DataError

_UNPACK = "Unpack it first."
_EXPORT = "Save the table as CSV or Parquet."
_OTHER_FORMATS = (
    (rb"PK\x03\x04", "a workbook or a zip archive", "Save the sheet as CSV, or unpack the archive."),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook", "Save the sheet as CSV."),
    (rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "compressed", _UNPACK),
    (rb"%PDF-", "a PDF document", _EXPORT),
    (rb"SQLite format 3", "an SQLite database", _EXPORT),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)", "HTML or XML", _EXPORT),
    (rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', "JSON", _EXPORT),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with: git lfs pull"),
)
_NOT_DATA = re.compile(
    r"\..*|~\$.*|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.\w+)?"
    r"|.*\.(md|rst|names|pdf|docx?|html?|json|ya?ml|py|ipynb|png|jpe?g)",
    re.IGNORECASE,
)


def check_file(path: Path) -> None:
    """Refuse whatever is neither text nor Parquet, and say what it is instead."""
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name one table file in it.")
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_file():
        raise DataError(f"{path} is not a regular file. {_EXPORT}")
    check_limit(path, "bytes", path.stat().st_size)
    head = read_head(path)
    for signature, kind, fix in _OTHER_FORMATS:
        if re.match(signature, head):
            raise DataError(f"{path} is {kind}, which is not read. {fix}")


def is_parquet(path: Path) -> bool:
    # A text header may start with PAR1 as well, but no control byte follows it.
    return re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", read_head(path)) is not None


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def table_files(folder: str | os.PathLike[str]) -> list[Path]:
    """A folder's files by name, without hidden files, documentation and code."""
    try:
        entries = sorted(Path(folder).expanduser().iterdir())
        return [entry for entry in entries if entry.is_file() and not _NOT_DATA.fullmatch(entry.name)]
    except OSError as error:
        raise DataError(f"{folder} cannot be read: {error.strerror}.") from None

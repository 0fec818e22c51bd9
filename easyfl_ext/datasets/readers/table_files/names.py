"""Column names: how they are cleaned, compared and looked up."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from easyfl_ext.errors import DataError, suggest

# Spaces, and the invisible marks that exports and joined files leave around a cell.
PADDING = " \t\n\r\0\x1a\u00a0\u2009\u200b\u202f\u3000\ufeff"


def clean_name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell.strip(PADDING)).split())


def name_key(name: str) -> str:
    """Equal for names that differ only in case, spaces, underscores and hyphens.

    Args:
        name: A column's name.
    """
    return re.sub(r"[ _-]", "", clean_name(name)).casefold() or clean_name(name)


def find_name(path: Path, name: str, columns: Sequence[str], *hints: str) -> str:
    if name in columns:
        return name
    key = name_key(name)
    matches = [column for column in columns if name_key(column) == key]
    if not matches:
        raise DataError(" ".join([f"{path} has no column {shown(name)}.", suggest(name, columns), *hints]))
    if len(matches) > 1:
        raise DataError(f"{path}: {shown(name)} could be {' or '.join(map(shown, matches))}. Spell it exactly.")
    return matches[0]


def check_distinct(place: str, names: Sequence[str], *hints: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(" ".join([f"{place}: {count} columns are named {shown(name)}. Rename one.", *hints]))


def with_repeats_numbered(names: Sequence[str]) -> list[str]:
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    return numbered


def shown(value: str) -> str:
    """A cell as a message quotes it: short, and on one line.

    Args:
        value: A cell or a name.
    """
    return repr(value if len(value) <= 60 else value[:57] + "...")

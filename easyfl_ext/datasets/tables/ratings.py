"""Reads who rated what, from MovieLens files or any table."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.tables.arrow import release_memory
from easyfl_ext.datasets.tables.files import table_files
from easyfl_ext.datasets.tables.names import find_name, name_key, shown
from easyfl_ext.datasets.tables.reader import read_table
from easyfl_ext.datasets.tables.table import Table
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)

_USERS = ("user", "customer", "member", "reviewer")
_ITEMS = ("item", "movie", "film", "product", "book", "song", "track", "business")
USUAL_NAMES = {
    "user": (*_USERS, *(f"{name}id" for name in _USERS), "uid", "username"),
    "item": (*_ITEMS, *(f"{name}id" for name in _ITEMS), "iid", "isbn", "asin"),
    "rating": ("rating", "ratings", "score", "stars", "overall", "bookrating"),
}
_MOVIELENS_COLUMNS = ("user", "item", "rating", "timestamp")


@dataclass(frozen=True, eq=False)
class Ratings:
    """One rating a pair, sorted by (user, item). `users` and `items` index the id lists, which are sorted as text."""

    user_ids: list[str]
    item_ids: list[str]
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    values: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.values)

    def digest(self) -> str:
        """Equal for files that hold the same ratings, however they are written."""
        digest = hashlib.blake2b(json.dumps([self.user_ids, self.item_ids]).encode(), digest_size=8)
        for column, kind in ((self.users, "<i4"), (self.items, "<i4"), (self.values, "<f4")):
            digest.update(np.ascontiguousarray(column, kind).data)
        return digest.hexdigest()


def read_ratings(
    path: str | os.PathLike[str],
    user_column: str = "",
    item_column: str = "",
    rating_column: str = "",
    highest: float = 5.0,
    decimal: str = "",
) -> Ratings:
    """Read a ratings file, or the one in a folder. A column that is not named is found by its usual names."""
    file = _ratings_file(Path(os.path.expanduser(path)))
    named = {"user": user_column, "item": item_column, "rating": rating_column}
    in_file_order = _read_rows(file, named, highest, decimal)
    release_memory()
    return _last_of_each_pair(file, in_file_order)


def _ratings_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    tables = table_files(path)
    candidates = [file for file in tables if file.name.lower() == "u.data" or file.stem.lower() == "ratings"] or tables
    if not candidates:
        raise DataError(f"{path} holds no table. Set data.root to the ratings file, or to the folder that it is in.")
    if len(candidates) > 1:
        names = ", ".join(file.name for file in candidates[:10])
        raise DataError(f"{path} holds several tables ({names}). Set data.root to the one with the ratings.")
    return candidates[0]


def _read_rows(file: Path, named: dict[str, str], highest: float, decimal: str) -> Ratings:
    table = read_table(
        file,
        expected=[name for role, given in named.items() for name in ([given] if given else USUAL_NAMES[role])],
        decimal=decimal,
        default_names=_MOVIELENS_COLUMNS,
        select=lambda columns: _choose_columns(file, columns, named),
    )
    if not table.has_header and table.separator not in ("\t", "::"):
        logger.warning("%s has no header, so its columns are taken to be user, item and rating.", file)
    user, item, rating = table.columns
    values = _values(table, rating, highest)
    user_ids, users = _sorted_ids(table, user)
    item_ids, items = _sorted_ids(table, item)
    return Ratings(user_ids, item_ids, users, items, values)


def _choose_columns(file: Path, columns: list[str], named: dict[str, str]) -> list[str]:
    chosen = {role: find_name(file, name, columns) for role, name in named.items() if name}
    if len(set(chosen.values())) < len(chosen):
        raise DataError("data.user_column, data.item_column and data.rating_column must name different columns.")
    for role in (role for role, name in named.items() if not name):
        found = [name for name in columns if name_key(name) in USUAL_NAMES[role] and name not in chosen.values()]
        if len(found) != 1:
            raise DataError(
                f"{file} has {'more than one' if found else 'no'} column with a usual name for the {role}. "
                f"Set data.{role}_column to one of: {', '.join(map(shown, (found or columns)[:40]))}."
            )
        chosen[role] = found[0]
    return [chosen[role] for role in named]


def _values(table: Table, column: str, highest: float) -> NDArray[np.float32]:
    try:
        values = table.numbers(column)
    except DataError as error:
        # Other tables may leave a cell empty; here that would only lead to the next error.
        fix = f"remove the row. Ratings run from 0 to sgdmf.R = {highest:g}"
        raise DataError(str(error).replace("leave the cell empty", fix)) from None
    # Parquet's float32 puts 4.3 a little above 4.3.
    wrong = ~((values >= 0) & (values <= max(highest, float(np.float32(highest)))))
    if not wrong.any():
        return values.astype(np.float32)
    row = int(wrong.argmax())
    place, cell = table.where(row, column), shown(table.cell(row, column))
    scale = f"0 to sgdmf.R = {highest:g}"
    if np.isnan(values[row]):
        raise DataError(f"{place}: the rating is missing ({cell}). Give one from {scale}, or remove the row.")
    fix = "shift the scale to start at 0" if values[row] < 0 else "set sgdmf.R to the top of the scale"
    raise DataError(f"{place}: the rating {cell} is outside {scale}. Correct it, or {fix}.")


def _sorted_ids(table: Table, column: str) -> tuple[list[str], NDArray[np.int32]]:
    codes, ids = table.text(column)
    if codes.min() < 0:
        raise DataError(f"{table.where(int(codes.argmin()), column)}: the id is empty. Fill it in, or remove the row.")
    order = sorted(range(len(ids)), key=ids.__getitem__)
    rank = np.empty(len(ids), dtype=np.int32)
    rank[order] = np.arange(len(ids))
    return [ids[code] for code in order], rank[codes]


def _last_of_each_pair(file: Path, rows: Ratings) -> Ratings:
    pairs = rows.users.astype(np.int64) * len(rows.item_ids) + rows.items
    order = np.argsort(pairs)
    pairs = pairs[order]
    is_new = np.concatenate(([True], pairs[1:] != pairs[:-1]))
    del pairs
    if not is_new.all():
        example = order[is_new.argmin()]
        order = np.maximum.reduceat(order, np.flatnonzero(is_new))
        logger.warning(
            "%s repeats pairs of user and item, such as %s and %s. The last rating of a pair counts; %d left out.",
            file,
            shown(rows.user_ids[rows.users[example]]),
            shown(rows.item_ids[rows.items[example]]),
            len(rows) - len(order),
        )
    return Ratings(rows.user_ids, rows.item_ids, rows.users[order], rows.items[order], rows.values[order])

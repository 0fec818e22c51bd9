"""Reads who rated what, from MovieLens files or any table."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.files import unpacked_name
from easyfl_ext.datasets.readers.table_files.arrow import release_memory
from easyfl_ext.datasets.readers.table_files.names import find_name, name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import coded_columns
from easyfl_ext.datasets.readers.table_files.reader import read_table, table_files
from easyfl_ext.datasets.readers.table_files.table import Table
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)

_USERS = ("user", "customer", "member", "reviewer")
_ITEMS = ("item", "movie", "film", "product", "book", "song", "track", "business")
#: The names by which the user, item and rating columns are found.
USUAL_NAMES = {
    "user": (*_USERS, *(f"{name}id" for name in _USERS), "uid", "username"),
    "item": (*_ITEMS, *(f"{name}id" for name in _ITEMS), "iid", "isbn", "asin"),
    "rating": ("rating", "ratings", "score", "stars", "overall", "bookrating"),
}
_USUAL_FILE = re.compile(r"u\.data|ratings(\.[^.]*)?", re.IGNORECASE)
# What spreadsheets and pandas make of whole numbers. 1E+12 and NaN stand for many ids, and 7.0 and 1,000 for one.
_LOST_ID = re.compile(r"[\d.,]+[eE]\+\d+|NaN|nan|NULL|#N/A")
_REFORMATTED_ID = re.compile(r"(\d+)[.,]0{1,2}|(\d{1,3}(?:[ ,.]\d{3})+)")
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
    highest_key: str = "highest",
    **form: str | Sequence[object],
) -> Ratings:
    """Read who rated what. A column that is not named is found by its usual names.

    Args:
        path: a ratings file, or the folder that has one.
        user_column: the name of the users' column.
        item_column: that of the items'.
        rating_column: that of the ratings'.
        highest: the top of the scale, which starts at 0.
        decimal: as for `read_table`.
        highest_key: what errors call `highest`.
        **form: `read_table`'s `columns`, `encoding` and `missing_values`; a rating that is such a code is left out.
            `real_values` are ids that only look damaged, such as 1E+12.
    """
    file = _ratings_file(Path(os.path.expanduser(path)))
    named = {"user": user_column, "item": item_column, "rating": rating_column}
    in_file_order = _read_rows(file, named, highest, highest_key, {"decimal": decimal, **form})
    release_memory()
    return _last_of_each_pair(file, in_file_order)


def _ratings_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    tables = table_files(path)
    candidates = [file for file in tables if _USUAL_FILE.fullmatch(unpacked_name(file).name)] or tables
    if not candidates:
        raise DataError(f"{path} holds no table. Set data.root to the ratings file, or to the folder that it is in.")
    if len(candidates) > 1:
        names = ", ".join(file.name for file in candidates[:10])
        raise DataError(f"{path} holds several tables ({names}). Set data.root to the one with the ratings.")
    return candidates[0]


def _read_rows(file: Path, named: dict[str, str], highest: float, key: str, form: Tree) -> Ratings:
    table = read_table(
        file,
        expected=[name for role, given in named.items() for name in ([given] if given else USUAL_NAMES[role])],
        default_names=_MOVIELENS_COLUMNS,
        select=lambda columns: _choose_columns(file, columns, named),
        **form,
    )
    if not (table.has_header or form.get("columns") or table.separator in ("\t", "::") or predates(3)):
        raise DataError(
            f"{file} has no header, so it does not say which column is the user and which the item. "
            f"Name each column, in order, as in data.columns=[{','.join(_MOVIELENS_COLUMNS[:3])}]."
        )
    user, item, rating = table.columns
    for name in coded_columns(form.get("missing_values", ())):
        table.find(name)
    values = _values(table, rating, highest, key, bool(form.get("missing_values")))
    if not (rated := ~np.isnan(values)).all():
        logger.info("%s: %s rows have no rating (data.missing_values), and are left out.", file, (~rated).sum())
    for column in () if predates(3) else (user, item):
        _refuse_changed_ids(table, column, form.get("real_values", ()))
    user_ids, users = _sorted_ids(table, user, rated)
    item_ids, items = _sorted_ids(table, item, rated)
    return Ratings(user_ids, item_ids, users, items, values[rated])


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


def _values(table: Table, column: str, highest: float, key: str, may_lack: bool) -> NDArray[np.float32]:
    try:
        values = table.numbers(column)
    except DataError as error:
        # Other tables may leave a cell empty; here that would only lead to the next error.
        fix = f"remove the row. Ratings run from 0 to {key} = {highest:g}"
        raise DataError(str(error).replace("leave the cell empty", fix)) from None
    # Parquet's float32 puts 4.3 a little above 4.3.
    wrong = ~((values >= 0) & (values <= max(highest, float(np.float32(highest)))))
    if may_lack and not np.isnan(values).all():
        wrong &= ~np.isnan(values)
    if not wrong.any():
        return values.astype(np.float32)
    row = int(wrong.argmax())
    place, cell = table.where(row, column), shown(table.cell(row, column))
    scale = f"0 to {key} = {highest:g}"
    if np.isnan(values[row]):
        raise DataError(f"{place}: the rating is missing ({cell}). Give one from {scale}, or remove the row.")
    fix = "shift the scale to start at 0" if values[row] < 0 else f"set {key} to the top of the scale"
    raise DataError(f"{place}: the rating {cell} is outside {scale}. Correct it, or {fix}.")


def _sorted_ids(table: Table, column: str, rows: NDArray[np.bool_]) -> tuple[list[str], NDArray[np.int32]]:
    codes, ids = table.text(column)
    if codes.min() < 0:
        raise DataError(f"{table.where(int(codes.argmin()), column)}: the id is empty. Fill it in, or remove the row.")
    codes = codes[rows]
    order = sorted(np.flatnonzero(np.bincount(codes)).tolist(), key=ids.__getitem__)
    rank = np.empty(len(ids), dtype=np.int32)
    rank[order] = np.arange(len(order))
    return [ids[code] for code in order], rank[codes]


def _refuse_changed_ids(table: Table, column: str, real_values: Sequence[str]) -> None:
    """An export that rewrites ids makes one user of several, or two of one."""
    codes, ids = table.text(column)
    known = set(ids)
    for code, cell in enumerate(ids):
        found = _REFORMATTED_ID.fullmatch(cell)
        plain = found and (found[1] or re.sub(r"\D", "", found[2]))
        if (plain in known or _LOST_ID.fullmatch(cell)) and cell not in real_values:
            likeness = f"{shown(plain)} in another form" if plain else "what an export has left of other ids"
            raise DataError(
                f"{table.where(int((codes == code).argmax()), column)}: the id {shown(cell)} looks like {likeness}. "
                "Export the ids as text or, if it is an id of its own, list it in data.real_values."
            )


def _last_of_each_pair(file: Path, rows: Ratings) -> Ratings:
    pairs = rows.users.astype(np.int64) * len(rows.item_ids) + rows.items
    order = np.argsort(pairs)
    pairs = pairs[order]
    is_new = np.concatenate(([True], pairs[1:] != pairs[:-1]))
    del pairs
    if not is_new.all():
        example = order[is_new.argmin()]
        user, item = rows.user_ids[rows.users[example]], rows.item_ids[rows.items[example]]
        order = np.maximum.reduceat(order, np.flatnonzero(is_new))
        logger.warning(
            "%s repeats pairs of user and item, such as %s and %s. The last rating of a pair counts; %d left out.",
            *(file, shown(user), shown(item), len(rows) - len(order)),
        )
    return Ratings(rows.user_ids, rows.item_ids, rows.users[order], rows.items[order], rows.values[order])

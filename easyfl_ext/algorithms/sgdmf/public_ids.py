"""The public lists of users and items. A model that is sized by them shows nothing of who has rated, or what."""

import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig

from easyfl_ext.config import escaped
from easyfl_ext.datasets import ID_BYTES, check_fits
from easyfl_ext.datasets.readers.table_files import USUAL_NAMES, Ratings, name_key, read_table, shown
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.privacy import predates

logger = logging.getLogger(__name__)


def spell_id(name: object) -> str:
    """As the reader spells ids."""
    return unicodedata.normalize("NFC", str(name).strip())


def on_public_lists(source: Ratings, conf: DictConfig) -> Ratings:
    """The ratings by the lists `sgdmf.user_ids` and `sgdmf.item_ids`, where given, less those of other ids."""
    sides = {"user": (source.user_ids, source.users), "item": (source.item_ids, source.items)}
    given = [role for role in sides if conf.get("sgdmf", {}).get(f"{role}_ids") not in (None, "")]
    if not given:
        return source
    for role in given:
        (own_ids, rows), listed = sides[role], _listed(role, conf)
        places = {name: place for place, name in enumerate(listed)}
        moved = np.array([places.get(spell_id(name), -1) for name in own_ids], dtype=np.int32)[rows]
        if len(unlisted := rows[moved < 0]):
            example = f"such as {shown(own_ids[unlisted[0]])}"
            if len(unlisted) == len(rows):
                raise DataError(
                    f"sgdmf.{role}_ids lists none of the ratings' {role}s, {example}. "
                    f"It begins with {shown(listed[0])}. Spell the ids as the ratings do."
                )
            if not (conf.sgdmf.drop_unlisted or predates(3)):
                raise DataError(
                    f"sgdmf.{role}_ids does not list the {role}s of {len(unlisted)} of the {len(rows)} ratings, "
                    f"{example}. Complete the list, or set sgdmf.drop_unlisted=true to leave those ratings out."
                )
        sides[role] = listed, moved
    (user_ids, users), (item_ids, items) = sides.values()
    kept = np.flatnonzero((users >= 0) & (items >= 0))
    kept = kept[np.argsort(users[kept].astype(np.int64) * len(item_ids) + items[kept], kind="stable")]
    return Ratings(user_ids, item_ids, users[kept], items[kept], source.values[kept])


def _listed(role: str, conf: DictConfig) -> list[str]:
    """Sorted as text, as the reader sorts ids."""
    key, given = f"sgdmf.{role}_ids", conf.sgdmf[f"{role}_ids"]
    if isinstance(given, ListConfig) and all(type(name) in (str, int) for name in given):
        ids = [spell_id(name) for name in given]
    elif not isinstance(given, str):
        raise ConfigError(f"{key} must be a table file, a range such as 1..610, or a list of ids, not {given!r}.")
    elif ends := re.fullmatch(r"([0-9]+)\.\.([0-9]+)", given.strip()):
        first, last = int(ends[1]), int(ends[2])
        check_fits((last - first) * ID_BYTES, f"The ids of {key}={given}", "List them in a file.")
        ids = [str(number).zfill(len(ends[1])) for number in range(first, last + 1)]
    else:
        file = Path(given).expanduser().absolute()
        # A resume may start in another folder.
        conf.sgdmf[f"{role}_ids"] = escaped(str(file))
        ids = _read_ids(file, role, conf.data)
    if not ids or "" in ids:
        raise DataError(f"{key} has {'an empty id' if ids else 'no id'}. List every {role} once.")
    name, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise DataError(
            f"{key} has {shown(name)} {count} times. List every {role} once, from a source other than the ratings."
        )
    return sorted(ids)


def _read_ids(file: Path, role: str, data: Any) -> list[str]:
    if data.root and Path(data.root).expanduser().resolve() == file.resolve():
        raise ConfigError(f"sgdmf.{role}_ids is the ratings file, which is private. Give a list that is public.")
    named = [data[f"{role}_column"]] if data[f"{role}_column"] else []

    def choose(columns: list[str]) -> list[str]:
        for names in (list(map(name_key, named)), USUAL_NAMES[role], ["id"]):
            if len(found := [column for column in columns if name_key(column) in names]) == 1:
                logger.info(
                    "sgdmf.%s_ids is the column %s of %s (see data.%s_column).", role, shown(*found), file, role
                )
                return found
        raise DataError(
            f"{file} needs a header row, with one column named '{role}' or as data.{role}_column is. "
            f"Its first row has: {', '.join(map(shown, columns[:40]))}."
        )

    table = read_table(
        file, expected=[*named, *USUAL_NAMES[role], "id"], select=choose, encoding=data.encoding, is_list=True
    )
    codes, ids = table.text(table.columns[0])
    return [ids[code] if code >= 0 else "" for code in codes.tolist()]

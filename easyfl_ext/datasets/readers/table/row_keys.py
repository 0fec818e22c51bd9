"""The columns by which a table's rows are held out: whose each row is, and when it was taken."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.datasets.holdout import RowKeys
from easyfl_ext.datasets.readers.table.source import TableSource, recoded
from easyfl_ext.datasets.readers.table.suspect_values import are_serial_texts, names_a_person, names_an_id, spelling_key
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.dates import read_times
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.version import predates

#: As `data.group_column`, it says that no column groups the rows.
NO_GROUPS = "none"
#: With fewer values, or with more rows for each unless it is named after people, a column of ids lists categories.
FEWEST_GROUPS, MOST_ROWS_A_GROUP = 10, 50


def group_column(data: DictConfig) -> str:
    return "" if data.group_column.lower() == NO_GROUPS else data.group_column


def read_row_keys(
    source: TableSource, data: DictConfig, clients: TextColumn | None, features: Mapping[str, object]
) -> RowKeys:
    """Ids count within a client, as each hospital numbers its own patients."""
    if data.folds and data.fold >= data.folds:
        raise ConfigError(f"data.fold counts from 0, so with data.folds={data.folds} it is at most {data.folds - 1}.")
    groups = times = None
    if name := group_column(data):
        source.require(name)
        groups = _groups(ids := source.categories(name), clients)
        _require_filled(source, name, groups < 0, "group")
        if not data.local_ids and (extra := len(np.unique(groups)) - len(np.unique(_groups(ids, None)))):
            raise DataError(
                f"{source.path}: ids in {shown(name)} come again at another client, {extra:,} times. One person could "
                "then be trained on at one and tested at another. If each client numbers its own people, set "
                "data.local_ids=true. If they are the same people, give each one's rows to one client."
            )
    elif not (data.group_column or data.partition_file or predates(3)):
        refuse_repeated_ids(source, data, clients, features)
    if data.time_column:
        codes = source.form["missing_values"]
        times = np.concatenate([read_times(own, data.time_column, data.date_format, codes) for own in source.tables])
        _require_filled(source, data.time_column, np.isnan(times), "time")
    return RowKeys(groups, times, data.folds, data.fold)


def _require_filled(source: TableSource, name: str, is_empty: NDArray[np.bool_], what: str) -> None:
    if is_empty.any():
        raise DataError(f"{source.where(int(is_empty.argmax()), name)} is empty. Give every row its {what}.")


def _groups(ids: TextColumn, clients: TextColumn | None) -> NDArray[np.int64]:
    """A number for each id at each client, and -1 for none. P07 and p7 are one: joining two people leaks nothing."""
    places: dict[str, int] = {}
    keys = {value: re.sub(r"(?<!\d)0+(?=\d)", "", spelling_key(value)) for value in ids.values}
    codes = recoded(ids, {value: places.setdefault(key, len(places)) for value, key in keys.items()}).astype(np.int64)
    return codes if clients is None else np.where(codes < 0, -1, codes + clients.codes * np.int64(len(places)))


def refuse_repeated_ids(
    source: TableSource, data: DictConfig, clients: TextColumn | None, features: Mapping[str, object]
) -> None:
    for name, ids in _likely_ids(source, data, features):
        groups = _groups(ids, clients)
        rows, count = int((groups >= 0).sum()), len(np.unique(groups[groups >= 0]))
        # An id that changes only with the client is another name for it.
        is_within_clients = clients is None or count > len(clients.values)
        has_small_groups = rows <= MOST_ROWS_A_GROUP * len(ids.values) or names_a_person(name)
        if len(ids.values) >= FEWEST_GROUPS and count < rows and is_within_clients and has_small_groups:
            raise DataError(
                f"{source.path}: {shown(name)} looks like an id, and repeats: {rows:,} rows have {count:,} values. "
                "With one person's rows in training and in the test, the figures would be too good. If it says whose a "
                f"row is, name it in data.group_column. If no column does, set data.group_column={NO_GROUPS}."
            )


def _likely_ids(
    source: TableSource, data: DictConfig, features: Mapping[str, object]
) -> Iterator[tuple[str, TextColumn]]:
    """A column that is no feature counts too, as a model knows a person by their other values."""
    roles = (data.client_column, data.time_column, data.event_column, *data.targets)
    taken = {source.find(name) for name in roles if name and source.has(name)}
    texts = {source.find(name): column for name, column in features.items() if isinstance(column, TextColumn)}
    for name in (name for name in source.columns if name not in taken):
        if names_a_person(name) or names_an_id(name):
            try:
                yield name, source.categories(name)
            except DataError:  # It holds neither numbers nor text.
                continue
        elif name in texts and are_serial_texts(texts[name].values):
            yield name, texts[name]

"""Decides which columns are the client, the targets and the features, and reads each as numbers or as text."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.datasets.holdout import RowKeys
from easyfl_ext.datasets.readers.table.events import read_events
from easyfl_ext.datasets.readers.table.row_keys import group_column, read_row_keys
from easyfl_ext.datasets.readers.table.source import TableSource, recoded, texts_by_column
from easyfl_ext.datasets.readers.table.suspect_values import (
    is_likely_id,
    likely_codes,
    look_alikes,
    missing_words,
    spelling_key,
)
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import code_key, codes_of, is_number
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
Column = NDArray[np.float64] | TextColumn

TARGET_TYPES = ("regression", "classification")
#: The classes of a target in `data.positive`.
TWO_CLASSES = ["negative", "positive"]
MOST_TARGETS = MOST_CATEGORIES = 1000
#: Whole numbers are taken for classes up to this many distinct ones.
MOST_NUMBERED_CLASSES = 10
#: Up to this many texts are categories even where few of them repeat.
FEW_CATEGORIES = 20
_MAY_BE_FEATURES = ("data.client_column", "data.time_column")
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?[^\d\s.,]\D{0,7}")


@dataclass
class Columns:
    """Features and targets by name, and each row's client where the table has any. A text target holds classes."""

    features: dict[str, Column]
    targets: dict[str, Column]
    clients: TextColumn | None
    #: The encoding of files that are not Unicode.
    code_page: str = ""
    #: Each row's place among those of the files, if some were left out.
    source_rows: NDArray[np.intp] | None = None
    #: Where the target is a time: 1 if it ended in the event, and 0 if it is censored.
    events: NDArray[np.float64] | None = None
    keys: RowKeys = field(default_factory=RowKeys)

    def select(self, rows: NDArray[np.bool_]) -> "Columns":
        def cut(column: Column) -> Column:
            return TextColumn(column.codes[rows], column.values) if isinstance(column, TextColumn) else column[rows]

        return Columns(
            {name: cut(column) for name, column in self.features.items()},
            {name: cut(column) for name, column in self.targets.items()},
            self.clients and TextColumn(self.clients.codes[rows], self.clients.values),
            self.code_page,
            np.flatnonzero(rows) if self.source_rows is None else self.source_rows[rows],
            events=None if self.events is None else self.events[rows],
            keys=self.keys.select(rows),
        )

    def __len__(self) -> int:
        return len(is_filled(next(iter(self.targets.values()))))

    def targets_with_gaps(self) -> list[str]:
        return [name for name, column in self.targets.items() if not is_filled(column).all()]

    def digest(self) -> str:
        """Equal for files that hold the same values, however they are written."""
        digest = hashlib.blake2b(digest_size=8)
        for column in [*self.features.values(), *self.targets.values(), *([self.clients] if self.clients else [])]:
            if isinstance(column, TextColumn):
                digest.update(column.codes.astype("<i4").tobytes() + repr(column.values).encode())
            else:
                digest.update(np.nan_to_num(column, nan=np.inf).astype("<f8").tobytes())
        digest.update(b"" if self.events is None else (self.events == 1).tobytes())
        for key in (self.keys.groups, self.keys.times):
            digest.update(b"" if key is None else key.astype("<f8").tobytes())
        return digest.hexdigest()


def is_filled(column: Column) -> NDArray[np.bool_]:
    return column.codes >= 0 if isinstance(column, TextColumn) else ~np.isnan(column)


def open_table(data: DictConfig, may_lack_targets: bool = False) -> tuple[TableSource, list[str], set[str]]:
    """The config's rows, the names of its features, and the columns that it declares to be categories."""
    if not data.root:
        raise ConfigError("data.dataset=table needs data.root: a table file, or a folder with a file for each client.")
    if len(data.targets) > MOST_TARGETS:
        raise ConfigError(f"data.targets is past the limit of {MOST_TARGETS:,} columns. Name fewer.")
    keys = filter(None, [data.client_column, group_column(data), data.time_column])
    source = TableSource(data.root, [*keys, *data.targets, *data.features], data)
    if not data.targets:
        choices = listed(source.columns, 40)
        raise ConfigError(f"Name the columns to predict, as in data.targets=[A,B]. {source.path} has {choices}.")
    targets = list(data.targets)
    if may_lack_targets:
        targets = list(filter(source.has, targets)) or targets
    names = _feature_names(source, data, targets)
    for table in () if data.features or predates(3) else source.tables:
        if table.left_out:
            raise DataError(
                f"{table.path}: {table.left_out[0]}, cannot be a feature. Mend it, or name the others in data.features."
            )
    return source, names, _stated_categories(source, names, data)


def read_columns(data: DictConfig) -> Columns:
    """The columns that the config's `data` section names, less the rows that have no target at all."""
    types = stated_types(data)
    source, names, categories = open_table(data)
    columns = Columns(
        {name: read_feature(source, name, source.find(name) in categories, bool(data.features)) for name in names},
        {
            name: source.numbers(name) if data.event_column else read_target(source, name, types.get(name, ""))
            for name in data.targets
        },
        read_clients(source, data.client_column),
        source.code_page,
    )
    columns.keys = read_row_keys(source, data, columns.clients, columns.features)
    refuse_suspects(source, columns, data)
    if with_events(columns, source, data).events is not None:
        _check_events(source, columns, data.event_column)
    return with_targets(columns)


def with_events(columns: Columns, source: TableSource, data: DictConfig) -> Columns:
    if data.event_column:
        (times,) = columns.targets.values()
        if isinstance(times, TextColumn):
            raise DataError("The other sites read the time as classes. Set data.event_column at every site.")
        columns.events = read_events(source, data, times)
    return columns


def _check_events(source: TableSource, columns: Columns, name: str) -> None:
    """Of a whole table. One site among several may have seen no event."""
    events = numbered_classes(np.where(is_filled(*columns.targets.values()), cast(np.ndarray, columns.events), np.nan))
    if "1" not in events.values:
        raise DataError(
            f"{source.path}: by {shown(name)} no row with a time has an event, so there is nothing to learn. "
            "Check data.event_column and data.positive."
        )
    if (positive := source.positive.get(name_key(name))) and len(events.values) > 1:
        _check_positive(source, name, events, positive)


def with_targets(columns: Columns) -> Columns:
    usable = np.logical_or.reduce([is_filled(target) for target in columns.targets.values()])
    if usable.all():
        return columns
    for name, column in () if predates(3) else columns.features.items():
        if (filled := is_filled(column)).any() and not filled[usable].any():
            raise DataError(
                f"The feature {shown(name)} is filled in only in rows that have no target, so nothing would be learnt "
                "from it. Copy its values to the other rows, or name the other columns in data.features."
            )
    logger.warning("%s of %s rows have no target, and are left out.", f"{(~usable).sum():,}", f"{len(usable):,}")
    return columns.select(usable)


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(shown, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def stated_types(data: DictConfig) -> dict[str, str]:
    by_key, types = {name_key(name): name for name in data.targets}, {}
    for name, kind in data.target_types.items():
        target = name if name in data.targets else by_key.get(name_key(str(name)))
        if target is None:
            raise ConfigError(f"data.target_types names '{name}', which is no target. {suggest(name, data.targets)}")
        if kind not in TARGET_TYPES:
            raise ConfigError(f"data.target_types cannot make '{name}' a '{kind}'. {suggest(kind, TARGET_TYPES)}")
        types[target] = kind
    for name, values in texts_by_column("data.positive", data.positive).items():
        if name_key(name) == name_key(data.event_column):
            continue
        if (target := by_key.get(name_key(name))) is None:
            raise ConfigError(f"data.positive names '{name}', which is no target. {suggest(name, data.targets)}")
        if not values:
            raise ConfigError(f"data.positive lists no value for '{name}'. List those of the positive class.")
        if types.setdefault(target, "classification") != "classification":
            raise ConfigError(f"data.positive makes classes of '{name}'. Take it out of data.target_types.")
    if data.event_column and (len(data.targets) != 1 or "classification" in types.values()):
        raise ConfigError("With data.event_column, data.targets is the one column of times, and has no classes.")
    return {data.targets[0]: "regression"} if data.event_column else types


def _feature_names(source: TableSource, data: DictConfig, targets: list[str]) -> list[str]:
    """Sorted, so that the order of a file's columns does not affect a run."""
    roles: dict[str, str] = {}
    clients = [data.client_column] if data.client_column else []
    for key, names in (
        ("data.targets", targets),
        ("data.event_column", [data.event_column] if data.event_column else []),
        ("data.client_column", clients),
        ("data.group_column", [group_column(data)] if group_column(data) else []),
        ("data.time_column", [data.time_column] if data.time_column else []),
        ("data.features", data.features),
    ):
        for name in names:
            column = source.find(name)
            # The client may be a feature too: that is how a global model learns who a row is from. So may a year.
            if column in roles and not (key == "data.features" and roles[column] in _MAY_BE_FEATURES):
                place = f"twice in {key}" if roles[column] == key else f"in both {roles[column]} and {key}"
                raise ConfigError(f"The column {shown(column)} is named {place}. Name it once.")
            roles[column] = key
    features = list(data.features) or [column for column in source.columns if column not in roles]
    if not features:
        raise DataError(f"{source.path} has no column to predict from, beside the targets and the client.")
    return sorted(features, key=lambda name: (name_key(name), name))


def _stated_categories(source: TableSource, features: list[str], data: DictConfig) -> set[str]:
    """The columns that are categories even where they hold numbers. A client's id always is one."""
    columns = set(map(source.find, features))
    for name in data.categories:
        if source.find(name) not in columns:
            raise ConfigError(
                f"data.categories names {shown(name)}, which is no feature. List it in data.features too or, "
                "if it is a target, use data.target_types."
            )
    return set(map(source.find, filter(None, [*data.categories, data.client_column])))


def read_clients(source: TableSource, column: str) -> TextColumn | None:
    if not column:
        return source.file_stems() if source.is_folder else None
    source.require(column)
    clients = source.text(column)
    if (empty := clients.codes < 0).any():
        raise DataError(f"{source.where(int(empty.argmax()), column)} is empty. Give every row its client.")
    warn_of_look_alikes(column, clients.values)
    return clients


def read_feature(source: TableSource, name: str, is_category: bool, is_listed: bool) -> Column:
    source.require(name)
    if not is_category and source.is_numeric(name):
        return source.numbers(name)
    column = source.categories(name)
    fix = "Turn it into numbers, or name the other columns in data.features."
    _check_categories(source, name, column, is_category or is_listed, fix)
    warn_of_look_alikes(name, column.values)
    return column


def read_target(source: TableSource, name: str, stated: str, stated_by: str = "data.target_types") -> Column:
    column, reason = typed_target(source, name, stated)
    if not is_filled(column).any():
        raise DataError(f"{source.path}: the target {shown(name)} has no values. Take it out of data.targets.")
    if positive := source.positive.get(name_key(name)):
        _check_positive(source, name, cast(TextColumn, column), positive)
        stated_by = "data.positive"
    if isinstance(column, TextColumn):
        check_classes(source, name, column, bool(stated))
        if len(column.values) < 2:
            raise DataError(
                f"{source.path}: the target {shown(name)} is {shown(column.values[0])} wherever it is filled in, "
                "so there is nothing to learn. Write out the other classes, or take it out of data.targets."
            )
    _refuse_slips(source, {name: column}, {})
    kind = f"classification into {listed(column.values)}" if isinstance(column, TextColumn) else "regression"
    reason = f"{stated_by} says" if stated else f"{reason} (data.target_types overrules this)"
    gaps = int((~is_filled(column)).sum())
    logger.info("Target %s: %s, as %s.%s", shown(name), kind, reason, f" {gaps:,} rows lack it." if gaps else "")
    return column


def typed_target(source: TableSource, name: str, stated: str) -> tuple[Column, str]:
    if stated == "regression":
        return source.numbers(name), ""
    if stated:
        column = _written_classes(source, name)
        if positive := set(map(spelling_key, source.positive.get(name_key(name), ()))):
            places = {value: int(spelling_key(value) in positive) for value in column.values}
            column = TextColumn(recoded(column, places), list(TWO_CLASSES))
        return column, ""
    if not source.is_numeric(name):
        return source.categories(name), "it holds text"
    values = source.numbers(name)
    filled = ~np.isnan(values)
    distinct = np.unique(values[filled])
    if (distinct != np.round(distinct)).any():
        return values, "it holds fractions"
    if not 2 <= len(distinct) <= min(MOST_NUMBERED_CLASSES, filled.sum() // 2):
        return values, f"it holds {len(distinct):,} different whole numbers"
    return numbered_classes(values), "it holds a few whole numbers"


def _written_classes(source: TableSource, name: str) -> TextColumn:
    is_text = not source.is_numeric(name) or _holds_codes(source, name)
    return source.categories(name) if is_text else numbered_classes(source.numbers(name))


def _check_positive(source: TableSource, name: str, column: TextColumn, positive: Sequence[str]) -> None:
    """A grade that no row has is ordinary. A word that none has is likelier misspelt."""
    written = _written_classes(source, name).values
    known = set(map(spelling_key, written))
    if absent := [value for value in positive if spelling_key(value) not in known and not is_number(value)]:
        problem = f"no row has {listed(absent)}"
    elif len(found := np.unique(column.codes[is_filled(column)])) < 2:
        problem = f"every row is {TWO_CLASSES[found[0]]}, so there is nothing to learn"
    else:
        return
    raise DataError(
        f"{source.path}: the target {shown(name)} holds {listed(written)}. By data.positive, {problem}. "
        "List there the values of the positive class alone."
    )


def numbered_classes(values: NDArray[np.float64]) -> TextColumn:
    distinct = np.unique(values[is_filled(values)])
    codes = np.where(is_filled(values), np.searchsorted(distinct, values), -1).astype(np.int32)
    return TextColumn(codes, list(map(class_name, distinct.tolist())))


def class_name(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")


def check_classes(source: TableSource, name: str, column: TextColumn, is_stated: bool) -> None:
    _check_categories(source, name, column, is_stated, "Choose a target that holds numbers or a few classes.")


def _holds_codes(source: TableSource, name: str) -> bool:
    """Whether cells such as 007 or 3b would lose their meaning as numbers."""
    try:
        source.numbers(name)
    except DataError:
        return True
    return any(re.match(r"0\d", value) for value in source.categories(name).values)


def _check_categories(source: TableSource, name: str, column: TextColumn, is_meant: bool, fix: str) -> None:
    count, rows = len(column.values), int(is_filled(column).sum())
    if count > MOST_CATEGORIES:
        problem = f"which is past the limit of {MOST_CATEGORIES:,} categories"
    elif not is_meant and count > max(FEW_CATEGORIES, rows / 2):
        problem = "so it holds ids, dates, numbers with units or free text, and not categories"
    else:
        if count > 1 and all(map(_NUMBER_WITH_UNIT.fullmatch, column.values)):
            logger.warning(
                "The column %s is read as categories (%s). If it is a quantity, take the unit out of its cells.",
                *(shown(name), listed(column.values, 2)),
            )
        return
    raise DataError(
        f"{source.path}: the column {shown(name)} has {count:,} different values in {rows:,} rows "
        f"({listed(column.values, 2)}), {problem}. {fix}"
    )


def refuse_suspects(source: TableSource, columns: Columns, data: DictConfig) -> None:
    """Refuse ids among the features, likely codes for a missing value and slips in a target, unless `data` has them."""
    numbers = {name: column for name, column in columns.features.items() if not isinstance(column, TextColumn)}
    ids = [] if data.features else [name for name in numbers if is_likely_id(name, numbers[name])]
    if ids and not predates(3):
        others = [name for name in columns.features if name not in ids]
        example = f", as in {assignment('data.features', others)}" if 0 < len(others) <= 12 else ""
        raise DataError(
            f"{source.path}: {listed(ids)} looks like an id or a row number, from which a model would learn who is "
            f"who. Name the columns to predict from in data.features{example}. Any column that is named there is used."
        )
    _refuse_slips(source, columns.targets, numbers)


def _refuse_slips(
    source: TableSource, targets: Mapping[str, Column], features: Mapping[str, NDArray[np.float64]]
) -> None:
    suspects = {name: code_names(likely_codes(values)) for name, values in features.items()}
    for name, column in targets.items():
        if not isinstance(column, TextColumn):
            suspects[name] = code_names(likely_codes(column))
        elif source.is_numeric(name) and not _holds_codes(source, name):
            suspects[name] = code_names(likely_codes(source.numbers(name)))
        elif name_key(name) in source.positive:
            suspects[name] = missing_words(source.categories(name).values)
        else:
            suspects[name] = missing_words(column.values)
    refuse_codes(source, suspects)
    for name, column in targets.items():
        if isinstance(column, TextColumn):
            refuse_look_alikes(name, column.values, source.form["real_values"])


def code_names(codes: Iterable[float]) -> list[str]:
    # Seven digits, as Parquet's float32 puts -999.9 a little beside -999.9.
    return [class_name(float(f"{code:.7g}") if code % 1 else code) for code in codes]


def refuse_codes(source: TableSource, suspects: Mapping[str, Sequence[str]]) -> None:
    """`suspects` has each column's likely codes for a missing value. One error names all that are not stated."""
    form = source.form
    real = set(map(code_key, form["real_values"]))
    found = {name: [code for code in codes if code_key(code) not in real] for name, codes in suspects.items()}
    codes = list(dict.fromkeys(code for codes in found.values() for code in codes))
    if codes and not predates(3):
        places = [f"{listed(own)} in {shown(name)}" for name, own in found.items() if own]
        more = f"; and more in {len(places) - 6:,} other columns" if len(places) > 6 else ""
        as_real, stated = assignment("data.real_values", form["real_values"] + codes), form["missing_values"]
        if isinstance(stated, dict):
            lists = (
                f"{_in_yaml(name)}: {_list_in_yaml(codes_of(stated, name) + own)}" for name, own in found.items() if own
            )
            as_missing = f"data.missing_values={{{', '.join(lists)}}}"
        else:
            as_missing = (
                assignment("data.missing_values", stated + codes) + ", which empties such cells in every column"
            )
        raise DataError(
            f"{source.path} seems to hold codes for a missing value: {'; '.join(places[:6])}{more}. If so, set "
            f"{as_missing}. If they mean what they say, set {as_real}."
        )


def refuse_look_alikes(name: str, classes: Sequence[str], real_values: Sequence[str]) -> None:
    groups = [group for group in look_alikes(classes) if len(set(group) - set(real_values)) > 1]
    if groups and not predates(3):
        meant = [*real_values, *(value for group in groups for value in group if value not in real_values)]
        raise DataError(
            f"The target {shown(name)} has the classes {listed(groups[0])}, which look like one. Write them alike "
            f"or, if they do differ, set {assignment('data.real_values', meant)}."
        )


def warn_of_look_alikes(name: str, values: Sequence[str]) -> None:
    """Ids often differ in case alone, and a feature's two spellings each get their input, so every figure holds."""
    for first, second, *_ in look_alikes(values)[:1]:
        logger.warning(
            "In the column %s, %s and %s count as different values. If they are one, write them alike.",
            *(shown(name), shown(first), shown(second)),
        )


def assignment(key: str, values: Sequence[str]) -> str:
    """A list as a command line takes it."""
    return f"{key}={_list_in_yaml(values)}"


def _list_in_yaml(values: Sequence[str]) -> str:
    return f"[{','.join(map(_in_yaml, values))}]"


def _in_yaml(value: str) -> str:
    """What YAML would read as something else stands in quotes."""
    plain = r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z]\w*|-?[1-9]\d*(\.\d*[1-9])?"
    return value if re.fullmatch(plain, value) else json.dumps(value, ensure_ascii=False)

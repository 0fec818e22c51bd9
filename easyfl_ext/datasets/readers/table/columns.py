"""Decides which columns are the client, the targets and the features, and reads each as numbers or as text."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.datasets.readers.table.source import Source
from easyfl_ext.datasets.readers.table.suspects import is_likely_id, likely_codes
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import MISSING, code_key
from easyfl_ext.errors import ConfigError, DataError, suggest

logger = logging.getLogger(__name__)
Column = NDArray[np.float64] | TextColumn

TARGET_TYPES = ("regression", "classification")
MOST_TARGETS = MOST_CATEGORIES = 1000
#: Whole numbers are taken for classes up to this many distinct ones.
MOST_NUMBERED_CLASSES = 10
#: Up to this many texts are categories even where few of them repeat.
FEW_CATEGORIES = 20
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?[^\d\s.,]\D{0,7}")


@dataclass
class Columns:
    """Features and targets by name, and each row's client where the table has any. A text target holds classes."""

    features: dict[str, Column]
    targets: dict[str, Column]
    clients: TextColumn | None

    def select(self, rows: NDArray[np.bool_]) -> "Columns":
        def cut(column: Column) -> Column:
            return TextColumn(column.codes[rows], column.values) if isinstance(column, TextColumn) else column[rows]

        return Columns(
            {name: cut(column) for name, column in self.features.items()},
            {name: cut(column) for name, column in self.targets.items()},
            self.clients and TextColumn(self.clients.codes[rows], self.clients.values),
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
        return digest.hexdigest()


def is_filled(column: Column) -> NDArray[np.bool_]:
    return column.codes >= 0 if isinstance(column, TextColumn) else ~np.isnan(column)


def open_table(data: DictConfig, may_lack_targets: bool = False) -> tuple[Source, list[str], set[str]]:
    """The config's rows, the names of its features, and the columns that it declares to be categories."""
    if not data.root:
        raise ConfigError("data.dataset=table needs data.root: a table file, or a folder with a file for each client.")
    if len(data.targets) > MOST_TARGETS:
        raise ConfigError(f"data.targets is past the limit of {MOST_TARGETS:,} columns. Name fewer.")
    source = Source(data.root, [*filter(None, [data.client_column]), *data.targets, *data.features], data)
    if not data.targets:
        choices = listed(source.columns, 40)
        raise ConfigError(f"Name the columns to predict, as in data.targets=[A,B]. {source.path} has {choices}.")
    targets = list(data.targets)
    if may_lack_targets:
        targets = list(filter(source.has, targets)) or targets
    names = _feature_names(source, data, targets)
    return source, names, _stated_categories(source, names, data)


def read_columns(data: DictConfig) -> Columns:
    """The columns that the config's `data` section names, less the rows that have no target at all."""
    types = stated_types(data)
    source, names, categories = open_table(data)
    columns = Columns(
        {name: read_feature(source, name, source.find(name) in categories, bool(data.features)) for name in names},
        {name: read_target(source, name, types.get(name, "")) for name in data.targets},
        read_clients(source, data.client_column),
    )
    warn_of_suspects(source, columns, bool(data.features))
    return with_targets(columns)


def with_targets(columns: Columns) -> Columns:
    usable = np.logical_or.reduce([is_filled(target) for target in columns.targets.values()])
    if usable.all():
        return columns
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
    return types


def _feature_names(source: Source, data: DictConfig, targets: list[str]) -> list[str]:
    """Sorted, so that the order of a file's columns does not affect a run."""
    roles: dict[str, str] = {}
    clients = [data.client_column] if data.client_column else []
    for key, names in (
        ("data.targets", targets),
        ("data.client_column", clients),
        ("data.features", data.features),
    ):
        for name in names:
            column = source.find(name)
            # The client may be a feature too: that is how a global model learns who a row is from.
            if column in roles and (roles[column], key) != ("data.client_column", "data.features"):
                place = f"twice in {key}" if roles[column] == key else f"in both {roles[column]} and {key}"
                raise ConfigError(f"The column {shown(column)} is named {place}. Name it once.")
            roles[column] = key
    features = list(data.features) or [column for column in source.columns if column not in roles]
    if not features:
        raise DataError(f"{source.path} has no column to predict from, beside the targets and the client.")
    return sorted(features, key=lambda name: (name_key(name), name))


def _stated_categories(source: Source, features: list[str], data: DictConfig) -> set[str]:
    """The columns that are categories even where they hold numbers. A client's id always is one."""
    columns = set(map(source.find, features))
    for name in data.categories:
        if source.find(name) not in columns:
            raise ConfigError(
                f"data.categories names {shown(name)}, which is no feature. List it in data.features too or, "
                "if it is a target, use data.target_types."
            )
    return set(map(source.find, filter(None, [*data.categories, data.client_column])))


def read_clients(source: Source, column: str) -> TextColumn | None:
    if not column:
        return source.file_stems() if source.is_folder else None
    source.require(column)
    clients = source.text(column)
    if (empty := clients.codes < 0).any():
        raise DataError(f"{source.where(int(empty.argmax()), column)} is empty. Give every row its client.")
    warn_of_look_alikes(column, clients.values)
    return clients


def read_feature(source: Source, name: str, is_category: bool, is_listed: bool) -> Column:
    source.require(name)
    if not is_category and source.is_numeric(name):
        return source.numbers(name)
    column = source.categories(name)
    fix = "Turn it into numbers, or name the other columns in data.features."
    _check_categories(source, name, column, is_category or is_listed, fix)
    return column


def read_target(source: Source, name: str, stated: str, stated_by: str = "data.target_types") -> Column:
    column, reason = typed_target(source, name, stated)
    if not is_filled(column).any():
        raise DataError(f"{source.path}: the target {shown(name)} has no values. Take it out of data.targets.")
    if isinstance(column, TextColumn):
        check_classes(source, name, column, bool(stated))
        if len(column.values) < 2:
            raise DataError(
                f"{source.path}: the target {shown(name)} is {shown(column.values[0])} wherever it is filled in, "
                "so there is nothing to learn. Write out the other classes, or take it out of data.targets."
            )
        if words := [value for value in column.values if value.lower() in MISSING]:
            logger.warning(
                "Target %s has a class %s. If it means missing, set data.missing_values.", shown(name), listed(words)
            )
    kind = f"classification into {listed(column.values)}" if isinstance(column, TextColumn) else "regression"
    reason = f"{stated_by} says" if stated else f"{reason} (data.target_types overrules this)"
    gaps = int((~is_filled(column)).sum())
    logger.info("Target %s: %s, as %s.%s", shown(name), kind, reason, f" {gaps:,} rows lack it." if gaps else "")
    return column


def typed_target(source: Source, name: str, stated: str) -> tuple[Column, str]:
    if stated == "regression":
        return source.numbers(name), ""
    if not source.is_numeric(name):
        return source.categories(name), "it holds text"
    if stated and _holds_codes(source, name):
        return source.categories(name), ""
    values = source.numbers(name)
    filled = ~np.isnan(values)
    distinct = np.unique(values[filled])
    if not stated:
        if (distinct != np.round(distinct)).any():
            return values, "it holds fractions"
        if not 2 <= len(distinct) <= min(MOST_NUMBERED_CLASSES, filled.sum() // 2):
            return values, f"it holds {len(distinct):,} different whole numbers"
    return numbered_classes(values), "it holds a few whole numbers"


def numbered_classes(values: NDArray[np.float64]) -> TextColumn:
    distinct = np.unique(values[is_filled(values)])
    codes = np.where(is_filled(values), np.searchsorted(distinct, values), -1).astype(np.int32)
    return TextColumn(codes, list(map(class_name, distinct.tolist())))


def class_name(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")


def check_classes(source: Source, name: str, column: TextColumn, is_stated: bool) -> None:
    _check_categories(source, name, column, is_stated, "Choose a target that holds numbers or a few classes.")


def _holds_codes(source: Source, name: str) -> bool:
    """Whether cells such as 007 or 3b would lose their meaning as numbers."""
    try:
        source.numbers(name)
    except DataError:
        return True
    return any(re.match(r"0\d", value) for value in source.categories(name).values)


def _check_categories(source: Source, name: str, column: TextColumn, is_meant: bool, fix: str) -> None:
    count, rows = len(column.values), int(is_filled(column).sum())
    if count > MOST_CATEGORIES:
        problem = f"which is past the limit of {MOST_CATEGORIES:,} categories"
    elif not is_meant and count > max(FEW_CATEGORIES, rows / 2):
        problem = "so it holds ids, dates, numbers with units or free text, and not categories"
    else:
        warn_of_look_alikes(name, column.values)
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


def warn_of_suspects(source: Source, columns: Columns, are_features_listed: bool) -> None:
    numbers = {name: column for name, column in columns.features.items() if not isinstance(column, TextColumn)}
    if not are_features_listed and (ids := [name for name in numbers if is_likely_id(name, numbers[name])]):
        logger.warning(
            "%s looks like an id or a row number, and is a feature. Name the features in data.features.", listed(ids)
        )
    for name, column in columns.targets.items():
        if not isinstance(column, TextColumn):
            numbers[name] = column
        elif source.is_numeric(name) and not _holds_codes(source, name):
            numbers[name] = source.numbers(name)
    holders: dict[str, list[str]] = {}
    for name, values in numbers.items():
        if codes := likely_codes(values):
            holders.setdefault(",".join(f"{code:.15g}" for code in codes), []).append(name)
    for spelled, names in holders.items():
        logger.warning(
            "In %s, %s lies apart from the other values. If it means missing, set data.missing_values=[%s].",
            *(listed(names), spelled, spelled),
        )


def warn_of_look_alikes(name: str, values: Sequence[str]) -> None:
    """Such values stay distinct, as they may be meant to, but more often one is a slip."""
    firsts: dict[str, str] = {}
    for value in values:
        key = code_key("".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip("."))
        if firsts.setdefault(key, value) != value:
            logger.warning(
                "In the column %s, %s and %s count as different values. If they are one, write them alike.",
                *(shown(name), shown(firsts[key]), shown(value)),
            )
            return

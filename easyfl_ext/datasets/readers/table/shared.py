"""One schema and one preprocessing for tables that lie at several sites, from what each tells of its own."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal, TypeVar, cast

import numpy as np
from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.readers.table import columns as reading
from easyfl_ext.datasets.readers.table import rare_values
from easyfl_ext.datasets.readers.table.columns import Column, Columns, is_filled, listed
from easyfl_ext.datasets.readers.table.dataset import encode, training_rows, undivided
from easyfl_ext.datasets.readers.table.preprocessing import (
    Categories,
    Encoding,
    Preprocessing,
    Rows,
    Scale,
    refuse_constant,
)
from easyfl_ext.datasets.readers.table.row_keys import read_row_keys
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import MISSING
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)
Found = TypeVar("Found")
#: Where in `extra` a table that has no preprocessing yet leaves its `Statistics`.
STATISTICS = "statistics"


@dataclass
class TargetSurvey:
    #: `undecided` are a few whole numbers, which are classes only if all sites together have few.
    kind: Literal["numbers", "categories", "undecided", "empty"]
    filled: int
    values: list[str]


@dataclass
class Survey:
    """How one site would read its columns."""

    features: dict[str, Literal["numbers", "categories", "empty"]]
    targets: dict[str, TargetSurvey]


@dataclass
class Schema:
    """Whether each feature holds categories, and each target's classes, or None where it is a regression."""

    features: dict[str, bool]
    targets: dict[str, list[str] | None]


@dataclass
class Moments:
    """A column of numbers over one site's training rows: its count, and its sum and sum of squares in another form."""

    count: int
    mean: float
    deviation: float


@dataclass
class Statistics:
    rows: int
    numbers: dict[str, Moments]
    categories: dict[str, list[str]]
    #: The targets that some row lacks.
    gaps: list[str]


@dataclass
class SharedTable:
    """What the sites have agreed on so far. The `Preprocessing` is in its plain form."""

    schema: Schema
    preprocessing: dict[str, object] | None
    gaps: list[str]


# At a site.


def survey(data: DictConfig, least: int) -> Survey:
    source, features, categories = reading.open_table(data, may_lack_targets=True)
    types, found = reading.stated_types(data), Survey({}, {})
    for name in features:
        column = reading.read_feature(source, name, source.find(name) in categories, bool(data.features))
        kind: Literal["numbers", "categories"] = "categories" if isinstance(column, TextColumn) else "numbers"
        found.features[name] = "empty" if _is_empty(column, least) else kind
    found.targets = {name: survey_target(source, name, types.get(name, ""), least) for name in data.targets}
    return found


def _is_empty(column: Column, least: int) -> bool:
    """NA in every cell is what a column of numbers looks like at a site that does not measure it."""
    if isinstance(column, TextColumn):
        return sum(count for value, count in rare_values.counts(column).items() if value.lower() not in MISSING) < least
    return int(is_filled(column).sum()) < least


def _check_may_leave(name: str, column: Column, least: int) -> None:
    """A person may have many rows, so a column of many texts, which may be names, needs consent."""
    most = min(reading.FEW_CATEGORIES, max(3, int(is_filled(column).sum()) // 3))
    if isinstance(column, TextColumn) and (count := len(rare_values.frequent(column, least))) > most:
        raise DataError(
            f"The column {shown(name)} has {count} different texts, which would all leave this site. "
            "If they may, list it in data.categories. If they are names or ids, list the others in data.features."
        )


def survey_target(source: TableSource, name: str, stated: str, least: int) -> TargetSurvey:
    column = reading.typed_target(source, name, stated)[0]
    # Rounded, or else the difference from the site's size would count the rows of a rare class.
    if not (filled := int(is_filled(column).sum()) // least * least):
        logger.warning(
            "%s has too few values for the target %s. The other sites' rows must teach it.", source.path, shown(name)
        )
        return TargetSurvey("empty", 0, [])
    if not stated and source.is_numeric(name):
        column = reading.numbered_classes(source.numbers(name))
        if not _may_be_classes(column):
            return TargetSurvey("numbers", filled, [])
        return TargetSurvey("undecided", filled, rare_values.frequent(column, least))
    if not isinstance(column, TextColumn):
        return TargetSurvey("numbers", filled, [])
    reading.check_classes(source, name, column, bool(stated))
    return TargetSurvey("categories", filled, rare_values.frequent(column, least))


def _may_be_classes(numbered: TextColumn) -> bool:
    values = numbered.values
    return len(values) <= reading.MOST_NUMBERED_CLASSES and all(float(value).is_integer() for value in values)


def shared_table(shared: SharedTable, least: int, keeps_categories: bool, conf: DictConfig) -> DataBundle:
    """A site's rows, read as agreed. Before there is a preprocessing, dividing them gives their `Statistics`."""
    whole, blanked = _read(conf.data, shared.schema, least)

    def after_division(divided: DataBundle) -> DataBundle:
        columns = rare_values.protected(whole, training_rows(divided), least)
        if shared.preprocessing is None:
            divided.extra = {STATISTICS: _statistics(columns, training_rows(divided))}
            return divided
        if keeps_categories:
            columns.features |= {name: own for name, own in whole.features.items() if isinstance(own, TextColumn)}
        agreed = Preprocessing.from_plain(shared.preprocessing)
        altered = blanked.union(rare_values.altered(whole, columns, agreed, training_rows(divided)))
        return _marked(encode(columns, agreed, shared.gaps, conf, divided), altered)

    return undivided(whole, conf, after_division)


def divided_table(least: int, conf: DictConfig) -> DataBundle:
    """For a site that plays one client of a table. It fits the preprocessing itself, and tells the server of it."""
    whole = reading.read_columns(conf.data)
    true = dict(whole.targets)
    for name, column in true.items():
        whole.targets[name] = own_classes(name, column, least) if isinstance(column, TextColumn) else column
    blanked, whole = rare_values.blanked(true, whole.targets), reading.with_targets(whole)

    def after_division(divided: DataBundle) -> DataBundle:
        columns = rare_values.protected(whole, rows := training_rows(divided), least)
        fitted = Preprocessing.fit(columns, rows)
        fitted = replace(fitted, features={name: _with_other(own) for name, own in fitted.features.items()})
        altered = blanked.union(rare_values.altered(whole, columns, fitted, rows))
        return _marked(encode(columns, fitted, columns.targets_with_gaps(), conf, divided), altered)

    return undivided(whole, conf, after_division)


def _marked(encoded: DataBundle, altered: set[str]) -> DataBundle:
    cast(IndexedDataset, encoded.train).altered = frozenset(altered)
    return encoded


def own_classes(name: str, column: TextColumn, least: int) -> TextColumn:
    if len(classes := rare_values.frequent(column, least)) < 2:
        raise DataError(f"The target {shown(name)} has no two classes of site.min_count={least} rows. Lower that key.")
    return rare_values.as_classes(name, column, classes, least)


def _with_other(encoding: Encoding) -> Encoding:
    is_open = isinstance(encoding, Categories) and rare_values.OTHER in encoding.values
    return replace(cast(Categories, encoding), other=rare_values.OTHER) if is_open else encoding


def _read(data: DictConfig, schema: Schema, least: int) -> tuple[Columns, set[str]]:
    """Also the targets that rows of a rare class have lost."""
    source, own_features, categories = reading.open_table(data, may_lack_targets=True)
    # The server names columns here, and must not get to read one that the site has not offered.
    for role, agreed, own in (("features", schema.features, own_features), ("targets", schema.targets, data.targets)):
        if sorted(map(name_key, agreed)) != sorted(map(name_key, own)):
            raise DataError(f"The run's {role} are {listed(list(agreed))}, and here {listed(own)}. Set data.{role}.")
    features: dict[str, Column] = {}
    for name, has_categories in schema.features.items():
        column = reading.read_feature(source, name, source.find(name) in categories, bool(data.features))
        if isinstance(column, TextColumn) != has_categories:
            if not _is_empty(column, least):
                kind = "categories" if has_categories else "numbers"
                raise DataError(f"The other sites read {shown(name)} as {kind}.")
            column = source.categories(name) if has_categories else np.full(len(source), np.nan)
        if not data.features and source.find(name) not in categories:
            _check_may_leave(name, column, least)
        features[name] = column
    types = {name_key(name): kind for name, kind in reading.stated_types(data).items()}
    found = {
        name: source.numbers(name) if classes is None else _classes_in(source, name, types.get(name_key(name), ""))
        for name, classes in schema.targets.items()
    }
    keys = read_row_keys(source, data, None, features)
    reading.refuse_suspects(source, Columns(features, found, None), data)
    targets = {
        name: rare_values.as_classes(name, own, schema.targets[name] or [], least)
        if isinstance(own, TextColumn)
        else own
        for name, own in found.items()
    }
    columns = Columns(features, targets, None, source.code_page, keys=keys)
    return reading.with_targets(reading.with_events(columns, source, data)), rare_values.blanked(found, targets)


def _classes_in(source: TableSource, name: str, stated: str) -> TextColumn:
    if not source.is_numeric(name) and stated != "classification":
        return source.categories(name)
    column = reading.typed_target(source, name, stated)[0] if stated else reading.numbered_classes(source.numbers(name))
    # By naming guesses as classes, a server could else search for a row's value.
    if not isinstance(column, TextColumn) or not (stated or _may_be_classes(column)):
        raise DataError(f"The other sites read the target {shown(name)} as classes. Set data.target_types everywhere.")
    return column


def agreed_classes(schema: Schema, least: int, source: TableSource, name: str) -> TextColumn:
    """The column of classes that goes with a site's texts."""
    (classes,) = schema.targets.values()
    return rare_values.as_classes(name, _classes_in(source, name, "classification"), classes or [], least)


def _statistics(columns: Columns, rows: Rows) -> Statistics:
    found = Statistics(len(rows), {}, {}, columns.targets_with_gaps())
    for name, column in (columns.features | columns.targets).items():
        if not isinstance(column, TextColumn):
            scale = Scale.fit(column[rows])
            found.numbers[name] = Moments(int(is_filled(column[rows]).sum()), scale.mean, scale.deviation)
        elif name in columns.features:
            found.categories[name] = Categories.fit(column, rows).values
    return found


# At the server.


def agree_on_schema(surveys: Mapping[str, Survey], real_values: Sequence[str]) -> Schema:
    """The schema that the pooled table would have. Names are spelt as at the first site."""
    schema = Schema({}, {})
    for name, kinds in _by_column("features", {site: own.features for site, own in surveys.items()}).items():
        schema.features[name] = _one_kind(name, kinds, "data.categories") != "numbers"
    for name, found in _by_column("targets", {site: own.targets for site, own in surveys.items()}).items():
        decided = {site: own.kind for site, own in found.items() if own.kind != "undecided"}
        kind = _one_kind(name, decided, "data.target_types")
        values = _in_order({value for own in found.values() for value in own.values})
        filled = sum(own.filled for own in found.values())
        if not filled or (kind == "categories" and len(values) < 2):
            raise DataError(
                f"The target {shown(name)} has {listed(values) or 'no value'} alone, at all the sites. "
                "A site tells only of classes that site.min_count of its rows have."
            )
        if kind == "empty" and (rare_values.OTHER in values or len(values) < 2):
            raise DataError(
                f"The target {shown(name)} holds whole numbers, of which the sites tell too few (site.min_count) to "
                "see if they are classes. Set data.target_types at every site."
            )
        words = {value for own in found.values() if own.kind == "categories" for value in own.values}
        for site, own in found.items():
            if words and own.kind == "undecided" and own.values and words.isdisjoint(own.values):
                raise DataError(
                    f"The target {shown(name)} is {listed(own.values)} at the site '{site}', and "
                    f"{listed(sorted(words))} elsewhere. Write the classes alike or, if they do differ, "
                    "set data.target_types at every site."
                )
        is_few = kind == "empty" and 2 <= len(values) <= min(reading.MOST_NUMBERED_CLASSES, filled // 2)
        schema.targets[name] = values if kind == "categories" or is_few else None
        reading.refuse_look_alikes(name, schema.targets[name] or [], real_values)
    return schema


def _by_column(role: str, by_site: Mapping[str, Mapping[str, Found]]) -> dict[str, dict[str, Found]]:
    (first, names), keyed = next(iter(by_site.items())), {}
    for site, own in by_site.items():
        keyed[site] = {name_key(name): found for name, found in own.items()}
        if odd := [
            name for name in (*names, *own) if (name_key(name) in keyed[site]) != (name_key(name) in keyed[first])
        ]:
            raise DataError(
                f"Only one of the sites '{first}' and '{site}' has {listed(odd)} among its {role}. "
                f"List the same data.{role} at every site."
            )
    return {name: {site: own[name_key(name)] for site, own in keyed.items()} for name in names}


def _one_kind(name: str, kinds: Mapping[str, str], key: str) -> str:
    sites = {kind: site for site, kind in kinds.items() if kind != "empty"}
    if len(sites) > 1:
        raise DataError(
            f"The column {shown(name)} holds numbers at the site '{sites['numbers']}', and categories at "
            f"'{sites['categories']}'. Mend its cells, or name it in {key} at every site."
        )
    return next(iter(sites), "empty")


def _in_order(values: set[str]) -> list[str]:
    """As one table's classes are: numbers by their value, and texts, such as 007, by their letters."""
    try:
        if all(reading.class_name(float(value)) == value for value in values - {rare_values.OTHER}):
            return sorted(values, key=lambda value: math.inf if value == rare_values.OTHER else float(value))
    except ValueError:
        pass
    return sorted(values)


def number_columns(schema: Schema) -> list[str]:
    return [name for name, kind in (schema.features | schema.targets).items() if not kind]


def fits(statistics: Statistics, schema: Schema) -> bool:
    numbers = set(number_columns(schema))
    return (
        statistics.numbers.keys() == numbers
        and statistics.categories.keys() == schema.features.keys() - numbers
        and all(len(values) <= reading.MOST_CATEGORIES for values in statistics.categories.values())
        and all(
            0 <= own.count <= statistics.rows and math.isfinite(own.mean) and 0 <= own.deviation < math.inf
            for own in statistics.numbers.values()
        )
    )


def agree_on_preprocessing(schema: Schema, parts: Sequence[Statistics]) -> SharedTable:
    def scale(name: str) -> Scale:
        return _pooled([part.numbers[name] for part in parts], sum(part.rows for part in parts))

    features: dict[str, Encoding] = {
        name: _with_other(Categories(sorted({value for part in parts for value in part.categories[name]})))
        if is_text
        else scale(name)
        for name, is_text in schema.features.items()
    }
    targets: dict[str, Encoding] = {
        name: scale(name) if classes is None else Categories(classes) for name, classes in schema.targets.items()
    }
    for name, encoding in features.items():
        if isinstance(encoding, Categories):
            reading.warn_of_look_alikes(name, encoding.values)
    preprocessing = Preprocessing(features, targets)
    preprocessing.check_size(1)
    for name, encoding in targets.items():
        if isinstance(encoding, Scale) and not encoding.deviation:
            refuse_constant(name, reading.class_name(encoding.mean))
    return SharedTable(schema, asdict(preprocessing), [name for name in targets if any(name in p.gaps for p in parts)])


def _pooled(parts: Sequence[Moments], rows: int) -> Scale:
    """By the parts' own deviations and those of their means, as a difference of sums of squares would cancel."""
    parts = [part for part in parts if part.count]
    count = sum(part.count for part in parts)
    if len({part.mean for part in parts}) <= 1 and not any(part.deviation for part in parts):
        return Scale(parts[0].mean if parts else 0.0, 0.0, 0 < count < rows)
    mean = math.fsum(part.count / count * part.mean for part in parts)
    spreads = (math.sqrt(part.count / count) * math.hypot(part.deviation, part.mean - mean) for part in parts)
    return Scale(mean, math.hypot(*spreads), count < rows)

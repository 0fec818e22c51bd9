"""Takes out of a site's columns what fewer than `site.min_count` rows hold, before anything is computed from them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from easyfl_ext.datasets.readers.table.columns import Column, Columns, is_filled, listed
from easyfl_ext.datasets.readers.table.preprocessing import Categories, Preprocessing, Rows
from easyfl_ext.datasets.readers.table.source import recoded
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)
OTHER = "other"


def counts(column: TextColumn) -> dict[str, int]:
    found = np.bincount(column.codes[column.codes >= 0], minlength=len(column.values))
    return dict(zip(column.values, found.tolist(), strict=True))


def frequent(column: TextColumn, least: int) -> list[str]:
    """The values that `least` rows hold, and `other` if the rest together have that many."""
    held = counts(column)
    kept = [value for value, count in held.items() if count >= least]
    has_rest = sum(count for count in held.values() if count < least) >= least
    return kept + [OTHER] * (has_rest and OTHER not in kept)


def as_classes(name: str, column: TextColumn, classes: Sequence[str], least: int) -> TextColumn:
    """A target in the run's `classes`. A rare class that they lack is `other`, or else its rows have no target."""
    places = {value: place for place, value in enumerate(classes)}
    unknown = {value: count for value, count in counts(column).items() if value not in places}
    if usual := [value for value, count in unknown.items() if count >= least]:
        raise DataError(f"The target {shown(name)} holds {listed(usual)}, but the run's classes are {listed(classes)}.")
    if unknown:
        logger.info(
            "Fewer than site.min_count=%d rows have %s as %s, so they %s.",
            *(least, listed(list(unknown)), shown(name), f"count as '{OTHER}'" if OTHER in places else "lack a target"),
        )
    return TextColumn(recoded(column, places | dict.fromkeys(unknown, places.get(OTHER, -1))), list(classes))


def blanked(true: Mapping[str, Column], kept: Mapping[str, Column]) -> set[str]:
    """The targets that `as_classes` has taken from some row."""
    return {name for name, own in true.items() if is_filled(own).sum() > is_filled(kept[name]).sum()}


def protected(columns: Columns, rows: Rows, least: int) -> Columns:
    """The columns with the rare values of the training `rows` replaced. An update would show them as a mean does."""
    changed = []

    def protect(name: str, column: Column, is_target: bool) -> Column:
        before: np.ndarray
        after: np.ndarray
        if isinstance(column, TextColumn):
            own, values = TextColumn(column.codes[rows], column.values), [*dict.fromkeys([*column.values, OTHER])]
            before, after = own.codes, _labels(own, least) if is_target else _folded(own, values, least)
        else:
            before, after = column[rows], _numbers(column[rows], least, is_target)
        if np.array_equal(before, after, equal_nan=True):
            return column
        changed.append(name)
        cells = (column.codes if isinstance(column, TextColumn) else column).copy()
        cells[rows] = after
        if isinstance(column, TextColumn):
            return TextColumn(cells.astype(np.int32), column.values if is_target else values)
        return cells.astype(np.float64)

    features = {name: protect(name, column, False) for name, column in columns.features.items()}
    targets = {name: protect(name, column, True) for name, column in columns.targets.items()}
    if changed:
        logger.info("Training does not see the values in %s that fewer than site.min_count rows hold.", listed(changed))
    return replace(columns, features=features, targets=targets)


def altered(true: Columns, sent: Columns, preprocessing: Preprocessing, rows: Rows) -> Iterator[str]:
    """The columns that a model misreads in some of the `rows`. A category that is `other` at all sites is none."""
    before, after = true.features | true.targets, sent.features | sent.targets
    for name, encoding in (preprocessing.features | preprocessing.targets).items():
        own, read = before[name], after[name]
        if isinstance(own, TextColumn):
            assert isinstance(encoding, Categories) and isinstance(read, TextColumn)
            codes = encoding.codes(read, rows)
            if (codes != encoding.codes(own, rows)).any() or (own.codes[rows][codes < 0] >= 0).any():
                yield name
        elif not isinstance(read, TextColumn) and not np.array_equal(own[rows], read[rows], equal_nan=True):
            yield name


def _folded(column: TextColumn, values: list[str], least: int) -> NDArray[np.int32]:
    kept = set(frequent(column, least))
    rest = values.index(OTHER) if OTHER in kept else -1
    return recoded(column, {value: place if value in kept else rest for place, value in enumerate(values)})


def _labels(column: TextColumn, least: int) -> NDArray[np.int32]:
    return column.codes if (column.codes >= 0).sum() >= least else np.full_like(column.codes, -1)


def _numbers(values: NDArray[np.float64], least: int, is_target: bool) -> NDArray[np.float64]:
    """Where all but a few rows have one value, as with a rare diagnosis, the mean would give those few away."""
    is_known = ~np.isnan(values)
    if is_known.sum() < least:
        return np.full_like(values, np.nan)
    distinct, held = np.unique(values[is_known], return_counts=True)
    if 2 * held.max() <= is_known.sum() or is_known.sum() - held.max() >= least:
        return values
    usual = distinct[held.argmax()]
    return np.where(is_known & (values != usual), np.nan if is_target else usual, values)

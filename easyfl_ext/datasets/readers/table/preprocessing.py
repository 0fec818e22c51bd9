"""Scales and categories, fitted on training rows and saved with the run as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from easyfl_ext.datasets.readers.table.columns import Column, Columns, class_name, is_filled
from easyfl_ext.datasets.readers.table.source import recoded
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

Rows = NDArray[np.int64]
#: The class of a row that lacks the target. `cross_entropy` passes over it.
NO_CLASS = -100
#: In standard deviations. It keeps an absurd value from overflowing float32.
FARTHEST = 1e6
MOST_INPUTS, MOST_INPUT_VALUES = 100_000, 2_000_000_000


@dataclass(frozen=True)
class Scale:
    """A number column. With `marks_gaps`, a second input is 1 where the value is missing."""

    mean: float
    deviation: float
    marks_gaps: bool = False

    @classmethod
    def fit(cls, values: NDArray[np.float64]) -> "Scale":
        known = values[~np.isnan(values)]
        if not len(known) or known.min() == known.max():
            return cls(float(known[0]) if len(known) else 0.0, 0.0, 0 < len(known) < len(values))
        peak = np.abs(known).max()  # Dividing by it keeps the squares finite.
        return cls(float((known / peak).mean() * peak), float((known / peak).std() * peak), len(known) < len(values))

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps

    @property
    def unit(self) -> float:
        return self.deviation or 1.0

    def standardised(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.clip((values - self.mean) / self.unit, -FARTHEST, FARTHEST)

    def fill(self, inputs: NDArray[np.float32], column: Column, rows: Rows) -> None:
        assert not isinstance(column, TextColumn)
        # What never varied in training has taught the model nothing, so it stays at zero.
        if self.deviation:
            inputs[:, 0] = np.nan_to_num(self.standardised(column[rows]))
        if self.marks_gaps:
            inputs[:, 1] = np.isnan(column[rows])


@dataclass(frozen=True)
class FollowUp(Scale):
    """A target of times to an event. A model gives a hazard for each of `intervals`, whose ends follow from `mean`."""

    intervals: int = 1


@dataclass(frozen=True)
class Categories:
    """A text column: an input for each value. An empty cell sets none, and an unknown value that of `other`, if any."""

    values: list[str]
    other: str = ""

    @classmethod
    def fit(cls, column: TextColumn, rows: Rows) -> "Categories":
        return cls([column.values[code] for code in np.unique(column.codes[rows]) if code >= 0])

    @property
    def width(self) -> int:
        return len(self.values)

    def codes(self, column: TextColumn, rows: Rows) -> NDArray[np.int32]:
        """The input that each row sets, or -1."""
        places = {value: place for place, value in enumerate(self.values)}
        if self.other:
            places = dict.fromkeys(column.values, places[self.other]) | places
        return recoded(TextColumn(column.codes[rows], column.values), places)

    def fill(self, inputs: NDArray[np.float32], column: Column, rows: Rows) -> None:
        assert isinstance(column, TextColumn)
        codes = self.codes(column, rows)
        known = np.flatnonzero(codes >= 0)
        inputs[known, codes[known]] = 1


Encoding = Scale | Categories


@dataclass(frozen=True)
class Preprocessing:
    """How each feature becomes a model's inputs, and each target its output, by column name."""

    features: dict[str, Encoding]
    targets: dict[str, Encoding]

    @classmethod
    def fit(cls, columns: Columns, training_rows: Rows) -> "Preprocessing":
        features: dict[str, Encoding] = {}
        for name, column in columns.features.items():
            if isinstance(column, TextColumn):
                features[name] = Categories.fit(column, training_rows)
            else:
                features[name] = Scale.fit(column[training_rows])
        targets: dict[str, Encoding] = {}
        for name, column in columns.targets.items():
            if not is_filled(column)[training_rows].any():
                raise DataError(f"No training row has the target {shown(name)}. Add rows, or leave the target out.")
            if isinstance(column, TextColumn):
                # Every class gets an output: a held-out row of a class without one would have no finite loss.
                targets[name] = Categories(column.values)
                if len(seen := Categories.fit(column, training_rows).values) == 1:
                    refuse_constant(name, seen[0])
            else:
                targets[name] = scale = Scale.fit(column[training_rows])
                if not scale.deviation:
                    refuse_constant(name, class_name(scale.mean))
        return cls(features, targets)

    @classmethod
    def from_plain(cls, plain: Tree) -> "Preprocessing":
        def encodings(part: str) -> dict[str, Encoding]:
            return {
                name: (Categories if "values" in kept else FollowUp if "intervals" in kept else Scale)(**kept)
                for name, kept in plain[part].items()
            }

        return cls(encodings("features"), encodings("targets"))

    def to_plain(self) -> Tree:
        return asdict(self)

    @property
    def width(self) -> int:
        return sum(encoding.width for encoding in self.features.values())

    @property
    def tasks(self) -> dict[str, str]:
        """Target -> task. A lone target is the task "", and a config would take `${` for the start of a reference."""
        return {name: name.replace("${", "$_{") if len(self.targets) > 1 else "" for name in self.targets}

    def check_size(self, rows: int) -> None:
        if not self.width:
            raise DataError("Every feature is empty in the training rows. Name other columns in data.features.")
        if self.width > MOST_INPUTS or rows * self.width > MOST_INPUT_VALUES:
            widest = max(self.features, key=lambda name: self.features[name].width)
            raise DataError(
                f"{rows:,} rows of {self.width:,} inputs are past the limit of {MOST_INPUTS:,} inputs or "
                f"{MOST_INPUT_VALUES:,} values. Use fewer rows, or fewer data.features: the widest is {shown(widest)}."
            )

    def inputs(self, features: Mapping[str, Column], rows: Rows) -> Tensor:
        inputs, place = np.zeros((len(rows), self.width), dtype=np.float32), 0
        for name, encoding in self.features.items():
            encoding.fill(inputs[:, place : place + encoding.width], features[name], rows)
            place += encoding.width
        return torch.from_numpy(inputs)

    def with_follow_up(self, intervals: int) -> "Preprocessing":
        """With the one target taken as a time to an event."""
        ((name, scale),) = cast(dict[str, Scale], self.targets).items()
        if not scale.mean > 0:
            raise DataError(f"The time {shown(name)} is 0 in all training rows. Name another in data.targets.")
        return Preprocessing(self.features, {name: FollowUp(scale.mean, scale.deviation, intervals=intervals)})

    def encoded_target(self, name: str, column: Column, events: NDArray[np.float64] | None = None) -> Tensor:
        """Standardised numbers with NaN for a gap, classes with `NO_CLASS`, or times as they are with their events."""
        if isinstance(column, TextColumn):
            return class_indices(column)
        if events is not None:
            # A row that is censored at once adds nothing to a likelihood.
            return torch.from_numpy(np.where(np.isnan(column), 0, [column, events]).T.copy())
        return torch.from_numpy(cast(Scale, self.targets[name]).standardised(column)).float()


def refuse_constant(name: str, value: str) -> None:
    if not predates(3):
        raise DataError(
            f"The target {shown(name)} is {shown(value)} in every training row that has it, so there is nothing to "
            "learn. Check data.missing_values and data.positive, or take it out of data.targets."
        )


def class_indices(column: TextColumn) -> Tensor:
    return torch.from_numpy(np.where(column.codes < 0, NO_CLASS, column.codes)).long()

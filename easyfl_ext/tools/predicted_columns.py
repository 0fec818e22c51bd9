"""Collects a model's outputs, and turns them back into the targets' own units and classes."""

from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from easyfl_ext.datasets.readers.table.columns import Column
from easyfl_ext.datasets.readers.table.preprocessing import Encoding, FollowUp, Preprocessing, Scale
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.tasks import Objective
from easyfl_ext.tools.predicted_survival import survival_columns


class Answers:
    """Predictions for `count` rows. A row that no model answered for stays missing."""

    def __init__(self, preprocessing: Preprocessing, tasks: list[str], count: int, objective: Objective) -> None:
        self._objective = objective
        self._encodings = preprocessing.targets
        self._tasks = {name: task for name, task in preprocessing.tasks.items() if not task or task in tasks}
        # A regression's standardised value, or a row of probabilities.
        self._values = {name: np.full((count, *_shape(self._encodings[name])), np.nan) for name in self._tasks}
        self._count, self._survival = count, dict[str, NDArray[np.float64]]()

    def add(self, rows: NDArray[np.int64], outputs: object) -> None:
        for name, task in self._tasks.items():
            output = cast(Tensor, self._objective.task_answer(outputs, task)).double()
            if isinstance(follow_up := self._encodings[name], FollowUp):
                for column, values in survival_columns(name, follow_up, output).items():
                    self._survival.setdefault(column, np.full(self._count, np.nan))[rows] = values
            elif isinstance(self._encodings[name], Scale):
                self._values[name][rows] = output.reshape(-1).numpy()
            else:
                # A user's own model may be wider than there are classes.
                self._values[name][rows] = output.softmax(1)[:, : self._encodings[name].width].numpy()

    def columns(self) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for name, values in self._values.items():
            encoding = self._encodings[name]
            if isinstance(encoding, FollowUp):
                columns |= self._survival
            elif isinstance(encoding, Scale):
                # The model's float32 holds about seven digits of the target's spread, and more would be noise.
                digits = 7 - int(np.floor(np.log10(encoding.unit)))
                columns[f"predicted_{name}"] = _rounded(values * encoding.unit + encoding.mean, digits)
            else:
                likeliest = np.where(np.isnan(values[:, 0]), -1, values.argmax(1)).astype(np.int32)
                columns[f"predicted_{name}"] = TextColumn(likeliest, encoding.values)
                for value, chances in zip(encoding.values, values.T, strict=True):
                    columns[f"probability_{name}_{value}"] = chances.round(6)
        return columns


def _shape(encoding: Encoding) -> tuple[int, ...]:
    return () if isinstance(encoding, Scale) else (encoding.width,)


def _rounded(values: NDArray[np.float64], digits: int) -> NDArray[np.float64]:
    return values.round(digits) if abs(digits) < 20 else values

"""Heat maps and sample predictions, as PNG files' bytes."""

import io
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LABEL: Tree = {"fontsize": 8, "parse_math": False}
#: A heat map grows, and has a number in each cell, up to this many rows or columns. Beyond, it names only some.
MOST_CELLS = 20
_LONGEST_NAME, _UNKNOWN = 24, "#9a9a9a"


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100)


def as_png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def heat_map(table: Mapping[str, Mapping[str, float | None]], title: str) -> "Figure":
    """A table of source -> target -> number, in which a pair that is absent, None or NaN is unknown.

    The diagonal, always the largest, does not set the colours' range.
    """
    rows, columns = list(table), list(dict.fromkeys(column for row in table.values() for column in row))
    columns = rows if set(columns) <= set(rows) else columns
    cells = np.array([[table[row].get(column, np.nan) for column in columns] for row in rows], dtype=float)
    others = np.abs([cells[i, j] for i, row in enumerate(rows) for j, column in enumerate(columns) if row != column])
    reach = float(np.nan_to_num(others).max(initial=0)) or 1.0
    figure = new_figure(2.5 + 0.6 * min(len(columns), MOST_CELLS), 2 + 0.45 * min(len(rows), MOST_CELLS))
    figure.set_layout_engine("constrained")
    axes = figure.add_subplot()
    axes.set_facecolor(_UNKNOWN)
    image = axes.imshow(cells, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto", interpolation="none")
    if max(cells.shape) > MOST_CELLS:
        figure.colorbar(image, shrink=0.6)
    across, down = (math.ceil(len(names) / (3 * MOST_CELLS)) for names in (columns, rows))
    columns, rows = (
        [name if len(name) <= _LONGEST_NAME else f"{name[:11]}…{name[-12:]}" for name in names]
        for names in (columns, rows)
    )
    axes.set_xticks(range(0, len(columns), across), columns[::across], rotation=35, ha="right", **LABEL)
    axes.set_yticks(range(0, len(rows), down), rows[::down], **LABEL)
    axes.set(xlabel="target" + " (grey: unknown)" * bool(np.isnan(cells).any()), ylabel="source")
    axes.set_title(title, parse_math=False)
    for (i, j), value in np.ndenumerate(cells) if max(cells.shape) <= MOST_CELLS else ():
        colour = "white" if abs(value) > 0.6 * reach else "black"
        axes.text(j, i, "?" if np.isnan(value) else f"{value:.2g}", ha="center", va="center", fontsize=7, color=colour)
    return figure


def predictions(x: Tensor, targets: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> "Figure":
    """For each input, a row of targets above one of the model's predictions, for the first tasks."""
    outputs = dict(list(outputs.items())[:MOST_CELLS])
    columns, rows, side = 1 + len(outputs), 2 * len(x), 1.1
    figure = new_figure(side * columns, side * rows + 0.3)
    top = rows / (rows + 0.3 / side)

    def cell(row: int, column: int, title: str = "") -> "Axes":
        axes = figure.add_axes(
            ((column + 0.03) / columns, top * (rows - row - 0.97) / rows, 0.94 / columns, 0.94 * top / rows)
        )
        axes.set_axis_off()
        if row == 0:
            axes.set_title(title, **{**LABEL, "fontsize": 7.5})
        return axes

    for sample, image in enumerate(x):
        _show(cell(2 * sample, 0, "input"), image, image)
        _write(cell(2 * sample + 1, 0), "targets above,\npredictions\nto the right")
        for column, (task, output) in enumerate(outputs.items(), start=1):
            target, predicted = targets[task][sample], output[sample]
            if not target.is_floating_point():
                predicted = predicted.argmax(0)
            _show(cell(2 * sample, column, task), target, target)
            _show(cell(2 * sample + 1, column), predicted.reshape(target.shape), target)
    return figure


def _show(axes: "Axes", values: Tensor, scale: Tensor) -> None:
    """Draw `values` in the colours that `scale`, the target, gets."""
    array = values.squeeze().float().numpy()
    if array.ndim not in (2, 3):
        _write(axes, np.array2string(array.ravel()[:4], precision=2, separator="\n").strip("[]").removesuffix("."))
    elif not scale.is_floating_point():
        axes.imshow(array % 20, cmap="tab20", vmin=0, vmax=19, interpolation="nearest")
    else:
        low, high = float(scale.min()), float(scale.max())
        array = ((array - low) / (high - low or 1)).clip(0, 1)
        if array.ndim == 3:
            array = np.stack([*array[:3], *[np.full_like(array[0], 0.5)] * (3 - len(array[:3]))], axis=-1)
        axes.imshow(array, cmap="gray", vmin=0, vmax=1, interpolation="nearest")


def _write(axes: "Axes", text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", **LABEL)

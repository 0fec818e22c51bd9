"""`describe`: Table 1 and Kaplan-Meier curves, in four rounds of sums.

The sites count their rows, say which columns have cells too small to show, send the others' moments, and then
histograms about the pooled means. An *entry* is one column under one division of the rows into groups.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.algorithms.statistics import histograms
from easyfl_ext.algorithms.statistics.model import Column, LinearModel
from easyfl_ext.algorithms.statistics.sums import SumsClient, SumsServer, are_few, unusual_rows
from easyfl_ext.config import option
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.training import turn_scope
from easyfl_ext.types import Tree

STAGES = ("counts", "vetoes", "moments", "histograms")
#: The divisions of the rows. A site's own is named by the prefix and its id.
ALL, BY, SITE = "all", "by", "site "
#: In place of a column, in the entries of survival curves.
CURVE = "curve"
#: A site is far off if its mean is so many deviations from the other sites', and three standard errors more.
FAR = 1.5


@dataclass
class DescribeOptions:
    #: A feature of categories, whose groups take the place of the target's classes.
    by: str = option("", holds_names=True)
    #: The length of a survival curve's intervals, in the time's units.
    interval: float | None = option(None, above=0)


def columns_of(model: LinearModel) -> list[Column]:
    events = [replace(model.target, name=f"{model.target.name} ends in", levels=("censoring", "event"))]
    return [*model.features, model.target, *events * model.is_survival]


def grouping(columns: list[Column], by: str) -> int | None:
    """The place of the column whose levels are the table's groups."""
    if not by:
        return len(columns) - 1 if columns[-1].levels else None
    names = {column.name: place for place, column in enumerate(columns) if column.levels}
    if by not in names:
        raise ConfigError(
            f"describe.by is '{by}', which is no feature of categories. "
            f"Numbers are such only if data.categories lists them. {suggest(by, names)}"
        )
    return names[by]


class DescribeClient(SumsClient):
    def sums(self, model: LinearModel, x: Tensor, y: Tensor) -> Tree:
        scope, stage, columns = turn_scope(), self.received["stage"], columns_of(model)
        values = [column.read(x) for column in model.features]
        values += [(y[:, 0] - model.target.mean) / model.target.unit, y[:, 1]] if model.is_survival else [y]
        divisions = self._divisions(columns, values)
        entries = {
            f"{place} {division}": (column, [values[place][rows] for rows in groups])
            for division, groups in divisions.items()
            for place, column in enumerate(columns)
        }
        cells = {key: torch.stack([_cells(column, own) for own in groups]) for key, (column, groups) in entries.items()}
        curves = self._curves(model, y, divisions)
        cells |= {f"{CURVE} {name}": own.sum(2) for name, own in curves.items()}
        if stage == "counts":
            return {"cells": cells} if scope.is_masked else {}
        # Under masks only the sum over all sites is seen, so that is what must rest on enough rows.
        seen = self.received["cells"] if scope.is_masked else cells
        vetoes = {key: are_few(seen[key], scope.min_count) for key in cells}
        vetoes |= {key: True for key, (column, _) in entries.items() if column.name in self.altered}
        if self.conf.describe.by in self.altered:
            vetoes |= {key: True for key in cells if key.partition(" ")[2] == BY}
        if stage == "vetoes":
            return {"vetoes": vetoes}
        shown = {key for key in cells if not (vetoes[key] or key in self.received["withheld"])}
        entries = {key: own for key, own in entries.items() if key in shown}
        if stage == "moments":
            sizes = {name: torch.stack([rows.sum() for rows in groups]) for name, groups in divisions.items()}
            moments = {
                key: torch.stack([_moments(own, part) for part in parts]) for key, (own, parts) in entries.items()
            }
            return {"moments": moments, "sizes": {name: own for name, own in sizes.items() if name != BY}}
        answer: Tree = {"histograms": dict(self._histograms(entries)), "far_off": self._far_off(columns, values)}
        answer["moved_rows"] = scope.min_count - 1
        return answer | {"survival": {name: own for name, own in curves.items() if f"{CURVE} {name}" in shown}}

    def _curves(self, model: LinearModel, y: Tensor, divisions: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
        if not model.is_survival:
            return {}
        least = turn_scope().min_count
        intervals = histograms.intervals(model.target.mean, model.target.unit, self.conf.describe.interval)
        return {
            name: torch.stack([histograms.survival_counts(y[rows], *intervals, least) for rows in groups])
            for name, groups in divisions.items()
            # By default the groups are the events themselves.
            if name != BY or self.conf.describe.by
        }

    def _divisions(self, columns: list[Column], values: list[Tensor]) -> dict[str, list[Tensor]]:
        """Which rows each group has. Those without a level are a group too, as they follow from the others."""
        divisions = {ALL: [torch.ones(len(values[0]), dtype=torch.bool)]}
        if self.conf.describe.by != self.received["by"]:
            raise ConfigError(f"The server groups by '{self.received['by']}'. Set describe.by to that here too.")
        if (by := grouping(columns, self.conf.describe.by)) is not None:
            divisions[BY] = [*(values[by] == level for level in range(columns[by].width)), values[by].isnan()]
        return divisions if turn_scope().is_masked else divisions | {SITE + self.cid: divisions[ALL]}

    def _histograms(self, entries: Mapping[str, tuple[Column, list[Tensor]]]) -> Iterator[tuple[str, Tensor]]:
        least, pooled = turn_scope().min_count, self.received["moments"]
        for key, (column, groups) in entries.items():
            if column.levels is None:
                counts = []
                for place, own in enumerate(groups):
                    first, width = _grid(column, pooled[key][place] if key in pooled else _moments(column, own))
                    cells = ((own[~own.isnan()] * column.unit + column.mean) / width).round() - first
                    counts.append(histograms.histogram(cells, 2 * histograms.REACH + 1, least))
                yield key, torch.stack(counts)

    def _far_off(self, columns: list[Column], values: list[Tensor]) -> Tree:
        """A site compares itself with the rest, as under masks nobody else can."""
        scope, found = turn_scope(), {}
        for place, column in enumerate(columns):
            if column.levels is None and (pooled := self.received["moments"].get(f"{place} {ALL}")) is not None:
                own = _moments(column, values[place])
                (count, mean, spread), (others, usual, usual_spread) = (
                    _scale(column, own),
                    _scale(column, pooled[0] - own),
                )
                reach = (FAR + 3 / math.sqrt(min(count, others) or 1)) * max(spread, usual_spread, 1e-5 * column.unit)
                found[str(place)] = is_far = min(count, others) >= max(scope.min_count, 2) and abs(mean - usual) > reach
                if is_far and scope.is_masked:
                    scope.warn(f"At '{self.cid}', '{column.name}' lies far from the other sites'.")
        return {ALL if scope.is_masked else SITE + self.cid: found}


def _cells(column: Column, values: Tensor) -> Tensor:
    """The numbers of rows on which a group's moments would rest."""
    known = values[~values.isnan()]
    if column.levels is None:
        return torch.tensor([len(known), unusual_rows(known)])
    return torch.bincount(known.long(), minlength=column.width)


def _moments(column: Column, values: Tensor) -> Tensor:
    """The gaps, and then each level's count, or the count, sum and sum of squares."""
    known = values[~values.isnan()]
    sums = _cells(column, known) if column.levels is not None else torch.stack([(known**n).sum() for n in range(3)])
    return torch.cat([values.isnan().sum()[None], sums]).double()


def _scale(column: Column, moments: Tensor) -> tuple[int, float, float]:
    """The count, the mean and the sample deviation, in the column's units."""
    count, total, squares = moments[1:].tolist()
    mean = total / max(count, 1)
    # Equal numbers leave only what rounding has made.
    variance = (squares - total * mean) / max(count - 1, 1) if squares - total * mean > 1e-12 * squares else 0.0
    value = mean * column.unit + column.mean
    return round(count), 0.0 if abs(value) < 1e-7 * abs(mean * column.unit) else value, variance**0.5 * column.unit


def _grid(column: Column, moments: Tensor) -> tuple[float, float]:
    _, mean, deviation = _scale(column, moments)
    return histograms.grid(mean, deviation or column.unit)


class DescribeServer(SumsServer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The sums of the stage `moments`. Those of single sites are not broadcast.
        self.totals: Tree = {}
        self.broadcast.update(stage=STAGES[0], by=self.conf.describe.by)

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        model, options = cast(LinearModel, model), conf.describe
        grouping(columns_of(model), options.by)
        if options.interval and not model.is_survival:
            raise ConfigError("describe.interval is for survival curves. Set data.event_column, or leave it out.")
        time = model.target
        if (
            options.interval
            and histograms.intervals(time.mean, time.unit, options.interval)[1] > histograms.MOST_INTERVALS
        ):
            raise ConfigError(f"describe.interval gives more than {histograms.MOST_INTERVALS:,} intervals. Raise it.")

    def advance(self, sums: Tree) -> bool:
        stage = self.broadcast["stage"]
        if stage == "counts":
            self.broadcast["cells"] = sums.get("cells", {})
        elif stage == "vetoes":
            self.broadcast["withheld"] = [key for key, count in sums["vetoes"].items() if count and SITE not in key]
        elif stage == "moments":
            self.totals = {"moments": sums.get("moments", {}), "sizes": sums["sizes"]}
            self.broadcast["moments"] = {key: own for key, own in self.totals["moments"].items() if SITE not in key}
        else:
            self._summarise(sums)
            return True
        self.broadcast["stage"] = STAGES[STAGES.index(stage) + 1]
        return False

    def _summarise(self, sums: Tree) -> None:
        model, columns, moments = self.model, columns_of(self.model), self.totals["moments"]
        by, sizes = grouping(columns, self.conf.describe.by), dict(self.totals["sizes"])
        names = {ALL: ["all"]}
        if by is not None and f"{by} {BY}" in moments:
            names[BY] = [f"{columns[by].name}={level}" for level in (*(columns[by].levels or ()), "(gap)")]
            sizes[BY] = moments[f"{by} {BY}"].sum(1)
        names |= {name: [name] for name in sizes if name.startswith(SITE)}
        groups = [
            (name, division, place)
            for division, own in names.items()
            for place, name in enumerate(own)
            if sizes[division][place]
        ]
        self.summary["table_one"] = {
            "rows": {name: int(sizes[division][place]) for name, division, place in groups},
            "sites": [name for name in names if name.startswith(SITE)],
            "columns": {
                column.name: {name: self._cell(column, f"{number} {own}", place, sums) for name, own, place in groups}
                for number, column in enumerate(columns)
            },
            "withheld_groups": columns[by].name if by is not None and BY not in names else None,
            "far_off": [
                {"column": columns[int(place)].name, "site": None if name == ALL else name, "sites": int(count)}
                for name, found in sums.get("far_off", {}).items()
                for place, count in found.items()
                if count
            ],
            "moved_rows": int(sums["moved_rows"]),
            "holds_out": self.holds_out(),
        }
        if model.is_survival:
            counts = sums.get("survival", {})
            length = histograms.intervals(model.target.mean, model.target.unit, self.conf.describe.interval)[0]
            curves = {name: counts[own][place] for name, own, place in groups if own in counts}
            found = {name: histograms.kaplan_meier(own, length) for name, own in curves.items() if own.any()}
            asked = [name for name, own, _ in groups if own != BY or self.conf.describe.by]
            self.summary["kaplan_meier"] = {"time": model.target.name, "interval": length, "curves": found}
            self.summary["kaplan_meier"]["withheld"] = [name for name in asked if name not in found]
        elif model.target.levels and (classes := moments.get(f"{len(columns) - 1} {ALL}")) is not None:
            # The model of a description is the one that uses no feature.
            model.head.bias.copy_(classes[0, 1:].clamp(min=1e-9).log())

    def _cell(self, column: Column, key: str, place: int, sums: Tree) -> Tree | None:
        """None where it is withheld."""
        if key not in self.totals["moments"]:
            return None
        moments = self.totals["moments"][key][place]
        gaps, *counts = map(round, moments.tolist())
        if column.levels is not None:
            return {"count": sum(counts), "gaps": gaps, "levels": dict(zip(column.levels, counts, strict=True))}
        (count, mean, deviation), histogram = _scale(column, moments), sums["histograms"][key][place]
        first, width = _grid(column, moments)
        return {
            "count": count,
            "gaps": gaps,
            "mean": mean if count else None,
            "deviation": deviation if count > 1 else None,
            "quartiles": histograms.quartiles(histogram, first, width) if histogram.any() else None,
            "precision": width / 2,
        }

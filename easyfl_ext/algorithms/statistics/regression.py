"""`glm` and `cox`: the pooled maximum-likelihood fit to the complete rows. A round counts them, and Newton's follow."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.algorithms.statistics import coefficients, newton
from easyfl_ext.algorithms.statistics.likelihoods import LIKELIHOODS
from easyfl_ext.algorithms.statistics.model import LinearModel
from easyfl_ext.algorithms.statistics.sums import SumsClient, SumsServer, are_few, unusual_rows
from easyfl_ext.config import option
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.training import turn_scope
from easyfl_ext.types import Tree

#: Under `site.min_count`, a site needs so many complete rows for each parameter. Sums over fewer give the rows away.
ROWS_PER_PARAMETER = 3
#: Each site sends the square of this many numbers in a round.
MOST_INPUTS = 1000


@dataclass
class RegressionOptions:
    #: By column of categories, the level that the others are compared with. By default it is the first.
    reference: Tree = option({}, holds_names=True)


@dataclass
class GLMOptions(RegressionOptions):
    #: `auto` is logistic for a target of two classes, and linear for one of numbers.
    family: str = option("auto", choices=("auto", "logistic", "linear", "poisson"))


def family_of(model: LinearModel, stated: str) -> str:
    target = model.target
    if model.is_survival != (stated == "cox"):
        raise ConfigError("cox needs data.event_column, with the time in data.targets, and glm takes neither.")
    family = stated if stated != "auto" else "linear" if target.levels is None else "logistic"
    if family == "logistic" and len(target.levels or ()) != 2:
        raise ConfigError(
            f"A logistic regression needs two classes, and '{target.name}' has {len(target.levels or ()) or 'numbers'}."
            f" Name those that count in data.positive, or fit numbers: data.target_types={{{target.name}: regression}}."
        )
    if family != "logistic" and target.levels is not None:
        raise ConfigError(
            f"glm.family={family} needs numbers, and '{target.name}' is read as classes. "
            f"Set data.target_types={{{target.name}: regression}}."
        )
    return family


class GLMClient(SumsClient):
    def family(self, model: LinearModel) -> str:
        return family_of(model, self.conf.glm.family)

    def sums(self, model: LinearModel, x: Tensor, y: Tensor) -> Tree:
        family, scope = self.family(model), turn_scope()
        if self.altered:
            raise DataError(
                f"Fewer than site.min_count rows here have some value of {newton.listed(sorted(self.altered))}, and "
                "without it the fit would not be the pooled one. List a 0/1 flag in data.categories at every site: "
                "under masks it then counts if any site has enough of it. Else leave the column out, or lower that key."
            )
        gaps = torch.stack([column.read(x).isnan() for column in model.features], 1)
        is_complete = ~gaps.any(1) & ~y.reshape(len(y), -1).isnan().any(1)
        x, y = x[is_complete].double(), y[is_complete]
        y = _counts_in(y, model) if family == "poisson" else y
        is_counting, counts = "point" not in self.received, {}
        if is_counting or scope.min_count > 1:
            counts = _row_counts(model, x, y, gaps)
        if scope.min_count > 1:
            _require_enough_rows(model, counts, scope.min_count)
            # Under masks only the sum over all sites is seen, so that is what must rest on enough rows.
            if seen := self.received.get("counts") if scope.is_masked else counts:
                _refuse_small_cells(model, seen, scope.min_count)
        if is_counting:
            return {"counts": counts}
        x = functional.pad(x[:, self.received["places"]], (int(family != "cox"), 0), value=1)
        # Zeros would pass for a part of a masked sum, and hide nobody's.
        return LIKELIHOODS[family](x, y, self.received["point"]) if len(y) else {}


class CoxClient(GLMClient):
    def family(self, model: LinearModel) -> str:
        return "cox"


def _counts_in(standardised: Tensor, model: LinearModel) -> Tensor:
    """The target in its own units. Whole numbers are whole again, after float32's rounding."""
    target = model.target
    values = standardised * target.unit + target.mean
    values = torch.where((values - values.round()).abs() < 1e-6 * (values - target.mean).abs(), values.round(), values)
    if (values < 0).any():
        raise DataError(f"glm.family=poisson is for counts, and '{target.name}' has a value below 0.")
    return values


def _row_counts(model: LinearModel, x: Tensor, y: Tensor, gaps: Tensor) -> Tree:
    """`x` and `y` are the complete rows. `held` has those on which each input's sums rest."""
    held = x.count_nonzero(0)
    for column in (column for column in model.features if column.levels is None):
        held[column.start] = unusual_rows(x[:, column.start])
    outcomes = int(y[:, 1].sum()) if model.is_survival else unusual_rows(y)
    counts = {"rows": len(y), "left_out": len(gaps) - len(y), "sites": int(len(y) > 0), "outcomes": outcomes}
    return {name: torch.tensor(count) for name, count in counts.items()} | {"held": held, "gaps": gaps.sum(0)}


def _require_enough_rows(model: LinearModel, counts: Tree, least: int) -> None:
    parameters = (not model.is_survival) + sum(1 if own.levels is None else own.width - 1 for own in model.features)
    if are_few(counts["rows"], needed := max(least, ROWS_PER_PARAMETER * parameters)):
        raise DataError(
            f"The site has too few complete rows: {parameters} parameters need {needed}, or their sums would give rows "
            f"away (site.min_count={least}). Name fewer data.features, above all those with gaps."
        )


def _refuse_small_cells(model: LinearModel, counts: Tree, least: int) -> None:
    cells = [
        (counts["held"][own.start : own.start + own.width], f"hold a rare value of '{own.name}'", "Leave it out")
        for own in model.features
    ]
    cells.append((counts["outcomes"], "have the rarer outcome", "Add rows"))
    # The columns' means are over all rows, so the difference would be those that are left out.
    cells.append((counts["left_out"], "have a gap", "Take those rows out of the table"))
    for count, problem, fix in cells:
        if are_few(count, least):
            masks = "" if turn_scope().is_masked else " Under secure aggregation, all sites' rows count together."
            raise DataError(
                f"Fewer than site.min_count={least} rows {problem}, and the sums would give them away. "
                f"{fix}, or lower that key.{masks}"
            )


class GLMServer(SumsServer):
    section = "glm"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.newton: Tree = {}

    @classmethod
    def family(cls, model: LinearModel, conf: DictConfig) -> str:
        return family_of(model, conf[cls.section].get("family", "cox"))

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        model = cast(LinearModel, model)
        cls.family(model, conf)
        if model.head.in_features > MOST_INPUTS:
            raise ConfigError(f"{cls.section} takes up to {MOST_INPUTS:,} inputs. Name fewer data.features.")
        categories = [column.name for column in model.features if column.levels is not None]
        for name in (name for name in conf[cls.section].reference if name not in categories):
            raise ConfigError(
                f"{cls.section}.reference names '{name}', which is no feature of categories. "
                f"Numbers are such only if data.categories lists them. {suggest(name, categories)}"
            )

    def advance(self, sums: Tree) -> bool:
        model, family, is_first = self.model, self.family(self.model, self.conf), "counts" in sums
        counts = self.broadcast["counts"] = sums["counts"] if is_first else self.broadcast["counts"]
        if is_first:
            _require_rows(model, counts)
        references = coefficients.reference_levels(model, counts["held"], self.conf[self.section].reference)
        terms = coefficients.terms_of(model, counts["held"], references)
        names = [""] * (family != "cox") + [term.name for term in terms]
        if is_first:
            if counts["rows"] <= len(names):
                raise DataError(f"{counts['rows']} complete rows cannot fit {len(names)} parameters. Name fewer.")
            start = torch.zeros(len(names), dtype=torch.float64)
            start[0] = math.log(model.target.mean) if family == "poisson" and model.target.mean > 0 else 0.0
            self.broadcast.update(places=[term.place for term in terms], point=start)
            return False
        if "score" not in sums:
            raise DataError("One site alone has complete rows, which masks cannot hide. Name fewer data.features.")
        point = self.broadcast["point"]
        deviance = float(sums["deviance"]) * (model.target.unit**2 if family == "linear" else 1)
        self.track("train/deviance", deviance)
        if (following := newton.next_point(self.newton, point, sums, names)) is not None:
            self.broadcast["point"] = following
            return False
        self._set_model(point, family)
        rows = int(counts["rows"])
        self.summary["coefficients"] = coefficients.estimates(terms, point, sums, family, model.target, rows)
        self.summary["fit"] = {
            "family": family,
            "target": model.target.name,
            "positive": model.target.levels[1] if model.target.levels else None,
            "rows": rows,
            "rows_with_gaps": int(counts["left_out"]),
            "sites": int(counts["sites"]),
            **({"events": int(counts["outcomes"])} if model.is_survival else {}),
            "references": references,
            "deviance": deviance,
            "holds_out": self.holds_out(),
        }
        return True

    def _set_model(self, point: Tensor, family: str) -> None:
        """Of two classes, the first keeps a score of zero."""
        head, places = self.model.head, self.broadcast["places"]
        head.weight.zero_()[-1, places] = point[-len(places) :].to(head.weight)
        head.bias.zero_()[-1] = 0.0 if family == "cox" else point[0]
        self.model.has_log_link.fill_(family == "poisson")


class CoxServer(GLMServer):
    section = "cox"

    def track(self, name: str, value: object) -> None:
        """The task's loss is of a hazard, and this model gives only hazard ratios."""
        if not name.rpartition("/")[2].startswith("loss"):
            super().track(name, value)


def _require_rows(model: LinearModel, counts: Tree) -> None:
    if not counts["rows"]:
        gaps = sorted(zip(counts["gaps"].tolist(), (column.name for column in model.features), strict=True))
        worst = ", ".join(f"'{name}' ({count:,})" for count, name in gaps[:-6:-1] if count)
        raise DataError(f"Every row has a gap, most often in {worst}. Leave such columns out of data.features.")
    if model.is_survival and not counts["outcomes"]:
        raise DataError("No complete row has an event. Leave the columns with gaps out of data.features.")

"""A regression's terms, and their estimates in the columns' own units."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from easyfl_ext.algorithms.statistics.model import Column, LinearModel
from easyfl_ext.errors import DataError, suggest
from easyfl_ext.types import Tree

INTERCEPT = "(intercept)"
_LARGEST_LOG = 700


class Term(NamedTuple):
    """A coefficient of the model's input at `place`, which is (value - mean) / unit."""

    name: str
    place: int
    mean: float = 0.0
    unit: float = 1.0


def reference_levels(model: LinearModel, held: Tensor, chosen: Mapping[str, object]) -> dict[str, str]:
    """By column, the level that the others are compared with. `held` counts the complete rows of each input."""
    references = {}
    for column in (column for column in model.features if column.levels is not None):
        levels = _levels_held(column, held)
        references[column.name] = level = str(chosen.get(column.name, next(iter(levels))))
        if level not in levels:
            raise DataError(f"No complete row has the reference '{level}' in '{column.name}'. {suggest(level, levels)}")
        if len(levels) == 1:
            raise DataError(f"'{column.name}' is '{level}' in all complete rows. Leave it out of data.features.")
    return references


def terms_of(model: LinearModel, held: Tensor, references: Mapping[str, str]) -> list[Term]:
    terms = []
    for column in model.features:
        if column.levels is None:
            terms.append(Term(column.name, column.start, column.mean, column.unit))
        else:
            others = (pair for pair in _levels_held(column, held).items() if pair[0] != references[column.name])
            terms += [Term(f"{column.name}={level}", place) for level, place in others]
    return terms


def _levels_held(column: Column, held: Tensor) -> dict[str, int]:
    return {level: place for place, level in enumerate(column.levels or (), column.start) if held[place]}


def estimates(terms: list[Term], point: Tensor, sums: Tree, family: str, target: Column, rows: int) -> dict[str, Tree]:
    """Wald intervals and tests: by Student's t for a linear regression, and else by the normal distribution."""
    from scipy import stats

    has_intercept, is_linear = family != "cox", family == "linear"
    means, units = torch.tensor([(term.mean, term.unit) for term in terms], dtype=torch.float64).T
    to_units = torch.diag(torch.cat([torch.ones(int(has_intercept)), 1 / units]))
    if has_intercept:
        to_units[0, 1:] = -means / units
    values, covariance = to_units @ point, to_units @ sums["information"].inverse() @ to_units.T
    distribution = stats.norm
    if is_linear:
        freedom = rows - len(point)
        values, covariance = values * target.unit, covariance * target.unit**2 * sums["deviance"] / freedom
        values[0] += target.mean
        distribution = stats.t(freedom)
    errors, reach, found = covariance.diagonal().sqrt(), float(distribution.ppf(0.975)), {}
    chances = 2 * distribution.sf((values / errors).nan_to_num().abs().numpy())
    names = [INTERCEPT] * has_intercept + [term.name for term in terms]
    for name, value, error, chance in zip(names, values.tolist(), errors.tolist(), chances.tolist(), strict=True):
        lower, upper = value - reach * error, value + reach * error
        found[name] = {"estimate": value, "std_error": error, "lower": lower, "upper": upper, "p": chance}
        if not is_linear and name != INTERCEPT:
            logs = {"ratio": value, "ratio_lower": lower, "ratio_upper": upper}
            found[name] |= {key: math.exp(log) if log < _LARGEST_LOG else None for key, log in logs.items()}
    return found

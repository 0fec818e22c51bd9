"""Newton's method on summed likelihoods, and the two ways in which a model has no estimate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree

#: The squared length of a step, in standard errors, at which a fit has converged.
CONVERGED = 1e-14
#: A column is collinear if the columns before it explain all but this share of it. The inputs are float32.
UNEXPLAINED = 1e-9
#: A step runs off to infinity if the information along it has shrunk to this share of the first.
VANISHED = 1e-7
#: A deviance that rises by less than this share, or this much, has only been rounded.
_ROUNDING = 1e-7
_MOST_NAMED = 8


def next_point(state: Tree, point: Tensor, sums: Tree, names: Sequence[str]) -> Tensor | None:
    """Where to take the sums next, or None if `point` is the estimate. `state` is carried from round to round."""
    deviance, score, information = float(sums["deviance"]), sums["score"], sums["information"]
    if not state:
        _refuse_collinear(information, names)
        state["first_information"] = information
    elif deviance > state["deviance"] + _ROUNDING * (1 + state["deviance"]):
        return (state["point"] + point) / 2
    state.update(point=point, deviance=deviance)
    step, is_singular = torch.linalg.solve_ex(information, score)
    length = float(step @ score)
    if is_singular or length < VANISHED * float(step @ state["first_information"] @ step):
        raise _separation(point if is_singular else step, state["first_information"], names)
    return None if length < CONVERGED else point + step


def _refuse_collinear(information: Tensor, names: Sequence[str]) -> None:
    """Gauss-Jordan elimination leaves in each column its regression on those before it."""
    sizes = information.diagonal()
    sizes = sizes.masked_fill(sizes <= UNEXPLAINED * max(float(sizes.max()), 1.0), torch.inf).sqrt()
    rest, kept, problems = information / sizes / sizes[:, None], list[int](), []
    for place, name in enumerate(names):
        if rest[place, place] > UNEXPLAINED:
            row = rest[place] / rest[place, place]
            rest = rest - rest[:, place, None] * row
            rest[place] = row
            kept.append(place)
        elif causes := [names[other] for other in kept if abs(rest[other, place]) > 1e-4 and names[other]]:
            problems.append(f"'{name}' follows from {listed(causes)}")
        else:
            problems.append(f"'{name}' does not vary{'' if '' in names else ' within any site'}")
    if problems:
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        raise DataError(
            f"Among the complete rows, some columns are collinear, and so have no coefficient of their own: "
            f"{'; '.join(problems[:_MOST_NAMED])}{more}. Leave the first of each out of data.features."
        )


def _separation(direction: Tensor, information: Tensor, names: Sequence[str]) -> DataError:
    sizes = direction.abs() * information.diagonal().sqrt() * torch.tensor([bool(name) for name in names])
    causes = [names[place] for place in sizes.argsort(descending=True) if sizes[place] > 0.05 * sizes.max()]
    if sizes.max() <= 1e-4 * (direction.abs() * information.diagonal().sqrt()).max():
        return DataError("All complete rows have the same outcome. Leave the columns with gaps out of data.features.")
    return DataError(
        f"Separation: the outcome of some rows follows with certainty from {listed(causes)}, so no finite estimate "
        "exists. Leave such a column out of data.features, or merge its rare categories."
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"'{name}'" for name in names[:_MOST_NAMED]) + more

"""Sums of clipped gradients of the squared error, in closed form. Nothing is larger than a table or a batch's rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rated(NamedTuple):
    """Ratings, with the rows of their users and their items. No pair repeats."""

    users: Tensor
    items: Tensor
    values: Tensor

    def take(self, places: Tensor) -> "Rated":
        return Rated(*(part.index_select(0, places.to(part.device)) for part in self))


class Gradient(NamedTuple):
    users: Tensor
    items: Tensor
    #: Each rating's prediction minus its value.
    errors: Tensor


def clipped_sum(
    user_table: Tensor, item_table: Tensor, batch: Rated, clip_norm: float | None, per_user: bool = False
) -> Gradient:
    """The sum over ratings, or users, of their gradients on both tables, each clipped to `clip_norm` as a whole."""
    user_rows, item_rows = user_table.index_select(0, batch.users), item_table.index_select(0, batch.items)
    errors = (user_rows * item_rows).sum(1) - batch.values
    # The gradient of (u . v - r)^2 is slope * v on u, and slope * u on v.
    slopes = 2 * errors
    if clip_norm is not None:
        if per_user:
            norms = _user_norms(user_table, item_rows, batch.users, slopes).index_select(0, batch.users)
        else:
            norms = slopes.abs() * torch.hypot(user_rows.norm(dim=1), item_rows.norm(dim=1))
        slopes = slopes / (norms / clip_norm).clamp_(min=1)
    return Gradient(
        _add_up(user_table, batch.users, item_rows.mul_(slopes[:, None])),
        _add_up(item_table, batch.items, user_rows.mul_(slopes[:, None])),
        errors,
    )


def _user_norms(user_table: Tensor, item_rows: Tensor, users: Tensor, slopes: Tensor) -> Tensor:
    """A user's ratings add up on the user's own row, and each falls on another item's."""
    on_own_row = _add_up(user_table, users, item_rows * slopes[:, None]).norm(dim=1)
    on_items = _add_up(on_own_row, users, slopes.square()).sqrt() * user_table.norm(dim=1)
    return torch.hypot(on_own_row, on_items)


def _add_up(like: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    return torch.zeros_like(like).index_add_(0, rows, terms)

"""Predictions from a finished run, by the ratings file's own ids."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.algorithms.sgdmf.dataset import ITEM, USER, RatingsDataset
from easyfl_ext.algorithms.sgdmf.public_ids import spell_id
from easyfl_ext.errors import ConfigError


class Recommender:
    """The shared table with every client's own rows, from what `run`, `resume` or `open_run` returns.

    An id that the data does not have is given the mean row: it stands for an average user or item.
    So is one whose client never trained.
    """

    def __init__(self, result: Any) -> None:
        data = result.data
        if not isinstance(data.train, RatingsDataset):
            raise ConfigError(f"{result.run_dir} is not a run on ratings. Train one with algorithm=sgdmf.")
        self.user_ids: list[str] = data.train.user_ids
        self.item_ids: list[str] = data.train.item_ids
        self._train = data.train
        self._places = [{name: place for place, name in enumerate(ids)} for ids in (self.user_ids, self.item_ids)]
        self._tables = [result.model.table(column).detach().clone() for column in (USER, ITEM)]
        column = data.train.owned_column
        table, is_trained = self._tables[column], torch.zeros(len(self._tables[column]), dtype=torch.bool)
        for cid in result.clients:
            owned = data.train.owned(cid)
            with suppress(ConfigError):  # It has never trained.
                rows = result.client_model(cid).table(column).detach()[owned]
                is_trained[owned], table[owned] = not torch.equal(rows, table[owned]), rows
        if not is_trained.any():
            raise ConfigError(
                f"No client of {result.run_dir} has trained its rows, so there is nothing to recommend by."
            )
        table[~is_trained] = table[is_trained].mean(0)
        self._places[column] = {name: place for name, place in self._places[column].items() if is_trained[place]}

    def predict(self, user: object, item: object) -> float:
        """The rating that `user` would give `item`."""
        return float(self._row(USER, user) @ self._row(ITEM, item))

    def best_items(self, user: object, count: int = 10, include_rated: bool = False) -> list[tuple[str, float]]:
        """Items with their predicted ratings, best first, without those that the user rated in the training data."""
        scores = self._tables[ITEM] @ self._row(USER, user)
        order = scores.argsort(descending=True, stable=True)
        if not include_rated and (place := self._place(USER, user)) is not None:
            pairs = self._train.pairs
            order = order[~torch.isin(order, pairs[pairs[:, USER] == place, ITEM])]
        return [(self.item_ids[item], float(scores[item])) for item in order[: max(count, 0)].tolist()]

    def knows_user(self, user: object) -> bool:
        return self._place(USER, user) is not None

    def knows_item(self, item: object) -> bool:
        return self._place(ITEM, item) is not None

    def _place(self, column: int, name: object) -> int | None:
        return self._places[column].get(spell_id(name))

    def _row(self, column: int, name: object) -> Tensor:
        place = self._place(column, name)
        return self._tables[column].mean(0) if place is None else self._tables[column][place]

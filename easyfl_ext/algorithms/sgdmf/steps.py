"""The noisy gradients of a turn's steps, under each mechanism."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from easyfl_ext.algorithms.sgdmf.draws import SecretDraws
from easyfl_ext.algorithms.sgdmf.gradients import Gradient, Rated, clipped_sum


@dataclass
class Steps:
    """Gives gradients without end, each at the tables as they then are."""

    user_table: Tensor
    item_table: Tensor
    ratings: Rated
    draws: SecretDraws
    noise_std: float
    #: The public figure that stands for the number of `ratings`, where there is one.
    expected_size: float | None = None

    def under(self, options: Any, batch_size: int) -> Iterator[Gradient]:
        if options.calibration == "formula":
            return self._by_formula(batch_size)
        if options.unit == "rating":
            return self._per_rating(options.sample_rate, options.clip_norm)
        return self._per_user(options.sample_rate, options.clip_norm, options.partition == "horizontal")

    def _by_formula(self, batch_size: int) -> Iterator[Gradient]:
        for places in self.draws.shuffled_batches(len(self.ratings.values), batch_size):
            users, items, errors = self._sum(self.ratings.take(places), None)
            yield Gradient(self._noised(users / len(places)), self._noised(items / len(places)), errors)

    def _per_rating(self, rate: float, clip_norm: float | None) -> Iterator[Gradient]:
        count = len(self.ratings.values)
        # The batch's true size is a secret, so the divisor is its expected one.
        expected = rate * (self.expected_size or count)
        while True:
            batch = self.ratings.take(self.draws.poisson(count, rate).nonzero()[:, 0])
            users, items, errors = self._sum(batch, clip_norm)
            yield Gradient(self._noised(users) / expected, self._noised(items) / expected, errors)

    def _per_user(self, rate: float, clip_norm: float | None, user_rows_stay: bool) -> Iterator[Gradient]:
        count = len(self.user_table)
        while True:
            drawn = self.draws.poisson(count, rate).to(self.ratings.users.device)
            batch = self.ratings.take(drawn[self.ratings.users].nonzero()[:, 0])
            users, items, errors = self._sum(batch, clip_norm, per_user=True)
            if not user_rows_stay:
                users = self._noised(users)
            elif rate < 1:
                # Drawn or not, each row steps. One that remembered the draws would undo the privacy that they give.
                users = rate * self._sum(self.ratings, clip_norm, per_user=True).users
            yield Gradient(users / (rate * count), self._noised(items) / (rate * count), errors)

    def _sum(self, batch: Rated, clip_norm: float | None, per_user: bool = False) -> Gradient:
        return clipped_sum(self.user_table, self.item_table, batch, clip_norm, per_user)

    def _noised(self, gradient: Tensor) -> Tensor:
        return gradient.add_(self.draws.noise(gradient, self.noise_std)) if self.noise_std else gradient

"""A round of DP-FedAvg (McMahan et al., 2018, arXiv 1710.06963), with adaptive clipping (Andrew et al., 2021).

Up to three sums over one cohort get noise: the updates, the figures that the server acts on, and the count of
unclipped updates. With multipliers z_i they are one Gaussian mechanism of multiplier z, where z^-2 = sum z_i^-2.
So each has a share z^2 / z_i^2 of the round's budget.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.privacy.streams import noise_like, secret_streams
from easyfl_ext.privacy.transforms import UNCLIPPED
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.weights.named import Weights, sum_type


@dataclass(frozen=True)
class Release:
    """All that a round tells of its cohort. Each part is a sum with noise, over the expected number of clients."""

    update: Weights
    figures: dict[str, float]
    unclipped: float | None
    #: The deviation of the noise in each entry of `update`.
    noise_std: float


@dataclass(frozen=True)
class GaussianRound:
    #: The section `privacy`.
    options: Settings
    noise_multiplier: float
    expected_clients: int

    def update_share(self, has_figures: bool) -> float:
        """What the count and the figures leave of a round's budget."""
        options, share = self.options, 1 - self.options.figure_share * has_figures
        if options.clip_quantile is None or not self.noise_multiplier:
            return share
        # A client adds +1/2 or -1/2 to the count.
        if (left := share - (self.noise_multiplier / (2 * options.count_noise)) ** 2) <= 0:
            raise ConfigError(
                f"Adaptive clipping's count would take the whole budget: with noise multiplier "
                f"{self.noise_multiplier:.3g}, privacy.count_noise ({options.count_noise:g}) must be well above "
                f"{self.noise_multiplier / 2 / math.sqrt(share):.3g}. Raise it, or server.clients_per_round."
            )
        return left

    def release(self, cohort: Cohort, clip_norm: float, tags: Sequence[str], key: bytes, round_id: int) -> Release:
        options, multiplier, expected = self.options, self.noise_multiplier, self.expected_clients
        sums, figures = _summed_updates(cohort), _summed_figures(cohort, tags, options.figure_clip_norm)
        within, counted = cohort.tracked.sums().get(UNCLIPPED, (0.0, 0.0))
        count = torch.tensor(within - counted / 2, dtype=torch.float64)
        bound_to = [*sums.values(), figures, count] if multiplier and options.noise_seed is None else []
        stream = secret_streams(key, ("noise", round_id), bound_to)[1]

        def noisy_mean(total: Tensor, std: float) -> Tensor:
            return (total + noise_like(total, std, stream) if multiplier else total) / expected

        std = clip_norm * multiplier / math.sqrt(self.update_share(bool(tags)))
        update = {name: noisy_mean(total, std) for name, total in sums.items()}
        means = noisy_mean(figures, options.figure_clip_norm * multiplier / math.sqrt(options.figure_share))
        unclipped = None if options.clip_quantile is None else float(noisy_mean(count, options.count_noise)) + 0.5
        return Release(update, dict(zip(tags, means.tolist(), strict=True)), unclipped, std / expected)

    def next_clip_norm(self, clip_norm: float, release: Release) -> float:
        if release.unclipped is None:
            return clip_norm
        return clip_norm * math.exp(-self.options.clip_rate * (release.unclipped - self.options.clip_quantile))


def _summed_updates(cohort: Cohort) -> Weights:
    mean, start = cohort.aggregate.result({}), cohort.start
    return {
        name: mean[name] * len(cohort.sizes)
        if name in mean
        else torch.zeros_like(start[name], dtype=sum_type(start[name].dtype))
        for name in cohort.layout.parameters
    }


def _summed_figures(cohort: Cohort, tags: Sequence[str], limit: float) -> Tensor:
    """Each client's figures are clipped together. One that it lacks, or that is not finite, counts as zero."""

    def clipped(tracked: Metrics) -> Tensor:
        by_tag = tracked.sums()
        sums = torch.tensor([by_tag.get(tag, (0.0, 0.0)) for tag in tags], dtype=torch.float64)
        means = (sums[:, 0] / sums[:, 1]).nan_to_num(0.0, 0.0, 0.0)
        return means * (limit / means.norm()).clamp(max=1)

    return sum(map(clipped, cohort.tracked_by.values() if tags else ()), torch.zeros(len(tags), dtype=torch.float64))

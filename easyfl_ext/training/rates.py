"""Learning rates, `client.optimizer.lr_type`."""

import math
import warnings
from collections.abc import Iterable

from torch.optim import Optimizer

from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

__all__ = ["LR_CONSTANT", "LR_CUSTOM", "LR_POLY", "PlateauSchedule", "rate_type", "round_factor", "set_rate"]

LR_CONSTANT = "constant"
LR_POLY = "poly"
LR_CUSTOM = "custom"
DEFAULT_MINIMUM_RATE = 3e-5


def rate_type(conf: Settings) -> str:
    """The schedule's name.

    Args:
        conf: The client's config.
    """
    return str(getattr(conf.optimizer, "lr_type", LR_CONSTANT))


def round_factor(conf: Settings) -> float:
    """What the schedule multiplies a rate by in this round.

    Args:
        conf: The client's config.
    """
    match rate_type(conf):
        case "poly":
            return float(max(1 - conf.round_id / conf.rounds, 0) ** 0.9)
        case "cosine":
            return (1 + math.cos(math.pi * min(conf.round_id / conf.rounds, 1))) / 2
        case "step":
            return float((conf.optimizer.lr_gamma or 0.1) ** (conf.round_id // conf.optimizer.lr_step_size))
        case "exponential":
            return float((conf.optimizer.lr_gamma or 0.99) ** conf.round_id)
    return 1.0


def has_run_out(conf: Settings, rate: float) -> bool:
    """Whether the poly or the custom schedule has brought the rate so low that local epochs stop."""
    return rate_type(conf) in (LR_POLY, LR_CUSTOM) and rate < _minimum(conf)


def check_start(conf: Settings) -> None:
    """Refuse a rate that has run out before the first step. One of zero says that nothing is to change."""
    if conf.optimizer.lr and has_run_out(conf, conf.optimizer.lr):
        raise ConfigError(
            f"client.optimizer.lr={conf.optimizer.lr:g} is below client.minimum_learning_rate={_minimum(conf):g}, "
            f"where the {rate_type(conf)} schedule stops, so nothing would train. Lower client.minimum_learning_rate."
        )


def run_out_warning(conf: Settings) -> str:
    return f"A client stopped training: its rate is below client.minimum_learning_rate {_minimum(conf)}."


def _minimum(conf: Settings) -> float:
    return getattr(conf, "minimum_learning_rate", DEFAULT_MINIMUM_RATE)


class PlateauSchedule:
    """The `custom` schedule: halves the rate when a window of batch losses has stopped falling.

    Args:
        rate: The last rate, or None before the first epoch.
        window: How many losses are compared. It doubles with each halving.
        losses: The batch losses so far.
    """

    FIRST_WINDOW = 50
    SIGNIFICANCE = 0.1

    def __init__(self, rate: float | None = None, window: int = FIRST_WINDOW, losses: Iterable[float] = ()) -> None:
        self.rate, self.window, self.losses = rate, window, list(losses)

    def observe(self, losses: Iterable[float], rate: float) -> float:
        """Take in an epoch. Returns the rate to go on with.

        Args:
            losses: Its batch losses.
            rate: The rate that it trained at.
        """
        self.losses = [*self.losses, *losses][-self.window :]
        self.rate = rate
        if len(self.losses) == self.window and not self._is_falling():
            self.rate, self.window, self.losses = rate / 2, 2 * self.window, []
        return self.rate

    def state_dict(self) -> Tree:
        return {"rate": self.rate, "window": self.window, "losses": list(self.losses)}

    def load_state_dict(self, state: Tree) -> None:
        self.rate, self.window, self.losses = state["rate"], state["window"], list(state["losses"])

    def _is_falling(self) -> bool:
        from scipy import stats

        older, newer = self.losses[: self.window // 2], self.losses[self.window // 2 :]
        with warnings.catch_warnings():
            # Equal losses have no variance. The p-value is then NaN, which rightly counts as not falling.
            warnings.simplefilter("ignore", RuntimeWarning)
            test = stats.ttest_ind(older, newer, equal_var=False, alternative="greater")
        return bool(test.pvalue < self.SIGNIFICANCE)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    """Give the first parameter group `rate`, and scale the others' with it.

    Args:
        optimizer: It is changed in place.
        rate: The new learning rate.
    """
    old = optimizer.param_groups[0]["lr"]
    if rate != old:
        for group in optimizer.param_groups:
            group["lr"] = rate * (group["lr"] / old)

"""The config section `sgdmf`."""

from dataclasses import dataclass
from typing import Any

from easyfl_ext.algorithms.sgdmf.dataset import DEFAULT_HIGHEST, OWNED_COLUMN
from easyfl_ext.config import option


@dataclass
class SGDMFOptions:
    partition: str = option("horizontal", choices=tuple(OWNED_COLUMN))
    epsilon: float | None = option(4.0, above=0)
    delta: float = option(1e-5, above=0, below=1)
    R: float = option(DEFAULT_HIGHEST, above=0)
    # FederatedScope's configs switch it off with -1.
    theta: int = option(0, at_least=0, aliases={None: 0, -1: 0})
    unit: str = option("rating", choices=("rating", "user"))
    calibration: str = option("accountant", choices=("accountant", "formula"))
    constant: float = option(1.0, above=0)
    clip_norm: float | None = option(3.0, above=0)
    sample_rate: float = option(0.1, above=0, at_most=1)
    noise_seed: int | None = None
    # A table file, a range or a list.
    user_ids: Any = option(None, holds_names=True)
    item_ids: Any = option(None, holds_names=True)
    expected_ratings: int | None = option(None, at_least=1)
    drop_unlisted: bool = False
    require_guarantee: bool = True

    def __post_init__(self) -> None:
        if self.theta and self.calibration == "accountant" and self.unit == "rating":
            raise ValueError(
                "theta cannot be used with unit: rating, as an added rating could displace a kept one and so count "
                "twice. Set sgdmf.theta=0, or sgdmf.unit=user."
            )
        if self.clip_norm is None and is_accounted(self):
            raise ValueError("without clip_norm no noise gives a guarantee. Set it, or set sgdmf.epsilon=null too.")


def is_accounted(options: "SGDMFOptions") -> bool:
    """Whether a run with these options has a guarantee, and so a budget."""
    return options.epsilon is not None and options.calibration == "accountant"


def is_per_user(options: "SGDMFOptions") -> bool:
    return options.unit == "user" and options.calibration == "accountant"

"""One accountant and secret randomness, for the section `privacy` and for an algorithm that adds its own noise."""

from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.privacy.accounting import Budget, epsilon_after, least_noise
from easyfl_ext.privacy.guarantee import HOLDS, RELATION, check_resume, describe
from easyfl_ext.privacy.streams import key_of_seed, noise_like, portable_key, secret_streams
from easyfl_ext.version import predates

__all__ = [
    "HOLDS",
    "RELATION",
    "Budget",
    "check_resume",
    "describe",
    "epsilon_after",
    "key_of_seed",
    "least_noise",
    "noise_like",
    "portable_key",
    "predates",
    "privacy_unit",
    "secret_streams",
]

"""`attack.type`: what hostile clients do. An attack acts on updates, the changes from the global model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks.nested import Batch

#: From inputs to the class that the global model gives each.
Classifier = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Round:
    """What hostile clients know when they act together. An update is a row of all its parameters' changes."""

    honest: Tensor
    hostile: Tensor
    #: The hostile updates' share of the weight in an ordinary mean.
    weight_share: float
    #: Logs a warning once a run.
    warn: Callable[[str], None]


class Attack:
    """Override any of `poison`, `corrupt` and `collude`. `__init__` gets `attack.args` as keywords.

    Turns run in workers, so only `prepare` may change the attack itself.
    """

    #: What the attack needs of a run. `collude` implies `Need.HONEST_UPDATES`.
    needs: ClassVar[Any] = ()

    def prepare(self, batch: Batch, classes: Mapping[str, int]) -> None:
        """Look at a few samples, or raise a `ConfigError`. `classes` is by task, with "" for a single one."""

    def poison(self, batch: Batch) -> Batch:
        """What a hostile client trains on in place of `batch`. It may change it in place, and draw from torch."""
        return batch

    def corrupt(self, update: Tensor) -> Tensor:
        """What a hostile client sends in place of its flat `update`, knowing nothing of the others."""
        return update

    def collude(self, known: Round) -> Tensor:
        """What the round's hostile clients send, having seen the honest updates: one row for all, or a row each."""
        return known.hostile

    def succeeds(self, classify: Classifier, batch: Batch) -> Tensor:
        """For those test samples that count, whether the attack works on them. It gives `test/attack_success`."""
        return torch.empty(0)

    def uses(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Attack, hook)


def register_attack(name: str, attack: type[Attack] | None = None) -> Callable[..., object]:
    """Make `attack.type: NAME` available. Also a decorator.

    Args:
        name: The value of `attack.type`.
        attack: A subclass of `Attack`.
    """
    if attack is None:
        return lambda decorated: register_attack(name, decorated)
    if name == "none" or not (isinstance(attack, type) and issubclass(attack, Attack)):
        raise ConfigError("register_attack takes a name other than 'none', and a subclass of easyfl_ext.Attack.")
    registry.attacks.add(attack, name)
    return attack

"""The built-in values of `attack.type`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import cast

import torch
from torch import Tensor

from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.transforms.attacks import Attack, Classifier, Round, register_attack

logger = logging.getLogger(__name__)


class LabelFlip(Attack):
    """Trains on classes - 1 - y."""

    def prepare(self, batch: Batch, classes: Mapping[str, int]) -> None:
        if not classes:
            raise ConfigError("attack.type=label_flip needs class labels, and this run has none. Try sign_flip.")
        self.classes = dict(classes)

    def poison(self, batch: Batch) -> Batch:
        for task, count in self.classes.items():
            labels = batch[1] if isinstance(batch[1], Tensor) else batch[1][task]
            # Whatever lies outside the classes marks a missing label.
            labels.copy_(torch.where((labels >= 0) & (labels < count), count - 1 - labels.long(), labels))
        return batch


@dataclass
class SignFlip(Attack):
    scale: float = 1.0

    def corrupt(self, update: Tensor) -> Tensor:
        return update * -self.scale


@dataclass
class Noise(Attack):
    std: float = 1.0

    def corrupt(self, update: Tensor) -> Tensor:
        return torch.randn(update.shape).to(update) * self.std


@dataclass
class LittleIsEnough(Attack):
    """Baruch et al., 2019, arXiv 1902.06156: `z` deviations from the honest mean, by default as far as may pass."""

    z: float | None = None

    def collude(self, known: Round) -> Tensor:
        honest, hostile = len(known.honest), len(known.hostile)
        if honest < 2:
            return known.hostile
        supporters = max(1, (honest + hostile) // 2 + 1 - hostile)
        z = NormalDist().inv_cdf(max(0.5, 1 - supporters / honest)) if self.z is None else self.z
        if self.z is None and z == 0:
            known.warn("In some rounds the hostile clients are too few for alie to move at all. Set attack.args.z.")
        return known.honest.mean(0) + z * known.honest.std(0)


@dataclass
class InnerProduct(Attack):
    """Xie et al., 2020, arXiv 1903.03936: against the honest mean."""

    epsilon: float = 2.0

    def collude(self, known: Round) -> Tensor:
        return known.honest.mean(0) * -self.epsilon if len(known.honest) else known.hostile


@dataclass
class Backdoor(Attack):
    """Bagdasaryan et al., 2020, arXiv 1807.00459: images with a mark are to be taken for the class `target`.

    Updates are multiplied by `boost`, or else by just enough to replace the global model under an ordinary mean.
    """

    target: int | None = None
    poisoned_share: float = 0.2
    boost: float | None = None

    #: Nine pixels of a patch of 5 by 3, near the top right corner.
    ROWS, COLUMNS = (3, 3, 3, 4, 5, 6, 7, 7, 7), (-5, -4, -3, -4, -4, -4, -5, -4, -3)

    def prepare(self, batch: Batch, classes: Mapping[str, int]) -> None:
        x, y = _tensors(batch)
        is_images = isinstance(x, Tensor) and x.ndim == 4 and min(x.shape[2:]) >= 8
        if not (is_images and "" in classes and y.numel() == len(y)):
            raise ConfigError("attack.type=backdoor needs images of at least 8 by 8 pixels, with one class each.")
        if self.target is None:
            self.target = min(8, classes[""] - 1)
            logger.info("The backdoor leads to class %d (attack.args.target).", self.target)
        if self.target not in range(classes[""]) or not 0 < self.poisoned_share <= 1:
            raise ConfigError(f"attack.args needs a target below {classes['']}, and a poisoned_share in (0, 1].")
        self.bright = x.max().item()

    def uses(self, hook: str) -> bool:
        return super().uses(hook) and hook != ("corrupt" if self.boost is None else "collude")

    def poison(self, batch: Batch) -> Batch:
        x, y = _tensors(batch)
        chosen = (torch.rand(len(y)) < self.poisoned_share).to(y.device)
        x[chosen], y[chosen] = self._marked(x[chosen]), self.target or 0
        return batch

    def corrupt(self, update: Tensor) -> Tensor:
        return update * (1.0 if self.boost is None else self.boost)

    def collude(self, known: Round) -> Tensor:
        return known.hostile / (known.weight_share or 1.0)

    def succeeds(self, classify: Classifier, batch: Batch) -> Tensor:
        x, y = _tensors(batch)
        others = x[y.flatten() != self.target]
        return classify(self._marked(others)).eq(self.target or 0) if len(others) else torch.empty(0)

    def _marked(self, images: Tensor) -> Tensor:
        images[:, :, list(self.ROWS), list(self.COLUMNS)] = self.bright
        return images


def _tensors(batch: Batch) -> tuple[Tensor, Tensor]:
    return cast(tuple[Tensor, Tensor], batch[:2])


register_attack("label_flip", LabelFlip)
register_attack("sign_flip", SignFlip)
register_attack("noise", Noise)
register_attack("alie", LittleIsEnough)
register_attack("ipm", InnerProduct)
register_attack("backdoor", Backdoor)

"""A run's hostile clients, and the places where their attack enters: their data, their updates, a whole round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.loader import Loader
from easyfl_ext.datasets.samples import Batch, Samples
from easyfl_ext.errors import TrainingError
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.training.batches import move_batch
from easyfl_ext.transforms.attacks import Attack, Round
from easyfl_ext.transforms.base import Transform
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import ModelCopier, Weights, floating_type, from_vector, to_vector

_TEST_BATCH = 256


@dataclass(frozen=True)
class Adversary(Transform):
    attack: Attack
    hostile: frozenset[str]

    def poisoned(self, data: FederatedDataset) -> FederatedDataset:
        return _PoisonedDataset(data, self) if self.attack.uses("poison") else data

    def before_sending(self, reply: Reply, instruction: Instruction, memory: Tree) -> None:
        if reply.cid in self.hostile and (own := {name: reply.update[name] for name in instruction.layout.parameters}):
            update = to_vector(own)
            reply.update.update(from_vector(_shaped(self.attack.corrupt(update), update), own))

    def forge(
        self, updates: Mapping[str, Weights], weights: Mapping[str, float], warn: Callable[[str], None]
    ) -> dict[str, Weights]:
        """What the hostile clients send in place of their own `updates`, once they have seen all."""
        hostile = [cid for cid in updates if cid in self.hostile]
        if not hostile or not updates[hostile[0]]:
            return {}
        rows = torch.stack([to_vector(update) for update in updates.values()])
        is_hostile = torch.tensor([cid in self.hostile for cid in updates], device=rows.device)
        share = sum(weights[cid] for cid in hostile) / (sum(weights.values()) or 1.0)
        known = Round(rows[~is_hostile], rows[is_hostile], share, warn)
        forged = _shaped(self.attack.collude(known), known.hostile)
        return {cid: from_vector(row, updates[cid]) for cid, row in zip(hostile, forged, strict=True)}

    @torch.no_grad()
    def success(self, model: nn.Module, test: FederatedDataset, objective: Objective, device: str) -> float | None:
        """In percent of the test samples that count."""
        model, samples = ModelCopier(model).copy(device).eval(), test.samples()

        def classify(x: Tensor) -> Tensor:
            output = cast(Tensor, objective.answer(objective.call(model, x)))
            return output.argmax(1) if output[0].numel() > 1 else (output.flatten() > 0).long()

        with seeded("attack", "success"):
            batches = (samples.fetch(rows) for rows in torch.arange(len(samples)).split(_TEST_BATCH))
            hits = [self.attack.succeeds(classify, move_batch(part, device, floating_type(model))) for part in batches]
        count = sum(part.numel() for part in hits)
        return 100 * sum(float(part.sum()) for part in hits) / count if count else None


def _shaped(sent: object, like: Tensor) -> Tensor:
    if not isinstance(sent, Tensor) or sent.shape not in (like.shape, like.shape[-1:]):
        raise TrainingError(f"An attack must return a tensor of shape {tuple(like.shape)}, as it was given.")
    return sent.to(like).expand_as(like)


class _PoisonedSamples(Samples):
    draws_random = True

    def __init__(self, clean: Samples, attack: Attack) -> None:
        self._clean, self._attack, self.is_ragged = clean, attack, clean.is_ragged

    def __len__(self) -> int:
        return len(self._clean)

    def fetch(self, rows: Tensor) -> Batch:
        return self._attack.poison(self._clean.fetch(rows))

    def labels(self) -> Tensor | None:
        return self._clean.labels()

    def around(self, change: Callable[[Samples], Samples]) -> Samples:
        return _PoisonedSamples(change(self._clean), self._attack)


class _PoisonedDataset(FederatedDataset):
    """Training data as its hostile clients see it. For the honest ones it is `clean` itself."""

    def __init__(self, clean: FederatedDataset, adversary: Adversary) -> None:
        self._clean, self._adversary, self.augment = clean, adversary, clean.augment

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._clean, name)

    @property
    def users(self) -> Sequence[str]:
        return self._clean.users

    def has_client(self, cid: str) -> bool:
        return self._clean.has_client(cid)

    def size(self, cid: str | None = None) -> int:
        return self._clean.size(cid)

    def samples(self, cid: str | None = None) -> Samples:
        samples = self._clean.samples(cid)
        return _PoisonedSamples(samples, self._adversary.attack) if cid in self._adversary.hostile else samples

    def move_to(self, device: torch.device) -> FederatedDataset:
        return _PoisonedDataset(self._clean.move_to(device), self._adversary)

    def loader(self, *args: object, **kwargs: object) -> Loader:
        loader = self._clean.loader(*args, **kwargs)  # type: ignore[arg-type]
        return replace(loader, data=self) if loader.client_id in self._adversary.hostile else loader

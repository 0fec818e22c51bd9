"""Gives a frozen backbone's features in place of the images, so that its encoder sees each image once."""

import copy
import logging
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.contents import SPLITS
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.samples import Samples, TensorSamples
from easyfl_ext.inspection import lacks_consent
from easyfl_ext.models import Backbone
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks.nested import Batch, held_tensors
from easyfl_ext.training.numerics import local_device
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import ModelCopier

logger = logging.getLogger(__name__)
_IMAGES_AT_ONCE = 32


class EncodedSamples(Samples):
    """The `rows` of a pool of images as features. They are made when first needed, after a resume has its weights."""

    def __init__(self, images: Samples, rows: Tensor, encoder: nn.Module, device: str) -> None:
        self._source, self._size, self._rows, self._device = (images, encoder), len(images), rows, device

    def __len__(self) -> int:
        return self._size

    @cached_property
    @torch.no_grad()
    def features(self) -> TensorSamples:
        images, encoder = self._source
        encoder, x, y = ModelCopier(encoder).copy(self._device).eval(), [], []
        logger.info("The frozen encoder computes the features of %s images, once.", f"{len(self._rows):,}")
        with seeded("features"):
            for _, (inputs, target, *_) in images.scan(self._rows, _IMAGES_AT_ONCE):
                x.append(encoder(held_tensors(inputs)[0].to(self._device)).cpu())
                y.append(held_tensors(target)[0].cpu())
        return TensorSamples(torch.cat(x), torch.cat(y))

    def fetch(self, rows: Tensor) -> Batch:
        return self.features.fetch(torch.searchsorted(self._rows, rows))

    def labels(self) -> Tensor | None:
        if (known := self.features.labels()) is None:
            return None
        return known.new_zeros(self._size).index_copy_(0, self._rows, known)

    def __getstate__(self) -> Tree:
        """A worker gets the features alone."""
        return {"features": self.features, "_size": self._size, "_rows": self._rows}


def keeps_features(plan: RunPlan) -> bool:
    """A client with steps of its own may augment the images, or read them."""
    if not isinstance(model := plan.model, Backbone) or not model.encoder.is_frozen:
        return False
    is_plain = not lacks_consent(plan.client_class, "standard_steps", ("train", "compute_loss", "load_loader", "test"))
    return is_plain if model.cache_features is None else model.cache_features


def with_features(data: DataBundle, plan: RunPlan) -> DataBundle:
    """`data` with features in the splits that nothing augments. Only the user can tell that of a `Dataset`."""
    if not keeps_features(plan):
        return data
    model, by_pool = cast(Backbone, plan.model), dict[int, dict[str, IndexedDataset]]()
    for name in SPLITS:
        split = getattr(data, name)
        is_steady = isinstance(split, IndexedDataset) and (model.cache_features or not split.pool.draws_random)
        if is_steady and split.size() and not split.augment and not isinstance(split.pool, EncodedSamples):
            by_pool.setdefault(id(split.pool), {})[name] = split
    encoded: Tree = {}
    for splits in by_pool.values():
        images = next(iter(splits.values())).pool
        rows = [held for split in splits.values() for held in split.rows.values() or [torch.arange(len(images))]]
        pool = EncodedSamples(images, torch.cat(rows).unique(), model.encoder, local_device(plan.conf.device))
        for name, split in splits.items():
            encoded[name] = copy.copy(split)
            encoded[name].pool = pool
    return replace(data, **encoded)


def compute_features(data: DataBundle) -> None:
    """Before the rounds, so that no worker repeats it and no turn's time counts it."""
    for split in data.distinct_splits():
        if isinstance(pool := getattr(split, "pool", None), EncodedSamples):
            pool.features  # noqa: B018

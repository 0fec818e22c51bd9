"""Feature skew: inputs that differ by client, under `data.feature_skew` or a user's transform."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.nn import functional

from easyfl_ext import registry
from easyfl_ext.datasets.bundle import ALL_SPLITS, DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset, as_indexed
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.datasets.samples import Samples
from easyfl_ext.datasets.user_data import as_bundle
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.seeding import numpy_generator, torch_generator
from easyfl_ext.tasks.nested import Batch, list_tensors

#: (a batch of one client's inputs, its id, their rows in the pool) -> the new inputs
_Change = Callable[[Tensor, str, Tensor], Tensor]
#: At strength 1: the widest angle, the deviation of the most noise as a share of an image's range, and a tint's share.
_ANGLE, _NOISE, _TINT = math.pi / 2, 0.25, 0.4


def transformed_by_client(name: str, conf: DictConfig, transform: Callable[[Tensor, str], Tensor]) -> DataBundle:
    """For a data function to return: a named data set, in which each client's inputs pass through `transform`.

    Args:
        name: a built-in or registered data set.
        conf: the config that the data function was given.
        transform: takes a batch of one client's inputs, as the model would get them, and the client's id. It returns
            inputs of the same shape and type.
    """
    return replace(as_bundle(registry.datasets[name](conf)), client_transform=transform)


def is_skewed(data: DataBundle, conf: DictConfig) -> bool:
    return bool(conf.data.get("feature_skew") or data.client_transform)


def skewed(data: DataBundle, conf: DictConfig, partition: Partition | None) -> DataBundle:
    """The divided data with each client's inputs changed, in every split."""
    if partition and partition.dealt_test:
        # The global model must meet the images that the personal ones do.
        data = replace(data, test=data.client_test)
    if transform := data.client_transform:
        data = _changed(data, lambda x, cid, rows: transform(x, cid), is_random=True)
    if kind := conf.data.get("feature_skew"):
        _check_images(data.train.samples(), kind)
        # The partition's seed, so that runs which share a partition file have the same data.
        data = _changed(data, _Skew(kind, conf.data.skew_strength, partition.seed if partition else conf.seed), False)
    return data


def are_images(x: object) -> bool:
    """Whether a batch's inputs are one tensor of (samples, channels, height, width)."""
    return isinstance(x, Tensor) and x.ndim == 4 and not x.shape[3] <= 4 < x.shape[1]


def _check_images(samples: Samples, kind: str) -> None:
    x, y, *_ = samples.fetch(torch.arange(1))
    if not are_images(x):
        shapes = ", ".join(str(tuple(part.shape[1:])) for part in list_tensors(x))
        raise ConfigError(
            f"data.feature_skew needs inputs that are one image of (channels, height, width), and these are {shapes}. "
            "Unset it, or change other inputs with easyfl_ext.datasets.transformed_by_client."
        )
    if kind == "rotation" and any(target.ndim > 2 for target in list_tensors(y)):
        raise ConfigError("Some targets are maps or boxes, which would not turn along. Set data.feature_skew=noise.")


@dataclass
class _Skew:
    """It goes by each image's own range of values, so it needs no statistics of the data, however that is scaled."""

    kind: str
    strength: float
    seed: int

    def __call__(self, x: Tensor, cid: str, rows: Tensor) -> Tensor:
        draws, images = numpy_generator(self.seed, cid, "feature_skew"), x.float()
        darkest, brightest = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        if self.kind == "rotation":
            images = _rotated(images - darkest, self.strength * _ANGLE * draws.uniform(-1, 1)) + darkest
        elif self.kind == "noise":
            # An image has the same noise at every reading.
            streams = (torch_generator(self.seed, cid, "noise", row) for row in rows.tolist())
            noise = torch.stack([torch.randn(x.shape[1:], generator=stream) for stream in streams]).to(x.device)
            images = images + self.strength * _NOISE * draws.random() * (brightest - darkest) * noise
        else:
            colour = torch.from_numpy(draws.random((x.shape[1], 1, 1), np.float32)).to(x.device)
            images = images.lerp(darkest.lerp(brightest, colour), self.strength * _TINT)
        if not x.is_floating_point():
            images = images.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        return images.to(x.dtype)


def _rotated(images: Tensor, angle: float) -> Tensor:
    """Anticlockwise, with zeros in the corners."""
    cos, sin, aspect = math.cos(angle), math.sin(angle), images.shape[2] / images.shape[3]
    matrix = images.new_tensor([[[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]])
    grid = functional.affine_grid(matrix, [1, *images.shape[1:]], align_corners=False)
    return functional.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)


def _changed(data: DataBundle, change: _Change, is_random: bool) -> DataBundle:
    def of_split(split: FederatedDataset) -> FederatedDataset:
        clients: Sequence[str]
        if len(split.users) and getattr(split, "has_own_clients", True):
            indexed = as_indexed(split, "data.feature_skew or a transform by client")
            clients, owners = indexed.users, indexed.owners()
        else:
            # A set that belongs to nobody has an equal share of each client's kind.
            indexed, clients = IndexedDataset(split.samples()), data.train.users
            owners = torch.arange(len(indexed.pool)) % len(clients)
        indexed.pool = _ChangedSamples(indexed.pool, owners, clients, change, is_random)
        return indexed

    new = {id(split): of_split(split) for split in data.distinct_splits()}
    return replace(data, **cast(Any, {name: new.get(id(getattr(data, name))) for name in ALL_SPLITS}))


class _ChangedSamples(Samples):
    """A pool whose rows are changed as their owners have it. `owners` has each row's place in `clients`."""

    def __init__(self, base: Samples, owners: Tensor, clients: Sequence[str], change: _Change, is_random: bool) -> None:
        self.base, self.owners, self.clients, self.change = base, owners, clients, change
        self.draws_random, self.is_ragged = base.draws_random or is_random, base.is_ragged

    def __len__(self) -> int:
        return len(self.base)

    def fetch(self, rows: Tensor) -> Batch:
        x, *rest = self.base.fetch(rows)
        if not isinstance(x, Tensor):
            raise DataError(f"A transform by client needs inputs that are one tensor, not a {type(x).__name__}.")
        rows, inputs = rows.cpu(), torch.empty_like(x)
        owners = self.owners[rows]
        for owner in owners.unique().tolist():
            held = x[places := owners == owner]
            # A row that no client holds stays as it is.
            new = held if owner < 0 else self.change(held, self.clients[owner], rows[places])
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (held.shape, held.dtype):
                raise DataError(f"A transform by client must return what it gets: {held.dtype}, {tuple(held.shape)}.")
            inputs[places] = new
        return cast(Batch, (inputs, *rest))

    def labels(self) -> Tensor | None:
        return self.base.labels()

    def labels_are_cheap(self) -> bool:
        return self.base.labels_are_cheap()

    def around(self, change: Callable[[Samples], Samples]) -> Samples:
        """The same over other samples, so that a loader's own transform leaves the skew in place."""
        other = copy.copy(self)
        other.base = change(self.base)
        other.draws_random |= other.base.draws_random
        return other

    def move_to(self, device: torch.device) -> Samples:
        base = self.base.move_to(device)
        return self if base is self.base else self.around(lambda _: base)

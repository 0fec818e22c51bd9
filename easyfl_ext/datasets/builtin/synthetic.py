"""Generated images in ten classes. A client's are made when asked for, so any number of clients costs nothing."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.holdout import held_out_count, kept_count
from easyfl_ext.datasets.memory import check_fits, check_image_size
from easyfl_ext.datasets.partition import DEFAULT_NUM_OF_CLIENTS, Split, client_id
from easyfl_ext.datasets.samples import Batch, Samples, TensorSamples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.registry import register_dataset
from easyfl_ext.seeding import numpy_generator

CLASSES = 10
TEST_SIZE = 1000
_NOISE_WINDOWS = 2**20
_CONTRAST = 2.0
# How much of the other classes' prototypes is in an image. This, not the pixel noise, bounds the accuracy.
_CONFUSION = 0.25
#: What drawing a sample's class and window takes.
_SAMPLE_BYTES = 48


@register_dataset(name="synthetic")
def synthetic(conf: DictConfig) -> DataBundle:
    """Smooth class prototypes under noise: the default of the classification algorithms."""
    data = conf.data
    if data.partition_file:
        raise ConfigError("synthetic makes its clients from the seed, and takes no data.partition_file. Unset it.")
    split_type = "dir" if data.split_type in (None, "niid") else data.split_type
    clients = data.num_of_clients or DEFAULT_NUM_OF_CLIENTS
    split = Split(split_type, clients, data.alpha, data.class_per_client, data.min_size)
    if split_type == "class" and split.class_per_client > CLASSES:
        raise ConfigError(f"data.class_per_client is {split.class_per_client}, but synthetic has {CLASSES} classes.")
    painter = _Painter(conf.seed, data.image_size or 28)

    train_size = kept_count(data.samples_per_client or 200, data.data_amount)
    _check_size(clients, train_size, painter.image_size, conf.server.batch_size)
    test_size = kept_count(train_size, 0.25)
    if data.train_test_split is not None:
        test_size = max(1, held_out_count(train_size, 1 - data.train_test_split))
        train_size = max(1, train_size - test_size)
    val_size = max(1, held_out_count(train_size, data.validation_split)) if data.validation_split else 0
    train_size = max(1, train_size - val_size)

    windows = numpy_generator(conf.seed, "synthetic", "test").integers(_NOISE_WINDOWS, size=TEST_SIZE)
    return DataBundle(
        train=SyntheticDataset(painter, split, "train", train_size),
        test=IndexedDataset(TensorSamples(torch.from_numpy(windows), torch.arange(TEST_SIZE) % CLASSES, painter)),
        val=SyntheticDataset(painter, split, "val", val_size) if val_size else None,
        client_test=SyntheticDataset(painter, split, "client_test", test_size),
        outputs={"": (CLASSES,)},
    )


def _check_size(clients: int, each: int, image_size: int, batch_size: int) -> None:
    """Clients cost nothing, but a pair's samples are drawn whole, and a batch is painted beside its noise."""
    check_fits(2 * each * _SAMPLE_BYTES, f"Clients of {each:,} samples", "Lower data.samples_per_client.")
    check_image_size(image_size, CLASSES + 2 * min(batch_size, TEST_SIZE), 4)
    if clients * each > sys.maxsize:
        raise ConfigError(f"{clients:,} clients have more samples than can be counted. Lower data.num_of_clients.")


@dataclass(frozen=True)
class _Painter:
    """Decodes a sample, which is stored as its class and the place of its window on one long run of noise."""

    seed: int
    image_size: int

    def __call__(self, windows: Tensor, labels: Tensor) -> Batch:
        prototypes, noise = _materials(self.seed, self.image_size, windows.device)
        drawn = noise.index_select(0, windows)
        weights = functional.one_hot(labels, CLASSES) + _CONFUSION * drawn[:, :CLASSES]
        images = torch.addmm(drawn[:, CLASSES:], weights, prototypes)
        return images.view(-1, 1, self.image_size, self.image_size), labels


@lru_cache(maxsize=2)
def _materials(seed: int, image_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The flat prototypes, and every window on the noise. Each process makes its own, so none is ever sent."""
    rng = numpy_generator(seed, "synthetic", "materials")
    # Orthogonal patterns make every seed's task about equally hard.
    coarse = torch.from_numpy(np.linalg.qr(rng.standard_normal((16, CLASSES)))[0].T.copy()).view(CLASSES, 1, 4, 4)
    prototypes = functional.interpolate(coarse, image_size, mode="bicubic").flatten(1).float()
    prototypes *= _CONTRAST / prototypes.std(1, keepdim=True)
    width = CLASSES + image_size**2
    noise = torch.from_numpy(rng.standard_normal(_NOISE_WINDOWS + width, dtype=np.float32))
    return prototypes.to(device), noise.to(device).unfold(0, width, 1)


@dataclass(frozen=True)
class ClientIds(Sequence[str]):
    """The ids of `total` simulated clients, none of them stored."""

    total: int

    def __len__(self) -> int:
        return self.total

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(self.total)[index]
        return [client_id(number) for number in chosen] if isinstance(chosen, range) else client_id(chosen)

    def __contains__(self, cid: object) -> bool:
        if not isinstance(cid, str) or not re.fullmatch(r"f[0-9]{7,19}", cid):
            return False
        return int(cid[1:]) < self.total and cid == client_id(int(cid[1:]))

    def index(self, cid: str, start: int = 0, stop: int | None = None) -> int:
        if cid not in self or int(cid[1:]) not in range(self.total)[start:stop]:
            raise DataError(f"The data has no client {cid!r}. Its clients begin with {self[:5]}.")
        return int(cid[1:])


@dataclass(eq=False)
class SyntheticDataset(FederatedDataset):
    """One `part` of every client's data. Clients 2n and 2n + 1 together always hold twice `mean_size` samples."""

    painter: _Painter
    split: Split
    part: str
    mean_size: int

    @property
    def users(self) -> ClientIds:
        return ClientIds(self.split.num_of_clients)

    def size(self, cid: str | None = None) -> int:
        return self.mean_size * len(self.users) if cid is None else self._size(self.users.index(cid))

    def samples(self, cid: str | None = None) -> Samples:
        if cid is None:
            return _AllSamples(self)
        windows, labels = torch.from_numpy(self.draw(self.users.index(cid)))
        return TensorSamples(windows, labels, self.painter)

    def _rng(self, *address: object) -> np.random.Generator:
        return numpy_generator(self.painter.seed, "synthetic", *address)

    def _size(self, client: int) -> int:
        if self.split.split_type != "quantity" or client ^ 1 >= self.split.num_of_clients:
            return self.mean_size
        least = min(self.mean_size, self.split.min_size if self.part == "train" else 1)
        share = self._rng("size", client // 2).beta(self.split.alpha, self.split.alpha)
        first = least + round(share * 2 * (self.mean_size - least))
        return 2 * self.mean_size - first if client % 2 else first

    def _label_mix(self, client: int) -> np.ndarray:
        if self.split.split_type == "dir":
            return self._rng("mix", client).dirichlet(np.full(CLASSES, self.split.alpha))
        if self.split.split_type != "class":
            return np.full(CLASSES, 1 / CLASSES)
        # Each run of a few clients shares out all the classes.
        each = self.split.class_per_client
        run, place = divmod(client, -(-CLASSES // each))
        held = self._rng("mix", run).permutation(CLASSES)[(place * each + np.arange(each)) % CLASSES]
        return np.bincount(held, minlength=CLASSES) / each

    def draw(self, client: int) -> np.ndarray:
        """A client's noise windows and labels, as two rows."""
        size, rng = self._size(client), self._rng(self.part, client)
        bounds = np.cumsum(self._label_mix(client))
        # Evenly spaced draws keep even a small test set close to the client's mix.
        labels = np.searchsorted(bounds[:-1] / bounds[-1], (rng.permutation(size) + rng.random()) / size, side="right")
        return np.stack([rng.integers(_NOISE_WINDOWS, size=size), labels])


class _AllSamples(Samples):
    """Every client's samples, one client after another, drawn a pair of clients at a time."""

    def __init__(self, data: SyntheticDataset) -> None:
        self.data = data
        self._drawn: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return self.data.size(None)

    def fetch(self, rows: Tensor) -> Batch:
        pairs, places = np.divmod(rows.cpu().numpy(), 2 * self.data.mean_size)
        drawn = np.empty((2, len(rows)), dtype=np.int64)
        for pair in np.unique(pairs).tolist():
            drawn[:, pairs == pair] = self._pair(pair)[:, places[pairs == pair]]
        windows, labels = torch.from_numpy(drawn)
        return self.data.painter(windows, labels)

    def labels(self) -> Tensor:
        pairs = range((len(self.data.users) + 1) // 2)
        return torch.from_numpy(np.concatenate([self._pair(pair)[1] for pair in pairs]))

    def labels_are_cheap(self) -> bool:
        return len(self.data.users) <= 1000

    def _pair(self, pair: int) -> np.ndarray:
        if pair not in self._drawn:
            if len(self._drawn) >= 1000:
                self._drawn.clear()
            clients = range(len(self.data.users))[2 * pair : 2 * pair + 2]
            self._drawn[pair] = np.concatenate([self.data.draw(client) for client in clients], axis=1)
        return self._drawn[pair]

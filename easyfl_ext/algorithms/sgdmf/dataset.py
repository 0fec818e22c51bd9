"""Ratings divided among clients, by user or by item: from a file, or generated.

Where a rating goes depends on the seed and its own ids alone. So adding or removing one moves no other, which a
privacy guarantee relies on.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.algorithms.sgdmf.public_ids import on_public_lists
from easyfl_ext.datasets import ID_BYTES, DataBundle, FederatedDataset, TensorSamples, check_fits, client_id, file_form
from easyfl_ext.datasets.readers.table_files import Ratings, read_ratings
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.registry import register_dataset
from easyfl_ext.seeding import derive_seed, numpy_generator

#: The columns of a sample's x.
USER, ITEM = 0, 1
#: By partition, the column whose ids each belong to one client.
OWNED_COLUMN = {"horizontal": USER, "vertical": ITEM}
DEFAULT_CLIENTS, DEFAULT_TRAIN_SHARE, DEFAULT_HIGHEST = 5, 0.8, 5.0
_BLOCK = 2**20
#: What generating takes at its peak.
_BYTES_PER_RATING = 48


@dataclass(eq=False, repr=False)
class RatingsDataset(FederatedDataset):
    """Samples whose x is (user, item), as places in the id lists, and whose y is the rating. No pair repeats."""

    self_contained = True

    user_ids: list[str]
    item_ids: list[str]
    owned_column: int
    #: For each id of `owned_column`, the place of its client in `clients`.
    owners: NDArray[np.int32]
    clients: dict[str, int]
    #: The samples lie client by client, and client k's are `bounds[k]` to `bounds[k + 1]`.
    bounds: list[int]
    pairs: Tensor
    values: Tensor
    #: For the built-in set, how many ratings were asked for. That number, and its lists of ids, are public.
    generated: int | None = None

    @cached_property
    def users(self) -> list[str]:
        return list(self.clients)

    def has_client(self, cid: str) -> bool:
        return cid in self.clients

    def samples(self, cid: str | None = None) -> TensorSamples:
        if cid is None:
            return TensorSamples(self.pairs, self.values)
        start, stop = self.bounds[self._place(cid) : self._place(cid) + 2]
        return TensorSamples(self.pairs[start:stop], self.values[start:stop])

    def owned(self, cid: str) -> Tensor:
        """The users, or the items, that a client holds, whether or not they have a rating in this split."""
        return torch.from_numpy(np.flatnonzero(self.owners == self._place(cid)))

    def capped(self, most: int, seed: int) -> "RatingsDataset":
        """At most `most` ratings of each user, over all clients."""
        users, items = self.pairs.numpy().T
        order = np.lexsort((_pair_draws(self.user_ids, self.item_ids, users, items, seed, "cap"), users))
        counts = np.bincount(users)
        ranks = np.arange(len(users)) - np.repeat(counts.cumsum() - counts, counts)
        kept = np.sort(order[ranks < most])
        bounds = np.searchsorted(kept, self.bounds).tolist()
        return replace(self, bounds=bounds, pairs=self.pairs[kept], values=self.values[kept])

    def _place(self, cid: str) -> int:
        if cid not in self.clients:
            raise DataError(f"The data has no client {cid!r}. Its clients begin with {self.users[:5]}.")
        return self.clients[cid]


@register_dataset(name="ratings")
def ratings(conf: DictConfig) -> DataBundle:
    """Who rated what: the file or folder `data.root`, or without one a generated set."""
    data, highest = conf.data, _highest(conf)
    if not data.root:
        source = generate_ratings(seed=conf.seed, highest=highest)
        return _divide(on_public_lists(source, conf), conf, generated=len(source))
    columns = data.user_column, data.item_column, data.rating_column
    source = on_public_lists(
        read_ratings(data.root, *columns, highest=highest, highest_key="sgdmf.R", **file_form(data)), conf
    )
    # A resume replays its noise, which on an edited file would show the edit.
    return replace(_divide(source, conf), digest=source.digest())


def divide_ratings(source: Ratings, conf: DictConfig) -> DataBundle:
    """The clients' training, test and validation ratings, as the config asks for them."""
    return _divide(on_public_lists(source, conf), conf)


def training_share(data: DictConfig) -> float:
    """The chance that a rating is a training rating."""
    return (data.train_test_split or DEFAULT_TRAIN_SHARE) * (1 - data.validation_split) * data.data_amount


def _divide(source: Ratings, conf: DictConfig, generated: int | None = None) -> DataBundle:
    data = conf.data
    _check(source, data)
    column = OWNED_COLUMN[conf.get("sgdmf", {}).get("partition", "horizontal")]
    count = data.num_of_clients or DEFAULT_CLIENTS
    check_fits(count * ID_BYTES, f"{count:,} clients", "Lower data.num_of_clients.")
    clients = {client_id(place): place for place in range(count)}
    ids, owned = (source.user_ids, source.item_ids), (source.users, source.items)[column]
    owners = (_id_hashes(ids[column], conf.seed, "client") % np.uint64(len(clients))).astype(np.int32)
    draws = _pair_draws(*ids, source.users, source.items, conf.seed, "split")

    def split(low: float, high: float) -> RatingsDataset | None:
        rows = np.flatnonzero((draws >= low * data.data_amount) & (draws < high * data.data_amount))
        if not len(rows):
            return None
        holders = owners[owned[rows]]
        rows = rows[np.argsort(holders, kind="stable")]
        bounds = [0, *np.bincount(holders, minlength=len(clients)).cumsum().tolist()]
        pairs = torch.from_numpy(np.stack([source.users[rows], source.items[rows]], 1))
        values = torch.from_numpy(source.values[rows]).float()
        return RatingsDataset(*ids, column, owners, clients, bounds, pairs, values, generated)

    test_from = data.train_test_split or DEFAULT_TRAIN_SHARE
    val_from = test_from * (1 - data.validation_split)
    train, val, test = split(0, val_from), split(val_from, test_from), split(test_from, 1)
    if train is None:
        raise DataError(f"None of the {len(source)} ratings is left for training. Raise data.train_test_split.")
    return DataBundle(
        train,
        test,
        val,
        client_test=test,
        default_model="mf",
        extra={"users": len(source.user_ids), "items": len(source.item_ids), "highest": _highest(conf)},
        baselines={} if test is None else {"global mean": _mean_baseline(train.values, test.values)},
    )


def generate_ratings(
    users: int = 500, items: int = 400, count: int = 40_000, seed: int = 0, highest: float = DEFAULT_HIGHEST
) -> Ratings:
    """Ratings in ten steps, from a user's generosity, an item's quality, three factors of taste, and noise."""
    if count > users * items // 2:
        raise ConfigError(f"{users} users and {items} items make at most {users * items // 2} generated ratings.")
    size = count * _BYTES_PER_RATING + (users + items) * ID_BYTES
    check_fits(size, f"{count:,} ratings by {users:,} users of {items:,} items", "Ask for fewer.")
    generator = numpy_generator(seed, "ratings")
    cells = np.empty(0, dtype=np.int64)
    while missing := count - len(cells):
        # The powers make some users busy and some items popular.
        drawn_users, drawn_items = ((size * generator.random(missing) ** 1.5).astype(int) for size in (users, items))
        cells = np.concatenate([cells, np.sort(drawn_users * items + drawn_items)])
        cells.sort(kind="stable")
        cells = cells[np.concatenate([[True], cells[1:] != cells[:-1]])]
    raters, rated = (part.astype(np.int32) for part in np.divmod(cells, items))
    stars = generator.normal(3.4, 0.5, count)
    stars += generator.normal(0, 0.5, users)[raters] + generator.normal(0, 0.5, items)[rated]
    for _ in range(3):
        stars += generator.normal(0, 0.4, users)[raters] * generator.normal(0, 0.4, items)[rated]
    values = (np.round(2 * stars).clip(1, 10) * (highest / 10)).astype(np.float32)
    return Ratings(_numbered("u", users), _numbered("i", items), raters, rated, values)


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number:0{len(str(count - 1))}d}" for number in range(count)]


def _highest(conf: DictConfig) -> float:
    return float(conf.get("sgdmf", {}).get("R", DEFAULT_HIGHEST))


def _check(source: Ratings, data: DictConfig) -> None:
    if data.partition_file:
        raise ConfigError("Ratings are divided by their ids and the seed, and take no data.partition_file. Unset it.")
    if data.split_type not in (None, "iid", "niid"):
        raise ConfigError(f"Ratings have no data.split_type={data.split_type}. Unset it: sgdmf.partition divides them.")
    cells = source.users.astype(np.int64) * len(source.item_ids) + source.items
    if not (cells[1:] > cells[:-1]).all():
        raise DataError("Ratings must be sorted by user and then item, with one rating a pair.")


def _id_hashes(ids: list[str], *address: object) -> NDArray[np.uint64]:
    return np.array([derive_seed(*address, name) for name in ids], dtype=np.uint64)


def _pair_draws(
    user_ids: list[str], item_ids: list[str], users: NDArray[np.int32], items: NDArray[np.int32], *address: object
) -> NDArray[np.float32]:
    """For each pair, a uniform number in [0, 1) that follows from the address and its two ids."""
    user_hashes, item_hashes = _id_hashes(user_ids, *address, "user"), _id_hashes(item_ids, *address, "item")
    draws = np.empty(len(users), dtype=np.float32)
    for start in range(0, len(users), _BLOCK):
        block = slice(start, start + _BLOCK)
        mixed = user_hashes[users[block]] + item_hashes[items[block]]
        # SplitMix64's mixing steps, without which two users' draws would differ by a constant.
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        draws[block] = (mixed >> np.uint64(40)) / 2**24
    return draws


def _mean_baseline(train: Tensor, test: Tensor) -> dict[str, float]:
    errors = test.double() - train.mean(dtype=torch.float64)
    squared = float(errors.square().mean())
    return {"loss": squared, "rmse": squared**0.5, "mae": float(errors.abs().mean())}

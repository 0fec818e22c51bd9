"""LEAF's JSON shards (Caldas et al., 2018), with a user a client."""

from collections.abc import Callable
from pathlib import Path
from typing import cast
from unicodedata import normalize

import torch
from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.conversion import join_samples, to_samples
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.pixels import ZERO_TO_ONE
from easyfl_ext.datasets.readers.files import read_json, root_folder, split_folders, visible_entries
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.errors import DataError
from easyfl_ext.registry import register_dataset

FEMNIST_SHAPE = (1, 28, 28)
FEMNIST_CLASSES = 62
_LAYOUT = "LEAF's JSON shards in train/ and test/"
#: From a user's entry in a shard, and words that name it in errors, to the samples.
ReadUser = Callable[[object, str], TensorSamples]


@register_dataset(name="leaf")
def leaf(conf: DictConfig) -> DataBundle:
    """A LEAF data set whose samples are numbers, such as FEMNIST."""
    return read_leaf(root_folder(conf.data.root, "leaf", _LAYOUT))


def read_leaf(root: Path, read_user: ReadUser | None = None) -> DataBundle:
    folders = split_folders(root)
    if "train" not in folders and (root / "data").is_dir():
        folders = split_folders(root / "data")
    if "train" not in folders:
        raise DataError(f"{root} has no train/ or data/train/. Set data.root to the folder with {_LAYOUT}.")
    splits = {name: _read_split(folder, read_user or _read_user) for name, folder in folders.items()}
    pools = {name: pool for name, (pool, _) in splits.items()}
    shape = pools["train"].x.shape[1:]
    for name, pool in pools.items():
        if pool.x.shape[1:] != shape:
            raise DataError(
                f"The samples in {folders[name]} have the shape {tuple(pool.x.shape[1:])}, but those in "
                f"{folders['train']} have {tuple(shape)}. Use the shards of one data set."
            )
    data = {name: IndexedDataset(pool, consecutive_rows(sizes)) for name, (pool, sizes) in splits.items()}
    bundle = DataBundle(data["train"], data.get("test"), data.get("val"))
    labels = [found for pool in pools.values() if (found := pool.labels()) is not None]
    if len(labels) == len(pools):
        classes = int(torch.cat(labels).max()) + 1
        bundle.outputs = {"": (max(classes, FEMNIST_CLASSES) if shape == FEMNIST_SHAPE else classes,)}
    return bundle


def _read_split(folder: Path, read_user: ReadUser) -> tuple[TensorSamples, dict[str, int]]:
    """The samples of a folder's shards, user after user, and how many each has. A user may span shards."""
    by_user: dict[str, dict[str, TensorSamples]] = {}
    for file in visible_entries(folder):
        if file.suffix.lower() == ".json":
            for user, samples in _read_shard(file, read_user).items():
                by_user.setdefault(user, {})[f"user {user!r} in {file}"] = samples
    parts = {owner: samples for held in by_user.values() for owner, samples in held.items() if len(samples)}
    if not parts:
        raise DataError(f"{folder} holds no .json shard with samples. Put LEAF's there, unpacked.")
    are_bytes = all(part.x.dtype == torch.uint8 for part in parts.values())
    for part in parts.values():
        if part.x.dtype == torch.uint8 and not are_bytes:
            part.x = part.x / 255
    pool = join_samples(parts)
    # Some exporters write the classes as 5.0.
    y = cast(torch.Tensor, pool.y)
    if y.is_floating_point() and y.ndim == 1 and bool(((y % 1 == 0) & (y >= 0)).all()):
        pool.y = y.long()
    pool.decode = ZERO_TO_ONE if are_bytes else None
    return pool, {user: sum(map(len, held.values())) for user, held in by_user.items()}


def _read_shard(file: Path, read_user: ReadUser) -> dict[str, TensorSamples]:
    shard = read_json(file)
    if not isinstance(shard, dict) or not isinstance(shard.get("user_data"), dict):
        raise DataError(f'{file} is not a LEAF shard: it has no "user_data". Move it out of the folder.')
    user_data, users = shard["user_data"], shard.get("users")
    listed = [str(user) for user in users] if isinstance(users, list) else []
    # An accent may be one character in the list and two in a key.
    keys = {normalize("NFC", user): user for user in user_data}
    listed = [user if user in user_data else keys.get(normalize("NFC", user), user) for user in listed]
    for user in listed:
        if user not in user_data:
            raise DataError(f'{file} lists the user {user!r}, but its "user_data" does not. Get a whole copy.')
    return {
        user: read_user(user_data[user], f"user {user!r} in {file}") for user in dict.fromkeys([*listed, *user_data])
    }


def _read_user(data: object, owner: str) -> TensorSamples:
    samples = to_samples(data, owner)
    if not isinstance(samples.y, torch.Tensor) or not (samples.x.isfinite().all() and samples.y.isfinite().all()):
        raise DataError(f"x and y of {owner} must be lists of finite numbers. Mend or remove those samples.")
    if samples.x.shape[1:] == (784,):
        samples.x = samples.x.float().view(-1, *FEMNIST_SHAPE)
        # FEMNIST's values are bytes over 255. As bytes, the whole set takes 0.6 GB and not 2.5.
        as_bytes = (samples.x * 255).round().clamp(0, 255)
        if torch.equal(as_bytes / 255, samples.x):
            samples.x = as_bytes.to(torch.uint8)
    return samples

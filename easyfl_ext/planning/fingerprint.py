"""What a run records of its data, by which a resume, a sweep and a report tell it from other data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.contents import contents_of, division_of
from easyfl_ext.datasets.digest import Summary
from easyfl_ext.seeding import RandomState, seeded
from easyfl_ext.tasks.nested import held_tensors
from easyfl_ext.types import Tree

#: As run.json holds it. Every field but `sizes` and `means` may be absent.
Fingerprint = Mapping[str, Any]


class Source(NamedTuple):
    """The data before the run divides it: a summary of each part, and whether the seed had a say in it."""

    contents: dict[str, Summary]
    follows_seed: bool


def watching_seed(builder: Callable[[DictConfig], Any], conf: DictConfig) -> tuple[Any, bool]:
    """What `builder` gives, and whether it read the seed or drew from the global streams."""
    keys_read = set()

    class Watched(DictConfig):
        def __getattr__(self, key: str) -> Any:
            keys_read.add(key)
            return super().__getattr__(key)

        def __getitem__(self, key: Any) -> Any:
            keys_read.add(key)
            return super().__getitem__(key)

        def get(self, key: Any, default_value: Any = None) -> Any:
            keys_read.add(key)
            return super().get(key, default_value)

    streams = RandomState()
    # Not a copy, as a builder may fill in keys, and keep the config.
    object.__setattr__(conf, "__class__", Watched)
    try:
        return builder(conf), "seed" in keys_read or not streams.is_current()
    finally:
        object.__setattr__(conf, "__class__", DictConfig)


def of_source(data: DataBundle, follows_seed: bool, is_generated: bool) -> Source:
    """A bundle's own digest stands for its contents, and so does the config for data that is generated from it."""
    return Source({} if data.digest or is_generated else contents_of(data), follows_seed)


def of_run(source: Source, data: DataBundle) -> Tree:
    """`means` are of a few samples as the model gets them, so they also show a change in the code on the way."""
    samples = data.train.samples()
    count = min(len(samples), 8 if samples.draws_random else 512)
    with seeded("fingerprint"):
        batches = list(samples.scan(torch.arange(count) * (len(samples) // count), count))
    means = [_ramped_mean(tensor, len(rows)) for rows, batch in batches for tensor in held_tensors(batch)]
    return {
        "sizes": [len(data.train.users), len(samples), data.test.size(None) if data.test else 0],
        "means": means,
        **({"digest": data.digest} if data.digest else {}),
        **source._asdict(),
        "division": division_of(data),
    }


def _ramped_mean(tensor: torch.Tensor, samples: int) -> float:
    """Later values weigh more, so that their order shows. A batch of graphs has no row for each sample."""
    values = tensor.detach().to_dense().double().nan_to_num().abs().cpu()
    if not values.numel():
        return 0.0
    rows = values.reshape(samples if values.numel() % samples == 0 else values.numel(), -1).mean(1)
    return float(rows @ torch.linspace(1, 2, len(rows), dtype=torch.float64))


def difference(stored: Fingerprint, now: Fingerprint) -> str:
    """In words, how the data differs by more than another machine's rounding. Empty if it does not."""
    if stored["sizes"] != now["sizes"]:
        sizes = "{:,} clients, {:,} training and {:,} test samples"
        return f"it had {sizes.format(*stored['sizes'])}, and has {sizes.format(*now['sizes'])}"
    if changed := _source_difference(stored, now):
        return changed
    if stored.get("division", now["division"]) != now["division"]:
        return "the clients hold other rows than they did (partition.json lists them, where the run divided the data)"
    is_close = len(stored["means"]) == len(now["means"]) and all(
        math.isclose(a or 0, b, rel_tol=1e-5) for a, b in zip(stored["means"], now["means"], strict=True)
    )
    return "" if is_close else "its training samples reach the model with other values"


def differs_in_rounding(stored: Fingerprint, now: Fingerprint) -> bool:
    return any(old.exact != new.exact for old, new in _common_parts(stored, now).values())


def names_its_source(data: Fingerprint) -> bool:
    """Whether runs on one data set have this fingerprint's source in common, whatever their seeds."""
    return bool(data.get("digest") or (data.get("contents") and not data["follows_seed"]))


def is_same_source(first: Fingerprint, second: Fingerprint) -> bool:
    return not _source_difference(first, second)


def _source_difference(stored: Fingerprint, now: Fingerprint) -> str:
    if stored.get("digest") != now.get("digest"):
        return "its content has changed"
    parts = _common_parts(stored, now)
    return next((f"'{name}' has changed" for name, (old, new) in parts.items() if not old.is_close(new)), "")


def _common_parts(first: Fingerprint, second: Fingerprint) -> dict[str, tuple[Summary, Summary]]:
    """A part that one side lacks, such as a cache that was still empty, tells nothing."""
    ours, theirs = first.get("contents", {}), second.get("contents", {})
    return {name: (Summary(*ours[name]), Summary(*theirs[name])) for name in ours if name in theirs}

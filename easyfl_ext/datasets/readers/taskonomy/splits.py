"""Divides a building's views into train, validation and test."""

import math
from collections.abc import Collection

from omegaconf import DictConfig

from easyfl_ext.datasets.holdout import held_out_count
from easyfl_ext.datasets.readers.taskonomy.folders import point_of
from easyfl_ext.seeding import numpy_generator

SPLITS = ("train", "val", "test")
_DEFAULT_SHARE = 0.1


def split_views(
    building: str, views: Collection[str], usable: Collection[str], conf: DictConfig
) -> dict[str, list[str]]:
    """The `usable` ones of a building's `views`, by split. Views of one point show the same spot, and stay together.

    Points are divided before unusable views are dropped, so a view has the same split whatever the tasks are.
    """
    data = conf.data
    test_share = _DEFAULT_SHARE if data.train_test_split is None else 1 - data.train_test_split
    val_share = data.validation_split or _DEFAULT_SHARE
    rng = numpy_generator(conf.seed, "taskonomy", building)
    points, shuffled_views = sorted({point_of(view) for view in views}), sorted(views)
    rng.shuffle(points)
    rng.shuffle(shuffled_views)
    test_end = held_out_count(len(points), test_share)
    val_end = test_end + held_out_count(len(points) - test_end, val_share)
    points_by_split = {"test": points[:test_end], "val": points[test_end:val_end], "train": points[val_end:]}
    splits = {}
    for split, own_points in points_by_split.items():
        own = set(own_points)
        chosen = [view for view in shuffled_views if view in usable and point_of(view) in own]
        if data.samples_per_client:
            # The held-out sets shrink in proportion, so that a small trial is also quick to evaluate.
            chosen = chosen[: math.ceil(data.samples_per_client * len(own) / len(points_by_split["train"]))]
        splits[split] = sorted(chosen)
    return splits

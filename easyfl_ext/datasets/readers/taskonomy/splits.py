"""Divides a building's views into train, validation and test."""

import math
from collections.abc import Collection

from omegaconf import DictConfig

from easyfl_ext.datasets.holdout import held_out_count
from easyfl_ext.datasets.readers.taskonomy.folders import point_of
from easyfl_ext.errors import ConfigError
from easyfl_ext.seeding import numpy_generator

SPLITS = ("train", "val", "test")
_DEFAULT_SHARE = 0.1


def check_ranges(data: DictConfig) -> None:
    test, val = data.taskonomy.test_images, data.taskonomy.val_images
    for key, ends in (("test_images", test), ("val_images", val)):
        if ends is not None and not (len(ends) == 2 and 0 <= ends[0] < ends[1]):
            raise ConfigError(f"data.taskonomy.{key} must be a start and a later end, as in [1000,2000], not {ends}.")
    if not test and (val or data.taskonomy.train_on_all):
        key = "val_images" if val else "train_on_all"
        raise ConfigError(f"data.taskonomy.{key} needs data.taskonomy.test_images. Set that too, or unset it.")
    if test and val and max(test[0], val[0]) < min(test[1], val[1]):
        raise ConfigError(f"data.taskonomy.val_images {val} and test_images {test} overlap. Move one of them.")
    for key, ends, other in (("test_images", test, "train_test_split"), ("val_images", val, "validation_split")):
        if ends and data[other]:
            raise ConfigError(f"data.taskonomy.{key} and data.{other} both choose those images. Unset one of them.")


def split_views(
    building: str, views: Collection[str], usable: Collection[str], conf: DictConfig
) -> dict[str, list[str]]:
    """The `usable` ones of a building's `views`, by split.

    They are divided before unusable views are dropped, so a view has the same split whatever the tasks are.
    """
    if conf.data.taskonomy.test_images:
        return _by_place(views, usable, conf.data)
    return _by_point(building, views, usable, conf)


def _by_place(views: Collection[str], usable: Collection[str], data: DictConfig) -> dict[str, list[str]]:
    """As the original MAS code does: by place among the files' names, sorted as text, where view_10 precedes view_1."""
    ordered, options = sorted(views, key=lambda view: f"{view}_"), data.taskonomy
    test, val = (ordered[slice(*ends or (0, 0))] for ends in (options.test_images, options.val_images))
    held = set() if options.train_on_all else {*test, *val}
    train = [view for view in ordered if view in usable and view not in held][: data.samples_per_client]
    return {
        split: [view for view in own if view in usable] for split, own in zip(SPLITS, (train, val, test), strict=True)
    }


def _by_point(building: str, views: Collection[str], usable: Collection[str], conf: DictConfig) -> dict[str, list[str]]:
    """Views of one point show the same spot, and stay together."""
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

"""Chooses the tasks, buildings and images that the config asks for."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from omegaconf import DictConfig

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.memory import check_image_size
from easyfl_ext.datasets.readers.taskonomy.buildings import KEY, listed_buildings
from easyfl_ext.datasets.readers.taskonomy.folders import DEPTH, LAYOUTS, MASK_FOLDERS, RGB, Building, find_buildings
from easyfl_ext.datasets.readers.taskonomy.images import random_flip
from easyfl_ext.datasets.readers.taskonomy.reader import MASKED_TASKS, Preparation, TaskonomyImages
from easyfl_ext.datasets.readers.taskonomy.splits import SPLITS, check_ranges, split_views
from easyfl_ext.datasets.samples import TorchSamples
from easyfl_ext.errors import DataError, suggest
from easyfl_ext.registry import register_dataset
from easyfl_ext.tasks.taskonomy import CHANNELS, task_names, taskonomy_tasks
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)

DEFAULT_IMAGE_SIZE = 256


@register_dataset(name="taskonomy")
def build_taskonomy(conf: DictConfig) -> DataBundle:
    """List the files under `data.root`. No image is opened until a batch needs it."""
    options = conf.data.taskonomy
    check_ranges(conf.data)
    buildings = listed_buildings(find_buildings(conf.data.root), conf)
    tasks = _choose_tasks(buildings, conf)
    views = _choose_views(buildings, [*tasks, *_mask_sources(buildings, tasks)], conf)
    buildings = [building for building in buildings if building.name in views]
    if not (MASKED_TASKS.isdisjoint(tasks) or predates(3) or options.unmasked):
        _check_masks(buildings, views)
    size = conf.data.image_size or DEFAULT_IMAGE_SIZE
    check_image_size(size, 1, 4 * (3 + sum(CHANNELS[task] for task in tasks)))
    target_size = size // 2 if options.half_sized_output else size
    preparation = Preparation(size, target_size, options.resize == "bilinear", options.inputs == "centred")

    def gather(split: str) -> IndexedDataset:
        chosen = {name: splits[split] for name, splits in views.items()}
        rows = consecutive_rows({name: len(own) for name, own in chosen.items()})
        return IndexedDataset(TorchSamples(TaskonomyImages(buildings, chosen, tasks, preparation)), rows)

    train, val, test = map(gather, SPLITS)
    if not test.size() and options.test_images:
        raise DataError(
            f"No building in {conf.data.root} has labelled images among its files {options.test_images[0]:,} to "
            f"{options.test_images[1]:,}, counted from 0. Download more, or lower data.taskonomy.test_images."
        )
    if not test.size():
        raise DataError(
            f"No image in {conf.data.root} is left for testing. A building needs labelled images of at least "
            "two points (point_P in the file names): download more of them."
        )
    if untested := [name for name, splits in views.items() if options.test_images and not splits["test"]]:
        logger.warning("data.taskonomy.test_images finds no image in %s.", ", ".join(untested))
    if options.train_on_all:
        logger.warning("Under data.taskonomy.train_on_all the test images are trained on, so test losses flatter.")
    train.augment = None if conf.data.augment is False else random_flip
    losses = taskonomy_tasks(conf.client.rotate_loss)
    return DataBundle(
        train,
        test,
        val=val if val.size() else None,
        client_test=test,
        tasks={task: losses[task] for task in tasks},
        outputs={task: (CHANNELS[task], target_size, target_size) for task in tasks},
        default_model="resnet_multitask",
    )


def _choose_tasks(buildings: Sequence[Building], conf: DictConfig) -> list[str]:
    present = [task for task in CHANNELS if any(task in building.folders for building in buildings)]
    tasks = list(conf.client.tasks) or task_names(conf.client.task_str) or present
    for task in tasks:
        if task not in CHANNELS:
            raise DataError(f"Taskonomy has no task '{task}', which client.tasks names. {suggest(task, CHANNELS)}")
        if task not in present:
            raise DataError(
                f"No building in {conf.data.root} has a {task} folder. "
                f"Download it, or choose among the tasks that are there: {', '.join(present)}."
            )
    return tasks


def _mask_sources(buildings: Sequence[Building], tasks: Sequence[str]) -> list[str]:
    """The files that every image needs for its mask: its depth, if that was downloaded."""
    has_depth = any(DEPTH in building.folders for building in buildings)
    return [DEPTH] if has_depth and not MASKED_TASKS.isdisjoint(tasks) else []


def _check_masks(buildings: Sequence[Building], views: Mapping[str, Mapping[str, list[str]]]) -> None:
    """A hole holds no measurement, and would count in the losses as if it did."""
    for building in (building for building in buildings if DEPTH not in building.folders):
        used = {view for own in views[building.name].values() for view in own}
        if bare := used.difference(*map(building.views, MASK_FOLDERS)):
            raise DataError(
                f"The holes in {len(bare):,} images of {building.name}, such as {min(bare)}, cannot be masked. "
                f"Download {DEPTH} or mask_valid, or set data.taskonomy.unmasked=true to let every pixel count."
            )


def _choose_views(
    buildings: Sequence[Building], needed: Sequence[str], conf: DictConfig
) -> dict[str, dict[str, list[str]]]:
    """Building -> split -> the views that have every `needed` file, for as many buildings as the config asks."""
    chosen = {}
    lacking: Counter[str] = Counter()
    seen = left_out = 0
    for building in buildings:
        views = building.views(RGB)
        missing = {task: views - building.views(task) for task in needed if task != RGB}
        usable = views.difference(*missing.values())
        lacking.update({task: len(absent) for task, absent in missing.items() if absent})
        seen, left_out = seen + len(views), left_out + len(views) - len(usable)
        splits = split_views(building.name, views, usable, conf)
        if splits["train"]:
            chosen[building.name] = splits
        elif conf.data.taskonomy.buildings and not predates(3):
            raise DataError(
                f"{KEY} names {building.name}, which has no training image with all its labels. Download them, or "
                "leave it out."
            )
        if len(chosen) == conf.data.num_of_clients:
            break
    if not seen:
        raise DataError(
            f"{buildings[0].folders[RGB]} holds no file named like point_0_view_0_domain_rgb.png. "
            f"Unpack the images into {LAYOUTS}."
        )
    if not chosen and not left_out:
        raise DataError(f"data.taskonomy.test_images and val_images leave no image in {conf.data.root} to train on.")
    if not chosen:
        raise DataError(
            f"No training image in {conf.data.root} has all its labels ({_describe(lacking)}). "
            "Download them, or choose fewer tasks."
        )
    if left_out:
        logger.warning("Left out %d of %d Taskonomy images that lack a label (%s).", left_out, seen, _describe(lacking))
    return chosen


def _describe(lacking: Mapping[str, int]) -> str:
    return ", ".join(f"{count} without {task}" for task, count in lacking.items())

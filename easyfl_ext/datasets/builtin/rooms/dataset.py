"""Buildings, views of them, and the data set that they make."""

import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.datasets.builtin.rooms.camera import POSE_NUMBERS, place_cameras
from easyfl_ext.datasets.builtin.rooms.render import rays_per_side, render
from easyfl_ext.datasets.builtin.rooms.scene import Room, draw_room
from easyfl_ext.datasets.builtin.rooms.style import draw_style
from easyfl_ext.datasets.builtin.rooms.targets import derive_targets
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.memory import check_fits
from easyfl_ext.datasets.readers.taskonomy.images import random_flip, to_input
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.registry import register_dataset
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.tasks.taskonomy import CHANNELS, taskonomy_tasks

DEFAULT_BUILDINGS, DEFAULT_VIEWS, DEFAULT_IMAGE_SIZE = 8, 96, 32
ROOMS_PER_BUILDING = 4
#: Few enough for the working arrays to stay in the processor's cache.
_RAYS_AT_ONCE = 2**15
#: A pixel's input and targets as they are kept, the working arrays of a ray, and a building's small tensors.
_PIXEL_BYTES, _RAY_BYTES, _BUILDING_BYTES = 73, 200, 20_000


@register_dataset(name="rooms")
def build_rooms(conf: DictConfig) -> DataBundle:
    """Generate the buildings. The test set holds a quarter as many other views of each."""
    size = conf.data.image_size or DEFAULT_IMAGE_SIZE
    views = conf.data.samples_per_client or DEFAULT_VIEWS
    counts = {"train": views, "test": max(1, views // 4)}
    buildings = conf.data.num_of_clients or DEFAULT_BUILDINGS
    check_fits(
        buildings * (sum(counts.values()) * size**2 * _PIXEL_BYTES + _BUILDING_BYTES) + size**2 * _RAY_BYTES,
        f"rooms, with {buildings:,} buildings and {views:,} views of each at {size:,} x {size:,} pixels,",
        "Lower data.num_of_clients, data.samples_per_client or data.image_size.",
    )
    names = [f"building_{index}" for index in range(buildings)]
    batches: dict[str, list[dict[str, Tensor]]] = {split: [] for split in counts}
    for name in names:
        rooms = draw_building(conf.seed, name)
        for split, count in counts.items():
            batches[split] += _photograph(rooms, count, size, (conf.seed, "rooms", name, split))
    train, test = (_pool(batches.pop(split), dict.fromkeys(names, count)) for split, count in counts.items())
    train.augment = random_flip if conf.data.augment else None
    outputs: dict[str, tuple[int, ...]] = {task: (channels, size, size) for task, channels in CHANNELS.items()}
    return DataBundle(train, test, tasks=taskonomy_tasks(conf.client.rotate_loss), outputs=outputs)


def draw_building(seed: int, name: str) -> list[Room]:
    """Rooms in one style."""
    rng = numpy_generator(seed, "rooms", name)
    style = draw_style(rng)
    return [draw_room(style, rng) for _ in range(ROOMS_PER_BUILDING)]


def _photograph(rooms: list[Room], count: int, size: int, address: tuple[object, ...]) -> list[dict[str, Tensor]]:
    """The targets of `count` views, shared evenly among the rooms, in batches."""
    poses = numpy_generator(*address).random((count, POSE_NUMBERS))
    at_once = max(1, _RAYS_AT_ONCE // rays_per_side(size) ** 2)
    batches = []
    for index, room in enumerate(rooms):
        in_room = poses[index :: len(rooms)]
        for start in range(0, len(in_room), at_once):
            cameras = place_cameras(room.size, in_room[start : start + at_once])
            batches.append(derive_targets(render(room, cameras, size)))
    return batches


def _pool(batches: list[dict[str, Tensor]], sizes: dict[str, int]) -> IndexedDataset:
    # Popping frees each task's batches once they are joined.
    y = {name: torch.cat([batch.pop(name) for batch in batches]) for name in list(batches[0])}
    return IndexedDataset(TensorSamples(to_input(y["rgb"]), y), consecutive_rows(sizes))

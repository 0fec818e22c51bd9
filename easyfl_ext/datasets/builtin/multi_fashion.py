"""Two Fashion-MNIST items in one picture, with five tasks."""

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.datasets.partition import client_id
from easyfl_ext.datasets.readers.vision_files import Images, read_images
from easyfl_ext.datasets.samples import Batch, TensorSamples
from easyfl_ext.registry import register_dataset
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.tasks.task import CLASSIFICATION, REGRESSION, Task
from easyfl_ext.types import Tree

CANVAS = 36
TEST_SIZE = 2048
# The mean square of each image target is about 1, so its squared error counts beside the cross-entropies.
_BYTES_PER_UNIT = 90.0
_EDGE_SCALE = 0.25
_PICTURE_MEAN = 0.85
#: A picture and its two items in bytes, its edges in float32, and the classes and places.
_PAIR_BYTES = 7 * CANVAS**2 + 64
_CLASS_TASKS = ("left_class", "right_class")
_IMAGE_TASKS = ("left_image", "right_image", "edges")


class _Pictures(IndexedDataset):
    #: Also where `data.split_type` divides the pictures anew.
    default_num_of_clients = 16


@register_dataset(name="multi_fashion")
def multi_fashion(conf: DictConfig) -> DataBundle:
    """Classify and reconstruct an item up left and one down right, and find the picture's edges."""
    clients = conf.data.num_of_clients or _Pictures.default_num_of_clients
    each = conf.data.samples_per_client or 512
    check_fits(
        clients * (each * _PAIR_BYTES + ID_BYTES),
        f"multi_fashion, with {clients:,} clients of {each:,} pictures,",
        "Lower data.num_of_clients or data.samples_per_client.",
    )
    train, test = read_images("fashion_mnist", conf.data.root)
    rows = consecutive_rows({client_id(index): each for index in range(clients)})
    return DataBundle(
        train=_Pictures(_pair_up(train, clients * each, "train"), rows),
        test=IndexedDataset(_pair_up(test, TEST_SIZE, "test")),
        tasks=dict.fromkeys(_CLASS_TASKS, CLASSIFICATION) | dict.fromkeys(_IMAGE_TASKS, Task(REGRESSION.loss)),
        outputs={task: (10,) if task in _CLASS_TASKS else (1, CANVAS, CANVAS) for task in _CLASS_TASKS + _IMAGE_TASKS},
    )


def _pair_up(source: Images, count: int, part: str) -> TensorSamples:
    """Pairs that repeat no item until all are used. They ignore the run's seed, as a real data set would."""
    images, labels = source
    rng = numpy_generator("multi_fashion", part)
    order = np.concatenate([rng.permutation(len(images)) for _ in range(-(-2 * count // len(images)))])
    pairs = torch.from_numpy(order[: 2 * count]).view(count, 2)
    gap = CANVAS - images.shape[-1]
    left = functional.pad(images[pairs[:, 0]], (0, gap, 0, gap))
    right = functional.pad(images[pairs[:, 1]], (gap, 0, gap, 0))
    pictures = torch.maximum(left, right)
    # The edges cost as much as a tenth of a training step, so they are found once.
    edges = torch.cat([_EDGE_SCALE * _sobel(_as_units(part)) for part in pictures.split(64)])
    classes = dict(zip(_CLASS_TASKS, labels[pairs.T], strict=True))
    return TensorSamples(pictures, {**classes, "left_image": left, "right_image": right, "edges": edges}, _decode)


def _as_units(pixels: Tensor) -> Tensor:
    return pixels.float().div_(_BYTES_PER_UNIT)


def _decode(pictures: Tensor, targets: Tree) -> Batch:
    items = {task: _as_units(targets[task]) for task in ("left_image", "right_image")}
    return _as_units(pictures).sub_(_PICTURE_MEAN), targets | items


def _sobel(picture: Tensor) -> Tensor:
    padded = functional.pad(picture, (1, 1, 1, 1))
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return torch.hypot(across, down)

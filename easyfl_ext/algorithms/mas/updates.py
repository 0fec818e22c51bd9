"""`mas.measure=updates`: how each task, trained alone for a turn, moves the encoder.

The server needs only the inner products of the tasks' summed updates. So a long update travels as a count sketch
(Charikar et al., 2002): a linear map, the same at every client, that keeps inner products to 1 / sqrt(its width).
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.seeding import torch_generator
from easyfl_ext.types import Tree

#: The name of the measure, and of a client's sketches by task in its extras.
UPDATES = "updates"
#: How many numbers a client sends at most, for all the tasks together.
MOST_NUMBERS = 2**20
#: In a private run each number gets noise, so a wider sketch would lose more than it gains.
PRIVATE_WIDTH = 256


def sketch(update: Tensor, width: int, seed: int) -> Tensor:
    """Each entry is added, with a random sign, to one of `width` sums. A vector that fits stays as it is."""
    update = update.float().cpu()
    if len(update) <= width:
        return update
    places = torch.randint(2 * width, update.shape, generator=torch_generator(seed, "sketch"))
    positive, negative = update.new_zeros(2 * width).index_add_(0, places, update).view(2, width)
    return positive - negative


def figure_tags(task: str) -> list[str]:
    """A private run takes no extras, so there a sketch travels as figures, which get noise."""
    return [f"{UPDATES}/{place}/{task}" for place in range(PRIVATE_WIDTH)]


def as_figures(sketches: Mapping[str, Tensor], norm: float) -> dict[str, float]:
    """The sketches at this joint norm, which is the most that clipping lets through."""
    length = sum(float(values.double().square().sum()) for values in sketches.values()) ** 0.5 or 1.0
    return {
        tag: value * norm / length
        for task, values in sketches.items()
        for tag, value in zip(figure_tags(task), values.tolist(), strict=False)
    }


def summarise(sums: Mapping[str, Tensor], tasks: Sequence[str], variance: float = 0.0) -> Tree:
    """The `affinity`, as cosines, and the `update_norms`, as shares of the largest. What is unknown is None.

    `variance` is that of the noise in each number of `sums`.
    """
    known = [task for task in tasks if task in sums]
    rows = torch.stack([sums[task].double() for task in known])
    products = (rows @ rows.T).numpy()
    if variance:
        # Noise lengthens every update. What is left without that must still be the products of some vectors.
        values, vectors = np.linalg.eigh(products - variance * rows.shape[1] * np.eye(len(known)))
        products = vectors * values.clip(min=variance) @ vectors.T
    norms = np.sqrt(products.diagonal())
    place = {task: at for at, task in enumerate(known) if norms[at]}

    def cosine(source: str, target: str) -> float | None:
        if source not in place or target not in place:
            return None
        return float(products[place[source], place[target]] / norms[place[source]] / norms[place[target]])

    return {
        "affinity": {source: {target: cosine(source, target) for target in tasks} for source in tasks},
        "update_norms": {task: float(norms[place[task]] / norms.max()) if task in place else None for task in tasks},
    }

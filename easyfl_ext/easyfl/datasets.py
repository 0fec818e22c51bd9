"""`datasets.data`, `.dataset`, `.simulation` and `.utils.util`: EasyFL's image folders, and its helpers for data."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from easyfl_ext.datasets.federated import FederatedDataset as FederatedDataset
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.partition import client_id
from easyfl_ext.datasets.readers.files import visible_entries
from easyfl_ext.datasets.readers.image_files import IMAGE_SUFFIXES, as_rgb, opened, unused_bits
from easyfl_ext.datasets.readers.image_folder import walk
from easyfl_ext.datasets.samples import Batch, Samples, SubsetSamples, TransformedSamples
from easyfl_ext.datasets.user_data import FederatedTensorDataset
from easyfl_ext.datasets.user_data import FederatedTorchDataset as FederatedTorchDataset
from easyfl_ext.easyfl.arrays import Transform
from easyfl_ext.errors import DataError
from easyfl_ext.types import Tree

CIFAR10, CIFAR100 = "cifar10", "cifar100"
TEST_IN_SERVER, TEST_IN_CLIENT = "test_in_server", "test_in_client"
SIMULATE_IID, SIMULATE_NIID_DIR, SIMULATE_NIID_CLASS = "iid", "dir", "class"
Folder = str | os.PathLike[str]


class FederatedImageDataset(IndexedDataset):
    """Images as ROOT/CLASS/FILE: a list of roots, one a client, or one root to divide.

    `transform` gets a PIL image; without one, images become RGB tensors from 0 to 1. Each root numbers its own
    classes, and with a list of them `classes` and `class_to_idx` are by client. One root is divided as a
    `FederatedTensorDataset` divides pooled data.

    Args:
        root: One folder, or a list with one for each client.
        simulated: Ignored, as `root` shows whether the data is divided.
        do_simulate: Whether one root is divided. Without it, the data is a test set.
        extensions: The suffixes of the files to read.
        is_valid_file: Picks files by their path, in place of `extensions`.
        transform: Applied to each image.
        target_transform: Applied to each label.
        client_ids: An id for each root of a list.
        num_of_clients: How many clients share one root.
        simulation_method: `iid`, `dir` or `class`.
        weights: The clients' shares of the samples.
        alpha: The concentration under `dir`.
        min_size: The fewest samples that a client may get.
        class_per_client: A client's classes under `class`.
    """

    def __init__(
        self,
        root: Folder | Sequence[Folder],
        simulated: bool = False,
        do_simulate: bool = True,
        extensions: Sequence[str] | None = IMAGE_SUFFIXES,
        is_valid_file: Callable[[str], bool] | None = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        client_ids: Sequence[str] | str = "default",
        num_of_clients: int | None = None,
        simulation_method: str | None = None,
        weights: Sequence[float] | None = None,
        alpha: float | None = None,
        min_size: int | None = None,
        class_per_client: int | None = None,
    ) -> None:
        is_pooled = isinstance(root, str | os.PathLike)
        roots = [root] if isinstance(root, str | os.PathLike) else list(root)
        cids = list(map(client_id, range(len(roots)))) if client_ids == "default" or is_pooled else list(client_ids)
        if not roots or len(roots) != len(cids) or len(set(cids)) != len(cids):
            raise DataError(f"There are {len(roots)} roots and the client_ids {cids}. Give each root an id of its own.")
        suffixes = tuple(suffix.lower() for suffix in extensions or IMAGE_SUFFIXES)
        is_valid = is_valid_file or (lambda file: file.lower().endswith(suffixes))
        found = {cid: _files_by_class(Path(folder), is_valid) for cid, folder in zip(cids, roots, strict=True)}
        pairs = [(file, label) for own in found.values() for label, files in enumerate(own.values()) for file in files]
        self._files = _ImageFiles([file for file, _ in pairs], torch.tensor([label for _, label in pairs]))
        self._listed: tuple[object, Tree] = None, {}
        numbered = {cid: {name: label for label, name in enumerate(own)} for cid, own in found.items()}
        self.class_to_idx: Any = numbered[cids[0]] if is_pooled else numbered
        self.classes: Any = list(self.class_to_idx) if is_pooled else {cid: list(own) for cid, own in found.items()}
        self._numbered, self._transforms = numbered, (transform, target_transform)
        pool = TransformedSamples(self._files, transform or _as_tensor, target_transform)
        if is_pooled:
            how = num_of_clients, simulation_method, weights, alpha, min_size, class_per_client
            division = _divided(self._files.classes, do_simulate, *how)
            self._folder_rows: dict[str, Tensor] = {}
            super().__init__(pool, division.rows)
            self.has_own_clients = division.has_own_clients
        else:
            self._folder_rows = consecutive_rows({cid: sum(map(len, own.values())) for cid, own in found.items()})
            super().__init__(pool, self._folder_rows)

    def samples(self, cid: str | None = None) -> Samples:
        # A run deals out a test set whose ids are not its clients', and a client may still ask for a folder by its id.
        if cid not in self.rows and cid in self._folder_rows:
            return SubsetSamples(self.pool, self._folder_rows[str(cid)])
        return super().samples(cid)

    @property
    def data(self) -> Tree:
        """The files as "x" and their classes as "y": by client, if there are any."""
        # Programs read it once for each file. A run's copy of this data set has other rows.
        if self._listed[0] is not self.rows:
            self._listed = self.rows, self._list()
        return self._listed[1]

    def _list(self) -> Tree:
        def as_dict(rows: Tensor) -> Tree:
            return {"x": [self._files.files[row] for row in rows.tolist()], "y": self._files.classes[rows].tolist()}

        by_client = {cid: as_dict(rows) for cid, rows in (self._folder_rows | self.rows).items()}
        return by_client or as_dict(torch.arange(len(self.pool)))


def check_image_folders(splits: Sequence[FederatedDataset]) -> None:
    """Refuse what built-in loops would get wrong, unless a transform of the user's own may see to it."""
    numbers: dict[str, int] = {}
    for data in (split for split in splits if isinstance(split, FederatedImageDataset)):
        (transform, target_transform), files = data._transforms, data._files.files
        for rows in () if transform else data._folder_rows.values() or [torch.arange(len(files))]:
            if found := unused_bits([files[row] for row in rows.tolist()]):
                raise DataError(
                    f"{found[0]} Give a transform that scales them, or use image_folder and data.image_bits."
                )
        for own in () if target_transform else data._numbered.values():
            for name, number in own.items():
                if numbers.setdefault(name, number) != number:
                    raise DataError(
                        f"The class '{name}' is number {numbers[name]} in one root, and {number} in another. Give "
                        "every root a folder for each class, even an empty one."
                    )


class _ImageFiles(Samples):
    """Gives a list of PIL images in place of a tensor, so it goes behind a transform."""

    def __init__(self, files: list[str], classes: Tensor) -> None:
        self.files, self.classes = files, classes

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, rows: Tensor) -> Batch:
        images = []
        for row in rows.tolist():
            with opened(self.files[row]) as image:
                images.append(image.copy())
        return cast(Batch, (images, self.classes[rows]))

    def labels(self) -> Tensor:
        return self.classes


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(as_rgb(image))).permute(2, 0, 1) / 255


def _files_by_class(root: Path, is_valid: Callable[[str], bool]) -> dict[str, list[str]]:
    folders = [entry for entry in visible_entries(root.expanduser().absolute()) if entry.is_dir()]
    files = {folder.name: list(filter(is_valid, map(str, walk(folder)))) for folder in folders}
    if not any(files.values()):
        raise DataError(f"{root} holds no images as CLASS/FILE. Give the folder that has a folder for each class.")
    return files


def _divided(labels: Tensor | np.ndarray, do_simulate: bool, *how: Any) -> FederatedTensorDataset:
    """Stand-ins for the samples, divided by the arguments from `num_of_clients` on."""
    return FederatedTensorDataset({"x": labels, "y": labels}, None, None, None, None, False, do_simulate, *how)


def data_simulation(
    data_x: Any,
    data_y: Any,
    num_of_clients: int,
    data_distribution: str,
    weights: Sequence[float] | None = None,
    alpha: float = 0.5,
    min_size: int = 10,
    class_per_client: int = 1,
    stack_x: bool = True,
) -> tuple[list[str], Tree]:
    """Divide samples by `iid`, `dir` or `class`. Gives the clients' ids, and {cid: {"x": array, "y": array}}.

    Args:
        data_x: The inputs.
        data_y: A target for each input.
        num_of_clients: How many clients share them.
        data_distribution: `iid`, `dir` or `class`.
        weights: The clients' shares of the samples.
        alpha: The concentration under `dir`.
        min_size: The fewest samples that a client may get under `dir`.
        class_per_client: A client's classes under `class`.
        stack_x: Ignored: the inputs are always one array.
    """
    x, y = np.asarray(data_x), np.asarray(data_y)
    if len(x) != len(y):
        raise DataError(f"data_x has {len(x):,} samples, but data_y has {len(y):,}. Give one for each.")
    is_by_class = data_distribution in (SIMULATE_NIID_DIR, SIMULATE_NIID_CLASS) and y.dtype.kind != "f"
    labels = np.unique(y, return_inverse=True)[1].reshape(y.shape) if is_by_class else np.zeros(len(y))
    # As in EasyFL, only the Dirichlet split has a least size.
    least = min_size if data_distribution == SIMULATE_NIID_DIR else 1
    division = _divided(labels, True, num_of_clients, data_distribution, weights, alpha, least, class_per_client)
    return division.users, {cid: {"x": x[rows.numpy()], "y": y[rows.numpy()]} for cid, rows in division.rows.items()}


def save_dict(dic: object, filename: Folder) -> None:
    Path(filename).write_bytes(pickle.dumps(dic))


def load_dict(filename: Folder) -> Any:
    """It unpickles, so give it only files of your own."""
    return pickle.loads(Path(filename).read_bytes())

"""Finding, downloading and reading the files of the MNIST and CIFAR families."""

import io
import logging
import math
import pickle
import socket
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.datasets.memory import allowed_memory
from easyfl_ext.datasets.readers.files import PACKED_SUFFIXES, cache_folder, open_unpacked
from easyfl_ext.errors import DataError
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_DOWNLOAD_TIMEOUT_SECONDS = 10
#: The largest real one, CIFAR-100's training file, has 155 MB.
_MOST_CIFAR_BYTES = 2**28
_IDX = tuple(f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))
#: Each set's class in torchvision, the folders that it comes in, and its files, with the test set's last.
_SOURCES = {
    "mnist": ("MNIST", "MNIST/raw", _IDX),
    "fashion_mnist": ("FashionMNIST", "FashionMNIST/raw", _IDX),
    "cifar10": ("CIFAR10", "cifar-10-batches-*", (*(f"data_batch_{number}" for number in "12345"), "test_batch")),
    "cifar100": ("CIFAR100", "cifar-100-*", ("train", "test")),
}
#: Bytes shaped (count, channels, height, width), and their classes.
Images = tuple[Tensor, Tensor]


def read_images(name: str, root: str) -> tuple[Images, Images]:
    """The training and the test images of a set: from `root`, or without one the system or the cache, or a download."""
    given = Path(root).expanduser() if root else None
    cache = cache_folder()
    # EasyFL keeps each set in a folder of its name, by default under ./data.
    files = (_find(name, given) if given else None) or _find(name, (given or Path("data")) / name)
    # Its configs name that folder too, which so is no choice of other files.
    if files is None and (given is None or given.resolve() == Path("data").resolve() or predates(3)):
        files = (_find(name, DEBIAN_FASHION_MNIST) if name == "fashion_mnist" else None) or _find(name, cache)
    files = files or _download(name, given or cache, given)
    if name.startswith("cifar"):
        return _read_cifar(files[:-1], name == "cifar100"), _read_cifar(files[-1:], name == "cifar100")
    return _read_idx_pair(*files[:2]), _read_idx_pair(*files[2:])


def _find(name: str, root: Path) -> list[Path] | None:
    _, subfolders, names = _SOURCES[name]
    for folder in (*sorted(root.glob(subfolders), reverse=True), root, root / "raw"):
        # Some unpackers write train-images.idx3-ubyte, and the binary CIFAR adds .bin.
        spellings = [product((n, n.replace("-idx", ".idx"), f"{n}.bin"), ("", *PACKED_SUFFIXES)) for n in names]
        found = [[file for parts in each if (file := folder / "".join(parts)).is_file()] for each in spellings]
        if all(found):
            return [files[0] for files in found]
    return None


def _download(name: str, folder: Path, given: Path | None) -> list[Path]:
    from torchvision import datasets  # Takes seconds to import.

    (torchvision_class, _, names), timeout = _SOURCES[name], socket.getdefaulttimeout()
    logger.info("Downloading %s to %s.", name, folder)
    # torchvision sets no time limit, and would wait for minutes on a network that drops packets.
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        getattr(datasets, torchvision_class)(str(folder), download=True)
        reason = "it left no files"
    except Exception as error:  # Its failures share no narrower class.
        reason = " ".join(str(error).split())[:160]
    else:
        if files := _find(name, folder):
            return files
    finally:
        socket.setdefaulttimeout(timeout)
    places, fix = f"data.root ({given or 'not set'})", ""
    if given:
        fix = ", unset it to use a copy that the system or the cache has"
    elif name == "fashion_mnist":
        places, fix = f"{places} or {DEBIAN_FASHION_MNIST}", ", install Debian's package dataset-fashion-mnist"
    raise DataError(
        f"{name} is not in {places}, and torchvision's download failed ({reason}). "
        f"Set data.root to a folder with {', '.join(names)}{fix}, or go online."
    )


def _damaged(file: Path, reason: object) -> DataError:
    return DataError(f"Cannot read {file} ({reason}). Replace it with a whole copy.")


def _read_idx(file: Path, dimensions: int) -> Tensor:
    with open_unpacked(file) as stream:
        header = stream.read(4 + 4 * dimensions)
        if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
            raise _damaged(file, "it is not an IDX file of this kind")
        shape = np.frombuffer(header, ">u4", offset=4).tolist()
        if not 0 < (count := math.prod(shape)) < allowed_memory() // 2:
            raise _damaged(file, f"it claims {count:,} values")
        # No further, as a small compressed file can unpack to any size.
        values = np.frombuffer(stream.read(count + 1), np.uint8)
    if len(values) != count:
        raise _damaged(file, f"it has {f'{len(values):,}' if len(values) < count else 'more'} values, not {count:,}")
    return torch.tensor(values.reshape(shape))


def _read_idx_pair(image_file: Path, label_file: Path) -> Images:
    images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
    if len(images) != len(labels):
        raise _damaged(label_file, f"it has {len(labels):,} labels for {len(images):,} images")
    return images.unsqueeze(1), labels.long()


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR comes as pickles. This builds their arrays and runs nothing else."""

    def find_class(self, module: str, name: str) -> object:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            return {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}[name]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no CIFAR file does")


def _read_cifar(files: list[Path], has_100: bool) -> Images:
    images, labels = [], []
    for file in files:
        with open_unpacked(file) as stream:
            content = stream.read(_MOST_CIFAR_BYTES + 1)
        if len(content) > _MOST_CIFAR_BYTES:
            raise _damaged(file, f"it holds more than {_MOST_CIFAR_BYTES // 2**20} MiB, which no CIFAR file does")
        try:
            if ".bin" in file.suffixes and content:
                # A record is its label and its pixels. CIFAR-100 puts the coarse label first.
                records = np.frombuffer(content, np.uint8).reshape(-1, 3073 + has_100)
                batch = {"data": records[:, -3072:], "labels": records[:, -3073]}
            else:
                batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
            labels.append(np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"], dtype=np.int64))
            images.append(np.asarray(batch["data"], dtype=np.uint8).reshape(len(labels[-1]), 3, 32, 32))
        except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
            raise _damaged(file, f"not a CIFAR batch: {error}") from None
    return torch.from_numpy(np.concatenate(images)), torch.from_numpy(np.concatenate(labels))

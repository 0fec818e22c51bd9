"""Finding, downloading and reading the files of the MNIST and CIFAR families."""

import gzip
import io
import logging
import math
import os
import pickle
import socket
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_DOWNLOAD_TIMEOUT_SECONDS = 10
_IDX_TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
_IDX_TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")

#: Bytes shaped (count, channels, height, width), and their classes.
Images = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Source:
    torchvision_class: str
    subfolder: str
    train_files: tuple[str, ...]
    test_files: tuple[str, ...]


_SOURCES = {
    "mnist": _Source("MNIST", "MNIST/raw", _IDX_TRAIN, _IDX_TEST),
    "fashion_mnist": _Source("FashionMNIST", "FashionMNIST/raw", _IDX_TRAIN, _IDX_TEST),
    "cifar10": _Source("CIFAR10", "cifar-10-batches-py", tuple(f"data_batch_{n}" for n in "12345"), ("test_batch",)),
    "cifar100": _Source("CIFAR100", "cifar-100-python", ("train",), ("test",)),
}


def read_images(name: str, root: str) -> tuple[Images, Images]:
    """The training and the test images of a set: from `root`, the system, the cache or a download, in that order."""
    source = _SOURCES[name]
    given = Path(root).expanduser() if root else None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easyfl_ext"
    files = _find(source, given) if given else None
    if files is None:
        files = (_find(source, DEBIAN_FASHION_MNIST) if name == "fashion_mnist" else None) or _find(source, cache)
        if files and given:
            logger.warning("data.root (%s) does not hold %s. It is read from %s.", given, name, files[0].parent)
    files = files or _download(name, given or cache, given)
    read = _read_idx_pair if source.train_files == _IDX_TRAIN else _read_cifar
    return read(files[: len(source.train_files)]), read(files[len(source.train_files) :])


def _find(source: _Source, root: Path) -> list[Path] | None:
    for folder in (root / source.subfolder, root, root / "raw"):
        files = [folder / name for name in source.train_files + source.test_files]
        files = [file if file.is_file() else file.with_name(f"{file.name}.gz") for file in files]
        if all(file.is_file() for file in files):
            return files
    return None


def _download(name: str, folder: Path, given: Path | None) -> list[Path]:
    from torchvision import datasets  # Takes seconds to import.

    source, timeout = _SOURCES[name], socket.getdefaulttimeout()
    logger.info("Downloading %s to %s.", name, folder)
    # torchvision sets no time limit, and would wait for minutes on a network that drops packets.
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        getattr(datasets, source.torchvision_class)(str(folder), download=True)
        reason = "it left no files"
    except Exception as error:  # Its failures share no narrower class.
        reason = " ".join(str(error).split())[:160]
    else:
        if files := _find(source, folder):
            return files
    finally:
        socket.setdefaulttimeout(timeout)
    places, fix = f"data.root ({given or 'not set'})", ""
    if name == "fashion_mnist":
        places, fix = f"{places} or {DEBIAN_FASHION_MNIST}", ", install Debian's package dataset-fashion-mnist"
    raise DataError(
        f"{name} is not in {places}, and torchvision's download failed ({reason}). "
        f"Set data.root to a folder with {', '.join(source.train_files + source.test_files)}{fix}, or go online."
    )


def _damaged(file: Path, reason: object) -> DataError:
    return DataError(f"Cannot read {file} ({reason}). Replace it with a whole copy.")


def _read_bytes(file: Path) -> bytes:
    try:
        content = file.read_bytes()
        # Browsers unpack a download and keep its name, so the suffix proves nothing.
        return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(file, error) from None


def _read_idx(file: Path, dimensions: int) -> Tensor:
    content, start = _read_bytes(file), 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < start:
        raise _damaged(file, "it is not an IDX file of this kind")
    shape = struct.unpack(f">{dimensions}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise _damaged(file, f"it has {len(content) - start:,} values, not {math.prod(shape):,}")
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy())


def _read_idx_pair(files: list[Path]) -> Images:
    images, labels = _read_idx(files[0], 3), _read_idx(files[1], 1)
    if len(images) != len(labels):
        raise _damaged(files[1], f"it has {len(labels):,} labels for {len(images):,} images")
    return images.unsqueeze(1), labels.long()


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR comes as pickles. This builds their arrays and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            return {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}[name]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no CIFAR file does")


def _read_cifar(files: list[Path]) -> Images:
    images, labels = [], []
    for file in files:
        content = io.BytesIO(_read_bytes(file))
        try:
            batch = _ArrayUnpickler(content, encoding="latin1").load()
            labels.append(np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"], dtype=np.int64))
            images.append(np.asarray(batch["data"], dtype=np.uint8).reshape(len(labels[-1]), 3, 32, 32))
        except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
            raise _damaged(file, f"not a CIFAR batch: {error}") from None
    return torch.from_numpy(np.concatenate(images)), torch.from_numpy(np.concatenate(labels))

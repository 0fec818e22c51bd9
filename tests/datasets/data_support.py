"""Small tools that the data sets' tests share."""

import gzip
import struct

import numpy as np
import torch
from hypothesis import settings
from omegaconf import OmegaConf

from easyfl_ext.config.schema import Config
from easyfl_ext.datasets.federated import IndexedDataset, consecutive_rows
from easyfl_ext.datasets.samples import TensorSamples

SEEDED = settings(derandomize=True, deadline=None, max_examples=30, database=None)
_DEFAULTS = OmegaConf.structured(Config)


def data_conf(seed=0, **data):
    data = {key: str(value) if key in ("root", "partition_file") else value for key, value in data.items()}
    return OmegaConf.merge(_DEFAULTS, {"seed": seed, "data": data})


def read(data, cid=None):
    """All of a client's samples, in order, as one batch."""
    return data.samples(cid).fetch(torch.arange(data.size(cid)))


def numbered(count, classes=5, sizes=None, start=0):
    """A data set whose inputs are the samples' numbers, so that a test can follow each one."""
    numbers = torch.arange(start, start + count)
    return IndexedDataset(TensorSamples(numbers, numbers % classes), sizes and consecutive_rows(sizes))


def numbers_by_client(data):
    return None if data is None else {cid: read(data, cid)[0].tolist() for cid in data.users}


def write_idx_set(folder, zipped=False, count=12):
    """The four files of MNIST's format. Returns {"train" | "t10k": (images, labels)}."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, written = np.random.default_rng(0), {}
    for part, size in {"train": count, "t10k": count // 2}.items():
        written[part] = rng.integers(256, size=(size, 28, 28), dtype=np.uint8), np.arange(size, dtype=np.uint8) % 10
        for name, magic, array in zip(("images-idx3", "labels-idx1"), (2051, 2049), written[part], strict=True):
            content = struct.pack(f">{1 + array.ndim}i", magic, *array.shape) + array.tobytes()
            file = folder / f"{part}-{name}-ubyte{'.gz' if zipped else ''}"
            file.write_bytes(gzip.compress(content) if zipped else content)
    return written

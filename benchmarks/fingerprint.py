"""CPU time and added memory of the data's fingerprint, at the usual size and at ten times that.

python -m benchmarks.fingerprint [SAMPLES]
"""

import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.readers.image_files import ImageFileSamples
from easyfl_ext.datasets.samples import Samples, TensorSamples
from easyfl_ext.planning import fingerprint

CLIENTS = 100


def pixels(count: int, folder: Path) -> Samples:
    return TensorSamples(torch.randint(256, (count, 1, 28, 28), dtype=torch.uint8), torch.arange(count) % 10)


def floats(count: int, folder: Path) -> Samples:
    return TensorSamples(torch.rand(count, 1, 28, 28), torch.arange(count) % 10)


def files(count: int, folder: Path) -> Samples:
    from PIL import Image

    paths = [folder / f"{place}.png" for place in range(count)]
    for place, path in enumerate(paths):
        # Links fill no disk. A file takes only so many.
        if place % 1000:
            path.hardlink_to(paths[place - place % 1000])
        else:
            Image.new("RGB", (8, 8)).save(path)
    return ImageFileSamples(list(map(str, paths)), torch.arange(count) % 10, 8)


def measure(build: Callable[[int, Path], Samples], count: int) -> tuple[float, float]:
    """Seconds, and the peak in MiB of what Python and numpy allocate, which is traced in a second pass."""
    with tempfile.TemporaryDirectory() as folder:
        rows = dict(zip(map(str, range(CLIENTS)), torch.arange(count).chunk(CLIENTS), strict=False))
        data = DataBundle(IndexedDataset(build(count, Path(folder)), rows))
        started = time.process_time()
        fingerprint.of_run(fingerprint.of_source(data, False, False), data)
        seconds = time.process_time() - started
        tracemalloc.start()
        fingerprint.of_run(fingerprint.of_source(data, False, False), data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak / 2**20


def main() -> None:
    torch.set_num_threads(1)
    usual = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000
    for build in (pixels, floats, files):
        for count in (usual, 10 * usual):
            seconds, memory = measure(build, count)
            print(f"{build.__name__:>6} {count:>9,} samples: {seconds:6.2f} s, {memory:5.1f} MiB", flush=True)


if __name__ == "__main__":
    main()

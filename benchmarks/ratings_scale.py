"""Times `read_ratings` on a generated file: python benchmarks/ratings_scale.py ROWS [SEPARATOR]"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from easyfl_ext.datasets.readers.table_files import read_ratings

CHUNK = 50_000


def main(rows: int, separator: str) -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.txt")
        with path.open("w") as file:
            print("user", "item", "rating", "timestamp", sep=separator, file=file)
            for start in range(0, rows, CHUNK):
                drawn = rng.integers((70_000, 10_000, 6, 10**9), size=(min(CHUNK, rows - start), 4)).astype(str)
                file.writelines(separator.join(row) + "\n" for row in drawn.tolist())
        memory, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        read_ratings(path)
        added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
        print(f"{rows:,} ratings: {time.process_time() - seconds:.1f} s of CPU time, {added:.0f} MiB added at the peak")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else ",")

"""Time and peak memory of the whole command for `glm`, on a generated table of 100 sites, at N / 10 and N rows.

python -m benchmarks.glm_scale [N] [key=value ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

SITES, NUMBERS, LEVELS, REPEATS = 100, 10, 5, 3


def generate(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    x, kinds = rng.normal(size=(NUMBERS, rows)).round(4), rng.integers(LEVELS, size=rows)
    columns = {
        "site": np.char.add("s", rng.integers(SITES, size=rows).astype(str)),
        **{f"x{place}": values for place, values in enumerate(x)},
        "kind": np.char.add("k", kinds.astype(str)),
        "ill": (rng.logistic(size=rows) < np.linspace(-1, 1, NUMBERS) @ x + 0.2 * kinds).astype(int),
    }
    pyarrow.csv.write_csv(pyarrow.table(columns), path)


def measure(file: Path, keys: list[str]) -> tuple[float, float, float, float]:
    """The command's seconds, those of its rounds, their number, and its peak in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        data = [f"data.root={file}", "data.client_column=site", "data.targets=[ill]"]
        run = [f"tracking.log_dir={folder}", "task_id=run", "tracking.log_level=ERROR"]
        started = time.perf_counter()
        command = [sys.executable, "-m", "easyfl_ext", "run", "algorithm=glm", *data, *run, *keys]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit("The run has failed.")
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    return (
        seconds,
        summary["seconds"],
        summary["rounds"],
        usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10),
    )


def main(rows: int, keys: list[str]) -> None:
    medians = []
    for count in (rows // 10, rows):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "table.csv"
            # In a process of its own, as a child's peak counts what its parent holds.
            subprocess.run([sys.executable, "-m", __spec__.name, "generate", file, str(count)], check=True)
            runs = [measure(file, keys) for _ in range(REPEATS)]
        medians.append(median := [statistics.median(values) for values in zip(*runs, strict=True)])
        print("{:,} rows: {:.1f} s, of which {:.1f} s in {} rounds; {:.0f} MiB".format(count, *median), flush=True)
    print(f"Ratio: {medians[1][0] / medians[0][0]:.1f} in all, {medians[1][1] / medians[0][1]:.1f} in the rounds")


if __name__ == "__main__":
    if sys.argv[1:2] == ["generate"]:
        generate(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000, sys.argv[2:])

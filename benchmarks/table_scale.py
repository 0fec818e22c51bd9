"""CPU time and peak memory of a run on a generated table, and of predicting for it, at N and 10 N rows.

python benchmarks/table_scale.py [N]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLIENTS, NUMBERS = 100, 10


def generate(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join(["client", *(f"x{place}" for place in range(NUMBERS)), "kind", "amount", "label"]) + "\n")
        for start in range(0, rows, 10_000):
            for row in rng.normal(size=(min(10_000, rows - start), NUMBERS)).round(4).tolist():
                client, kind = int(row[0] * 10_000) % CLIENTS, int(row[1] * 10_000) % 5
                label = "yes" if row[2] > 0 else "no"
                file.write(f"c{client},{','.join(map(str, row))},k{kind},{sum(row):.4f},{label}\n")


def measure(step: str, folder: Path) -> None:
    """In a process of its own, as a peak cannot be reset. What the imports cost is left out."""
    import pyarrow.compute
    import pyarrow.csv  # noqa: F401
    import torch._dynamo  # noqa: F401 (torch.optim imports it at its first step)

    import easyfl_ext

    config = {
        "task_id": "run",
        "device": "cpu",
        "data": {"dataset": "table", "root": folder / "table.csv"},
        "data.client_column": "client",
        "data.targets": ["amount", "label"],
        "server": {"rounds": 1, "clients_per_round": CLIENTS},
        "client": {"batch_size": 256},
        "execution": {"backend": "inline", "threads": 1},
        "tracking": {"log_dir": folder, "log_level": "ERROR"},
    }
    memory, started = _peak_mib(), time.process_time()
    if step == "run":
        easyfl_ext.run(config)
    else:
        easyfl_ext.predict(folder / "run", folder / "table.csv", folder / "out.csv")
    print(f"{step}: {time.process_time() - started:.1f} s, {_peak_mib() - memory:.0f} MiB added")


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(rows: int) -> None:
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "table.csv"
            generate(file, count)
            print(f"{count:,} rows, {file.stat().st_size / 2**20:.0f} MiB", flush=True)
            for step in ("run", "predict"):
                subprocess.run([sys.executable, __file__, step, folder], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(sys.argv[1], Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)

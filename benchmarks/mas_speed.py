"""Times `easyfl-ext run configs/mas_multi_fashion.yaml` here and at an earlier commit, on seeds 0, 1 and 2.

python -m benchmarks.mas_speed [--against COMMIT] [key=value ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from easyfl_ext.tracking.console import table

REPOSITORY = Path(__file__).parents[1]


def run(tree: Path, folder: Path, settings: list[str]) -> list[float]:
    """The whole command's seconds, those of its rounds, and the test loss."""
    place = [f"tracking.log_dir={folder.parent}", f"task_id={folder.name}"]
    # The earlier commit's config has no other measure.
    settings = ["mas.measure=lookahead"] * (tree == REPOSITORY) + settings
    command = [sys.executable, "-m", "easyfl_ext", "run", "configs/mas_multi_fashion.yaml", *place, *settings]
    started = time.perf_counter()
    subprocess.run(command, cwd=tree, env={**os.environ, "PYTHONPATH": str(tree)}, check=True, capture_output=True)
    seconds, summary = time.perf_counter() - started, json.loads((folder / "summary.json").read_text())
    return [seconds, summary["seconds"], summary["metrics"]["test/loss"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="f36ec53")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        earlier = Path(name)
        archive = subprocess.run(["git", "archive", options.against], cwd=REPOSITORY, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], cwd=earlier, input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "easyfl_ext"], cwd=earlier, check=True)
        rows = []
        # In turns, so that a slow spell of the machine falls on both alike.
        for seed in range(3):
            settings = [f"seed={seed}", *options.settings]
            then, now = (run(tree, earlier / f"{tree.name}-{seed}", settings) for tree in (earlier, REPOSITORY))
            rows.append([then[0], now[0], then[0] / now[0], then[1] / now[1], then[2], now[2]])
    header = ["seed", "s then", "s now", "times as fast", "rounds alone", "loss then", "loss now"]
    medians = ["median", *map(statistics.median, zip(*rows, strict=True))]
    print(table(header, [*([seed, *row] for seed, row in enumerate(rows)), medians]))


if __name__ == "__main__":
    main()

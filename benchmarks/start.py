"""What a start costs, here and at earlier commits: python -m benchmarks.start [COMMIT ...]"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.against import REPOSITORY, unpack
from easyfl_ext.tracking.console import table

#: It runs in any tree, so it uses only what all have. Prints the seconds of a warm run and of a report.
PROGRAM = """
import shutil, statistics, sys, time
from pathlib import Path
import torch
import easyfl_ext

torch.manual_seed(0)
clients = {cid: {"x": torch.randn(12, 4), "y": torch.arange(12) % 3} for cid in "abcd"}
easyfl_ext.register_dataset(*[easyfl_ext.FederatedTensorDataset(clients)] * 2)
easyfl_ext.register_model(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3)))
conf = {"device": "cpu", "server.rounds": 1, "server.clients_per_round": 4, "tracking.log_level": "ERROR"}

def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started

settings = [{"client.optimizer.lr": step / 100, "task_id": f"{step}-1000", "seed": 1000} for step in range(1, 21)]
run = statistics.median([timed(easyfl_ext.run, conf | setting) for setting in settings][1:])
# Copies stand for further seeds. Each has a config of its own to be read.
for folder in list(Path("runs").iterdir()):
    shutil.rmtree(folder / "checkpoints")
    for seed in range(1, int(sys.argv[1]) // len(settings)):
        copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-{seed}"))
        for file in (copy / "config.yaml", copy / "run.json"):
            file.write_text(file.read_text().replace("seed: 1000", f"seed: {seed}"))
easyfl_ext.report([folder, copy], "first", figures=False)
print([run, timed(easyfl_ext.report, "runs", figures=False)])
"""


def python(tree: Path, *words: str) -> tuple[float, bytes]:
    """The seconds and the output of a process that has the tree's package, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        started, environment = time.perf_counter(), {**os.environ, "PYTHONPATH": str(tree)}
        output = subprocess.check_output([sys.executable, *words], cwd=folder, env=environment)
        return time.perf_counter() - started, output


def measure(tree: Path, runs: int) -> list[float]:
    inside = python(tree, "-c", PROGRAM, str(runs))[1]
    return [python(tree, "-m", "easyfl_ext", "--help")[0], *json.loads(inside.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*")
    parser.add_argument("--runs", type=int, default=500, help="how many the report reads: 40 or more")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trees = {commit: Path(tempfile.mkdtemp(dir=folder)) for commit in options.commits}
        for commit, tree in trees.items():
            unpack(commit, str(tree))
        trees["here"] = REPOSITORY
        for tree in trees.values():
            compileall.compile_dir(tree / "easyfl_ext", quiet=1)  # As an install does.
        # In turns, so that a slow spell of the machine falls on all alike.
        repeats = [[measure(tree, options.runs) for tree in trees.values()] for _ in range(options.repeats)]
    rows = [
        [name, *map(statistics.median, zip(*times, strict=True))]
        for name, times in zip(trees, zip(*repeats, strict=True), strict=True)
    ]
    print(table(["seconds", "--help", "warm run", f"report of {options.runs}"], rows))
    torch = statistics.median(python(REPOSITORY, "-c", "import torch")[0] for _ in range(options.repeats))
    print(f"\nimport torch: {torch:.2f} s")


if __name__ == "__main__":
    main()

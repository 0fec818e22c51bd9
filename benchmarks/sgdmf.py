"""SGDMF's test RMSE on a ratings file, and its time and memory on large generated ones.

python -m benchmarks.sgdmf accuracy FILE_OR_FOLDER [key=value ...]
python -m benchmarks.sgdmf scale [key=value ...]
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from torch import nn

import easyfl_ext
from easyfl_ext.algorithms.sgdmf import SGDMFClient
from easyfl_ext.algorithms.sgdmf.dataset import generate_ratings
from easyfl_ext.tracking.console import table

COMMON = {"algorithm": "sgdmf", "execution.backend": "inline", "execution.threads": 1, "tracking.log_level": "ERROR"}
# The ratings are public, and the ids are the file's own.
COMMON |= {"sgdmf.require_guarantee": False, "privacy.log_raw_figures": True}
SEEDS, EPSILONS = (0, 1, 2), (None, 8, 4, 1)
METHODS: dict[str, dict[str, Any]] = {
    "unit: rating": {},
    "unit: user": {"sgdmf.unit": "user", "sgdmf.sample_rate": 1, "client.local_steps": 1},
    "formula": {"sgdmf.calibration": "formula"},
    "each client alone": {"client.name": "alone"},
}
#: Users, items and ratings.
SIZES = ((7_000, 1_000, 1_000_000), (70_000, 10_000, 10_000_000))


class AloneClient(SGDMFClient):
    """Keeps the other table too, and so shares nothing."""

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Any) -> list[str]:
        return ["embed_item.weight" if conf.sgdmf.partition == "horizontal" else "embed_user.weight"]


def accuracy(root: str, overrides: list[str], folder: str) -> None:
    easyfl_ext.register_client(AloneClient, name="alone")
    rows, longest, baselines = [], 0.0, {}
    for partition in ("horizontal", "vertical"):
        for method, settings in METHODS.items():
            cells = []
            # Whoever shares nothing needs no noise.
            for epsilon in (None,) if method == "each client alone" else EPSILONS:
                scores = []
                for seed in SEEDS:
                    case = {"sgdmf.partition": partition, "sgdmf.epsilon": epsilon, "sgdmf.noise_seed": seed}
                    places = {"data.root": root, "tracking.log_dir": folder}
                    started = time.perf_counter()
                    conf = COMMON | settings | case | places | {"seed": seed, "server.test_every": 20}
                    result = easyfl_ext.run(easyfl_ext.load_config(conf, overrides))
                    longest = max(longest, time.perf_counter() - started)
                    scores.append(result.metrics["test/rmse"])
                    baselines[seed] = result.summary["baselines"]["global mean"]["rmse"]
                cells.append(f"{statistics.fmean(scores):.3f} ± {statistics.stdev(scores):.3f}")
            rows.append([partition, method, *cells, *[""] * (len(EPSILONS) - len(cells))])
    print(table(["partition", "method", "no noise", *(f"epsilon {epsilon}" for epsilon in EPSILONS[1:])], rows))
    print(f"Global mean: {statistics.fmean(baselines.values()):.3f}. The longest run took {longest:.1f} s.")


def scale(overrides: list[str], folder: str) -> None:
    rows = []
    for size in SIZES:
        file = Path(folder) / f"{size[2]}.csv"
        _in_fresh_process(_write_ratings, file, *size)
        rows.append([*(f"{count:,}" for count in size), *_in_fresh_process(_measure, file, overrides)])
    titles = ["users", "items", "ratings", "CPU s", "CPU s without start-up", "peak MiB", "RMSE", "global mean"]
    print(table(titles, rows))


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that one's peak of memory is not the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_ratings(file: Path, users: int, items: int, count: int) -> None:
    import pyarrow.csv

    ratings = generate_ratings(users, items, count)
    columns = {"userId": ratings.users, "movieId": ratings.items, "rating": ratings.values}
    pyarrow.csv.write_csv(pyarrow.table(columns), file)


def _measure(file: Path, overrides: list[str]) -> list[float]:
    from easyfl_ext.privacy.accounting import Budget, epsilon_after, least_noise

    # Imports and the default budget's accounting cost the same at any size, and would flatter the ratio.
    budget = Budget(4.0, 1e-5, 0.1, 100)
    for steps in range(5, 101, 5):
        epsilon_after(steps, least_noise(budget), budget)
    start_up = time.process_time()
    places = {"data.root": str(file), "tracking.log_dir": str(file.parent)}
    result = easyfl_ext.run(easyfl_ext.load_config(COMMON | places, overrides))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    seconds, baseline = time.process_time(), result.summary["baselines"]["global mean"]["rmse"]
    return [seconds, seconds - start_up, round(peak), result.metrics["test/rmse"], baseline]


def main() -> None:
    parser = argparse.ArgumentParser(description="SGDMF's accuracy, time and memory.")
    commands = parser.add_subparsers(dest="command", required=True)
    by_name = {name: commands.add_parser(name) for name in ("accuracy", "scale")}
    by_name["accuracy"].add_argument("root", metavar="FILE_OR_FOLDER")
    for command in by_name.values():
        command.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.command == "accuracy":
            accuracy(arguments.root, arguments.overrides, folder)
        else:
            scale(arguments.overrides, folder)


if __name__ == "__main__":
    main()

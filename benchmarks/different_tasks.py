"""Five methods for clients that hold two tasks each: Δm against training alone, and bytes.

python -m benchmarks.different_tasks --qm8 PATH/qm8.csv.gz

Each finished run is kept in runs/different_tasks.jsonl, so the study goes on where it was stopped.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree

FINISHED = Path("runs/different_tasks.jsonl")
COMMON = {
    "model": "multitask",
    "data.tasks_per_client": 2,
    "test_mode": "test_in_client",
    "server": {"rounds": 20, "client_share": 1.0, "test_every": 20},
    "client.optimizer": {"type": "SGD", "lr_type": "poly", "momentum": 0.9, "weight_decay": 1e-4},
    "execution": {"backend": "inline", "threads": 1},
    "tracking.log_level": "ERROR",
}
SETS = {
    "qm8": {
        "data": {"dataset": "molecules", "num_of_clients": 16, "train_test_split": 0.8},
        "model_args.width": 32,
        "client": {"batch_size": 64, "optimizer.lr": 0.01},
    },
    "rooms": {
        "data": {"dataset": "rooms", "num_of_clients": 9, "samples_per_client": 96},
        "model_args.width": 16,
        "client": {"task_str": "sdnkt", "batch_size": 16, "optimizer.lr": 0.1},
    },
}
METHODS = {
    "local": {},
    "fedavg": {},
    "mas": {"mas": {"measure": "updates", "splits": 2, "merge_rounds": 6}},
    "fedhca2": {},
    "matfl": {},
}


def outcome(settings: Tree, qm8: str) -> Tree:
    """Each task's loss on its holders' held-out samples, with the model that each would use, and the run's bytes."""
    finished = dict(map(json.loads, FINISHED.read_text().splitlines())) if FINISHED.exists() else {}
    if (key := json.dumps(settings, sort_keys=True)) not in finished:
        with tempfile.TemporaryDirectory() as folder:
            root = {"data.root": qm8} if settings["data"]["dataset"] == "molecules" else {}
            result = easyfl_ext.run(read_layers(settings, root, {"tracking.log_dir": folder}))
        prefix = "personal/loss/" if "personal/loss" in result.metrics else "test/loss/"
        losses = {tag.removeprefix(prefix): loss for tag, loss in result.metrics.items() if tag.startswith(prefix)}
        sent = {way: sum(row[f"bytes/{way}"] for row in result.history) for way in ("down", "up")}
        finished[key] = {"losses": losses, **sent}
        FINISHED.parent.mkdir(exist_ok=True)
        with FINISHED.open("a") as file:
            print(json.dumps([key, finished[key]]), file=file)
    return finished[key]


def delta_m(losses: dict[str, float], baseline: dict[str, float]) -> float:
    return 100 * statistics.fmean(1 - losses[task] / loss for task, loss in baseline.items())


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values) if len(values) > 1 else 0:.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qm8", default="", help="the table of QM8, without which that set is left out")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments, rows = parser.parse_args(), []
    for data in (name for name in arguments.sets if name != "qm8" or arguments.qm8):
        runs = {
            method: [
                outcome(
                    read_layers(COMMON, SETS[data], METHODS[method], {"algorithm": method, "seed": seed}), arguments.qm8
                )
                for seed in arguments.seeds
            ]
            for method in dict.fromkeys(["local", *arguments.methods])
        }
        for method, found in runs.items():
            gains = [delta_m(run["losses"], alone["losses"]) for run, alone in zip(found, runs["local"], strict=True)]
            totals = [sum(run["losses"].values()) for run in found]
            megabytes = [f"{statistics.fmean(run[way] for run in found) / 1e6:.1f}" for way in ("down", "up")]
            rows.append([data, method, spread(totals, 3), spread(gains, 1), *megabytes])
    print(table(["data", "method", "total loss", "Δm, %", "MB down", "MB up"], rows))


if __name__ == "__main__":
    main()

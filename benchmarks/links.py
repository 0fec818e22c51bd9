"""Codecs on real Fashion-MNIST: accuracy against bytes.

python -m benchmarks.links
"""

import statistics
import tempfile
from typing import Any

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table

SEEDS = (0, 1, 2)
SETTING = {
    "model": "mlp",
    "data": {"dataset": "fashion_mnist", "num_of_clients": 10, "split_type": "iid"},
    "server": {"rounds": 30, "clients_per_round": 10, "test_every": 30},
    "client": {"batch_size": 64, "local_steps": 20, "optimizer": {"lr": 0.1, "momentum": 0.0}},
    "tracking.log_level": "ERROR",
}


def outcome(settings: dict[str, Any]) -> tuple[float, float, float]:
    """The mean and spread of the last accuracy over the seeds, and the megabytes uploaded in a run."""
    with tempfile.TemporaryDirectory() as folder:
        confs = [read_layers(SETTING, settings, {"seed": seed, "tracking.log_dir": folder}) for seed in SEEDS]
        results = list(map(easyfl_ext.run, confs))
    accuracies = [result.metrics["test/accuracy"] for result in results]
    uploaded = sum(row["bytes/up"] for row in results[0].history) / 1e6
    return statistics.fmean(accuracies), statistics.stdev(accuracies), uploaded


def main() -> None:
    results = {name: outcome({"compression.upload": name}) for name in ("none", "fp16", "int8", "topk")}
    plain = results["none"]
    rows = [[name, *row, plain[2] / row[2], row[0] - plain[0]] for name, row in results.items()]
    print(table(["codec", "accuracy", "std", "MB up", "times fewer", "points"], rows))


if __name__ == "__main__":
    main()

"""Thin links and bad clients, on real Fashion-MNIST: accuracy against bytes, and robust means under attack.

python -m benchmarks.links [codecs | attack]
"""

import statistics
import sys
import tempfile
from typing import Any

import torch

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.text import table

SEEDS = (0, 1, 2)
SETTING = {
    "model": "mlp",
    "data": {"dataset": "fashion_mnist", "num_of_clients": 10, "split_type": "iid"},
    "server": {"rounds": 30, "clients_per_round": 10, "test_every": 30},
    "client": {"batch_size": 64, "local_steps": 20, "optimizer": {"lr": 0.1, "momentum": 0.0}},
    "tracking.log_level": "ERROR",
}
ATTACKERS, SCALE = 2, -10.0


@easyfl_ext.register_client(name="flipping")
class FlippingClient(easyfl_ext.BaseClient):
    """The first clients send their update with its sign flipped, and scaled up."""

    @torch.no_grad()
    def encryption(self) -> None:
        if self.cid in self.train_data.users[:ATTACKERS]:
            changes = self.parameter_changes()
            for name, parameter in self.compressed_model.named_parameters():
                parameter.add_(changes[name], alpha=SCALE - 1)


def outcome(settings: dict[str, Any]) -> tuple[float, float, float]:
    """The mean and spread of the last accuracy over the seeds, and the megabytes uploaded in a run."""
    with tempfile.TemporaryDirectory() as folder:
        confs = [read_layers(SETTING, settings, {"seed": seed, "tracking.log_dir": folder}) for seed in SEEDS]
        results = list(map(easyfl_ext.run, confs))
    accuracies = [result.metrics["test/accuracy"] for result in results]
    uploaded = sum(row["bytes/up"] for row in results[0].history) / 1e6
    return statistics.fmean(accuracies), statistics.stdev(accuracies), uploaded


def main(words: list[str]) -> None:
    clean = outcome({})
    if "attack" not in words:
        coded = {name: outcome({"compression.upload": name}) for name in ("fp16", "int8", "topk")}
        rows = [[name, *row, clean[2] / row[2], row[0] - clean[0]] for name, row in {"none": clean, **coded}.items()]
        print(table(["codec", "accuracy", "std", "MB up", "times fewer", "points"], rows), end="\n\n", flush=True)
    if "codecs" not in words:
        rows = [["no attack", *clean[:2], 0.0]]
        for strategy in ("FedAvg", "median", "trimmed_mean"):
            try:
                mean, spread, _ = outcome({"client.name": "flipping", "server.aggregation_strategy": strategy})
                rows.append([strategy, mean, spread, mean - clean[0]])
            except easyfl_ext.TrainingError as error:
                print(f"{strategy}: {error}")
                rows.append([strategy, "diverged", None, None])
        print(table([f"{ATTACKERS} of 10 attack", "accuracy", "std", "points"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])

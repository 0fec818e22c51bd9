"""Simulated time to a target accuracy on Fashion-MNIST with log-normal speeds. It takes about ten minutes of one core.

python -m benchmarks.clock [key=value ...]

Every method has 26 clients at work at once, and eight settings. The one that reaches the target soonest on validation
data, under a seed of its own, is then run with three other seeds until it reaches the target on the test data.
"""

import itertools
import math
import statistics
import sys
import tempfile

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree

TARGET, AT_ONCE, MOST_UPLOADS, TUNING_SEED, SEEDS = 80.0, 26, 1500, 3, (0, 1, 2)
RATE = "client.optimizer.lr"
COMMON = {
    "data": {"dataset": "fashion_mnist", "num_of_clients": 200, "split_type": "dir", "validation_split": 0.1},
    "model": "mlp",
    "model_args": {"hidden": [64]},
    "client.optimizer.momentum": 0,
    "server.batch_size": 1024,
    "clock": {"speeds": "lognormal"},
    "execution": {"backend": "inline", "threads": 1},
    "checkpoint.every": 0,
    "tracking.log_level": "ERROR",
}
EIGHT_RATES = {RATE: (0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56)}
FOUR_RATES = {RATE: (0.05, 0.1, 0.2, 0.4)}
#: What makes the method, and the values to choose among. Each is tested after 20 or 26 uploads.
METHODS: dict[str, tuple[Tree, dict[str, tuple[float, ...]]]] = {
    "FedAvg": ({"server.clients_per_round": AT_ONCE}, EIGHT_RATES),
    "FedAvg, over-selection 1.3": ({"server.clients_per_round": 20, "clock.over_selection": 1.3}, EIGHT_RATES),
    "FedAsync": (
        {"algorithm": "fedasync", "server.clients_per_round": 20, "fedasync.concurrency": AT_ONCE},
        FOUR_RATES | {"fedasync.alpha": (0.3, 0.9)},
    ),
    "FedBuff": (
        {
            "algorithm": "fedbuff",
            "server.clients_per_round": 10,
            "server.test_every": 2,
            "fedbuff.concurrency": AT_ONCE,
        },
        FOUR_RATES | {"fedbuff.server_lr": (1.0, 2.0)},
    ),
}


def to_target(settings: Tree, split: str, seed: int) -> tuple[float, float]:
    """The simulated seconds and the megabytes sent either way, both infinite where the target is not reached."""
    tag, rounds = f"{split}/accuracy", MOST_UPLOADS // settings["server.clients_per_round"]
    with tempfile.TemporaryDirectory() as folder:
        own = {"seed": seed, "server.rounds": rounds, "stop": {"metric": tag, "target": TARGET}}
        try:
            result = easyfl_ext.run(read_layers(COMMON, settings, own, {"tracking.log_dir": folder}, sys.argv[1:]))
        except easyfl_ext.TrainingError:  # It has diverged.
            return math.inf, math.inf
        if result.summary["stopped_by"] != "stop.target":
            return math.inf, math.inf
        sent = sum(row["bytes/up"] + row["bytes/down"] for row in result.history)
        return result.history[-1]["clock/seconds"], sent / 1e6


def main() -> None:
    rows = []
    for name, (fixed, grid) in METHODS.items():
        settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        trials = [to_target(fixed | setting, "val", TUNING_SEED)[0] for setting in settings]
        print(name, *(f"{[*one.values()]}: {time:.0f}" for one, time in zip(settings, trials, strict=True)), flush=True)
        best = settings[trials.index(min(trials))]
        seconds, sizes = zip(*(to_target(fixed | best, "test", seed) for seed in SEEDS), strict=True)
        chosen = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in best.items())
        each = " ".join(f"{time:.0f}" for time in seconds)
        rows.append([name, chosen, each, statistics.fmean(seconds), statistics.fmean(sizes)])
    print(table([f"to {TARGET:g}%", "chosen", "seconds by seed", "mean", "MB"], rows))


if __name__ == "__main__":
    main()

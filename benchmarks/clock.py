"""Simulated time to a target accuracy on Fashion-MNIST with log-normal speeds. Run it again to go on where it stopped.

python -m benchmarks.clock [key=value ...]

Every method has 26 clients at work at once, and eight settings. The one that reaches the target soonest on seed 0's
validation data is run with three seeds, and timed to the target on the test data.
"""

import sys

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.types import Tree

TARGET, AT_ONCE, UPLOADS = 80, 26, 1560
SETTINGS = {
    "task_id": "time_to_target",
    "device": "cpu",
    "data": {"dataset": "fashion_mnist", "num_of_clients": 200, "split_type": "dir", "validation_split": 0.1},
    "model": "mlp",
    "model_args.hidden": [64],
    "client.optimizer.momentum": 0,
    "server.batch_size": 2048,
    "clock.speeds": "lognormal",
    "checkpoint.every": 0,
}
RATE = "client.optimizer.lr"
EIGHT_RATES, FOUR_RATES = [0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56], [0.05, 0.1, 0.2, 0.4]


def rounds_of(uploads: int) -> Tree:
    """All get the same number of uploads, and a test after every 20 or 26."""
    each = {"clients_per_round": uploads, "rounds": UPLOADS // uploads, "test_every": max(1, 20 // uploads)}
    return {f"server.{key}": value for key, value in each.items()}


GRIDS: list[Tree] = [
    {"algorithm": "fedavg", **rounds_of(AT_ONCE), RATE: EIGHT_RATES},
    {"algorithm": "fedavg", **rounds_of(20), "clock.over_selection": AT_ONCE / 20, RATE: EIGHT_RATES},
    {
        "algorithm": "fedasync",
        **rounds_of(20),
        "fedasync.concurrency": AT_ONCE,
        RATE: FOUR_RATES,
        "fedasync.alpha": [0.3, 0.9],
    },
    {
        "algorithm": "fedbuff",
        **rounds_of(10),
        "fedbuff.concurrency": AT_ONCE,
        RATE: FOUR_RATES,
        "fedbuff.server_lr": [1, 2],
    },
]


def main() -> None:
    conf = read_layers(SETTINGS, sys.argv[1:])
    folder = easyfl_ext.sweep(conf, GRIDS, jobs=1).folder

    def tuned() -> easyfl_ext.tools.reports.Report:
        return easyfl_ext.report(
            folder, metrics=["accuracy"], tune=True, by="seconds", target=TARGET, per=["clock.over_selection"]
        )

    easyfl_ext.sweep(conf, [{**grid, "seed": range(3)} for grid in tuned().chosen], jobs=1)
    print(tuned())


if __name__ == "__main__":
    main()

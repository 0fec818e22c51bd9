"""Our results in two published settings on Fashion-MNIST. It takes hours, and goes on where it was stopped.

python -m benchmarks.published [niid_bench | pfllib] [ALGORITHM ...] [key=value ...]
"""

import sys
from pathlib import Path
from typing import Any

import easyfl_ext
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table

FOLDER = Path("runs/published")
COMMON = {"data.dataset": "fashion_mnist", "data.split_type": "dir", "tracking.log_dir": str(FOLDER)}
SETTINGS: dict[str, dict[str, Any]] = {
    # Flower's NIID-Bench baseline.
    "niid_bench": {
        "model": "lenet",
        "data": {"num_of_clients": 10, "alpha": 0.5},
        "server": {"rounds": 10, "clients_per_round": 10},
        "client": {
            "local_epoch": 10,
            "batch_size": 64,
            "optimizer": {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-5},
        },
    },
    "pfllib": {
        "model": "cnn",
        "data": {"num_of_clients": 20, "alpha": 0.1, "train_test_split": 0.75},
        "server": {"rounds": 30, "clients_per_round": 20, "test_every": 10},
        "client": {"local_epoch": 1, "batch_size": 10, "optimizer": {"lr": 0.005, "momentum": 0.0}},
        # PFLlib scores the global model on the clients' own test sets too.
        "test_mode": "test_in_client",
    },
}
#: By algorithm: the published accuracy, if there is one, and what its run changes.
ROWS: dict[str, dict[str, tuple[float | None, dict[str, Any]]]] = {
    "niid_bench": {
        "fedavg": (88.09, {"server.rounds": 50}),
        "fedprox": (88.15, {}),
        "scaffold": (88.44, {}),
        "fednova": (88.22, {}),
        "feddyn": (None, {}),
        "moon": (None, {}),
    },
    "pfllib": {
        "fedrep": (97.56, {}),
        "fedper": (97.44, {}),
        "local": (None, {}),
        # Ditto's global model is FedAvg's, bit for bit, so its run gives both figures.
        "ditto": (97.47, {}),
    },
}
PFLLIB_FEDAVG = 85.85


def train(setting: str, algorithm: str, overrides: list[str]) -> easyfl_ext.RunResult:
    task_id = f"{setting}-{algorithm}"
    if (FOLDER / task_id / "config.yaml").exists():
        return easyfl_ext.resume(FOLDER / task_id, overrides)
    own = {"algorithm": algorithm, "task_id": task_id}
    return easyfl_ext.run(read_layers(COMMON, SETTINGS[setting], ROWS[setting][algorithm][1], own, overrides))


def accuracies(result: easyfl_ext.RunResult, tag: str) -> list[Any]:
    """The kind of accuracy, the rounds, its best value within 10 rounds and overall, and its last."""
    by_round = {row["round"]: row[tag] for row in result.history if tag in row}
    early = max((value for round_id, value in by_round.items() if round_id < 10), default=None)
    return [tag, result.summary["rounds"], early, max(by_round.values()), result.metrics[tag]]


def rows_of(setting: str, algorithm: str, overrides: list[str]) -> list[list[Any]]:
    result = train(setting, algorithm, overrides)
    tag = "personal/accuracy" if "personal/accuracy" in result.metrics else "test/accuracy"
    rows = [[algorithm, ROWS[setting][algorithm][0], *accuracies(result, tag)]]
    return [*rows, ["fedavg", PFLLIB_FEDAVG, *accuracies(result, "test/accuracy")]] if algorithm == "ditto" else rows


def main(words: list[str]) -> None:
    overrides = [word for word in words if "=" in word]
    for setting in [name for name in SETTINGS if name in words] or SETTINGS:
        algorithms = [name for name in words if name in ROWS[setting]] or ROWS[setting]
        rows = [row for name in algorithms for row in rows_of(setting, name, overrides)]
        print(table([setting, "published", "figure", "rounds", "best in 10", "best", "last"], rows), end="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])

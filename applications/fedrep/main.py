"""FedRep beside FedAvg and training alone, each scored on the clients' own test sets."""

import sys
from pathlib import Path

import easyfl_ext

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "fedrep.yaml"
#: FedAvg has one global model, and the other two a model a client.
FIGURES = {"fedrep": "personal/accuracy", "local": "personal/accuracy", "fedavg": "test/accuracy"}


def main(overrides: list[str]) -> None:
    lines = [f"{'algorithm':<10}{'accuracy':>10}{'worst 10%':>11}{'MB up':>9}"]
    for algorithm, tag in FIGURES.items():
        conf = easyfl_ext.load_config(CONFIG, [*overrides, f"algorithm={algorithm}"])
        conf.task_id = conf.task_id and f"{conf.task_id}-{algorithm}"
        result = easyfl_ext.run(conf)
        accuracy, worst = result.metrics[tag], result.metrics[f"{tag}_worst10"]
        megabytes = sum(row["bytes/up"] for row in result.history) / 1e6
        lines.append(f"{algorithm:<10}{accuracy:>10.2f}{worst:>11.2f}{megabytes:>9.2f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])

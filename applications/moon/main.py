"""MOON beside FedAvg, on the same clients, cohorts and initial model."""

import sys
from pathlib import Path

import easyfl_ext

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "moon.yaml"


def main(overrides: list[str]) -> None:
    lines = [f"{'algorithm':<10}{'accuracy':>10}{'loss':>9}{'seconds':>9}"]
    for algorithm in ("moon", "fedavg"):
        conf = easyfl_ext.load_config(CONFIG, [*overrides, f"algorithm={algorithm}"])
        conf.task_id = conf.task_id and f"{conf.task_id}-{algorithm}"
        result = easyfl_ext.run(conf)
        accuracy, loss = result.metrics["test/accuracy"], result.metrics["test/loss"]
        lines.append(f"{algorithm:<10}{accuracy:>10.2f}{loss:>9.3f}{result.summary['seconds']:>9.1f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])

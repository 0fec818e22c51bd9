"""All-in-one, one-by-one and MAS, side by side. Takes key=value overrides."""

import sys
from pathlib import Path

from omegaconf import OmegaConf

import easyfl_ext
from easyfl_ext.algorithms.mas import MASClient

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "mas_rooms.yaml"


def main(overrides: list[str]) -> dict[str, easyfl_ext.RunResult]:
    easyfl_ext.register_client(MASClient)
    conf = easyfl_ext.load_config(CONFIG, overrides)

    def baseline(name: str, **mas: object) -> easyfl_ext.RunResult:
        task_id = conf.task_id and f"{conf.task_id}-{name}"
        changed = OmegaConf.merge(conf, {"task_id": task_id, "client": {"lookahead": "n"}, "mas": mas})
        return easyfl_ext.run(changed)

    results = {"MAS": easyfl_ext.run(conf)}
    tasks = [task for group in results["MAS"].summary["groups"] for task in group]
    results["all-in-one"] = baseline("all-in-one", splits=1, groups=None)
    results["one-by-one"] = baseline("one-by-one", merge_rounds=0, groups=[[task] for task in tasks])

    print(f"\n{'test loss':24}" + "".join(f"{name:>12}" for name in results))
    for label, tag in [*((task, f"test/loss/{task}") for task in tasks), ("total", "test/loss")]:
        print(f"{label:24}" + "".join(f"{result.metrics[tag]:12.4f}" for result in results.values()))
    seconds = [sum(row["round_seconds"] for row in result.history) for result in results.values()]
    print(f"{'training seconds':24}" + "".join(f"{spent:12.1f}" for spent in seconds))
    print("MAS's groups:", results["MAS"].summary["groups"])
    return results


if __name__ == "__main__":
    main(sys.argv[1:])

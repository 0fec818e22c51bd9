"""Three ways to federate LoRA, beside the model that they start from."""

import sys
import time
from pathlib import Path

import easyfl_ext

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "shakespeare_lora.yaml"
#: B starts at zero, so a step at the rate 0 leaves the pretrained model as it is.
UNTRAINED = ["client.optimizer.lr=0", "server.rounds=1", "server.clients_per_round=1", "client.local_steps=1"]
RUNS = {"pretrained": UNTRAINED} | {name: [f"algorithm={name}"] for name in ("fedavg", "ffalora", "fedexlora")}


def main(overrides: list[str]) -> None:
    lines = [f"{'':<12}{'perplexity':>11}{'MB up':>9}{'MB down':>9}{'MB stored':>11}{'CPU s':>8}"]
    for name, settings in RUNS.items():
        conf = easyfl_ext.load_config(CONFIG, [*overrides, *settings])
        conf.task_id = conf.task_id and f"{conf.task_id}-{name}"
        started = time.process_time()
        result = easyfl_ext.run(conf)
        seconds = time.process_time() - started
        up, down = (sum(row[tag] for row in result.history) / 1e6 for tag in ("bytes/up", "bytes/down"))
        stored = sum(file.stat().st_size for file in result.run_dir.rglob("*") if file.is_file()) / 1e6
        costs = "" if settings is UNTRAINED else f"{up:>9.2f}{down:>9.2f}{stored:>11.2f}{seconds:>8.0f}"
        lines.append(f"{name:<12}{result.metrics['test/perplexity']:>11.1f}{costs}")
    print("\n".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])

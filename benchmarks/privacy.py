"""What client-level privacy costs on Fashion-MNIST, in accuracy and in time.

python -m benchmarks.privacy accuracy [key=value ...]
python -m benchmarks.privacy speed [key=value ...]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from omegaconf import OmegaConf

import easyfl_ext
from easyfl_ext import RunResult
from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree

CONFIG = Path(__file__).parents[1] / "configs" / "private_fashion.yaml"
COMMON = {"execution.backend": "inline", "execution.threads": 1, "tracking.log_level": "ERROR"}
COMMON |= {"privacy.log_raw_figures": True}
ORDINARY = {"privacy.epsilon": None, "privacy.clip_norm": None}
METHODS: dict[str, Tree] = {
    "epsilon 2": {},
    "epsilon 2, adaptive clipping": {"privacy.clip_norm": None, "privacy.clip_quantile": 0.5},
    "epsilon 0.5": {"privacy.epsilon": 0.5},
    "clipped, no noise": {"privacy.epsilon": None},
    "ordinary": ORDINARY,
}
REPEATS, TIMED_ROUNDS = 3, 40


def run(settings: Tree, overrides: list[str]) -> RunResult:
    conf = easyfl_ext.load_config(CONFIG, COMMON | settings)
    return easyfl_ext.run(easyfl_ext.load_config(conf, overrides))


def accuracy(overrides: list[str]) -> None:
    rows = []
    for name, settings in METHODS.items():
        results = [run(settings | {"seed": seed, "server.test_every": 100}, overrides) for seed in range(REPEATS)]
        scores, privacy = [result.metrics["test/accuracy"] for result in results], results[0].summary.get("privacy", {})
        spread = f"{statistics.fmean(scores):.2f} ± {statistics.stdev(scores):.2f}"
        rows.append([name, spread, min(scores), *map(privacy.get, ("epsilon", "noise_multiplier", "clip_norm"))])
    print(table(["run", "test accuracy", "lowest", "epsilon spent", "noise multiplier", "last norm"], rows))


def speed(overrides: list[str]) -> None:
    """Private and ordinary runs take turns, so that a drift in the machine's speed meets both."""
    short, rounds, ratios = {"server.rounds": TIMED_ROUNDS, "server.test_every": TIMED_ROUNDS}, [], []
    wholes = []
    for _ in range(REPEATS):
        pair = []
        for settings in ({}, ORDINARY):
            started = time.perf_counter()
            result = run(settings | short, overrides)
            wholes.append(time.perf_counter() - started)
            if not OmegaConf.load(result.run_dir / "config.yaml").execution.batched:
                raise SystemExit("The run did not take the batched path.")
            pair.append(1000 * statistics.fmean(row["round_seconds"] for row in result.history[2:]))
        rounds.append(pair)
        ratios.append(pair[0] / pair[1])
    print(table(["private round, ms", "ordinary round, ms"], rounds))
    print(f"A private round takes {statistics.median(ratios):.2f} times an ordinary one (median of {REPEATS}).")
    # Later runs find the accountant's answers in its cache.
    print(f"Once a run, importing and asking the accountant take about {wholes[0] - wholes[2]:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description="What client-level privacy costs.")
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"accuracy": accuracy, "speed": speed}[arguments.what]([f"tracking.log_dir={folder}", *arguments.overrides])


if __name__ == "__main__":
    main()

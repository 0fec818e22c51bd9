"""How good is MAS? Test loss against training time, beside its baselines and random groups, over three seeds.

python -m benchmarks.mas_study [multi_fashion | rooms | ranking]

Finished runs are read, not repeated. Times are CPU seconds of training on one thread, without evaluation.
"""

import functools
import itertools
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

import easyfl_ext
from easyfl_ext.algorithms.mas import MASServer, affinity
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table
from easyfl_ext.tracking.pictures import new_figure

FOLDER = Path("runs/mas_study")
SEEDS = (0, 1, 2)
CONFIGS: dict[str, Any] = {
    "multi_fashion": Path(__file__).parents[1] / "configs" / "mas_multi_fashion.yaml",
    "rooms": {"algorithm": "mas", "server.test_every": 3},
}
COMMON = {"execution": {"backend": "inline", "threads": 1}, "tracking": {"log_dir": str(FOLDER), "log_level": "ERROR"}}
UNMEASURED = {"client.lookahead": "n"}
lookahead_seconds = [0.0]


def timed(measure: Any) -> Any:
    @functools.wraps(measure)
    def wrapper(*args: Any) -> Any:
        started = time.thread_time()
        scores = measure(*args)
        lookahead_seconds[0] += time.thread_time() - started
        return scores

    return wrapper


@easyfl_ext.register_server(name="timed")
class TimedServer(MASServer):
    transient = ("started",)

    def pre_train(self) -> None:
        self.started, lookahead_seconds[0] = time.thread_time(), 0.0

    def post_train(self) -> None:
        super().post_train()
        self.track("cpu_seconds", time.thread_time() - self.started)
        self.track("lookahead_seconds", lookahead_seconds[0])


@easyfl_ext.register_server(name="merge_only")
class MergeOnlyServer(TimedServer):
    def should_stop(self) -> bool:
        return bool(self._current_round + 1 >= self.conf.mas.merge_rounds)


@easyfl_ext.register_server(name="split_only")
class SplitOnlyServer(TimedServer):
    """Idles through the merged rounds, as it starts from their result."""

    def selection(self, clients: Any, clients_per_round: int) -> Any:
        return super().selection(clients, clients_per_round * (self._current_round >= self.conf.mas.merge_rounds))


def train(data: str, name: str, seed: int, *settings: dict[str, Any]) -> easyfl_ext.RunResult:
    task_id = f"{data}-{name.replace(' ', '_')}-{seed}"
    if (FOLDER / task_id / "config.yaml").exists():
        return easyfl_ext.resume(FOLDER / task_id)
    own = {"task_id": task_id, "seed": seed, "server.name": "timed"}
    return easyfl_ext.run(read_layers(CONFIGS[data], COMMON, own, *settings))


def random_like(groups: list[list[str]], seed: int) -> list[list[str]]:
    """Random groups of the same sizes. They may happen to be the same groups."""
    tasks = sorted(itertools.chain(*groups))
    shuffled = iter(random.Random(seed).sample(tasks, len(tasks)))
    return [sorted(itertools.islice(shuffled, len(group))) for group in groups]


def methods(data: str, seed: int) -> dict[str, easyfl_ext.RunResult]:
    runs = {"all-in-one": train(data, "all-in-one", seed, UNMEASURED, {"mas.splits": 1})}
    alone = [[task] for task in runs["all-in-one"].summary["groups"][0]]
    runs["one-by-one"] = train(data, "one-by-one", seed, UNMEASURED, {"mas.merge_rounds": 0, "mas.groups": alone})
    for splits in (2, 3):
        runs[f"MAS {splits}"] = chosen = train(data, f"MAS {splits}", seed, {"mas.splits": splits})
        groups = random_like(chosen.summary["groups"], seed)
        runs[f"random {splits}"] = train(data, f"random {splits}", seed, UNMEASURED, {"mas.groups": groups})
    return runs


def seconds(result: easyfl_ext.RunResult, tag: str = "cpu_seconds") -> float:
    return float(sum(row[tag] for row in result.history))


def spelt(groups: list[list[str]]) -> str:
    return " | ".join(" ".join(group) for group in groups)


def compare(data: str, axes: Any) -> None:
    by_seed = [methods(data, seed) for seed in SEEDS]
    slowest = statistics.fmean(seconds(runs["one-by-one"]) for runs in by_seed)
    rows: list[list[Any]] = []
    for name in by_seed[0]:
        results = [runs[name] for runs in by_seed]
        losses, spent = [result.metrics["test/loss"] for result in results], statistics.fmean(map(seconds, results))
        rows.append([name, statistics.fmean(losses), statistics.stdev(losses), spent, spent / slowest])
        axes.plot(*mean_curve(results), "--" if name.startswith("random") else "-", label=name)
    print(table([data, "test loss", "std", "CPU s", "of one-by-one"], rows))
    for seed, runs in zip(SEEDS, by_seed, strict=True):
        for name in ("MAS 2", "MAS 3"):
            extra = seconds(runs[name], "lookahead_seconds")
            share = extra / (seconds(runs[name]) - extra)
            print(f"seed {seed}, {name}, lookahead {share:.1%} extra: {spelt(runs[name].summary['groups'])}")
    finals = [row[1] for row in rows]
    axes.set(
        title=data,
        xlabel="CPU seconds of training",
        ylabel="total test loss",
        ylim=(0.97 * min(finals), 1.3 * max(finals)),
    )
    axes.legend(frameon=False)
    print()


def mean_curve(results: list[easyfl_ext.RunResult]) -> tuple[list[float], list[float]]:
    by_round = list(zip(*(result.history for result in results), strict=True))
    elapsed = itertools.accumulate(statistics.fmean(row["cpu_seconds"] for row in rows) for rows in by_round)
    points = [(spent, rows) for spent, rows in zip(elapsed, by_round, strict=True) if "test/loss" in rows[0]]
    return [spent for spent, _ in points], [statistics.fmean(row["test/loss"] for row in rows) for _, rows in points]


def rank_all_splits(data: str = "multi_fashion", seed: int = 0) -> None:
    """Train every way to form two groups from one merged model, and find lookahead's choice among them."""
    chosen = train(data, "MAS 2", seed, {"mas.splits": 2}).summary["groups"]
    merged = train(data, "merged", seed, UNMEASURED, {"mas.splits": 1, "server.name": "merge_only"})
    easyfl_ext.register_model(easyfl_ext.load_model(merged.run_dir), name="merged")
    first, *others = sorted(itertools.chain(*chosen))
    losses: list[tuple[float, list[list[str]]]] = []
    for size in range(len(others)):
        for companions in itertools.combinations(others, size):
            groups = [[first, *companions], [task for task in others if task not in companions]]
            settings = {"mas.groups": groups, "server.name": "split_only", "model": "merged", "server.test_every": 1000}
            result = train(data, f"split {len(losses)}", seed, UNMEASURED, settings)
            losses.append((result.metrics["test/loss"], groups))
    rows = [
        [spelt(groups), place, loss, "lookahead's" if groups == chosen else ""]
        for place, (loss, groups) in enumerate(sorted(losses), 1)
    ]
    print(table(["groups", "rank", "test loss", ""], rows))


def main(words: list[str]) -> None:
    affinity.Lookahead.measure = timed(affinity.Lookahead.measure)  # type: ignore[method-assign]
    # A process's first optimiser imports much of torch, which no run should be charged for.
    torch.optim.SGD([torch.zeros(1)]).zero_grad()
    names = [name for name in CONFIGS if name in words or not words]
    figure = new_figure(5 * max(len(names), 1), 3.8)
    figure.set_layout_engine("constrained")
    for place, name in enumerate(names, 1):
        compare(name, figure.add_subplot(1, len(names), place))
    if names:
        figure.savefig(FOLDER / "mas_study.png")
    if "ranking" in words or not words:
        rank_all_splits()


if __name__ == "__main__":
    main(sys.argv[1:])

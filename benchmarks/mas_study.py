"""How good is MAS? Beside its baselines, and among all the groupings that it could have chosen, over three seeds.

python -m benchmarks.mas_study [methods] [measures] [ranks] [auto] [default] [--tox21 FILE]

Finished runs are read, not repeated. Times are CPU seconds of training on one thread, without evaluation.
"""

import argparse
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev

import torch

from benchmarks import mas_runs
from benchmarks.mas_measures import CANDIDATES
from benchmarks.mas_runs import UNMEASURED, group_summary, merged_summary, summary
from easyfl_ext.algorithms.mas import group_tasks
from easyfl_ext.algorithms.mas.grouping import group_score
from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree

Groups = list[list[str]]
SEEDS = (0, 1, 2)
#: Where there are more groupings than `ALL_UP_TO`, a choice is ranked among `DRAWN` of them.
ALL_UP_TO, DRAWN = 100, 30
TRIED = 3


def tasks_of(data: str) -> list[str]:
    return sorted(merged_summary(data, SEEDS[0], "lookahead")["affinity"])


def partitions(tasks: Sequence[str], splits: int) -> Iterator[Groups]:
    if splits == 1:
        yield [list(tasks)]
        return
    for size in range(len(tasks) - splits + 1):
        for companions in itertools.combinations(tasks[1:], size):
            for rest in partitions([task for task in tasks[1:] if task not in companions], splits - 1):
                yield [[tasks[0], *companions], *rest]


@functools.cache
def rivals(data: str, splits: int) -> list[Groups]:
    every = list(partitions(tasks_of(data), splits))
    return every if len(every) <= ALL_UP_TO else random.Random(0).sample(every, DRAWN)


def outcome(data: str, seed: int, groups: Groups, split: str) -> float:
    """The total loss, or Tox21's mean AUC negated, so that less is better. `split` is val, test or trial."""
    figures: dict[str, float] = {}
    for group in groups:
        trained = group_summary(data, seed, group)
        figures |= trained["metrics"] | {f"trial/{tag}": value for tag, value in trained["trial"].items()}
    if data == "tox21":
        return -fmean(figures[f"{split}/auc/{task}"] for task in tasks_of(data))
    return sum(figures[f"{split}/loss/{task}"] for task in tasks_of(data))


def beaten_by(data: str, seed: int, groups: Groups, split: str) -> list[bool]:
    own = outcome(data, seed, groups, split)
    return [outcome(data, seed, other, split) < own for other in rivals(data, len(groups)) if other != groups]


def by_measure(measure: str, data: str, seed: int, splits: int) -> Groups:
    return group_tasks(merged_summary(data, seed, measure)["affinity"], splits)


def by_trial(data: str, seed: int, splits: int) -> Groups:
    """Of lookahead's best few groupings, the best on validation data a few rounds after the split."""
    affinity = merged_summary(data, seed, "lookahead")["affinity"]
    every = sorted(partitions(tasks_of(data), splits), key=lambda way: -sum(group_score(affinity, g) for g in way))
    return min(every[:TRIED], key=lambda groups: outcome(data, seed, groups, "trial"))


def by_gain(data: str, seed: int, splits: int) -> Groups:
    """By how far lookahead expects the total loss to fall in a step of each group, its tasks' own steps included."""
    merged = merged_summary(data, seed, "lookahead")

    def gain(group: list[str]) -> float:
        pairs = itertools.product(group, repeat=2)
        falls = (merged["affinity"][source][task] * merged["metrics"][f"val/loss/{task}"] for source, task in pairs)
        return sum(falls) / len(group) ** 0.5

    return max(partitions(tasks_of(data), splits), key=lambda groups: sum(map(gain, groups)))


def random_like(groups: Groups, seed: int) -> Groups:
    """Random groups of the same sizes. They may happen to be the same groups."""
    tasks = sorted(itertools.chain(*groups))
    shuffled = iter(random.Random(seed).sample(tasks, len(tasks)))
    return [sorted(itertools.islice(shuffled, len(group))) for group in groups]


def method_settings(data: str, seed: int) -> dict[str, Tree]:
    merged = {**UNMEASURED, "mas.splits": 1}
    return {
        "all-in-one": merged,
        **{name: {**merged, "client.task_weighting": name} for name in ("gradnorm", "uncertainty", "pcgrad")},
        "random groups": {**UNMEASURED, "mas.groups": random_like(by_measure("lookahead", data, seed, 2), seed)},
        "MAS": {},
        "MAS, cosine": {"mas.measure": "cosine"},
        "one-by-one": {**UNMEASURED, "mas.merge_rounds": 0, "mas.groups": [[task] for task in tasks_of(data)]},
    }


def spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values):.3f}"


def figure_and_time(data: str, runs: Sequence[Tree]) -> list[str]:
    figures = [run["metrics"]["test/auc" if data == "tox21" else "test/loss"] for run in runs]
    return [spread(figures), f"{fmean(run['cpu_seconds'] for run in runs):.1f}"]


def methods(sets: list[str]) -> str:
    """Whole runs: Tox21's mean test AUC, and multi_fashion's total test loss."""
    header, rows = ["two groups"], dict[str, list[str]]()
    for data in filter("rooms".__ne__, sets):
        header += [data, "CPU s"]
        for name in method_settings(data, SEEDS[0]):
            runs = [summary(data, seed, method_settings(data, seed)[name]) for seed in SEEDS]
            rows.setdefault(name, [name]).extend(figure_and_time(data, runs))
    return table(header, list(rows.values()))


def measures(sets: list[str]) -> str:
    """On validation data: the share of the other groupings that beat a measure's choice. Chance gives 50%."""
    cases = [(data, splits) for data in sets for splits in ((2,) if data == "tox21" else (2, 3))]
    choosers: dict[str, Callable[[str, int, int], Groups]] = {n: functools.partial(by_measure, n) for n in CANDIDATES}
    rows = []
    for name, choose in (choosers | {"short trial": by_trial, "expected gain": by_gain}).items():
        shares = [
            fmean(fmean(beaten_by(data, seed, choose(data, seed, splits), "val")) for seed in SEEDS)
            for data, splits in cases
        ]
        rows.append([name, *(f"{share:.0%}" for share in [*shares, fmean(shares)])])
    return table(["measure", *(f"{data}, {splits}" for data, splits in cases), "mean"], rows)


def ranks(sets: list[str]) -> str:
    """On test data: each seed's choice of two groups among the groupings, and its lead over their mean."""
    rows = []
    for data, measure in itertools.product(sets, ("lookahead", "cosine")):
        chosen = {seed: by_measure(measure, data, seed, 2) for seed in SEEDS}
        beaten = [beaten_by(data, seed, groups, "test") for seed, groups in chosen.items()]
        own = [outcome(data, seed, groups, "test") for seed, groups in chosen.items()]
        others = [fmean(outcome(data, seed, groups, "test") for groups in rivals(data, 2)) for seed in SEEDS]
        best = [min(outcome(data, seed, groups, "test") for groups in rivals(data, 2)) for seed in SEEDS]
        places = f"{', '.join(str(1 + sum(flags)) for flags in beaten)} of {1 + len(beaten[0])}"
        leads = (spread([mean - value for mean, value in zip(others, side, strict=True)]) for side in (own, best))
        rows.append([data, measure, places, spread([*map(abs, own)]), spread([*map(abs, others)]), *leads])
    return table(["data", "measure", "ranks", "chosen", "random", "lead", "lead of the best"], rows)


def auto(sets: list[str]) -> str:
    """What mas.splits=auto takes within twice all-in-one's time, and what it then costs. One seed."""
    rows = []
    for data in sets:
        chosen, merged = (summary(data, 0, own) for own in ({"mas.splits": "auto"}, {**UNMEASURED, "mas.splits": 1}))
        rows.append([data, chosen["splits"], chosen["estimated_time"], chosen["cpu_seconds"] / merged["cpu_seconds"]])
    return table(["data", "groups", "estimated", "measured"], rows)


def default(sets: list[str]) -> str:
    """Tox21's application at its own size: the mean test AUC."""
    size, rows = {"model_args.width": 128, "server.clients_per_round": 8}, []
    for split in ("iid", "scaffold") if "tox21" in sets else ():
        runs = [summary("tox21", seed, {**size, "data.split_type": split}) for seed in SEEDS]
        lowest = min(run["metrics"]["test/auc"] for run in runs)
        rows.append([split, *figure_and_time("tox21", runs), lowest])
    return table(["split", "test AUC", "CPU s", "lowest"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (methods, measures, ranks, auto, default)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--tox21", default="", help="MoleculeNet's tox21.csv; without it that set is left out")
    arguments = parser.parse_args()
    mas_runs.ROOTS["tox21"] = arguments.tox21
    # A process's first optimiser imports much of torch, which no run should be charged for.
    torch.optim.SGD([torch.zeros(1)]).zero_grad()
    sets = [data for data in mas_runs.SETS if mas_runs.ROOTS.get(data, True)]
    for name in arguments.parts:
        print(parts[name].__doc__, parts[name](sets), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()

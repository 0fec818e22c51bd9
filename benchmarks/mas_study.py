"""How good is MAS? Beside its baselines, and among the groupings that it could have chosen.

python -m benchmarks.mas_study [methods] [ranks] [weightings] [cost] [default] [picture] [--qm8 FILE] [--tox21 FILE]

Finished runs are read, not repeated. Times are CPU seconds of training on one thread, without evaluation.
"""

import argparse
import functools
import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median, stdev

import torch
from omegaconf import OmegaConf

import easyfl_ext
from benchmarks import mas_runs
from benchmarks.mas_runs import UNMEASURED, group_summary, summary
from easyfl_ext.algorithms.mas import group_tasks
from easyfl_ext.tracking.console import table
from easyfl_ext.tracking.pictures import new_figure
from easyfl_ext.types import Tree

Groups = list[list[str]]
#: The rule for grouping was chosen on seeds 0 to 2.
SEEDS = (10, 11, 12, 13, 14)
MEASURES = ("updates", "lookahead")
#: With more tasks than `ALL_UP_TO`, a choice is ranked among random groupings: `DRAWN`, by the number of groups.
ALL_UP_TO, DRAWN = 5, {2: 20, 3: 8}
ALL_IN_ONE = {**UNMEASURED, "mas.splits": 1}
PICTURE = Path(__file__).parents[1] / "docs/images/mas_groups.png"


def measured(data: str, seed: int, measure: str) -> Tree:
    """The summary of the merged rounds alone."""
    return summary(data, seed, {"mas.measure": measure, "mas.splits": 1, "server.name": "merge_only"})


def tasks_of(data: str) -> list[str]:
    return sorted(measured(data, SEEDS[0], "updates")["affinity"])


def chosen(data: str, seed: int, measure: str, splits: int) -> Groups:
    run = measured(data, seed, measure)
    return group_tasks(run["affinity"], splits, run.get("update_norms"))


@functools.cache
def groupings(data: str, seed: int, splits: int) -> list[Groups]:
    tasks = tasks_of(data)
    labelings = itertools.product(range(splits), repeat=len(tasks))
    # Groups are numbered by their first tasks, so that each grouping comes once.
    every = [labels for labels in labelings if list(dict.fromkeys(labels)) == list(range(splits))]
    taken = every if len(tasks) <= ALL_UP_TO else random.Random(seed).sample(every, DRAWN[splits])
    return [[[task for task, at in zip(tasks, own, strict=True) if at == g] for g in range(splits)] for own in taken]


def figure(data: str, runs: Sequence[Tree]) -> float:
    """Over the runs' tasks: the total test loss, or Tox21's mean AUC."""
    metrics = {tag: value for run in runs for tag, value in run["metrics"].items()}
    if data == "tox21":
        return fmean(metrics[f"test/auc/{task}"] for task in tasks_of(data))
    return sum(metrics[f"test/loss/{task}"] for task in tasks_of(data))


def outcome(data: str, seed: int, groups: Groups) -> float:
    return figure(data, [group_summary(data, seed, group) for group in groups])


def rank(data: str, seed: int, groups: Groups) -> int:
    own, sign = outcome(data, seed, groups), -1 if data == "tox21" else 1
    return 1 + sum(sign * outcome(data, seed, other) < sign * own for other in groupings(data, seed, len(groups)))


def spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values):.3f}"


def methods(sets: list[str]) -> str:
    """Whole runs on QM8, with two groups: the total test loss, and the median time over all-in-one's."""
    if "qm8" not in sets:
        return "It needs --qm8."
    settings: dict[str, Tree] = {
        "all-in-one": ALL_IN_ONE,
        "MAS": {"mas.measure": "updates"},
        "a model a task": {**UNMEASURED, "mas.groups": [[task] for task in tasks_of("qm8")], "mas.merge_rounds": 0},
    }
    # Seed by seed, so that a slow spell of the machine falls on all alike.
    by_seed, rows = (
        [{name: summary("qm8", seed, own) for name, own in settings.items()} for seed in SEEDS],
        list[list[object]](),
    )
    for name in settings:
        time = median(runs[name]["cpu_seconds"] / runs["all-in-one"]["cpu_seconds"] for runs in by_seed)
        rows.append([name, spread([figure("qm8", [runs[name]]) for runs in by_seed]), f"{time:.2f}"])
    alone = [outcome("qm8", seed, [[task] for task in tasks_of("qm8")]) for seed in SEEDS]
    return table(["method", "loss", "time"], [*rows, ["the same, after the merged rounds", spread(alone), None]])


def ranks(sets: list[str]) -> str:
    """Each seed's choice among all groupings, or among the random ones, by the test figure."""
    rows = []
    for splits, data in itertools.product((2, 3), sets):
        row = [f"{data}, {splits}", len(groupings(data, SEEDS[0], splits))]
        row.append(fmean(outcome(data, seed, [tasks_of(data)]) for seed in SEEDS))
        row.append(fmean(outcome(data, seed, groups) for seed in SEEDS for groups in groupings(data, seed, splits)))
        for measure in MEASURES:
            choices = {seed: chosen(data, seed, measure, splits) for seed in SEEDS}
            row.append(fmean(outcome(data, seed, groups) for seed, groups in choices.items()))
            row.append(", ".join(str(rank(data, seed, groups)) for seed, groups in choices.items()))
        rows.append(row)
    header = ["data, groups", "groupings", "all-in-one", "their mean"]
    return table([*header, *(title for measure in MEASURES for title in (measure, "ranks"))], rows)


def weightings(sets: list[str]) -> str:
    """One model with weighted tasks: multi_fashion's total test loss."""
    rows, data = [], "multi_fashion"
    for name in ("fixed", "gradnorm", "uncertainty", "pcgrad"):
        runs = [summary(data, seed, {**ALL_IN_ONE, "client.task_weighting": name}) for seed in range(3)]
        rows.append([name, spread([figure(data, [run]) for run in runs])])
    return table(["weighting", "loss"], rows)


def cost(sets: list[str]) -> str:
    """What the measuring round of configs/mas_multi_fashion.yaml adds, over the rest of the same run."""
    config, sizes = mas_runs.SETS["multi_fashion"]
    conf = easyfl_ext.load_config(mas_runs.CONFIGS / config)
    whole = {key: OmegaConf.select(conf, key) for key in sizes}
    rows, last = [], conf.mas.merge_rounds - 1
    for seed in SEEDS[:3]:
        rounds = summary("multi_fashion", seed, {**whole, "mas.measure": "updates"})["by_round"].values()
        added = [(own[last] - median(own[:last]), sum(own)) for own in rounds]
        rows.append([seed, *(f"{more / (total - more):.1%}" for more, total in added)])
    return table(["seed", "time", "bytes up"], rows)


def default(sets: list[str]) -> str:
    """Tox21's application at its own size: the mean test AUC."""
    size, rows = {"model_args.width": 128, "server.clients_per_round": 8}, []
    for split in ("iid", "scaffold") if "tox21" in sets else ():
        runs = [summary("tox21", seed, {**size, "data.split_type": split}) for seed in range(3)]
        rows.append([split, spread([run["metrics"]["test/auc"] for run in runs])])
    return table(["split", "test AUC"], rows)


def picture(sets: list[str]) -> str:
    """The README's picture."""
    drawing, shown = new_figure(9, 3.2), [data for data in sets if data != "tox21"]
    drawing.set_layout_engine("constrained")
    for axes, data in zip(drawing.subplots(1, len(shown)), shown, strict=True):
        for seed in SEEDS:
            marks = {
                "other groupings": (groupings(data, seed, 2), {"color": "0.7", "s": 12}),
                "MAS by lookahead": ([chosen(data, seed, "lookahead", 2)], {"color": "C1", "marker": "x", "s": 70}),
                "MAS by updates": ([chosen(data, seed, "updates", 2)], {"color": "C0", "s": 36}),
            }
            for label, (ways, style) in marks.items():
                changes = [
                    100 * (outcome(data, seed, groups) / outcome(data, seed, [tasks_of(data)]) - 1) for groups in ways
                ]
                axes.scatter([seed] * len(ways), changes, label=label, **style)
        axes.axhline(0, color="black", linewidth=0.8, label="all-in-one")
        axes.set(title={"rooms": "rooms (generated)", "qm8": "QM8"}.get(data, data), xlabel="seed", xticks=SEEDS)
    drawing.axes[0].set_ylabel("test loss against all-in-one, %")
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    drawing.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    drawing.savefig(PICTURE, metadata={"Software": None})
    return str(PICTURE)


def main() -> None:
    parts = {part.__name__: part for part in (methods, ranks, weightings, cost, default, picture)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1])
    for data in ("qm8", "tox21"):
        parser.add_argument(f"--{data}", default="", help=f"MoleculeNet's {data}.csv; without it that set is left out")
    arguments = parser.parse_args()
    mas_runs.ROOTS.update(qm8=arguments.qm8, tox21=arguments.tox21)
    # A process's first optimiser imports much of torch, which no run should be charged for.
    torch.optim.SGD([torch.zeros(1)]).zero_grad()
    sets = [data for data in mas_runs.SETS if mas_runs.ROOTS.get(data, True)]
    for name in arguments.parts:
        print(parts[name].__doc__, parts[name](sets), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()

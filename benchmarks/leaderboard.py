"""Every classification algorithm on Fashion-MNIST at two skews, each tuned with six settings on validation data.

python -m benchmarks.leaderboard [--seeds 3] [--jobs 1] [--algorithms fedavg,local] [key=value ...]

Seed 0 tunes: three learning rates, and then, at the best of them, three more values of the algorithm's own key, or
three more rates if it has none. The winners then run on the other seeds. Run it again to go on where it stopped.
"""

import argparse
import functools
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

import easyfl_ext
from easyfl_ext import DataBundle, registry
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tools.sweeps import SweepResult
from easyfl_ext.types import Tree

SETTINGS = {
    "task_id": "leaderboard",
    "device": "cpu",
    "model": "mlp",
    "model_args.hidden": [64, 64],
    "data": {
        "dataset": "fashion_mnist_read_once",
        "data_amount": 0.25,
        "validation_split": 0.2,
        "num_of_clients": 20,
        "split_type": "dir",
    },
    "server": {"rounds": 50, "clients_per_round": 5, "test_every": 5, "batch_size": 2048},
    "client": {"batch_size": 32, "test_batch_size": 2048, "optimizer.momentum": 0},
    "checkpoint.every": 0,
    "tracking.sinks": [],
}
SKEWS = [0.1, 0.5]
RATE, RATES, NEARBY = "client.optimizer.lr", [0.03, 0.1, 0.3], (0.5, 1.5, 2)
#: For statistics, several tasks, ratings, a pretrained model's adapters, and other topologies.
OTHER_USES = ("describe", "glm", "cox", "mas", "sgdmf", "ffalora", "fedexlora", "fedhca2", "matfl", "cyclic", "gossip")
#: Each algorithm's most telling key, with three values beside the one that it starts from.
OWN_KEYS: dict[str, tuple[str, list[float]]] = {
    "apfl": ("apfl.alpha", [0.1, 0.25, 0.75]),
    "ditto": ("ditto.lam", [0.01, 0.3, 1]),
    "fedadam": ("fedadam.server_lr", [0.003, 0.03, 0.1]),
    "fedasync": ("fedasync.alpha", [0.1, 0.3, 0.9]),
    "fedavgm": ("fedavgm.momentum", [0.3, 0.5, 0.9]),
    "fedbabu": ("fedbabu.personal_epoch", [2, 3, 5]),
    "fedbuff": ("fedbuff.server_lr", [0.5, 1.5, 2]),
    "feddf": ("feddf.lr", [0.0001, 0.0003, 0.003]),
    "feddyn": ("feddyn.alpha", [0.01, 0.03, 0.3]),
    "fedexp": ("fedexp.eps", [0.0001, 0.01, 0.1]),
    "fedlc": ("fedlc.tau", [0.03, 0.1, 0.5]),
    "fedproto": ("fedproto.lam", [0.01, 0.1, 5]),
    "fedprox": ("fedprox.mu", [0.001, 0.1, 1]),
    "fedrep": ("fedrep.epoch_linear", [2, 3, 5]),
    "fedsam": ("fedsam.rho", [0.01, 0.05, 0.2]),
    "fedyogi": ("fedyogi.server_lr", [0.003, 0.03, 0.1]),
    "ifca": ("ifca.clusters", [3, 4, 5]),
    "moon": ("moon.mu", [0.01, 1, 5]),
    "perfedavg": ("perfedavg.alpha", [0.003, 0.03, 0.1]),
    "pfedme": ("pfedme.lam", [1, 5, 30]),
    "powerofchoice": ("powerofchoice.candidates", [6, 8, 20]),
    "qfedavg": ("qfedavg.q", [0.01, 0.1, 0.5]),
    "scaffold": ("scaffold.server_lr", [0.5, 1.5, 2]),
}
#: FedBN needs its layers. FedBABU's five epochs at every evaluation would take longer than its training.
STARTS_FROM: dict[str, Tree] = {"fedbn": {"model_args.norm": "batch"}, "fedbabu": {"fedbabu.personal_epoch": 1}}


@functools.cache
def _images(root: str, size: int | None) -> DataBundle:
    conf = OmegaConf.create({"data": {"root": root, "image_size": size, "augment": False}})
    return registry.datasets["fashion_mnist"](conf)


def _read_once(conf: DictConfig) -> DataBundle:
    """Unpacking the files would take a good part of each short run."""
    return _images(conf.data.root, conf.data.image_size)


def start(name: str, skew: float) -> Tree:
    return {"algorithm": name, "data.alpha": skew, **STARTS_FROM.get(name, {})}


def second_stage(first: SweepResult) -> list[Tree]:
    """Where an algorithm has both kinds of model, the personal ones, whose rows come later, decide the rate."""
    folders = [run.run_dir for run in first.runs]
    rows = easyfl_ext.report(folders, first.folder / "first_stage", figures=False, tune=True).rows
    grids = []
    for (name, skew), rate in {
        (row["algorithm"], row["data.alpha"]): row[RATE] for row in rows if row["chosen_by"]
    }.items():
        key, values = OWN_KEYS.get(name, (RATE, [round(rate * factor, 6) for factor in NEARBY]))
        grids.append({**start(name, skew), RATE: rate, key: values})
    return grids


def winners(folder: Path, names: list[str]) -> list[Tree]:
    chosen = easyfl_ext.report(folder, figures=False, tune=True).chosen
    return [grid for grid in chosen if grid["algorithm"][0] in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--algorithms", help="those to run now; the table has all that the folder holds")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    easyfl_ext.register_dataset(_read_once, name="fashion_mnist_read_once")
    sweep = functools.partial(easyfl_ext.sweep, read_layers(SETTINGS, arguments.overrides), jobs=arguments.jobs)
    names = [name for name in registry.algorithms if name not in OTHER_USES]
    names = arguments.algorithms.split(",") if arguments.algorithms else names

    first = sweep([{**start(name, skew), RATE: RATES} for name in names for skew in SKEWS])
    sweep(second_stage(first))
    done: list[Tree] = []
    # A winner that fails on a further seed gives way to the next best, which then needs its seeds too.
    while pending := [grid for grid in winners(first.folder, names) if grid not in done]:
        sweep([{**grid, "seed": range(arguments.seeds)} for grid in pending])
        done += pending
    against = [grid["algorithm"][0] for grid in winners(first.folder, ["fedavg", "local"])]
    print(easyfl_ext.report(first.folder, metrics=["accuracy"], tune=True, against=sorted(set(against))))


if __name__ == "__main__":
    main()

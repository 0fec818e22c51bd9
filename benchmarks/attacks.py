"""Every attack against every defence on Fashion-MNIST, with a fifth of the clients hostile.

python -m benchmarks.attacks [--seeds 3] [--jobs 2] [key=value ...]
"""

import argparse

import easyfl_ext
from easyfl_ext import registry
from easyfl_ext.config.resolve import read_layers

SETTINGS = {
    "task_id": "attacks",
    "device": "cpu",
    "model": "mlp",
    "model_args.hidden": [32],
    "data": {"dataset": "fashion_mnist", "data_amount": 0.2, "num_of_clients": 25, "alpha": 0.3},
    "server": {"rounds": 30, "clients_per_round": 25, "test_every": 30, "batch_size": 1024},
    "client": {"local_steps": 5, "optimizer": {"lr": 0.1, "momentum": 0}},
    "attack.share": 0.2,
    "checkpoint.every": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    defences = [{"server.aggregation_strategy": rule} for rule in ("FedAvg", *registry.aggregations)]
    defences.append({"server.aggregation_strategy": "median", "server.mixing": "nnm"})
    grid = [
        {"seed": seed, "data.split_type": split, "attack.type": attack, **defence}
        for seed in range(arguments.seeds)
        for split in ("iid", "dir")
        for attack in ("none", *registry.attacks)
        for defence in defences
    ]
    done = easyfl_ext.sweep(read_layers(SETTINGS, arguments.overrides), grid, jobs=arguments.jobs)
    print(easyfl_ext.report(done.folder, figures=False))


if __name__ == "__main__":
    main()

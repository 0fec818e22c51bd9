"""Where a round's time goes, by torch's profiler, on one thread: python -m benchmarks.speed.kernels"""

import tempfile
import time
from collections import Counter
from typing import Any

import torch

import easyfl_ext
from benchmarks.speed.ours import configure
from benchmarks.speed.workloads import WORKLOADS
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tracking.console import table

KINDS = {"convolution": ("conv",), "pooling": ("pool",), "matrix products": ("mm",), "BatchNorm": ("batch_norm",)}


def profile(names: dict[int, str], conf: dict[str, Any]) -> list[list[Any]]:
    """A row for each round in `names`: its seconds under the profiler, and the percentage in each kind of kernel."""
    rows = []
    built_in = easyfl_ext.registry.algorithms[conf["algorithm"]].server or easyfl_ext.BaseServer

    class ProfiledServer(built_in):  # type: ignore[valid-type, misc]
        def distribution_to_train(self) -> None:
            with torch.profiler.profile() as profiler:
                started = time.perf_counter()
                super().distribution_to_train()
                seconds = time.perf_counter() - started
            if self._current_round in names:
                shares: Counter[str] = Counter()
                for event in profiler.key_averages():
                    if event.key.startswith("aten::"):
                        kind = next((kind for kind, words in KINDS.items() if any(w in event.key for w in words)), "")
                        shares[kind] += event.self_cpu_time_total / 1e4 / seconds
                percents = [*(shares[kind] for kind in (*KINDS, "")), 100 - shares.total()]
                rows.append([names[self._current_round], seconds, *map(round, percents)])

    easyfl_ext.register_server(ProfiledServer)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {
            "execution": {"backend": "inline", "threads": 1},
            "tracking": {"log_dir": folder, "log_level": "ERROR"},
        }
        easyfl_ext.run(read_layers(conf, quiet, {"server.rounds": max(names) + 1}))
    easyfl_ext.reset()
    return rows


def main() -> None:
    rows = profile({1: "many"}, configure(WORKLOADS["many"], 2, "fedavg"))
    rows += profile(
        {1: "few, one client"}, read_layers(configure(WORKLOADS["few"], 2, "fedavg"), ["server.clients_per_round=1"])
    )
    phases = {"algorithm": "mas", "mas": {"affinity_rounds": 2, "merge_rounds": 3}}
    rows += profile({1: "MAS, measuring", 2: "MAS, merged", 4: "MAS, split"}, phases)
    print(table(["round", "seconds", *KINDS, "other kernels", "Python and autograd"], rows))


if __name__ == "__main__":
    main()

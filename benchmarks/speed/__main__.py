"""Prints the speed table. Run it on a quiet machine: python -m benchmarks.speed"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

from benchmarks.processes import on_loopback, watch
from benchmarks.speed.workloads import RESULT_MARK
from easyfl_ext.execution.numerics import allowed_cores
from easyfl_ext.tracking.text import table

PEERS = {"pfl": "pfl==0.6.*", "flower": "flwr[simulation]==1.42.*"}
ROUNDS = {"many": 60, "few": 4}
#: Contenders that take seconds a round on `many` run a tenth of the rounds there, which leaves their median as it is.
SLOW_ON_MANY = ("flower",)
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CONTENDERS = ("plain", "easyfl_ext", "pfl", "pfl_torchrun", "flower")


def peer_python(name: str) -> str:
    """An environment of the peer's own. It borrows this one's torch, so that all use the same kernels."""
    folder = Path(__file__).parents[1] / ".peers" / name
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        venv.create(folder, with_pip=True)
        (next(folder.glob("lib/*/site-packages")) / "parent.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEERS[name]], check=True)
        installed.touch()
    return str(python)


def launcher(contender: str) -> list[str]:
    if contender in ("plain", "easyfl_ext"):
        return [sys.executable, "-m", f"benchmarks.speed.{'plain' if contender == 'plain' else 'ours'}"]
    peer = contender.removesuffix("_torchrun")
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={allowed_cores()}"]
    return on_loopback(
        [peer_python(peer), *(torchrun if peer != contender else []), "-m", f"benchmarks.speed.with_{peer}"]
    )


def measure(contender: str, workload: str, rounds: int, algorithm: str) -> dict[str, Any]:
    if workload == "many" and contender in SLOW_ON_MANY:
        rounds = max(3, rounds // 10)
    command = [*launcher(contender), workload, str(rounds), algorithm]
    watched = watch(command, {**os.environ, **QUIET, "GLOO_SOCKET_IFNAME": "lo"}, every=2.0)
    result = json.loads(watched.output.rpartition(RESULT_MARK)[2].splitlines()[0])
    seconds = [end - start for start, end in itertools.pairwise(result["marks"])]
    median = statistics.median(seconds[1:])
    # What precedes the second round, less the first one's training. MOON's first round is shorter than the rest.
    start_up = result["marks"][1] - watched.started - min(median, seconds[0])
    return {"median": median, "rest": [rounds, result["accuracy"], start_up, round(watched.total_mb)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(ROUNDS), choices=list(ROUNDS))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument(
        "--algorithm", default="fedavg", choices=["fedavg", "feddyn", "moon"], help="peers run fedavg alone"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    others = [
        name
        for name in options.contenders
        if name != "plain" and (options.algorithm == "fedavg" or name == "easyfl_ext")
    ]
    for workload in options.workloads:
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in ("plain", *others)}
        # In turns, so that a slow spell of the machine falls on all alike.
        for _, name in itertools.product(range(options.repeats), runs):
            runs[name].append(measure(name, workload, options.rounds or ROUNDS[workload], options.algorithm))
            print(f"{workload}, {name}: {runs[name][-1]['median']:.3f} s", file=sys.stderr)
        best = {name: min(results, key=lambda result: result["median"]) for name, results in runs.items()}
        rows = [
            [name, run["median"], best["plain"]["median"] / run["median"], *run["rest"]] for name, run in best.items()
        ]
        header = [
            f"{workload}, {options.algorithm}",
            "s a round",
            "times plain",
            "rounds",
            "accuracy",
            "start-up s",
            "peak MB",
        ]
        print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

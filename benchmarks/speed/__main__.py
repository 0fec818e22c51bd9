"""Prints the speed table. Run it on a quiet machine: python -m benchmarks.speed [--device cuda]"""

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

import torch

from benchmarks.processes import on_loopback, watch
from benchmarks.speed.workloads import RESULT_MARK, WORKLOADS, is_real
from easyfl_ext.tracking.console import table
from easyfl_ext.training.numerics import allowed_cores

PEERS = {"pfl": "pfl==0.6.*", "flower": "flwr[simulation]==1.42.*"}
#: By device: the default workloads with their rounds, and the default contenders.
ROUNDS = {
    "cpu": {"many": [60, 12], "few": [4], "norms": [12]},
    "cuda": {"many": [30], "few": [6], "skewed": [4], "dropout": [12], "resnet": [8]},
}
GPU_CONTENDERS = ("plain", "easyfl_ext", "pfl")
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CONTENDERS = ("plain", "plain_one_thread", "easyfl_ext", "pfl", "pfl_torchrun", "flower")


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
    if contender in ("plain", "plain_one_thread", "easyfl_ext"):
        return [sys.executable, "-m", f"benchmarks.speed.{'ours' if contender == 'easyfl_ext' else 'plain'}"]
    peer = contender.removesuffix("_torchrun")
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={allowed_cores()}"]
    return on_loopback(
        [peer_python(peer), *(torchrun if peer != contender else []), "-m", f"benchmarks.speed.with_{peer}"]
    )


def measure(contender: str, workload: str, rounds: int, algorithm: str) -> dict[str, Any]:
    command = [*launcher(contender), workload, str(rounds), algorithm]
    if (contender, workload) == ("easyfl_ext", "norms"):
        # This one is about the cost of a turn, which workers would hide.
        command.append("execution.backend=inline")
    threads = {"OMP_NUM_THREADS": "1"} if contender == "plain_one_thread" else {}
    watched = watch(command, {**os.environ, **QUIET, **threads, "GLOO_SOCKET_IFNAME": "lo"}, every=2.0)
    result = json.loads(watched.output.rpartition(RESULT_MARK)[2].splitlines()[0])
    seconds = [end - start for start, end in itertools.pairwise(result["marks"])]
    median = statistics.median(seconds[1:])
    # What precedes the second round, less the first one's training. MOON's first round is shorter than the rest.
    start_up = result["marks"][1] - watched.started - min(median, seconds[0])
    return {"median": median, "rest": [rounds, result["accuracy"], start_up, round(watched.total_mb)]}


def choose_device(asked: str) -> None:
    """The contenders read it from the environment."""
    device = asked if torch.cuda.is_available() else "cpu"
    os.environ.update(SPEED_DEVICE=device, PFL_PYTORCH_DEVICE=device)
    if device != asked:
        os.environ["SPEED_SHRUNK"] = "1"
        print("There is no GPU. The workloads run on the CPU at a tiny size, which tests them and measures nothing.\n")


def available(contenders: list[str]) -> list[str]:
    def is_available(name: str) -> bool:
        try:
            return bool(launcher(name))
        except subprocess.CalledProcessError:
            print(f"{name} could not be installed, and is left out.\n")
            return False

    return list(filter(is_available, contenders))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(ROUNDS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument(
        "--algorithm", default="fedavg", choices=["fedavg", "feddyn", "moon"], help="peers run fedavg alone"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, nargs="+", help="easyfl_ext runs each number, and others the least")
    options = parser.parse_args()
    choose_device(options.device)
    contenders = options.contenders or (CONTENDERS if options.device == "cpu" else GPU_CONTENDERS)
    others = [
        name for name in contenders if name != "plain" and (options.algorithm == "fedavg" or name == "easyfl_ext")
    ]
    others, is_trial = available(others), "SPEED_SHRUNK" in os.environ
    for workload in options.workloads or ROUNDS[options.device]:
        lengths = options.rounds or ([3] if is_trial else ROUNDS[options.device].get(workload, [3]))
        # Only easyfl_ext's pace depends on the run's length, as it starts its workers on the way.
        runs: dict[tuple[str, int], list[dict[str, Any]]] = {
            (name, rounds): []
            for name in ("plain", *others)
            for rounds in (lengths if name == "easyfl_ext" else [min(lengths)])
        }
        # In turns, so that a slow spell of the machine falls on all alike.
        for _, (name, rounds) in itertools.product(range(1 if is_trial else options.repeats), runs):
            runs[name, rounds].append(measure(name, workload, rounds, options.algorithm))
            print(f"{workload}, {name}: {runs[name, rounds][-1]['median']:.3f} s", file=sys.stderr)
        middle = {key: sorted(own, key=lambda run: run["median"])[len(own) // 2] for key, own in runs.items()}
        baseline = middle["plain", min(lengths)]["median"]
        rows = [[name, run["median"], baseline / run["median"], *run["rest"]] for (name, _), run in middle.items()]
        title = f"{workload}, {options.algorithm}, {'real' if is_real(WORKLOADS[workload].shape) else 'generated'} data"
        header = [title, "s a round", "times plain", "rounds", "accuracy", "start-up s", "peak MB"]
        print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

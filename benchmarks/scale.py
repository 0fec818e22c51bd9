"""Time and memory as clients, cohorts, saved states and rounds grow, on generated data. Run it on a quiet machine.

python -m benchmarks.scale [clients | cohort | in_flight | states | rounds | server]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import easyfl_ext
from benchmarks.processes import watch
from easyfl_ext.algorithms.feddyn import FedDynServer
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.coordinator.loop import RoundLoop
from easyfl_ext.tracking.console import table

SMALL_CLIENTS = [
    *("model=mlp", "data.samples_per_client=60", "data.split_type=iid", "client.batch_size=10"),
    *("client.optimizer.momentum=0", "server.test_every=10000", "execution.backend=process"),
]


def measure(*settings: str) -> dict[str, Any]:
    """One run from the command line, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "easyfl_ext", "run", *settings, f"tracking.log_dir={folder}", "task_id=x"]
        watched, run = watch(command), Path(folder, "x")
        seconds = [json.loads(line)["round_seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
        return {
            "start s": (run / "config.yaml").stat().st_mtime - watched.started,
            "first round s": seconds[0],
            "round s": statistics.median(seconds[1:] or seconds),
            "largest MB": round(watched.largest_mb),
            "total MB": round(watched.total_mb),
            "saved MB": round(folder_mb(run / "checkpoints")),
        }


def folder_mb(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20


def show(title: str, results: dict[Any, dict[str, Any]]) -> None:
    rows = [[name, *figures.values()] for name, figures in results.items()]
    print(table([title, *next(iter(results.values()))], rows), end="\n\n", flush=True)


def clients() -> None:
    settings = [*SMALL_CLIENTS, "algorithm=feddyn", "server.clients_per_round=100", "server.rounds=20"]
    show("FedDyn, clients", {count: measure(*settings, f"data.num_of_clients={count}") for count in (1000, 1_000_000)})


def cohort() -> None:
    settings = [*SMALL_CLIENTS, "data.num_of_clients=1000000", "server.rounds=7"]
    show("FedAvg, cohort", {count: measure(*settings, f"server.clients_per_round={count}") for count in (100, 1000)})


def in_flight() -> None:
    """The median of three runs, taken in turn."""
    asynchronous = ["algorithm=fedbuff", "fedbuff.concurrency=1000", "server.rounds=250", "execution.backend=inline"]
    settings, counts = [*SMALL_CLIENTS, *asynchronous, "execution.threads=1"], (10_000, 1_000_000)
    runs = [[measure(*settings, f"data.num_of_clients={count}") for count in counts] for _ in range(3)]
    medians = {
        count: {name: statistics.median(run[place][name] for run in runs) for name in runs[0][0]}
        for place, count in enumerate(counts)
    }
    show("FedBuff, 1,000 in flight, clients", medians)


def states() -> None:
    data = ["data.num_of_clients=200", "data.samples_per_client=2", "data.image_size=8", "data.split_type=iid"]
    rounds = ["server.clients_per_round=200", "server.rounds=2", "server.test_every=2"]
    show("MOON, resnet18", {"200 clients": measure("algorithm=moon", "model=resnet18", *data, *rounds)})


class WatchfulServer(FedDynServer):
    def post_train(self) -> None:
        if (self._current_round + 1) % 100 == 0:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.track("memory", sum(member.memory_info().rss for member in family) / 2**20)
            self.track("saved", folder_mb(Path(self.conf.tracking.log_dir, self.conf.task_id, "checkpoints")))


def rounds() -> None:
    """Memory and checkpoints over 1,000 rounds, and the share of the time that checkpoints take."""
    checkpoint, spent = RoundLoop._checkpoint, []

    def timed(loop: RoundLoop) -> None:
        started = time.perf_counter()
        checkpoint(loop)
        spent.append(time.perf_counter() - started)

    RoundLoop._checkpoint = timed  # type: ignore[method-assign,assignment]
    easyfl_ext.register_server(WatchfulServer)
    settings = ["algorithm=feddyn", "data.num_of_clients=20", "server.clients_per_round=4", "server.rounds=1000"]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"tracking": {"log_dir": folder, "log_level": "ERROR"}}
        result = easyfl_ext.run(read_layers([*SMALL_CLIENTS, *settings, "data.samples_per_client=20"], quiet))
    easyfl_ext.reset()
    marks = [row for row in result.history if "memory" in row]
    show("FedDyn, round", {row["round"] + 1: {"resident MB": row["memory"], "saved MB": row["saved"]} for row in marks})
    print(f"{len(spent)} checkpoints took {sum(spent) / result.summary['seconds']:.1%} of the run.\n")


class CostedServer(easyfl_ext.BaseServer):
    transient = ("started",)

    def pre_train(self) -> None:
        self.started = self.cpu_seconds()

    def post_train(self) -> None:
        for name, before, now in zip(("server", "workers"), self.started, self.cpu_seconds(), strict=True):
            self.track(name, now - before)

    @staticmethod
    def cpu_seconds() -> tuple[float, float]:
        return time.process_time(), sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def server() -> None:
    """CPU time a turn in the server and in the workers. Their ratio is how many workers one server can feed."""
    easyfl_ext.register_server(CostedServer)
    large = ["model=resnet18", "data.samples_per_client=16", "client.batch_size=16", "data.image_size=16"]
    cases = {
        "mlp, 60 samples": (200, []),
        "lenet, 600 samples": (10, ["model=lenet", "data.samples_per_client=600", "client.batch_size=64"]),
        "resnet18, 16 samples": (4, large),
    }
    results = {}
    for name, (count, settings) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            run = {"data.num_of_clients": 1000, "server": {"clients_per_round": count, "rounds": 4}}
            quiet = {"tracking": {"log_dir": folder, "log_level": "ERROR"}}
            history = easyfl_ext.run(read_layers([*SMALL_CLIENTS, *settings], run, quiet)).history[1:]
        own, workers = (1000 * statistics.fmean(row[tag] for row in history) / count for tag in ("server", "workers"))
        results[name] = {"cohort": count, "server ms": own, "worker ms": workers, "workers fed": round(workers / own)}
    easyfl_ext.reset()
    show("a turn of", results)


if __name__ == "__main__":
    for part in (clients, cohort, in_flight, states, rounds, server):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()

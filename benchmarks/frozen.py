"""Peak memory, folder size and CPU time of runs whose model is nearly all frozen. The model and data are generated.

python -m benchmarks.frozen [FROZEN_MB]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import easyfl_ext

CASES = [("fedavg", False), ("fedavg", True), ("ditto", True), ("moon", True), ("local", True), ("keeping", True)]
CONFIG = {
    "device": "cpu",
    "data": {"num_of_clients": 8, "samples_per_client": 16, "image_size": 4},
    "server": {"rounds": 3, "clients_per_round": 8},
    "execution": {"backend": "inline", "threads": 1},
    "checkpoint.every": 1,
}


class Model(nn.Module):
    def __init__(self, megabytes: int, is_named: bool) -> None:
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Flatten(), nn.Linear(16, 4)), nn.Linear(4, 10)
        self.tables = nn.ParameterList(nn.Parameter(torch.randn(2**18), False) for _ in range(megabytes))
        self.pretrained = {"name": "generated", "revision": "1"} if is_named else None

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x)) + self.tables[0][:10]


class KeepingClient(easyfl_ext.BaseClient):
    def post_train(self) -> None:
        self.last_model = self.model


class KeepingServer(easyfl_ext.BaseServer):
    keep_uploads = True


def run(algorithm: str, megabytes: int, is_named: bool) -> int:
    """Returns the size of the finished run's folder."""
    with tempfile.TemporaryDirectory() as place:
        arguments = {"megabytes": megabytes, "is_named": is_named}
        tracking = {"log_dir": place, "log_level": "ERROR"}
        result = easyfl_ext.run({**CONFIG, "algorithm": algorithm, "model_args": arguments, "tracking": tracking})
        (result.client_model(result.clients[0]) if algorithm == "local" else result.model).eval()
        return sum(file.stat().st_size for file in Path(place).rglob("*") if file.is_file())


def measure(algorithm: str, megabytes: int, is_named: bool) -> None:
    before, started = psutil.Process().memory_info().rss, time.process_time()
    folder = run(algorithm, megabytes, is_named) / 2**20
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20
    seconds = time.process_time() - started
    print(
        f"| `{algorithm}` | {'yes' if is_named else 'no'} | {peak:,.0f} | {folder:,.1f} | {seconds:.1f} |", flush=True
    )


def main(megabytes: int = 256) -> None:
    torch.set_num_threads(1)
    easyfl_ext.register_model(Model)
    easyfl_ext.register_algorithm("keeping", client=KeepingClient, server=KeepingServer)
    # What the imports cost is left out.
    run("fedavg", 1, False)
    print("| Algorithm | Named | Peak memory, MiB | Folder, MiB | CPU seconds |\n|---|---|---|---|---|", flush=True)
    for algorithm, is_named in CASES:
        # A process for each, as a peak cannot be reset.
        child = multiprocessing.get_context("fork").Process(target=measure, args=(algorithm, megabytes, is_named))
        child.start()
        child.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

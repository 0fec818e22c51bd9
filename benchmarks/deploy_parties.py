"""A federation on loopback whose parties can be started and killed one by one.

Each party is a process that runs its ordinary command. They are forked from one that has imported torch.
"""

import multiprocessing
import os
import socket
import sys
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import yaml

from easyfl_ext import cli
from easyfl_ext.cli.arguments import import_file
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.config.sources import Source
from easyfl_ext.deploy.kits import SERVER, Plan, make_kits
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.types import Tree

PATIENCE_SECONDS = 300
OWN_CLIENT = Path(__file__).with_name("deploy_client.py")
COMMON = {
    "device": "cpu",
    "test_mode": "test_in_client",
    "server": {"rounds": 4, "clients_per_round": 3},
    "data": {"num_of_clients": 3, "image_size": 8},
    "execution": {"threads": 1, "batched": False},
    # The cases have only a few rows at each site.
    "site": {"min_count": 1},
}
CLASSIFIER = {
    "model": "mlp",
    "model_args": {"hidden": [16], "norm": "batch"},
    "data": {"dataset": "synthetic", "samples_per_client": 40},
    "client.batch_size": 8,
}
CASES: dict[str, Tree] = {
    **{name: {**CLASSIFIER, "algorithm": name} for name in ("fedavg", "feddyn", "fedrep", "moon")},
    "mas": {
        "algorithm": "mas",
        "data.samples_per_client": 8,
        "client.task_str": "dnk",
        "model_args.width": 4,
        "mas.merge_rounds": 2,
    },
    "own": {**CLASSIFIER, "client.name": "own"},
}


def config(case: str, *settings: Source) -> Tree:
    return read_layers(COMMON, CASES[case], *settings)


def start_command(words: Sequence[str], console: Path) -> BaseProcess:
    """`easyfl-ext` with these words. What it prints is added to `console`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "easyfl_ext.deploy.parties", "torch._dynamo"])
    process = context.Process(target=_run_command, args=(list(words), console))
    process.start()
    return process


def _run_command(words: list[str], console: Path) -> None:
    with open(console, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(cli.main(words))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Parties:
    """The server and the sites of a simulation's config. None outlives the `with` block."""

    def __init__(self, folder: Path, conf: Source, imports: Sequence[Path] = ()) -> None:
        for file in imports:
            import_file(file)
        configs = {SERVER: read_layers(conf), **local_sites(conf)}
        self.kits = make_kits(Plan("127.0.0.1", free_port(), sites=list(configs)[1:]), folder)
        self.sites, self.run_dir = list(configs)[1:], self.kits[SERVER].runs / "run"
        self.imports = {name: list(imports) for name in configs}
        self.processes: dict[str, BaseProcess] = {}
        for name, config in configs.items():
            (self.kits[name].path / "config.yaml").write_text(yaml.safe_dump(config))

    def __enter__(self) -> "Parties":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill(*self.processes)

    def start(self, *names: str) -> None:
        """These parties, or all."""
        for name in names or self.kits:
            kit = self.kits[name].path
            flags = [f"--import={file}" for file in self.imports[name]]
            words = ["deploy", "server" if name == SERVER else "site", *flags, str(kit), str(kit / "config.yaml")]
            self.processes[name] = start_command(words, kit / "console.log")

    def kill(self, *names: str) -> None:
        for name in names:
            self.processes[name].kill()
            self.processes[name].join()

    def wait(self, *names: str) -> None:
        """Until these parties, or all that were started, have ended well."""
        for name in names or self.processes:
            self.processes[name].join(PATIENCE_SECONDS)
            if (status := self.processes[name].exitcode) != 0:
                said = "\n".join(f"--- {party}\n{self.console(party)[-2000:]}" for party in self.processes)
                raise RuntimeError(f"{name} {'hangs' if status is None else f'exited with {status}'}.\n{said}")

    def console(self, name: str) -> str:
        path = self.kits[name].path / "console.log"
        return path.read_text() if path.exists() else ""

    def rounds_done(self) -> int:
        log = self.run_dir / "metrics.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

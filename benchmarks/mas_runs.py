"""The runs of the MAS study: their sizes, their clock, and a file that keeps each one that has finished."""

import copy
import functools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from omegaconf import DictConfig
from torch import nn

import easyfl_ext
from easyfl_ext import registry
from easyfl_ext.algorithms.mas import GroupedModel, MASServer
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.datasets import DataBundle
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.types import CPU, Device, Tree

FINISHED = Path("runs/mas_study.jsonl")
CONFIGS = Path(__file__).parents[1] / "configs"
#: Each data set's config, and what makes it small enough to train every grouping.
SETS: dict[str, tuple[str, Tree]] = {
    "multi_fashion": (
        "mas_multi_fashion.yaml",
        {"data.samples_per_client": 320, "data.validation_split": 0.2, "server.rounds": 16, "mas.merge_rounds": 5},
    ),
    "rooms": (
        "mas_rooms.yaml",
        {"data.samples_per_client": 80, "data.validation_split": 0.2, "server.rounds": 20, "model_args.width": 16},
    ),
    "qm8": ("mas_qm8.yaml", {}),
    "tox21": ("mas_tox21.yaml", {"model_args.width": 64, "server.clients_per_round": 4}),
}
#: The file or folder of each data set that needs one.
ROOTS: dict[str, str] = {}
COMMON = {
    "execution": {"backend": "inline", "threads": 1},
    "tracking": {"log_level": "ERROR", "sinks": []},
    "server.test_every": 1000,
}
UNMEASURED = {"client.lookahead": "n"}


@easyfl_ext.register_server(name="timed")
class TimedServer(MASServer):
    transient = ("started",)

    def pre_train(self) -> None:
        super().pre_train()
        self.started = time.thread_time()

    def post_train(self) -> None:
        super().post_train()
        self.track("cpu_seconds", time.thread_time() - self.started)

    def test_in_server(self, device: Device = CPU) -> dict[str, float]:
        """A run draws no predictions for a server that has this hook, which saves a fifth of the study's time."""
        return super().test_in_server(device)


@easyfl_ext.register_server(name="merge_only")
class MergeOnlyServer(TimedServer):
    def should_stop(self) -> bool:
        return self._current_round + 1 >= self.conf.mas.merge_rounds


@easyfl_ext.register_server(name="split_only")
class SplitOnlyServer(TimedServer):
    """Idles through the merged rounds, as it starts from their result."""

    def pre_run(self) -> None:
        """The starting weights need no test."""

    def selection(self, clients: Sequence[ClientHandle], clients_per_round: int) -> Sequence[ClientHandle] | None:
        return super().selection(clients, clients_per_round * (self._current_round >= self.conf.mas.merge_rounds))


def _built_once(builder: Callable[[DictConfig], DataBundle]) -> Callable[[DictConfig], DataBundle]:
    bundles: dict[object, DataBundle] = {}

    @functools.wraps(builder)
    def build(conf: DictConfig) -> DataBundle:
        key = (conf.data.split_type, conf.data.samples_per_client, conf.seed)
        if key not in bundles:
            bundles[key] = builder(conf)
        return copy.copy(bundles[key])

    return build


def _train(data: str, seed: int, settings: Tree) -> tuple[Tree, nn.Module]:
    name, (config, sizes) = f"{data}_built_once", SETS[data]
    if name not in registry.datasets:
        easyfl_ext.register_dataset(_built_once(registry.datasets["molecules" if data == "qm8" else data]), name=name)
    with tempfile.TemporaryDirectory() as folder:
        own = {"seed": seed, "server.name": "timed", "data.dataset": name, "tracking.log_dir": folder}
        layers = read_layers(CONFIGS / config, sizes, COMMON, own, {"data.root": ROOTS.get(data, "")}, settings)
        result = easyfl_ext.run(layers)
        rounds = {tag: [row[tag] for row in result.history] for tag in ("cpu_seconds", "bytes/up")}
        return result.summary | {"cpu_seconds": sum(rounds["cpu_seconds"]), "by_round": rounds}, result.model


@functools.cache
def _finished() -> dict[str, Tree]:
    FINISHED.parent.mkdir(exist_ok=True)
    FINISHED.touch()
    return dict(map(json.loads, FINISHED.read_text().splitlines()))


def summary(data: str, seed: int, settings: Tree, prepare: Callable[[], None] = lambda: None) -> Tree:
    """A run's summary, with its CPU seconds and its bytes. It is trained only if no such run has finished."""
    key = json.dumps([data, SETS[data][1], seed, settings], sort_keys=True)
    if key not in _finished():
        prepare()
        _finished()[key] = _train(data, seed, settings)[0]
        with FINISHED.open("a") as file:
            print(json.dumps([key, _finished()[key]]), file=file)
    return _finished()[key]


@functools.cache
def _merged_model(data: str, seed: int) -> nn.Module:
    return _train(data, seed, {**UNMEASURED, "mas.splits": 1, "server.name": "merge_only"})[1]


def group_summary(data: str, seed: int, tasks: Sequence[str]) -> Tree:
    """Of one group after the split, trained from the seed's merged model."""

    def prepare() -> None:
        easyfl_ext.register_model(GroupedModel(_merged_model(data, seed), [tasks]).groups[0], name="group")

    group = {"model": "group", "client.task_str": "", "client.tasks": sorted(tasks), "mas.splits": 1}
    return summary(data, seed, {**UNMEASURED, **group, "server.name": "split_only"}, prepare=prepare)

"""A run folder opens with what ordinary classes keep, and calls nothing else unless it is trusted."""

import collections
import dataclasses
import datetime
import enum
import functools
import gc
import io
import operator
import os
import pickle
import random
import subprocess
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
from easyfl_ext.cli import main
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.storage import pickling, values
from easyfl_ext.storage.attributes import AttributeKeeper, to_device
from easyfl_ext.storage.vetting import refuse_addresses, vet_states
from easyfl_ext.tools import evaluate
from easyfl_ext.weights.named import load_script
from tests.support import REPOSITORY, Net, assert_identical, register_problem, run

MARKER = Path("marker")


class Call:
    """Is read back as the result of a call."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


@dataclasses.dataclass
class Record:
    count: int = 0

    def raised(self):
        return self.count + 1


class Colour(enum.Enum):
    RED = 1


class Owner:
    pass


def state_with(value):
    owner = Owner()
    keeper = AttributeKeeper(owner, "it", (), {})
    owner.before, owner.kept, owner.after = Record(), value, Record()
    return bytes(keeper.save(None, {}))


def vet_pickle(data):
    tensors = []
    vet_states([("it", values.join({"pickled": values.encode(data, tensors)}, tensors))])


def scheduled():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    rates = torch.optim.lr_scheduler
    parts = [rates.LambdaLR(optimizer, lambda step: 0.5**step), rates.MultiStepLR(optimizer, [2])]
    return rates.SequentialLR(optimizer, parts, [1]), rates.ReduceLROnPlateau(optimizer)


def local_class():
    class Local(nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.tanh(super().forward(x)[..., :1])

    return Local


ORDINARY = {
    "own": lambda: [Record(1), Record, Record().raised, Colour.RED, scheduled, local_class()(1, 1), Net()],
    "containers": lambda: [
        *(collections.Counter("ab"), collections.deque([1], 2), collections.defaultdict(list), range(3), 1j),
        *(types.SimpleNamespace(a={1}, b=frozenset("a")), Path("a"), datetime.datetime.now(), bytearray(2), iter([1])),
    ],
    "arrays": lambda: [np.array(["a"]), np.array([None]), np.ones((2, 2), complex).T, np.uint16(1), np.float32, np.exp],
    "generators": lambda: [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()],
    "tensors": lambda: [torch.eye(2).to_sparse(), nn.Parameter(torch.ones(1)), torch.Size([1]), torch.device("cpu")],
    "modules": lambda: [nn.TransformerEncoderLayer(2, 1, 2, activation="gelu"), nn.LSTM(1, 1), nn.CrossEntropyLoss()],
    "functions": lambda: [torch.tanh, functools.partial(nn.functional.dropout, p=0.1), nn.Tanh().forward, list.append],
    "lambdas": lambda: [lambda x: [np.sqrt(one) for one in x if one in {1, 2}], collections.defaultdict(lambda: 0.0)],
    "schedulers": scheduled,
    "training": lambda: [
        *(torch.utils.data.DataLoader([1, 2], shuffle=True), torch.amp.GradScaler("cpu"), easyfl_ext.Penalty(0.1)),
        *(torch.ones(2).topk(1), np.linalg.norm, np.ma.array([1])),
    ],
    "config": lambda: OmegaConf.create({"a": [1, {"b": "${a}"}]}),
}


@pytest.mark.wide
@pytest.mark.parametrize("kind", ORDINARY)
def test_what_ordinary_classes_keep_passes(kind):
    vet_states([("it", state_with(ORDINARY[kind]()))])


@pytest.mark.slow
def test_torchmetrics_objects_pass():
    import torchmetrics

    vet_states([("it", state_with([torchmetrics.Accuracy("binary"), torchmetrics.MeanMetric()]))])


def touching():
    return Call(Path.touch, MARKER)


def foreign(source):
    """What another's program defines, and this one does not."""
    space = {"__name__": "elsewhere"}
    exec(source, space)
    return space["made"]


def storage_with(content):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return Call(torch.storage._load_from_bytes, file.getvalue())


REFUSED = {
    "a dotted name": touching,
    "a function": lambda: Call(os.mkdir, "marker"),
    "a class": lambda: Call(io.FileIO, "marker", "w"),
    "a function to call later": lambda: functools.partial(os.mkdir, "marker"),
    "a bound method": lambda: MARKER.touch,
    "getattr on an object": lambda: Call(getattr, MARKER, "touch"),
    "getattr on a class": lambda: Call(getattr, Path, "touch"),
    "getattr on a module": lambda: Call(getattr, os, "mkdir"),
    "getattr in a partial": lambda: functools.partial(getattr, MARKER, "touch"),
    "getattr through one of ours": lambda: Call(to_device, getattr, (MARKER, "touch"), "cpu"),
    "a method caller": lambda: operator.methodcaller("touch"),
    "the type of a thing": lambda: Call(type, scheduled),
    "a file as a tensor": lambda: torch.from_file,
    "a pickle within": lambda: Call(pickle.loads, pickle.dumps(touching())),
    "a pickle in a storage": lambda: storage_with(touching()),
    "a pickle as a definition": lambda: Call(pickling.find_class, "a", "b", "C", cloudpickle.dumps(touching())),
    "a class of another program": lambda: foreign("class made:\n def __len__(self): return 12345")(),
    "a lambda of another program": lambda: foreign("made = lambda: open('marker', 'w')"),
    "a module to import": lambda: Call(cloudpickle.cloudpickle.subimport, "this"),
    "a change to a module": lambda: Call(cloudpickle.cloudpickle.subimport, "os", state={"marker": 1}),
    "a resolver": lambda: OmegaConf.create({"a": "${oc.env:HOME}"}),
    "TorchScript": lambda: Call(load_script, b""),
}


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.wide
def test_anything_else_is_refused_by_the_name_of_its_attribute(kind):
    state = state_with(["first", REFUSED[kind]()])
    if kind == "a class of another program":
        gc.collect()  # While the class lives, it is this program's.
    with pytest.raises(ConfigError, match=r"attribute 'kept' of it needs .*--trust"):
        vet_states([("it", state)])
    assert not MARKER.exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(touching(), 2),
        b"\x80\x05cos\nmkdir\n.",
        b"\x80\x05\x8c\x04this\x8c\x01s\x93.",
        b"\x80\x05\x95" + (3).to_bytes(8, "little") + b"C\x04abcd.",
        pickle.dumps([1], 5)[:-1],
    ],
    ids=["protocol 2", "an old opcode", "an import", "across a frame", "cut short"],
)
def test_a_pickle_that_no_run_writes_is_refused(data):
    with pytest.raises(ConfigError, match="--trust"):
        vet_pickle(data)
    assert "this" not in sys.modules


def test_a_stored_definition_never_takes_the_place_of_the_readers_class(monkeypatch):
    monkeypatch.setattr(pickling, "pinned", {})
    data = pickle.dumps(Call(pickling.find_class, "token", "script", "Record", pickle.dumps(touching())), 5)
    vet_pickle(data)
    assert pickle.loads(data) is Record
    # As a worker has it.
    monkeypatch.setattr(pickling, "pinned", pickling.pinned_definitions())
    assert pickle.loads(data) is Record and not MARKER.exists()


def test_a_class_of_a_library_cannot_be_reached_as_a_namesake(monkeypatch):
    monkeypatch.setattr(pickling, "pinned", {})
    data = pickle.dumps(Call(pickling.find_class, "other", "io", "FileIO", pickle.dumps(list, 5)), 5)
    vet_pickle(data)
    assert pickle.loads(data) is list


class NotingClient(BaseClient):
    def post_train(self):
        self.note = touching()


class NotingServer(BaseServer):
    def post_train(self):
        self.note = touching()


class GrowingServer(BaseServer):
    def post_train(self):
        self._model.extra = nn.Identity()
        self._model.extra.note = touching()


@pytest.mark.parametrize(
    ("cls", "named"),
    [
        (NotingClient, "'note' of client"),
        pytest.param(NotingServer, "'note' of the server", marks=pytest.mark.slow),
        pytest.param(GrowingServer, "the global model", marks=pytest.mark.slow),
    ],
)
def test_every_way_into_a_folder_refuses_before_any_work_and_takes_trust(cls, named, capsys):
    register_problem()
    (easyfl_ext.register_client if issubclass(cls, BaseClient) else easyfl_ext.register_server)(cls)
    folder = run({"server.rounds": 1}).run_dir
    MARKER.unlink(missing_ok=True)
    for opening in (
        lambda: evaluate(folder),
        lambda: easyfl_ext.resume(folder, ["server.rounds=2"]),
        lambda: easyfl_ext.open_run(folder).client_model("a"),
    ):
        with pytest.raises(ConfigError, match=f"{named}.* needs pathlib.*Path.touch.*--trust"):
            opening()
    assert main(["evaluate", str(folder)]) == 2
    assert not MARKER.exists() and easyfl_ext.open_run(folder).summary["status"] == "finished"

    assert (
        main(["evaluate", "--trust", str(folder)]) == main(["resume", str(folder), "server.rounds=2", "--trust"]) == 0
    )
    assert MARKER.exists() and len(easyfl_ext.open_run(folder).history) == 2


@pytest.mark.parametrize("files", [["config.yaml"], ["config.yaml", "run.json"]])
def test_a_stored_config_calls_no_resolver(files, monkeypatch):
    register_problem()
    folder = run({"server.rounds": 1}).run_dir
    for file in (folder / name for name in files):
        file.write_text(file.read_text().replace(" rounds: 1", " rounds: ${oc.decode:${oc.env:ROUNDS}}"))
    monkeypatch.setenv("ROUNDS", "2")
    with pytest.raises(ConfigError, match=r"server\.rounds in .* calls a resolver.*--trust"):
        easyfl_ext.resume(folder, ["tracking.log_level=WARNING"])
    assert easyfl_ext.resume(folder, ["tracking.log_level=WARNING"], trust=True).summary["status"] == "finished"


@pytest.mark.parametrize(
    ("key", "value", "is_refused"),
    [
        ("execution.address", "localhost:1", True),
        ("execution.address", "auto", False),
        ("tracking.sink_args.mlflow.uri", "http://localhost:1", True),
        ("tracking.sink_args.mlflow.uri", "sqlite:///runs.db", False),
        ("tracking.sink_args.wandb.settings.x_executable", "program", True),
        ("tracking.sink_args.wandb.settings.quiet", True, False),
        ("tracking.sink_args.unused.uri", "http://localhost:1", False),
    ],
)
def test_an_address_in_a_stored_config_must_be_given_again(key, value, is_refused):
    conf = as_tree(
        easyfl_ext.load_config({"execution.backend": "ray", "tracking.sinks": ["mlflow", "wandb"], key: value})
    )
    refuse_addresses(conf, {key: value}, MARKER)
    with pytest.raises(ConfigError, match=key) if is_refused else nullcontext():
        refuse_addresses(conf, {}, MARKER)


def test_a_resume_calls_no_server_that_only_the_folder_names():
    called = []

    @easyfl_ext.register_tracker("noting")
    class Noting(easyfl_ext.Tracker):
        def __init__(self, uri):
            called.append(uri)

    register_problem()
    address = {"tracking.sink_args.noting.uri": "mock://localhost"}
    folder = run({"server.rounds": 1, "tracking.sinks": ["noting"], **address}).run_dir
    called.clear()
    with pytest.raises(ConfigError, match=r"sink_args\.noting\.uri.*--trust"):
        easyfl_ext.resume(folder, ["server.rounds=2"])
    assert not called and evaluate(folder) and not called
    assert len(easyfl_ext.resume(folder, {"server.rounds": 2, **address}).history) == 2
    assert len(easyfl_ext.resume(folder, ["server.rounds=3"], trust=True).history) == 3


SCRIPT = """
import dataclasses, sys, torch, easyfl_ext

@dataclasses.dataclass
class Memory:
    turns: int = 0

@easyfl_ext.register_client
class Keeping(easyfl_ext.BaseClient):
    def post_train(self):
        class Step:
            def size(self):
                return 0.01
        self.memory, self.step = getattr(self, "memory", Memory()), getattr(self, "step", Step())
        self.grow = getattr(self, "grow", lambda turns: torch.tensor(turns + 1).item())
        self.memory.turns = self.grow(self.memory.turns)
        self.model.head.bias.data += self.step.size() * self.memory.turns

if __name__ == "__main__":
    conf = {"model": "mlp", "data.num_of_clients": 2, "data.samples_per_client": 4, "device": "cpu"}
    for rounds in (1, 3):
        easyfl_ext.run({**conf, "execution.threads": 1, "server.rounds": rounds, "task_id": f"of{rounds}"})
"""


@pytest.mark.slow
def test_a_scripts_classes_and_lambdas_resume_in_another_program_and_its_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    Path("study.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "study.py"], check=True, timeout=300)
    words = "resume --import study.py runs/of1 server.rounds=3 execution.backend=process execution.workers=1"
    subprocess.run([sys.executable, "-m", "easyfl_ext", *words.split()], check=True, timeout=300)
    assert_identical(easyfl_ext.load_model("runs/of1"), easyfl_ext.load_model("runs/of3"))

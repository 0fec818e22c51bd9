"""Runs of edited code, or of changed data, are run again and kept apart. Ordinary programs are not."""

import argparse
import functools
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.nn import functional
from torch.utils.data import TensorDataset

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, registry
from easyfl_ext.config.resolve import resolve
from easyfl_ext.planning.code_digest import digest_of
from easyfl_ext.planning.own_code import code_of
from tests.support import BASE, REPOSITORY, Net, client_data, register_problem, run

ONE_ROUND = {**BASE, "server.rounds": 1}
NOTEBOOK = """
import dataclasses, functools, logging, torch
SCALE, TABLE, SEED, logger = 2, {"rate": 0.5}, 0, logging.getLogger("mine")

@dataclasses.dataclass
class Options:
    width: int = 3

@functools.lru_cache
def helper(x, power=2):
    return x**power + 10 if x in {"p", "q", "r"} else SEED

class Parent:
    limit = 7

class Mine(Parent):
    weights, options = torch.tensor([1.0, 4.0]), Options(5)

    @torch.no_grad()
    def step(self, x):
        "One step."
        logger.info("a step")
        return [helper(x) * SCALE * TABLE["rate"] - 1 for _ in x]

    @property
    def size(self):
        return 11

    @staticmethod
    def other():
        return 12
"""


def defined(source, file="cell"):
    space = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), space)
    return space["Mine"]


def last_rows(*keys, **options):
    rows = easyfl_ext.report("runs", figures=False, **options).rows
    return [tuple(row.get(key) for key in (*keys, "seeds")) for row in rows if row["round"] == "last"]


def scaling(factor):
    class Mine(BaseClient):
        def compute_loss(self, batch):
            return super().compute_loss(batch) * factor

    return Mine


def test_every_edit_changes_the_digest():
    edits = [
        *[("= 2,", "= 3,"), ("0.5", "0.6"), ("power=2", "power=3"), ("+ 10", "- 10"), ('"q"', '"s"'), ("= 7", "= 8")],
        *[("4.0", "5.0"), ("Options(5)", "Options(6)"), ("- 1 ", "- 2 "), ("11", "13"), ("12", "13")],
    ]
    sources = [NOTEBOOK, *(NOTEBOOK.replace(*edit) for edit in edits)]
    assert len({digest_of(defined(source)) for source in sources}) == len(sources)


def test_comments_the_place_the_seed_and_a_journey_to_a_worker_do_not():
    other = "\n\n" + NOTEBOOK.replace("One step.", "A step.").replace("= 7", "= 7  # why").replace("}, 0,", "}, 1,")
    expected = digest_of(defined(NOTEBOOK))
    assert digest_of(defined(other, "/elsewhere/script.py")) == expected
    assert digest_of(cloudpickle.loads(cloudpickle.dumps(scaling(2)))) == digest_of(scaling(2)) != digest_of(scaling(3))
    assert digest_of(Net()) == digest_of(Net()) != digest_of(Net(dropout=0.1)) != digest_of(Net(dropout=0.2))


def test_only_the_arguments_that_the_code_names_count():
    def reading(**given):
        arguments, logger = argparse.Namespace(**given), logging.getLogger(given["out"])
        return digest_of(lambda: logger.info(arguments.mu))

    assert reading(mu=1, out="a") == reading(mu=1, out="b") != reading(mu=2, out="a")


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    Path("script.py").write_text(f"{NOTEBOOK}\nimport easyfl_ext.planning.code_digest as d\nprint(d.digest_of(Mine))")
    environment = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": str(REPOSITORY)}
    printed = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=environment, check=True)
    assert printed.stdout.strip() == digest_of(defined(NOTEBOOK))


def test_nothing_built_in_is_recorded():
    for key, entries in [
        *[("algorithm", registry.algorithms), ("model", registry.models), ("data.dataset", registry.datasets)],
        *[("server.aggregation_strategy", registry.aggregations), ("attack.type", registry.attacks)],
        ("compression.upload", registry.codecs),
    ]:
        conf = resolve({"attack.type": "none", "client.tasks": ["normal", "regression"]})[0]
        for name, entry in entries.named.items():
            parts = [getattr(entry, part, None) for part in ("client", "server", "combine")]
            if all(map(registry.is_built_in, filter(None, [entry, *parts]))) and "register_dataset" not in repr(entry):
                OmegaConf.update(conf, key, name)
                assert code_of(conf) == {}, name


def register_version(kind, factor):
    """Registers code of one name in which only `factor` differs, and gives the keys that use it."""
    if kind == "task":
        loss = functools.partial(functional.cross_entropy, label_smoothing=factor / 10)
        easyfl_ext.register_task("edited", loss)
        return {"client.tasks": ["edited"]}
    if kind == "rule":
        easyfl_ext.register_aggregation("edited", lambda updates: updates.mean() * factor)
        return {"server.aggregation_strategy": "edited"}
    if kind == "codec":
        easyfl_ext.register_codec("edited", type("Mine", (), {"encode": None, "decode": lambda *_: factor}))
        return {"compression.upload": "edited"}
    if kind == "attack":
        easyfl_ext.register_attack("edited", type("Mine", (easyfl_ext.Attack,), {"factor": factor}))
        return {"attack.type": "edited"}
    if kind == "client":
        easyfl_ext.register_client(scaling(factor), name="edited")
        return {"algorithm": "fedprox", "client.mixins": ["edited"]}
    if kind == "server":
        easyfl_ext.register_server(type("Mine", (easyfl_ext.BaseServer,), {"factor": factor}))
    elif kind == "model":
        easyfl_ext.register_model(lambda: Net(dropout=factor / 10))
    else:
        easyfl_ext.register_dataset(client_data(), collate_fn=eval(f"lambda samples: samples[:{factor}]"))
    return {}


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["client", "server", "model", "data", "task", "rule", "attack", "codec"])
def test_each_kind_of_code_has_its_digest(kind):
    first, again, edited = (code_of(resolve(register_version(kind, factor))[0]) for factor in (1, 1, 2))
    assert list(first) == [kind] and first == again != edited


def test_a_sweep_runs_edited_code_again_and_the_report_keeps_the_versions_apart():
    register_problem()
    statuses = []
    for factor, seeds in [(0, [0]), (2, [0]), (0, [0, 1])]:
        easyfl_ext.register_client(scaling(factor))
        statuses += [one.status for one in easyfl_ext.sweep(ONE_ROUND, {"seed": seeds}, jobs=1).runs]
    assert statuses == ["finished", "finished", "skipped", "finished"]
    assert last_rows("client class", "client code") == [("Mine", 1, 2), ("Mine", 2, 1)]
    assert last_rows("client code", pool="client code") == [(None, 2)]
    with pytest.raises(ConfigError, match="Did you mean 'client code'"):
        last_rows(pool="clientcode")


def test_what_a_run_changes_in_its_own_variables_is_no_edit_but_what_the_user_changes_is():
    losses, settings = [], {"factor": 1}

    @easyfl_ext.register_client
    class Mine(BaseClient):
        def compute_loss(self, batch):
            losses.append(len(losses))
            return super().compute_loss(batch) * settings["factor"]

    register_problem()
    run(ONE_ROUND, seed=5)
    for _ in range(2):
        again = easyfl_ext.sweep(ONE_ROUND, {"seed": [0, 1]}, jobs=1)
    assert losses and [one.status for one in again.runs] == ["skipped"] * 2 and last_rows() == [(3,)]
    settings["factor"] = 2
    run(ONE_ROUND, seed=6)
    assert last_rows() == [(3,), (1,)]


def test_a_resume_with_edited_code_goes_on_and_says_so():
    register_problem()
    easyfl_ext.register_client(scaling(1))
    run({"server.rounds": 2}, seed=1)
    folder = run(ONE_ROUND).run_dir
    easyfl_ext.register_client(scaling(2))
    easyfl_ext.resume(folder, ["server.rounds=2"])
    assert [edit["round"] for edit in json.loads((folder / "run.json").read_text())["code_edits"]] == [1]
    assert last_rows("client code") == [(1, 1), ("1+2", 1)]


def test_a_sweep_refuses_an_edit_to_a_task_that_only_the_data_names():
    x = torch.randn(8, 4)
    easyfl_ext.register_dataset({"a": {"x": x, "y": {"height": x[:, :1], "width": x[:, 1:2]}}})
    easyfl_ext.register_task("height", functional.mse_loss, kind="regression")
    assert not easyfl_ext.sweep(ONE_ROUND, {}, jobs=1).failed
    easyfl_ext.register_task("height", functional.l1_loss, kind="regression")
    with pytest.raises(ConfigError, match=r"other code for its task.*task_id"):
        easyfl_ext.sweep(ONE_ROUND, {}, jobs=1)


def test_a_run_without_a_digest_is_not_averaged_with_one_that_has_it():
    register_problem()
    easyfl_ext.register_client(scaling(1))
    run(ONE_ROUND)
    file = run(ONE_ROUND, seed=1).run_dir / "run.json"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "code"}))
    assert last_rows("client code") == [(1, 1), ("unrecorded", 1)]


def test_data_that_follows_the_seed_is_averaged_until_its_file_changes():
    left_behind = {}

    def build(conf):
        left_behind["seed"] = conf.seed
        return client_data(seed=conf.seed), torch.load("test.pt")

    register_problem()
    easyfl_ext.register_dataset(build)
    for seed, source in enumerate([0, 0, 1]):
        torch.save(client_data(seed=source), "test.pt")
        run(ONE_ROUND, seed=seed)
        assert left_behind == {"seed": seed}
    assert sorted(seeds for _, seeds in last_rows("data version")) == [1, 2]


def hooked():
    layer = torch.nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, given, output: output * 2)
    return layer


@pytest.mark.parametrize(
    "build", [hooked, lambda: torch.nn.LazyLinear(3), lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(3, 3))]
)
def test_a_model_that_is_built_again_for_each_seed_has_one_digest(build):
    assert digest_of(build()) == digest_of(build()) != digest_of(torch.nn.Linear(3, 3))


@pytest.mark.parametrize(
    "holding",
    [
        lambda value: torch.nn.CrossEntropyLoss(torch.tensor([1.0, value])),
        lambda value: torch.tensor(value, dtype=torch.bfloat16),
        lambda value: torch.tensor([[0, 1], [value, 1]])[:, 0],
        lambda value: np.array(["a", str(value)]),
        lambda value: {"seed_share": value},
        lambda value: {"set_seed": scaling(value)},
    ],
)
def test_values_count_but_for_a_seeds(holding):
    first, again, other = ({"held": holding(value), "random_seed": seed} for seed, value in enumerate([2, 2, 3]))
    assert digest_of(first) == digest_of(again) != digest_of(other)


@pytest.mark.parametrize("message", ["changes in place", "FileExistsError"])
def test_a_data_function_that_cannot_be_called_again_needs_a_digest(message):
    x, y = client_data()["a"].values()

    def build(conf):
        x.add_(torch.randn_like(x))
        Path(f"split{conf.seed}").mkdir(exist_ok=message != "FileExistsError")
        return easyfl_ext.DataBundle({"a": TensorDataset(x, y)}, None, digest=digest)

    digest = ""
    register_problem()
    easyfl_ext.register_dataset(build)
    with pytest.raises(easyfl_ext.DataError, match=f"{message}.*digest"):
        run(ONE_ROUND, seed=1)
    digest = "v1"
    assert run(ONE_ROUND, seed=2).summary["status"] == "finished"

"""A run folder keeps secrets, is never written to by another run, and hands out no untrained weights."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError, StorageError, Tracker
from easyfl_ext.coordinator.scoreboard import Scoreboard
from easyfl_ext.storage.secrets import without_secrets
from tests.support import register_problem, run

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def problem():
    register_problem()


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@given(st.text("abc:/@#?%!", max_size=8).map("hunter{}2".format))
def test_no_password_survives_in_any_address(password):
    addresses = [f"ray://me:{password}@host:1", f"me:{password}@host:1", f"https://host/x?a=1&api_key={password}"]
    shown = without_secrets({"execution": {"address": addresses}, "tracking.sink_args.own.pin": password})
    assert "hunter" not in str(shown)
    assert shown["execution"]["address"][0] == "ray://***@host:1"


def test_what_is_no_secret_stays():
    config = {"data": {"root": "/home/a@b/c", "url": "https://host/model@v2"}, "seed": 3, "to": "a@b.org"}
    config["tracking"] = {"sink_args": {"wandb": {"mode": "offline", "settings": {"quiet": True}}}}
    assert without_secrets(config) == config


def test_secrets_are_for_the_owner_alone_and_a_resume_finds_them(caplog):
    given = []

    @easyfl_ext.register_tracker("remote")
    class Remote(Tracker):
        def __init__(self, uri, pin):
            given.append((uri, pin))

        def start(self, run):
            raise OSError(f"{given[-1]} hunter2 {run.config}")

    secrets = {"uri": "db://me:hunter2@localhost/x", "pin": 73914628}
    settings = {"tracking.sinks": ["tensorboard", "remote"], "tracking.sink_args.remote": secrets, "server.rounds": 1}
    settings |= {"privacy": {"epsilon": None, "clip_norm": 1, "noise_seed": 91827364}}
    folder = run(settings | {"execution.address": ""}).run_dir
    config = folder / "config.yaml"
    with pytest.raises(ConfigError, match=r"sink_args\.remote\.uri is hidden"):
        easyfl_ext.run(config)
    config.write_text(config.read_text().replace("rounds: 1", "rounds: 2"))
    assert easyfl_ext.resume(folder, trust=True).summary["rounds"] == 2

    assert set(given) == {tuple(secrets.values())} and "The tracker 'remote' failed" in caplog.text
    words = (b"hunter2", b"73914628", b"91827364")
    assert [name for name, text in contents(folder).items() if any(word in text for word in words)] == [
        Path("checkpoints/run.json")
    ]
    assert (folder / "checkpoints/run.json").stat().st_mode & 0o077 == 0


@pytest.mark.wide
@pytest.mark.parametrize("stage", ["pre_train", "post_train", "save_model"])
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: os.rename(path, "runs/old")], ids=["deleted", "moved"])
def test_a_run_whose_folder_is_replaced_stops_and_touches_nothing(stage, remove, caplog):
    settings = {"algorithm": "fedper", "server.rounds": 2, "checkpoint.every": 1, "execution.state_memory_mb": 0}
    other = contents(run(settings, task_id="other", seed=1).run_dir)

    def replace_folder(server):
        if server._current_round == 1:
            remove("runs/mine")
            os.rename("runs/other", "runs/mine")

    easyfl_ext.register_server(type("Replaced", (BaseServer,), {stage: replace_folder}))
    with pytest.raises(StorageError, match="deleted or moved"):
        run(settings, task_id="mine")
    assert contents("runs/mine") == other and "To go on" not in caplog.text


def test_without_validation_data_there_is_no_best_round_and_none_is_stopped_at():
    result = run()
    assert result.summary["best"] is None and "best" not in result.describe() and "test/loss" in result.describe()
    with pytest.raises(ConfigError, match=r"stop\.metric"):
        run({"stop.target": 50})

    old = {"round": 0, "split": "test", "metric": "test/loss", "value": 1.0, "metrics": {}}
    (result.run_dir / "summary.json").write_text(json.dumps(result.summary | {"best": old}))
    assert easyfl_ext.open_run(result.run_dir).summary["best"] is None and Scoreboard(best=old).best is None


def test_a_round_of_some_clients_does_not_compete_with_one_of_all():
    board = Scoreboard()
    for number, (tag, value) in enumerate([("/subset", 90), ("", 50), ("", 60), ("/subset", 99), ("", 55)]):
        board.record({"round": number, f"val/personal{tag}/accuracy": value})
    assert board.best["round"] == 2


@pytest.mark.parametrize("is_noted", [True, False], ids=["noted", "earlier release"])
def test_untrained_weights_are_refused_and_shared_ones_work(is_noted):
    local, fedper = (run({"server.rounds": 1}, algorithm=name) for name in ("local", "fedper"))
    for result in () if is_noted else (local, fedper):
        del result.summary["kept_by_clients"]
        (result.run_dir / "summary.json").write_text(json.dumps(result.summary))
    for take in (lambda: local.model, lambda: easyfl_ext.load_model(local.run_dir)):
        with pytest.raises(ConfigError, match="client_model"):
            take()

    own = fedper.client_model("a")
    for model in (fedper.model, easyfl_ext.load_model(fedper.run_dir)):
        assert torch.equal(model.encoder(X), own.encoder(X))
        for call in (model, model.head):
            with pytest.raises(ConfigError, match="client_model"):
                call(X)
        model.head.load_state_dict(own.head.state_dict())
        assert torch.equal(model(X), own(X))


def test_a_client_that_never_trained_has_no_personal_model():
    settings = {"server.rounds": 1, "server.clients_per_round": 1, "server.random_selection": False}
    fedper, ditto = (run(settings, algorithm=name) for name in ("fedper", "ditto"))
    assert not torch.equal(fedper.client_model("a").head.weight, fedper.model.head.weight)
    with pytest.raises(ConfigError, match="'b' never trained"):
        fedper.client_model("b")
    assert torch.equal(ditto.client_model("b")(X), ditto.model(X))

"""Faults of clients and of their isolation, inline and on worker processes."""

import importlib
import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ClientError, FederatedTensorDataset, StateError, TrainingError
from tests.support import (
    SIZES,
    assert_identical,
    assert_same_run,
    client_data,
    differ,
    register_problem,
    run,
    seeded_model,
)

PROCESS = {"execution.backend": "process", "execution.workers": 1}
AWKWARD_IDS = ["../x", "a/b", "007", "7", "<b>", "=1+1", "Zoë", "ZOË", "${x}"]


@pytest.fixture(params=[{}, pytest.param(PROCESS, marks=pytest.mark.slow)], ids=["inline", "process"])
def backend(request):
    return request.param


def test_a_non_finite_upload_is_dropped_with_its_state(backend, caplog):
    class Unlucky(BaseClient):
        turns = 0

        def post_train(self):
            self.turns += 1
            if self.cid == "d":
                self.model.head.weight.data[0, 0] = torch.nan

    class Asking(BaseServer):
        def post_train(self):
            self.summary["turns"] = [client.turns for client in self._clients]

    register_problem(sizes={cid: size for cid, size in SIZES.items() if cid != "d"})
    without = run({"server.clients_per_round": 3})
    register_problem()
    easyfl_ext.register_client(Unlucky)
    easyfl_ext.register_server(Asking)
    result = run(backend)

    assert_identical(result, without)
    assert result.summary["turns"] == [3, 3, 3, 0]
    assert "Client 'd' returned NaN" in caplog.text


class Fragile(BaseClient):
    def post_train(self):
        if self.cid == "b" and self.conf.round_id == 2 and Path("broken").exists():
            raise KeyError("my own mistake")


@pytest.mark.parametrize("batched", [False, True])
def test_a_hook_that_raises_is_named_and_the_checkpoint_stays_usable(backend, batched):
    register_problem()
    easyfl_ext.register_client(Fragile)
    settings = {"checkpoint.every": 1, "execution.batched": batched}
    unbroken = run(settings)
    Path("broken").touch()

    with pytest.raises(ClientError, match=r"Client 'b' failed in round 2, stage post_train: KeyError") as caught:
        run({**backend, **settings}, task_id="x")

    assert 'raise KeyError("my own mistake")' in str(caught.value)
    assert json.loads(Path("runs/x/summary.json").read_text())["status"] == "failed"
    Path("broken").unlink()
    assert_same_run(easyfl_ext.resume("runs/x", ["execution.backend=inline"]), unbroken)


def test_a_servers_hook_that_raises_is_named():
    class Broken(BaseServer):
        def post_test(self):
            return 1 / 0

    register_problem()
    easyfl_ext.register_server(Broken)
    with pytest.raises(TrainingError, match=r"(?s)server failed in round 0, stage post_test.*return 1 / 0"):
        run()


def test_a_plug_in_that_is_named_after_the_package_keeps_its_traceback():
    source = "def post_train(self):\n    first()\ndef first(): second()\ndef second(): third()\ndef third(): 1 / 0"
    hooks = {}
    exec(compile(source, f"{Path(easyfl_ext.__file__).parent}_mine/hooks.py", "exec"), hooks)
    register_problem()
    easyfl_ext.register_client(type("Mine", (BaseClient,), {"post_train": hooks["post_train"]}))
    with pytest.raises(ClientError, match="line 2, in post_train"):
        run()


def test_a_run_with_a_time_limit_gives_personal_models_in_any_thread():
    register_problem()
    result = run({"server.rounds": 1, "server.turn_timeout": 60}, algorithm="fedper")
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(result.client_model, "a").result(), result.client_model("a"))


def test_errors_and_slow_turns_can_be_skipped(backend, caplog):
    class Troubled(BaseClient):
        def post_train(self):
            if self.cid == "c":
                raise RuntimeError("no power")
            while self.cid == "d":
                try:
                    time.sleep(1)
                except Exception:
                    continue

    register_problem(sizes={"a": 7, "b": 12})
    without = run({"server.rounds": 1, "server.clients_per_round": 2})
    register_problem()
    easyfl_ext.register_client(Troubled)
    settings = {"server.rounds": 1, "server.turn_timeout": 3, "server.on_client_error": "skip"}

    assert_identical(run({**backend, **settings}), without)
    assert "Client 'c' failed in round 0" in caplog.text
    assert "ran past server.turn_timeout" in caplog.text


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "written.py").write_text
    sys.modules.pop("written", None)


def test_the_time_limit_waits_for_an_import_and_then_starts_again(write_module, caplog):
    class Importing(BaseClient):
        def pre_train(self):
            importlib.import_module("written")
            while self.cid == "a":
                time.sleep(1)

    write_module("import time\ntime.sleep(2.5)\nis_whole = True")
    register_problem(sizes={"a": 7, "b": 12})
    easyfl_ext.register_client(Importing)
    run({"server.rounds": 1, "server.clients_per_round": 2, "server.turn_timeout": 2, "server.on_client_error": "skip"})

    assert sys.modules["written"].is_whole
    assert "Client 'a' failed in round 0, stage pre_train: the turn ran past" in caplog.text
    assert "Client 'b'" not in caplog.text


def test_the_time_limit_holds_in_a_run_that_an_import_starts(write_module):
    class Slow(BaseClient):
        def pre_train(self):
            time.sleep(5)

    write_module("from tests.support import run\nrun({'server.rounds': 1, 'server.turn_timeout': 0.2})")
    register_problem()
    easyfl_ext.register_client(Slow)
    with pytest.raises(ClientError, match=r"ran past server\.turn_timeout"):
        importlib.import_module("written")


def test_a_round_in_which_every_client_fails_stops_the_run():
    class Broken(BaseClient):
        def pre_train(self):
            raise RuntimeError("always")

    register_problem()
    easyfl_ext.register_client(Broken)
    with pytest.raises(TrainingError, match="Every client of round 0 failed"):
        run({"server.on_client_error": "skip"})


def test_changes_in_place_reach_no_other_client_or_round(backend):
    class Vandal(BaseClient):
        def post_upload(self):
            for x, y in self.train_loader:
                x.zero_(), y.zero_()
            self.received["note"].zero_()
            self.conf.optimizer.lr, self.conf.batch_size = 9.0, 1
            self.model.head.weight.data.zero_()
            self.model.head.requires_grad_(False)
            self.model.encoder[1] = torch.nn.ReLU()

        def pre_train(self):
            assert self.received["note"] == 1

    class Noting(BaseServer):
        def pre_run(self):
            self.broadcast["note"] = torch.ones(())

    model, data = register_problem()
    untouched = run()
    easyfl_ext.register_client(Vandal)
    easyfl_ext.register_server(Noting)

    assert_identical(run(backend), untouched)
    assert_identical(model, seeded_model())
    torch.testing.assert_close(data, client_data())


class Keeper(BaseClient):
    """Keeps an optimiser, its scheduler and a counter from turn to turn."""

    def __init__(self, *args):
        super().__init__(*args)
        self.optimizer, self.turns = None, 0

    def decompression(self):
        import copy

        self.model = copy.deepcopy(self.compressed_model) if self.turns % 2 else self.compressed_model

    def load_optimizer(self, conf):
        if self.optimizer is None:
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        return self.optimizer

    def post_train(self):
        self.scheduler.step()
        self.turns += 1
        self.track("turns", self.turns)


def test_a_kept_optimiser_scheduler_and_counter_carry_on(backend):
    model, data = register_problem(sizes={"only": 9})
    easyfl_ext.register_client(Keeper)
    result = run({**backend, "client.batch_size": 16, "server.rounds": 4, "server.clients_per_round": 1})

    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        functional.cross_entropy(model(data["only"]["x"]), data["only"]["y"]).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())
    assert [(row["turns"], row["lr"]) for row in result.history] == [(1, 0.05), (2, 0.025), (3, 0.0125), (4, 0.00625)]


def test_what_cannot_be_saved_is_named_unless_transient():
    class Locked(BaseClient):
        def pre_train(self):
            self.fine, self.guard = [1], threading.Lock()

    register_problem()
    easyfl_ext.register_client(Locked)
    with pytest.raises(StateError, match=r"'guard' of client 'a' cannot be saved.*transient"):
        run({"server.on_client_error": "skip"})
    Locked.transient = ("guard",)
    assert run().summary["status"] == "finished"


def test_awkward_ids_stay_distinct_text(backend, tmp_path):
    data = client_data(dict.fromkeys(AWKWARD_IDS, 6))
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(data), FederatedTensorDataset(data))
    settings = {"server.clients_per_round": len(data), "execution.state_memory_mb": 0, "server.rounds": 1}

    stored = easyfl_ext.open_run(run({**backend, **settings}, algorithm="local", task_id="x").run_dir)

    assert list(json.loads((stored.run_dir / "clients.json").read_text())["personal"]) == AWKWARD_IDS
    assert len({tuple(stored.client_model(cid).head.bias.tolist()) for cid in AWKWARD_IDS}) == len(AWKWARD_IDS)
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "runs")) == (["runs"], ["x"])


def test_evaluation_is_over_samples_with_dropout_off_and_statistics_at_rest(backend):
    register_problem(seeded_model(norm=True, dropout=0.5))
    result = run({**backend, "server.batch_size": 3})

    test = client_data(dict.fromkeys(SIZES, 5), seed=1).values()
    x, y = (torch.cat([own[key] for own in test]) for key in "xy")
    scores = result.model(x).detach()
    expected = {
        "test/loss": float(functional.cross_entropy(scores, y)),
        "test/accuracy": float((scores.argmax(1) == y).float().mean() * 100),
    }
    assert result.metrics == pytest.approx(expected, rel=1e-5)
    by_clients = run({"test_mode": "test_in_client", "client.test_batch_size": 2, "client.local_test": True})
    assert {tag: by_clients.metrics[tag] for tag in expected} == pytest.approx(expected, rel=1e-5)
    assert "local/accuracy" in by_clients.history[0]
    assert_identical(by_clients, result)
    assert_identical(run({"server.test_every": 50}), result)
    assert differ(run(seed=1), result)


def test_what_a_client_logs_is_logged_once_in_selection_order(backend, caplog):
    class Talking(BaseClient):
        def post_train(self):
            logging.getLogger("mine").info("hello from %s", self.cid)

    register_problem()
    easyfl_ext.register_client(Talking)
    result = run({**backend, "server.rounds": 1})
    assert [line for line in caplog.messages if "hello" in line] == [f"hello from {cid}" for cid in SIZES]
    assert (result.run_dir / "run.log").read_text().count("hello from a") == 1


@pytest.mark.slow
def test_averaging_faults_end_the_same_on_workers(caplog):
    """BatchNorm under a correction, a lone last sample, an empty client, tied, frozen and unused parameters."""
    model = seeded_model(norm=True).double()
    model.twin, model.unused = model.head, torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    model.encoder[0].bias.requires_grad_(False)
    register_problem(model, sizes={"a": 9, "b": 20, "empty": 0})
    settings = {"algorithm": "feddyn", "client.optimizer.weight_decay": 0.1, "server.clients_per_round": 5}

    result = run({**settings, **PROCESS})

    assert caplog.text.count("joins the batch before") == 1
    assert_same_run(result, run(settings))
    assert result.model.twin.weight is result.model.head.weight
    assert torch.equal(result.model.encoder[0].bias, model.encoder[0].bias)
    assert (result.model.encoder[1].running_var > 0).all()

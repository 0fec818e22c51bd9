"""Resuming: what it repeats exactly, what it allows, and what it refuses."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

import easyfl_ext
from benchmarks import kills
from easyfl_ext import BaseServer, ConfigError, DataError, FederatedTensorDataset, StateError, StorageError
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.storage.run_folder import RunFolder
from tests.support import Net, assert_identical, assert_same_run, client_data, register_problem, run, seeded_model

SETTINGS = {"algorithm": "feddyn", "server.rounds": 6, "server.clients_per_round": 2, "checkpoint.every": 2}


def interrupted(conf, after_rounds):
    """Start a run, and press Ctrl-C once it has logged that many rounds."""
    add_round = Outputs.add_round

    def stopping(self, row, is_last):
        add_round(self, row, is_last)
        if row["round"] + 1 == after_rounds:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Outputs, "add_round", stopping)
        conf()


def broken_run(after_rounds=5, settings=SETTINGS):
    interrupted(lambda: run(settings, task_id="x"), after_rounds)
    return Path("runs/x")


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("case", "after_rounds"),
    [("scaffold", 1), ("stateful", 3), *(pytest.param("mas", n, marks=pytest.mark.slow) for n in (3, 5))],
)
def test_a_stopped_run_ends_as_an_unbroken_one(case, after_rounds, tmp_path, caplog):
    kills.cases()
    easyfl_ext.run(kills.config(case, tmp_path / "whole"))
    conf = kills.config(case, tmp_path / "x", {"tracking.log_level": "INFO"})
    interrupted(lambda: easyfl_ext.run(conf), after_rounds)
    assert f"easyfl-ext resume {tmp_path / 'x'}" in caplog.text
    assert json.loads(Path("x/summary.json").read_text())["status"] == "interrupted"

    easyfl_ext.resume(shutil.move("x", "moved"))

    assert f"Resuming from round {after_rounds // 2 * 2}." in caplog.text
    assert kills.fingerprint(Path("moved")) == kills.fingerprint(Path("whole"))


def test_a_users_server_resumes_with_its_objects_its_config_and_its_architecture():
    class Growing(BaseServer):
        def pre_train(self):
            self.conf.client.optimizer.lr *= 0.9
            self.last_cohort = list(self.selected_clients)
            if self._current_round == 1:
                self.set_model(torch.nn.Sequential(self._model, torch.nn.Linear(3, 3)))
                self.optimizer = torch.optim.Adam(self._model.parameters(), 0.01)

        def selection(self, clients, count):
            return [client for client in clients if client not in self.last_cohort][:count]

        def apply_update(self, mean, extras):
            if self._current_round > 0:
                for name, parameter in self._model.named_parameters():
                    parameter.grad = parameter - mean[name]
                self.optimizer.step()

    register_problem()
    easyfl_ext.register_server(Growing)
    settings = {**SETTINGS, "algorithm": "fedavg"}
    assert_same_run(easyfl_ext.resume(broken_run(3, settings)), run(settings))


def test_resuming_a_finished_run_changes_nothing():
    register_problem()
    finished = run(SETTINGS)
    before = contents(finished.run_dir)
    assert_same_run(easyfl_ext.resume(finished.run_dir), finished)
    assert_same_run(easyfl_ext.resume(finished.run_dir, ["execution.backend=process"]), finished)
    assert contents(finished.run_dir) == before


def test_a_finished_run_can_be_extended():
    register_problem()
    short = run({**SETTINGS, "server.rounds": 3})
    assert_same_run(easyfl_ext.resume(short.run_dir, ["server.rounds=6"]), run(SETTINGS))
    with pytest.raises(ConfigError, match="has done 6 rounds"):
        easyfl_ext.resume(short.run_dir, ["server.rounds=4"])


def test_extending_stretches_a_poly_schedule_and_leaves_the_phases_of_mas(tmp_path):
    short = easyfl_ext.run(kills.config("mas", tmp_path / "x", {"mas.merge_rounds": None, "server.rounds": 3}))
    longer = easyfl_ext.resume(short.run_dir, {"server": {"rounds": 8}})
    assert longer.history[3]["lr"] == pytest.approx(0.1 * (1 - 3 / 8) ** 0.9)
    assert [longer.summary[key] for key in ("groups", "affinity")] == [
        short.summary[key] for key in ("groups", "affinity")
    ]


@pytest.mark.parametrize("change", ["model=mlp", "algorithm=fedavg", "data.alpha=2", "seed=1", "feddyn.alpha=1"])
@pytest.mark.wide
def test_a_change_that_would_corrupt_the_run_is_refused(change):
    register_problem()
    folder = broken_run()
    before = contents(folder)
    with pytest.raises(ConfigError, match=f"{change.partition('=')[0]} cannot change on resume"):
        easyfl_ext.resume(folder, [change])
    assert contents(folder) == before


def test_other_data_or_classes_are_refused():
    class Wider(Net):
        pass

    kills.cases()
    register_problem()
    easyfl_ext.register_client(kills.StatefulClient)
    folder = broken_run(settings={**SETTINGS, "algorithm": "fedavg"})

    register_problem(seeded_model(Wider))
    with pytest.raises(ConfigError, match="the model Net"):
        easyfl_ext.resume(folder)
    register_problem(seeded_model(norm=True))
    with pytest.raises(ConfigError, match="not the one that the run stored"):
        easyfl_ext.resume(folder)
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data(seed=5)), FederatedTensorDataset(client_data()))
    with pytest.raises(DataError, match="not what the run was started on"):
        easyfl_ext.resume(folder)
    easyfl_ext.reset()
    register_problem()
    with pytest.raises(ConfigError, match=r"client StatefulClient.*--import"):
        easyfl_ext.resume(folder)


def test_pickles_are_not_read_without_the_users_classes(tmp_path):
    kills.cases()
    folder = easyfl_ext.run(kills.config("stateful", tmp_path / "x")).run_dir
    # A folder that claims to be a built-in algorithm's.
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("stateful", "fedavg"))
    manifest = json.loads((folder / "run.json").read_text())
    configs = [*manifest["configs"], (folder / "config.yaml").read_text()]
    (folder / "run.json").write_text(json.dumps({**manifest, "own_classes": {}, "configs": configs}))
    with pytest.raises(StateError, match="read only when that class is registered"):
        easyfl_ext.resume(folder, ["server.rounds=9"])


@pytest.mark.parametrize("damage", ["cut", "flip", "state"])
@pytest.mark.wide
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(damage, caplog):
    register_problem()
    folder = broken_run()
    pattern = "clients/*" if damage == "state" else "*.ckpt"
    victim = max((folder / "checkpoints").glob(pattern), key=lambda path: path.stat().st_mtime_ns)
    content = victim.read_bytes()
    victim.write_bytes(content[:-9] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1]))

    resumed = easyfl_ext.resume(folder)

    assert "round-00000004.ckpt is damaged" in caplog.text
    assert "Resuming from round 2." in caplog.text
    assert_same_run(resumed, run(SETTINGS))


def test_a_full_disk_is_named_and_the_checkpoint_before_resumes(monkeypatch):
    register_problem()
    fsync = os.fsync

    def full(descriptor):
        if list(Path("runs/x/checkpoints").glob("round-00000004*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"No space left.*Free some space"):
        patch.setattr(os, "fsync", full)
        run(SETTINGS, task_id="x")
    assert_same_run(easyfl_ext.resume("runs/x"), run(SETTINGS))


def test_two_writers_are_refused():
    register_problem()
    folder = broken_run()
    with RunFolder(folder).locked(), pytest.raises(StorageError, match="Another process is running"):
        easyfl_ext.resume(folder)


def test_old_checkpoints_and_states_are_pruned():
    register_problem()
    sizes = []
    for rounds in (10, 40):
        folder = run({**SETTINGS, "checkpoint.every": 1, "server.rounds": rounds}).run_dir / "checkpoints"
        assert len(list(folder.glob("*.ckpt"))) == 2
        sizes.append(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))
    assert sizes[1] < 1.5 * sizes[0]


def test_a_newer_format_is_refused():
    register_problem()
    folder = run().run_dir
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps({**summary, "format": 99}))
    for opener in (easyfl_ext.resume, easyfl_ext.load_model, easyfl_ext.open_run):
        with pytest.raises(StorageError, match=r"format version 99.*newer release"):
            opener(folder)


def test_budgets_end_a_run_and_others_let_it_go_on():
    register_problem()
    whole = run({"server.rounds": 12})
    losses = [row["test/loss"] for row in whole.history]
    target = sorted(losses)[6]
    first = next(place for place, loss in enumerate(losses) if loss <= target)

    stopped = run({"server.rounds": 12, "stop": {"metric": "test/loss", "target": target}})

    assert (stopped.summary["rounds"], stopped.summary["stopped_by"]) == (first + 1, "stop.target")
    assert_identical(easyfl_ext.resume(stopped.run_dir, ["stop.target=null"]), whole)
    timed = run({"stop.seconds": 1e-9, "server.test_every": 5})
    assert (timed.summary["rounds"], timed.summary["stopped_by"]) == (1, "stop.seconds")
    assert "test/loss" in timed.history[0]


def test_patience_counts_rounds_without_a_gain_in_validation():
    register_problem()
    with pytest.raises(ConfigError, match="needs validation data"):
        run({"stop.patience": 2})
    result = run({"stop.patience": 2, "data.validation_split": 0.3, "server.rounds": 50})
    scores = [row["val/accuracy"] for row in result.history]
    assert result.summary["stopped_by"] == "stop.patience"
    assert scores.index(max(scores)) == len(scores) - 3


class Annealing(BaseServer):
    def post_train(self):
        self._model.encoder[1].p *= 0.5


class Narrowing(BaseServer):
    def pre_run(self):
        self._clients = self._clients[1:]


class Shuffling(BaseServer):
    def selection(self, clients, count):
        random.shuffle(clients)
        return clients.copy()[:count]


class Stepping(BaseServer):
    def pre_run(self):
        self.head, self.weights = self._model.head, list(self._model.encoder.parameters())

    def post_train(self):
        for weight in (self.head.weight, *self.weights):
            weight.data *= 0.9


class Distilling(BaseServer):
    def __init__(self, conf, test_data=None, val_data=None):
        super().__init__(conf, test_data, val_data)
        self.proxy = test_data.loader(2)

    def post_train(self):
        self._model.head.bias.data += next(iter(self.proxy))[0][0, :3]


@pytest.mark.wide
@pytest.mark.parametrize("server", [Annealing, Narrowing, Shuffling, Stepping, Distilling])
def test_a_users_server_resumes_with_what_it_changed_and_what_it_holds(server):
    register_problem(seeded_model(dropout=0.5))
    easyfl_ext.register_server(server)
    settings = {**SETTINGS, "algorithm": "fedavg"}
    assert_same_run(easyfl_ext.resume(broken_run(3, settings)), run(settings))


def test_a_users_key_that_begins_like_a_free_one_cannot_change():
    register_problem()
    easyfl_ext.register_server(Narrowing)
    folder = broken_run(settings={**SETTINGS, "algorithm": "fedavg", "server.rounds_of_warmup": 2})
    with pytest.raises(ConfigError, match="rounds_of_warmup cannot change"):
        easyfl_ext.resume(folder, ["server.rounds_of_warmup=3"])

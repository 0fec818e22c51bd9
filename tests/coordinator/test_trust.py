"""Edited and lost files in a run folder, and what a resume must neither lose nor misreport."""

import errno
import json
import logging
import os
import shutil
import stat
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

import easyfl_ext
from benchmarks import kills
from easyfl_ext import BaseClient, BaseServer, ConfigError, StorageError, load_model, open_run, resume
from easyfl_ext.storage import values
from easyfl_ext.storage.files import sync_folder
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.console import details
from tests.coordinator.test_resume import SETTINGS, broken_run, contents, interrupted
from tests.support import Net, assert_identical, assert_same_run, register_problem, run, seeded_model, without_times


@pytest.fixture(autouse=True)
def problem():
    register_problem()


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("after_rounds", [1, 3])
@pytest.mark.parametrize(
    ("old", "new", "key"),
    [("lr: 0.1", "lr: 0.2", "client.optimizer.lr"), ("model_args: {}", "model_args: {p: 1}", "model_args.p")],
)
def test_an_edited_config_is_refused_with_or_without_a_checkpoint(old, new, key, after_rounds):
    folder = broken_run(after_rounds)
    edit(folder / "config.yaml", old, new)
    before = contents(folder)
    with pytest.raises(ConfigError, match=f"config.yaml has been edited.*{key}"):
        resume(folder)
    assert contents(folder) == before


def test_a_config_cut_short_anywhere_resumes_as_it_was_written(caplog):
    whole, broken = run(SETTINGS), broken_run()
    text = (broken / "config.yaml").read_text()
    for length in (0, text.index("rounds: 6") + 7, text.index("\nfeddyn:")):
        folder = shutil.copytree(broken, f"cut{length}")
        Path(folder, "config.yaml").write_text(text[:length])
        assert_same_run(resume(folder), whole, personal=False)
    assert caplog.text.count("config.yaml is damaged") == 3


def test_an_edit_to_a_free_key_is_an_override_and_a_report_is_not_misled():
    folder = run({**SETTINGS, "server.rounds": 3}, task_id="x").run_dir
    edit(folder / "config.yaml", "rounds: 3", "rounds: 6  # longer")
    assert resume(folder).summary["rounds"] == 6
    edit(folder / "config.yaml", "algorithm: feddyn", "algorithm: moon")
    assert "moon" not in easyfl_ext.report("runs", figures=False).text


def test_a_report_gives_no_costs_from_a_log_that_is_cut_short(caplog):
    log = run().run_dir / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-5])
    assert "fedavg 3 nan nan nan" in " ".join(easyfl_ext.report("runs").text.split())
    assert "metrics.jsonl has lost rounds" in caplog.text


def test_a_checkpoint_of_another_run_is_refused():
    other, folder = run(SETTINGS, seed=1).run_dir, broken_run()
    shutil.copytree(other / "checkpoints", folder / "checkpoints", dirs_exist_ok=True)
    with pytest.raises(StorageError, match="ckpt was made under another config"):
        resume(folder)


def test_a_key_that_a_later_release_adds_is_no_edit(monkeypatch):
    def write_without_compression(folder, conf, *manifests, write=RunFolder.write_config):
        write(folder, OmegaConf.masked_copy(conf, [key for key in conf if key != "compression"]), *manifests)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_config", write_without_compression)
        folder = broken_run(3)
    assert "compression" not in (folder / "config.yaml").read_text()
    interrupted(lambda: resume(folder), 3)
    assert_same_run(resume(folder), run(SETTINGS))


@pytest.mark.parametrize("loss", ["all checkpoints", "the last of a finished run", "line endings"])
@pytest.mark.wide
def test_a_resume_that_is_stopped_has_lost_no_history(loss):
    whole = run(SETTINGS)
    folder = run(SETTINGS, task_id="x").run_dir if "finished" in loss else broken_run()
    history = open_run(folder).history
    if loss == "line endings":
        (folder / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    else:
        for file in sorted(folder.glob("checkpoints/*.ckpt"))[-1 if "finished" in loss else 0 :]:
            file.unlink()
    interrupted(lambda: resume(folder, ["stop.seconds=9999"]), 1 if loss == "all checkpoints" else 5)
    assert without_times(open_run(folder).history) == without_times(history)
    assert_same_run(resume(folder), whole)
    assert not (folder / "metrics.undone.jsonl").exists()


def test_a_finished_run_without_checkpoints_is_not_started_over():
    folder = run().run_dir
    shutil.rmtree(folder / "checkpoints")
    before = {name: (folder / name).read_bytes() for name in ("metrics.jsonl", "summary.json", "config.yaml")}
    with pytest.raises(StorageError, match="no checkpoint to go on from"):
        resume(folder, ["server.rounds=5"])
    assert {name: (folder / name).read_bytes() for name in before} == before


def test_a_resume_that_ends_at_its_checkpoint_is_the_shorter_run():
    settings = {**SETTINGS, "server.test_every": 3, "test_mode": "test_in_client"}
    short, folder = run({**settings, "server.rounds": 4}).run_dir, broken_run(5, settings)
    resume(folder, ["server.rounds=4"])
    assert kills.fingerprint(folder) == kills.fingerprint(short)
    assert (folder / "clients.json").read_text() == (short / "clients.json").read_text()
    assert json.loads((folder / "metrics.undone.jsonl").read_text())["round"] == 4


@pytest.mark.wide
@pytest.mark.parametrize(
    ("change", "rounds"), [({}, 3), ({"stop.metric": "other"}, 5), ({"stop.mode": "min"}, 9), ({"stop.patience": 3}, 4)]
)
def test_patience_goes_on_for_the_same_figure_alone(change, rounds):
    @easyfl_ext.register_server
    class Falling(BaseServer):
        def post_test(self):
            self.track("score", 10 - self._current_round)
            self.track("other", -self._current_round)

    folder = run({"server.rounds": 2, "stop": {"metric": "score", "mode": "max", "patience": 2}}).run_dir
    assert resume(folder, {"server.rounds": 9, **change}).summary["rounds"] == rounds


def test_a_resume_or_a_sweep_restores_a_model_and_erases_a_secret():
    conf = {"server.rounds": 1, "device": "cpu", "server.clients_per_round": 2}
    folder = easyfl_ext.sweep(conf, {"seed": [0]}, jobs=1).runs[0].run_dir
    model = (folder / "model.safetensors").read_bytes()
    for mend in (lambda: resume(folder), lambda: easyfl_ext.sweep(conf, {"seed": [0]}, jobs=1)):
        (folder / "model.safetensors").write_bytes(model[:-5])
        (folder / "checkpoints/secret").write_bytes(b"key")
        mend()
        assert (folder / "model.safetensors").read_bytes() == model
        assert not (folder / "checkpoints/secret").exists()


def test_a_private_run_that_lost_its_secret_draws_no_second_one():
    @easyfl_ext.register_server
    class Secretive(BaseServer):
        def pre_train(self):
            self.secret()

    folder = broken_run(2, {})
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(StorageError, match="secret is gone"):
        resume(folder)
    assert len(open_run(folder).history) == 2


@pytest.mark.skipif(os.name != "posix", reason="only there are folders synced")
def test_a_mount_without_folder_syncs_works_and_a_failing_one_does_not(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    for code in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # noqa: B007 (fsync reads it)
        sync_folder(Path())
    assert run(SETTINGS).summary["status"] == "finished"
    code = errno.EIO
    with pytest.raises(StorageError):
        run()


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.again = self.head


def test_tied_weights_have_one_place_in_a_checkpoint():
    register_problem(seeded_model(Tied))
    folder = broken_run()
    tree, tensors = values.split(max(folder.glob("checkpoints/*.ckpt")).read_bytes()[4:])
    places = dict(tree["weights"]["dict"])
    assert places["again.weight"] == places["head.weight"] != places["head.bias"]
    assert sum(tensor.shape == (3, 5) for tensor in tensors) == 1
    assert_same_run(resume(folder), whole := run(SETTINGS))
    assert_identical(load_model(folder), whole)


def test_a_report_finds_runs_within_runs_and_names_a_users_class():
    easyfl_ext.register_client(type("Unrelated", (BaseClient,), {}), name="mine")
    run({"server.rounds": 1, "client.name": "mine"}, task_id="outer")
    run({"server.rounds": 1, "client.name": "mine"}, algorithm="fedavgm", task_id="outer/deep/inner")
    assert "fedavgm Unrelated global" in " ".join(easyfl_ext.report("runs", figures=False).text.split())


def test_hparams_never_hold_text_in_place_of_a_missing_number():
    (file,) = run({"server.rounds": 1, "client.clip_grad": 5}).run_dir.glob("events.*")
    tagged = {value.tag: value for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value}
    content = tagged[metadata.SESSION_START_INFO_TAG].metadata.plugin_data.content
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["client.clip_grad"].number_value == 5 and "server.clip_norm" not in settings


def test_details_and_other_libraries_are_in_the_log_file_alone(capsys):
    @easyfl_ext.register_server
    class Talking(BaseServer):
        def pre_run(self):
            details.info("line one")
            logging.getLogger("PIL.Image").warning("line two")
            logging.getLogger("PIL.Image").error("line three")
            logging.getLogger(__name__).info("line four")

    log = (run({"server.rounds": 1}).run_dir / "run.log").read_text()
    lines, console = ["line one", "line two", "line three", "line four"], capsys.readouterr().err
    assert [line for line in lines if line in log] == lines
    assert [line for line in lines if line in console] == lines[2:]

import json
import os
import random
import struct
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError, TrainingError
from easyfl_ext.cli import main
from easyfl_ext.tracking import Tracker, delivery, register_tracker
from tests.support import BASE, assert_same_run, register_problem, run, without_times

#: A checkpoint follows round 1, so a resume after a crash in round 3 repeats round 2.
CRASHING = {"task_id": "a", "server.rounds": 5, "checkpoint.every": 2, "server.name": "crashing"}


@pytest.fixture(autouse=True)
def problem_and_environment():
    before = dict(os.environ)
    register_problem()
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def seen():
    """What the tracker `mine` is told."""
    seen = SimpleNamespace(runs=[], rows=[], ends=[], pictures=[], before_log=lambda: None)

    @register_tracker("mine")
    class Mine(Tracker):
        def __init__(self, place="here"):
            self.place = place

        def start(self, run):
            seen.runs.append(run)
            return self.place

        def log(self, rows):
            seen.before_log()
            seen.rows += rows

        def log_picture(self, tag, png, round_id):
            seen.pictures.append((tag, png[1:4], round_id))

        def finish(self, summary):
            seen.ends.append(summary["status"])

    return seen


def crash_and_resume(settings, before_resume=lambda: None, overrides=None):
    crashes = [True]

    @easyfl_ext.register_server(name="crashing")
    class Crashing(BaseServer):
        def post_train(self):
            self.track("odd (name)", 1)
            if self.round_metrics["round"] == 4:
                self.track_heat_map("map", {"a": {"a": 1.0}})
            if self.round_metrics["round"] == 3 and crashes and crashes.pop():
                raise RuntimeError("crash")

    with pytest.raises(TrainingError):
        run(CRASHING | settings)
    folder = Path("runs/a").absolute()
    before_resume()
    return easyfl_ext.resume(folder, overrides)


def test_a_resume_continues_the_tracked_run_with_each_round_once(seen):
    result = crash_and_resume({"tracking.sinks": ["mine"]})
    assert [tracked.id for tracked in seen.runs] == ["", "here"] and seen.ends == ["failed", "finished"]
    assert without_times(seen.rows) == without_times(result.history) and len(seen.rows) == 5
    assert seen.pictures == [("map", b"PNG", 4)]
    assert not list(result.run_dir.glob("events.*"))


def test_a_sink_that_is_added_or_moved_gets_the_earlier_rounds(seen):
    folder = run().run_dir
    easyfl_ext.resume(folder, {"tracking.sinks": ["mine"], "server.rounds": 4})
    easyfl_ext.resume(folder, {"tracking.sink_args.mine.place": "there", "server.rounds": 5})
    assert [row["round"] for row in seen.rows] == [*range(4), *range(5)]


def test_figures_that_a_resume_adds_to_the_last_round_are_sent_alone(seen):
    crash_and_resume(
        {"tracking.sinks": ["mine"], "checkpoint.every": 1, "server.test_every": 5}, overrides={"server.rounds": 3}
    )
    assert [(row["round"], "train/loss" in row, "test/loss" in row) for row in seen.rows[2:]] == [
        *[(2, True, False), (2, False, True)]
    ]


def test_a_tracker_that_fails_changes_nothing_and_catches_up(seen, caplog, monkeypatch):
    monkeypatch.setattr(delivery, "PAUSE", 0)
    failures = [SystemExit(1), OSError("no route")]

    def fail():
        random.random(), torch.rand(1)
        if failures:
            raise failures.pop()

    seen.before_log = fail
    tracked = run({"tracking.sinks": ["tensorboard", "mine"]})
    assert_same_run(tracked, run())
    assert without_times(seen.rows) == without_times(tracked.history) and seen.ends == ["finished"]
    assert caplog.text.count("'mine' failed (OSError: no route)") == 1 and "may lack" not in caplog.text


def test_a_tracker_that_hangs_is_left_behind(seen, caplog, monkeypatch):
    for name, value in {"PATIENCE": 0.2, "LAST_PATIENCE": 0.2, "SPACING": 0}.items():
        monkeypatch.setattr(delivery, name, value)
    release = threading.Event()
    seen.before_log = release.wait
    try:
        assert run({"tracking.sinks": ["mine"]}).summary["status"] == "finished"
        assert not seen.rows and "has not answered" in caplog.text and "may lack a part" in caplog.text
    finally:
        release.set()


@pytest.mark.slow
def test_secrets_reach_no_tracker(seen):
    privacy = {"epsilon": 8, "clip_norm": 1, "noise_seed": 7654321}
    run({"tracking.sinks": ["mine"], "tracking.sink_args.mine.place": "password", "privacy": privacy})
    sent = json.dumps(seen.runs[0].config)
    assert '"epsilon": 8' in sent and "7654321" not in sent and "password" not in sent


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tracking.sinks=[mlfow]", "Did you mean 'mlflow'"),
        ("tracking.sinks=[mlflow]", "easyfl_ext[mlflow]"),
        ("tracking.sinks=[wandb]", "easyfl_ext[wandb]"),
        ("tracking.sink_args.wand.project=a", "Did you mean 'wandb'"),
        ("tracking.sinks=[mine] tracking.sink_args.mine.plase=a", "Its keys are: place"),
        ("tracking.sinks=[mine] tracking.sink_args.mine=a", "must hold keys"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(words, message, seen, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    for command in ("run", "sweep"):
        assert main([command, *words.split()]) == 2
        assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_stored_run_opens_without_its_tracker(seen):
    result = run({"tracking.sinks": ["mine"]})
    del easyfl_ext.registry.trackers.named["mine"]
    assert easyfl_ext.evaluate(result.run_dir) == result.metrics
    with pytest.raises(ConfigError, match="register_tracker"):
        easyfl_ext.resume(result.run_dir, {"server.rounds": 4})


@pytest.mark.slow
@pytest.mark.parametrize("store", ["default", "files"])
def test_mlflow_has_one_run_with_every_round_after_a_resume_from_elsewhere(store, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{tmp_path}/runs/mlflow.db" if store == "default" else (tmp_path / "store").as_uri()
    if store == "files":
        os.environ["MLFLOW_TRACKING_URI"] = uri

    def only_run():
        client = mlflow.MlflowClient(uri)
        (found,) = client.search_runs([client.get_experiment_by_name("study").experiment_id])
        return client, found

    def leave():
        assert only_run()[1].info.status == "FAILED"
        os.mkdir("elsewhere")
        monkeypatch.chdir("elsewhere")

    settings = {
        "tracking.sinks": ["mlflow"],
        "tracking.sink_args.mlflow": {"experiment": "study", "tags": {"by": "me"}},
    }
    result = crash_and_resume(settings, leave, {"server.rounds": 6})
    client, found = only_run()
    for tag, name in [("test/loss", "test/loss"), ("odd (name)", "odd _name_")]:
        logged = sorted((metric.step, metric.value) for metric in client.get_metric_history(found.info.run_id, name))
        assert logged == [(row["round"], row[tag]) for row in result.history]
    assert (found.info.status, found.info.run_name, found.data.tags["by"]) == ("FINISHED", "a", "me")
    assert (found.data.params["server.rounds"], found.data.tags["server.rounds"]) == ("5", "6")
    assert [file.path for file in client.list_artifacts(found.info.run_id, "map")] == ["map/round_4.png"]
    assert mlflow.active_run() is None


@pytest.mark.slow
def test_a_sweeps_workers_share_one_new_mlflow_store(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    assert not easyfl_ext.sweep({**BASE, "tracking.sinks": ["mlflow"]}, {"seed": [0, 1]}, jobs=2).failed
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("easyfl_ext").experiment_id])
    assert sorted((run.data.params["seed"], run.info.status) for run in found) == [("0", "FINISHED"), ("1", "FINISHED")]


@pytest.mark.slow
def test_a_damaged_mlflow_store_costs_no_training(caplog):
    pytest.importorskip("mlflow")
    Path("store").write_text("no folder")
    assert_same_run(run({"tracking.sinks": ["mlflow"], "tracking.sink_args.mlflow.uri": "store"}), run())
    assert "The tracker 'mlflow' failed" in caplog.text


def wandb_records(file):
    """An offline run is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = file.read_bytes(), 7, b""
    while place < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        place += left if (left := -place % 32768) < 7 else 0


@pytest.mark.slow
def test_wandb_offline_has_one_id_with_every_round_after_a_resume():
    wandb = pytest.importorskip("wandb")
    with pytest.raises(ConfigError, match="Did you mean 'project'"):
        run({"tracking.sinks": ["wandb"], "tracking.sink_args.wandb.projekt": "study"})
    try:
        result = crash_and_resume({"tracking.sinks": ["wandb"], "tracking.sink_args.wandb.project": "study"})
        assert wandb.run is None
    finally:
        wandb.teardown()
    files = sorted(result.run_dir.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = {
        (record.run.run_id, record.run.project, record.run.display_name) for record in records if record.HasField("run")
    }
    assert len(files) == 2 and runs == {
        (json.loads(Path("runs/a/trackers/wandb.json").read_text())["id"], "study", "a")
    }
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in histories]
    assert [(row["_step"], row["round"], row["test/loss"]) for row in rows] == [
        (row["round"], row["round"], row["test/loss"]) for row in result.history
    ]
    assert rows[4]["map._type"] == "image-file"
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]


@pytest.mark.slow
def test_wandb_gets_figures_and_config_alone_and_a_new_project_gets_every_round(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(sys, "argv", ["my-program.py", "--password=hunter2"])

    @easyfl_ext.register_server
    class Talkative(BaseServer):
        def post_train(self):
            print("for the terminal")

    loud = {"console": "wrap", "x_disable_meta": False, "host": "ward-seven", "git_commit": "c0ffee"}
    try:
        result = run({"tracking.sinks": ["wandb"], "tracking.sink_args.wandb": {"settings": loud, "save_code": True}})
        first = set(result.run_dir.glob("wandb/offline-run-*/*.wandb"))
        easyfl_ext.resume(result.run_dir, {"server.rounds": 4, "tracking.sink_args.wandb.project": "other"}, trust=True)
    finally:
        wandb.teardown()
    (second,) = set(result.run_dir.glob("wandb/offline-run-*/*.wandb")) - first
    assert sum(record.HasField("history") for record in wandb_records(second)) == 4
    records = [record for file in (*first, second) for record in wandb_records(file)]
    assert not {record.WhichOneof("record_type") for record in records} & {"stats", "output", "output_raw", "files"}
    assert not [record for record in records if record.run.host or record.run.git.ByteSize()]
    sent = b"".join(record.SerializeToString() for record in records)
    assert not [word for word in (b"my-program", b"for the terminal", sys.executable.encode()) if word in sent]
    files = [file for file in result.run_dir.rglob("*") if file.is_file()]
    assert not [file for file in files if b"hunter2" in file.read_bytes()]


@pytest.mark.slow
def test_tags_that_mlflow_would_merge_keep_a_series_each_across_a_resume(tmp_path):
    mlflow, uri = pytest.importorskip("mlflow"), (tmp_path / "store").as_uri()
    values = {"LYM#": 101.0, "LYM%": 102.0, "LYM_": 103.0, "LYM_/a": 104.0}

    @easyfl_ext.register_server
    class Counting(BaseServer):
        def post_train(self):
            for tag in reversed(values) if self._current_round else values:
                self.track(tag, values[tag])

    result = run({"tracking.sinks": ["mlflow"], "tracking.sink_args.mlflow.uri": uri, "server.rounds": 1})
    easyfl_ext.resume(result.run_dir, {"server.rounds": 2})
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("easyfl_ext").experiment_id])
    series = [client.get_metric_history(found.info.run_id, key) for key in found.data.metrics if "LYM" in key]
    assert sorted([point.value for point in points] for points in series) == [[value] * 2 for value in values.values()]


@pytest.mark.slow
def test_mlflows_telemetry_is_off_while_it_is_called_and_the_variable_is_gone_afterwards(monkeypatch):
    mlflow, seen = pytest.importorskip("mlflow"), []
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", lambda *_, **__: seen.append(dict(os.environ)))

    run({"tracking.sinks": ["mlflow"], "tracking.sink_args.mlflow.uri": "store", "server.rounds": 1})

    assert [variables["MLFLOW_DISABLE_TELEMETRY"] for variables in seen] == ["true", "true"]
    assert not [name for name in os.environ if name.startswith("MLFLOW_")]

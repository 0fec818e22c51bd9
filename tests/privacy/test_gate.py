"""What leaves a private run, by every way out."""

import json
import logging
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ClientError, ConfigError, Tracker
from easyfl_ext.privacy.gate import Gate
from tests.coordinator.test_resume import interrupted
from tests.support import assert_identical, client_data, register_problem, run, seeded_model

pytest.importorskip("opacus")
PRIVATE = {"privacy.epsilon": 2, "privacy.clip_norm": 0.5, "server.rounds": 2, "task_id": "a"}
RAW = {"privacy.log_raw_figures": True}
SIZES = {"anna-x": 7, "bert-x": 12, "carl-x": 20, "dora-x": 9}
NOISE = {"round", "privacy/epsilon", "privacy/clip_norm", "privacy/noise_std"}


@pytest.fixture
def told():
    told = SimpleNamespace(rows=[], pictures=[], summary=None, config=None)

    @easyfl_ext.register_tracker("spy")
    class Spy(Tracker):
        def start(self, run):
            told.config = run.config
            return super().start(run)

        def log(self, rows):
            told.rows += rows

        def log_picture(self, tag, png, round_id):
            told.pictures.append(tag)

        def finish(self, summary):
            told.summary = summary

    return told


def readable(folder):
    """All that another user can read of a run, by file."""
    files = [file for file in folder.rglob("*") if file.is_file() and "checkpoints" not in file.parts]
    return {file.name: file.read_bytes() for file in files}


def tags(rows):
    return {tag for row in rows for tag in row}


def register_talkers():
    @easyfl_ext.register_client
    class Talker(BaseClient):
        def post_train(self):
            logging.getLogger("study").warning("%s has trained", self.cid)
            self.track("rumour", 1.0)

    @easyfl_ext.register_server
    class Gossip(BaseServer):
        only_logs = True

        def post_train(self):
            self.summary["rumour"] = dict(self.round_metrics)
            self.track_heat_map("rumour", {"a": {"b": 1.0}})

        @classmethod
        def describe(cls, summary):
            return str(summary["rumour"])


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["client", "sample"])
def test_no_output_has_a_clients_name_or_a_figure_without_noise(unit, told, caplog):
    register_problem(sizes=SIZES)
    register_talkers()
    settings = {"privacy.unit": unit, "test_mode": "test_in_client", "tracking.sinks": ["tensorboard", "spy"]}
    result = run(PRIVATE | settings)

    files = readable(result.run_dir)
    (events,) = [list(LegacyEventFileLoader(str(file)).Load()) for file in result.run_dir.glob("events.*")]
    on_board = {value.tag for event in events for value in event.summary.value if "hparams" not in value.tag}
    assert {"round", "privacy/epsilon"} <= tags(result.history) == tags(told.rows) == on_board | {"round"} <= NOISE
    assert len({event.wall_time for event in events}) == 1
    assert told.summary == result.summary and not told.pictures
    assert not result.metrics and not {"seconds", "rumour"} & result.summary.keys()
    assert not {"data.json", "clients.json"} & files.keys() and "data" not in json.loads(files["run.json"])
    for text in (*files.values(), caplog.text.encode(), result.describe().encode()):
        assert not [word for word in (*SIZES, "rumour", 'train/loss"', "48 training") if word.encode() in text]
    assert "anna-x has trained" in (result.run_dir / "checkpoints" / "run.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("opening", [RAW, {"privacy.epsilon": None}], ids=["asked", "no noise"])
def test_an_open_gate_shows_everything(opening, caplog):
    register_problem(sizes=SIZES)
    register_talkers()
    result = run(PRIVATE | opening | {"test_mode": "test_in_client"})
    assert {"train/loss", "bytes/up", "rumour", "test/accuracy"} <= tags(result.history)
    assert {"data.json", "clients.json"} <= readable(result.run_dir).keys() and "anna-x has trained" in caplog.text
    assert ("none of the other figures" in result.describe()) == (opening is RAW)


@pytest.mark.slow
def test_a_public_test_set_and_noisy_figures_pass_and_the_gate_changes_no_weight():
    @easyfl_ext.register_server
    class Watchful(BaseServer):
        def figures_acted_on(self):
            return ["train/loss"]

    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(client_data({"all": 40})["all"], client_data({"all": 9}, seed=1)["all"])
    settings = PRIVATE | {"privacy.noise_seed": 5, "data.num_of_clients": 4, "data.min_size": 1, "checkpoint.every": 1}
    raw = run(settings | RAW, task_id="raw")
    interrupted(lambda: run(settings), after_rounds=1)
    result = easyfl_ext.resume("runs/a")

    passing = {*NOISE, "train/loss", "test/loss", "test/accuracy"}
    assert result.history == [{tag: row[tag] for tag in passing} for row in raw.history]
    assert result.metrics == raw.metrics == easyfl_ext.evaluate("runs/a")
    assert_identical(result, raw)
    assert "partition.json" in readable(raw.run_dir).keys() - readable(result.run_dir).keys()
    inside = [result.run_dir / "checkpoints", *(result.run_dir / "checkpoints").glob("*.*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in inside} == {0o700, 0o600}

    shutil.rmtree(result.run_dir / "checkpoints")
    assert_identical(easyfl_ext.load_model("runs/a"), raw)
    assert easyfl_ext.open_run("runs/a").describe() == result.describe()


@pytest.mark.slow
def test_an_errors_text_stays_with_the_owner(told, caplog):
    @easyfl_ext.register_client
    class Failing(BaseClient):
        def post_train(self):
            raise ValueError("blood pressure 187")

    register_problem(sizes=SIZES)
    with pytest.raises(ClientError, match=r"checkpoints/run\.log") as raised:
        run(PRIVATE | {"tracking.sinks": ["spy"]})
    outside = [*readable(Path("runs/a")).values(), caplog.text, told.summary, raised.getrepr(style="line")]
    assert told.summary["status"] == "failed"
    assert not [text for text in map(str, outside) if "pressure" in text or "anna-x" in text]
    assert "blood pressure 187" in Path("runs/a/checkpoints/run.log").read_text()


@pytest.mark.parametrize(
    ("config", "is_closed"),
    [
        ({"algorithm": "sgdmf", "sgdmf": {"epsilon": 1, "calibration": "accountant"}}, True),
        ({"algorithm": "mine", "sgdmf": {"epsilon": 4, "calibration": "accountant"}}, False),
        ({"sgdmf": {"epsilon": 1}, "privacy": {"epsilon": None, "log_raw_figures": True}}, False),
        ({"sgdmf": {"epsilon": 1, "calibration": "formula"}}, False),
        ({"sgdmf": {"epsilon": None}}, False),
        ({"privacy": {"epsilon": 1, "mechanism": "my own"}}, False),
    ],
)
def test_a_stored_summary_is_gated_by_its_config(config, is_closed):
    best = {"metric": "val/rmse", "metrics": {"val/rmse": 1.0}}
    stored = {"status": "failed", "metrics": {"test/rmse": 1.0}, "best": best, "baselines": {}, "error": "user 7"}
    shown = Gate.of(config, stored).summary(stored | {"privacy": {}})
    if is_closed:
        assert "user 7" not in shown.pop("error")
        assert shown == {"status": "failed", "metrics": {}, "best": None, "privacy": {}}
    else:
        assert shown == stored | {"privacy": {}}


def test_no_guarantee_is_claimed_or_enforced_that_a_run_lacks():
    budget = {"sgdmf": {"epsilon": 4, "calibration": "accountant"}}
    gate = Gate.of({"algorithm": "sgdmf", **budget}, {"status": "finished", "privacy": {"guarantee": "none: ids"}})
    assert gate.is_closed and "guarantee" not in gate.notice()
    # Beside a user's class, an earlier release stored SGDMF's default budget.
    clipped = {"status": "finished", "privacy": {"epsilon": None, "covered": ["privacy/*"]}}
    assert not Gate.of({"algorithm": "fedavg", "privacy": {"epsilon": None}, **budget}, clipped).is_closed


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["client", "sample"])
def test_a_clients_figure_does_not_pass_under_a_covered_tag(unit):
    @easyfl_ext.register_client
    class Measuring(BaseClient):
        def post_train(self):
            self.track("test/mine", 1.0)
            self.track("privacy/mine", 1.0)

    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(client_data({"all": 40})["all"], client_data({"all": 9}, seed=1)["all"])
    settings = PRIVATE | {"privacy.unit": unit, "data.num_of_clients": 4, "data.min_size": 1}
    result = run(settings)
    assert "test/loss" in result.metrics
    assert not [name for name, content in readable(result.run_dir).items() if b"/mine" in content]
    assert {"clients/test/mine", "clients/privacy/mine"} <= tags(run(settings | RAW, task_id="raw").history)


@pytest.mark.slow
def test_a_resume_neither_tells_a_secret_nor_passes_raw_files_for_gated_ones(told):
    easyfl_ext.register_client(type("Mine", (BaseClient,), {"config_keys": ("store",)}))
    register_problem(sizes=SIZES)
    secrets = {
        "privacy.noise_seed": 918273,
        "store.db_password": "opensesame",
        "tracking.sinks": ["tensorboard", "spy"],
    }
    interrupted(lambda: run(PRIVATE | RAW | secrets | {"checkpoint.every": 1}), after_rounds=1)
    outside = []
    for change in ("privacy.noise_seed=1", "store.db_password=other", "privacy.log_raw_figures=false"):
        with pytest.raises(ConfigError, match=f"{change.partition('=')[0]} cannot") as raised:
            easyfl_ext.resume("runs/a", [change])
        outside.append(raised.value)
    outside += [*readable(easyfl_ext.resume("runs/a").run_dir).values(), told.config]
    assert told.config["store"] == {"db_password": "***"}
    assert not [text for text in map(str, outside) if "918273" in text or "opensesame" in text]


@pytest.mark.slow
def test_opening_a_private_runs_data_logs_nothing_of_it(caplog):
    @easyfl_ext.register_server
    class Arranging(BaseServer):
        @classmethod
        def arrange_data(cls, data, conf):
            logging.getLogger("study").warning("anna-x is an outlier")
            return super().arrange_data(data, conf)

    register_problem(sizes=SIZES)
    folder = run(PRIVATE | {"privacy.public_statistics": True}).run_dir
    assert easyfl_ext.open_run(folder).clients == list(SIZES)
    assert "outlier" in (folder / "checkpoints" / "run.log").read_text() and "outlier" not in caplog.text

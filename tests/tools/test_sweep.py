import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from string import Template

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError, DataError, sweep
from easyfl_ext.cli import main
from easyfl_ext.tools.sweeps.grid import points_of
from tests.docs.test_docs import blocks
from tests.support import BASE, REPOSITORY, assert_identical, has_ended, register_problem, run, wait_until

CONF = {**BASE, "server.rounds": 2, "client.batch_size": 20}


def statuses(result):
    return [run.status for run in result.runs]


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("seed=0,1, 2", [0, 1, 2]),
        ("data.root=007,Bob's file,'a,b'", ["007", "Bob's file", "a,b"]),
        ("data.root='it''s,here',b", ["it's,here", "b"]),
        ("data.decimal=,", [","]),
        ("data.targets=a,b", ["a,b"]),
        ("data.targets=[a,b]", [["a", "b"]]),
        ("data.targets=[a,b],['c],d']", [["a", "b"], ["c],d"]]),
        ("mas.groups=[[a],[b,c]],[[a,b],[c]]", [[["a"], ["b", "c"]], [["a", "b"], ["c"]]]),
        ("server.clip_norm=null,0.5", [None, 0.5]),
    ],
)
def test_which_commas_split(word, values):
    section, _, leaf = word.partition("=")[0].rpartition(".")
    trees = [point.overrides for point in points_of([word])]
    assert [(tree[section] if section else tree)[leaf] for tree in trees] == values


def test_grids_from_python():
    points = points_of({"algorithm": ["a", "b"], "seed": range(2), "data": {"targets": ["x", "y"], "root": "r"}})
    assert [(point.varied["seed"], point.varied["algorithm"]) for point in points] == [
        *[(0, "a"), (0, "b")],
        *[(1, "a"), (1, "b")],
    ]
    assert points[0].overrides["data"] == {"targets": ["x", "y"], "root": "r"}
    joined = points_of([{"algorithm": "a"}, {"algorithm": "b", "b.mu": [1, 2]}])
    assert [list(point.varied.values()) for point in joined] == [["a"], ["b", 1], ["b", 2]]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["algorithm=fedavg,fedavgg"], "With algorithm=fedavgg: .*Did you mean 'fedavg'"),
        (["server.rounds=1,0"], "With server.rounds=0: .*at least 1"),
        (["sead=0,1"], "Did you mean seed"),
        (["algorithm=fedavg,mas", "seed=0,1"], "With algorithm=mas seed=0: "),
        (["seed=0,1,"], "empty value"),
        (["seed"], "not an override"),
        (["task_id=a,b"], "cannot vary"),
        (["task_id=../up"], "folder's name"),
        ({"seed": []}, "no value"),
        ({"seed": range(101), "server.rounds": range(1, 101)}, "10,100 points"),
        ("seed=0,1", "A grid is"),
    ],
)
def test_a_mistake_anywhere_is_refused_before_any_run(grid, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        sweep(CONF, grid, jobs=1)
    assert not os.listdir()


def test_a_sweeps_run_is_the_run_that_its_config_gives():
    register_problem()
    result = sweep(CONF, {"algorithm": ["fedavg", "fedprox"], "fedprox.mu": [0.1, 1.0], "seed": 3}, jobs=1)
    # FedAvg does not read fedprox.mu, so it runs once.
    assert [re.sub("-[0-9a-f]{10}$", "", run.run_dir.name) for run in result.runs] == [
        *("fedavg-seed3", "fedprox-mu_0.1-seed3", "fedprox-mu_1.0-seed3")
    ]
    alone = run({**CONF, "fedprox.mu": 1.0}, algorithm="fedprox", seed=3)
    assert_identical(easyfl_ext.load_model(result.runs[2].run_dir), alone)


def test_the_same_seed_gives_the_same_partition():
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    register_problem()
    easyfl_ext.register_dataset(easyfl_ext.FederatedTensorDataset({"x": x, "y": x[:, :3].argmax(1)}))
    conf = {**CONF, "server.rounds": 1, "data.num_of_clients": 3, "data.train_test_split": 0.8}
    result = sweep(conf, {"algorithm": ["fedavg", "local"], "seed": [0, 1]}, jobs=1)
    rows = [json.loads((run.run_dir / "partition.json").read_text())["train"] for run in result.runs]
    assert rows[0] == rows[1] != rows[2] == rows[3]


def test_a_wider_grid_skips_what_is_done_and_another_config_does_not():
    register_problem()
    (first,) = sweep(CONF, {"seed": [0]}, jobs=1).runs
    written = (first.run_dir / "summary.json").stat().st_mtime_ns
    wider = sweep({**CONF, "tracking.log_level": "ERROR"}, {"client.batch_size": [20, 21]}, jobs=1)
    assert statuses(wider) == ["skipped", "finished"] and wider.runs[0].run_dir == first.run_dir
    assert (first.run_dir / "summary.json").stat().st_mtime_ns == written
    assert statuses(sweep({**CONF, "client.optimizer.lr": 0.2}, {}, jobs=1)) == ["finished"]
    easyfl_ext.register_server(type("Mine", (BaseServer,), {}))
    assert statuses(sweep(CONF, {}, jobs=1)) == ["finished"]


def test_a_folder_whose_run_or_data_has_changed_is_not_taken_for_done():
    register_problem()
    result = sweep(CONF, {"seed": [0, 1]}, jobs=1)
    register_problem(sizes={"a": 8, "b": 8})
    with pytest.raises(DataError, match="data has changed"):
        sweep(CONF, {"seed": [2, 1]}, jobs=1)
    register_problem()
    easyfl_ext.resume(result.runs[1].run_dir, {"server.rounds": 3})
    with pytest.raises(ConfigError, match=r"now has server\.rounds=3, and the sweep asks for 2"):
        sweep(CONF, {"seed": [0, 1]}, jobs=1)


def test_values_never_become_paths():
    register_problem()
    easyfl_ext.register_algorithm("../a/<b>", defaults={"client.note": ""})
    result = sweep(
        {**CONF, "task_id": "study"}, {"algorithm": "../a/<b>", "client.note": ["../../x", "../../X", "y" * 300]}, 1
    )
    assert statuses(result) == ["finished"] * 3 and os.listdir() == ["runs"]
    names = os.listdir("runs/study")
    assert len({name.lower() for name in names}) == 3
    assert all(re.fullmatch(r"\w[\w.-]{0,110}", name) for name in names)


def test_a_failure_stops_no_other_run_and_is_resumed(capsys):
    class Fragile(BaseServer):
        def pre_train(self):
            with open("rounds.txt", "a") as file:
                file.write(f"{self.conf.seed}:{self._current_round} ")
            if self.conf.seed == 0 and self._current_round == 1 and not os.path.exists("mended"):
                raise RuntimeError("out of luck")

    register_problem()
    easyfl_ext.register_server(Fragile)
    words = ["sweep", *(f"{key}={value}" for key, value in CONF.items()), "checkpoint.every=1", "seed=0,1", "--jobs=1"]
    assert main(words) == 1
    errors = capsys.readouterr().err
    assert "out of luck" in errors and "1 of 2 runs failed" in errors
    Path("mended").touch()
    assert main(words) == 0
    assert Path("rounds.txt").read_text() == "0:0 0:1 1:0 1:1 0:1 "
    (resumed,) = Path("runs").glob("*seed0*")
    assert_identical(easyfl_ext.load_model(resumed), run(CONF))


def test_a_seed_that_fails_before_it_has_a_folder_shows_in_its_row():
    def build(conf):
        if conf.seed == 1 and not os.path.exists("mended"):
            raise OSError("no such file")
        return easyfl_ext.DataBundle(train, train, digest="one")

    train = easyfl_ext.FederatedTensorDataset(register_problem()[1])
    easyfl_ext.register_dataset(build)
    assert statuses(sweep(CONF, {"seed": [0, 1]}, jobs=1)) == ["finished", "failed"]
    made = easyfl_ext.report("runs", figures=False)
    assert (made.rows[0]["seeds"], made.rows[0]["failed"]) == (2, 1) and "no such file" in made.text
    Path("mended").touch()
    assert statuses(sweep(CONF, {"seed": [0, 1]}, jobs=1)) == ["skipped", "finished"]
    assert "failed" not in easyfl_ext.report("runs", figures=False).text


def test_no_secret_is_in_a_sweeps_names_lines_or_report(capsys):
    register_problem()
    easyfl_ext.register_server(type("Mine", (BaseServer,), {}))
    conf = {**CONF, "server.rounds": 1, "privacy.epsilon": 8, "privacy.clip_norm": 1}
    grids = [
        {"seed": seed, "privacy.noise_seed": 918273 + seed, "warehouse": f"db://me:hunter2@host/{seed}"}
        for seed in (0, 1)
    ]
    result = sweep(conf, grids, jobs=1)
    assert statuses(result) == ["finished"] * 2
    with pytest.raises(ConfigError, match="noise_seed") as other:
        sweep(conf, {**grids[0], "privacy.noise_seed": 918279}, jobs=1)
    with pytest.raises(ConfigError, match="only in a secret") as varied:
        sweep(conf, {"privacy.noise_seed": [918273, 918274]}, jobs=1)
    made = easyfl_ext.report("runs", figures=False)
    said = [capsys.readouterr(), result, other.value, varied.value, made.rows, *map(Path.read_text, made.files)]
    assert not re.search("91827|hunter2", str(said))


def test_runs_warnings_are_shown_once_and_their_logs_kept(capsys):
    register_problem()
    result = sweep({**CONF, "server.clients_per_round": 9}, {"seed": [0, 1]}, jobs=1)
    shown = capsys.readouterr().err
    assert shown.count("only 4 clients") == 1 and "Algorithm fedavg" not in shown
    assert "Algorithm fedavg" in (result.runs[1].run_dir / "run.log").read_text()


def test_each_run_tells_tensorboard_its_settings():
    register_problem()
    for done in sweep(CONF, {"client.batch_size": [2, 3]}, jobs=1).runs:
        (file,) = done.run_dir.glob("events.*")
        values = [value for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value]
        (start,) = (value for value in values if value.tag == metadata.SESSION_START_INFO_TAG)
        settings = metadata.parse_session_start_info_plugin_data(start.metadata.plugin_data.content).hparams
        assert settings["client.batch_size"].number_value == done.values["client.batch_size"]


SCRIPT = """
import os, sys, time
sys.path.insert(0, {tests!r})
import easyfl_ext
from tests.docs.test_docs import blocks
from tests.support import BASE, REPOSITORY, register_problem

class Mine(easyfl_ext.BaseServer):
    code_version = 1

    def pre_train(self):
        if self._current_round == 1:
            open(f"pid-{{self.conf.seed}}-{{os.getpid()}}", "w").close()
            {hook}

register_problem()
easyfl_ext.register_server(Mine)
result = easyfl_ext.sweep({{**BASE, "checkpoint.every": 1}}, {{"seed": range({seeds})}}, jobs=2)
print(*(run.status for run in result.runs), *(run.error for run in result.failed))
"""


def start_script(hook, seeds):
    """A script with a class in `__main__` and no guard."""
    Path("script.py").write_text(SCRIPT.format(tests=str(Path(__file__).parents[2]), hook=hook, seeds=seeds))
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.slow
def test_workers_last_give_the_same_weights_and_may_die():
    script = start_script("self.conf.seed == 1 and os._exit(9)", seeds=5)
    assert script.communicate(timeout=240)[0].startswith("finished failed finished finished finished Its worker")
    workers = {int(file.name.split("-")[2]) for file in Path().glob("pid-*")}
    assert len(workers) <= 3 and script.pid not in workers
    (row,) = (row for row in easyfl_ext.report("runs", figures=False).rows if row["round"] == "last")
    assert (row["seeds"], row["failed"]) == (5, 1)
    register_problem()
    for seed in (0, 4):
        (model,) = Path("runs").glob(f"*seed{seed}-*/model.safetensors")
        assert_identical(load_file(model), run(seed=seed))


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_a_stopped_sweep_leaves_no_process_and_goes_on(stop):
    script = start_script("time.sleep(300)", seeds=2)
    try:
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 2)
        children = psutil.Process(script.pid).children(recursive=True)
        if stop == "ctrl-c":
            os.killpg(script.pid, signal.SIGINT)
        else:
            script.kill()
        assert script.wait(timeout=30) != 0
        wait_until(lambda: all(map(has_ended, children)), 30)
    finally:
        script.kill()
        script.stdout.close()
    register_problem()
    easyfl_ext.register_server(type("Mine", (BaseServer,), {"code_version": 1}))
    result = sweep({**BASE, "checkpoint.every": 1}, {"seed": range(2)}, jobs=1)
    assert statuses(result) == ["resumed"] * 2
    assert_identical(easyfl_ext.load_model(result.runs[1].run_dir), run(seed=1))


def test_shards_make_up_the_grid_and_one_may_be_empty(capsys):
    register_problem()
    conf = {**CONF, "server.rounds": 1}
    words = ["sweep", *(f"{key}={value}" for key, value in conf.items()), "seed=0,1,2", "--jobs=1", "--shard"]
    assert main([*words, "1/2"]) == main([*words, "3/4"]) == 0
    first = sweep(conf, {"seed": range(3)}, jobs=1, shard=(0, 2))
    assert [(run.values["seed"], run.status) for run in first.runs] == [(0, "finished"), (2, "finished")]
    assert statuses(sweep(conf, {"seed": range(3)}, jobs=1)) == ["skipped"] * 3
    with pytest.raises(SystemExit):
        main([*words, "2/2"])
    assert "from 0 to N - 1" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="from 0 to N - 1"):
        sweep(conf, {}, shard="0/2")


OVERLAPPING = """
import os, sys, time
sys.path.insert(0, {tests!r})
import easyfl_ext
from tests.docs.test_docs import blocks
from tests.support import BASE, REPOSITORY, register_problem

class Mine(easyfl_ext.BaseServer):
    code_version = 1

    def pre_train(self):
        if self._current_round == 1:
            open("held", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            {ending}

register_problem()
easyfl_ext.register_server(Mine)
easyfl_ext.sweep({{**BASE, "checkpoint.every": 1}}, {{"seed": 0}}, jobs=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("pass", "skipped"), ("os._exit(9)", "resumed")])
def test_a_run_that_another_sweep_begins_meanwhile_is_waited_for_and_has_one_folder(ending, status):
    others = []

    class Mine(BaseServer):
        code_version = 1

        def pre_run(self):
            if self.conf.client.batch_size == 5:
                others.append(subprocess.Popen([sys.executable, "other.py"]))
                wait_until(Path("held").exists, 240)
            else:
                Path("go").touch()

    Path("other.py").write_text(OVERLAPPING.format(tests=str(Path(__file__).parents[2]), ending=ending))
    register_problem()
    easyfl_ext.register_server(Mine)
    try:
        result = sweep({**BASE, "checkpoint.every": 1}, {"client.batch_size": [5, 4, 6]}, jobs=1)
    finally:
        Path("go").touch()
        others[0].wait(timeout=60)

    assert statuses(result) == ["finished", status, "finished"]
    assert sorted(Path("runs").absolute().iterdir()) == sorted(run.run_dir for run in result.runs)
    assert_identical(easyfl_ext.load_model(result.runs[1].run_dir), run())


def test_a_hooks_own_exception_reaches_the_caller_and_the_run_can_go_on():
    class EnoughError(RuntimeError):
        pass

    class Stopping(BaseServer):
        def post_test(self):
            if self._current_round == 1 and not os.path.exists("mended"):
                raise EnoughError

    register_problem()
    easyfl_ext.register_server(Stopping)
    with pytest.raises(EnoughError):
        run(task_id="stopped")
    assert easyfl_ext.open_run("runs/stopped").summary["error"] == "EnoughError"
    Path("mended").touch()
    result = easyfl_ext.resume("runs/stopped")
    frame = result.to_frame()
    assert frame["round"].tolist() == [0, 1, 2] and frame["test/loss"].iloc[-1] == result.metrics["test/loss"]


@pytest.mark.slow
def test_the_guides_slurm_script_shares_out_its_grid():
    (script,) = (block for block in blocks(REPOSITORY / "docs/guides/sweeps.md", "bash") if "#SBATCH" in block)
    Path("study.yaml").write_text(json.dumps({**CONF, "server.rounds": 1}))
    register_problem()
    first, last = map(int, re.search(r"--array=(\d+)-(\d+)", script).groups())
    for task in range(first, last + 1):
        line = Template(script.replace("\\\n", "")).substitute(SLURM_ARRAY_TASK_ID=task, SLURM_CPUS_PER_TASK=1)
        assert main([*shlex.split(line, comments=True)[1:], *["--report"] * (task == last)]) == 0
        assert len(list(Path("runs/array").glob("*/model.safetensors"))) == (2, 4, 5, 6)[task]
    assert "Finished runs: 6" in Path("runs/array/report/report.md").read_text(encoding="utf-8")

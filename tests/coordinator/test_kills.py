"""Real kills and signals, and workers that die."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import easyfl_ext
from benchmarks import kills
from easyfl_ext import BaseClient, TrainingError
from tests.support import assert_same_run, has_ended, register_problem, run, wait_until

pytestmark = pytest.mark.slow


def killed_at_sync(number, conf):
    """Run until the `number`th fsync, when a file is written but not yet in place, and die there."""

    def work():
        calls, fsync = itertools.count(1), os.fsync
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == number else fsync(file)
        easyfl_ext.run(conf)

    return kills.in_child(work) == -signal.SIGKILL


def test_a_kill_at_any_write_resumes_exactly(tmp_path):
    kills.cases()
    easyfl_ext.run(kills.config("stateful", tmp_path / "whole"))
    expected, partial_checkpoints = kills.fingerprint(tmp_path / "whole"), 0
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        if not killed_at_sync(number, kills.config("stateful", folder)):
            break
        partial_checkpoints += len(list(folder.glob("checkpoints/*.partial")))
        kills.carry_on("stateful", folder)
        assert kills.fingerprint(folder) == expected, f"killed at sync {number}"
    assert partial_checkpoints == 3


@pytest.mark.parametrize(("case", "sync"), [*((name, 19) for name in kills.ALGORITHMS), ("mas", 24)])
def test_every_algorithm_resumes_exactly_after_a_kill(case, sync, tmp_path):
    easyfl_ext.run(kills.config(case, tmp_path / "whole"))
    assert killed_at_sync(sync, kills.config(case, tmp_path / "x"))
    easyfl_ext.resume("x", ["execution.backend=process", "execution.workers=1"] if case == "mas" else [])
    assert kills.fingerprint(tmp_path / "x") == kills.fingerprint(tmp_path / "whole")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_worker_and_a_run_that_resumes(number, status):
    settings = ["task_id=x", "model=mlp", "server.rounds=100000", "execution.backend=process", "execution.workers=1"]
    with open("log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "easyfl_ext", "run", *settings, "data.samples_per_client=8"],
            stderr=log,
            # A test runner in the background hands on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        wait_until(lambda: list(Path("runs/x/checkpoints").glob("*.ckpt")), 240)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert process.wait(60) == status
    finally:
        process.kill()
    assert children
    wait_until(lambda: all(map(has_ended, children)), 60)
    assert ("easyfl-ext resume" in Path("log").read_text()) == (number != signal.SIGKILL)
    assert "Traceback" not in Path("log").read_text()
    rounds = len(Path("runs/x/metrics.jsonl").read_text().splitlines()) + 2
    resumed = easyfl_ext.resume("runs/x", [f"server.rounds={rounds}", "execution.backend=inline"])
    assert [row["round"] for row in resumed.history] == list(range(rounds))


def test_a_dead_workers_turns_run_again(tmp_path, caplog):
    fuse = tmp_path / "fuse"

    class Crashing(BaseClient):
        def post_train(self):
            self.turns = getattr(self, "turns", 0) + 1
            self.track("turns", self.turns)
            if self.cid == "c" and self.conf.round_id == 1 and fuse.exists():
                if fuse.read_text() == "once":
                    fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    register_problem()
    easyfl_ext.register_client(Crashing)
    unbroken, settings = run(), {"execution.backend": "process", "execution.workers": 1}
    fuse.write_text("once")
    assert_same_run(run(settings), unbroken)
    assert caplog.text.count("A worker died") == 1
    fuse.write_text("always")
    with pytest.raises(TrainingError, match="died 3 times, in the turn of client 'c'"):
        run(settings)

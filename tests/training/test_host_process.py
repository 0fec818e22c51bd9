"""A program is, after a run, as it was before."""

import atexit
import gc
import logging
import multiprocessing
import os
import random
import signal
import sys
import warnings

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext import cli
from tests.support import register_problem, run
from tests.transport.test_backends import python


def settings():
    root, ours = logging.getLogger(), logging.getLogger("easyfl_ext")
    return {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "repeatable": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.benchmark,
        ),
        "environment": dict(os.environ),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "logging": [(one.level, one.propagate, [(h, *h.filters) for h in one.handlers]) for one in (root, ours)],
        "streams": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "hooks": (sys.stdout, sys.stderr, sys.excepthook, warnings.showwarning),
    }


class Failing(easyfl_ext.BaseClient):
    def post_train(self):
        raise ValueError("no")


def test_a_run_leaves_the_settings_as_they_were_also_if_it_fails(monkeypatch):
    during = []

    class Looking(easyfl_ext.BaseServer):
        def pre_train(self):
            during.append(settings())

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    register_problem()
    easyfl_ext.register_server(Looking)
    before, conf = settings(), {"server.rounds": 1, "execution.threads": 2}
    easyfl_ext.resume(run(conf).run_dir, {"server.rounds": 2})
    assert settings() == before
    easyfl_ext.register_client(Failing)
    with pytest.raises(easyfl_ext.TrainingError):
        run(conf)
    assert settings() == before
    assert all(during[0][name] != before[name] for name in ("torch", "repeatable", "logging", "streams"))
    assert during[0]["collector"] == before["collector"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there are no alarms")
def test_the_programs_alarm_outlasts_a_turns_time_limit():
    register_problem()
    before = signal.setitimer(signal.ITIMER_REAL, 5000, 7000)
    try:
        run({"server.rounds": 1, "server.turn_timeout": 1000})
    finally:
        left, interval = signal.setitimer(signal.ITIMER_REAL, *before)
    assert (1000 < left < 5000, interval) == (True, 7000)


def test_a_command_that_a_program_calls_arranges_nothing_for_its_exit(monkeypatch):
    registered = []
    monkeypatch.setattr(atexit, "register", registered.append)
    monkeypatch.setattr(sys, "argv", ["easyfl-ext", "--version"])
    for arguments, expected in ((["--version"], []), (None, [gc.freeze])):
        with pytest.raises(SystemExit):
            cli.main(arguments)
        assert registered == expected


FRESH = """
import os, torch
environment = dict(os.environ)
from tests.training.test_host_process import register_problem, run, settings
assert dict(os.environ) == environment
register_problem()
before = settings()
for backend in ("inline", "process"):
    run({"execution": {"backend": backend, "workers": 1}})
    assert [name for name, value in settings().items() if value != before[name]] == [], backend
"""


@pytest.mark.slow
def test_neither_the_import_nor_a_first_run_nor_workers_leave_a_trace():
    python("-c", FRESH)

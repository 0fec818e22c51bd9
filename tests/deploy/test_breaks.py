"""Kills of either side at each point of the protocol, and sites that are late or gone."""

import os
import re
from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, TrainingError
from easyfl_ext.deploy import poll
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.server import resume, serve
from tests.deploy.in_process import AS_DEPLOYED, SIZES, InProcess, Killed, deployed, serve_until_finished
from tests.support import BASE, assert_identical, assert_same_run, register_problem, run

#: Both sides have a state, and so does the codec.
STATEFUL = {"algorithm": "feddyn", "compression.upload": "topk", "compression.ratio": 0.5, "checkpoint.every": 2}
MASKED = {"algorithm": "feddyn", "checkpoint.every": 2, "server.secure_aggregation": True}
PATIENT = {"server.turn_timeout": 5, "algorithm": "feddyn"}


@pytest.fixture(autouse=True)
def problem(monkeypatch):
    register_problem(sizes=SIZES)
    monkeypatch.setattr(poll, "PAUSE", 0)


def assert_as_unbroken(result, link, settings):
    is_masked = link.wire[0][0].request.terms.is_masked
    unbroken = run({**AS_DEPLOYED, **settings, "server.secure_aggregation": is_masked})
    assert_same_run(result, unbroken, personal=False)
    for name in link.sites:
        assert_identical(easyfl_ext.open_run(f"sites/{name}/server").client_model(name), unbroken.client_model(name))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [STATEFUL, MASKED], ids=["codec", "masks"])
def test_a_site_that_is_killed_after_every_answer_which_is_then_lost(settings):
    def carry(call, handle):
        link.restart(call.site)
        handle(call.payload)
        link.restart(call.site)
        return handle(call.payload)

    link = InProcess(local_sites({**BASE, **settings}), carry)
    assert_as_unbroken(serve({**BASE, **settings}, link, Path("server")), link, settings)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "steps"), [(STATEFUL, 3), (MASKED, 4)], ids=["codec", "masks"])
def test_a_server_that_is_killed_at_every_request(settings, steps):
    seen = set()

    def carry(call, handle):
        answer, instruction = handle(call.payload), call.instruction
        point = (call.request.step, instruction and (instruction.round_id, instruction.action))
        if call.site == "b" and point not in seen:
            seen.add(point)
            raise Killed
        return answer

    link = InProcess(local_sites({**BASE, **settings}), carry)
    result, kills = serve_until_finished({**BASE, **settings}, link)
    assert kills == steps + 2 * 3 + 1
    assert_as_unbroken(result, link, settings)


@pytest.mark.slow
def test_kills_of_either_side_before_and_after_each_file_that_it_writes(monkeypatch):
    settings, seen, replace = {"algorithm": "ditto", "checkpoint.every": 2}, set(), os.replace

    def kill_once(moment, path):
        point = moment, re.sub(r"[0-9a-f]{12,}", "", str(path))
        if point not in seen and not re.search("sites/[ac]/", str(path)):
            seen.add(point)
            raise Killed

    def replacing(source, target):
        kill_once("before", target)
        replace(source, target)
        kill_once("after", target)

    def carry(call, handle):
        while True:
            try:
                return handle(call.payload)
            except Killed:
                link.restart(call.site)

    link = InProcess(local_sites({**BASE, **settings}), carry)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replacing)
        result, kills = serve_until_finished({**BASE, **settings}, link)
    assert kills >= 10 and len(seen) - kills >= 10
    assert_as_unbroken(result, link, settings)


@pytest.mark.slow
def test_a_server_that_goes_back_to_an_older_checkpoint():
    settings = {**STATEFUL, "checkpoint.every": 1, "server.rounds": 5}

    def carry(call, handle):
        answer = handle(call.payload)
        if call.trains("c", 4):
            raise Killed
        return answer

    link = InProcess(local_sites({**BASE, **settings}), carry)
    with pytest.raises(Killed):
        serve({**BASE, **settings}, link, Path("server"))
    max(Path("server/checkpoints").glob("*.ckpt")).write_bytes(b"damaged")
    link = InProcess(local_sites({**BASE, **settings}))
    result = resume("server", link)
    assert link.wire[0][0].trains("a", 3)
    assert_as_unbroken(result, link, settings)
    assert len(list(Path("sites/a/server/checkpoints/turns").iterdir())) == 2


class Failing(easyfl_ext.registry.algorithms["feddyn"].client):
    def post_train(self):
        if (self.cid, self.conf.round_id) == ("b", 1):
            raise ValueError("not this round")
        super().post_train()


@pytest.mark.slow
def test_a_late_answer_leaves_no_trace_and_the_site_returns():
    def carry(call, handle):
        answer = handle(call.payload)
        return None if call.trains("b", 1) else answer

    result, link = deployed(PATIENT, carry)
    easyfl_ext.register_client(Failing)
    assert_identical(result, run({**AS_DEPLOYED, "algorithm": "feddyn", "server.on_client_error": "skip"}))
    assert [call.instruction.round_id for call, _ in link.wire[9:] if call.site == "b"] == [0, 0, 1, 2, 2, 2]


@pytest.mark.slow
def test_a_round_waits_for_the_least_number_of_sites():
    absences = iter([True] * 3)

    def carry(call, handle):
        return None if call.trains("b", 1) and next(absences, False) else handle(call.payload)

    result, link = deployed({**PATIENT, "server.min_sites": 3}, carry)
    assert [sum(call.trains(name, 1) for call, _ in link.wire) for name in SIZES] == [1, 4, 1]
    assert_identical(result, run({**AS_DEPLOYED, "algorithm": "feddyn"}))


@pytest.mark.slow
def test_a_site_that_misses_the_start_joins_later_and_one_that_misses_the_end_is_told_by_a_resume(caplog):
    def carry(call, handle):
        is_early = call.instruction is None or call.instruction.round_id == 0
        is_away = is_early if call.site == "c" else (call.site, call.request.step) == ("a", "finish")
        return None if is_away else handle(call.payload)

    class Sitting(BaseClient):
        def post_train(self):
            assert (self.cid, self.conf.round_id) != ("c", 0)

    result, link = deployed({"server.turn_timeout": 5, "server.min_sites": 2}, carry)
    assert "has not reached a" in caplog.text and not link.running["a"].is_finished
    link.carry, asked = lambda call, handle: handle(call.payload), len(link.wire)
    resume("server", link)
    assert [call.site for call, _ in link.wire[asked:]] == ["a"]
    assert_identical(easyfl_ext.load_model(link.running["a"].run_dir), result)
    easyfl_ext.register_client(Sitting)
    assert_identical(result, run({**AS_DEPLOYED, "server.on_client_error": "skip"}))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["state", "data"])
def test_a_site_that_is_not_as_it_was_is_found_out(loss):
    _, link = deployed({"algorithm": "feddyn", "server.rounds": 1})
    if loss == "state":
        for file in (link.running["a"].run_dir / "checkpoints/turns").iterdir():
            file.write_bytes(file.read_bytes()[:-1])
    else:
        register_problem(sizes={**SIZES, "a": 8})
        link.restart("a")
    with pytest.raises(TrainingError, match="missing or damaged" if loss == "state" else "data is not what"):
        resume("server", link, ["server.rounds=2"])

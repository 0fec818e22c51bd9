"""The clock and the newer algorithms beside each other, and beside classes that are older than they are."""

import pytest

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.schedules import AsynchronousServer
from tests.support import register_problem, run
from tests.tools.test_report import store, varied_keys


@pytest.mark.parametrize(("clock", "keys"), [({"clock": {"speeds": "equal"}}, ["clock.speeds"]), ({}, [])])
def test_a_report_shows_devices_that_differ_by_the_algorithms_defaults(clock, keys):
    store("a", {"test/accuracy": 50}, clock)
    store("b", {"test/accuracy": 50}, {"algorithm": "fedbuff", "clock": {"speeds": "lognormal"}})

    assert varied_keys() == ["algorithm", *keys]


def test_time_never_runs_backwards_after_a_question():
    times = []

    class Asking(AsynchronousServer):
        def pre_train(self):
            self.ask_clients("loss", self._clients)
            times.append(self._federation.schedule_state.get("seconds", 0))

        def post_train(self):
            times.append(self.round_metrics["clock/seconds"])

    register_problem()
    easyfl_ext.register_server(Asking)
    run({"clock.speeds": "lognormal", "server.clients_per_round": 1, "server.rounds": 4})

    assert times == sorted(times)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "feddyn", "server.mixins": ["fedbuff"]}, "which is asynchronous"),
        ({"algorithm": "heterofl", "heterofl.redraw": True, "client.mixins": ["feddyn"]}, "last width"),
        ({"algorithm": "pfedme", "client.mixins": ["moon"]}, "Put pfedme in front"),
        ({"algorithm": "pfedme", "client.mixins": ["fedproto"], "server.mixins": ["fedproto"]}, "Put pfedme in front"),
        ({"algorithm": "fedbabu", "client.mixins": ["perfedavg"]}, "plain steps"),
    ],
)
def test_refusals(settings, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run(settings)


def test_fedproto_beside_a_client_that_tunes():
    register_problem()
    result = run({"algorithm": "fedproto", "client.mixins": ["perfedavg"], "server.rounds": 1})

    assert "personal/loss" in result.history[0]

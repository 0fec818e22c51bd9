"""The clock and the newer algorithms beside each other, and beside classes that are older than they are."""

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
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
            times.append(self._federation.clock.now)

        def post_train(self):
            times.append(self.round_metrics["clock/seconds"])

    register_problem()
    easyfl_ext.register_server(Asking)
    run({"clock.speeds": "lognormal", "server.clients_per_round": 1, "server.rounds": 4})

    assert times == sorted(times)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "feddyn", "server.mixins": ["fedbuff"]}, "cannot be asynchronous"),
        ({"algorithm": "heterofl", "heterofl.redraw": True, "client.mixins": ["feddyn"]}, "last width"),
        ({"algorithm": "pfedme", "client.mixins": ["moon"]}, "Put pfedme in front"),
        ({"algorithm": "pfedme", "client.mixins": ["fedproto"]}, "Put pfedme in front"),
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


def test_older_helpers_and_attributes_keep_their_names():
    class Server(BaseServer):
        def _count_bytes(self, model):
            raise AssertionError

    class Client(BaseClient):
        def _finish_epoch(self, number):
            raise AssertionError

    class Noting(BaseClient):
        def post_train(self):
            super().post_train()
            self.training_loss = 0.5

    register_problem()
    easyfl_ext.register_server(Server, name="older")
    easyfl_ext.register_client(Client, name="older")
    easyfl_ext.register_client(Noting, name="noting")

    assert run({"server.name": "older", "client.name": "older", "server.rounds": 1}).history[0]["bytes/up"]
    assert len(run({"algorithm": "qfedavg", "client.mixins": ["noting"], "server.rounds": 2}).history) == 2

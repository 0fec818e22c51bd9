"""A key that a user's class reads stays theirs when a later release has a built-in one of that name."""

import pytest

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError
from easyfl_ext.algorithms.fedbuff import FedBuffServer
from tests.support import register_problem, run


def test_own_keys_named_as_newer_ones_are_passed_on_as_they_are():
    seen = []

    class Older(BaseServer):
        def post_train(self):
            conf = self.conf
            seen.append((conf.fedbuff, conf.get("fedasync"), conf.server.client_share, conf.clock))
            seen.append(len(self.selected_clients))

    register_problem()
    easyfl_ext.register_server(Older)

    result = run({"fedbuff": 10, "server.client_share": 25, "clock": "wall", "server.rounds": 1})

    assert seen == [(10, None, 25, "wall"), 4]
    assert "clock/seconds" not in result.history[0]


def test_a_class_that_builds_on_the_newer_algorithm_has_its_keys_checked():
    class Newer(FedBuffServer):
        def post_train(self):
            self.track("rate", self.conf.fedbuff.server_lr)

    easyfl_ext.register_server(Newer)

    assert easyfl_ext.load_config().fedbuff.server_lr == 1
    with pytest.raises(ConfigError, match="above 0"):
        easyfl_ext.load_config({"fedbuff.server_lr": -1})

"""`on_resume`, and a server that trains."""

import copy

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseServer
from tests.coordinator.test_resume import interrupted
from tests.support import assert_identical, assert_same_run, client_data, register_problem, run

PUBLIC = client_data({"public": 10}, seed=5)["public"]


def tune(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.zero_grad()
    functional.cross_entropy(model(PUBLIC["x"]), PUBLIC["y"]).backward()
    optimizer.step()


class WithoutGradients(BaseServer):
    def apply_update(self, mean, extras):
        tune(self._model)


class WithItsOwnSwitch(BaseServer):
    def apply_update(self, mean, extras):
        for name, parameter in self._model.named_parameters():
            parameter.copy_(mean[name])
        with torch.enable_grad():
            tune(self._model)


def test_a_server_trains_in_apply_update_under_enable_grad():
    register_problem()
    expected = copy.deepcopy(run({"server.rounds": 1}).model)
    tune(expected)
    easyfl_ext.register_server(WithItsOwnSwitch)
    assert_identical(run({"server.rounds": 1}), expected)
    easyfl_ext.register_server(WithoutGradients)
    with pytest.raises(easyfl_ext.TrainingError, match="enable_grad"):
        run()


def test_a_server_that_does_not_train_may_change_parameters_in_place():
    class InPlace(BaseServer):
        def apply_update(self, mean, extras):
            for name, parameter in self._model.named_parameters():
                parameter.copy_(mean[name])

    register_problem()
    plain = run()
    easyfl_ext.register_server(InPlace)
    assert_identical(run(), plain)


def test_on_resume_rebuilds_what_is_transient():
    calls = []

    class Scaled(BaseServer):
        transient = ("scale",)

        def pre_run(self):
            self.scale = 2

        def on_resume(self):
            calls.append(self._current_round)
            self.scale = 2

        def post_test(self):
            self.track("test/scaled", self.scale * self.round_metrics["test/loss"])

    register_problem()
    easyfl_ext.register_server(Scaled)
    settings = {"server.rounds": 4, "checkpoint.every": 2}
    whole = run(settings)
    interrupted(lambda: run(settings, task_id="x"), 3)
    assert calls == []
    assert_same_run(easyfl_ext.resume("runs/x"), whole)
    assert calls == [1]
    assert easyfl_ext.evaluate("runs/x") == whole.metrics

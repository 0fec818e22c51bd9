"""`privacy.unit: sample`: DP-SGD within each client."""

import copy
import math

import pytest
import torch
from omegaconf import OmegaConf
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, FederatedTensorDataset
from easyfl_ext.errors import ConfigError
from easyfl_ext.transport.base import Transport
from easyfl_ext.transport.simulation import Simulation
from tests.privacy.support import SEEDED, assert_confirmed, assert_deviation, crash, register_padded
from tests.support import Net, assert_close, assert_same_run, client_data, register_problem, run, seeded_model

PLAIN_SGD = {"privacy.unit": "sample", "privacy.epsilon": None, "client.optimizer.momentum": 0}
#: Three steps at a rate of a half, like the three rounds of `SEEDED`.
ONE_STEP = PLAIN_SGD | SEEDED | {"privacy.sample_rate": 0.5, "client.local_steps": 1, "privacy.turns": 3}


class Reusing(Net):
    """Opacus's hooks miss a weight that is used outside its layer."""

    def forward(self, x):
        return super().forward(x) + x @ self.encoder[0].weight[:3].T


def clipped_descent(model, x, y, steps, limit):
    model = copy.deepcopy(model)
    for _ in range(steps):
        totals = [torch.zeros_like(own) for own in model.parameters()]
        for row in (row for row in range(len(x)) if y[row] >= 0):
            loss = functional.cross_entropy(model(x[row : row + 1]), y[row : row + 1])
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            norm = torch.cat([own.flatten() for own in gradients]).norm()
            totals = [total + own * min(1, limit / norm) for total, own in zip(totals, gradients, strict=True)]
        for own, total in zip(model.parameters(), totals, strict=True):
            own.data -= 0.1 * total / len(x)
    return model


@pytest.mark.parametrize(("cls", "is_vectorized"), [(Net, True), (Reusing, False)])
def test_steps_equal_a_plain_loop_that_clips_each_sample(cls, is_vectorized):
    model, data = seeded_model(cls), client_data({"a": 9})
    data["a"]["y"][6] = -100
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(FederatedTensorDataset(data), FederatedTensorDataset(data))
    result = run(PLAIN_SGD | {"privacy.clip_norm": 1.2, "privacy.sample_rate": 1})
    assert_close(result, clipped_descent(model, data["a"]["x"], data["a"]["y"], 3, 1.2), 1e-6)
    assert OmegaConf.load(result.run_dir / "config.yaml").privacy.vectorized == is_vectorized


def test_each_step_has_the_accounted_noise_even_without_a_sample():
    register_padded(sizes={"a": 1})
    result = run(ONE_STEP | {"privacy.noise_seed": 3})
    privacy = result.summary["privacy"]
    assert 0 < sum("train/loss" in row for row in result.history) < 3
    assert_deviation(result.model.idle, 0.1 * privacy["noise_multiplier"] * 0.5 / (0.5 * 1) * math.sqrt(3))
    assert (privacy["steps"], privacy["unit"], privacy["relation"]) == (3, "sample", "zero_out")
    assert_confirmed(privacy["epsilon"], privacy)


def test_three_turns_of_a_step_cost_what_one_of_three_does():
    register_problem(sizes={"a": 5})
    once = {"server.rounds": 1, "privacy.turns": 1, "client.local_steps": 3}
    assert run(ONE_STEP).summary["privacy"] == run(ONE_STEP | once).summary["privacy"]


def test_rejected_turns_count_and_a_spent_client_is_left_out(monkeypatch):
    turns = []

    class Rejected(BaseClient):
        def post_train(self):
            turns.append(self.cid)
            self.model.head.bias.data[0] += math.nan if self.cid == "a" else 0

    class Favouring(BaseServer):
        def selection(self, clients, count):
            return [clients[0], clients[1 + self._current_round % 3]]

    register_problem()
    easyfl_ext.register_client(Rejected)
    easyfl_ext.register_server(Favouring)
    result = easyfl_ext.resume(crash(monkeypatch, ONE_STEP | {"server.rounds": 5, "checkpoint.every": 1}))
    assert "".join(turns) == "abacadbc" and result.summary["privacy"]["steps"] == 3


def test_a_sample_with_a_nan_gradient_adds_nothing():
    class Spoilt(BaseClient):
        def compute_loss(self, batch):
            return super().compute_loss(batch) * (math.nan if batch[1][0] == 0 else 1)

    model, data = register_problem(sizes={"a": 9})
    easyfl_ext.register_client(Spoilt)
    x, y = data["a"]["x"], data["a"]["y"]
    assert (y == 0).any()
    result = run(PLAIN_SGD | {"privacy.clip_norm": 1.2, "privacy.sample_rate": 1})
    assert_close(result, clipped_descent(model, x, torch.where(y == 0, -100, y), 3, 1.2), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "calls"),
    [
        *((name, 1) for name in ("fedprox", "fedadam", "fedper", "feddyn", "scaffold", "moon")),
        *((name, 1) for name in ("fedsam", "fedexp", "fedbabu", "lgfedavg", "apfl")),
        ("fedrep", 2),
        ("ditto", 2),
    ],
)
def test_an_algorithm_is_charged_for_all_its_steps_and_resumes(algorithm, calls, monkeypatch):
    register_padded()
    settings = ONE_STEP | {"algorithm": algorithm, "checkpoint.every": 1, "server.clients_per_round": 4}
    settings["lgfedavg.global_param"] = ["head", "idle"]
    whole = run(settings)
    assert whole.model.idle.all() and whole.summary["privacy"]["steps"] == 3 * calls
    monkeypatch.setattr(Simulation, "train", Transport.train)
    assert_same_run(whole, easyfl_ext.resume(crash(monkeypatch, settings)), personal=False)


@pytest.mark.slow
def test_perfedavg_is_charged_for_both_steps_of_a_pair():
    register_padded()
    result = run(ONE_STEP | {"client.local_steps": None, "server.clients_per_round": 4}, algorithm="perfedavg")
    assert result.model.idle.all() and result.summary["privacy"]["steps"] == 3 * 2 * 2


def test_a_robust_rule_and_a_waiting_attack_only_see_what_is_private_already():
    register_problem()
    more = {"server.aggregation_strategy": "median", "attack.type": "ipm", "attack.share": 0.25}
    assert run(ONE_STEP | more).summary["privacy"]["epsilon"] <= 2


def test_a_turn_cannot_take_more_steps_than_it_was_charged_for():
    class Longer(BaseServer):
        def client_config(self):
            return super().client_config() | {"local_steps": 2}

    register_problem()
    easyfl_ext.register_server(Longer)
    with pytest.raises(ConfigError, match="more steps than its privacy budget"):
        run(ONE_STEP)

"""Small clients whose weights are never formed give what a plain PyTorch loop gives."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, FederatedTensorDataset
from easyfl_ext.client import Penalty
from easyfl_ext.training.fast.stacked_factors import Factors, StepRule
from easyfl_ext.version import begun_in
from tests.support import assert_close, assert_identical, register_problem, run, seeded_model
from tests.training.cpu_graphs import paths

#: One batch holds a whole client, so the loop below needs no order. The largest outgrows its factors in its third step.
SIZES, EPOCHS, RATE = {"a": 3, "b": 12, "c": 5, "d": 5, "e": 1, "f": 7}, 3, 0.1
CONF = {
    "execution.batched": True,
    "server.rounds": 2,
    "server.clients_per_round": len(SIZES),
    "client.batch_size": 12,
    "client.local_epoch": EPOCHS,
    "client.optimizer.momentum": 0,
}


class Wide(nn.Module):
    """The factors of its middle layer have room for 32 rows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, 3))
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, x):
        return self.layers(x * self.scale)


def train(settings=None):
    return run(CONF | (settings or {}))


def plain_loop(model, data, mu=0.0, limit=None, is_equal=False, rounds=2, **sgd):
    """The model after some rounds, and how many updates were clipped."""
    model, clipped = copy.deepcopy(model), 0
    for _ in range(rounds):
        start, changes, weights = nn.utils.parameters_to_vector(model.parameters()).detach(), [], []
        for samples in data.values():
            own = copy.deepcopy(model)
            optimizer = torch.optim.SGD(own.parameters(), RATE, **sgd)
            for _ in range(EPOCHS):
                optimizer.zero_grad()
                pull = (nn.utils.parameters_to_vector(own.parameters()) - start).square().sum() * mu / 2
                (functional.cross_entropy(own(samples["x"].double()), samples["y"]) + pull).backward()
                optimizer.step()
            change = nn.utils.parameters_to_vector(own.parameters()).detach() - start
            if limit and change.norm() > limit:
                change, clipped = change * limit / change.norm(), clipped + 1
            changes.append(change)
            weights.append(1 if is_equal else len(samples["y"]))
        mean = sum(weight * change for weight, change in zip(weights, changes, strict=True)) / sum(weights)
        nn.utils.vector_to_parameters(start + mean, model.parameters())
    return model, clipped


@pytest.mark.wide
@pytest.mark.parametrize(
    ("mu", "sgd", "limit"),
    [
        (0.3, {"momentum": 0.9, "weight_decay": 0.05}, 0.9),
        (0.0, {}, None),
        (0.3, {}, None),
        (0.0, {"weight_decay": 0.05}, None),
        (0.3, {"weight_decay": 0.05}, 0.4),
        (0.0, {"momentum": 0.9}, 0.9),
    ],
)
def test_unequal_clients_equal_a_plain_loop(mu, sgd, limit):
    model, data = register_problem(seeded_model(Wide).double(), SIZES)
    settings = {f"client.optimizer.{key}": value for key, value in sgd.items()} | {"server.clip_norm": limit}
    result = train({"algorithm": "fedprox", "fedprox.mu": mu, **settings})
    expected, clipped = plain_loop(model, data, mu, limit, **sgd)
    assert_close(result, expected, 1e-12)
    assert not limit or 0 < clipped < 2 * len(SIZES)
    assert paths(result) == {"factored": 2 * (len(SIZES) * EPOCHS - 1), "stacked": 2}


@pytest.mark.wide
@pytest.mark.parametrize("decay", [0.0, 0.05])
def test_a_private_run_clips_as_a_plain_loop_does(decay):
    model, data = register_problem(seeded_model(Wide).double(), SIZES)
    settings = {"privacy": {"epsilon": 2, "clip_norm": 0.4, "noise_seed": 1, "log_raw_figures": True}}
    settings |= {"server.rounds": 1, "client.optimizer.weight_decay": decay}
    result, noise_alone = train(settings), train(settings | {"client.optimizer.lr": 1e-300})
    expected, clipped = plain_loop(model, data, limit=0.4, is_equal=True, rounds=1, weight_decay=decay)
    for name, start in model.named_parameters():
        moved = result.model.get_parameter(name) - noise_alone.model.get_parameter(name)
        torch.testing.assert_close(moved, expected.get_parameter(name) - start, rtol=0, atol=1e-12)
    assert 0 < clipped < len(SIZES)
    assert result.history[-1]["train/unclipped"] == pytest.approx(1 - clipped / len(SIZES))
    assert paths(result)["factored"]


def test_rows_that_cancel_cannot_move_the_others_sum_beyond_the_bound():
    """The second client's change is exactly zero, and its rows are large enough to swamp the first one's digits."""
    generator, limit = torch.Generator().manual_seed(0), 0.01
    gradients, inputs = torch.randn(2, 2, 2, 64, generator=generator)
    gradients[1], inputs[1] = gradients[1, 0] * torch.tensor([[1e4], [-1e4]]), inputs[1, 0] * 1e4
    factors = Factors(torch.zeros(64, 64), 2, 2, StepRule(1.0))
    factors.step(slice(0, 2), [(gradients, inputs)])
    scale = min(1.0, limit / float(factors.norms()[1]))
    both, alone = (factors.weighted_sum(torch.tensor([1.0, own])) for own in (scale, 0.0))
    assert (both - alone).norm() <= limit


def test_a_clients_norm_does_not_depend_on_its_neighbours():
    gradients, inputs = torch.randn(2, 2, 30, 64, generator=torch.Generator().manual_seed(0))
    factors = Factors(torch.zeros(64, 64), 2, 32, StepRule(1.0))
    factors.step(slice(1, 2), [(gradients[1:, :2], inputs[1:, :2])])
    alone = float(factors.norms()[1])
    factors.step(slice(0, 1), [(gradients[:1], inputs[:1])])
    assert float(factors.norms()[1]) == pytest.approx(alone, rel=1e-12)


class Watching(BaseClient):
    def post_train(self):
        self.track("moved", self.parameter_changes()["layers.2.weight"].norm())


class Tilted(BaseClient):
    self_contained = True

    def penalty(self):
        return Penalty(0.3, {"layers.2.weight": torch.full((64, 64), ord(self.cid) / 1e4)})


@pytest.mark.wide
@pytest.mark.parametrize(
    ("client", "settings"),
    [
        (Watching, {}),
        (Tilted, {}),
        (BaseClient, {"server.aggregation_strategy": "median"}),
        (BaseClient, {"compression.upload": "topk"}),
        (BaseClient, {"client.local_test": True}),
    ],
)
def test_whatever_needs_a_clients_weights_gets_them(client, settings):
    register_problem(seeded_model(Wide).double(), SIZES)
    easyfl_ext.register_client(client)
    stacked, ordinary = train(settings), train({**settings, "execution.batched": False})
    assert_close(stacked, ordinary, 1e-12)
    assert stacked.history[-1] | {"round_seconds": 0} == pytest.approx(ordinary.history[-1] | {"round_seconds": 0})
    assert paths(stacked)["stacked"] >= 2 * len(SIZES) * (EPOCHS - 1)


def test_clients_that_are_sent_different_weights_start_from_them():
    class Personal(easyfl_ext.BaseServer):
        def weights_for_client(self, cid):
            return {"layers.2.weight": self._model.layers[2].weight.detach() * ord(cid) / 100}

    register_problem(seeded_model(Wide).double(), dict.fromkeys("abcd", 4))
    easyfl_ext.register_server(Personal)
    stacked, ordinary = (train({"server.clients_per_round": 4, "execution.batched": flag}) for flag in (True, False))
    assert_close(stacked, ordinary, 1e-12)
    assert paths(stacked).keys() == {"stacked"}


def test_a_client_that_diverges_is_dropped_alone(caplog):
    model, data = register_problem(seeded_model(Wide), SIZES)
    model.layers[1] = nn.Identity()
    data["c"]["x"] *= 1e30
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(FederatedTensorDataset(data), None)
    result = train()
    del data["c"]
    assert_close(result.model.double(), plain_loop(model.double(), data)[0])
    assert "Client 'c' returned NaN or infinity" in caplog.text


@pytest.mark.slow
def test_a_seed_has_one_result_on_workers_and_across_a_resume():
    register_problem(seeded_model(Wide), SIZES)
    settings = {"client.batch_size": 2, "server.clip_norm": 0.5, "client.optimizer.momentum": 0.9}
    whole, first = train(settings), train({**settings, "server.rounds": 1})
    assert paths(whole)["factored"]
    assert_identical(whole, train({**settings, "execution.backend": "process", "execution.workers": 2}))
    assert_identical(whole, easyfl_ext.resume(first.run_dir, {"server.rounds": 2}))


def test_a_run_that_a_release_began_goes_on_forming_its_clients():
    register_problem(seeded_model(Wide), SIZES)
    with begun_in(2):
        assert paths(train()).keys() == {"stacked"}

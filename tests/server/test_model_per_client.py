"""A server's `weights_for_client`, against a plain loop."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError, TrainingError
from easyfl_ext.weights import moved
from tests.deploy.in_process import AS_DEPLOYED, deployed, with_reply
from tests.support import SIZES, assert_close, assert_identical, client_data, register_problem, run, weights

ONE_BATCH = {"client.batch_size": 64, "client.optimizer.momentum": 0, "client.optimizer.weight_decay": 0}


class Apart(BaseServer):
    """Each client goes on from its own model. It counts on `pre_run`, which a site's folder has never run."""

    def pre_run(self):
        self.models = {}

    def weights_for_client(self, cid):
        return self.models.get(cid, {})

    def combine_groups(self, groups, start):
        for cid, group in groups.items():
            self.models[cid] = moved(start | self.models.get(cid, {}), group.update)
        return {}


def trained_alone(model, data, rounds=3, steps=2, mu=0.0):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(rounds):
        sent = [weight.detach().clone() for weight in model.parameters()]
        for _ in range(steps):
            optimizer.zero_grad()
            drift = sum((weight - old).square().sum() for weight, old in zip(model.parameters(), sent, strict=True))
            (functional.cross_entropy(model(data["x"]), data["y"]) + mu / 2 * drift).backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("path", [{"execution.batched": False}, {"execution.batched": True}], ids=str)
def test_each_client_trains_and_is_tested_with_its_own_model(path):
    initial, data = register_problem()
    easyfl_ext.register_server(Apart)

    result = run(ONE_BATCH | path | {"client.local_epoch": 2, "client.mixins": ["fedprox"], "fedprox.mu": 0.5})

    test, losses = client_data(dict.fromkeys(SIZES, 5), seed=1), []
    for cid in SIZES:
        expected = trained_alone(initial, data[cid], mu=0.5)
        assert_close(result.client_model(cid), expected)
        losses.append(functional.cross_entropy(expected(test[cid]["x"]), test[cid]["y"]).item())
    assert result.metrics["personal/loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert_identical(result, initial)
    size = sum(weight.nbytes for weight in initial.parameters())
    assert {(row["bytes/down"], row["bytes/up"]) for row in result.history} == {(4 * size, 4 * size)}


@pytest.mark.slow
def test_a_resume_and_an_export_have_each_clients_model():
    register_problem()
    easyfl_ext.register_server(Apart)
    whole, half = run({"server.clients_per_round": 3}), run({"server.clients_per_round": 3, "server.rounds": 1})

    resumed = easyfl_ext.resume(half.run_dir, {"server.rounds": 3})
    easyfl_ext.export(resumed.run_dir, "out", client="b")

    for cid in SIZES:
        assert_identical(easyfl_ext.open_run(resumed.run_dir).client_model(cid), whole.client_model(cid))
    assert_identical(load_file("out/model.safetensors"), dict(weights(whole.client_model("b"))))


def test_sites_train_side_by_side_and_each_is_left_with_its_own_model():
    register_problem()
    easyfl_ext.register_server(Apart)
    simulated, (result, link) = run(AS_DEPLOYED), deployed()

    assert result.metrics == simulated.metrics
    for cid, site in link.running.items():
        assert_identical(easyfl_ext.open_run(site.run_dir).client_model(cid), simulated.client_model(cid))


@pytest.mark.slow
def test_a_site_cannot_move_anothers_model():
    def carry(call, handle):
        answer = handle(call.payload)
        return with_reply(answer, lambda reply: setattr(reply, "group", "b")) if call.trains("a") else answer

    initial, data = register_problem()
    easyfl_ext.register_server(Apart)

    _, link = deployed(ONE_BATCH | {"server.min_sites": 3}, carry)

    own = {cid: easyfl_ext.open_run(link.running[cid].run_dir).client_model(cid) for cid in "ab"}
    assert_identical(own["a"], initial)
    assert_close(own["b"], trained_alone(initial, data["b"], steps=1))


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        (None, "must return a dict"),
        ({"head.wieght": torch.zeros(3, 5)}, "head.weight"),
        ({"head.bias": torch.zeros(1)}, r"the global one's shape, \(3,\)"),
    ],
)
def test_what_does_not_fit_the_model_is_named(returned, reason):
    register_problem()
    easyfl_ext.register_server(type("Own", (BaseServer,), {"weights_for_client": lambda self, cid: returned}))

    with pytest.raises(TrainingError, match=reason):
        run()


def test_the_hook_alone_is_refused_with_privacy_by_client():
    easyfl_ext.register_server(type("Own", (BaseServer,), {"weights_for_client": lambda self, cid: {}}))

    with pytest.raises(ConfigError, match=r"Own.weights_for_client.*one plain sum"):
        easyfl_ext.check({"privacy.epsilon": 2, "privacy.clip_norm": 1})

"""The batched path gives each client's own result, and applies only where that is certain."""

import logging

import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient
from tests.support import Net, assert_identical, register_problem, run, seeded_model, without_times
from tests.training.cpu_graphs import paths


class Wide(nn.Module):
    """Its middle layer is wide enough for deferred updates, and it changes that layer's output in place."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 64, bias=False), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(inplace=True))
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.encoder(x.view(-1, 4)))


class Tangled(nn.Module):
    """A layer used twice and on sequences, a weight used directly, other layers, and frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Linear(1, 48), nn.Linear(48, 48), nn.LayerNorm(48)
        self.convolution, self.unused, self.head = nn.Conv1d(4, 1, 1), nn.Linear(2, 2), nn.Linear(48, 3)
        self.embed.bias.requires_grad_(False)

    def forward(self, x):
        hidden = self.norm(self.mix(torch.tanh(self.mix(self.embed(x.unsqueeze(-1))))))
        hidden = hidden - hidden.mean(0)
        return self.head(self.convolution(hidden @ self.mix.weight).squeeze(1))


def was_batched(result):
    return yaml.safe_load((result.run_dir / "config.yaml").read_text())["execution"]["batched"]


@pytest.mark.slow
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.sampled_from([1, 5, 8, 8, 8, 13]), min_size=2, max_size=7),
    model=st.sampled_from([Wide, Tangled]),
    algorithm=st.sampled_from(["fedavg", "fedavg", "fedprox", "feddyn", "scaffold", "fednova", "fedper", "fedadam"]),
    momentum=st.sampled_from([0, 0, 0.9]),
    decay=st.sampled_from([0, 0, 0.05]),
    length=st.sampled_from([{}, {"client.local_epoch": 3}, {"client.local_steps": 5}]),
)
def test_batched_equals_ordinary(sizes, model, algorithm, momentum, decay, length, caplog):
    register_problem(seeded_model(model).double(), {str(client): size for client, size in enumerate(sizes)})
    conf = {"algorithm": algorithm, "server.clients_per_round": len(sizes), "server.rounds": 2, **length}
    conf |= {"client.optimizer": {"momentum": momentum, "weight_decay": decay, "lr_type": "poly"}}

    stacked = run({**conf, "execution.batched": True})
    ordinary = run({**conf, "execution.batched": False})

    assert was_batched(stacked)
    assert paths(stacked).keys() <= {"stacked", "factored"}
    assert sum(paths(stacked).values()) == paths(ordinary)["ordinary"]
    assert "A stack of clients failed" not in caplog.text
    for cid in stacked.clients:
        first, second = (result.client_model(cid).state_dict() for result in (stacked, ordinary))
        torch.testing.assert_close(first, second, rtol=0, atol=1e-9)
    assert without_times(stacked.history)[-1] == pytest.approx(without_times(ordinary.history)[-1])


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class PeeksAtItsWeight(Wide):
    def forward(self, x):
        return super().forward(x) / self.encoder[2].weight.detach().norm()


class OwnLoss(BaseClient):
    def compute_loss(self, batch):
        return 2 * super().compute_loss(batch)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "client", "conf", "reason"),
    [
        (Net(dropout=0.5), BaseClient, {}, "random numbers"),
        (Net(norm=True), BaseClient, {}, "BatchNorm"),
        (Branching(), BaseClient, {}, "vmap cannot run"),
        (Counting(), BaseClient, {}, "changes its own buffers or attributes"),
        (PeeksAtItsWeight(), BaseClient, {}, "differs from an ordinary one"),
        (Net(), OwnLoss, {}, "OwnLoss overrides compute_loss"),
        (Net(), BaseClient, {"client.optimizer.type": "Adam"}, "not SGD"),
        (Net(), BaseClient, {"client.clip_grad": 1}, "clip_grad"),
    ],
)
def test_what_is_not_certain_takes_the_ordinary_path_and_says_why(model, client, conf, reason, caplog):
    register_problem(model)
    easyfl_ext.register_client(client)
    assert not was_batched(run({**conf, "execution.batched": True, "server.rounds": 1}))
    assert reason in caplog.text


def test_a_client_that_changes_its_config_in_init_trains_by_itself_and_the_log_says_so(caplog):
    class Slow(BaseClient):
        def __init__(self, *args):
            super().__init__(*args)
            self.conf.optimizer.lr /= ord(self.cid)

    register_problem(sizes={"a": 8, "b": 8})
    easyfl_ext.register_client(Slow)
    torch.testing.assert_close(*(run({"execution.batched": flag}).model.state_dict() for flag in (True, False)))
    assert caplog.text.count("A stack of clients failed, so they take the ordinary path: a client has its own") == 1


def test_a_model_that_a_server_brings_in_is_tried_too(caplog):
    class Swapping(easyfl_ext.BaseServer):
        def pre_train(self):
            if self._current_round == 1:
                self.set_model(seeded_model(Counting))

    register_problem()
    easyfl_ext.register_server(Swapping)
    assert_identical(run({"execution.batched": True}), run({"execution.batched": False}))
    assert caplog.text.count("ordinary path with the server's new model") == 1


def test_auto_batches_many_small_clients_and_the_stored_config_repeats_it(caplog):
    caplog.set_level(logging.INFO)
    register_problem(sizes={str(client): 6 for client in range(12)})
    result = run({"server.clients_per_round": 12})
    assert was_batched(result)
    assert paths(result) == {"stacked": 3 * 12 * 2}
    assert "on the batched path" in caplog.text
    assert_identical(easyfl_ext.run(result.run_dir / "config.yaml"), result)


def test_a_view_after_a_convolution_falls_back_from_channels_last():
    layouts = set()

    class Viewing(nn.Module):
        def __init__(self, flatten):
            super().__init__()
            self.convolution, self.head, self.flatten = nn.Conv2d(1, 2, 5, 4), nn.Linear(72, 10), flatten

        def forward(self, x):
            hidden = self.convolution(x)
            if len(x) == 4:
                layouts.add((self.flatten, hidden.is_contiguous()))
            return self.head(getattr(hidden, self.flatten)(len(x), -1))

    results = []
    for flatten in ("view", "reshape"):
        easyfl_ext.register_model(seeded_model(Viewing, flatten=flatten))
        results.append(run({"data.samples_per_client": 8, "server.rounds": 1}).model.state_dict())
    assert layouts == {("view", True), ("reshape", False)}
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)

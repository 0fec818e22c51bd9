"""`local_keys` whose shapes differ from client to client."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.server import MODEL
from tests.plain_support import InOrder, batches, mean, state
from tests.support import (
    SIZES,
    assert_close,
    assert_identical,
    assert_same_run,
    client_data,
    register_problem,
    run,
    seeded_model,
)
from tests.transport.over_bytes import use_bytes

CLASSES = {"a": 3, "b": 4, "c": 6, "d": 5}


def own_head(cid):
    head = nn.Linear(5, CLASSES[cid])
    nn.init.constant_(head.bias, 0)
    head.weight.data = torch.linspace(-1, 1, head.weight.numel()).view_as(head.weight)
    return head


class Keeping(BaseClient):
    @classmethod
    def local_keys(cls, model, conf):
        return [name for name in model.state_dict() if name.startswith("head.")]


class Shaping(Keeping):
    def shape_local_parts(self, model):
        model.head = own_head(self.cid)


class Swapping(Keeping):
    """Without the hook: it swaps the layer once, and finds its size there from then on."""

    def decompression(self):
        super().decompression()
        if not hasattr(self, "has_swapped"):
            self.model.head, self.has_swapped = own_head(self.cid), True
        assert self.model.head.out_features == CLASSES[self.cid]


class Deepening(Keeping):
    """Random layers under names that the global model lacks, and an optimiser that lasts."""

    def shape_local_parts(self, model):
        model.head = nn.Sequential(nn.Linear(5, CLASSES[self.cid]), nn.Tanh(), nn.Linear(CLASSES[self.cid], 3))

    def load_optimizer(self, conf):
        if not hasattr(self, "adam"):
            self.adam = torch.optim.Adam(self.model.parameters(), lr=0.01)
        return self.adam


@pytest.mark.parametrize("client", [Shaping, Swapping])
def test_training_and_personal_figures_follow_a_plain_loop(client):
    initial, data, test = seeded_model(), client_data(), client_data(seed=1)
    easyfl_ext.register_model(initial)
    easyfl_ext.register_dataset(InOrder(data), InOrder(test))
    easyfl_ext.register_client(client)
    models = {cid: nn.Sequential(copy.deepcopy(initial.encoder), own_head(cid)) for cid in data}
    for _ in range(3):
        for cid, model in models.items():
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x, y in batches(data[cid], 4):
                optimizer.zero_grad()
                functional.cross_entropy(model(x), y).backward()
                optimizer.step()
        body = mean([state(model[0]) for model in models.values()], list(SIZES.values()))
        for model in models.values():
            model[0].load_state_dict(body)

    result = run({"client.optimizer": {"momentum": 0, "weight_decay": 0}})

    for cid, model in models.items():
        assert_close(nn.Sequential(*result.client_model(cid).children()), model)
    losses = [functional.cross_entropy(models[cid](own["x"]), own["y"], reduction="sum") for cid, own in test.items()]
    assert result.metrics["personal/loss"] == pytest.approx(sum(losses).item() / sum(SIZES.values()), abs=1e-5)
    assert result.history[0]["bytes/up"] == len(SIZES) * 25 * 4


@pytest.mark.parametrize("client", [Swapping, pytest.param(Deepening, marks=pytest.mark.slow)])
def test_a_resume_and_messages_give_the_same_run(client, monkeypatch):
    register_problem(seeded_model(norm=True))
    easyfl_ext.register_client(client)
    settings = {"server.clients_per_round": 3}
    whole, half = run(settings), run({**settings, "server.rounds": 1})
    assert_same_run(easyfl_ext.resume(half.run_dir, ["server.rounds=3"]), whole)
    assert_identical(easyfl_ext.open_run(half.run_dir).client_model("c"), whole.client_model("c"))
    use_bytes(monkeypatch)
    assert_same_run(run(settings), whole, personal=False)


@pytest.mark.slow
@pytest.mark.parametrize("client", [Swapping, Deepening])
def test_workers_give_the_same_run(client):
    register_problem()
    easyfl_ext.register_client(client)
    assert_same_run(run({"execution.backend": "process", "execution.workers": 2}), run())


@pytest.mark.slow
@pytest.mark.parametrize("client", [Shaping, Deepening])
def test_a_server_that_keeps_uploads_never_sees_them(client):
    initial, _ = register_problem()

    class Curious(BaseServer):
        keep_uploads = True

        def apply_update(self, mean, extras):
            for model in self.get_client_uploads()[MODEL].values():
                assert_identical(model.head, initial.head)
            super().apply_update(mean, extras)

    easyfl_ext.register_client(client)
    streamed = run()
    easyfl_ext.register_server(Curious)
    assert_close(run(), streamed)


@pytest.mark.slow
def test_a_stack_gives_way_to_a_client_that_has_changed_its_shape(caplog):
    class Growing(Keeping):
        def post_train(self):
            if self.conf.round_id == 0:
                self.model.head = own_head(self.cid)

    register_problem()
    easyfl_ext.register_client(Growing)
    stacked, plain = run({"execution.batched": True}), run({"execution.batched": False})
    assert "has a shape of its own" in caplog.text
    for cid in SIZES:
        assert_close(stacked.client_model(cid), plain.client_model(cid))

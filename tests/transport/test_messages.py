"""Messages alone carry a whole run, to the same bits as the simulation's shortcuts."""

from dataclasses import asdict

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, TrainingError, messages
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.server import MODEL
from easyfl_ext.weights import Layout
from tests.algorithms.mas.mas_support import register_tasks
from tests.algorithms.sgdmf import test_sgdmf
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    assert_identical,
    assert_same_run,
    mostly_slow,
    register_problem,
    run,
    seeded_model,
)
from tests.transport.over_bytes import use_bytes

#: Stacking clients needs their data in one place.
UNSTACKED = {"execution.batched": False, "server.clients_per_round": 3}


def assert_same_over_bytes(monkeypatch, start):
    inline = start()
    transports = use_bytes(monkeypatch)
    over_bytes = start()
    assert transports[0].sent
    assert_same_run(inline, over_bytes, personal=False)
    return over_bytes, transports[0]


@pytest.mark.parametrize("algorithm", mostly_slow(name for name in CLASSIFICATION_ALGORITHMS if name != "centralized"))
@pytest.mark.wide
def test_every_classification_algorithm(algorithm, monkeypatch):
    register_problem(seeded_model(norm=True, dropout=0.2))
    settings = {**UNSTACKED, "data.validation_split": 0.2, "metrics": ["f1", "auc"], "client.local_test": True}
    assert_same_over_bytes(monkeypatch, lambda: run(settings, algorithm=algorithm))


@pytest.mark.parametrize("test_mode", ["test_in_server", "test_in_client"])
def test_mas_through_its_split(test_mode, monkeypatch):
    register_tasks(shuffled=True)
    settings = {**UNSTACKED, "mas.merge_rounds": 1, "test_mode": test_mode}
    result, _ = assert_same_over_bytes(monkeypatch, lambda: run(settings, algorithm="mas"))
    assert len(result.summary["groups"]) == 2


@pytest.mark.parametrize("partition", ["horizontal", "vertical"])
def test_private_matrix_factorisation(partition, monkeypatch):
    test_sgdmf.register()
    settings = {"sgdmf.partition": partition, "sgdmf.noise_seed": 1, "sgdmf.expected_ratings": 500}
    result, _ = assert_same_over_bytes(monkeypatch, lambda: test_sgdmf.run(settings))
    assert "the server cannot see" in result.summary["privacy"]["guarantee"]


@pytest.mark.parametrize(
    "settings",
    [
        {"compression.upload": "topk", "compression.ratio": 0.3},
        {"server.clip_norm": 0.05, "server.dropout_rate": 0.3},
        {"server.aggregation_strategy": "median"},
    ],
    ids=str,
)
def test_transforms_and_rules(settings, monkeypatch):
    register_problem()
    assert_same_over_bytes(monkeypatch, lambda: run({**UNSTACKED, **settings}))


def test_a_cohort_large_enough_to_be_summed_in_chunks(monkeypatch):
    register_problem(sizes={f"c{number}": 4 + number % 3 for number in range(50)})
    assert_same_over_bytes(monkeypatch, lambda: run({**UNSTACKED, "server.clients_per_round": 49, "server.rounds": 1}))


def test_an_easyfl_style_pair_with_a_client_that_fails_and_one_that_diverges(monkeypatch):
    class Counting(BaseClient):
        turns = 0

        def post_train(self):
            self.turns += 1
            self.track("turns", self.turns)
            if (self.cid, self.conf.round_id) == ("a", 1):
                raise ValueError("no luck")
            if (self.cid, self.conf.round_id) == ("b", 1):
                self.model.head.bias.data.fill_(torch.nan)

    class Listing(BaseServer):
        def aggregation(self):
            models = list(self.get_client_uploads()[MODEL].values())
            self.set_model(self.aggregate(models, [1.0] * len(models)), load_dict=True)

    register_problem()
    easyfl_ext.register_client(Counting)
    easyfl_ext.register_server(Listing)
    result, _ = assert_same_over_bytes(monkeypatch, lambda: run({"server.on_client_error": "skip"}))
    # The two turns that were not accepted left no state behind.
    assert [row["turns"] for row in result.history] == [1, 2, 2.5]


def test_only_a_simulation_looks_into_a_client(monkeypatch):
    class Prying(BaseServer):
        def post_train(self):
            self.selected_clients[0].train_loss  # noqa: B018

    register_problem()
    easyfl_ext.register_server(Prying)
    use_bytes(monkeypatch)
    with pytest.raises(ConfigError, match=r"cannot read a client's 'train_loss'.*only messages"):
        run()


def test_a_message_survives_its_encoding():
    weights = {"w": torch.randn(2, 3).bfloat16().t(), "count": torch.tensor(3)}
    sent = Instruction("test", 4, weights, Layout(("w",), ("count",), ()), {"a": {"b": [1, None]}}, {"key": b"\0k"})
    received = messages.decode(messages.encode(sent))
    assert_identical(received.weights, weights)
    assert {**asdict(received), "weights": None} == {**asdict(sent), "weights": None}

    reply = Reply("c", extras={"sums": {"x": torch.ones(2)}}, weight=float("inf"))
    reply.tracked.add("train/loss", 0.1, 3)
    back = messages.decode(messages.encode(reply))
    assert (back.weight, back.tracked.sums()) == (reply.weight, reply.tracked.sums())
    assert back.extras["sums"]["x"].tolist() == [1, 1]


def test_a_message_takes_no_object():
    with pytest.raises(TrainingError, match="Its broadcast holds more"):
        messages.encode(Instruction("train", 0, {}, Layout((), (), ()), {}, {"teacher": nn.Linear(1, 1)}))

"""Cyclic training and gossip against plain PyTorch."""

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import FederatedTensorDataset
from tests.plain_support import fix_cohorts, state, with_state
from tests.support import BASE, assert_close, client_data, run, seeded_model

DATA = client_data({"a": 7, "b": 12, "c": 20, "d": 9, "e": 5})
CLIENTS, MODEL_BYTES = list(DATA), 43 * 4
PLAIN = {"client": {"batch_size": 64, "local_epoch": 2, "optimizer": {"lr": 0.3, "momentum": 0, "weight_decay": 0}}}
GOSSIP = PLAIN | {"algorithm": "gossip", "server.clients_per_round": len(DATA), "server.test_every": 3}


@pytest.fixture
def model():
    easyfl_ext.register_model(model := seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(DATA), FederatedTensorDataset(DATA))
    return model


def trained(model, weights, cid):
    model = with_state(model, weights)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(model(DATA[cid]["x"]), DATA[cid]["y"]).backward()
        optimizer.step()
    return state(model)


def average(models):
    return {name: sum(model[name] for model in models) / len(models) for name in models[0]}


def assert_models(result, models):
    for cid, expected in models.items():
        torch.testing.assert_close(state(result.client_model(cid)), expected)
    torch.testing.assert_close(state(result.model), average(list(models.values())))


def test_cyclic_hands_one_model_round(model):
    weights = state(model)
    for cid in [*CLIENTS, "a", "b"]:
        weights = trained(model, weights, cid)

    result = run(PLAIN | {"algorithm": "cyclic", "server.rounds": 7, "server.test_every": 7})

    torch.testing.assert_close(state(result.model), weights)
    assert {(row["bytes/up"], row["bytes/down"]) for row in result.history} == {(MODEL_BYTES, MODEL_BYTES)}


def test_gossip_on_a_complete_graph_is_plain_averaging(model):
    result = run(GOSSIP | {"gossip.graph": "complete"})

    averaged = run(GOSSIP | {"algorithm": "fedavg", "server.aggregation_strategy": "equal"}).model
    for own in (result.model, *map(result.client_model, CLIENTS)):
        assert_close(own, averaged)
    assert {row["bytes/up"] + row["bytes/down"] for row in result.history} == {5 * 4 * MODEL_BYTES}


@pytest.mark.parametrize("cohorts", [["abcde"] * 3, ["abc", "bcde", "abde"]])
def test_gossip_on_a_ring_follows_plain_pytorch(model, cohorts):
    models = dict.fromkeys(CLIENTS, state(model))
    for cohort in cohorts:
        new = [trained(model, models[cid], cid) for cid in cohort]
        models |= {cid: average([new[k - 1], new[k], new[(k + 1) % len(new)]]) for k, cid in enumerate(cohort)}
    fix_cohorts("gossip", cohorts)

    result = run(GOSSIP)

    assert_models(result, models)
    assert [row["bytes/up"] for row in result.history] == [2 * len(cohort) * MODEL_BYTES for cohort in cohorts]


def test_gossip_takes_as_many_clients_as_asked_for(model):
    result = run(GOSSIP | {"server.clients_per_round": 3})

    assert {row["bytes/up"] for row in result.history} == {2 * 3 * MODEL_BYTES}


def test_a_star_has_metropolis_weights(model):
    class Star(easyfl_ext.registry.algorithms["gossip"].server):
        def graph(self, count):
            is_hub = torch.arange(count) == 0
            return is_hub[:, None] != is_hub

    easyfl_ext.register_server(Star)
    hub, *leaves = (trained(model, state(model), cid) for cid in CLIENTS)
    expected = [average([hub, *leaves]), *(average([hub, *[leaf] * 4]) for leaf in leaves)]

    assert_models(run(GOSSIP | {"server.rounds": 1}), dict(zip(CLIENTS, expected, strict=True)))


def test_a_random_graph_has_its_degree_on_average_and_all_clients_take_part():
    conf = {key: value for key, value in BASE.items() if key != "server.clients_per_round"}
    conf |= {"algorithm": "gossip", "gossip": {"graph": "random", "degree": 6}, "server.test_every": 3, "model": "mlp"}
    conf |= {"data": {"num_of_clients": 40, "samples_per_client": 4}, "model_args.hidden": [2], "client.local_epoch": 1}

    result = easyfl_ext.run(conf)

    size = sum(tensor.nbytes for tensor in result.model.state_dict().values())
    degrees = [row["bytes/up"] / size / 40 for row in result.history]
    assert len(set(degrees)) > 1 and sum(degrees) / 3 == pytest.approx(6, abs=1)

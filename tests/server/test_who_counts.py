"""A figure of some clients has a tag of its own, and weights that never trained are in no figure."""

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
from tests.support import SIZES, client_data, register_problem, run, seeded_model

FIRST_TWO = {"server.clients_per_round": 2, "server.random_selection": False, "server.rounds": 1}


def mean_loss(model_of, clients):
    test = client_data(dict.fromkeys(SIZES, 5), seed=1)
    with torch.no_grad():
        losses = [float(functional.cross_entropy(model_of(cid)(test[cid]["x"]), test[cid]["y"])) for cid in clients]
    return pytest.approx(sum(losses) / len(losses), rel=1e-5)


class Fails(BaseClient):
    def pre_test(self):
        if self.cid in "cd":
            raise OSError("no disk")


class Picks(BaseServer):
    def get_test_clients(self):
        return self._clients[:2]


@pytest.mark.parametrize(
    "keys",
    [{"server.test_all": False}, {"client.name": "fails", "server.on_client_error": "skip"}, {"server.name": "picks"}],
)
def test_a_figure_of_some_clients_is_tagged_as_such(keys):
    register_problem()
    easyfl_ext.register_client(Fails, name="fails")
    easyfl_ext.register_server(Picks, name="picks")

    result = run({**FIRST_TWO, "test_mode": "test_in_client", **keys})

    assert result.metrics["test/subset/loss"] == mean_loss(lambda _: result.model, "ab")
    assert all(tag.startswith("test/subset/") for tag in result.metrics)


def test_a_draw_that_takes_everyone_keeps_the_tag_of_all():
    register_problem()
    assert "test/loss" in run({"test_mode": "test_in_client", "server.test_all": False, "server.rounds": 1}).metrics


def test_a_run_on_some_clients_stops_on_their_tag():
    register_problem()
    keys = {**FIRST_TWO, "server.rounds": 3, "server.test_all": False, "algorithm": "ditto", "stop.target": 1}
    with pytest.raises(ConfigError, match=r"stop\.metric=personal/subset/accuracy"):
        run({**keys, "stop.metric": "personal/accuracy"})
    assert run({**keys, "stop.metric": "personal/subset/accuracy"}).summary["rounds"] == 1


@pytest.mark.parametrize("algorithm", ["fedper", "local", "fedbn", "fedproto"])
def test_parts_that_never_trained_are_in_no_personal_figure(algorithm):
    register_problem(seeded_model(norm=algorithm == "fedbn"))

    result = run({**FIRST_TWO, "algorithm": algorithm})

    assert result.metrics["personal/untrained_clients"] == 2
    assert result.metrics["personal/loss"] == mean_loss(result.client_model, "ab")


@pytest.mark.parametrize("keys", [{"algorithm": "ditto"}, {"algorithm": "fedbabu", "client.mixins": ["fedper"]}])
def test_a_personal_model_that_needs_no_earlier_turn_counts(keys):
    register_problem()
    assert "personal/untrained_clients" not in run({**FIRST_TWO, **keys}).metrics


def test_sgdmf_tags_and_counts_its_clients_alike():
    keys = {**FIRST_TWO, "algorithm": "sgdmf", "sgdmf.epsilon": None, "data.num_of_clients": 5, "client.local_steps": 1}
    of_all, of_two = run(keys).metrics, run({**keys, "server.test_all": False}).metrics

    assert of_all["test/untrained_clients"] == 3
    assert "test/rmse" not in of_two and of_two["test/subset/rmse"] == of_all["test/rmse"]


def test_statistics_that_would_never_be_trained_are_refused():
    model, _ = register_problem(seeded_model(norm=True))
    keys = {"server.aggregation_content": "parameters", "server.rounds": 1}
    with pytest.raises(ConfigError, match="aggregation_content=all"):
        run(keys)

    run({**keys, "algorithm": "fedbn"})
    trained = run({"server.rounds": 1})
    kept = run({**keys, "init_from": str(trained.run_dir)}).model.encoder[1].running_mean
    assert kept.equal(trained.model.encoder[1].running_mean) and not kept.equal(model.encoder[1].running_mean)

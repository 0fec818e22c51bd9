"""`server.secure_aggregation=true` in a simulation: the plain run but for rounding, and what one client alone holds."""

import math

import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, FederatedTensorDataset, TrainingError, registry
from tests.algorithms.mas.mas_support import TaskNet, register_tasks, task_data
from tests.support import (
    BASE,
    CLASSIFICATION_ALGORITHMS,
    SIZES,
    assert_close,
    assert_same_run,
    client_data,
    mostly_slow,
    register_problem,
    run,
    seeded_model,
)

SUMS = {"server.secure_aggregation": True}
BY_CLIENTS = {"test_mode": "test_in_client"}


@pytest.mark.parametrize("algorithm", mostly_slow(CLASSIFICATION_ALGORITHMS, ("feddyn",)))
def test_an_algorithm_differs_from_its_plain_run_by_rounding_and_resumes_or_is_refused(algorithm):
    register_problem(seeded_model(norm=algorithm == "fedbn"))
    settings = {"algorithm": algorithm, "server.rounds": 2}
    try:
        easyfl_ext.check({**BASE, **settings, **SUMS})
    except ConfigError as error:
        assert "cannot go with secure aggregation" in str(error)
        assert algorithm not in ("fedavg", "feddyn", "scaffold", "fedrep", "moon", "fedadam", "fednova", "ditto")
        return
    assert_close(result := run(settings | SUMS), run(settings), 1e-4)
    if registry.algorithms[algorithm].client:
        stopped = run({**settings, **SUMS, "stop.seconds": 1e-9})
        assert_same_run(easyfl_ext.resume(stopped.run_dir, {"stop.seconds": None}), result)


@pytest.mark.slow
@pytest.mark.parametrize("batched", [True, False])
def test_the_back_end_changes_no_bit(batched):
    register_problem()
    settings = {**SUMS, "execution.batched": batched}
    assert_same_run(run(settings), run({**settings, "execution.backend": "process", "execution.workers": 2}))


def test_figures_are_those_of_the_pooled_rows_and_none_is_a_clients_own():
    test = client_data(dict.fromkeys(SIZES, 40), seed=1)
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data()), FederatedTensorDataset(test))
    result = run({**SUMS, **BY_CLIENTS, "metrics": ["auc", "accuracy"], "server.rounds": 1})
    x, y = (torch.cat([own[part] for own in test.values()]) for part in "xy")
    chances = result.model(x).softmax(1).detach()
    assert result.metrics["test/auc"] == pytest.approx(roc_auc_score(y, chances, multi_class="ovr"), abs=1e-3)
    assert result.metrics["test/accuracy"] == pytest.approx(100 * (chances.argmax(1) == y).double().mean())
    assert sorted(result.metrics) == ["test/accuracy", "test/auc", "test/loss"]


def test_a_class_that_one_client_alone_has_leaves_no_auc_of_the_other_classes():
    test = client_data(dict.fromkeys(SIZES, 12), seed=1)
    for cid, own in test.items():
        own["y"] = torch.arange(12) % (3 if cid == "a" else 2)
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data()), FederatedTensorDataset(test))
    found = run({**SUMS, **BY_CLIENTS, "metrics": ["auc"], "server.rounds": 1}).metrics
    assert "test/auc" not in found and 0 <= found["test/auc_by_site"] <= 1


@pytest.mark.slow
def test_r2_is_that_of_the_pooled_rows():
    register_tasks()
    result, test = run({**SUMS, **BY_CLIENTS, "metrics": ["r2"], "server.rounds": 1}), task_data(seed=1).values()
    truth, x = torch.cat([own["y"]["a"] for own in test]), torch.cat([own["x"] for own in test])
    assert result.metrics["test/r2/a"] == pytest.approx(r2_score(truth, result.model(x)["a"].detach()), abs=1e-6)


def register_a_task_of_one_client(lacking="qr"):
    """Only the client p has the task c, unless fewer are `lacking` it."""
    parts = task_data(), task_data(seed=1)
    for own in (part[cid] for part in parts for cid in lacking):
        own["y"]["c"] = torch.full_like(own["y"]["c"], math.nan)
    easyfl_ext.register_model(model := seeded_model(TaskNet))
    easyfl_ext.register_dataset(*map(FederatedTensorDataset, parts))
    return model


@pytest.mark.parametrize("algorithm", mostly_slow(("fedavg", "mas", "scaffold"), ("fedavg",)))
def test_a_tensor_that_one_client_alone_trains_stays_with_it_and_goes_on_learning(algorithm):
    initial = register_a_task_of_one_client()
    settings = {"algorithm": algorithm, **BY_CLIENTS, "mas.merge_rounds": 1, "mas.groups": [["a"], ["b", "c"]]}
    result, plain = run(settings | SUMS), run(settings)
    (name,) = (name for name in result.model.state_dict() if name.endswith("c.weight"))
    assert torch.equal(result.model.state_dict()[name], initial.decoders["c"].weight)
    assert torch.equal(result.client_model("q").state_dict()[name], initial.decoders["c"].weight)
    assert_close(result.client_model("p"), plain)
    assert not [tag for row in result.history for tag in row if tag.endswith(("loss/c", "train/loss", "test/loss"))]
    assert result.metrics["test/subset/loss/a"] == pytest.approx(plain.metrics["test/loss/a"], rel=1e-5)
    assert_same_run(
        easyfl_ext.resume(run({**settings, **SUMS, "stop.seconds": 1e-9}).run_dir, ["stop.seconds=null"]), result
    )


@pytest.mark.parametrize(
    ("sizes", "settings", "cause"),
    [
        ({"a": 7, "b": 9}, {}, "A run of 2 clients"),
        (SIZES, {"server.clients_per_round": 3}, "server.clients_per_round=3, of 4 clients"),
        (SIZES, {"client.batch_size": 8, "client.drop_last": True}, "Client 'a', with too few samples"),
    ],
)
def test_a_sum_that_is_not_over_three_or_more_and_over_all_is_refused(sizes, settings, cause):
    register_problem(sizes=sizes)
    with pytest.raises(ConfigError, match=f"{cause}.* cannot go with secure aggregation"):
        easyfl_ext.check({**BASE, **SUMS, **settings})


@pytest.mark.parametrize(
    ("factor", "weight", "cause"),
    [(math.nan, 1, "cannot leave a client out"), (1e10, 1, "beyond"), (1, 1e-6, "too little for the rounding")],
)
def test_what_the_sum_cannot_hold_stops_the_run(factor, weight, cause):
    class Odd(BaseClient):
        def post_train(self):
            self.model.head.bias.data *= factor if self.cid == "b" else 1
            self.aggregation_weight = weight

    register_problem()
    easyfl_ext.register_client(Odd)
    with pytest.raises(TrainingError, match=cause):
        run(SUMS)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "feddyn"])
def test_a_decoder_is_averaged_over_the_clients_with_its_task(algorithm):
    register_a_task_of_one_client(lacking="r")
    assert_close(run({"algorithm": algorithm, **SUMS}), run({"algorithm": algorithm}))

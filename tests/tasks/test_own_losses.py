"""A user's loss on the test set is that of the whole set, however it is cut into batches."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from tests.support import SIZES, client_data, register_problem, run

WEIGHTS = torch.tensor([1.0, 20.0, 1.0])


def dice(output, target):
    chances, truth = output.softmax(1), functional.one_hot(target, 3)
    return 1 - (2 * (chances * truth).sum(0) / (chances + truth).sum(0)).mean()


def weighted(output, target):
    return functional.cross_entropy(output, target, WEIGHTS)


def summed(output, target):
    return functional.cross_entropy(output, target, reduction="sum")


#: Each loss, and the figure that it must give on the whole set.
LOSSES = {
    "partial_weights": (partial(functional.cross_entropy, weight=WEIGHTS), weighted),
    "partial_sum": (partial(functional.cross_entropy, reduction="sum"), functional.cross_entropy),
    "weights": (weighted, weighted),
    "sum": (summed, functional.cross_entropy),
    "dice": (dice, dice),
}


def on_test_set(model, loss, clients=SIZES):
    test = client_data(dict.fromkeys(SIZES, 5), seed=1)
    x, y = (torch.cat([test[cid][key] for cid in clients]) for key in "xy")
    return float(loss(model(x), y).detach())


@pytest.mark.wide
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("mode", "size"), [("test_in_server", 3), ("test_in_server", 128), ("test_in_client", 2)])
def test_a_registered_loss_is_that_of_the_whole_set(name, mode, size):
    register_problem()
    easyfl_ext.register_task("mine", LOSSES[name][0], kind="classification")
    keys = {"server.batch_size": size, "client.test_batch_size": size, "test_mode": mode, "server.rounds": 1}

    result = run({**keys, "client.tasks": ["mine"], "metrics": ["f1"]})

    assert result.metrics["test/loss"] == pytest.approx(on_test_set(result.model, LOSSES[name][1]), rel=1e-5)
    assert result.metrics["test/f1"] > 0


def test_a_mean_over_samples_keeps_no_outputs():
    sizes = set()

    def mean(output, target):
        sizes.add(len(target))
        return functional.cross_entropy(output, target)

    register_problem()
    easyfl_ext.register_task("mine", mean)
    run({"client.tasks": ["mine"], "server.batch_size": 6, "server.rounds": 1})
    assert 6 in sizes and 20 not in sizes


def test_a_clients_own_loss_function_gets_its_whole_test_set():
    @easyfl_ext.register_client
    class Own(easyfl_ext.BaseClient):
        def load_loss_fn(self, conf):
            return dice

    register_problem()
    result = run({"test_mode": "test_in_client", "client.test_batch_size": 2, "server.rounds": 1})

    by_client = [on_test_set(result.model, dice, [cid]) for cid in SIZES]
    assert result.metrics["test/loss"] == pytest.approx(sum(by_client) / 4, rel=1e-5)

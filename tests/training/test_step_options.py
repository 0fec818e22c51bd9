"""Schedules, optimisers, accumulation and step hooks, against torch's own and a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError
from easyfl_ext.algorithms.mas import MASClient
from easyfl_ext.algorithms.sgd_steps import effective_steps
from tests.algorithms.mas.mas_support import register_tasks, run_mas
from tests.plain_support import InOrder, batches
from tests.support import (
    Net,
    assert_close,
    client_data,
    differ,
    mostly_slow,
    register_problem,
    run,
    seeded_model,
)
from tests.training.cpu_graphs import paths

DATA = client_data({"only": 14})


def register_one_client(model=None, data=DATA):
    model = seeded_model() if model is None else model
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(InOrder(data), InOrder(data))
    return model


def plain_turn(model, make_optimizer, batch_size=4):
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters())
    for x, y in batches(DATA["only"], batch_size):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
    return model


@pytest.mark.parametrize(
    ("settings", "scheduler"),
    [
        ({"lr_type": "cosine"}, lambda own: lr_scheduler.CosineAnnealingLR(own, 6)),
        ({"lr_type": "step", "lr_step_size": 2}, lambda own: lr_scheduler.StepLR(own, 2)),
        ({"lr_type": "step", "lr_step_size": 4, "lr_gamma": 0.5}, lambda own: lr_scheduler.StepLR(own, 4, 0.5)),
        ({"lr_type": "exponential", "lr_gamma": 0.1}, lambda own: lr_scheduler.ExponentialLR(own, 0.1)),
    ],
)
def test_a_schedule_gives_each_round_torchs_rate(settings, scheduler):
    expected = register_one_client()
    optimizer, rates = torch.optim.SGD(expected.parameters(), 0.1), []
    schedule = scheduler(optimizer)
    for _ in range(6):
        rates.append(schedule.get_last_lr()[0])
        expected = plain_turn(expected, lambda parameters: torch.optim.SGD(parameters, rates[-1], 0.9))
        optimizer.step(), schedule.step()

    result = run({"server.rounds": 6, "client.optimizer": settings})

    assert [row["lr"] for row in result.history] == pytest.approx(rates)
    assert_close(result, expected, 1e-6)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        (
            {"type": "SGD", "nesterov": True, "weight_decay": 0.1},
            {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        ),
        ({"type": "SGD", "args": {"dampening": 0.5}}, {"momentum": 0.9, "dampening": 0.5}),
        ({"type": "Adam", "args": {"betas": [0.5, 0.9], "amsgrad": True}}, {"betas": (0.5, 0.9), "amsgrad": True}),
        ({"type": "RMSprop", "args": {"alpha": 0.9}}, {"alpha": 0.9}),
        ({"type": "Adagrad", "weight_decay": 0.1}, {"weight_decay": 0.1}),
        ({"type": "Rprop"}, {}),
        ({"type": "LBFGS", "args": {"max_iter": 3}}, {"max_iter": 3}),
    ],
    ids=lambda value: value.get("type", ""),
)
def test_any_optimiser_of_torch_takes_its_arguments(settings, arguments):
    model = register_one_client()
    expected = plain_turn(
        model, lambda parameters: getattr(torch.optim, settings["type"])(parameters, 0.1, **arguments)
    )
    assert_close(run({"server.rounds": 1, "client.optimizer": settings}), expected, 1e-6)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"type": "rmsprob"}, "Did you mean 'RMSprop'"),
        ({"type": "Adam", "args": {"beta": 0.5}}, "Did you mean 'betas'"),
        ({"type": "Adam", "args": {"betas": [2.0, 0.5]}}, "Invalid beta"),
        ({"args": {"lr": 0.5}}, "goes in client.optimizer.lr"),
        ({"type": "SparseAdam"}, "does not support dense"),
        ({"nesterov": True, "momentum": 0}, "momentum above 0"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_before_training(settings, advice):
    register_one_client()
    with pytest.raises(ConfigError, match=advice):
        run({"client.optimizer": settings})


@pytest.mark.parametrize("nesterov", [False, True])
def test_effective_steps_are_how_far_sgd_moves(nesterov):
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer, weight.grad = torch.optim.SGD([weight], 1.0, 0.7, nesterov=nesterov), torch.ones_like(weight)
    for _ in range(5):
        optimizer.step()
    assert effective_steps(5, 0.7, nesterov) == pytest.approx(-weight.item())


@pytest.mark.parametrize(
    "algorithm",
    [
        *("fedavg", "feddyn", "scaffold", "fednova", "fedrep", "moon", "ditto"),
        *mostly_slow(("fedlc", "qfedavg", "apfl", "perfedavg")),
    ],
)
@pytest.mark.wide
def test_accumulated_batches_are_one_large_batch_under_every_algorithm(algorithm):
    register_one_client(data=client_data())
    settings = {"algorithm": algorithm, "client.clip_grad": 0.5, "server.rounds": 2}
    accumulated = run({**settings, "client.virtual_batch_multiplier": 2})
    assert_close(accumulated, run({**settings, "client.batch_size": 8}))
    assert differ(accumulated, run(settings))


@pytest.mark.parametrize("base", [BaseClient, MASClient])
def test_the_hooks_run_around_each_optimiser_step(base):
    seen = []

    class Hooked(base):
        def pre_step(self):
            parameters = list(self.model.parameters())
            seen.append(float(nn.utils.get_total_norm([parameter.grad for parameter in parameters])))
            self.before = parameters[0].detach().clone()
            parameters[-1].grad = None

        def post_step(self):
            seen.append(torch.equal(self.before, next(self.model.parameters())))
            self.track("hooked", 1)

    initial = register_one_client() if base is BaseClient else register_tasks()
    easyfl_ext.register_client(Hooked)
    settings = {"server.rounds": 1, "client.clip_grad": 0.01, "client.virtual_batch_multiplier": 2}
    result = run(settings) if base is BaseClient else run_mas({**settings, "mas.splits": 1})

    assert seen == [pytest.approx(0.01, rel=1e-3), False] * paths(result)["ordinary"]
    assert torch.equal(list(result.model.parameters())[-1], list(initial.parameters())[-1])
    assert result.history[0]["hooked"] == 1


@pytest.mark.parametrize("attributes", [{}, {"train_loss": None}])
def test_a_users_code_gets_losses_as_numbers(attributes):
    class Reading(BaseClient):
        def post_train(self):
            again = self.run_epochs(self.load_optimizer(self.conf), 1, tag="again")
            assert [type(loss) for loss in self.train_loss + again] == [float, float]
            self.track("first", self.train_loss[0])

    register_one_client()
    easyfl_ext.register_client(type("Declaring", (Reading,), attributes))
    assert all(row["first"] == pytest.approx(row["train/loss"]) for row in run().history)


@pytest.mark.parametrize("batched", [False, True])
def test_ignored_labels_count_in_no_training_loss(batched):
    data = copy.deepcopy(DATA["only"])
    data["y"][[0, 1, 2, 3, 5]] = -100
    model = register_one_client(data={"a": data, "b": data})
    result = run({"server.rounds": 1, "client.optimizer.lr": 0, "execution.batched": batched})
    assert ("stacked" in paths(result)) == batched
    assert result.history[0]["train/loss"] == pytest.approx(
        functional.cross_entropy(model(data["x"]), data["y"]).item()
    )


SEVERAL_PASSES = ("fedsam", "apfl", "pfedme", "perfedavg")


class Embedded(Net):
    def __init__(self, sparse):
        super().__init__()
        self.encoder = nn.Embedding(6, 5, sparse=sparse)


@pytest.mark.parametrize(
    "settings",
    [
        *({"algorithm": name} for name in ("fedavg", "fedprox", "feddyn", "scaffold", "ditto")),
        *(pytest.param({"algorithm": name}, marks=pytest.mark.slow) for name in SEVERAL_PASSES),
        *({"client.optimizer.type": "Adam"}, {"client.optimizer.weight_decay": 0.1}, {"client.clip_grad": 0.1}),
    ],
    ids=str,
)
@pytest.mark.wide
def test_a_sparse_embedding_trains_as_a_dense_one_does(settings):
    results = []
    for sparse in (False, True):
        data = {"x": torch.arange(12) % 6, "y": torch.arange(12) % 3}
        register_one_client(seeded_model(Embedded, sparse=sparse), {"a": data, "b": data})
        results.append(run(settings))
    assert_close(*results)


def with_old_weight_norm(model):
    nn.utils.weight_norm(model.head)
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("wrap", "algorithm", "backend"),
    [
        (torch.jit.script, "feddyn", "inline"),
        *(
            pytest.param(torch.jit.script, name, "inline", marks=pytest.mark.slow)
            for name in (*SEVERAL_PASSES, "fedlc", "fedbabu")
        ),
        pytest.param(torch.jit.script, "ditto", "process", marks=pytest.mark.slow),
        pytest.param(lambda model: torch.compile(model, backend="eager"), "moon", "inline", marks=pytest.mark.slow),
    ],
)
def test_a_scripted_or_compiled_model_trains_as_the_plain_one_does(wrap, algorithm, backend):
    register_problem(seeded_model(norm=True))
    expected = run(algorithm=algorithm)
    register_problem(wrap(seeded_model(norm=True)))
    result = run({"execution.backend": backend, "execution.workers": 1}, algorithm=algorithm)
    torch.testing.assert_close(*(list(own.model.state_dict().values()) for own in (result, expected)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_trains_as_the_new_one_does():
    new = seeded_model()
    nn.utils.parametrizations.weight_norm(new.head)
    results = []
    for model in (with_old_weight_norm(seeded_model()), new):
        register_problem(model)
        results.append(run(algorithm="moon").metrics)
    assert results[0] == pytest.approx(results[1], rel=1e-5)

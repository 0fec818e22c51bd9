"""The cosine as a measure, and mas.splits=auto."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.algorithms.mas.budget import encoder_share
from tests.algorithms.mas.mas_support import (
    DATA,
    TASKS,
    TaskNet,
    by_pair,
    losses_of,
    make_trainer,
    register_tasks,
    run_mas,
)
from tests.support import assert_identical, seeded_model, without_times
from tests.transport.over_bytes import use_bytes

X, Y = DATA["p"]["x"], DATA["p"]["y"]
COSINE = {"lookahead": "y", "mas": {"measure": "cosine"}}
AUTO = {"mas.splits": "auto", "mas.merge_rounds": 2, "server.rounds": 4}


def test_the_cosine_is_that_of_the_encoders_gradients():
    model, flat = seeded_model(TaskNet), {}
    for task in TASKS:
        model.zero_grad()
        losses_of(model, X, Y)[task].backward()
        flat[task] = torch.cat([parameter.grad.flatten() for parameter in model.encoder.parameters()])
    pairs = itertools.product(TASKS, repeat=2)
    expected = {(a, b): functional.cosine_similarity(flat[a], flat[b], dim=0).item() for a, b in pairs}

    assert by_pair(make_trainer(model, [(X, Y)], **COSINE).train()) == pytest.approx(expected, abs=1e-6)


def test_a_task_without_a_gradient_has_a_cosine_of_zero():
    model, frozen = seeded_model(TaskNet), seeded_model(TaskNet)
    frozen.encoder.requires_grad_(False)

    measured = make_trainer(model, [(X, {**Y, "b": model(X)["b"].detach()})], **COSINE).train()

    assert [measured["a"]["b"], measured["b"]["b"], measured["a"]["a"]] == [0, 0, pytest.approx(1)]
    assert set(by_pair(make_trainer(frozen, [(X, Y)], **COSINE).train()).values()) == {0}


def test_the_cosine_leaves_no_trace():
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)

    measured = run_mas({"mas.measure": "cosine"})

    assert_identical(measured, run_mas({"client.lookahead": "n", "mas.groups": measured.summary["groups"]}))
    assert [measured.summary["affinity"][task][task] for task in TASKS] == pytest.approx([1, 1, 1])
    assert "Affinity: the cosine" in measured.describe()


def test_an_encoder_whose_work_torch_does_not_count_is_taken_for_all_of_it():
    model = TaskNet()
    model.encoder = nn.Embedding(9, 5)

    assert encoder_share(model, lambda: model(torch.arange(3))) == 1


# The encoder has 20 of the 50 products. So each further group adds 0.4 to two of the four rounds: 0.2 in all.
# The clients measure 3 of their 12 batches in the other two, at 6.6 passes by lookahead and 3.6 by the cosine,
# where a step has 3. That adds 0.275, or 0.15.
@pytest.mark.parametrize(
    ("settings", "splits", "time"),
    [
        ({"mas.time_budget": 1.47}, 1, 1),
        ({"mas.time_budget": 1.48}, 2, 1.475),
        ({}, 3, 1.675),
        ({"mas.time_budget": 1.6, "mas.measure": "cosine"}, 3, 1.55),
        ({"mas.encoder_share": 1}, 2, 1.875),
    ],
)
@pytest.mark.slow
def test_auto_is_the_run_with_the_most_groups_that_the_budget_allows(settings, splits, time):
    register_tasks()

    chosen = run_mas(AUTO | settings)

    assert (len(chosen.summary["groups"]), chosen.summary["estimated_time"]) == (splits, pytest.approx(time))
    assert ("affinity" in chosen.summary) == (splits > 1)
    assert_identical(chosen, run_mas(AUTO | settings | {"mas.splits": splits}))


@pytest.mark.parametrize("way", ["messages", "resume", "workers"])
@pytest.mark.slow
def test_auto_and_the_cosine_give_one_result(way, monkeypatch):
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    settings = AUTO | {"mas.measure": "cosine", "mas.time_budget": 1.4}
    expected = run_mas(settings)

    if way == "resume":
        result = easyfl_ext.resume(run_mas(settings | {"stop.seconds": 1e-9}).run_dir, {"stop.seconds": None})
    elif way == "messages":
        transports, result = use_bytes(monkeypatch), run_mas(settings)
        assert transports[0].sent
    else:
        result = run_mas(settings | {"execution.backend": "process", "execution.workers": 2})

    assert len(result.summary["groups"]) == 2
    assert_identical(result, expected)
    assert without_times(result.history) == without_times(expected.history)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mas.measure": "cosin"}, "Did you mean 'cosine'"),
        (AUTO | {"mas.time_budget": 0.5}, "mas.time_budget must be at least 1"),
        (AUTO | {"client.lookahead": "n"}, "without measuring"),
    ],
)
def test_mistakes_are_refused(settings, message):
    register_tasks()

    with pytest.raises(ConfigError, match=message):
        run_mas(settings)

"""Survival for any network: its loss against a plain loop, and its concordance against lifelines'."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.deploy.server import serve
from easyfl_ext.tasks import SINGLE, SURVIVAL, Objective, survival_task
from easyfl_ext.training import evaluate
from tests.deploy.in_process import InProcess
from tests.support import BASE, assert_close, run

SITES, ROWS = ("east", "north", "south"), 150
TABLE = {"data.dataset": "table", "data.targets": ["days"], "data.event_column": "died"}
LINEAR = {"model": "mlp", "model_args.hidden": []}
STEPS = {"server.rounds": 3, "client.batch_size": 16, "client.optimizer.lr": 0.05, "tracking.sinks": []}
STUDY = {**TABLE, **LINEAR, **STEPS, "data.root": "tables"}


def write_tables(change=lambda columns: None):
    """Generated: the hazard is exp(age) / 500 a day, and follow-up ends at random."""
    Path("tables").mkdir()
    for place, name in enumerate(SITES):
        rng = np.random.default_rng(place)
        age, ends = rng.normal(size=ROWS).round(2), rng.uniform(0, 1500, ROWS)
        deaths = rng.exponential(500 / np.exp(age))
        columns = {"age": age, "days": np.minimum(deaths, ends).round(), "died": (deaths < ends).astype(int)}
        change(columns)
        with open(f"tables/{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def test_the_loss_is_the_likelihood_of_a_hazard_that_is_constant_in_each_interval():
    torch.manual_seed(0)
    output = torch.randn(20, 3, dtype=torch.float64) * 3
    output[0], times, events = -200, torch.rand(20, dtype=torch.float64) * 300, (torch.arange(20) % 3 == 0).double()
    edges, total = [0, 100 * math.log(1.5), 100 * math.log(3), math.inf], 0.0
    for hazards, time, event in zip(functional.softplus(output), times, events, strict=True):
        for hazard, start, end in zip(hazards, edges, edges[1:], strict=False):
            total += hazard * max(min(time, end) - start, 0) / 100 - (start <= time < end) * event * hazard.log()

    assert survival_task(100).loss(output, torch.stack([times, events], 1)) == pytest.approx(total / 20)


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 80), distinct=st.sampled_from([3, 10, 1000]))
def test_the_concordance_is_lifelines(seed, count, distinct):
    from lifelines.utils import concordance_index

    rng, objective = np.random.default_rng(seed), Objective({SINGLE: SURVIVAL})
    (risk, time), event = rng.integers(distinct, size=(2, count)), rng.integers(2, size=count)
    output, target = torch.tensor(risk[:, None]).float(), torch.tensor(np.c_[time, event]).float()
    measured = evaluate(nn.Identity(), zip(output.split(7), target.split(7), strict=True), objective, "cpu")
    try:
        expected = concordance_index(time, -risk, event)
    except ZeroDivisionError:
        expected = math.nan

    assert objective.figures(measured)["c_index"] == pytest.approx(expected, nan_ok=True)


def predictions(result):
    with open(easyfl_ext.predict(result.run_dir, "tables", "out.csv")) as file:
        rows = list(csv.DictReader(file))
    return {key: np.array([row[key] for row in rows], str if key in ("file", "model") else float) for key in rows[0]}


def test_predict_gives_the_chances_that_generated_the_table():
    write_tables()
    found = predictions(run({**STUDY, "server.rounds": 8, "client.optimizer.lr": 0.3, "execution.batched": True}))

    horizons = [key for key in found if key.startswith("survival_at_")]
    assert len(horizons) == 3 and np.corrcoef(found["risk_days"], found["age"])[0, 1] > 0.95
    for key in horizons:
        expected = np.exp(-np.exp(found["age"]) * float(key.rpartition("_")[2]) / 500)
        assert np.abs(found[key] - expected).mean() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [True, False])
def test_sites_tell_the_concordance_of_pairs_within_a_site(is_masked):
    from easyfl_ext.coordinator.runs import open_plan
    from easyfl_ext.storage.run_folder import RunFolder

    write_tables()
    one = {**LINEAR, "data.hazard_intervals": 1}
    link = InProcess(
        {name: {**TABLE, **one, "data.root": f"tables/{name}.csv"} for name in SITES},
        usual={"site.shares_updates": True},
    )
    result = serve({**BASE, **LINEAR, **STEPS, "server.secure_aggregation": is_masked}, link)
    simulated = run({**STUDY, **one})
    held, outcomes = open_plan(RunFolder.existing(simulated.run_dir), None).data.client_test, []
    for name in SITES:
        x, y = held.samples(name).fetch(torch.arange(held.size(name)))
        rows = list(zip(simulated.model(x).flatten().tolist(), *y.T.tolist(), strict=True))
        outcomes += [
            (np.sign(risk - other) + 1) / 2
            for risk, time, event in rows
            for other, later, its_event in rows
            if event and (time < later or (time == later and not its_event))
        ]

    assert_close(result, simulated)
    assert "test/c_index" not in result.metrics
    assert result.metrics["test/c_index_within_sites"] == pytest.approx(np.mean(outcomes))
    assert predictions(result)["risk_days"] == pytest.approx(predictions(simulated)["risk_days"], abs=1e-4)


def test_a_site_with_few_events_tells_no_concordance():
    write_tables(lambda columns: columns.update(died=np.arange(ROWS) % 10 == 0))
    result = run({**STUDY, "server.secure_aggregation": True, "test_mode": "test_in_client", "site.min_count": 5})

    assert [tag for tag in result.metrics if tag.startswith("test/")] == ["test/loss"]


@pytest.mark.slow
def test_it_learns_under_dp_sgd_and_exports():
    write_tables()
    private = {"unit": "sample", "epsilon": 8, "noise_seed": 0, "public_statistics": True, "log_raw_figures": True}
    result = run({**STUDY, "server.rounds": 10, "privacy": {**private, "clip_norm": 1}})

    assert result.metrics["test/c_index"] > 0.65
    assert (easyfl_ext.export(result.run_dir, "exported") / "model.onnx").exists()


def test_words_can_name_the_event_and_a_row_without_one_is_left_out():
    write_tables(lambda columns: columns.update(died=["", *np.where(columns["died"][1:], "Dead", "Alive")]))

    assert "357 training samples" in str(easyfl_ext.check({**STUDY, "data.positive": {"died": ["Dead"]}}))


@pytest.mark.parametrize(
    "change, keys, message",
    [
        (lambda own: own.update(died=own["died"] + 1), {}, "neither 1.*data.positive"),
        (lambda own: own.update(died=own["died"] * 0), {}, "no row with a time has an event"),
        (lambda own: own.update(days=own["days"] - 50), {}, "no time from 0 on"),
        (lambda own: None, {"data.targets": ["days", "age"]}, "the one column of times"),
        (lambda own: None, {"data.features": ["age", "died"]}, "in both data.event_column and data.features"),
    ],
)
def test_a_table_that_is_no_follow_up_is_refused(change, keys, message):
    write_tables(change)
    with pytest.raises((ConfigError, DataError), match=message):
        easyfl_ext.check({**STUDY, **keys})


@pytest.mark.parametrize("order, unit, message", [([1, 0], 1, r"is \(time, event\)"), ([0, 1], 365, "survival_task")])
def test_ones_own_targets_are_checked(order, unit, message):
    y = torch.stack([torch.linspace(0.1, 2, 40) * unit, torch.arange(40) % 2], 1)[:, order]
    easyfl_ext.register_dataset(torch.utils.data.TensorDataset(torch.randn(40, 3), y))
    with pytest.raises(DataError, match=message):
        easyfl_ext.check({"client.tasks": ["survival"], "data.num_of_clients": 2})

"""Intervals, curves and class weights, against scikit-learn, statsmodels and plain loops."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.deploy.server import serve
from tests.deploy.in_process import InProcess
from tests.support import BASE, assert_close, differ, run

SITES, ROWS = ("east", "north", "south"), 200
METRICS = ["auc", "sensitivity", "specificity", "brier", "calibration_slope"]
TABLE = {"data.dataset": "table", "data.targets": ["ill"], "data.features": ["a", "b"], "metrics": METRICS}
LINEAR = {"model": "mlp", "model_args.hidden": []}
STEPS = {"server.rounds": 2, "client.batch_size": 32, "client.optimizer.lr": 0.1, "tracking.sinks": []}
STUDY = {**TABLE, **LINEAR, **STEPS, "data.root": "tables"}


@pytest.fixture(autouse=True)
def tables():
    """Generated: a third of the patients are ill. `patient` has each of them twice."""
    Path("tables").mkdir()
    for place, name in enumerate(SITES):
        rng = np.random.default_rng(place)
        a, b = rng.normal(size=(2, ROWS)).round(1)
        ill = np.where(a + b / 2 + rng.logistic(size=ROWS) > 0.8, "yes", "no")
        with open(f"tables/{name}.csv", "w", newline="") as file:
            patients = [f"{name}{row // 2}" for row in range(ROWS)]
            csv.writer(file).writerows([("a", "b", "ill", "visitor"), *zip(a, b, ill, patients, strict=True)])


def rows_of(result, split):
    from easyfl_ext.coordinator.runs import open_plan
    from easyfl_ext.storage.run_folder import RunFolder

    samples = getattr(open_plan(RunFolder.existing(result.run_dir), None).data, split).samples()
    return samples.fetch(torch.arange(len(samples)))


def delong(true, risk):
    wins = np.sign(risk[true][:, None] - risk[~true]) / 2 + 0.5
    return np.sqrt(wins.mean(1).var(ddof=1) / true.sum() + wins.mean(0).var(ddof=1) / (~true).sum())


@pytest.mark.slow
def test_intervals_and_curves_are_those_of_the_held_out_rows():
    from statsmodels.stats.proportion import proportion_confint

    result = run(STUDY)
    x, y = rows_of(result, "test")
    true, risk = y.numpy() == 1, result.model(x).double().softmax(1)[:, 1].detach().numpy()
    intervals, curves = result.summary["intervals"], result.summary["curves"]["test/auc"]

    is_right = (risk > 0.5) == true
    for name, hits, scale in (
        ("accuracy", is_right, 100),
        ("sensitivity", is_right[true], 1),
        ("specificity", is_right[~true], 1),
    ):
        expected = np.array(proportion_confint(hits.sum(), len(hits), method="wilson")) * scale
        assert [intervals[f"test/{name}"][end] for end in ("lower", "upper")] == pytest.approx(expected)
    area, reach = sk.roc_auc_score(true, risk), 1.959964 * delong(true, risk)
    assert [intervals["test/auc"][end] for end in ("lower", "upper")] == pytest.approx([area - reach, area + reach])
    observed, predicted = calibration_curve(true, risk, n_bins=10, strategy="quantile")
    assert curves["calibration"]["observed"] == pytest.approx(observed)
    assert curves["calibration"]["predicted"] == pytest.approx(predicted)
    assert curves["roc"] == pytest.approx(np.interp(np.arange(101) / 100, *sk.roc_curve(true, risk)[:2]), abs=1e-5)
    assert easyfl_ext.resume(result.run_dir).summary["intervals"] == intervals


@pytest.mark.slow
def test_an_unseen_hospital_gets_intervals_over_all_its_rows():
    result = run({**STUDY, "data.unseen_clients": ["north"]})

    interval = result.summary["intervals"]["unseen/auc"]
    assert (interval["estimate"], interval["rows"]) == (result.metrics["unseen/auc"], ROWS)


def deployed(settings, **own):
    configs = {name: {**TABLE, **LINEAR, **own, "data.root": f"tables/{name}.csv"} for name in SITES}
    return serve({**BASE, **LINEAR, **STEPS, **settings}, InProcess(configs, usual={"site.shares_updates": True}))


@pytest.mark.wide
@pytest.mark.parametrize("is_masked", [True, False])
def test_sites_give_the_simulations_figures_from_sums(is_masked):
    weights = {"client.class_weights": {"yes": 2}}
    at_sites, pooled = deployed({**weights, "server.secure_aggregation": is_masked}), run({**STUDY, **weights})

    assert_close(at_sites, pooled)
    for name, tolerance in {"brier": 1e-5, "sensitivity": 0, "specificity": 0, "calibration_slope": 0.02}.items():
        assert at_sites.metrics[f"test/{name}"] == pytest.approx(pooled.metrics[f"test/{name}"], rel=tolerance)
    assert at_sites.summary["intervals"].keys() == pooled.summary["intervals"].keys()
    for tag, interval in pooled.summary["intervals"].items():
        assert at_sites.summary["intervals"][tag] == pytest.approx(interval, abs=0.005)
    assert at_sites.summary["curves"].keys() == {"test/auc"}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["simulated", "at sites"])
def test_a_patients_several_rows_get_no_interval(where):
    grouped = {"data.group_column": "visitor"}
    result = run({**STUDY, **grouped}) if where == "simulated" else deployed({}, **grouped)

    assert set(result.summary["intervals"].values()) == {None}
    assert "No interval is given" in easyfl_ext.report(result.run_dir, figures=False).text


@pytest.mark.slow
def test_a_private_run_shows_neither_intervals_nor_curves():
    private = {
        "privacy.unit": "sample",
        "privacy.epsilon": 8,
        "privacy.clip_norm": 1,
        "privacy.public_statistics": True,
        "privacy.noise_seed": 0,
    }
    result = run({**STUDY, **private, "client.class_weights": [1, 3]})

    assert not {"intervals", "curves"} & result.summary.keys()
    assert "lower" not in (result.run_dir / "summary.json").read_text()
    assert differ(result, run({**STUDY, **private}))


@pytest.mark.wide
@pytest.mark.parametrize("weights, batched", [("balanced", True), ({"yes": 3}, False)])
def test_class_weights_give_scikit_learns_weighted_fit(weights, batched):
    whole = {"client.batch_size": ROWS, "client.optimizer.lr": 1.5, "client.optimizer.momentum": 0, "server.rounds": 40}
    settings = {"client.class_weights": weights, "execution.batched": batched, "client.optimizer.weight_decay": 0}
    result = run({**STUDY, **whole, **settings, "metrics": [], "server.test_every": 40})
    (x, y), (held, true) = rows_of(result, "train"), rows_of(result, "test")

    fit = LogisticRegression(C=np.inf, class_weight=weights if weights == "balanced" else {1: 3}, tol=1e-8).fit(x, y)
    chances = result.model(held).softmax(1).detach().numpy()
    assert chances == pytest.approx(fit.predict_proba(held), abs=1e-3)
    assert result.metrics["test/loss"] == pytest.approx(sk.log_loss(true, chances), rel=1e-5)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"client.class_weights": {"yess": 2}}, "Did you mean 'yes'"),
        ({"client.class_weights": [1, 2, 3]}, "a weight for each class"),
        ({"client.class_weights": [1, -2]}, "at least 0"),
        (
            {"client.class_weights": [1, 2], "data.targets": ["a"], "data.features": ["b"], "metrics": []},
            "built-in loss",
        ),
    ],
)
def test_class_weights_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        easyfl_ext.check({**STUDY, **settings})


@pytest.mark.slow
def test_the_report_draws_the_curves_and_judges_each_hospital():
    from scipy import stats

    by_client = {}
    for algorithm in ("fedavg", "local"):
        for seed in range(3):
            result = run(
                {**STUDY, "test_mode": "test_in_client"}, algorithm=algorithm, seed=seed, task_id=f"{algorithm}{seed}"
            )
            (figures,) = json.loads((result.run_dir / "clients.json").read_text()).values()
            by_client[algorithm, seed] = figures["north"]["brier"]
    report = easyfl_ext.report("runs", metrics=["brier"])

    paired = stats.ttest_rel(*([by_client[name, seed] for seed in range(3)] for name in ("fedavg", "local")))
    low, high = paired.confidence_interval()
    line = next(line for line in report.text.splitlines() if "north" in line)
    assert f"{low:+.3g} to {high:+.3g}" in line
    assert ("gained" if high < 0 else "lost" if low > 0 else "no clear difference") in line
    assert "Intervals over patients" in report.text
    assert {"roc.pdf", "calibration.pdf"} <= {file.name for file in report.files}

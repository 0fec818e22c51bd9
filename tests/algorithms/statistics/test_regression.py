"""`glm` and `cox` against statsmodels' and lifelines' fits to the pooled rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import ConfigError, EasyFLError
from easyfl_ext.deploy.server import serve
from tests.algorithms.statistics.studies import (
    FEATURES,
    HEART,
    TARGETS,
    assert_pooled,
    at_sites,
    config,
    deploy,
    design,
    fit,
    heart,
    patients,
    pooled_fit,
    pooled_model,
    tcga,
)
from tests.deploy.in_process import Killed, serve_until_finished
from tests.support import assert_identical

MASKS = {"server.secure_aggregation": True}
LIMIT = {"site.min_count": 5}
slow = pytest.mark.slow


@pytest.mark.wide
@pytest.mark.parametrize("family", TARGETS)
def test_the_fit_is_the_pooled_one_to_the_complete_rows(family):
    frame = patients()
    result, complete = fit(frame, family), len(frame.dropna())

    assert_pooled(result, pooled_fit(frame, family))
    assert (result.summary["fit"]["rows"], result.summary["fit"]["rows_with_gaps"]) == (complete, len(frame) - complete)
    assert result.summary["stopped_by"] == "the server" and result.summary["rounds"] < 12
    if family != "linear":
        row = result.summary["coefficients"]["smoker"]
        assert [row["ratio_lower"], row["ratio"]] == pytest.approx(np.exp([row["lower"], row["estimate"]]))


@slow
@pytest.mark.parametrize("family", TARGETS)
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), cuts=st.sets(st.integers(1, 239), max_size=6), order=st.sampled_from(FEATURES))
def test_any_division_into_sites_gives_the_pooled_fit(family, seed, cuts, order):
    """Sorted first, so that a site may have one row, one level, one class or only gaps."""
    frame = patients(seed=seed).sort_values(order if family != "cox" else "pressure", ignore_index=True)
    frame["site"] = [f"s{place}" for place in np.searchsorted(sorted(cuts), frame.index, side="right")]
    is_masked = frame.dropna().site.nunique() >= 3 and seed % 2 == 0

    assert_pooled(fit(frame, family, {"server.secure_aggregation": is_masked}), pooled_fit(frame, family))


@slow
def test_the_heart_hospitals_raw_files():
    conf, frame = heart()
    assert_pooled(
        easyfl_ext.run(conf | MASKS | LIMIT | {"algorithm": "glm"}), pooled_fit(frame, "logistic", HEART[:10])
    )


@slow
def test_the_heart_hospitals_as_masked_sites_keep_their_rare_categories():
    """Two kinds of chest pain have four patients each in Switzerland, which has one healthy complete row."""
    frame, keys = heart()[1], {"data.features": HEART[:10], "data.categories": ["cp", "restecg"]}
    frame["site"] = frame.site.str.removeprefix("processed.")
    assert_pooled(deploy(frame, "logistic", keys)[0], pooled_fit(frame, "logistic", HEART[:10]))


@slow
def test_the_breast_cancer_regions():
    frame, features = tcga()
    assert_pooled(fit(frame, "cox", MASKS, features), pooled_fit(frame, "cox", features))


@slow
@pytest.mark.parametrize(("family", "is_masked"), [("logistic", True), ("cox", True), ("poisson", False)])
def test_real_sites_give_the_pooled_fit(family, is_masked):
    frame = patients()
    result, link = deploy(
        frame, family, {"server.secure_aggregation": is_masked}, {"site.shares_updates": not is_masked}
    )

    assert_pooled(result, pooled_fit(frame, family))
    assert easyfl_ext.open_run(link.running["s0"].run_dir).summary["coefficients"] == result.summary["coefficients"]


@slow
def test_a_killed_server_resumes_under_masks():
    killed = set()

    def carry(call, handle):
        answer = handle(call.payload)
        if call.trains("s1") and call.instruction.round_id not in killed:
            killed.add(call.instruction.round_id)
            raise Killed
        return answer

    frame = patients()
    result, kills = serve_until_finished(*at_sites(frame, "logistic", {"checkpoint.every": 1}, carry=carry))
    assert kills > 3
    assert_pooled(result, pooled_fit(frame, "logistic"))


@pytest.mark.wide
@pytest.mark.parametrize("algorithm", ["glm", "describe"])
def test_too_few_rounds_are_an_error_from_which_a_run_resumes(algorithm):
    conf = config(patients(), "logistic") | {"algorithm": algorithm, "checkpoint.every": 1}
    with pytest.raises(EasyFLError, match=r"no result after 3 rounds. Raise server.rounds"):
        easyfl_ext.run(conf | {"task_id": "short", "server.rounds": 3})
    whole = easyfl_ext.run(conf)

    for rounds in (50, 60):
        resumed = easyfl_ext.resume("runs/short", [f"server.rounds={rounds}"])
        assert_identical(resumed, whole)
        assert all(resumed.summary.get(key) == whole.summary.get(key) for key in ("coefficients", "table_one"))


@slow
def test_workers_give_the_same_bits():
    workers = fit(patients(), "cox", {"execution.backend": "process", "execution.workers": 2})
    assert workers.summary["coefficients"] == fit(patients(), "cox").summary["coefficients"]


@slow
def test_a_step_that_goes_too_far_is_halved():
    frame = patients(gaps=0)
    frame.loc[:3, ["smoker", "visits"]] = 1, 90_000
    frame.loc[4:, "smoker"] = 0
    result = fit(frame, "poisson", MASKS | {"data.real_values": [90_000]})

    deviances = [row["train/deviance"] for row in result.history[1:]]
    assert max(deviances) > deviances[0]
    assert_pooled(result, pooled_fit(frame, "poisson"))


@slow
@pytest.mark.parametrize("family", ["logistic", "cox"])
def test_held_out_rows_are_tested_and_not_fitted(family):
    frame = patients()
    result = fit(frame, family, {"data.train_test_split": 0.75})
    rows = np.concatenate(list(result.data.train.rows.values()))

    assert len(rows) == 180 and "complete training rows" in result.describe()
    assert_pooled(result, pooled_fit(frame.iloc[rows], family))
    assert ("test/c_index" in result.metrics, "test/loss" in result.metrics) == (family == "cox", family != "cox")


def test_another_reference_level():
    usual = fit(patients(), "logistic").summary["coefficients"]
    found = fit(patients(), "logistic", {"glm.reference": {"ward": "b"}}).summary["coefficients"]
    assert found["ward=a"]["ratio"] == pytest.approx(1 / usual["ward=b"]["ratio"])


@slow
@pytest.mark.parametrize("family", TARGETS)
def test_predict_gives_the_pooled_models_values(family):
    frame = patients(gaps=0)
    found, x = pd.read_csv(easyfl_ext.predict(fit(frame, family).run_dir, "patients.csv")), design(frame, FEATURES)[1]
    (target,) = TARGETS[family]["data.targets"]

    if family == "cox":
        logs = x @ pooled_fit(frame, family).coef
        assert np.ptp(found["risk_days"] - logs) < 1e-4
    else:
        column = found.filter(like="probability").iloc[:, -1] if family == "logistic" else found[f"predicted_{target}"]
        assert list(column) == pytest.approx(list(pooled_model(frame[target], x, family).fittedvalues), abs=1e-4)


@slow
def test_export_writes_a_model_that_runs_alone():
    out = easyfl_ext.export(fit(patients(), "poisson").run_dir, "out")
    assert "left_out" not in json.loads((out / "export.json").read_text())["onnx"]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "column", "message"),
    [
        ("linear", lambda rows: 2 * rows.smoker + rows.age / 7, "collinear.*'x' follows from 'age', 'smoker'\\."),
        ("logistic", lambda rows: 3, "'x' does not vary\\."),
        ("cox", lambda rows: rows.site == "s1", "'x' does not vary within any site"),
        ("logistic", lambda rows: rows.ill + rows.marker, "Separation.*from 'x'"),
        ("logistic", lambda rows: rows.ill * (rows.index < 30), "Separation.*from 'x', so"),
        ("poisson", lambda rows: (rows.visits == 0) & (rows.index < 120), "Separation.*from 'x', so"),
        ("cox", lambda rows: (1 - rows.died) * (rows.index < 60), "Separation.*from 'x', so"),
        ("logistic", lambda rows: rows.pressure.where(rows.ill == 1), "All complete rows have the same outcome"),
        ("linear", lambda rows: rows.marker.where(rows.age.isna()), "Every row has a gap, most often in 'x'"),
    ],
)
def test_a_model_without_an_estimate_says_why(family, column, message):
    frame = patients().assign(x=column).astype({"x": float})
    with pytest.raises(EasyFLError, match=message):
        fit(frame, family, features=[*FEATURES, "x"])


@slow
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("smoker", [0, 1], "rare value of 'smoker'"),
        ("ward", ["a", "rare"], "rare value of 'ward'"),
        ("ill", [0, 1], "rarer outcome"),
        ("age", [None, np.nan], "have a gap"),
    ],
)
def test_small_cells_count_by_site_or_under_masks_over_all(column, values, message):
    def with_rare_rows(count):
        frame = patients(gaps=0)
        if values[0] is not None:
            frame[column] = values[0] if column != "ward" else frame.ward
        frame.loc[: count - 1, column] = values[1]
        return frame

    with pytest.raises(EasyFLError, match=message):
        fit(with_rare_rows(12), "logistic", LIMIT)
    assert_pooled(fit(with_rare_rows(12), "logistic", LIMIT | MASKS), pooled_fit(with_rare_rows(12), "logistic"))
    with pytest.raises(EasyFLError, match=message):
        fit(with_rare_rows(4), "logistic", LIMIT | MASKS)


@slow
@pytest.mark.parametrize(("family", "column"), [("logistic", "smoker"), ("poisson", "visits")])
def test_a_fit_to_values_that_a_site_has_replaced_is_refused(family, column):
    frame = patients(gaps=0)
    frame.loc[frame.site == "s0", column] = [1] * 3 + [0] * 77
    with pytest.raises(EasyFLError, match=f"some value of .*'{column}'"):
        serve(*at_sites(frame, family), Path("server"))


@slow
def test_a_table_without_sites_is_one_stratum():
    frame = patients().assign(site="all")
    assert_pooled(fit(frame, "cox", {"data.client_column": ""}), pooled_fit(frame, "cox"))


@slow
def test_a_cox_model_has_no_loss_at_a_new_site():
    result = fit(patients(), "cox", {"data.unseen_clients": ["s2"]})
    for figures in (result.metrics, easyfl_ext.evaluate(result.run_dir, table="patients.csv")):
        assert "unseen/c_index" in figures and "unseen/loss" not in figures


@slow
def test_a_site_with_few_rows_for_the_parameters_sends_no_sum():
    frame = patients(gaps=0)
    conf, link = at_sites(frame[(frame.site != "s2") | (frame.index < 51)], "linear")
    with pytest.raises(EasyFLError, match=r"too few complete rows: \d parameters need"):
        serve(conf, link, Path("server"))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"server.client_share": 0.5}, "not be that of the pooled rows"),
        ({"attack.type": "label_flip", "attack.share": 0.4}, "not be that of the pooled rows"),
        ({"privacy.epsilon": 3, "privacy.clip_norm": 1}, "extras have no noise"),
        ({"compression.upload": "int8"}, "no effect on what is sent"),
        ({"server.mixins": ["fedavgm"]}, "sums alone"),
        ({"client.mixins": ["fedprox"]}, "trains without penalty"),
        ({"client.optimizer.lr": 0.5}, "has no effect"),
        ({"data.group_column": "pressure", "data.local_ids": True}, "one row for each patient"),
        ({"model": "mlp"}, "Set model=glm"),
        ({"data.targets": ["ill", "pressure"]}, "one column in data.targets"),
        ({"data.targets": ["ward"], "data.features": ["age"]}, "needs two classes"),
        ({"glm.family": "poisson"}, "data.target_types"),
        ({"glm.reference": {"age": 3}}, "no feature of categories"),
        ({"algorithm": "cox"}, "needs data.event_column"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_the_run(keys, message):
    with pytest.raises(ConfigError, match=message):
        easyfl_ext.check(config(patients(), "logistic") | keys)

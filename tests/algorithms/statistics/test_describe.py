"""`describe` against pandas and lifelines, and what it keeps back under `site.min_count`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext.algorithms.statistics.histograms import histogram
from tests.algorithms.statistics.studies import FEATURES, HEART, config, deploy, fit, heart, patients, tcga

DESCRIBE = {"algorithm": "describe"}
MASKS = {"server.secure_aggregation": True}
LIMIT = {"site.min_count": 5}
slow = pytest.mark.slow


def assert_as_pandas(result, frame, columns, groups, moved=0):
    """`groups` has the rows of each group beside all and the sites. A quartile's rank may be off by `moved`."""
    table = result.summary["table_one"]
    groups = {"all": frame, **groups, **{name: frame[frame.site == name[5:]] for name in table["sites"]}}
    assert table["rows"] == {name: len(rows) for name, rows in groups.items() if len(rows)}
    for group in table["rows"]:
        for name in columns:
            found, values = table["columns"][name][group], groups[group][name].dropna()
            assert (found["count"], found["gaps"]) == (len(values), len(groups[group]) - len(values))
            if "levels" in found:
                assert {level: count for level, count in found["levels"].items() if count} == dict(
                    values.value_counts()
                )
            elif len(values):
                close = {"rel": 1e-6, "abs": 1e-6 * frame[name].std()}
                assert found["mean"] == pytest.approx(values.mean(), **close)
                assert found["deviation"] == (pytest.approx(values.std(), **close) if len(values) > 1 else None)
                for share, quartile in zip((0.25, 0.5, 0.75), found["quartiles"], strict=True):
                    low, high = values.quantile(np.clip(share + np.array([-moved, moved]) / len(values), 0, 1))
                    assert low - 1.001 * found["precision"] <= quartile <= high + 1.001 * found["precision"]
                    assert found["precision"] <= max(np.nan_to_num(values.std()), frame[name].std()) / 49


def by(frame, column, name=None):
    return {f"{name or column}={level}": rows for level, rows in frame.groupby(frame[column].fillna("(gap)"))}


def test_table_one_is_pandas():
    frame = patients()
    result = fit(frame, "logistic", DESCRIBE)

    assert result.summary["table_one"]["sites"] == ["site s0", "site s1", "site s2"]
    assert result.summary["table_one"]["far_off"] == []
    assert_as_pandas(result, frame, FEATURES, by(frame, "ill"))


@slow
@settings(max_examples=8)
@given(seed=st.integers(0, 1000), cuts=st.sets(st.integers(1, 239), max_size=6), order=st.sampled_from(FEATURES))
def test_any_division_into_sites_gives_pandas_table(seed, cuts, order):
    frame = patients(seed=seed).sort_values(order, ignore_index=True)
    frame["site"] = [f"s{place}" for place in np.searchsorted(sorted(cuts), frame.index, side="right")]
    keys = {"describe.by": "ward", "server.secure_aggregation": len(cuts) >= 2 and seed % 2 == 0}

    assert_as_pandas(fit(frame, "linear", DESCRIBE | keys), frame, [*FEATURES, "pressure"], by(frame, "ward"))


@slow
def test_the_heart_hospitals_and_switzerlands_cholesterol():
    conf, frame = heart()
    result = easyfl_ext.run(conf | DESCRIBE)
    frame["class"] = frame.ill.map({0: "negative", 1: "positive"})

    assert_as_pandas(result, frame, HEART[:10], by(frame, "class", "num"))
    assert result.summary["table_one"]["far_off"] == [
        {"column": "chol", "site": "site processed.switzerland", "sites": 1}
    ]


def assert_as_lifelines(curve, rows, interval):
    from lifelines import KaplanMeierFitter

    expected = KaplanMeierFitter().fit(np.ceil(rows.days / interval).clip(lower=1) * interval, rows.died)
    bounds = expected.confidence_interval_.reindex([0, *curve["times"]]).ffill().iloc[1:]
    assert curve["survival"] == pytest.approx(list(expected.predict(curve["times"])), abs=1e-12)
    for key, column in zip(("lower", "upper"), bounds, strict=True):
        known = np.array(curve["survival"]) > 0
        assert np.array(curve[key])[known] == pytest.approx(bounds[column].to_numpy()[known], abs=1e-9)


@slow
def test_the_breast_cancer_regions():
    frame, features = tcga()
    result = fit(frame, "cox", DESCRIBE | {"describe.interval": 30}, features)
    frame["end"], curves = frame.died.map({0: "censoring", 1: "event"}), result.summary["kaplan_meier"]["curves"]

    assert_as_pandas(result, frame, [*features, "days"], by(frame, "end", "days ends in"))
    assert_as_lifelines(curves["all"], frame, 30)
    assert_as_lifelines(curves["site r2"], frame[frame.site == "r2"], 30)


@slow
def test_survival_curves_by_a_column():
    frame = patients()
    found = fit(frame, "cox", DESCRIBE | MASKS | {"describe.by": "ward"}).summary["kaplan_meier"]

    assert found["curves"].keys() == {"all", *by(frame, "ward")}
    for group, rows in by(frame, "ward").items():
        assert_as_lifelines(found["curves"][group], rows, found["interval"])


@given(st.lists(st.integers(0, 19), max_size=40), st.integers(1, 7))
def test_a_histogram_has_no_small_cell_and_moves_few_rows(cells, least):
    found, exact = histogram(torch.tensor(cells), 20, least).numpy(), np.bincount(cells, minlength=20)

    assert not ((found > 0) & (found < least)).any()
    assert found.sum() == (len(cells) if len(cells) >= least else 0)
    assert np.abs(found.cumsum() - exact.cumsum()).max() < least
    if least >= 3 and cells:
        assert not any(found[end] for end in (min(cells), max(cells)) if exact[end] == 1)


@slow
def test_masked_sites_give_the_pooled_table_and_only_the_far_one_knows_itself(caplog):
    frame = patients(360)
    frame.loc[frame.site == "s1", "marker"] *= 1000
    result, link = deploy(frame, "logistic", DESCRIBE, {"site.shares_errors": False})

    assert result.summary["table_one"]["sites"] == []
    assert_as_pandas(result, frame, FEATURES, by(frame, "ill"), moved=3 * 4 + 1)
    assert "moves a quartile by up to 12 rows" in result.describe()
    assert result.summary["table_one"]["far_off"] == [{"column": "marker", "site": None, "sites": 1}]
    assert "At 's1', 'marker' lies far" in caplog.text
    assert not any(b"lies far" in answer for _, answer in link.wire)


@slow
def test_no_small_cell_or_single_time_leaves_a_site_without_masks():
    frame = patients(gaps=0)
    frame.loc[(frame.site == "s0") & (frame.index > 6), "died"] = 0
    frame.loc[:6, "died"] = 1
    keys = DESCRIBE | {"server.secure_aggregation": False}
    result, link = deploy(frame, "cox", keys, {"site.shares_updates": True})

    for extras in (reply.extras for reply in link.replies("train")):
        counts = [*extras.get("histograms", {}).values(), *extras.get("survival", {}).values()]
        counts += [moments[:, 1] for moments in extras.get("moments", {}).values()]
        assert not any(((own > 0) & (own < 5)).any() for own in counts) and not extras.get("cells")
    assert result.summary["table_one"]["columns"]["days ends in"]["all"] is None
    assert result.summary["kaplan_meier"]["withheld"] == ["all", "site s0"]


@slow
def test_a_masked_curve_has_the_sites_with_few_events():
    frame = patients(gaps=0, sites=6)
    frame["died"] = ((frame.index < 18) & (frame.days < 30)).astype(int)
    curve = fit(frame, "cox", DESCRIBE | MASKS | LIMIT).summary["kaplan_meier"]["curves"]["all"]

    assert (curve["at_risk"][0], sum(curve["events"])) == (240, frame.died.sum())


@slow
def test_columns_whose_rare_values_a_site_has_replaced_are_withheld():
    frame = patients(gaps=0)
    frame.loc[frame.site == "s0", "smoker"] = [1] * 3 + [0] * 77
    frame.loc[:5, "ward"] = "rare at each site"
    columns = deploy(frame, "logistic", DESCRIBE)[0].summary["table_one"]["columns"]

    assert [name for name, cells in columns.items() if not any(cells.values())] == ["smoker", "ward"]


@slow
def test_a_small_cell_over_all_sites_withholds_the_columns_groups():
    frame = patients(gaps=0)
    frame["smoker"] = np.where(frame.ill == 1, frame.smoker, 0)
    frame.loc[frame.index[frame.ill == 0][:2], "smoker"] = 1
    columns = fit(frame, "logistic", DESCRIBE | MASKS | LIMIT).summary["table_one"]["columns"]

    assert [group for group, cell in columns["smoker"].items() if cell] == ["all"]
    assert all(columns["age"].values())


@slow
def test_a_report_has_the_tables_and_the_figures():
    frame = patients()
    for family in ("logistic", "linear", "cox"):
        coefficients = fit(frame, family).summary["coefficients"]
    for seed in (0, 1):
        easyfl_ext.run(config(frame, "cox") | DESCRIBE | {"seed": seed})
    report = easyfl_ext.report("runs")

    titles = (
        "Table 1\n",
        "Table 1 by site",
        "Kaplan-Meier estimates",
        "Logistic regression of ill=1",
        "Cox regression",
    )
    assert [report.text.count(title) for title in titles] == [1] * 5
    assert f"{coefficients['smoker']['ratio']:.2f}" in report.text
    assert {"forest", "forest-3", "survival", "survival-2"} <= {file.stem for file in report.files}

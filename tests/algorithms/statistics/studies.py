"""Generated patients, the two real studies as pandas reads them, and the pooled fits to compare with."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import easyfl_ext
from easyfl_ext.deploy.server import serve
from tests.deploy.in_process import InProcess
from tests.support import shared_data

QUIET = {"tracking.sinks": [], "tracking.log_level": "WARNING", "execution.backend": "inline", "execution.threads": 1}
FEATURES = ["age", "marker", "smoker", "ward"]
TARGETS = {
    "logistic": {"algorithm": "glm", "data.targets": ["ill"]},
    "linear": {"algorithm": "glm", "data.targets": ["pressure"]},
    "poisson": {
        **{"algorithm": "glm", "glm.family": "poisson"},
        **{"data.targets": ["visits"], "data.target_types": {"visits": "regression"}},
    },
    "cox": {"algorithm": "cox", "data.targets": ["days"], "data.event_column": "died"},
}
HEART = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak", "slope", "ca", "thal"]


def patients(rows=240, seed=0, sites=3, gaps=0.08):
    """Columns of very different units, gaps in two of them, and times with many ties."""
    rng = np.random.default_rng(seed)
    age, marker = rng.normal(60, 11, rows).round(), rng.lognormal(-4, 0.5, rows).round(5)
    smoker, ward = rng.integers(2, size=rows), rng.choice(["a", "b", "c"], rows)
    risk = 0.04 * (age - 60) + 20 * (marker - 0.02) + 0.6 * smoker - 0.5 * (ward == "b")
    ends, leaves = rng.exponential(20 * np.exp(-risk)), rng.exponential(30, rows)
    return pd.DataFrame(
        {
            "site": [f"s{place % sites}" for place in range(rows)],
            "age": np.where(rng.random(rows) < gaps, np.nan, age),
            "marker": marker,
            "smoker": smoker,
            "ward": np.where(rng.random(rows) < gaps, None, ward),
            "ill": (rng.logistic(size=rows) < risk).astype(int),
            "pressure": (130 + 8 * risk + rng.normal(0, 10, rows)).round(1),
            "visits": rng.poisson(np.exp(1 + risk)),
            "days": np.ceil(np.minimum(ends, leaves)),
            "died": (ends < leaves).astype(int),
        }
    )


def config(frame, family, features=FEATURES):
    frame.to_csv("patients.csv", index=False)
    return (
        QUIET | {"data.root": "patients.csv", "data.client_column": "site", "data.features": features} | TARGETS[family]
    )


def fit(frame, family, settings=None, features=FEATURES):
    return easyfl_ext.run(config(frame, family, features) | (settings or {}))


def at_sites(frame, family, settings=None, site=None, carry=None):
    """The server's config and its link to sites that have a file each, by default with the usual limit."""
    Path("files").mkdir()
    conf, configs = TARGETS[family] | (settings or {}), {}
    data = {key: conf.pop(key) for key in list(conf) if key.startswith("data.")}
    for name, rows in frame.groupby("site"):
        rows.to_csv(f"files/{name}.csv", index=False)
        configs[name] = {"data.dataset": "table", "data.root": f"files/{name}.csv", "data.features": FEATURES, **data}
    usual = {"execution.threads": 1, "site.shares_errors": True, **(site or {})}
    return conf | {"tracking.sinks": []}, InProcess(configs, carry, usual=usual)


def deploy(frame, family, settings=None, site=None):
    conf, link = at_sites(frame, family, settings, site)
    return serve(conf, link, Path("server")), link


def design(frame, features):
    complete = frame.dropna(subset=features)
    return complete, pd.get_dummies(complete[features], prefix_sep="=", drop_first=True).astype(float)


def pooled_fit(frame, family, features=FEATURES, target=None):
    """By term: the estimate, its standard error, its interval and p."""
    complete, x = design(frame, features)
    if family == "cox":
        from lifelines import CoxPHFitter

        table = x.join(complete[["site", "days", "died"]])
        exact = {"precision": 1e-12, "r_precision": 1e-20}
        found = CoxPHFitter().fit(table, "days", "died", strata=["site"], fit_options=exact).summary
        return found[["coef", "se(coef)", "coef lower 95%", "coef upper 95%", "p"]]
    found = pooled_model(complete[target or TARGETS[family]["data.targets"][0]], x, family)
    return pd.concat([found.params, found.bse, found.conf_int(), found.pvalues], axis=1)


def pooled_model(y, x, family):
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM
    from statsmodels.regression.linear_model import OLS

    x = x.assign(**{"(intercept)": 1.0})
    if family == "linear":
        return OLS(y, x).fit()
    return GLM(y, x, {"logistic": families.Binomial, "poisson": families.Poisson}[family]()).fit(tol=1e-13)


def assert_pooled(result, expected):
    found = result.summary["coefficients"]
    assert found.keys() == set(expected.index)
    for term, values in expected.iterrows():
        ours = [found[term][key] for key in ("estimate", "std_error", "lower", "upper", "p")]
        # Within 1e-5, or as many standard errors for a column in tiny units.
        assert ours == pytest.approx(list(values), rel=0, abs=1e-5 * max(1, values.iloc[1])), term


def heart():
    """The raw files' config, and their rows."""
    root = shared_data("heart")
    files = sorted(root.glob("*.data"))
    frame = pd.concat(
        [pd.read_csv(file, names=[*HEART, "num"], na_values="?").assign(site=file.stem) for file in files],
        ignore_index=True,
    )
    for name in ("cp", "restecg"):
        frame[name] = frame[name].map(lambda value: f"{value:g}", na_action="ignore")
    data = {"root": root, "columns": [*HEART, "num"], "targets": ["num"], "positive": {"num": [1, 2, 3, 4]}}
    data |= {"features": HEART[:10], "categories": ["cp", "restecg"], "missing_values": ["?"]}
    return QUIET | {"data": data}, frame.assign(ill=(frame.num > 0).astype(int))


def tcga():
    """The rows with FLamby's six regions, and the columns that are not collinear."""
    root = shared_data("tcga_brca")
    frame = pd.read_csv(root / "brca.csv").merge(pd.read_csv(root / "train_test_split.csv"), on="pid")
    frame = frame.rename(columns={"T": "days", "E": "died"}).assign(site="r" + frame.fold2.str[-1])
    features = ["age_at_index", "race_white", "prior_malignancy_yes", "treatment_or_therapy_yes"]
    return frame, features + [name for name in frame if name.startswith(("tumor_stage", "ajcc_pathologic_n"))]

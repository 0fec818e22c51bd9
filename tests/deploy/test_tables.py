"""Three hospitals with a CSV file each, against a simulation of the same files in one folder."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.coordinator.result import stored_spec
from easyfl_ext.deploy.server import serve
from easyfl_ext.storage.run_folder import RunFolder
from tests.deploy.in_process import AS_DEPLOYED, InProcess, with_request
from tests.sums.test_simulation import SUMS
from tests.support import BASE, assert_close, run

HOSPITALS = {"east": 30, "north": 41, "south": 25}
SMALL = {"model_args.width": 8}
SHORT = {"server.rounds": 2, "client.batch_size": 16, "tracking.sinks": []}


def write_tables(change=lambda name, columns: None):
    Path("tables").mkdir()
    for place, (name, size) in enumerate(HOSPITALS.items()):
        rng = np.random.default_rng(place)
        age = rng.normal(50 + 10 * place, 12, size).round(2)
        columns = {
            "age": age,
            "serial": 1e9 + rng.normal(place, 1, size).round(3),
            "pressure": np.where(rng.random(size) < 0.2 * place, "", rng.normal(120, 9, size).round(1).astype(str)),
            "dose": [5] * size,
            "smoker": [""] * size if name == "east" else rng.choice(["yes", "no"], size),
            "ward": rng.choice(["a", "b", "c", "d"][place : place + 2], size),
            # The first has only one of the classes, and none has all. By their letters, 10 would come before 2.
            "stage": [[2] * size, rng.choice([1, 2], size), rng.choice([2, 10], size)][place],
            "days": (age / 5 + rng.normal(0, 1, size)).round(1),
        }
        change(name, columns)
        columns = dict(reversed(columns.items())) if place == 1 else columns
        with open(f"tables/{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def hospitals(targets, **own):
    table = {"data.dataset": "table", "data.targets": targets, "execution.threads": 1, **SMALL, **own}
    return InProcess({name: {**table, "data.root": f"tables/{name}.csv"} for name in HOSPITALS})


def pooled(targets, **settings):
    table = {"data.dataset": "table", "data.root": "tables", "data.targets": targets}
    return run({**AS_DEPLOYED, **SMALL, **table, **settings})


def assert_same_preprocessing(result, simulated):
    ours, theirs = (stored_spec(RunFolder(one.run_dir)).extra["table"] for one in (result, simulated))
    for part in ("features", "targets"):
        assert list(ours[part]) == list(theirs[part])
        for name, encoding in theirs[part].items():
            # Doubles near 1e9 are 1e-7 apart.
            assert ours[part][name] == (encoding if "values" in encoding else pytest.approx(encoding, rel=1e-6))


def predicted(file, column):
    with open(file) as rows:
        return [row[f"predicted_{column}"] for row in csv.DictReader(rows)]


def test_the_sites_agree_on_what_the_pooled_table_gives():
    write_tables()
    link = hospitals(["stage", "days"])
    result, simulated = serve({**BASE, **SMALL, **SHORT}, link), pooled(["stage", "days"], **SHORT, **SUMS)
    assert_same_preprocessing(result, simulated)
    assert_close(result, simulated)
    assert result.metrics == pytest.approx(simulated.metrics, rel=1e-4, abs=1e-5)
    ours, theirs = (
        easyfl_ext.predict(one.run_dir, "tables/east.csv", f"{at}.csv") for at, one in enumerate((result, simulated))
    )
    assert predicted(ours, "stage") == predicted(theirs, "stage")


@pytest.mark.slow
def test_a_site_may_lack_a_target_and_predicts_with_its_personal_model():
    write_tables(lambda name, columns: name == "south" and columns.pop("stage"))
    link = hospitals(["stage", "days"])
    result = serve({**BASE, **SMALL, "algorithm": "fedper"}, link)
    simulated = pooled(["stage", "days"], algorithm="fedper")
    assert_same_preprocessing(result, simulated)
    Path("new_patients.csv").write_text(Path("tables/north.csv").read_text())
    here = easyfl_ext.predict(link.running["north"].run_dir, "new_patients.csv", "here.csv")
    there = easyfl_ext.predict(simulated.run_dir, "new_patients.csv", "there.csv", client="north")
    assert list(map(float, predicted(here, "days"))) == pytest.approx(list(map(float, predicted(there, "days"))), 1e-4)
    assert "personal/loss" in easyfl_ext.evaluate(link.running["north"].run_dir)
    with pytest.raises(ConfigError, match="at its sites"):
        easyfl_ext.predict(result.run_dir, "new_patients.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda columns: columns.pop("ward"), "'east' and 'south' has 'ward' among its features"),
        (lambda columns: columns.update(age=columns["ward"]), "'age' holds numbers at the site 'north', and categ"),
    ],
)
def test_tables_that_do_not_fit_together_are_named(change, message):
    write_tables(lambda name, columns: name == "south" and change(columns))
    with pytest.raises(DataError, match=message):
        serve({**BASE, **SMALL}, hospitals(["days"]))


def test_a_site_with_a_budget_tells_no_statistics_unless_it_says_so_itself():
    write_tables()
    link = hospitals(["days"], **{"privacy.epsilon": 3})
    private = {"unit": "sample", "epsilon": 1, "clip_norm": 1, "public_statistics": True}
    with pytest.raises(ConfigError, match="public_statistics=true in the site's config"):
        serve({**BASE, **SMALL, "privacy": private}, link)
    assert not any(b"ward" in answer for _, answer in link.wire)


def test_a_column_may_be_na_throughout_at_a_site_and_other_spellings_are_told(caplog):
    def change(name, columns):
        if name == "south":
            columns.update(pressure=["NA"] * 25, smoker=["Yes", "No"] * 12 + ["No"])

    write_tables(change)
    once = {**SHORT, "server.rounds": 1}
    result = serve({**BASE, **SMALL, **once}, hospitals(["stage", "days"]))
    assert "'No' and 'no' count as different values" in caplog.text
    assert_same_preprocessing(result, pooled(["stage", "days"], **once))


def test_classes_that_one_site_writes_as_numbers_are_not_taken_for_further_ones():
    def change(name, columns):
        columns["stage"] = np.resize([0, 1] if name == "south" else ["ill", "well"], HOSPITALS[name])

    write_tables(change)
    with pytest.raises(DataError, match="'0', '1' at the site 'south', and 'ill', 'well' elsewhere"):
        serve({**BASE, **SMALL}, hospitals(["stage", "days"]))


def test_a_server_cannot_search_for_a_targets_values_by_calling_them_classes(caplog):
    def guessing(request, _):
        if request.step == "tally":
            request.terms.table.schema.targets["days"] = [str(tenth / 10) for tenth in range(300)]

    write_tables()
    link = hospitals(["days"], **{"site.min_count": 5})
    link.carry = lambda call, handle: handle(with_request(call, guessing))
    with pytest.raises(ConfigError, match="DataError"):
        serve({**BASE, **SMALL}, link)
    assert "read the target 'days' as classes" in caplog.text


def test_patients_names_stay_at_a_site_where_each_has_several_rows(caplog):
    write_tables(lambda name, own: own.update(name=[f"Doe {row // 2 % 20}" for row in range(HOSPITALS[name])]))
    link = hospitals(["stage", "days"])
    with suppress(ConfigError):
        serve({**BASE, **SMALL, "server.rounds": 1}, link)
    assert not any(b"Doe " in answer for _, answer in link.wire)
    assert "would all leave this site" in caplog.text


def with_visits(name, columns):
    size = HOSPITALS[name]
    columns |= {"patient": np.arange(size) % 12, "day": [f"2020-03-{1 + row * 7 % 28:02}" for row in range(size)]}


@pytest.mark.slow
@pytest.mark.parametrize("own", [{}, {"data.time_column": "day"}])
def test_sites_hold_out_a_simulations_patients_in_the_fold_that_the_server_names(own):
    write_tables(with_visits)
    own = {**own, "data.group_column": "patient", "data.local_ids": True, "data.features": ["age", "pressure"]}
    own |= {"data.missing_values": {"age": [0]}, "data.positive": {"stage": [2]}}
    fold = {"data.folds": 2, "data.fold": 1, **SHORT}
    result = serve({**BASE, **SMALL, **fold}, hospitals(["stage", "days"], **own))
    simulated = pooled(["stage", "days"], **fold, **own, **SUMS)
    assert_same_preprocessing(result, simulated)
    assert_close(result, simulated)
    easyfl_ext.predict(result.run_dir, "tables/east.csv")


def test_a_site_counts_patients_against_its_minimum():
    write_tables(with_visits)
    own = {"data.group_column": "patient", "data.features": ["age"], "site.min_count": 11}
    with pytest.raises(ConfigError, match=r"of its groups.*site\.min_count=11"):
        serve({**BASE, **SMALL, **SHORT}, hospitals(["days"], **own))


@pytest.mark.slow
def test_a_server_without_data_gives_small_tables_a_simulations_rounds(monkeypatch):
    monkeypatch.setattr("easyfl_ext.planning.rounds.MOST_ROUNDS", 12)
    write_tables()
    unstated = {key: value for key, value in BASE.items() if key != "server.rounds"}
    for _ in range(2):  # The second finds the run finished.
        result = serve({**unstated, **SMALL}, hospitals(["stage", "days"]), Path("server"))
        assert result.summary["rounds"] == 12

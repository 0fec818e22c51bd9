"""Held-out rows by patient, by date and in folds."""

import datetime
import shutil
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.datasets.holdout import RowKeys
from easyfl_ext.datasets.readers.table.shared import SharedTable, agree_on_schema
from easyfl_ext.planning.building import load_data
from easyfl_ext.planning.site_part import SitePart
from easyfl_ext.version import begun_in
from tests.datasets.readers.table_support import SETTINGS, joined, load, write

pytest.importorskip("pyarrow")

CLINIC = {"data.targets": ["outcome"], "data.features": ["age", "dose"]}
GROUPED = {**CLINIC, "data.group_column": "patient", "data.local_ids": True}
DATED = {**CLINIC, "data.group_column": "none", "data.time_column": "day"}


def clinic(patients=20, visits=3, spell=str, name="patient"):
    """Each of three sites numbers its patients from 0. A patient's outcome is drawn at random, once."""
    rng, rows = np.random.default_rng(0), []
    for site in ("north", "south", "west"):
        for patient in range(patients):
            person = {"age": rng.integers(20, 90), "dose": round(rng.random(), 3), "outcome": "ab"[rng.integers(2)]}
            for days in rng.integers(0, 700, visits).tolist():
                day = datetime.date(2019, 1, 1) + datetime.timedelta(days)
                rows.append({"site": site, name: f"P{patient}", "day": spell(day), **person})
    return [rows[place] for place in rng.permutation(len(rows))]


def people(rows, positions):
    return {(rows[place]["site"], rows[place]["patient"]) for place in positions}


@pytest.mark.parametrize("settings", [{}, {"data.split_type": "dir", "data.num_of_clients": 2}, {"data.folds": 3}])
def test_no_patient_is_in_two_places(settings):
    rows = write(clinic())
    plan = load({**GROUPED, "data.validation_split": 0.2, **settings})[1]
    places = [people(rows, own) for part in (plan.train, plan.val, plan.client_test) for own in part.values()]
    assert all(places) and sum(map(len, places)) == len(set.union(*places)) == 60


def test_an_id_at_two_clients_is_refused_unless_ids_are_local():
    rows = [row | {"patient": row["site"] + row["patient"]} for row in clinic()]
    write(rows)
    load({**GROUPED, "data.local_ids": False})
    write([*rows, rows[0] | {"site": "east"}])
    with pytest.raises(DataError, match="come again at another client"):
        load({**GROUPED, "data.local_ids": False})


def test_spellings_of_one_id_are_one_patient():
    rows = clinic()
    write(rows)
    expected = load(GROUPED)[1]
    write([row | {"patient": row["patient"].replace("P", "p00")} if at % 2 else row for at, row in enumerate(rows)])
    assert load(GROUPED)[1] == expected


@pytest.mark.parametrize(
    ("name", "features"), [("patient", ["age"]), ("MRN", ["age"]), ("visitor_id", ["age"]), ("who", ["age", "who"])]
)
def test_an_id_that_repeats_is_refused_until_the_user_has_said(name, features):
    write(clinic(name=name))
    settings = {**CLINIC, "data.features": features}
    with pytest.raises(DataError, match=f"'{name}' looks like an id, and repeats: 180 rows have 60 values"):
        load(settings)
    load({**settings, "data.group_column": "none"})
    with begun_in(2):
        load(settings)
    write(clinic(name=name, visits=1))
    load(settings)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 1)), min_size=2, max_size=60), st.integers(2, 6))
def test_folds_test_each_group_once_and_share_out_each_class(cells, folds):
    groups, labels = np.array(cells).T
    rows, classes = np.arange(len(cells)), {group: labels[groups == group].max() for group in groups}
    parts = [
        RowKeys(groups, None, folds, fold).hold_out(rows, None, labels, np.random.default_rng(1))
        for fold in range(folds)
    ]
    assert all(sorted([*kept, *held]) == rows.tolist() and len(kept) for kept, held in parts)
    assert all(set(groups[kept]).isdisjoint(groups[held]) for kept, held in parts)
    assert sorted(row for _, held in parts for row in held) == (rows.tolist() if len(classes) > 1 else [])
    counts = [Counter(classes[group] for group in set(groups[held])) for _, held in parts]
    assert all(np.ptp([own[label] for own in counts]) <= 1 for label in (0, 1))


def test_each_client_is_tested_on_its_latest_rows_and_a_fold_trains_on_earlier_ones():
    rows = write(clinic())

    def days(part, site):
        return sorted(rows[place]["day"] for place in part[site])

    plan = load({**DATED, "data.validation_split": 0.25})[1]
    folds = [load({**DATED, "data.folds": 2, "data.fold": fold})[1] for fold in (0, 1)]
    for site in plan.train:
        train, val, test = (days(part, site) for part in (plan.train, plan.val, plan.client_test))
        assert train[-1] < val[0] and val[-1] < test[0]
        assert [len(train), len(val), len(test)] == pytest.approx([36, 12, 12], abs=1)
        blocks = [days(part, site) for part in (folds[0].train, folds[0].client_test, folds[1].client_test)]
        assert [day for block in blocks for day in block] == train + val + test
        assert days(folds[1].train, site) == blocks[0] + blocks[1]


def test_patients_go_by_their_first_visit():
    rows = write(clinic())
    plan = load({**DATED, **GROUPED})[1]
    for site in plan.train:
        first = {}
        for row in sorted((row for row in rows if row["site"] == site), key=lambda row: row["day"]):
            first.setdefault(row["patient"], row["day"])
        assert people(rows, plan.client_test[site]) == {(site, patient) for patient in list(first)[-4:]}


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y 00:00", "%Y-%m-%dT08:00:00+02:00", "%d-%b-%Y", "%B %d, %Y", "%d%m%Y"]
)
def test_dates_in_any_usual_form_give_the_same_split(form):
    write(clinic(5))
    expected = load(DATED)[1]
    write(clinic(5, spell=lambda day: day.strftime(form)))
    assert load(DATED)[1] == expected


def test_a_month_and_its_year_are_no_fraction():
    write(clinic(5, spell=lambda day: day.replace(day=1)))
    expected = load(DATED)[1]
    write(clinic(5, spell=lambda day: day.strftime("%m.%Y")))
    assert load(DATED)[1] == expected


def test_an_ambiguous_date_needs_its_format():
    write(clinic(5, spell=lambda day: day.replace(day=1 + day.day % 12)))
    expected = load(DATED)[1]
    write(clinic(5, spell=lambda day: day.replace(day=1 + day.day % 12).strftime("%d/%m/%Y")))
    with pytest.raises(DataError, match=r"line \d+, column 'day': '.*' is ambiguous.*data.date_format"):
        load(DATED)
    assert load({**DATED, "data.date_format": "%d/%m/%Y"})[1] == expected


@pytest.mark.parametrize(
    ("cell", "settings", "message"),
    [
        ({"day": "2019-02-30"}, DATED, "line 3, column 'day': '2019-02-30' is no date"),
        ({"day": "NA"}, DATED, "line 3, column 'day' is empty"),
        ({"patient": ""}, GROUPED, "line 3, column 'patient' is empty"),
        ({}, {**DATED, "data.date_format": "dd/mm/yyyy"}, "data.date_format cannot be"),
        ({}, {**DATED, "data.date_format": "%d/%m/%Y"}, "line 2.*does not fit"),
        ({}, {**GROUPED, "data.features": ["patient"]}, "in both data.group_column and data.features"),
        ({}, {**GROUPED, "data.folds": 3, "data.fold": 3}, "at most 2"),
    ],
)
def test_what_cannot_be_split_is_refused(cell, settings, message):
    rows = clinic(5)
    write([rows[0], rows[1] | cell, *rows[2:]])
    with pytest.raises((ConfigError, DataError), match=message):
        load(settings)


@pytest.mark.slow
def test_a_report_pools_the_folds_of_a_sweep():
    write(clinic())
    base = {**SETTINGS, **GROUPED, "data.folds": 3, "task_id": "folds"}
    easyfl_ext.sweep(base, {"data.fold": [0, 1, 2], "algorithm": ["fedavg", "fedprox"]})
    folders = sorted(Path("runs/folds").glob("fedavg*"))
    losses = [easyfl_ext.open_run(folder).metrics["test/loss"] for folder in folders]
    report = easyfl_ext.report("runs/folds", figures=False, against=["fedprox"])
    (row,) = [row for row in report.rows if row["algorithm"] == "fedavg"]
    assert (row["seeds"], row["loss"]) == (3, pytest.approx(statistics.fmean(losses)))
    assert "over folds" in report.text
    shutil.rmtree(folders[1])
    assert "unfinished: 0 (fold 1)" in easyfl_ext.report("runs/folds", figures=False).text


def test_a_site_that_joins_its_clients_scales_by_the_rows_that_it_trains_on():
    pytest.importorskip("rdkit")
    write([{"lab": "ab"[size % 2], "smiles": "C" * size, "energy": size**2 / 7} for size in range(1, 31)], "own.csv")
    data = {"dataset": "molecules", "root": "own.csv", "client_column": "lab", "targets": ["energy"]}
    train = load_data(easyfl_ext.load_config({"data": data}), True, SitePart("north", True))[0].train
    energies = next(iter(train.loader(100)))[1]["energy"]
    assert (energies.mean(), energies.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


def test_a_site_whose_table_has_several_clients_holds_out_each_class_by_its_share():
    rows = write([row | {"outcome": "ab"[place % 5 == 0]} for place, row in enumerate(clinic(visits=1))])
    conf = easyfl_ext.load_config({**SETTINGS, **CLINIC, "data.group_column": "none"})
    part = SitePart("north", True)
    part.table = SharedTable(agree_on_schema({"north": part.survey(conf)}, []), None, [])
    held = joined(load_data(conf, True, part)[1].client_test)
    assert len(held) == 12 and sum(rows[place]["outcome"] == "b" for place in held) in (2, 3)

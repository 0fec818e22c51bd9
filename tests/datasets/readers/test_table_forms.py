"""Runs on tables with codes, ids, no header or another encoding."""

import functools
import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import DataError
from easyfl_ext.datasets.readers.table.suspect_values import is_likely_id, likely_codes, missing_words
from easyfl_ext.planning.building import load_data
from easyfl_ext.version import begun_in
from tests.datasets.data_support import SEEDED
from tests.datasets.readers.table_support import FEATURES, SETTINGS, everything, load, read, train, visits, write

pytest.importorskip("pyarrow")

RNG = np.random.default_rng(0)
MEASURES = {
    "age": RNG.integers(18, 90, 200),
    "rating": RNG.integers(1, 6, 200),
    "flag": RNG.integers(0, 2, 200),
    "sign": RNG.integers(-1, 2, 200),
    "polarity": RNG.choice([-1, 1], 200),
    "balance": RNG.integers(-3, 40, 200),
    "doubling": RNG.choice([1, 2, 4, 8], 200),
    "percent": RNG.integers(0, 101, 200),
    "temperature": RNG.normal(8, 10, 200).round(1),
    "income": RNG.lognormal(10, 1, 200).round(),
    "number_of_rooms": RNG.poisson(3, 200),
    "paid": RNG.integers(0, 5000, 200),
    "hour": np.arange(200) % 24,
    "day": np.arange(365),
    "agreement": np.tile([-3, -2, -1, 1, 2, 3], 30),
    "dilution": np.tile([1, 3, 9], 30),
    "price": np.tile([9.99, 19.99, 29.99, 49.99, 99.99], 30),
    "dose": np.tile([0, 100, 105, 110, 115, 120], 30),
    "children": np.repeat([0, 1, 2, 3, 4, 9], [90, 50, 40, 9, 2, 1]),
    "uric acid": np.arange(30) ** 2 * 7 % 1009,
    "pascals": 101_000 + np.arange(30) * 37 % 601,
    "year": np.arange(200) // 10 + 2000,
    "key": np.arange(200) * 7 % 12,
    "NO": np.arange(200) ** 2 % 83,
}


@pytest.mark.parametrize("name", MEASURES)
def test_a_measurement_is_neither_a_code_nor_an_id(name):
    values = MEASURES[name].astype(float)
    assert not likely_codes(values) and not is_likely_id(name, values)


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        *(("age", [code]) for code in (-1, -9, 999, -999.9, 9999)),
        *(("rating", codes) for codes in ([9], [-1], [98, 99], [-9, -8], [-9, 99])),
        ("flag", [9]),
        ("percent", [-1]),
        ("temperature", [-200]),
        ("temperature", [-500]),
        ("income", [-1]),
        ("age", [99]),
    ],
)
def test_codes_are_found(name, codes):
    assert likely_codes(np.concatenate([MEASURES[name], np.repeat(codes, 12), [np.nan]])) == codes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", np.arange(60)),
        ("n", RNG.permutation(60)),
        ("row", np.tile(np.arange(40), 3)),
        ("No", np.tile(np.arange(40), 3)),
        ("code", np.arange(60) ** 2 % 1009),
        ("n", 700_000 + np.sort(RNG.choice(9000, 60, replace=False))),
        ("case_no", RNG.choice(10**6, 60, replace=False)),
        ("subject#", np.arange(60) // 4),
        ("PatientID", RNG.integers(1, 20, 60)),
        ("visit id", RNG.integers(1, 20, 60)),
    ],
)
def test_ids_are_found(name, values):
    assert is_likely_id(name, values.astype(float))


WORDS = ["NA", "n/a", "?", "-", "null", "None", -99]


def with_gaps(number, word):
    rows = visits()
    for at in range(0, 40, 5):
        rows[at]["dose"], rows[at + 1]["weight"] = number, number
        rows[at + 2]["ward"], rows[at + 3]["outcome"] = word, number
    return rows


def test_stated_codes_give_what_empty_cells_give(caplog):
    write(with_gaps("", ""))
    empty = load()[0]
    write(with_gaps(-200, "unknown"))
    stated = load({"data.missing_values": [-200, "unknown"]})[0]
    torch.testing.assert_close(everything(stated.train), everything(empty.train), equal_nan=True, rtol=0, atol=0)
    assert stated.digest == empty.digest and "missing_values" not in caplog.text


def write_coded(column, cell):
    write([{**row, column: cell} if at % 6 == 0 else row for at, row in enumerate(visits())])


@functools.cache
def digest_with_empty_cells(column):
    write_coded(column, "")
    return load()[0].digest


@pytest.mark.parametrize(
    ("column", "code"),
    [("dose", -200), ("age", 999), ("weight", -9), ("weight", -999.9), *(("outcome", word) for word in WORDS)],
)
def test_a_likely_code_is_refused_until_the_offered_setting_says_what_it_is(column, code):
    empty = digest_with_empty_cells(column)
    write_coded(column, code)
    with pytest.raises(DataError, match=re.escape(f"'{code}' in '{column}'")) as refusal:
        load()
    as_missing, as_real = (
        load_data(easyfl_ext.load_config(SETTINGS, [setting]))[0]
        for setting in re.findall(r"data\.\w+=\[.*?\]", str(refusal.value))
    )
    assert as_missing.digest == empty != as_real.digest
    assert as_real.outputs["outcome"] == (2 + (column == "outcome"),)


def test_a_code_among_classes_is_refused_and_a_client_keeps_its_id():
    rows = visits((("9", 20), ("2", 15)))
    write([{**row, "outcome": (0, 1, 0, 1, 9)[at % 5]} for at, row in enumerate(rows)])
    with pytest.raises(DataError, match=r"data.missing_values=\[9\]"):
        load()
    bundle = load({"data.missing_values": 9})[0]
    assert bundle.train.users == ["2", "9"] and bundle.outputs["outcome"] == (2,)


@pytest.mark.parametrize("slip", ["Ill", "ill.", "i ll"])
def test_a_class_in_two_spellings_is_refused_unless_both_are_meant(slip):
    write([{**row, "outcome": ("ill", "well", slip)[at % 3]} for at, row in enumerate(visits())])
    with pytest.raises(DataError, match=r"look like one.*data.real_values"):
        load({"data.real_values": ["well"]})
    assert load({"data.real_values": [slip]})[0].outputs["outcome"] == (3,)


@pytest.mark.parametrize("classes", ["none mild severe", "None Mild Severe", "+ -", "A+ A- B", "7a 8 9"])
def test_ordinary_classes_are_no_codes(classes):
    assert not missing_words(classes.split())


def test_an_id_is_refused_unless_the_features_are_listed():
    write([{"record": 100 + at, **row} for at, row in enumerate(visits())])
    with pytest.raises(DataError, match=r"'record' looks like an id.*data.features=\[age,dose,ward\]"):
        load()
    assert list(load({"data.features": ["record", "age"]})[0].extra["table"]["features"]) == ["age", "record"]


def test_a_feature_that_only_rows_without_a_target_hold_is_refused():
    rows = [{**row, "height": ""} for row in visits()]
    write([*rows, {**rows[0], "height": 170, "weight": "", "outcome": ""}])
    with pytest.raises(DataError, match=r"'height' is filled in only in rows that have no target.*data.features"):
        load()
    assert load(FEATURES)[0].train.pool.x.shape[0] == 45


def test_a_column_that_cannot_be_read_is_not_lost_from_the_features():
    Path("nested.jsonl").write_text("\n".join(json.dumps({**row, "labs": [1]}) for row in visits()))
    write([{"site": row["site"], "": 1.5, **row} for row in visits()], "unnamed.csv")
    for root, cause in (("nested.jsonl", "the key 'labs'"), ("unnamed.csv", "column 2, which has no name")):
        with pytest.raises(DataError, match=f"{cause}.*data.features"):
            load({"data.root": root})
        load({"data.root": root, **FEATURES})
    write([{"": at, **row} for at, row in enumerate(visits())])
    load()


def test_a_run_of_an_earlier_release_reads_its_table_as_it_did():
    rows = [{"record": at, "height": "", **row} for at, row in enumerate(with_gaps(-200, "b"))]
    write([*rows, {**rows[0], "outcome": "Ill"}, {**rows[0], "height": 170, "weight": "", "outcome": ""}])
    with begun_in(2):
        facts = load()[0].extra["table"]
    assert facts["targets"]["outcome"]["values"] == ["-200", "Ill", "ill", "well"] and "record" in facts["features"]


@SEEDED
@given(st.integers(0, 2**32), st.sampled_from([20, 60, 400]))
def test_ordinary_columns_are_not_suspected(seed, count):
    rng = np.random.default_rng(seed)
    for values in (
        rng.normal(rng.uniform(-5, 100), rng.uniform(0.5, 30), count).round(rng.integers(3)),
        rng.lognormal(rng.uniform(0, 8), rng.uniform(0.2, 1.5), count).round(rng.integers(3)),
        rng.poisson(rng.uniform(0.1, 20), count),
        rng.negative_binomial(0.4, rng.uniform(0.05, 0.5), count),
        rng.integers(rng.integers(-5, 5), rng.integers(6, 300), count),
        (rng.random(count) < rng.uniform(0.1, 0.9)) * rng.gamma(4, 50, count).round(),
    ):
        assert not likely_codes(values.astype(float)) and not is_likely_id("x", values.astype(float))


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_scikit_learns_tables_are_not_suspected(name):
    data = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")()
    for column, values in zip(data.feature_names, data.data.T, strict=True):
        assert not likely_codes(values) and not is_likely_id(column, values)


@pytest.mark.parametrize("files", [1, 2])
def test_one_text_in_two_encodings_is_not_two_categories(files, monkeypatch):
    guesses = iter(["cp1252", "cp1250"])
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": next(guesses)})
    Path("sites").mkdir()
    text = "town,y\n" + "".join(f"{('Coruña', 'Vigo')[row % 2]},{row}.5\n" for row in range(20))
    for name in "ab"[:files]:
        Path(f"sites/{name}.csv").write_bytes(text.encode("cp1252") + "Coruña,1\n".encode() * (files == 1))
    with pytest.raises(DataError, match=r"one text, read in two encodings.*data.encoding"):
        load({"data.root": "sites", "data.client_column": "", "data.targets": ["y"]})


def test_compressed_files_name_their_clients():
    for site in ("north", "st.anne"):
        write(visits(((site, 20),)), without=["site"])
        Path("sites").mkdir(exist_ok=True)
        Path(f"sites/{site}.csv.gz").write_bytes(gzip.compress(Path("visits.csv").read_bytes()))
    assert load({"data.root": "sites", "data.client_column": ""})[0].train.users == ["north", "st.anne"]


def test_predict_reads_a_file_as_the_run_did_unless_it_is_unicode():
    write([{**row, "ward": row["ward"].replace("a", "ř")} for row in with_gaps(-200, "b")], "clean.csv")
    header, body = Path("clean.csv").read_text("utf-8").split("\n", 1)
    Path("visits.csv").write_text(body, "cp852")
    form = {"data.columns": header.split(","), "data.encoding": "cp852", "data.missing_values": [-200]}
    run_dir = train(form).run_dir
    write([{**row, "ward": row["ward"].replace("a", "ř")} for row in with_gaps("", "b")], "clean.csv")
    coded = read(easyfl_ext.predict(run_dir, "visits.csv"))
    clean = read(easyfl_ext.predict(run_dir, "clean.csv"))
    assert [row["predicted_weight"] for row in coded] == [row["predicted_weight"] for row in clean]
    assert len(coded) == 45 and coded[0]["dose"] == "-200"


def test_pooling_the_datas_own_clients_is_pointed_out(caplog):
    write(visits())
    load()
    assert "split_type" not in caplog.text
    load({"data.split_type": "iid", "data.num_of_clients": 2})
    assert "own 3 clients" in caplog.text


@pytest.mark.parametrize("name", ["a${b", "a${seed}"])
def test_a_folders_name_is_never_a_reference(name, monkeypatch):
    Path(name).mkdir()
    monkeypatch.chdir(name)
    write(visits())
    first = train({"server.rounds": 1, "data.root": Path("visits.csv").absolute()})
    moved = shutil.move(first.run_dir, name)
    assert len(easyfl_ext.resume(moved, ["server.rounds=2"]).history) == 2
    assert easyfl_ext.predict(moved, "visits.csv").exists()
    for _ in range(2):
        easyfl_ext.sweep({**SETTINGS, "server.rounds": 1, "task_id": "grid"}, {"seed": [0]}, jobs=1)
    assert len(list(Path("runs/grid").glob("*/model.safetensors"))) == 1


@pytest.mark.parametrize("wording", ["is read in the encoding", "is not UTF-8 and is read as"])
def test_a_run_goes_on_in_its_own_encoding_where_another_is_now_guessed(wording, monkeypatch):
    text = "town,a,y\n" + "".join(f"{('Coruña', 'Vigo')[row % 2]},{row % 7}.5,{row % 5}.5\n" for row in range(40))
    Path("t.csv").write_text(text, "cp1252")
    data = {"dataset": "table", "root": "t.csv", "targets": ["y"], "num_of_clients": 2}
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1252"})
    easyfl_ext.sweep({"data": data, "server.rounds": 1}, {"seed": [0]}, jobs=1)
    (log,) = Path("runs").glob("*/run.log")
    log.write_text(log.read_text("utf-8").replace("is read in the encoding", wording), "utf-8")
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1250"})
    easyfl_ext.sweep({"data": data, "server.rounds": 1}, {"seed": [0]}, jobs=1)
    assert len(easyfl_ext.resume(log.parent, ["server.rounds=2"]).history) == 2
    assert "cp1252" not in log.with_name("config.yaml").read_text()
    Path("t.csv").write_text(text.replace("Vigo", "Lugo"), "cp1252")
    with pytest.raises(easyfl_ext.DataError, match="has changed"):
        easyfl_ext.resume(log.parent, ["server.rounds=3"])


def test_errors_stay_in_the_targets_units_however_they_are_asked_for():
    Path("t.csv").write_text("a,y\n" + "".join(f"{row % 7}.5,{row % 5}00.5\n" for row in range(40)))
    data = {"dataset": "table", "root": "t.csv", "targets": ["y"], "num_of_clients": 2}
    conf = {"data": data, "server.rounds": 1, "execution.backend": "inline"}
    expected = easyfl_ext.run(conf).metrics
    for settings in ({"client.tasks": ["regression"]}, {"metrics": ["RMSE", "MAE"]}):
        assert easyfl_ext.run(conf | settings).metrics == expected

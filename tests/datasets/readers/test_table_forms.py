"""Runs on tables with codes, ids, no header or another encoding."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext.datasets.readers.table.suspects import is_likely_id, likely_codes
from tests.datasets.readers.table_support import SETTINGS, everything, load, read, train, visits, write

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
    "year": np.arange(200) // 10 + 2000,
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
    ],
)
def test_codes_are_found(name, codes):
    assert likely_codes(np.concatenate([MEASURES[name], np.repeat(codes, 12), [np.nan]])) == codes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", np.arange(60)),
        ("n", RNG.permutation(60)),
        ("n", np.tile(np.arange(40), 3)),
        ("n", 700_000 + RNG.choice(9000, 60, replace=False)),
        ("case_no", RNG.choice(10**6, 60, replace=False)),
        ("PatientID", RNG.integers(1, 20, 60)),
        ("visit id", RNG.integers(1, 20, 60)),
    ],
)
def test_ids_are_found(name, values):
    assert is_likely_id(name, values.astype(float))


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
    load()
    assert "'dose', 'weight'" in caplog.text and "data.missing_values=[-200]" in caplog.text


def test_a_code_among_classes_is_pointed_out_and_a_client_keeps_its_id(caplog):
    rows = visits((("9", 20), ("2", 15)))
    write([{**row, "outcome": (0, 1, 0, 1, 9)[at % 5]} for at, row in enumerate(rows)])
    load()
    assert "data.missing_values=[9]" in caplog.text
    bundle = load({"data.missing_values": 9})[0]
    assert bundle.train.users == ["2", "9"] and bundle.outputs["outcome"] == (2,)


def test_an_id_is_pointed_out_unless_the_features_are_listed(caplog):
    write([{"record": 100 + at, **row} for at, row in enumerate(visits())])
    load({"data.features": ["record", "age"]})
    assert "looks like an id" not in caplog.text
    load()
    assert "'record' looks like an id" in caplog.text


def test_compressed_files_name_their_clients():
    for site in ("north", "st.anne"):
        write(visits(((site, 20),)), without=["site"])
        Path("sites").mkdir(exist_ok=True)
        Path(f"sites/{site}.csv.gz").write_bytes(gzip.compress(Path("visits.csv").read_bytes()))
    assert load({"data.root": "sites", "data.client_column": ""})[0].train.users == ["north", "st.anne"]


def test_predict_reads_a_file_as_the_run_did_unless_told_otherwise():
    write([{**row, "ward": row["ward"].replace("a", "ř")} for row in with_gaps(-200, "b")], "clean.csv")
    header, body = Path("clean.csv").read_text("utf-8").split("\n", 1)
    Path("visits.csv").write_text(body, "cp852")
    form = {"data.columns": header.split(","), "data.encoding": "cp852", "data.missing_values": [-200]}
    run_dir = train(form).run_dir
    write([{**row, "ward": row["ward"].replace("a", "ř")} for row in with_gaps("", "b")], "clean.csv")
    coded = read(easyfl_ext.predict(run_dir, "visits.csv"))
    clean = read(easyfl_ext.predict(run_dir, "clean.csv", overrides=["data.encoding=utf-8"]))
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


@pytest.mark.parametrize("settings", [{"client.tasks": ["regression"]}, {"metrics": ["RMSE", "MAE"]}], ids=str)
def test_errors_stay_in_the_targets_units_however_they_are_asked_for(settings):
    Path("t.csv").write_text("a,y\n" + "".join(f"{row % 7}.5,{row % 5}00.5\n" for row in range(40)))
    data = {"dataset": "table", "root": "t.csv", "targets": ["y"], "num_of_clients": 2}
    conf = {"data": data, "server.rounds": 1, "execution.backend": "inline"}
    assert easyfl_ext.run(conf | settings).metrics == easyfl_ext.run(conf).metrics

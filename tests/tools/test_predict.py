import dataclasses
import inspect
import json
import math
import os
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, DataError, StorageError, predict, registry
from easyfl_ext.cli import main
from tests import support
from tests.datasets.readers.table_support import FEATURES, joined, load, read, train, visits, write

TARGETS = ["weight", "outcome"]


def predictions(rows):
    return [(row["predicted_weight"], row["predicted_outcome"], row["model"]) for row in rows]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("algorithm", "prefix"),
    [("fedavg", "test"), ("mas", "test"), ("fedrep", "personal"), ("local", "personal"), ("ditto", "personal")],
)
def test_predictions_for_the_test_rows_give_the_logged_figures(algorithm, prefix):
    rows = write(visits())
    result = train(algorithm=algorithm)
    held_out = [rows[place] for place in sorted(joined(load()[1].client_test), key=lambda place: place % 4)]
    write([dict(reversed(row.items())) for row in held_out], "new.csv", without=TARGETS)
    Path("visits.csv").unlink()
    written = read(predict(shutil.move(result.run_dir, "moved"), "new.csv"))
    pairs = list(zip(written, held_out, strict=True))
    rmse = math.sqrt(statistics.fmean((float(out["predicted_weight"]) - row["weight"]) ** 2 for out, row in pairs))
    chances = [float(out[f"probability_outcome_{row['outcome']}"]) for out, row in pairs]
    assert all(float(out[f"probability_outcome_{out['predicted_outcome']}"]) >= 0.5 for out in written)
    assert rmse == pytest.approx(result.metrics[f"{prefix}/rmse/weight"], rel=1e-5)
    assert -statistics.fmean(map(math.log, chances)) == pytest.approx(
        result.metrics[f"{prefix}/loss/outcome"], abs=1e-4
    )
    assert {out["model"] for out in written} == {"personal" if prefix == "personal" else "global"}
    assert all(out["dose"] == str(row["dose"]) for out, row in pairs)


@pytest.mark.parametrize(("algorithm", "fallback"), [("ditto", "global"), ("fedrep", "none")])
def test_clients_that_never_trained_get_the_global_model_if_it_is_whole(algorithm, fallback, caplog):
    rows = write(visits())
    result = train({"server.clients_per_round": 2, "server.random_selection": False}, algorithm=algorithm)
    write([{**rows[0], "site": site} for site in ("north", "west", "North", "")], "new.csv")
    own, *others = predictions(read(predict(result.run_dir, "new.csv")))
    assert own[2] == "personal"
    assert len(set(others)) == 1
    assert others[0][2] == fallback
    assert others[0][0] != own[0]
    assert (others[0][:2] == ("", "")) == (fallback == "none")
    assert "no personal model for '', 'North', 'west'" in caplog.text


def test_the_answer_of_a_model_that_returns_more_is_found_again():
    class Wordy(torch.nn.Linear):
        def forward(self, x):
            return x, super().forward(x)

    write(visits())
    written = []
    for model in (torch.nn.Linear, Wordy):
        easyfl_ext.register_model(lambda spec, model=model: model(spec.input_shape[0], 1))
        written.append(read(predict(train({"data.targets": ["weight"]}).run_dir, "visits.csv")))
    assert written[0] == written[1]


def test_a_client_is_named_by_option_or_by_file():
    rows = visits()
    write(rows[:20], "sites/north.csv", without=["site"])
    write(rows[20:], "sites/rest.csv", without=["site"])
    run_dir = train({"data.root": "sites", "data.client_column": ""}, algorithm="local").run_dir
    together = read(predict(run_dir, "sites"))
    assert [row["file"] for row in together] == ["north"] * 20 + ["rest"] * 25
    shutil.copy("sites/rest.csv", "new.csv")
    assert predictions(read(predict(run_dir, "new.csv", client="rest"))) == predictions(together[20:])
    assert predictions(read(predict(run_dir, "new.csv", client="north"))) != predictions(together[20:])
    with pytest.raises(DataError, match=r"none for 'new'.*--client"):
        predict(run_dir, "new.csv")
    with pytest.raises(ConfigError, match="no personal model for the client 'east'"):
        predict(run_dir, "new.csv", client="east")
    with pytest.raises(ConfigError, match="would be read as a client"):
        predict(run_dir, "new.csv", "sites/out.csv", client="rest")


@pytest.mark.parametrize(("source", "is_standard"), [("data", False), ("data", True), ("broadcast", True)])
@pytest.mark.wide
def test_a_users_own_personalisation_is_applied(source, is_standard):
    class Sized(BaseClient):
        standard_steps = is_standard

        def post_train(self):
            self.has_trained = True

        def personalize(self):
            size = self.train_data.size(self.cid) if source == "data" else self.received.get(self.cid, 0)
            with torch.no_grad():
                self.model.head.weight.zero_()
                self.model.head.bias.fill_(size)

    @easyfl_ext.register_server
    class Telling(easyfl_ext.BaseServer):
        def pre_train(self):
            self.broadcast.update(north=16, west=8)

    rows, settings = write(visits()), {**FEATURES, "data.targets": ["weight"]}
    easyfl_ext.register_client(Sized)
    written = read(predict(train(settings).run_dir, "visits.csv"))
    known = [rows[place]["weight"] for place in joined(load(settings)[1].train)]
    expected = [statistics.fmean(known) + size * statistics.pstdev(known) for size in (16, 8)]
    assert [float(written[place]["predicted_weight"]) for place in (0, -1)] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ditto", "fedrep"])
def test_a_copy_of_an_algorithms_client_predicts_as_it_does_without_the_data(name):
    write(visits())
    client = registry.algorithms[name].client
    source = re.sub(r"(?m)^register_algorithm\((.*\)|(?s:.*?)\n\))$", "", inspect.getsource(inspect.getmodule(client)))
    exec(source, copied := {"__name__": __name__})
    shutil.copy("visits.csv", "new.csv")
    original = read(predict(train({"server.rounds": 1}, algorithm=name).run_dir, "new.csv"))
    registry.algorithms.add(dataclasses.replace(registry.algorithms[name], client=copied[client.__name__]), name)
    run_dir = train({"server.rounds": 1}, algorithm=name).run_dir
    Path("visits.csv").unlink()
    copy = read(predict(run_dir, "new.csv"))
    assert copy == original and {row["model"] for row in copy} == {"personal"}


def test_an_unseen_category_counts_as_empty_and_a_missing_number_as_the_mean(caplog):
    rows = write(visits())
    run_dir = train({"client.tasks": ["weight"]}).run_dir
    mean = statistics.fmean(rows[place]["dose"] for place in joined(load()[1].train))
    changes = [{"ward": "z"}, {"ward": ""}, {"dose": "NA"}, {"dose": mean}, {}]
    write([{**rows[0], **change} for change in changes], "new.csv")
    written = read(predict(run_dir, "new.csv"))
    unseen, empty, missing, average, plain = (float(row["predicted_weight"]) for row in written)
    assert unseen == pytest.approx(empty, abs=1e-3) != plain
    assert missing == pytest.approx(average, abs=1e-3) != plain
    assert "never saw 'z' in 'ward'" in caplog.text
    assert "predicted_outcome" not in written[0]


@pytest.mark.slow
def test_a_code_or_a_spelling_that_training_did_not_have_is_refused():
    rows = write([{**row, "ward": {"a": "Coruña", "b": "Vigo", "c": "Lugo"}[row["ward"]]} for row in visits()])
    run_dir = train().run_dir
    for column, cell in (("dose", "-99"), ("age", "999"), ("ward", "VIGO"), ("ward", "Coruńa")):
        write([rows[1], {**rows[0], column: cell}], "new.csv")
        with pytest.raises(DataError, match=f"'{cell}' in '{column}'.*data.real_values"):
            predict(run_dir, "new.csv")
        assert len(read(predict(run_dir, "new.csv", overrides={"data.real_values": [cell]}))) == 2
        coded = predictions(read(predict(run_dir, "new.csv", overrides={"data.missing_values": [cell]})))
        write([rows[1], {**rows[0], column: ""}], "new.csv")
        assert coded == predictions(read(predict(run_dir, "new.csv")))
    write([{**row, "ward": row["ward"][0]} for row in rows], "new.csv")
    with pytest.raises(DataError, match="never saw 'C', 'L', 'V' in 'ward'"):
        predict(run_dir, "new.csv")


def test_a_file_that_is_not_unicode_is_read_in_the_code_page_that_the_run_guessed():
    towns = {"a": "Нижний Новгород", "b": "Великие Луки", "c": "Ош"}
    rows = write([{**row, "ward": towns[row["ward"]]} for row in visits()])
    Path("visits.csv").write_text(Path("visits.csv").read_text("utf-8"), "cp1251")
    run_dir = train().run_dir
    write([row := {**rows[0], "ward": "Ош"}], "new.csv")
    expected = read(predict(run_dir, "new.csv"))
    Path("old.csv").write_text(Path("new.csv").read_text("utf-8"), "cp1251")
    Path("old.jsonl").write_text(json.dumps(row, ensure_ascii=False), "cp1251")
    (run_dir / "run.log").unlink()
    assert read(predict(run_dir, "old.csv")) == read(predict(run_dir, "old.jsonl")) == expected


def test_text_cannot_become_a_formula_and_no_column_is_lost():
    rows = write([{**row, "outcome": {"ill": "=1+1", "well": "@A1"}[row["outcome"]]} for row in visits()])
    run_dir, notes = train().run_dir, ["=HYPERLINK(1)", "+A1", "-2+3", "\t=1", "-2.5", 'a,"b"\nc', "007"]
    write([{**rows[0], "=note": note, "model": "mine"} for note in notes], "new.csv")
    written = read(predict(run_dir, "new.csv"))
    assert [row["'=note"] for row in written] == ["'=HYPERLINK(1)", "'+A1", "'-2+3", "'=1", *notes[4:]]
    assert written[0]["predicted_outcome"] in ("'=1+1", "'@A1")
    assert (written[0]["model"], written[0]["model_"]) == ("mine", "global")


@pytest.mark.slow
def test_the_command_writes_a_file_and_refuses_mistakes(capsys):
    rows = write(visits())
    run_dir = str(train(algorithm="fedper").run_dir)
    write(rows, "new.csv")
    write(rows, "narrow.csv", without=["dose"])
    write(rows, "nobody.csv", without=["site"])
    write([{**rows[0], "dose": "1,250"}], "unclear.csv", without=TARGETS, delimiter=";")
    os.link("new.csv", "link.csv")
    content = Path("new.csv").read_bytes()
    for words, message in [
        (["new.csv", "--out", "link.csv"], "is the input"),
        (["new.csv", "--out", "visits.csv"], "training data"),
        (["new.csv", "--out", f"{run_dir}/model.safetensors"], "run's own files"),
        (["new.csv", "--out", "runs"], "is a folder"),
        (["new.csv", "--out", "new.csv/out.csv"], "cannot be written"),
        (["narrow.csv"], "no column 'dose'"),
        (["nobody.csv"], "Add the column 'site'"),
        (["unclear.csv"], "data.decimal"),
        (["absent.csv"], "does not exist"),
    ]:
        assert main(["predict", run_dir, *words]) == 2
        assert message in capsys.readouterr().err
    assert Path("new.csv").read_bytes() == content == Path("visits.csv").read_bytes()
    assert main(["predict", run_dir, "unclear.csv", "--out", "a/out.csv", "data.decimal=,"]) == 0
    write([{**rows[0], "dose": 1.25}], "clear.csv")
    assert predictions(read("a/out.csv")) == predictions(read(predict(run_dir, "clear.csv")))


def test_other_runs_are_refused():
    support.register_problem()
    run_dir = support.run().run_dir
    with pytest.raises(ConfigError, match="load_model"):
        predict(run_dir, "new.csv")
    (run_dir / "summary.json").write_text('{"format": 1, "status": "interrupted"}')
    with pytest.raises(StorageError, match="easyfl-ext resume"):
        predict(run_dir, "new.csv")


def test_a_column_in_other_units_is_refused_unless_told_to_go_on(capsys):
    rows = [row | {"fat": 160 + 3 * at, "rare": int(at % 22 == 0)} for at, row in enumerate(visits())]
    write(rows)
    run_dir = train().run_dir
    for usual in (rows, rows[:1], rows[-1:], [rows[0] | {"fat": 400}], [rows[0]] * 9, [rows[0] | {"fat": ""}]):
        write(usual, "new.csv")
        predict(run_dir, "new.csv")
    for column, factor, count in (("age", 12, 45), ("fat", 1 / 38.67, 45), ("fat", 1 / 38.67, 1), ("fat", 2.2, 45)):
        write(rows * 20, "new/a.csv")
        write([row | {column: round(row[column] * factor, 2)} for row in rows[:count]], "new/b.csv")
        with pytest.raises(DataError, match=f"b.csv: '{column}' runs from .* far outside the training range"):
            predict(run_dir, "new")
    assert main(["predict", str(run_dir), "new", "--extrapolate"]) == 0

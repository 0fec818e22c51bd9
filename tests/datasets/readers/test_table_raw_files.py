"""Files as hospitals export them: grades for a diagnosis, and codes that hold in one column alone."""

from pathlib import Path

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.planning.building import build_plan
from easyfl_ext.version import begun_in
from tests.datasets.readers.table_support import SETTINGS, everything, load, read, train, visits, write

pytest.importorskip("pyarrow")

GRADED = {"data.targets": ["grade"], "data.features": ["age", "dose"]}


def graded(grades):
    return write([row | {"grade": grades[place % len(grades)]} for place, row in enumerate(visits())])


@pytest.mark.parametrize(
    ("grades", "positive", "classes"),
    [
        (["0", "1.0", "2", "?", "3"], [1, 2, 3, 4], [0, 1, 1, None, 1]),
        (["benign", "Malignant", "", "malignant", "other"], "malignant", [0, 1, None, 1, 0]),
    ],
)
def test_positive_values_make_two_classes(grades, positive, classes):
    graded(grades)
    data, _ = load({**GRADED, "data.positive": {"Grade": positive}})
    assert data.extra["classes"] == ["negative", "positive"]
    assert everything(data.train)[1].tolist() == [own for own in classes * 9 if own is not None]


def test_positive_values_stay_as_typed():
    for override in ("data.positive={no: [yes,010]}", "data.positive.no=[yes,010]"):
        assert easyfl_ext.load_config(["data.dataset=table", override]).data.positive == {"no": ["yes", "010"]}


@pytest.mark.parametrize(
    ("grades", "settings", "message"),
    [
        ("012", {"data.positive": {"grade": [7]}}, "every row is negative"),
        ("012", {"data.positive": {"grade": [0, 1, 2]}}, "every row is positive"),
        (["ill", "well", "dead"], {"data.positive": {"grade": ["ill", "daed"]}}, "no row has 'daed'"),
        (["ill", "well", "NA"], {"data.positive": {"grade": ["ill"]}}, "codes for a missing value: 'NA'"),
        ([0, 1, 2, -9], {"data.positive": {"grade": [1, 2]}}, "codes for a missing value: '-9'"),
        ("012", {"data.positive": {"grad": [1]}}, "no target. Did you mean"),
        ("012", {"data.positive": {"grade": []}}, "lists no value"),
        ("012", {"data.positive": [1]}, "lists values by column"),
        ("012", {"data.positive": {"grade": [1]}, "data.target_types": {"grade": "regression"}}, "makes classes"),
        ("01", {"data.missing_values": {"grade": [0]}}, "is '1' in every training row"),
        ("01", {"data.missing_values": {"dos": [0]}}, "names 'dos'.*Did you mean"),
    ],
)
def test_a_target_that_would_mislead_is_refused(grades, settings, message):
    graded(grades)
    with pytest.raises((ConfigError, DataError), match=message):
        load(GRADED | settings)


def test_a_stored_run_keeps_its_constant_target():
    graded("1")
    with begun_in(2):
        assert not everything(load(GRADED)[0].train)[1].any()


def test_codes_by_column_equal_empty_cells():
    rows = [row | {"smokes": place % 2, "note": place % 3} for place, row in enumerate(visits())]
    coded, emptied = [dict(row) for row in rows], [dict(row) for row in rows]
    for place, (column, code) in enumerate([("dose", 0), ("ward", "x"), ("age", -9), ("dose", -9)] * 3):
        coded[place][column], emptied[place][column] = code, ""
    features = {"data.features": ["age", "dose", "smokes", "ward"]}
    write(emptied)
    expected = everything(load(features)[0].train)[0]
    write(coded)
    with pytest.raises(DataError, match=r"data.missing_values=\{age: \[-9\]"):
        load({**features, "data.missing_values": {"dose": [0, -9]}})
    codes = {"data.missing_values": {"Dose": [0], "ward": "x", "note": [0], "*": [-9]}}
    assert torch.equal(everything(load(features | codes)[0].train)[0], expected)

    run_dir = train(features | codes).run_dir
    write([*coded[:12], *emptied[:12]], "new.csv", without=["note", "weight", "outcome"])
    weights = np.array([row["predicted_weight"] for row in read(easyfl_ext.predict(run_dir, Path("new.csv")))], float)
    assert weights[:12] == pytest.approx(weights[12:])


def test_categories_of_a_file_of_floats_are_those_of_the_other_files():
    rows = [row | {"pain": place % 3, "code": ["250", "250.0"][place % 2]} for place, row in enumerate(visits())]
    write(rows[:20], "sites/north.csv")
    write([row | {"pain": float(row["pain"])} for row in rows[20:]], "sites/south.csv")
    named = ["code", "pain"]
    settings = {"data.root": "sites", "data.client_column": "", "data.features": named, "data.categories": named}
    features = load(settings)[0].extra["table"]["features"]
    assert (features["pain"]["values"], features["code"]["values"]) == (["0", "1", "2"], ["250", "250.0"])


@pytest.mark.parametrize(
    ("size", "settings", "rounds"),
    [
        (250, {}, 50),
        (20, {}, 100),
        (1300, {}, 10),
        (250, {"server.rounds": 10}, 10),
        (250, {"privacy": {"epsilon": 4, "clip_norm": 1, "public_statistics": True}}, 10),
    ],
)
def test_a_small_table_gets_more_rounds_unless_they_are_stated(size, settings, rounds):
    write(visits((("north", size), ("south", size))))
    given = {key: value for key, value in SETTINGS.items() if key.startswith("data.")}
    assert build_plan(easyfl_ext.load_config(given | settings)).conf.server.rounds == rounds

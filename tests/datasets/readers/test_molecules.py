import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.planning.building import load_data
from easyfl_ext.version import begun_in
from tests.support import REPOSITORY, assert_identical, run, shared_data

Chem = pytest.importorskip("rdkit.Chem")
RINGS = ["c1ccccc1", "C1CCCCC1", "c1ccncc1", "C1CCOC1"]
#: Each ring with chains of ten lengths. Assay A lacks every third label.
ROWS = [
    ["C" * length + ring, "" if length % 3 == 0 else str(place % 2), str(length % 2), f"lab{length % 2}"]
    for place, ring in enumerate(RINGS)
    for length in range(1, 11)
]


def settings(rows=ROWS, header="smiles,A,B,lab", **data):
    Path("molecules.csv").write_text("\n".join([header, *map(",".join, rows)]))
    own = {"dataset": "tox21", "root": "molecules.csv", "targets": ["A", "B"], "num_of_clients": 2}
    return {"data": own | {"train_test_split": 0.5} | data}


def load(*arguments, **data):
    return load_data(easyfl_ext.load_config(settings(*arguments, **data)))[0]


def rows_of(data):
    return {cid: sorted([*data.train.rows[cid].tolist(), *data.test.rows[cid].tolist()]) for cid in data.train.users}


def test_a_molecule_is_its_morgan_counts_however_it_is_spelt():
    from rdkit.Chem import rdFingerprintGenerator

    x = load([["OCC", "1", "0", "a"], ["CCO", "0", "1", "a"], *ROWS]).train.pool.fetch(torch.arange(2))[0]

    counts = rdFingerprintGenerator.GetMorganGenerator(2).GetSparseCountFingerprint(Chem.MolFromSmiles("C(O)C"))
    expected = torch.zeros(1024)
    for feature, count in counts.GetNonzeroElements().items():
        expected[feature % 1024] += count
    torch.testing.assert_close(x, expected.log1p().expand(2, -1))


def test_the_figures_leave_missing_labels_out_and_auc_is_the_mean_over_assays():
    roc_auc_score = pytest.importorskip("sklearn.metrics").roc_auc_score
    result = run({**settings(), "server.rounds": 1, "server.batch_size": 7})

    rows = torch.cat(list(result.data.test.rows.values()))
    outputs, aucs = result.model(result.data.test.pool.fetch(rows)[0]), []
    for assay, cell in (("A", 1), ("B", 2)):
        labels = torch.tensor([float(ROWS[row][cell] or "nan") for row in rows])
        logits, labels = outputs[assay].detach().flatten()[~labels.isnan()], labels[~labels.isnan()]
        aucs.append(roc_auc_score(labels, logits))
        loss = functional.binary_cross_entropy_with_logits(logits, labels)
        assert result.metrics[f"test/loss/{assay}"] == pytest.approx(loss.item(), abs=1e-6)
        assert result.metrics[f"test/auc/{assay}"] == pytest.approx(aucs[-1])
    assert result.metrics["test/auc"] == pytest.approx(np.mean(aucs))
    assert result.summary["directions"]["auc"] == "max"


def test_a_scaffold_has_one_client_and_a_random_split_mixes_them():
    by_scaffold, at_random = (rows_of(load(split_type=split)).values() for split in ("scaffold", None))

    assert [(len(rows), len({row // 10 for row in rows})) for rows in by_scaffold] == [(20, 2)] * 2
    assert [(len(rows), len({row // 10 for row in rows})) for rows in at_random] == [(20, 4)] * 2


def test_a_column_may_name_the_laboratories():
    assert rows_of(load(client_column="lab")) == {"lab0": list(range(1, 40, 2)), "lab1": list(range(0, 40, 2))}


@pytest.mark.parametrize("text", ["", "C1CC", "CC O", "CCO\u00e9"])
def test_what_is_no_molecule_is_left_out_with_a_warning(text, caplog):
    clean, data = load(), load([*ROWS[:3], [text, "1", "1", "a"], *ROWS[3:]])

    assert "1 of 41 rows hold no molecule" in caplog.text and "line 5" in caplog.text
    torch.testing.assert_close(data.train.pool.fetch(torch.arange(40)), clean.train.pool.fetch(torch.arange(40)))


def test_no_held_out_molecule_is_a_training_one_however_it_is_spelt():
    rows = [*ROWS, *([f"[CH3]{row[0][1:]}", *row[1:]] for row in ROWS)]

    def molecules(split):
        return sorted(row % 40 for held in split.rows.values() for row in held.tolist())

    data = load(rows, validation_split=0.2)
    with begun_in(2):
        before = load(rows, validation_split=0.2)

    trained = molecules(data.train)
    assert trained == molecules(before.train)
    for now, then in ((data.test, before.test), (data.client_test, before.test), (data.val, before.val)):
        assert molecules(now) == [row for row in molecules(then) if row not in trained] != molecules(then)


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ([[*ROWS, ["CC", "-1", "0", "a"]]], {}, "line 42, column 'A': a label is 1, 0 or empty, not -1"),
        ([[[row[0], "0", *row[2:]] for row in ROWS]], {}, "'A' needs both 0s and 1s"),
        ([], {"features": ["lab"]}, "40 of 40 rows hold no molecule"),
        ([], {"features": ["smiles", "lab"]}, "the one column"),
        ([], {"targets": []}, "NR-AR"),
        ([], {"root": ""}, "needs data.root"),
        ([], {"split_type": "scaffold", "num_of_clients": 5}, "4 scaffolds cannot fill 5 clients"),
        ([], {"split_type": "scaffold", "client_column": "lab"}, "clients of its own"),
        ([], {"split_type": "scaffold", "dataset": "table", "features": ["lab"]}, "no data.split_type=scaffold"),
    ],
)
def test_mistakes_are_named(arguments, data, message):
    with pytest.raises((ConfigError, DataError), match=message):
        load(*arguments, **data)


def test_a_resume_takes_the_file_saved_another_way_but_not_another_label():
    options = {**settings(split_type="scaffold"), "client.optimizer.lr_type": "constant", "mas.merge_rounds": 1}
    whole, part = (run({**options, "server.rounds": rounds}, algorithm="mas") for rounds in (3, 2))
    text = Path("molecules.csv").read_text()
    Path("other.gz").write_bytes(gzip.compress(text.replace(",", ";").encode()))
    Path("molecules.csv").write_text(text.replace(",0,1,", ",1,1,", 1))

    with pytest.raises(DataError, match="content has changed"):
        easyfl_ext.resume(part.run_dir, {"server.rounds": 3})
    assert_identical(easyfl_ext.resume(part.run_dir, {"server.rounds": 3, "data.root": "other.gz"}), whole)


#: An amount with gaps, far from zero, its copy, another column of its name, classes, an assay, and a name.
MIXED_HEADER = "structure,size,size,size,ring,B,name"
MIXED = [
    [row[0], *[f"{500 + 7.5 * at}" if row[1] else ""] * 2, f"{at / 8}", "abcd"[at // 10], row[2], f"mol {at}"]
    for at, row in enumerate(ROWS)
]
ANY_TABLE = {"dataset": "molecules", "targets": [], "smiles_column": "structure"}


def test_the_other_columns_are_the_targets_but_for_copies_and_names():
    joined = [*MIXED[:20], MIXED_HEADER.split(","), *MIXED[20:]]

    data = load(joined, MIXED_HEADER, **ANY_TABLE)

    assert data.outputs == {"size": (1,), "size.2": (1,), "ring": (4,), "B": (1,)}
    assert len(data.train.pool) == 40


def test_amounts_are_scaled_by_the_training_rows_and_reported_in_their_own_units():
    result = run({**settings(MIXED, MIXED_HEADER, **ANY_TABLE), "server.rounds": 1})

    sizes = torch.tensor([float(row[1] or "nan") for row in MIXED])
    trained, tested = (torch.cat(list(split.rows.values())) for split in (result.data.train, result.data.test))
    known = sizes[trained][~sizes[trained].isnan()]
    answers = result.model(result.data.test.pool.fetch(tested)[0])["size"].detach().flatten()
    errors = answers * known.std(correction=0) + known.mean() - sizes[tested]
    assert result.metrics["test/mae/size"] == pytest.approx(errors.abs().nanmean().item(), rel=1e-4)
    assert {"test/auc/B", "test/accuracy/ring"} <= result.metrics.keys()


def test_the_preset_trains_as_the_general_reader_does():
    assert_identical(*(run({**settings(dataset=name), "server.rounds": 1}) for name in ("molecules", "tox21")))


@pytest.mark.parametrize(
    ("data", "message"),
    [({"smiles_column": "smiles"}, "data.smiles_column"), ({"targets": ["B", "b"]}, "'B' is named twice")],
)
def test_mistakes_in_any_table_are_named(data, message):
    with pytest.raises((ConfigError, DataError), match=message):
        load(MIXED, MIXED_HEADER, **ANY_TABLE | data)


@pytest.mark.slow
def test_the_qm8_application_beats_the_mean_on_each_of_12_targets():
    file = shared_data("qm8") / "qm8.csv.gz"
    main = runpy.run_path(str(REPOSITORY / "applications" / "qm8" / "main.py"))["main"]

    result = main([f"data.root={file}", "execution.backend=inline", "execution.threads=1"])

    losses = [value for tag, value in result.metrics.items() if tag.startswith("test/loss/")]
    # The mean's squared error on a standardised target is 1.
    assert len(losses) == 12 and max(losses) < 1


@pytest.mark.slow
def test_the_application_reaches_a_mean_auc_of_078(monkeypatch, capsys):
    script, file = str(REPOSITORY / "applications" / "tox21" / "main.py"), shared_data("tox21") / "tox21.csv.gz"
    monkeypatch.setattr(sys, "argv", [script, f"data.root={file}", "execution.backend=inline", "execution.threads=1"])

    runpy.run_path(script, run_name="__main__")

    printed = dict(line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("test/auc"))
    assert len(printed) == 13 and float(printed["test/auc"]) >= 0.78

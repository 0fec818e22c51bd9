"""A site's splits.csv, joined with its own file as a person would."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

import easyfl_ext
from easyfl_ext.coordinator.result import stored_spec
from easyfl_ext.deploy.server import serve
from easyfl_ext.storage.run_folder import RunFolder
from tests.deploy.in_process import AS_DEPLOYED, InProcess
from tests.support import BASE, assert_identical, client_data, register_problem, run
from tests.text_support import WORDS, write_csv

ONCE = {**BASE, "server.rounds": 1, "tracking.sinks": []}
SITES = ("east", "north", "south")


def splits_of(link, site):
    return pd.read_csv(link.running[site].run_dir / "splits.csv")


def patients(seed, count=30):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"lab": rng.normal(9, 2, count).round(3), "days": rng.normal(20, 4, count).round(3)})
    table.loc[[0, 7], "days"] = None
    return table


def test_the_rows_that_a_site_lists_are_those_that_it_evaluates():
    """Rows without a target are left out, a line is blank, and one site has a folder of two files."""
    Path("south").mkdir()
    for seed, file in enumerate(("east.csv", "north.csv", "south/b.csv", "south/a.csv")):
        Path(file).write_text(patients(seed).to_csv(index=False).replace("\n", "\n\n", 3))
    own = {"data.dataset": "table", "data.targets": ["days"], "model_args.hidden": [], "site.min_count": 1}
    link = InProcess({name: {"data.root": name if name == "south" else f"{name}.csv"} for name in SITES}, usual=own)
    serve({**ONCE, "model_args.hidden": [], "data.validation_split": 0.25}, link)
    for site, folder in (("north", Path()), ("south", Path("south"))):
        splits, run_dir = splits_of(link, site), link.running[site].run_dir
        rows = pd.DataFrame(pd.read_csv(folder / one.file).iloc[one.row] for one in splits.itertuples())
        lines = [(folder / one.file).read_text().splitlines()[one.line - 1] for one in splits.itertuples()]
        assert [float(line.split(",")[0]) for line in lines] == rows.lab.tolist()
        assert rows.lab.is_unique and len(rows.dropna()) == len(rows) == 28 * splits.file.nunique()
        rows.to_csv("listed.csv", index=False)
        errors = pd.read_csv(easyfl_ext.predict(run_dir, "listed.csv", "out.csv")).predicted_days - rows.days.values
        figures = easyfl_ext.evaluate(run_dir)
        for split in ("test", "val"):
            rmse = (errors[splits.split == split] ** 2).mean() ** 0.5
            assert figures[f"{split}/rmse"] == pytest.approx(rmse, rel=1e-4)


@pytest.mark.slow
def test_other_data_is_listed_by_index_before_the_first_turn_is_answered():
    def carry(call, handle):
        answer = handle(call.payload)
        if call.trains("b"):
            written.append((link.running["b"].run_dir / "splits.csv").stat().st_mtime_ns)
        return answer

    _, train = register_problem(sizes=dict.fromkeys("abc", 12))
    link, written = InProcess({name: {"site.client": name} for name in "abc"}, carry), []
    serve({**ONCE, "server.rounds": 2, "data.validation_split": 0.25}, link)
    assert len(written) > 1 and len(set(written)) == 1
    splits, run_dir = splits_of(link, "b"), link.running["b"].run_dir
    counts = splits.groupby(["source", "split"]).size().to_dict()
    assert counts == {("train", "train"): 27, ("train", "val"): 9, ("test", "test"): 15}
    assert splits["sample"][(splits.client == "b") & (splits.source == "train")].tolist() == list(range(12, 24))
    for split, data in (("val", train), ("test", client_data(dict.fromkeys("abc", 5), seed=1))):
        rows = splits["sample"][splits.split == split].tolist()
        x, y = (torch.cat([own[key] for own in data.values()])[rows] for key in "xy")
        loss = cross_entropy(easyfl_ext.load_model(run_dir)(x), y).item()
        assert easyfl_ext.evaluate(run_dir)[f"{split}/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["bad", "fine", "good"], [1, 2, 10]])
def test_sites_whose_texts_each_lack_a_class_train_as_one_table_does(classes, gpt2):
    rng, rows = np.random.default_rng(0), {}
    for lacking, site in zip(classes, SITES, strict=True):
        labels = ["", *[label for label in classes if label != lacking] * 10]
        texts = [" ".join(rng.choice(WORDS, rng.integers(2, 9))) for _ in labels]
        rows[site] = [{"site": site, "text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    model = {"model": "hf", "model_args.name": str(gpt2)}
    own = {**model, "data.dataset": "text", "data.targets": ["label"], "execution.threads": 1, "site.min_count": 5}
    link = InProcess({site: {"data.root": write_csv(rows[site], f"{site}.csv")} for site in SITES}, usual=own)
    study = {**ONCE, **model, "client.batch_size": 8, "server.secure_aggregation": True}
    result = serve(study, link)
    whole = write_csv([row for site in SITES for row in rows[site]])
    simulated = run({**AS_DEPLOYED, **own, **study, "data.root": whole, "data.client_column": "site"})
    assert stored_spec(RunFolder(result.run_dir)).extra["classes"] == list(map(str, classes))
    assert_identical(result, simulated)

    splits, run_dir = splits_of(link, "north"), link.running["north"].run_dir
    assert splits.row.tolist() == list(range(1, 21))
    model, losses = easyfl_ext.load_model(run_dir).eval(), []
    for row in (rows["north"][row] for row in splits.row[splits.split == "test"]):
        ids = torch.tensor([[2 + WORDS.index(word) for word in row["text"].split()]])
        scores = model(input_ids=ids, attention_mask=torch.ones_like(ids))
        losses.append(cross_entropy(scores, torch.tensor([classes.index(row["label"])])).item())
    assert easyfl_ext.evaluate(run_dir)["test/loss"] == pytest.approx(np.mean(losses), rel=1e-4)

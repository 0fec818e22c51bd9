import logging
import math
import pickle
import statistics
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.datasets.readers.table import preprocessing
from easyfl_ext.planning.building import build_plan, load_data
from tests.datasets.readers.table_support import (
    FEATURES,
    SETTINGS,
    everything,
    joined,
    load,
    read,
    train,
    visits,
    write,
)
from tests.support import REPOSITORY, assert_close, assert_identical, shared_data


def with_gaps():
    """West never records the weight, and the others lack some of each target."""
    rows = visits()
    for place, row in enumerate(rows):
        if row["site"] == "west" or place % 4 == 0:
            row["weight"] = ""
        elif place % 5 == 0:
            row["outcome"] = ""
    return write(rows)


@pytest.mark.parametrize(
    "settings",
    [{}, {"data.client_column": "", "data.num_of_clients": 3, "data.split_type": "dir"}, {"data.data_amount": 0.6}],
)
def test_held_out_rows_do_not_affect_the_training_data(settings):
    settings = {**FEATURES, "data.validation_split": 0.2, "data.real_values": ["-7.5", "1000000000"], **settings}
    rows = write(visits())
    before, plan = load(settings)
    kept = joined(plan.train)
    assert (
        len({*kept, *joined(plan.client_test), *joined(plan.val)}) == len(kept) + before.test.size() + before.val.size()
    )
    for place in set(range(len(rows))) - set(kept):
        rows[place].update(age="", dose=1e9, ward="new", weight=-7.5)
    write(rows)
    after, _ = load(settings)
    assert after.extra == before.extra
    batches = [bundle.train.samples().fetch(torch.arange(len(kept))) for bundle in (before, after)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert after.test.pool.x[joined(plan.client_test), 2:].eq(0).all()


def test_inputs_follow_the_stated_rules():
    rows = visits()
    for row in rows[::3]:
        row.update(age="NA", ward="")
    write([{**row, "year": 2020} for row in rows])
    data, plan = load()
    ages = [rows[place]["age"] for place in joined(plan.train) if place % 3]
    doses = [rows[place]["dose"] for place in joined(plan.train)]
    expected = [
        [
            0 if row["age"] == "NA" else (row["age"] - statistics.fmean(ages)) / statistics.pstdev(ages),
            row["age"] == "NA",
            (row["dose"] - statistics.fmean(doses)) / statistics.pstdev(doses),
            *(row["ward"] == ward for ward in "abc"),
            0,
        ]
        for row in rows
    ]
    torch.testing.assert_close(data.train.pool.x, torch.tensor(expected))
    assert {cid: len(held) for cid, held in plan.client_test.items()} == {"north": 4, "south": 3, "west": 2}


def test_numbered_categories_train_and_predict_as_lettered_ones_do():
    rows = write(visits())
    lettered = read(easyfl_ext.predict(train().run_dir, "visits.csv"))
    write([{**row, "ward": {"a": "007", "b": "12", "c": "9"}[row["ward"]]} for row in rows])
    numbered = read(easyfl_ext.predict(train({"data.categories": ["Ward"]}).run_dir, "visits.csv"))
    assert [row["predicted_weight"] for row in numbered] == [row["predicted_weight"] for row in lettered]
    assert "values" not in load()[0].extra["table"]["features"]["ward"]


def test_a_partition_file_decides_which_rows_give_the_scales():
    write(visits())
    first, plan = load(seed=1)
    plan.save("plan.json")
    assert load({"data.partition_file": "plan.json"}, seed=2)[0].extra == first.extra != load(seed=2)[0].extra


@pytest.mark.parametrize(
    ("values", "stated", "classes"),
    [
        ([0, 1, "1.0", "NA"], "", ["0", "1"]),
        ([10, 9, -1], "", ["-1", "9", "10"]),
        (["yes", "no", ""], "", ["no", "yes"]),
        ([0.5, 1], "", None),
        (list(range(11)), "", None),
        ([0, 1], "regression", None),
        ([0.5, 1], "classification", ["0.5", "1"]),
        (["007", "7"], "classification", ["007", "7"]),
        (["1", "2", "3b"], "classification", ["1", "2", "3b"]),
    ],
)
def test_a_target_is_typed_by_its_values_or_the_config(values, stated, classes, caplog):
    write([{**row, "y": values[place % len(values)]} for place, row in enumerate(visits())])
    with caplog.at_level(logging.INFO, "easyfl_ext"):
        data, _ = load({"data.targets": ["y"], "data.target_types": {"y": stated} if stated else {}})
    assert data.extra["table"]["targets"]["y"].get("values") == classes
    assert data.outputs == {"": (len(classes or [0]),)}
    assert f"Target 'y': {'classification' if classes else 'regression'}" in caplog.text
    assert data.train.size() + data.test.size() == sum(
        values[place % len(values)] not in ("", "NA") for place in range(45)
    )


def test_other_forms_of_a_table_give_the_same_data():
    rows = write(visits())
    clean = load(FEATURES)[0]
    pq.write_table(pa.Table.from_pylist(rows), "visits.dat")
    german = [{name.upper(): str(row[name]).replace(".", ",") for name in reversed(row)} for row in rows]
    write(german, "german.csv", delimiter=";")
    for site in ("north", "south", "west"):
        write([row for row in rows if row["site"] == site], f"sites/{site}.csv", without=["site"])
    Path("sites/README.md").write_text("Three sites.")
    for root, column in (("visits.dat", "site"), ("german.csv", "site"), ("sites", "")):
        other = load({"data.root": root, "data.client_column": column})[0]
        torch.testing.assert_close(everything(other.train), everything(clean.train), rtol=0, atol=0)
        assert (other.train.users, other.baselines, other.digest) == (clean.train.users, clean.baselines, clean.digest)


def test_a_clients_file_may_lack_a_target_but_no_feature():
    rows, folder = visits(), {"data.root": "sites", "data.client_column": ""}
    write(rows[:20], "sites/a.csv", without=["site", "weight"])
    write(rows[20:], "sites/b.csv", without=["site"])
    assert load(folder)[0].train.pool.y["weight"].isnan().tolist() == [True] * 20 + [False] * 25
    write(rows[:20], "sites/a.csv", without=["site", "dose"])
    with pytest.raises(DataError, match=r"a\.csv has no column 'dose'"):
        load(folder)
    write(rows[:20], "sites/a.csv", without=["site"])
    write(rows[:20], "sites/a.tsv", without=["site"])
    with pytest.raises(DataError, match="both be the client 'a'"):
        load(folder)


def test_baselines_match_a_count_by_hand():
    rows = with_gaps()
    data, plan = load({"client.task_weights": {"outcome": 3}})

    def known(part, name, site=None):
        chosen = [rows[place] for place in joined(part) if rows[place][name] != ""]
        return [(row["site"], row[name]) for row in chosen if site in (None, row["site"])]

    weights, outcomes = ([value for _, value in known(plan.train, name)] for name in ("weight", "outcome"))
    for name, is_own in (("overall mean", False), ("this client's mean", True)):
        errors, hits, surprises = [], [], []
        for site, value in known(plan.client_test, "weight"):
            errors.append(value - statistics.fmean(x for _, x in known(plan.train, "weight", site if is_own else None)))
        for site, value in known(plan.client_test, "outcome"):
            seen = Counter(x for _, x in known(plan.train, "outcome", site if is_own else None))
            hits.append(value == max(seen, key=lambda label: (seen[label], outcomes.count(label))))
            prior = (outcomes.count(value) + 1) / (len(outcomes) + 2)
            surprises.append(-math.log((seen[value] + prior) / (seen.total() + 1) if is_own else prior))
        squared = statistics.fmean(error**2 for error in errors)
        expected = {
            "loss/weight": squared / statistics.pvariance(weights),
            "rmse/weight": math.sqrt(squared),
            "mae/weight": statistics.fmean(map(abs, errors)),
            "loss/outcome": statistics.fmean(surprises),
            "accuracy/outcome": 100 * statistics.fmean(hits),
        }
        expected["loss"] = expected["loss/weight"] + 3 * expected["loss/outcome"]
        assert data.baselines[name] == pytest.approx(expected, rel=1e-5)


def plain_losses(model, x, y):
    """Each task's loss on the rows that have it, by indexing."""
    output, has_weight, has_outcome = model(x), ~y["weight"].isnan(), y["outcome"] >= 0
    losses = {"outcome": functional.cross_entropy(output["outcome"][has_outcome], y["outcome"][has_outcome])}
    if has_weight.any():
        losses["weight"] = functional.mse_loss(output["weight"][has_weight, 0], y["weight"][has_weight])
    return losses, {"weight": int(has_weight.sum()), "outcome": int(has_outcome.sum())}


def stepped(model, loss, prefix, rate, decay):
    copy = pickle.loads(pickle.dumps(model))
    gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True, materialize_grads=True)
    with torch.no_grad():
        for (name, parameter), gradient in zip(copy.named_parameters(), gradients, strict=True):
            if name.startswith(prefix):
                parameter -= rate * (gradient + decay * parameter)
    return copy


@pytest.mark.parametrize("algorithm", ["fedavg", "mas"])
def test_each_task_is_averaged_and_measured_by_who_has_it(algorithm):
    with_gaps()
    optimizer = {"lr": 0.1, "lr_type": "constant", "momentum": 0, "weight_decay": 0.01}
    settings = {"algorithm": algorithm, "server.rounds": 1, "client.batch_size": 64, "client.optimizer": optimizer}
    start = build_plan(easyfl_ext.load_config(SETTINGS, settings))
    result, sums, totals, scores = train(settings), Counter(), Counter(), {}
    for cid in start.data.train.users:
        x, y = start.data.train.samples(cid).fetch(torch.arange(start.data.train.size(cid)))
        model = pickle.loads(pickle.dumps(start.model))
        if y["weight"].isnan().all():
            del model.decoders["weight"]
        losses, counts = plain_losses(model, x, y)
        for name, value in stepped(model, sum(losses.values()), "", 0.1, 0.01).state_dict().items():
            weight = counts[name.split(".")[1]] if name.startswith("decoders") else len(x)
            sums[name], totals[name] = sums[name] + weight * value, totals[name] + weight
        for source, loss in losses.items():
            ahead = plain_losses(stepped(model, loss, "encoder", 0.1, 0.01), x, y)[0]
            for target, after in ahead.items():
                scores.setdefault((source, target), []).append((1 - after.item() / losses[target].item()) / 0.1)
    expected = {name: sums[name] / totals[name] for name in sums}
    if algorithm == "fedavg":
        assert_close(result, expected)
        return
    assert [len(scores[pair]) for pair in (("weight", "outcome"), ("outcome", "outcome"))] == [2, 3]
    for (source, target), values in scores.items():
        assert result.summary["affinity"][source][target] == pytest.approx(statistics.fmean(values), abs=1e-4)
    assert_close({name.split(".", 2)[2]: value for name, value in result.model.state_dict().items()}, expected)


@pytest.mark.parametrize("mode", ["test_in_server", "test_in_client"])
def test_figures_are_in_the_targets_units_over_the_rows_that_have_them(mode):
    rows = with_gaps()
    result = train({"server.batch_size": 2, "client.test_batch_size": 2}, test_mode=mode)
    data, plan = load()
    known = [rows[place]["weight"] for place in joined(plan.train) if rows[place]["weight"] != ""]
    output, errors, hits = result.model(data.train.pool.x), [], []
    for place in joined(plan.client_test):
        if rows[place]["weight"] != "":
            guess = output["weight"][place].item() * statistics.pstdev(known) + statistics.fmean(known)
            errors.append(guess - rows[place]["weight"])
        if rows[place]["outcome"]:
            hits.append(["ill", "well"][output["outcome"][place].argmax()] == rows[place]["outcome"])
    assert result.metrics["test/rmse/weight"] == pytest.approx(math.sqrt(statistics.fmean(e**2 for e in errors)), 1e-5)
    assert result.metrics["test/mae/weight"] == pytest.approx(statistics.fmean(map(abs, errors)), 1e-5)
    assert result.metrics["test/accuracy/outcome"] == pytest.approx(100 * statistics.fmean(hits))
    assert {f"test/{tag}" for tag in result.summary["baselines"]["overall mean"]} <= result.metrics.keys()
    assert pickle.loads(pickle.dumps(data)).baselines == data.baselines


def test_one_target_keeps_the_batched_path():
    with_gaps()
    settings = {**FEATURES, "data.targets": ["weight"], "model_args": {"hidden": [8]}}
    together, apart = (train({**settings, "execution.batched": batched}) for batched in (True, False))
    assert "batched: true" in (together.run_dir / "config.yaml").read_text()
    assert together.clients == ["north", "south"]
    assert_close(together, apart)


def test_a_columns_name_changes_nothing():
    rows, results = with_gaps(), []
    # MAS orders its groups by name, so both lists sort alike.
    for names in (["d", "c", "b", "a"], ["rmse", "mask", "<b>.x/y", "${x}"]):
        write([dict(zip(["site", "age", *names], row.values(), strict=True)) for row in rows])
        results.append(train({"data.targets": [name.replace("${", r"\${") for name in names]}, algorithm="mas"))
    plain, named = results
    assert sorted(named.metrics.values()) == sorted(plain.metrics.values())
    assert easyfl_ext.evaluate(named.run_dir) == named.metrics
    assert {f"predicted_{name}" for name in names} < read(easyfl_ext.predict(named.run_dir, "visits.csv"))[0].keys()


def test_a_resume_gives_the_unbroken_result_and_notices_a_changed_cell():
    rows = with_gaps()
    short = train({"server.rounds": 1})
    assert_identical(easyfl_ext.resume(short.run_dir, {"server.rounds": 2}), train())
    rows[joined(load()[1].client_test)[0]]["dose"] += 1
    write(rows)
    with pytest.raises(DataError, match="not what the run was started on"):
        easyfl_ext.resume(short.run_dir, {"server.rounds": 3})


@pytest.mark.parametrize(
    ("settings", "cells", "message"),
    [
        ({"data.root": ""}, {}, "needs data.root"),
        ({"data.targets": []}, {}, r"data.targets=\[A,B\].*'dose'"),
        ({"data.targets": ["wieght"]}, {}, "Did you mean 'weight'"),
        ({"data.targets": ["weight", "Weight"]}, {}, "twice in data.targets"),
        ({"data.targets": ["site"]}, {}, "both data.targets and data.client_column"),
        ({"data.features": ["age", "weight"]}, {}, "both data.targets and data.features"),
        ({"data.targets": ["age", "dose", "ward", "weight", "outcome"]}, {}, "no column to predict from"),
        ({"data.target_types": {"age": "regression"}}, {}, "no target"),
        ({"data.categories": ["wart"]}, {}, "Did you mean 'ward'"),
        ({"data.categories": ["weight"]}, {}, "'weight', which is no feature.*data.target_types"),
        ({"data.target_types": {"weight": "regresion"}}, {}, "Did you mean 'regression'"),
        ({"data.target_types": {"outcome": "regression"}}, {}, "line 2, column 'outcome'.*not a number"),
        ({}, {"site": lambda place: "" if place == 3 else "a"}, "line 5, column 'site' is empty"),
        ({}, {"dose": lambda place: "5 mg" if place == 3 else 1}, "line 5, column 'dose': '5 mg'"),
        ({}, {"note": lambda place: f"visit {place}"}, "'note' has 45 different values.*data.features"),
        ({}, {"weight": lambda place: ""}, "'weight' has no values"),
        ({}, {"outcome": lambda place: "ill"}, "nothing to learn"),
        ({"data.features": ["ward"]}, {"ward": lambda place: ""}, "Every feature is empty"),
    ],
)
def test_mistakes_are_refused_with_their_fix(settings, cells, message):
    write([{**row, **{name: cell(place) for name, cell in cells.items()}} for place, row in enumerate(visits())])
    with pytest.raises((ConfigError, DataError), match=message):
        load(settings)


@pytest.mark.parametrize(
    ("column", "values", "warning"),
    [
        ("site", ["North", "north"], "'North' and 'north' count as different"),
        ("ward", ["a", "b", "b."], "'b' and 'b.' count as different"),
        ("dose", ["5 mg", "7.5 mg"], "take the unit out"),
        ("ward", ["day care", "day\u00a0care", "18-25"], ""),
    ],
)
def test_likely_slips_get_a_warning(column, values, warning, caplog):
    write([{**row, column: values[place % len(values)]} for place, row in enumerate(visits())])
    load()
    assert warning in caplog.text if warning else not caplog.text


def test_limits_hold_even_for_columns_that_are_asked_for(monkeypatch):
    write([{**row, "note": f"n{place}"} for place, row in enumerate(visits([("a", 1001)]))])
    with pytest.raises(DataError, match="limit of 1,000 categories"):
        load({"data.features": ["note"]})
    monkeypatch.setattr(preprocessing, "MOST_INPUT_VALUES", 5000)
    with pytest.raises(DataError, match=r"1,001 rows of 5 inputs.*the widest is 'ward'"):
        load(FEATURES)


def test_huge_values_give_finite_inputs():
    write([{**row, "dose": row["dose"] * 1e300} for row in visits()])
    huge = load()[0].train.pool.x
    write(visits())
    torch.testing.assert_close(huge, load()[0].train.pool.x)


def test_the_parkinsons_config_reads_the_real_file():
    overrides = {"data.root": shared_data("parkinsons") / "parkinsons_updrs.data"}
    data, _ = load_data(easyfl_ext.load_config(REPOSITORY / "configs" / "parkinsons.yaml", overrides))
    assert (len(data.train.users), data.train.pool.x.shape) == (42, (5875, 18))
    own, overall = (data.baselines[name]["rmse/total_UPDRS"] for name in ("this client's mean", "overall mean"))
    assert own < overall / 3

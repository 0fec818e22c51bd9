"""Whole clients that a run leaves out."""

import copy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    SIZES,
    assert_identical,
    client_data,
    register_problem,
    run,
    seeded_model,
)

WITHOUT_D = {cid: size for cid, size in SIZES.items() if cid != "d"}


def loss_on(model, data):
    return functional.cross_entropy(model(data["x"]), data["y"]).item()


def test_the_run_is_the_one_without_them_and_their_figures_are_the_models_on_their_test_rows():
    register_problem(sizes=WITHOUT_D)
    expected = run()
    register_problem()

    result = run({"data.unseen_clients": ["d"]})

    assert_identical(result.model, expected.model)
    assert result.metrics["test/loss"] == expected.metrics["test/loss"]
    tested = client_data(dict.fromkeys(SIZES, 5), seed=1)["d"]
    assert result.metrics["unseen/loss"] == pytest.approx(loss_on(result.model, tested))


def test_a_personal_model_is_fitted_from_the_global_one_before_its_test():
    start, train = register_problem()
    model = copy.deepcopy(start)
    for _ in range(2):
        model.zero_grad()
        functional.cross_entropy(model(train["d"]["x"]), train["d"]["y"]).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    steps = {"batch_size": 64, "optimizer": {"momentum": 0, "weight_decay": 0}}

    result = run({"algorithm": "local", "client": steps, "data": {"unseen_clients": "d", "unseen_turns": 2}})

    tested = client_data(dict.fromkeys(SIZES, 5), seed=1)["d"]
    assert result.metrics["unseen/personal/loss"] == pytest.approx(loss_on(model, tested))
    assert "unseen/loss" not in result.metrics


def test_all_of_a_hospitals_rows_are_tested_and_none_enters_a_scale():
    rows = [("abc"[n % 3], n % 9 / 4 + (n % 3 == 2), n % 7 + 0.5) for n in range(60)]
    for name, kept in (("all.csv", rows), ("seen.csv", [row for row in rows if row[0] != "c"])):
        Path(name).write_text("site,x,y\n" + "".join(f"{site},{x},{y}\n" for site, x, y in kept))
    data = {"dataset": "table", "targets": "y", "client_column": "site"}

    result = run({"data": {**data, "root": "all.csv", "unseen_clients": ["c"]}})

    expected = run({"data": {**data, "root": "seen.csv"}})
    assert_identical(result.model, expected.model)
    assert result.summary["baselines"] == expected.summary["baselines"]
    assert result.data.unseen_test.size() == 20 and result.metrics["unseen/rmse"] > 0


def test_a_pooled_test_set_has_a_share_of_a_simulated_client_and_none_of_a_real_one():
    train, test = client_data(SIZES), client_data({"all": 30}, seed=1)["all"]
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(train, test)

    real = run({"data.unseen_clients": "d"})
    dealt = run({"data": {"unseen_clients": 0.3, "split_type": "iid", "num_of_clients": 3, "min_size": 1}}).data

    assert real.metrics["unseen/loss"] == pytest.approx(loss_on(real.model, train["d"]))
    assert real.metrics["test/loss"] == pytest.approx(loss_on(real.model, test))
    assert dealt.unseen_test.size() and dealt.test.size() + dealt.unseen_test.size() == 30


def test_a_validation_set_without_clients_stays_whole():
    data = client_data()
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(data, data, data["c"])

    assert run({"data.unseen_clients": "d"}).data.val.size() == SIZES["c"]


def test_a_share_leaves_out_the_same_clients_under_any_algorithm():
    conf = {"data": {"num_of_clients": 10, "samples_per_client": 8, "image_size": 8, "unseen_clients": 0.3}}

    first, second = (run({**conf, "server.rounds": 1, "algorithm": name}).data for name in ("fedavg", "fedper"))

    assert len(first.unseen_test.users) == 3 and first.unseen_test.users == second.unseen_test.users
    assert set(first.train.users).isdisjoint(first.unseen_test.users) and len(first.train.users) == 7


@pytest.mark.parametrize(
    ("given", "message"), [(["dd"], "no client 'dd'"), (list(SIZES), "no client to train"), (1.5, "a share between")]
)
def test_a_choice_that_cannot_be_is_refused(given, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run({"data.unseen_clients": given})


@pytest.mark.parametrize("algorithm", sorted(CLASSIFICATION_ALGORITHMS, key=lambda name: name != "fedrep"))
@pytest.mark.wide
def test_under_any_algorithm_they_get_figures_and_change_nothing_of_the_run(algorithm):
    conf = {"algorithm": algorithm, "server.rounds": 2}
    register_problem(seeded_model(norm=algorithm == "fedbn"), WITHOUT_D)
    expected = run(conf)
    register_problem(seeded_model(norm=algorithm == "fedbn"))

    result = run({**conf, "data.unseen_clients": ["d"]})

    assert {tag: result.metrics[tag] for tag in expected.metrics} == expected.metrics
    assert {"unseen/loss", "unseen/personal/loss"} & result.metrics.keys()


@pytest.mark.parametrize(
    "target",
    [
        {"targets": "grade", "positive": {"grade": [1, 2]}},
        {"targets": ["grade", "days"]},
        {"targets": "days", "event_column": "died"},
    ],
)
@pytest.mark.wide
def test_a_hospital_that_took_no_part_measures_what_the_simulation_does_for_it(target):
    rows = [f"{'abc'[n % 3]},{n % 9 / 4},{n * n % 7 % 3},{n % 11 + 0.5},{n % 4 % 3 % 2}\n" for n in range(90)]
    for name, kept in (("all.csv", rows), ("c.csv", rows[2::3])):
        Path(name).write_text("site,x,grade,days,died\n" + "".join(kept))
    data = {"dataset": "table", "root": "all.csv", "client_column": "site", "features": ["x"], **target}
    result = run(
        {"data": {**data, "unseen_clients": "c", "group_column": "none"}, "metrics": ["auc"] * ("positive" in target)}
    )

    figures = easyfl_ext.evaluate(result.run_dir, table="c.csv")

    plain = {tag: value for tag, value in figures.items() if not tag.endswith(("rows", "_lower", "_upper"))}
    assert len(plain) > 1 and plain == pytest.approx({tag: result.metrics[tag] for tag in plain})
    if "positive" in target:
        assert figures["unseen/auc_lower"] < figures["unseen/auc"] < figures["unseen/auc_upper"]
        assert result.summary["intervals"]["unseen/auc"]["lower"] == pytest.approx(figures["unseen/auc_lower"])


@pytest.mark.wide
def test_a_new_hospitals_visits_get_no_interval():
    for name, visits in (("old.csv", 1), ("new.csv", 3)):
        rows = [f"P{n // visits},{n % 9 / 4},{n * n % 7 % 2}\n" for n in range(90)]
        Path(name).write_text("patient,x,ill\n" + "".join(rows))
    data = {"dataset": "table", "root": "old.csv", "features": ["x"], "targets": ["ill"], "num_of_clients": 2}
    folder = run({"data": data, "metrics": ["auc"]}).run_dir

    with pytest.raises(easyfl_ext.DataError, match="looks like an id, and repeats"):
        easyfl_ext.evaluate(folder, table="new.csv")
    for column, has_interval in (("patient", False), ("none", True)):
        figures = easyfl_ext.evaluate(folder, {"data.group_column": column}, table="new.csv")
        assert ("unseen/accuracy_lower" in figures) == has_interval

"""SGDMF from end to end: the data's division, the files, the refusals and the predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.algorithms.sgdmf import Recommender
from easyfl_ext.algorithms.sgdmf.dataset import ITEM, USER, divide_ratings, generate_ratings
from tests import support
from tests.support import REPOSITORY, assert_same_run, shared_data

SMALL = generate_ratings(30, 40, 500)
QUICK = {"algorithm": "sgdmf", "execution.backend": "inline", "execution.threads": 1}
QUICK |= {"privacy.log_raw_figures": True}
TINY = {**QUICK, "data.num_of_clients": 3, "server.rounds": 3, "client.local_steps": 2}
TINY |= {"sgdmf.require_guarantee": False}
PUBLIC = {"sgdmf.user_ids": SMALL.user_ids, "sgdmf.item_ids": SMALL.item_ids, "sgdmf.expected_ratings": 500}
NO_NOISE = {"sgdmf.epsilon": None}


def run(settings=None):
    return easyfl_ext.run({**TINY, **(settings or {})})


def register(ratings=SMALL):
    easyfl_ext.register_dataset(lambda conf: divide_ratings(ratings, conf))


def subset(ratings, rows):
    return replace(ratings, users=ratings.users[rows], items=ratings.items[rows], values=ratings.values[rows])


def tables(result):
    """The first client's user table and item table."""
    model = result.client_model(result.clients[0])
    return [model.table(column).detach() for column in (USER, ITEM)]


def rows_of(data, cid=None):
    samples = data.samples(cid)
    pairs = zip(samples.x.tolist(), samples.y.tolist(), strict=True)
    return [(data.user_ids[user], data.item_ids[item], value) for (user, item), value in pairs]


def divide(ratings, **settings):
    return divide_ratings(ratings, easyfl_ext.load_config({**TINY, **settings}))


def write(name, rows, header="userId,movieId,rating\n", line="{},{},{}\n", encoding="utf-8"):
    Path(name).write_text(header + "".join(line.format(*row) for row in rows), encoding, newline="")
    return name


ROWS = [
    (f"{user:03d}", f"é {item}", value)
    for user, item, value in zip(SMALL.users, SMALL.items, SMALL.values, strict=True)
]


@pytest.mark.slow
def test_the_default_run_is_private_and_beats_the_global_mean():
    result = easyfl_ext.run(QUICK)
    baseline = result.summary["baselines"]["global mean"]
    assert result.metrics["test/rmse"] < 0.8 * baseline["rmse"]
    assert result.metrics["test/mae"] < 0.8 * baseline["mae"]
    assert (result.summary["privacy"]["epsilon"], result.summary["privacy"]["steps"]) == (
        pytest.approx(4, abs=0.01),
        100,
    )
    assert "Privacy: epsilon" in result.describe()


@pytest.mark.slow
@pytest.mark.parametrize(("partition", "target"), [("horizontal", 0.933), ("vertical", 0.930)])
def test_movielens_at_epsilon_one(partition, target):
    settings = {"data.root": str(shared_data("ml-latest-small")), "sgdmf.partition": partition, "sgdmf.epsilon": 1}
    settings |= {"sgdmf.require_guarantee": False, "privacy.log_raw_figures": True}
    assert easyfl_ext.run({**QUICK, **settings, "sgdmf.noise_seed": 0}).metrics["test/rmse"] < target + 0.02


@pytest.mark.slow
def test_workers_give_the_same_run():
    settings = {"sgdmf.noise_seed": 3, "sgdmf.partition": "vertical"}
    assert_same_run(run(settings), run({**settings, "execution.backend": "process", "execution.workers": 2}))


@pytest.mark.wide
@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("configs/sgdmf_*.yaml")), ids=lambda file: file.stem)
def test_the_ready_configs_run(file):
    register()
    assert "privacy" in easyfl_ext.run(easyfl_ext.load_config(file, TINY)).summary


def test_every_client_is_in_a_round_by_default():
    assert easyfl_ext.load_config({"algorithm": "sgdmf", "data.num_of_clients": 17}).server.clients_per_round == 17


@pytest.mark.parametrize(("partition", "column"), [("horizontal", USER), ("vertical", ITEM)])
def test_each_rating_is_in_one_split_at_the_client_that_holds_its_id(partition, column):
    ratings = generate_ratings(200, 200, 10_000)
    data = divide(ratings, **{"sgdmf.partition": partition, "data.validation_split": 0.25})
    splits = (data.train, data.val, data.test)
    assert [split.size() for split in splits] == pytest.approx([6000, 2000, 2000], abs=150)
    assert len({row[:2] for split in splits for row in rows_of(split)}) == 10_000
    assert sorted(torch.cat([data.train.owned(cid) for cid in data.train.users]).tolist()) == list(range(200))
    for split in splits:
        assert all(torch.isin(split.samples(cid).x[:, column], data.train.owned(cid)).all() for cid in split.users)


def test_a_rating_goes_to_the_same_place_whatever_else_the_file_holds():
    others = subset(SMALL, (SMALL.users > 0) & (np.arange(len(SMALL)) % 3 > 0))
    whole, part = divide(SMALL), divide(replace(others, user_ids=others.user_ids[1:], users=others.users - 1))
    for cid in whole.train.users:
        assert set() < set(rows_of(part.train, cid)) < set(rows_of(whole.train, cid))
        assert set() < set(rows_of(part.test, cid)) < set(rows_of(whole.test, cid))
    assert set(rows_of(divide(SMALL, seed=1).test)) != set(rows_of(whole.test))


def test_test_ratings_do_not_reach_the_model():
    held = {tuple(pair) for pair in divide(SMALL).test.pairs.tolist()}
    in_test = np.array([pair in held for pair in zip(SMALL.users, SMALL.items, strict=True)])
    results = []
    for ratings in (SMALL, subset(SMALL, ~in_test)):
        register(ratings)
        results.append(run({"sgdmf.noise_seed": 1}))
    torch.testing.assert_close(tables(results[0]), tables(results[1]), rtol=0, atol=0)


def test_theta_caps_each_users_training_ratings_over_all_clients():
    register()
    settings = {**NO_NOISE, "sgdmf.unit": "user", "sgdmf.partition": "vertical"}
    whole, capped = run(settings).data, run({**settings, "sgdmf.theta": 9}).data
    counts = [data.train.pairs[:, USER].bincount() for data in (whole, capped)]
    assert counts[0].min() < 9 < counts[0].max()
    assert torch.equal(counts[1], counts[0].clamp(max=9))
    assert all(set(rows_of(capped.train, cid)) < set(rows_of(whole.train, cid)) for cid in whole.train.users)
    assert rows_of(capped.test) == rows_of(whole.test)


def test_without_local_steps_an_epoch_is_one_over_the_sample_rate():
    register()
    settings = {**NO_NOISE, "sgdmf.sample_rate": 0.25}
    by_epochs = run({**settings, "client.local_steps": None, "client.local_epoch": 2})
    assert_same_run(by_epochs, run({**settings, "client.local_steps": 8}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sgdmf.theta": 5}, "displace"),
        ({"sgdmf.clip_norm": None}, "without clip_norm"),
        ({"sgdmf.epsilon": 0}, "above 0"),
        ({"client.optimizer.momentum": 0.9}, "plain SGD"),
        ({"client.optimizer.lr_type": "custom"}, "plain SGD"),
        ({"client.clip_grad": 1}, "sgdmf.clip_norm"),
        ({"client.local_steps": 0}, "at least 1"),
        ({"data.dataset": "synthetic"}, "trains on ratings"),
        ({"data.split_type": "dir"}, "sgdmf.partition"),
        ({"data.partition_file": "partition.json"}, "by their ids"),
        ({"model": "mlp"}, "model=mf"),
        ({"model_args.factors": 0}, "factors"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(settings, words):
    with pytest.raises(ConfigError, match=words):
        run(settings)
    assert not Path("runs").exists()


def test_ratings_of_ones_own_may_not_repeat_a_pair():
    with pytest.raises(DataError, match="one rating a pair"):
        divide(subset(SMALL, [0, 1, 1, 2]))


def test_other_spellings_of_a_file_give_the_same_run():
    clean = run({**NO_NOISE, "data.root": write("clean.csv", ROWS)})
    commas = [(str(value).replace(".", ","), item, user) for user, item, value in reversed(ROWS)]
    spellings = [
        {"data.root": write("u.data", ROWS, "", "{}\t{}\t{}\t881250949\n")},
        {"data.root": write("ratings.dat", ROWS, "", "{}::{}::{}::881250949\n")},
        {
            "data.root": write(
                "excel.csv", commas, "Export\r\n\r\nStars;Film;User\r\n", "{};{};{}\r\n;;\r\n", "utf-8-sig"
            )
        },
        {
            "data.root": write("named.txt", ROWS, "who|what|mark\n", "{}|{}|{}\n", "utf-16"),
            **{"data.user_column": "who", "data.item_column": "what", "data.rating_column": "mark"},
        },
    ]
    for spelling in spellings:
        result = run({**NO_NOISE, **spelling})
        assert_same_run(clean, result)
        assert sorted(rows_of(result.data.train) + rows_of(result.data.test)) == sorted(ROWS)


@pytest.mark.parametrize("value", ["five", 7])
def test_a_bad_rating_is_refused_with_its_line(value):
    with pytest.raises(DataError, match="line 12"):
        run({"data.root": write("bad.csv", [*ROWS[:10], ("a", "b", value), *ROWS[10:]])})


def test_a_higher_scale_is_read_and_predicted():
    file = write("ten.csv", [(user, item, 2 * value) for user, item, value in ROWS])
    result = run({**NO_NOISE, "data.root": file, "sgdmf.R": 10, "client.optimizer.lr": 0.5})
    assert 5 < Recommender(result).predict("nobody", "nothing") < 8


def test_a_file_too_small_to_give_every_client_a_rating_trains(caplog):
    result = run({**NO_NOISE, "data.root": write("few.csv", ROWS[:6]), "data.num_of_clients": 5})
    assert "no training samples" in caplog.text
    assert 0 < Recommender(result).predict(*ROWS[0][:2]) <= 5


@pytest.mark.parametrize("partition", ["horizontal", "vertical"])
def test_predictions_by_the_files_ids_give_the_runs_figures(partition):
    settings = {"data.root": write("ratings.csv", ROWS), "sgdmf.partition": partition, "data.validation_split": 0.2}
    result = easyfl_ext.open_run(run(settings).run_dir)
    recommender = Recommender(result)
    for split in ("test", "val"):
        errors = np.array([recommender.predict(*ids) - value for *ids, value in rows_of(getattr(result.data, split))])
        assert result.metrics[f"{split}/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
        assert result.metrics[f"{split}/mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)
    misses = result.data.test.values.numpy() - result.data.train.values.numpy().mean()
    assert result.summary["baselines"]["global mean"]["rmse"] == pytest.approx(np.sqrt(np.mean(misses**2)), rel=1e-5)


def test_best_items_and_unseen_ids():
    result = run({**NO_NOISE, "data.root": write("ratings.csv", ROWS)})
    recommender = Recommender(result)
    scores = {item: recommender.predict("007", item) for item in recommender.item_ids}
    ranked = sorted(scores, key=scores.get, reverse=True)
    rated = {item for user, item, _ in rows_of(result.data.train) if user == "007"}
    assert rated
    assert [item for item, _ in recommender.best_items("007", 99)] == [item for item in ranked if item not in rated]
    assert dict(recommender.best_items("007", 3, True)) == pytest.approx({item: scores[item] for item in ranked[:3]})
    assert recommender.knows_user("007") and not recommender.knows_user(7)
    assert recommender.knows_item("e\u0301 3")
    assert recommender.predict("007", "new") == pytest.approx(np.mean(list(scores.values())), rel=1e-5)
    everyone = [recommender.predict(user, "é 3") for user in recommender.user_ids]
    assert dict(recommender.best_items("new", 99))["é 3"] == pytest.approx(np.mean(everyone), rel=1e-5)


def test_the_users_of_a_client_that_never_trained_are_average_users():
    register()
    result = run({**NO_NOISE, "server.rounds": 1, "server.clients_per_round": 2, "server.random_selection": False})
    recommender, train = Recommender(result), result.data.train
    users = [[train.user_ids[place] for place in train.owned(cid)] for cid in train.users]
    assert [set(map(recommender.knows_user, own)) for own in users] == [{True}, {True}, {False}]
    mean = np.mean([recommender.predict(user, "i03") for user in users[0] + users[1]])
    assert recommender.predict(users[2][0], "i03") == pytest.approx(mean, rel=1e-5)


def test_a_run_on_other_data_has_no_recommender():
    support.register_problem()
    with pytest.raises(ConfigError, match="not a run on ratings"):
        Recommender(support.run())

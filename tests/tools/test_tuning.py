import math
import re
import sys
from pathlib import Path

import pytest
from scipy import stats

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.cli import main
from easyfl_ext.tools.sweeps.grid import points_of
from tests.support import BASE, register_problem
from tests.tools.test_report import Page, csv_rows, store, tables

LR = "client.optimizer.lr"


def curves(config, status="finished", pace=None, **series):
    """A stored run with a value a round for each tag: `val`, `test`, `personal` and `val_personal` are accuracies."""
    history = []
    for number, values in enumerate(zip(*series.values(), strict=True)):
        row = {f"{split.replace('_', '/')}/accuracy": value for split, value in zip(series, values, strict=True)}
        row |= {"round": number, "bytes/up": 3e6, "bytes/down": 1e6, "train/loss": 8 - number}
        history.append(row | ({"clock/seconds": pace * (number + 1)} if pace else {}))
    last = {tag: value for tag, value in history[-1].items() if tag.endswith("accuracy")}
    name = str(len(list(Path("runs").glob("*"))))
    return store(name, last, config, history, rounds=len(history), status=status)


def rows(**options):
    return easyfl_ext.report("runs", figures=False, **options).rows


def picked(row, *keys):
    return tuple(row[key] for key in keys)


def test_setting_and_round_follow_validation_figures_where_test_figures_disagree():
    curves({LR: 0.1, "seed": 0}, val=[50, 80, 60], test=[99, 70, 98])
    curves({LR: 0.1, "seed": 1}, val=[50, 60, 70], test=[99, 98, 74])
    # The best single run and all the best test figures, but the lower mean on validation data.
    curves({LR: 0.5, "seed": 0}, val=[90, 0, 0], test=[100, 100, 100])
    curves({LR: 0.5, "seed": 1}, val=[55, None, 0], test=[100, 100, 100])
    (row,) = rows(tune=True, metrics=["accuracy", "val/accuracy", "train/loss"])
    assert picked(row, LR, "settings tried", "chosen round", "seeds") == (0.1, 2, 1.5, 2)
    assert picked(row, "accuracy", "accuracy std", "val/accuracy", "train/loss") == (72, 8**0.5, 75, 6.5)
    assert "fedavg lr=0.1 global 2 2 2 72.00 ± 2.83\n" in tables(tune=True)
    assert ("tuned", "val/accuracy", "accuracy", "72.0") in {tuple(line.values())[3:7] for line in csv_rows()}


def test_a_figure_that_falls_is_tuned_downwards():
    for lr, losses in [(0.1, [3.0, 1.0, 2.0]), (0.5, [4.0, 2.0, 2.0])]:
        history = [{"round": n, "val/loss": loss, "test/loss": 10 * loss} for n, loss in enumerate(losses)]
        store(str(lr), {"test/loss": 20.0}, {LR: lr}, history, rounds=3)
    assert picked(rows(tune=True, target=25)[0], LR, "loss", "rounds to target") == (0.1, 10, 2)


def test_global_and_personal_models_are_tuned_apart():
    ditto = {"algorithm": "ditto"}
    curves({**ditto, LR: 0.1}, val=[5, 9], test=[1, 2], val_personal=[7, 6], personal=[3, 4])
    curves({**ditto, LR: 0.5}, val=[5, 6], test=[5, 6], val_personal=[8, 6], personal=[7, 8])
    found = rows(tune=True, metrics=["test/accuracy", "val/accuracy"])
    assert [picked(row, "models", LR, "accuracy", "val/accuracy") for row in found] == [
        *[("global", 0.1, 2, 9), ("personal", 0.5, 7, 8)]
    ]


def test_settings_meet_on_shared_seeds_and_a_failed_one_counts_but_cannot_win():
    for lr, seed, figure in [(0.1, 0, 60), (0.1, 1, 10), (0.2, 0, 50), (0.3, 0, 99)]:
        curves({LR: lr, "seed": seed}, val=[figure], test=[figure])
    curves({LR: 0.3, "seed": 1}, "failed", val=[99], test=[99])
    curves({"algorithm": "moon", LR: 0.1}, val=[1], test=[1])
    assert picked(rows(tune=True)[0], LR, "settings tried", "seeds", "accuracy") == (0.1, 3, 2, 35)
    assert rows(tune=True)[0]["settings failed"] == 1
    assert "unequal numbers of settings: 1 to 3" in tables(tune=True)


def test_a_method_whose_every_setting_failed_stays_in_the_tuned_table():
    curves({LR: 0.1}, val=[1], test=[1])
    curves({"algorithm": "moon", LR: 0.1}, val=[9], test=[9])
    curves({"algorithm": "moon", LR: 0.1, "seed": 1}, "failed", val=[9], test=[9])
    made = easyfl_ext.report("runs", figures=False, tune=True, against="fedavg", target=1)
    moon = made.rows[1]
    assert picked(moon, "algorithm", "seeds", "failed") == ("moon", 2, 1) and len(made.chosen) == 1
    assert math.isnan(moon["accuracy"]) and math.isnan(moon["accuracy vs fedavg"])


def test_settings_without_a_common_seed_are_not_tuned():
    for seed, lr in enumerate([0.1, 0.2]):
        curves({LR: lr, "seed": seed}, val=[lr], test=[lr])
    with pytest.raises(ConfigError, match="no seed in common"):
        rows(tune=True)


@pytest.mark.parametrize("key", ["data.alpha", "attack.share", "privacy.epsilon", "clock.spread"])
def test_an_easier_problem_is_not_a_better_setting(key):
    for value in (0.1, 0.4):
        for lr in (1, 2):
            curves({key: value, LR: lr}, val=[value + lr], test=[value + lr])
    assert [picked(row, key, LR) for row in rows(tune=True)] == [(0.1, 2), (0.4, 2)]
    assert [picked(row, key, LR, "settings tried") for row in rows(tune=True, over=key)] == [(0.4, 2, 4)]
    assert len(rows(tune=True, per="lr")) == 4


def test_validation_and_tracked_columns_at_the_last_and_the_best_round():
    history = [{"round": 0, "drift": 4.0}, {"round": 1, "drift": 5.0}, {"round": 2}]
    best = {"round": 0, "split": "val", "metric": "val/loss", "metrics": {"test/loss": 1.0, "val/loss": 2.0}}
    store("a", {"test/loss": 6.0, "val/loss": 7.0}, None, history, rounds=3, best=best)
    found = rows(metrics=["val/*", "drift"])
    assert [picked(row, "round", "val/loss", "drift") for row in found] == [("last", 7, 5), ("best", 2, 4)]
    assert "seeds loss ↓\n" in tables()


def test_costs_to_a_target_and_a_seed_that_misses_it():
    curves({"seed": 0}, pace=10, test=[10, 80, 20, 90])
    curves({"seed": 1}, pace=30, test=[10, None, 79, 81])
    curves({"seed": 0, "algorithm": "moon"}, pace=1, test=[85, 85, 85, 85])
    curves({"seed": 1, "algorithm": "moon"}, pace=1, test=[10, 10, 10, 10])
    fedavg, moon = rows(target=80)
    assert picked(fedavg, "rounds to target", "bytes to target", "seconds to target") == (3, 12e6, 70)
    assert moon["reached target"] == 0.5 and math.isnan(moon["seconds to target"])
    assert re.search(r"moon global 1 of 2 > 2.50 > 10.0 > 2.50\n", tables(target=80))


def test_tuning_for_time_goes_by_when_validation_figures_reach_the_target():
    curves({LR: 1}, pace=10, val=[80, 99, 99], test=[80, 99, 99])
    curves({LR: 2}, pace=2, val=[0, 0, 80], test=[0, 81, 0])
    curves({LR: 3}, pace=1, val=[0, 0, 79], test=[90, 90, 90])
    assert picked(rows(tune=True, by="seconds", target=80)[0], LR, "seconds to target") == (2, 4)
    assert rows(tune=True, by="rounds", target=80)[0][LR] == 1
    easyfl_ext.report("runs", tune=True, by="seconds", target=80, metrics="val/accuracy")
    drawn = Page(Path("runs/report/report.html").read_text(encoding="utf-8")).pictures["Curves by cost"]
    assert {"simulated seconds", "Accuracy (val)", "FedAvg lr=2"} <= set(drawn) and "FedAvg lr=1" not in drawn


def test_the_paired_interval_is_scipys_and_stays_within_one_problem():
    figures = {"fedavg": [50.0, 71.0, 62.0, 99.0], "moon": [52.0, 72.5, 65.0]}
    for alpha in (0.1, 0.5):
        for name, values in figures.items():
            for seed, value in enumerate(values):
                curves({"algorithm": name, "seed": seed, "data.alpha": alpha}, test=[value * alpha])
    curves({"algorithm": "local", "data.alpha": 0.1}, personal=[90])
    found = rows(against="fedavg")
    for row in (row for row in found if row["algorithm"] == "moon"):
        own, other = ([value * row["data.alpha"] for value in figures[name][:3]] for name in ("moon", "fedavg"))
        low, high = stats.ttest_rel(own, other).confidence_interval(0.95)
        shown = picked(row, "accuracy vs fedavg low", "accuracy vs fedavg", "accuracy vs fedavg high")
        assert shown == pytest.approx((low, (low + high) / 2, high))
    assert [row["algorithm"] for row in found if "accuracy vs fedavg" in row] == ["moon", "moon"]
    assert "moon 0.5 global fedavg alpha=0.5 accuracy 3 +1.08 +0.135 to +2.03\n" in tables(against="fedavg")


def test_personal_models_meet_a_global_one_that_the_clients_tested():
    curves({"test_mode": "test_in_client"}, test=[70])
    curves({"test_mode": "test_in_client", "algorithm": "local"}, personal=[90])
    assert "local personal fedavg (global) accuracy 1 +20\n" in tables(against="fedavg")


def test_a_baseline_with_several_settings_must_be_named_or_tuned():
    for name, lr in [("fedavg", 1.0), ("fedavg", 2.0), ("moon", 5.0)]:
        curves({"algorithm": name, LR: lr}, val=[lr], test=[10 * lr])
    with pytest.raises(ConfigError, match=r"--against 'fedavg lr=1\.0'"):
        rows(against="fedavg")
    assert rows(against="fedavg lr=1")[-1]["accuracy vs fedavg lr=1"] == 40
    assert rows(against="fedavg", tune=True)[0]["accuracy vs fedavg"] == 30


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tune", "data.validation_split"),
        ("--by loss", "Add --tune"),
        ("--tune --by seconds", "--target 80"),
        ("--tune --per rate", "do not differ in 'rate'"),
        ("--against fedavgg", "Did you mean 'fedavg'"),
        ("--metric bytes/up --target 1", "which way 'bytes/up' is better"),
        ("--target nan", "is no number"),
    ],
)
def test_mistakes_name_their_fix(words, message, capsys):
    curves({}, test=[1])
    assert main(["report", "runs", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_each_algorithm_may_have_its_own_settings():
    points = points_of(["algorithm=fedavg,moon", f"{LR}=1,2", f"moon:{LR}=3", "moon:data.targets=a,b", "seed=0,1"])
    assert [picked(point.varied, "seed", "algorithm", LR) for point in points] == [
        (seed, name, lr) for seed in (0, 1) for name, lr in [("fedavg", 1), ("fedavg", 2), ("moon", 3)]
    ]
    assert [point.varied.get("data.targets") for point in points[:3]] == [None, None, "a,b"]
    with pytest.raises(ConfigError, match="Did you mean 'moon'"):
        points_of({"algorithm": ["fedavg", "moon"], f"mon:{LR}": 1})


def test_a_winner_keeps_the_keys_that_all_its_rivals_share():
    register_problem()
    conf = {**BASE, "server.rounds": 1, "data.validation_split": 0.3, "client.local_epoch": 2}
    grid = {"algorithm": "fedbuff", "fedbuff.concurrency": 3, "client.local_epoch": 1, LR: [0.1, 0.2]}
    swept = easyfl_ext.sweep(conf, grid, jobs=1)
    chosen = easyfl_ext.report(swept.folder, figures=False, tune=True).chosen
    for base in (conf, {}):
        assert [run.status for run in easyfl_ext.sweep(base, chosen, jobs=1).runs] == ["skipped"]


def test_a_key_with_one_value_for_each_method_is_shown_but_not_called_tuned():
    for name, rounds, lr in [("fedavg", 5, 1), ("fedavg", 5, 2), ("moon", 7, 1)]:
        curves({"algorithm": name, "server.rounds": rounds, LR: lr}, val=[lr], test=[lr])
    text = tables(tune=True)
    assert f"Tuned over {LR}.\n" in text and "rounds=7" in text


def test_an_algorithms_default_that_changes_the_data_gets_a_column_and_no_pairing():
    curves({"data.validation_split": 0.0}, test=[1])
    curves({"algorithm": "feddf", "data.validation_split": 0.1}, test=[2])
    found = rows(against="fedavg")
    assert [row["data.validation_split"] for row in found] == [0, 0.1] and "accuracy vs fedavg" not in found[1]


@pytest.mark.parametrize("name", ["heterofl", "my_copy"])
def test_heterofls_widths_are_not_tuned_away(name):
    curves({}, val=[1], test=[1])
    for rates in ([1.0], [1.0, 0.5]):
        curves({"algorithm": name, f"{name}.rates": rates}, val=[rates[-1]], test=[4 * rates[-1]])
    assert [row.get("accuracy vs fedavg") for row in rows(tune=True, against="fedavg")] == [3, 1, None]


def test_a_real_sweep_is_tuned_and_its_winners_get_more_seeds(monkeypatch):
    register_problem()
    conf = {**BASE, "server.rounds": 2, "data.validation_split": 0.3}
    swept = easyfl_ext.sweep(conf, {"algorithm": ["fedavg", "local"], f"fedavg:{LR}": [0.0, 0.1]}, jobs=1)
    runs = swept.to_frame()
    assert runs["test/loss"][1] == easyfl_ext.open_run(swept.runs[1].run_dir).metrics["test/loss"]
    assert runs["personal/loss"].notna().tolist() == [False, False, True]
    made = easyfl_ext.report(swept.folder, figures=False, tune=True, by="loss")
    again = easyfl_ext.sweep(conf, [{**grid, "seed": [0, 1]} for grid in made.chosen], jobs=1)
    assert [run.status for run in again.runs] == ["skipped", "finished"] * 2
    frame = easyfl_ext.report(swept.folder, figures=False, tune=True, by="loss").to_frame()
    shown = frame[["algorithm", "models", "settings tried", "seeds"]].to_numpy().tolist()
    assert shown == [["fedavg", "global", 2, 2], ["local", "personal", 1, 2]] and frame[LR][0] == 0.1
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ConfigError, match=r"easyfl_ext\[tables\]"):
        made.to_frame()

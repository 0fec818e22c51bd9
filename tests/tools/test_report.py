import base64
import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest
import torch
import yaml

import easyfl_ext
from easyfl_ext import ConfigError, FederatedTorchDataset
from easyfl_ext.cli import main
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.overview import outline
from easyfl_ext.tools.reports.curves import BYTES, ROUNDS, SECONDS, curve_of
from easyfl_ext.tools.reports.grouping import group_runs
from easyfl_ext.tools.reports.stored_runs import read_runs
from tests.support import BASE, SIZES, register_problem, run


def store(name, metrics, config=None, history=(), filled_in=None, **summary):
    """A run folder with the text files alone."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"algorithm": "fedavg", "seed": 0, **(config or {})}))
    (folder / "run.json").write_text(json.dumps({"format": 1, "own_classes": {}, "filled_in": filled_in or {}}))
    summary = {"format": 1, "status": "finished", "rounds": 2, "metrics": metrics, **summary}
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))
    return folder


def tables(**options):
    """The terminal's text, with each stretch of blanks as one."""
    return re.sub(" +", " ", easyfl_ext.report("runs", figures=False, **options).text)


def csv_rows():
    with open("runs/report/report.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def varied_keys():
    return list(group_runs(*read_runs([Path("runs")])).keys)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.cells, self.pictures, self.links = [], [], {}, []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        named = dict(attributes)
        self.links += [named[key] for key in ("src", "href") if key in named]
        if tag == "img":
            drawing = ElementTree.fromstring(base64.b64decode(named["src"].partition(",")[2]))
            self.pictures[named["alt"]] = [text.text for text in drawing.iterfind(".//{*}text")]

    def handle_data(self, data):
        if self.tags and self.tags[-1] in ("td", "th"):
            self.cells.append(data)


def test_means_and_spreads_keep_global_personal_last_and_best_apart():
    for seed, accuracy in enumerate([50.0, 60.0, 70.0]):
        best = {"split": "val", "metric": "val/personal/accuracy", "metrics": {"personal/accuracy": 90.0 + 2 * seed}}
        metrics = {"test/accuracy": accuracy, "personal/accuracy": 80.0 + seed, "val/accuracy": 1.0}
        store(f"deep/down/{seed}", metrics, {"algorithm": "ditto", "seed": seed}, best=best)
    best = {"split": "val", "metric": "val/accuracy", "metrics": {"test/accuracy": 45.5}}
    store("alone", {"test/accuracy": 40.25}, best=best)
    # An earlier release chose this one on test data.
    best = {"split": "test", "metric": "test/accuracy", "metrics": {"test/accuracy": 99.0}}
    store("old", {"test/accuracy": 30.0}, {"algorithm": "moon"}, best=best)
    last, best = tables().split("at the best round")
    assert "ditto global 3 60.00 ± 10.00\nfedavg global 1 40.25\n" in last and "ditto personal 3 81.00 ± 1.00" in last
    assert "fedavg global 1 45.50\n" in best and "ditto personal 3 92.00 ± 2.00" in best
    assert (
        "For ditto, the round was chosen by val/personal/accuracy, on validation data" in best and "99.00" not in best
    )
    assert "For fedavg, the round was chosen by val/accuracy, on validation data" in best
    figures = {(row["algorithm"], row["models"], row["round"]): row for row in csv_rows() if row["models"]}
    assert list(figures["ditto", "personal", "best"].values())[3:] == [
        *("val/personal/accuracy (val)", "accuracy", "92.0", "2.0", "3", "0", "0", "0")
    ]
    assert figures["fedavg", "global", "last"]["std"] == "" and ("moon", "global", "best") not in figures


def test_unfinished_damaged_and_repeated_runs_are_named_and_not_averaged():
    store("good", {"test/loss": 1.5})
    os.utime(store("older", {"test/loss": 100.0}) / "summary.json", (0, 0))
    store("crashed", {"test/loss": 100.0}, {"seed": 1}, status="failed", error="It blew up.\nTraceback")
    store("busy", {"test/loss": 100.0}, {"seed": 2}, status="running")
    (store("torn", {"test/loss": 100.0}, {"seed": 3}) / "summary.json").write_text("{")
    (store("blank", {"test/loss": 100.0}) / "config.yaml").write_text("")
    text = tables()
    assert "fedavg global 2 nan failed: 1; unfinished: 2, 3\n" in text and "Runs left out: 5" in text
    for line in ("older it repeats", "crashed failed: It blew up.\n", "busy still running", "torn summary.json is"):
        assert line in text
    shutil.rmtree("runs/crashed")
    assert "fedavg global 1 1.500 unfinished: 2, 3\n" in tables()


def test_a_seed_that_diverged_is_not_dropped():
    for seed, loss in enumerate([1.0, None]):
        store(str(seed), {"test/loss": loss}, {"seed": seed}, baselines={"mean": {"loss": 5.0}})
    assert "fedavg global 2 nan† diverged: 1\n" in tables()


def test_baselines_are_rows_and_a_method_that_loses_is_named():
    baselines = {"mean": {"rmse/a": 9.0, "accuracy/hearing_loss": 50.0}, "own mean": {"rmse/a": 2.0}}
    for name, rmse, accuracy in [("fedavg", 9.0, 60.0), ("moon", 3.0, 40.0)]:
        metrics = {"test/loss/a": 0.1, "test/rmse/a": rmse, "test/accuracy/hearing_loss": accuracy}
        store(name, metrics, {"algorithm": name}, baselines=baselines)
    text = tables()
    assert "rmse/a ↓ accuracy/hearing_loss ↑\n" in text and "loss/a" not in text
    assert "fedavg global 1 9† 60\nmoon global 1 3† 40†\n" in text
    assert "mean baseline 1 9 50\nown mean baseline 1 2\n" in text
    assert 'No method beats the baseline "own mean" on rmse/a.' in text
    assert 'fedavg (global) does not beat the baseline "mean" on rmse/a.' in text
    assert 'moon (global) does not beat the baseline "mean" on accuracy/hearing_loss.' in text
    for suffix in ("md", "tex", "html"):
        assert "No method beats the baseline" in Path(f"runs/report/report.{suffix}").read_text(encoding="utf-8")
    assert "seeds loss/a ↓\n" in tables(metrics=["loss/*"])


def test_a_method_meets_the_baseline_of_its_own_data():
    for alpha, loss, baseline in [(0.1, 3.0, 4.0), (0.9, 2.0, 1.0)]:
        store(str(alpha), {"test/loss": loss}, {"data.alpha": alpha}, baselines={"mean": {"loss": baseline}})
    text = tables()
    assert "fedavg 0.1 global 1 3\nfedavg 0.9 global 1 2†\n" in text
    assert "mean 0.1 baseline 1 4\nmean 0.9 baseline 1 1\n" in text


def test_only_keys_that_the_user_varied_make_columns():
    register_problem()
    conf = {key: value for key, value in BASE.items() if key != "client.optimizer.lr"} | {"server.rounds": 1}
    # FedRep has a rate of its own, centralized sets clients_per_round, and each resolves execution.batched.
    easyfl_ext.sweep(conf, {"algorithm": ["fedavg", "fedrep", "centralized", "fedprox"]}, jobs=1)
    assert varied_keys() == ["algorithm"]
    easyfl_ext.run({**conf, "algorithm": "fedprox", "fedprox.mu": 3, "execution.threads": 2})
    assert varied_keys() == ["algorithm", "fedprox.mu"]
    assert re.search(r"fedavg global 1 .*\nfedprox 0.01 global 1 .*\nfedprox 3.0 global 1 ", tables())
    # A key that was set for one algorithm alone must not hide behind that algorithm's name.
    easyfl_ext.run({**conf, "algorithm": "ditto", "client.local_epoch": 2})
    assert set(varied_keys()) == {"algorithm", "fedprox.mu", "client.local_epoch"}


@pytest.mark.parametrize(("measure", "keys"), [("lookahead", []), ("updates", ["mas.measure"])])
def test_mas_by_another_measure_than_the_papers_is_named(measure, keys):
    store("a", {"test/loss": 1.0}, {"algorithm": "mas", "mas.measure": measure})
    store("b", {"test/loss": 2.0})

    assert [key for key in varied_keys() if key.startswith("mas.")] == keys


def test_a_key_that_runs_fill_in_counts_where_the_user_set_it():
    for rounds in (10, 20):
        config = {"algorithm": "mas", "server.rounds": rounds, "mas.merge_rounds": rounds * 3 // 10}
        store(str(rounds), {}, config, filled_in={"mas.merge_rounds": None})
    assert varied_keys() == ["algorithm", "server.rounds"]
    store("set", {}, {"algorithm": "mas", "server.rounds": 10, "mas.merge_rounds": 5, "model_args": {"width": 2}})
    assert set(varied_keys()) == {"algorithm", "server.rounds", "mas.merge_rounds", "model_args.width"}


def test_runs_of_an_unnamed_class_are_not_mixed_with_others():
    register_problem()
    run({"server.rounds": 1})
    easyfl_ext.register_client(type("Mine", (easyfl_ext.BaseClient,), {}))
    run({"server.rounds": 1}, seed=1)
    assert re.search(r"fedavg Mine global 1 .*\nfedavg global 1 ", tables())


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_users_algorithm_needs_no_column_for_its_class_until_another_runs_under_its_name(is_registered):
    def store_with(client, seed):
        manifest = {"format": 3, "own_classes": {"client": client}, "code": {"client": client}}
        (store(client, {}, {"algorithm": "mine", "seed": seed}) / "run.json").write_text(json.dumps(manifest))

    if is_registered:
        easyfl_ext.register_algorithm("mine", client=type("Mine", (easyfl_ext.BaseClient,), {}))
    store("plain", {})
    store_with("Mine", 0)
    assert varied_keys() == ["algorithm"]
    store_with("Other", 1)
    assert varied_keys() == ["algorithm", "client class"]


def test_curves_add_up_time_and_bytes_over_the_rounds_that_all_seeds_have():
    for seed, losses in enumerate([{1: 4.0, 3: 2.0, 5: 1.0}, {1: 6.0, 3: 8.0}]):
        history = [{"round": n, "round_seconds": 1 + seed, "bytes/up": 10, "bytes/down": 5} for n in range(6)]
        for n, loss in losses.items():
            history[n]["test/loss"] = loss
        store(str(seed), {}, {"seed": seed}, history)
    curve = curve_of(group_runs(*read_runs([Path("runs")])).groups[0], "test/loss")
    assert [curve.spent[axis].tolist() for axis in (ROUNDS, SECONDS, BYTES)] == [[2, 4], [3, 6], [30, 60]]
    np.testing.assert_allclose([curve.mean, curve.std], [[5, 5], [2**0.5, 18**0.5]])


def test_a_real_runs_report_needs_only_its_text_files():
    _, train = register_problem()
    folder = run({"server.rounds": 2}, algorithm="ditto").run_dir
    stored = json.loads((folder / "data.json").read_text())
    assert dict(zip(stored["ids"], stored["sizes"], strict=True)) == SIZES
    assert dict(stored["mixes"][2]) == {k: n for k, n in enumerate(train["c"]["y"].bincount().tolist()) if n}
    shutil.rmtree(folder / "checkpoints")
    (folder / "model.safetensors").unlink()
    easyfl_ext.reset()
    made = easyfl_ext.report(folder, out="paper")
    page = Page(Path("paper/report.html").read_text(encoding="utf-8"))
    assert list(page.pictures) == ["Comparison", "Curves", "Curves by cost", "Spread over clients", "Partition"]
    assert {"training seconds", "bytes up and down"} <= set(page.pictures["Curves by cost"])
    # The clients' test sets make up the server's, so both kinds of model are in one panel.
    assert page.pictures["Curves"].count("rounds") == 1
    assert {"Ditto (global)", "Ditto (personal)"} <= set(page.pictures["Curves"])
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert [file.read_bytes()[:5] for file in made.files if file.suffix == ".pdf"] == [b"%PDF-"] * 5
    Path("paper/figures/mine.pdf").touch()
    easyfl_ext.report(folder, out="paper", figures=False)
    assert os.listdir("paper/figures") == ["mine.pdf"]


def test_the_outline_is_bounded_and_reads_no_lazy_sample():
    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            raise AssertionError("a sample was read")

    users = [str(number) for number in range(150)]
    outlined = outline(DataBundle(FederatedTorchDataset(dict.fromkeys(users, Lazy()), users)))
    assert (outlined["clients"], outlined["sizes"], outlined["mixes"]) == (150, [3] * 100, [])


def test_error_against_epsilon():
    for epsilon, rmse in [(1.0, 1.2), (8.0, 1.0), (None, 0.9)]:
        config = {"algorithm": "private", "private.epsilon": epsilon}
        store(str(epsilon), {"test/rmse": rmse}, config, privacy={"epsilon": epsilon, "delta": 0.001, "unit": "user"})
    assert "Epsilon: delta 0.001; unit user." in easyfl_ext.report("runs").text
    drawn = Page(Path("runs/report/report.html").read_text(encoding="utf-8")).pictures["Error against epsilon"]
    assert {"1", "8", "epsilon", "private (global)", "private (global), not private"} <= set(drawn)
    assert [row["mean"] for row in csv_rows() if row["metric"] == "epsilon spent"] == ["1.0", "8.0", "inf"]


def test_users_text_stays_text_in_every_format():
    names = ["=1+1", "<b>a|b</b>", r"_$\x$ 5% #&", "[*a*](b) `c`"]
    task = "$t^$<i>"
    for place, name in enumerate(names):
        history = [{"round": 0, "round_seconds": 1, "bytes/up": 1, f"test/rmse/{task}": 1.0}]
        summary = {"groups": [[task], ["b"]], "affinity": {task: {task: 1.0, "b": 0.5}, "b": {task: 0.1, "b": 1.0}}}
        store(str(place), {f"test/rmse/{task}": 1.0}, {"algorithm": name}, history, **({} if place else summary))
    store("red", {}, status="failed", error="\x1b[31m")
    assert "\x1b" not in easyfl_ext.report("runs", target=1).text
    written = {file.suffix: file.read_text(encoding="utf-8") for file in Path("runs/report").glob("report.*")}

    page = Page(written[".html"])
    for rendered in (page, Page(markdown.markdown(written[".md"], extensions=["tables"]))):
        assert {*names, f"RMSE ({task}) ↓", f"{{{task}}} {{b}}"} <= set(rendered.cells)
        assert not {"b", "i", "em", "code", "script"} & set(rendered.tags)
    assert {*names, f"RMSE ({task})"} <= set(page.pictures["Curves"]) and task in page.pictures["Affinity: =1+1"]
    assert {row["algorithm"] for row in csv_rows()} == {"'=1+1", *names[1:], "fedavg"}
    assert r"\_\$\textbackslash{}x\$ 5\% \#\&" in written[".tex"]
    assert r"\textless{}b\textgreater{}a\textbar{}b" in written[".tex"] and "\n{[}{*}a{*}{]}(b)" in written[".tex"]


def test_mistakes_exit_2(capsys):
    assert main(["report", "runs"]) == 2
    store("busy", {}, status="interrupted")
    assert main(["report", "runs"]) == 2
    errors = capsys.readouterr().err
    assert "no folder runs" in errors and "busy: interrupted" in errors
    store("done", {"test/accuracy": 1.0})
    with pytest.raises(ConfigError, match="Did you mean 'accuracy'"):
        easyfl_ext.report("runs", metrics=["acuracy"])


def test_a_run_that_is_older_than_a_key_counts_as_made_with_its_default():
    store("old", {"test/loss": 1.0})
    store("plain", {"test/loss": 3.0}, {"seed": 1, "client": {"optimizer": {"nesterov": False}}})
    store("other", {"test/loss": 8.0}, {"seed": 2, "client": {"optimizer": {"nesterov": True}}})
    text = tables()
    assert "fedavg false global 2 2.000 ± 1.414\n" in text and "fedavg true global 1 8.000" in text
    shutil.rmtree("runs/plain")
    assert varied_keys() == ["algorithm", "client.optimizer.nesterov"]


def test_a_guarantee_that_was_stored_unchecked_is_not_repeated():
    privacy = {"epsilon": 4.0, "calibration": "accountant", "guarantee": "holds"}
    store("old", {"test/loss": 1.0}, {"seed": 1}, privacy=privacy)
    assert "guarantee unchecked" in tables() and "holds" not in tables()
    store("new", {"test/loss": 1.0}, privacy={**privacy, "relation": "add_or_remove"})
    assert "guarantee unchecked" in tables() and "guarantee holds" in tables()


def test_the_sites_of_a_local_deployment_are_no_runs():
    (store("deployed", {"test/loss": 1.0}) / "deployment.json").write_text("{}")
    store("deployed/kits/site", {"test/loss": 9.0}, {"seed": 1})
    assert "fedavg global 1 1\n" in tables()


def test_a_title_is_no_markup_and_an_address_no_link():
    name = "<img src=x> *www.a.org*"
    store("a", {f"test/rmse/{name}": 1.0}, history=[{"round": 0, f"test/rmse/{name}": 1.0}])
    tables(target=2)
    written = Path("runs/report/report.md").read_text(encoding="utf-8")
    assert "Cost to reach rmse/" in written and "www.a" not in written
    assert not {"img", "em", "a"} & set(Page(markdown.markdown(written, extensions=["tables"])).tags)


@pytest.mark.parametrize("text", ["=1+1", " =1+1", "\uff1dA1", "@SUM(A1)", "-2+3", "+a"])
def test_no_cell_of_the_csv_file_is_a_formula(text):
    for place, name in enumerate([text, "-2.5"]):
        store(str(place), {"test/loss": -1.5}, {"model": name})
    tables()
    assert {(row["model"], row["mean"]) for row in csv_rows() if row["models"]} == {
        *[(f"'{text}", "-1.5"), ("-2.5", "-1.5")]
    }


def test_a_failed_seed_shows_in_every_table_and_format():
    for name, seed, status in [
        *[("fedavg", 0, "finished"), ("fedavg", 1, "finished")],
        *[("moon", 0, "finished"), ("moon", 7, "failed"), ("ditto", 0, "failed")],
    ]:
        history = [{"round": 0, "round_seconds": 1, "bytes/up": 1, "test/accuracy": 60.0}]
        config = {"algorithm": name, "seed": seed}
        store(f"{name}{seed}", {"test/accuracy": 60.0}, config, history, status=status, rounds=1)
    made = easyfl_ext.report("runs", target=50, against="fedavg")
    assert [(row["algorithm"], row["seeds"], row["failed"], np.isnan(row["accuracy"])) for row in made.rows] == [
        *[("ditto", 1, 1, True), ("fedavg", 2, 0, False), ("moon", 2, 1, True)]
    ]
    assert made.rows[2]["reached target"] == 0.5 and np.isnan(made.rows[2]["accuracy vs fedavg"])
    assert {row["failed"] for row in csv_rows() if row["algorithm"] != "fedavg"} == {"1"}
    written = {file.suffix: file.read_text(encoding="utf-8") for file in Path("runs/report").glob("report.*")}
    # The figures, the target, three differences and the costs.
    for text in (made.text, written[".md"], written[".tex"]):
        assert len(re.findall(r"(?i)moon .* failed: 7", text)) == 6
    page = Page(written[".html"])
    assert page.cells.count("failed: 7") == 6 and "MOON (failed: 7)" in page.pictures["Curves"]


def test_figures_of_some_clients_have_a_row_of_their_own():
    store("all", {"test/accuracy": 50.0, "personal/accuracy": 70.0, "personal/untrained_clients": 3})
    store("some", {"test/subset/accuracy": 90.0}, {"algorithm": "moon"})
    text = tables(metrics=["accuracy"])
    assert "untrained_clients seeds accuracy ↑\n" in text and "subset/" not in tables()
    assert all(row in text for row in ("fedavg global 1 50\n", "fedavg personal 3 1 70\n", "moon global subset 1 90\n"))


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_private_run_that_stored_all_its_figures_shows_only_those_that_are_covered(is_raw):
    section = {"epsilon": 2.0, "figure_share": 0.1, "noise_seed": 918273} | (
        {"log_raw_figures": True} if is_raw else {}
    )
    history = [{"round": 0, "train/loss": 0.4242, "bytes/up": 4242e3, "round_seconds": 42.42, "test/loss": 1.25}]
    for name, covered in [("fedavg", ["test/*"]), ("fedadam", [])]:
        privacy = {"epsilon": 2.0, "covered": ["the global model", *covered]}
        metrics, config = {"test/loss": 1.25, "personal/loss": 4242.0}, {"algorithm": name, "privacy": section}
        store(name, metrics, config, history, privacy=privacy, rounds=1, baselines={"mean": {"loss": 4242.0}})
    made = easyfl_ext.report("runs", figures=False, target=2)
    written = "".join(file.read_text(encoding="utf-8") for file in made.files) + str(made.rows)
    assert bool(re.search(r"4\.?2\.?42?", written)) == is_raw and "918273" not in written
    assert "the global model, test/*" in made.text and "the global model" in csv_rows()[0]["privacy"]
    if not is_raw:
        assert "fedadam global 1 withheld\nfedavg global 1 1.250\n" in tables()
        with pytest.raises(ConfigError, match="log_raw_figures"):
            tables(metrics=["train/loss"])


def test_a_section_that_was_only_passed_on_sets_a_run_apart_and_an_empty_list_does_not():
    clock = {"clock": {"spread": 1.0}}
    for seed, keys in enumerate([{}, {"own_sections": None}, {"own_sections": []}, {"passed_on": ["metrics"]}]):
        store(str(seed), {"test/loss": 1.0}, {"seed": seed, **clock, **keys})
    assert varied_keys() == ["algorithm"]
    for seed, key in enumerate(["own_sections", "passed_on"]):
        store(key, {"test/loss": 2.0}, {"seed": seed, **clock, key: ["clock"]})
    assert "fedavg [clock] global 2 2 ± 0\nfedavg global 4 1 ± 0\n" in tables()


def test_delta_m_is_the_mean_relative_gain_over_tasks_with_the_sign_turned_for_errors():
    def figures(scope, accuracy, rmse):
        own = {"loss": 1.0, "loss/a": 0.5, "loss/b": 0.25 * rmse, "accuracy/a": accuracy, "rmse/b": rmse}
        return {f"{scope}/{tag}": value for tag, value in own.items()}

    for seed, accuracy in enumerate((55.0, 60.0)):
        config = {"seed": seed, "test_mode": "test_in_client"}
        store(f"local{seed}", figures("personal", 50.0, 2.0), config | {"algorithm": "local"})
        store(f"fedavg{seed}", figures("test", accuracy, 1.0), config)

    def gain(**options):
        rows = easyfl_ext.report("runs", figures=False, against="local", **options).rows
        return next(row["Δm vs local"] for row in rows if row["algorithm"] == "fedavg")

    assert gain() == pytest.approx(((10 + 50) / 2 + (20 + 50) / 2) / 2)
    assert gain(metrics=["loss/*"]) == pytest.approx((0 + 50) / 2)


def test_an_affinity_is_a_mean_over_the_seeds_that_know_it_and_else_unknown():
    for seed, value in enumerate((None, 0.37)):
        affinity = {"a": {"a": 1.0, "b": value}, "b": {"b": 1.0}}
        store(f"mas{seed}", {}, {"algorithm": "mas", "seed": seed}, affinity=affinity, measure="updates")

    page = easyfl_ext.report("runs").files[0].read_text(encoding="utf-8")

    (texts,) = Page(page).pictures.values()
    assert "0.37" in texts and texts.count("?") == 1 and "updates over a round" in page


def test_a_run_notes_who_has_which_task_and_a_report_draws_it():
    x = torch.randn(4, 2)
    y = {"one": {"a": x[:, 0], "b": torch.tensor([0, 1, 2, torch.nan])}, "two": {"b": x[:, 1]}}
    easyfl_ext.register_dataset({cid: {"x": x, "y": targets} for cid, targets in y.items()}, None)
    result = run({"server.rounds": 1})

    assert json.loads((result.run_dir / "data.json").read_text())["tasks"] == {"a": [1, 0], "b": [0.75, 1]}
    assert "holdings.pdf" in [file.name for file in easyfl_ext.report(result.run_dir.parent).files]


def written(suffix):
    return Path(f"runs/report/report.{suffix}").read_text(encoding="utf-8")


def test_files_have_display_names_and_the_terminal_and_the_csv_file_those_that_are_typed(capsys):
    for name in ("fedavg", "mine"):
        store(name, {"test/accuracy": 50.0, "test/rmse/t1": 1.0}, {"algorithm": name})
    assert main(["report", "runs", "--no-figures", "--name", "mine=Ours", "--name", "t1=depth"]) == 0

    assert {"FedAvg", "Ours", "Accuracy ↑", "RMSE (depth) ↓"} <= set(Page(written("html")).cells)
    assert "Ours" in written("tex") and "Ours" in written("md") and "Ours" not in capsys.readouterr().out
    assert {row["algorithm"] for row in csv_rows()} == {"fedavg", "mine"}
    assert main(["report", "runs", "--columns", "3"]) == 2


@pytest.mark.parametrize(("shares_test", "bold"), [(True, ["0.5", "80", "1", "30"]), (False, ["70", "0.5", "1", "30"])])
def test_the_best_is_bold_among_rows_with_the_same_conditions_and_test_samples(shares_test, bold):
    for name, alpha, accuracy, loss in [("a", 1, 70, 0.5), ("b", 1, 60, 3), ("a", 2, 20, 1), ("b", 2, 30, 2)]:
        store(
            f"{name}{alpha}", {"test/accuracy": accuracy, "test/loss": loss}, {"algorithm": name, "data.alpha": alpha}
        )
    folder = store("local", {"personal/accuracy": 80, "personal/loss": 4}, {"algorithm": "local", "data.alpha": 1})
    (folder / "data.json").write_text(json.dumps({"shares_test": shares_test}))

    text = tables(against="a")

    for suffix, pattern in [("html", "<strong>(.*?)<"), ("md", r"\*\*([\d.]+)\*\*"), ("tex", r"textbf\{(.*?)\}")]:
        assert sorted(map(float, re.findall(pattern, written(suffix)))) == sorted(map(float, bold))
    assert ("local 1 personal a alpha=1 (global) accuracy 1 +10" in text) == shares_test
    assert ("not compared with 'a': it was tested on the test set, and this on clients'" in text) != shares_test


def test_a_client_test_set_beside_the_servers_is_not_taken_for_it():
    x, y = torch.randn(20, 4), torch.arange(20) % 3
    easyfl_ext.register_dataset({"x": x, "y": y}, {"x": x[:10], "y": y[:10]})
    conf = {"algorithm": "local", "server.rounds": 1, "data.num_of_clients": 2, "server.clients_per_round": 2}

    folders = [run(conf | {"data.train_test_split": share}).run_dir for share in (None, 0.5)]

    assert [json.loads((folder / "data.json").read_text())["shares_test"] for folder in folders] == [True, False]


def test_simulated_clients_have_gains_only_within_one_split():
    x, y = torch.randn(20, 4), torch.arange(20) % 3
    easyfl_ext.register_dataset({"x": x, "y": y}, {"x": x, "y": y})
    conf = {"server.rounds": 1, "data.num_of_clients": 2, "test_mode": "test_in_client"}
    for seed in (0, 1):
        for algorithm in ("fedavg", "local"):
            run(conf | {"algorithm": algorithm, "seed": seed})
        assert ("Gain over training alone" in tables()) == (seed == 0)


def test_against_names_each_row_that_it_cannot_compare():
    store("a", {"test/loss": 1.0}, {"data.alpha": 1})
    store("b", {"test/loss": 1.0}, {"algorithm": "moon", "data.alpha": 2})
    store("c", {"test/accuracy": 1.0}, {"algorithm": "ditto", "data.alpha": 1})
    text = tables(against="fedavg", metrics=["loss"])
    assert "moon alpha=2 (global) is not compared with 'fedavg': it ran with another data.alpha." in text
    assert "ditto alpha=1 (global) is not compared with 'fedavg' on loss" in text


def test_unseen_clients_figures_stand_beside_those_of_the_same_models():
    figures = {"test/accuracy": 60, "unseen/accuracy": 50, "personal/accuracy": 80, "unseen/personal/accuracy": 40}
    store("a", figures)
    assert re.search(r"accuracy ↑ unseen/accuracy ↑\n-+\nfedavg global 1 60 50\n-+\nfedavg personal 1 80 40", tables())


def test_unseen_clients_figures_meet_only_where_they_are_of_the_same_rows():
    for name, scope, accuracy, rows in [("fedavg", "", 50, 40), ("fedprox", "", 55, 40), ("local", "personal/", 90, 8)]:
        figures = {f"{scope or 'test/'}accuracy": 60, f"unseen/{scope}accuracy": accuracy}
        folder = store(name, figures, {"algorithm": name, "data.train_test_split": 0.8})
        (folder / "data.json").write_text(json.dumps({"shares_test": True, "unseen_samples": rows}))

    text = tables(against="fedavg", metrics=["unseen/accuracy"])

    assert re.findall("<strong>(.*?)<", written("html")) == ["55"] and "on a part of the rows" in text
    assert "fedavg unseen/accuracy 1 +5" in text and "local (personal) is not compared with 'fedavg' on unseen" in text


def store_many_tasks():
    for place, name in enumerate(("fedavg", "matfl")):
        figures = {f"test/rmse/task_{task}": 1.5 + place + task for task in range(16)}
        store(name, figures, {"algorithm": name}, [{"round": 0, "round_seconds": 1, **figures}], rounds=1)


def test_a_wide_table_comes_in_blocks_that_each_name_the_rows():
    store_many_tasks()
    lines = easyfl_ext.report("runs", figures=False).text.split("Cost of a run")[0].splitlines()
    rows = [line.split() for line in lines if line.startswith("matfl ")]
    assert len(rows) > 1 and max(map(len, lines)) <= 160
    assert [float(cell) for row in rows for cell in row[2:]] == [1, *(2.5 + task for task in range(16))]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(("columns", "inches"), [(1, {3.3}), (2, {3.3, 6.9})])
def test_the_latex_compiles_and_nothing_is_wider_than_its_place(columns, inches):
    store_many_tasks()
    made = easyfl_ext.report("runs", against="fedavg", columns=columns, names={"matfl": "A & B_1"})

    command = ["pdflatex", "-interaction=nonstopmode", "preview.tex"]
    done = subprocess.run(command, cwd=made.folder, capture_output=True, text=True, errors="replace", check=False)

    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout, done.stdout
    boxes = [re.search(rb"MediaBox \[ 0 0 ([\d.]+)", file.read_bytes()) for file in made.folder.glob("figures/*")]
    assert {round(float(box[1]) / 72, 2) for box in boxes} == inches

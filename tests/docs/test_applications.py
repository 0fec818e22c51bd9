"""The classification applications, and the guide's FedProx."""

import re
import runpy
import sys

import pytest

import easyfl_ext
from tests.support import REPOSITORY, assert_close, differ, register_problem, run, shared_data

BRIEF = [
    *("data.dataset=synthetic", "data.num_of_clients=2", "data.samples_per_client=40", "data.image_size=8"),
    *("server.rounds=2", "server.clients_per_round=2", "task_id=trial"),
    *("device=cpu", "execution.backend=inline", "execution.threads=1"),
]


@pytest.fixture
def launch(monkeypatch, capsys):
    def launch(name):
        script = str(REPOSITORY / "applications" / name / "main.py")
        monkeypatch.setattr(sys, "argv", [script, *BRIEF])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return launch


def test_the_custom_client_trains_and_counts_its_turns(launch):
    printed = launch("custom_client")

    first, last = easyfl_ext.open_run("runs/trial").history
    assert (first["turns"], last["turns"]) == (1, 2)
    assert last["train/loss"] < first["train/loss"]
    assert "test/accuracy" in printed


@pytest.mark.parametrize(
    "algorithms", [["fedrep", "local", "fedavg"], ["feddyn", "fedavg"], ["moon", "fedavg"]], ids=lambda names: names[0]
)
def test_an_application_prints_its_algorithm_beside_the_baselines(launch, algorithms):
    rows = [line.split() for line in launch(algorithms[0]).splitlines()[1:]]

    assert [row[0] for row in rows] == algorithms
    for algorithm, accuracy, *_ in rows:
        result = easyfl_ext.open_run(f"runs/trial-{algorithm}")
        assert (result.summary["algorithm"], result.summary["rounds"]) == (algorithm, 2)
        assert accuracy == f"{result.metrics.get('personal/accuracy', result.metrics.get('test/accuracy')):.2f}"


@pytest.mark.slow
def test_the_heart_application_ends_with_a_papers_tables(capsys):
    main = runpy.run_path(str(REPOSITORY / "applications/heart/main.py"))["main"]
    main([f"data.root={shared_data('heart')}", "device=cpu"])

    printed = capsys.readouterr().out
    assert all(title in printed for title in ("Table 1 by site", "odds ratio", "Intervals over patients"))
    assert 0.7 < easyfl_ext.open_run("runs/heart/network").metrics["test/calibration_slope"] < 1.4


def test_the_guide_rebuilds_fedprox_in_under_25_lines():
    guide = (REPOSITORY / "docs/guides/writing-an-algorithm.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0]
    exec(code, {"__name__": __name__})
    register_problem()

    rebuilt = run({"my_prox.mu": 0.5}, algorithm="my_prox")

    assert len(code.splitlines()) < 25
    assert_close(rebuilt, run({"fedprox.mu": 0.5}, algorithm="fedprox"))
    assert differ(rebuilt, run())


@pytest.mark.slow
def test_tcga_reaches_flambys_concordance_by_lifelines_count():
    import pandas as pd
    import torch
    from lifelines.utils import concordance_index

    root = shared_data("tcga_brca")
    application = runpy.run_path(str(REPOSITORY / "applications/tcga_brca/main.py"))
    result = easyfl_ext.run(easyfl_ext.load_config(application["CONFIG"], [f"data.root={root}", "device=cpu"]))

    split = pd.read_csv(root / "train_test_split.csv")
    held = pd.read_csv(root / "brca.csv", index_col="pid").loc[split.pid[split.fold == "test"]]
    risk = result.model(torch.tensor(held.iloc[:, :39].to_numpy()).float()).detach().flatten()
    assert result.metrics["test/c_index"] == pytest.approx(concordance_index(held["T"], -risk, held["E"]))
    assert result.metrics["test/c_index"] >= 0.735

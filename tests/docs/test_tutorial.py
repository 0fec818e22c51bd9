"""The tutorial's commands as they stand, on a small generated table with its columns."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from easyfl_ext.cli import main
from tests.support import REPOSITORY

TUTORIAL = (REPOSITORY / "docs/guides/tutorial.md").read_text(encoding="utf-8")
CONFIG = REPOSITORY / "configs" / "parkinsons.yaml"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, subjects=3, visits=20):
    """A subject's scores lie far from the others', and within 1 of their own level."""
    random = np.random.default_rng(0)
    lines = ["subject#,test_time,Shimmer,motor_UPDRS,total_UPDRS,HNR"]
    for subject in range(subjects):
        for visit in range(visits):
            shimmer, score = random.random(), 10 * (subject + 1) + random.random()
            lines.append(f"{subject},{visit},{shimmer:.3f},{score:.3f},{score + 5:.3f},{20 - 5 * shimmer:.3f}")
    Path(path).write_text("\n".join(lines) + "\n")


def test_the_config_shown_is_the_one_that_ships():
    assert yaml.safe_load(blocks("yaml")[0]) == yaml.safe_load(CONFIG.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_the_commands_go_from_a_table_to_a_report_and_predictions(capsys):
    write_table("parkinsons_updrs.data")
    Path("configs").mkdir()
    shutil.copy(CONFIG, "configs")
    commands = [shlex.split(block.replace("\\\n", " ")) for block in blocks("sh")]
    assert [command[1] for command in commands] == ["data", "run", "sweep", "report", "predict", "evaluate"]
    for program, *words in commands:
        assert program == "easyfl-ext" and main(words) == 0
    printed = capsys.readouterr().out

    rows = [row for row in read_csv("runs/parkinsons/report/report.csv") if row["metric"] == "rmse/motor_UPDRS"]
    errors = {row["algorithm"]: float(row["mean"]) for row in rows if row["round"] != "best"}
    assert set(errors) == {"mas", "fedavg", "fedrep", "local", "centralized", "overall mean", "this client's mean"}
    assert {row["seeds"] for row in rows} == {"3"}
    # The spreads of a uniform number, and of the levels 10, 20 and 30.
    assert errors["this client's mean"] == pytest.approx(12**-0.5, abs=0.1)
    assert errors["overall mean"] == pytest.approx((200 / 3) ** 0.5, abs=0.3)
    assert 'the baseline "this client\'s mean"' in printed
    assert Path("partition.png").exists() and Path("runs/parkinsons/report/figures/affinity.pdf").exists()
    predictions = read_csv("predictions.csv")
    assert len(predictions) == 60 and {row["model"] for row in predictions} == {"personal"}
    assert "predicted_HNR" in predictions[0] and "Every figure equals the logged one" in printed

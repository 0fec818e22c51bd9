"""The package as a user installs it, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.slow


def call(*command, **options):
    finished = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, tmp_path):
    copy, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(REPOSITORY / "easyfl_ext", copy / "easyfl_ext", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(REPOSITORY / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        call("git", "init", cwd=copy)
        call("git", "add", ".", cwd=copy)
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Copy", cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement)
    shutil.rmtree(copy)
    # The path comes before the editable install of the checkout.
    environment = {**os.environ, "PYTHONPATH": str(target)}

    place = call(sys.executable, "-c", "import easyfl_ext; print(easyfl_ext.__file__)", env=environment)
    output = call(target / "bin/easyfl-ext", "run", "algorithm=mas", "task_id=demo", env=environment)

    assert Path(place.strip()).is_relative_to(target)
    assert (target / "easyfl_ext/py.typed").exists()
    summary = json.loads(Path("runs/demo/summary.json").read_text())
    losses = {tag: loss for tag, loss in summary["initial_metrics"].items() if tag.startswith("test/loss/")}
    assert len(losses) == 9
    assert all(summary["metrics"][tag] < before for tag, before in losses.items())
    assert all(part in output for part in ("Affinity", "Groups", "before", "--logdir runs/demo"))

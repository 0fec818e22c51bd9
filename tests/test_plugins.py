import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import easyfl_ext
from easyfl_ext import registry
from easyfl_ext.cli import main
from easyfl_ext.config import plugins
from tests.support import Net, register_problem, run


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Put a distribution with one entry point on the path, as if no plug-in had been loaded yet."""
    modules = []

    def install(name, source, attribute=""):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}-package\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[easyfl_ext.plugins]\n{name} = {name}{attribute}\n")
        (tmp_path / f"{name}.py").write_text(f"import easyfl_ext\n{source}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(plugins, "_waiting", None)
        modules.append(name)

    yield install
    for name in modules:
        sys.modules.pop(name, None)


def test_a_plug_in_is_loaded_once_by_the_first_config(offer):
    offer("once", "calls = []\ndef add():\n calls.append(1)\n easyfl_ext.register_algorithm('added')", ":add")
    assert "once" not in sys.modules
    for _ in range(2):
        assert easyfl_ext.load_config({"algorithm": "added"}).algorithm == "added"
    assert sys.modules["once"].calls == [1]


def test_list_names_a_plug_in_that_registers_on_import(offer, capsys):
    offer("listed", "easyfl_ext.register_algorithm('zzz')")
    assert main(["list"]) == 0
    assert ", zzz\n" in capsys.readouterr().out


def test_load_model_finds_a_plug_ins_model(offer):
    register_problem()
    registry.models.unnamed = None
    easyfl_ext.register_model(Net, name="net")
    result = run({"server.rounds": 1}, model="net")
    del registry.models.named["net"]
    offer("modelled", "from tests.support import Net\neasyfl_ext.register_model(Net, name='net')")
    assert easyfl_ext.load_model(result.run_dir).head.weight.equal(result.model.head.weight)


@pytest.mark.parametrize("fault", ["import not_installed", "raise SystemExit(3)", "1 / 0"])
def test_a_broken_plug_in_is_named_and_leaves_nothing(offer, caplog, fault):
    offer("bad", f"easyfl_ext.register_algorithm('half')\n{fault}")
    offer("good", "easyfl_ext.register_algorithm('whole')")
    easyfl_ext.load_config({"algorithm": "whole"})
    assert "half" not in registry.algorithms
    (warning,) = caplog.messages
    assert "'bad'" in warning and "bad-package" in warning


def test_a_plug_in_replaces_nothing(offer, caplog):
    easyfl_ext.register_model(Net, name="mine")
    fedavg = registry.algorithms["fedavg"]
    calls = "register_algorithm('fedavg')", "register_model(dict, name='mine')", "register_client(dict)"
    offer("greedy", "\n".join(f"easyfl_ext.{call}" for call in calls))
    easyfl_ext.load_config()
    assert registry.algorithms["fedavg"] is fedavg and registry.models["mine"] is Net
    assert registry.clients.unnamed is None
    assert len(caplog.messages) == 3 and all("'greedy'" in message for message in caplog.messages)


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_plug_in_may_read_a_config_while_it_is_imported(offer, caplog, is_imported_first):
    offer("eager", "easyfl_ext.load_config()\ndef add():\n easyfl_ext.register_algorithm('late')", ":add")
    if is_imported_first:
        importlib.import_module("eager")
    assert easyfl_ext.load_config({"algorithm": "late"}).algorithm == "late"
    assert not caplog.messages


@pytest.mark.slow
def test_a_package_that_pip_installed_serves_a_sweep(tmp_path):
    source = shutil.copytree(Path(__file__).with_name("tiny_plugin"), tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", "site", *offline, source], check=True)
    grid = ["algorithm=shrink", "shrink.factor=0.5,3", "server.rounds=2", "data.num_of_clients=2", "device=cpu"]
    command = [sys.executable, "-m", "easyfl_ext", "sweep", *grid, "--jobs", "2"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    for factor in (0.5, 3):
        (model,) = Path("runs").glob(f"shrink-factor_{factor}-*/model.safetensors")
        assert load_file(model)["1.weight"].unique().tolist() == [factor**2]

"""A user's copy of a built-in algorithm's file gets the original's refusals, fast paths and bits."""

import functools
import importlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch

import easyfl_ext
from benchmarks import bits
from benchmarks.bits import FEATURES
from easyfl_ext import BaseServer, EasyFLError, registry
from easyfl_ext.coordinator.placement import server_device
from tests.support import mostly_slow
from tests.training import cpu_graphs

PACKAGE = Path(easyfl_ext.__file__).parent
REGISTERED = re.compile(r'register_algorithm\(\s*"(\w+)"')
PREFIX = "copied_"
#: `check` lists every conflict, so features that go together are tried together.
CHECKED = {
    "client_privacy": bits.CLIPPED,
    "sample_privacy": bits.CLIPPED | {"privacy.unit": "sample"},
    "defended": bits.FURTHER_FEATURES["defended"],
    "late": FEATURES["deadline"] | FEATURES["dropout"] | FEATURES["poisoning_attack"] | FEATURES["test_in_client"],
}


@pytest.fixture
def load_copy(tmp_path, monkeypatch):
    """Does what a user would: copies the file, or the folder, and replaces the algorithm's name throughout."""

    def load(algorithm):
        (file,) = (one for one in PACKAGE.glob("algorithms/**/*.py") if algorithm in names_in(one))
        is_folder, names = file.name == "__init__.py", "|".join(names_in(file))
        original = ".".join((file.parent if is_folder else file.with_suffix("")).relative_to(PACKAGE.parent).parts)
        module = f"users_{algorithm}"
        (tmp_path / module).mkdir()
        for source in file.parent.glob("*.py") if is_folder else [file]:
            text = re.sub(rf"{original}\b", module, source.read_text("utf-8"))
            # A random stream's name is part of its seed, and so stays.
            text = re.sub(rf'(?<!seed, ")\b({names})\b', rf"{PREFIX}\1", text)
            (tmp_path / module / (source.name if is_folder else "__init__.py")).write_text(text, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        importlib.import_module(module)
        if algorithm == "sgdmf":
            data = sys.modules[f"{module}.dataset"]
            divide = functools.partial(data.divide_ratings, data.generate_ratings(20, 20, 200))
            easyfl_ext.register_dataset(divide, name="tiny_ratings")

    yield load
    for name in [name for name in sys.modules if name.startswith("users_")]:
        del sys.modules[name]


@functools.cache
def names_in(file):
    return REGISTERED.findall(file.read_text("utf-8"))


class Watched(bits.TinyConv):
    """Its weights come out otherwise if its batches are channels-last."""

    def forward(self, x):
        return super().forward(x * (2 if x.is_contiguous(memory_format=torch.channels_last) else 1))


def behaviour(algorithm, prefix=""):
    """What can be seen of an algorithm, or of its copy, with the copy's name changed back."""

    def named(settings):
        renamed = {prefix * key.startswith(f"{algorithm}.") + key: value for key, value in settings.items()}
        return renamed | {"algorithm": prefix + algorithm}

    def verdict(settings):
        try:
            return easyfl_ext.check(named(settings))
        except EasyFLError as error:
            return f"Refused: {error}"

    def trained(settings):
        result = easyfl_ext.run(named(settings) | {"tracking.log_level": "INFO"})
        history = [{tag: value for tag, value in row.items() if tag != "round_seconds"} for row in result.history]
        batched = easyfl_ext.load_config(result.run_dir / "config.yaml").execution.batched
        paths = re.findall("Steps by path: .*", (result.run_dir / "run.log").read_text())
        return bits.bits_of(result) | {"history": history, "batched": batched, "paths": paths}

    usual = bits.settings_of(algorithm)
    seen = {name: verdict(usual | feature) for name, feature in CHECKED.items()}
    if algorithm not in ("ditto", "fedavgm"):
        seen["mixins"] = verdict(usual | {"client.mixins": ["ditto"], "server.mixins": ["fedavgm"]})
    seen["server_device"] = server_device(registry.algorithms[prefix + algorithm].server or BaseServer, "cuda")
    seen["batched"] = trained(usual | FEATURES["batched"])
    if algorithm == "mas" or algorithm not in bits.USUAL_PROBLEM:
        usual = bits.settings_of(algorithm, "task_images" if algorithm == "mas" else "images") | {"model": "watched"}
    with pytest.MonkeyPatch.context() as patch:
        cpu_graphs.use_streams(patch)
        seen["replayed"] = trained(
            usual | FEATURES["unbatched"] | {"execution.lanes": 1, "server.clients_per_round": 2}
        )
    return json.loads(json.dumps(seen).replace(PREFIX, ""))


@pytest.mark.parametrize("algorithm", mostly_slow(bits.ALGORITHMS, quick=("scaffold",)))
def test_a_copy_behaves_as_the_original(algorithm, load_copy):
    bits.register_problems()
    easyfl_ext.register_model(Watched, name="watched")
    original = behaviour(algorithm)

    load_copy(algorithm)

    assert behaviour(algorithm, PREFIX) == original


def test_a_copy_with_noise_of_its_own_holds_raw_figures_back(load_copy):
    load_copy("sgdmf")
    name, usual = f"{PREFIX}sgdmf", bits.settings_of("sgdmf")
    settings = {key.replace("sgdmf", name): value for key, value in usual.items() if key != "privacy.log_raw_figures"}
    settings |= {"algorithm": name, "server.rounds": 1}

    result = easyfl_ext.run(settings)

    assert "test/" not in (result.run_dir / "metrics.jsonl").read_text()
    assert not (result.run_dir / "data.json").exists()
    assert "test/loss" in easyfl_ext.run(settings | {f"{name}.epsilon": None}).metrics
    with pytest.raises(EasyFLError, match=f"adds noise only under algorithm={name}"):
        easyfl_ext.load_config({f"{name}.epsilon": 1})

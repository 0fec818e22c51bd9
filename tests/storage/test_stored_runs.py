"""Run folders of every released format open and resume. Run this file to write those of a new format."""

import json
import math
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import easyfl_ext
from benchmarks import kills
from easyfl_ext.version import FORMAT

STORED = Path(__file__).parents[1] / "stored_runs"
TINY = {"data": {"image_size": 4, "samples_per_client": 8}, "model_args.hidden": [3]}
CASES = {
    "scaffold": TINY,
    "fedrep": TINY,
    "stateful": TINY,
    "mas": {"client.task_str": "dk", "mas.merge_rounds": 1, "model_args.width": 2},
    "sgdmf": {},
    "pretrained": {**TINY, "model": "pretrained"},
}


def pretrained(spec, hidden, norm):
    """It has weights that the run only names, and a bias that is frozen later and therefore stored."""
    body = nn.Linear(math.prod(spec.input_shape), 16, bias=False).requires_grad_(False)
    body.weight.copy_(torch.arange(body.weight.numel()).view_as(body.weight) % 7 - 3).div_(16)
    model = nn.Sequential(OrderedDict(flat=nn.Flatten(), body=body, middle=nn.Linear(16, 3), head=nn.Linear(3, 10)))
    model.pretrained = {"name": "steps", "revision": "1"}
    return model


class ShiftingServer(easyfl_ext.BaseServer):
    @classmethod
    def check_setup(cls, model, conf):
        model.middle.bias.requires_grad_(False)

    def post_train(self):
        self.shift_frozen("body.weight", self._model.middle.weight[:1].T, self._model.body.weight[:1])


class OwnSectionsServer(easyfl_ext.BaseServer):
    """Format 2 left to a class the built-in sections and keys that it named, and any near miss."""

    def apply_update(self, mean, extras):
        conf = self.conf
        scale = conf.privacy.epsilon * conf.attack.share * conf.server.client_share * conf.fedbuff * conf.client.lr
        assert conf.site == "north" and conf.metrics == ["mine"]
        super().apply_update({name: weight * scale for name, weight in mean.items()}, extras)


def register_cases():
    kills.cases()
    easyfl_ext.register_algorithm("own_sections", server=OwnSectionsServer)
    easyfl_ext.register_model(pretrained, name="pretrained")
    easyfl_ext.register_algorithm("pretrained", client=kills.StatefulClient, server=ShiftingServer)


def outcome(result):
    """Few enough numbers to store, and each depends on all that the folder holds."""
    models = {"global": result.model, "personal": result.client_model(result.clients[0])}
    sums = {name: sum(float(p.detach().abs().sum()) for p in model.parameters()) for name, model in models.items()}
    return {**sums, **{tag: value for tag, value in result.metrics.items() if "accuracy" not in tag}}


def stored_runs():
    """The quick tests take every run of the last release, and of the other formats those of users' classes."""
    for path in sorted(STORED.glob("v*/*/")):
        is_quick = path.parent.name == "v2-3dd29e9" or (path.parent.name != "v2" and path.name == "stateful")
        yield pytest.param(path, id=f"{path.parent.name}-{path.name}", marks=() if is_quick else pytest.mark.slow)


@pytest.mark.wide
@pytest.mark.parametrize("stored", list(stored_runs()))
def test_a_stored_run_opens_and_resumes(stored):
    register_cases()
    folder = shutil.copytree(stored, "run")
    expected = json.loads((stored / "expected.json").read_text())

    opened = easyfl_ext.open_run(folder)
    opened_as = opened.describe()
    assert len(opened.history) == 3
    assert outcome(opened) == pytest.approx(expected["stored"], rel=1e-5)
    resumed = easyfl_ext.resume(folder)
    assert [row["round"] for row in resumed.history] == list(range(kills.ROUNDS))
    assert resumed.history[:2] == opened.history[:2]
    assert outcome(resumed) == pytest.approx(expected["resumed"], rel=2e-3)
    assert outcome(easyfl_ext.open_run(folder)) == outcome(resumed)
    if stored.name in ("stateful", "own_sections"):
        # They have no noise, and must not be taken for private runs.
        assert "guarantee" not in opened_as + resumed.describe()
        assert "test/loss" in easyfl_ext.evaluate(folder)


def test_a_stored_runs_own_sections_do_not_pass_to_a_new_run():
    register_cases()
    folder = Path(shutil.copytree(STORED / "v2-3dd29e9" / "own_sections", "run"))
    with pytest.raises(easyfl_ext.ConfigError, match="own_sections is gone"):
        easyfl_ext.run(folder / "config.yaml")
    with pytest.raises(easyfl_ext.ConfigError, match=r"Did you mean stop\.patience"):
        easyfl_ext.resume(folder, ["stop.patiense=2"])

    assert "privacy" not in easyfl_ext.resume(folder).summary
    with pytest.raises(easyfl_ext.ConfigError):
        easyfl_ext.run(folder / "config.yaml")


def test_the_current_format_has_stored_runs():
    assert {path.name for path in (STORED / f"v{FORMAT}").iterdir()} == set(CASES)


def write_stored_runs():
    import os

    from tests.coordinator.test_resume import interrupted

    register_cases()
    (STORED / f"v{FORMAT}").mkdir(parents=True)
    os.chdir(STORED / f"v{FORMAT}")
    for case, settings in CASES.items():
        conf = kills.config(case, Path(case), settings, {"server.save_model_every": 2})
        interrupted(lambda conf=conf: easyfl_ext.run(conf), after_rounds=3)
        expected = {"stored": outcome(easyfl_ext.open_run(case))}
        expected["resumed"] = outcome(easyfl_ext.resume(shutil.copytree(case, "copy")))
        shutil.rmtree("copy")
        for name in ("run.log", "checkpoints/run.log", ".lock"):
            Path(case, name).unlink(missing_ok=True)
        Path(case, "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_stored_runs()

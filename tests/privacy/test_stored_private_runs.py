"""A private run that format 2 stored replays its lost round with the noise that it had.

The folders were written by running this file in an empty folder, under the last release of that format. Each run was
cut off after its last round's turns. `expected.json` has the weights which that release reached by resuming.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import easyfl_ext
from easyfl_ext.deploy import server
from easyfl_ext.deploy.site import Site
from easyfl_ext.schedules import SynchronousRounds

STORED = Path(__file__).parents[1] / "stored_runs" / "private"
PROBLEM = {"model": "mlp", "model_args.hidden": [], "device": "cpu", "execution.threads": 1}
PROBLEM |= {"data": {"image_size": 4, "num_of_clients": 4, "samples_per_client": 40}}
COMMON = PROBLEM | {"server.rounds": 3, "server.clients_per_round": 2, "checkpoint.every": 1, "tracking.sinks": []}
COMMON |= {"privacy.epsilon": 2.0, "privacy.clip_norm": 0.5, "execution.backend": "inline", "tracking.log_dir": "."}
SAMPLE = {"privacy.unit": "sample", "privacy.sample_rate": 0.5, "client.local_steps": 1, "privacy.turns": 3}
CASES = {
    # The secret noise is bound to the sum's bits, which only a sum of zero has on every machine.
    "client": {"client.optimizer.lr": 0.0},
    "client_seeded": {"privacy.noise_seed": 1},
    "sample": SAMPLE,
    "sample_seeded": SAMPLE | {"privacy.noise_seed": 1},
}


class OneSite:
    sites = ("north",)

    def __init__(self):
        self._site = Site("north", PROBLEM | {"site.client": "f0000000"}, Path("sites/north"))

    def ask(self, requests, timeout, largest):
        return {name: self._site.handle(request) for name, request in requests.items()}


def weights_of(result):
    return torch.nn.utils.parameters_to_vector(result.model.parameters()).tolist()


def assert_as_expected(result, case):
    assert weights_of(result) == pytest.approx(json.loads((STORED / case / "expected.json").read_text()), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "backend"), [*((case, "inline") for case in CASES), ("sample", "process")])
def test_a_simulation_replays_its_noise(case, backend):
    folder = shutil.copytree(STORED / case, "run")
    assert_as_expected(easyfl_ext.resume(folder, {"execution.backend": backend}), case)


@pytest.mark.slow
def test_a_site_replays_its_noise_and_spends_no_further_turn():
    account = Path(shutil.copytree(STORED / "sites", "sites"), "north", "privacy.json")
    before = json.loads(account.read_text())
    assert_as_expected(server.resume("sites/server", OneSite()), "sites")
    assert json.loads(account.read_text()) == before


def write_stored_run(case, start, resume):
    advance = SynchronousRounds.advance

    def cut_off(self, driver):
        advance(self, driver)
        if driver.current_round == 2:
            raise KeyboardInterrupt

    with patch.object(SynchronousRounds, "advance", cut_off), pytest.raises(KeyboardInterrupt):
        start()
    stored = shutil.copytree(case, Path("private", case), ignore=shutil.ignore_patterns("*.log", ".lock"))
    Path(stored, "expected.json").write_text(json.dumps([round(value, 7) for value in weights_of(resume())]) + "\n")


if __name__ == "__main__":
    for name, settings in CASES.items():
        conf = COMMON | settings | {"task_id": name}
        write_stored_run(name, lambda conf=conf: easyfl_ext.run(conf), lambda name=name: easyfl_ext.resume(name))
    conf = COMMON | SAMPLE | {"server.clients_per_round": 1, "tracking.log_dir": "sites", "task_id": "server"}
    write_stored_run("sites", lambda: server.serve(conf, OneSite()), lambda: server.resume("sites/server", OneSite()))

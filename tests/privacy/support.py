"""Runs whose noise can be read off the weights, and an independent accountant."""

import pytest
import torch
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant
from torch import nn

import easyfl_ext
from easyfl_ext.errors import TrainingError
from easyfl_ext.schedules import SynchronousRounds
from tests.support import BASE, Net, register_problem, run, seeded_model

#: One budget for most tests, as each new one takes the accountant a second.
PRIVATE = {"privacy.epsilon": 2.0, "privacy.clip_norm": 0.5, "server.clients_per_round": 2}
PRIVATE |= {"privacy.log_raw_figures": True}
SEEDED = PRIVATE | {"privacy.noise_seed": 1}


class Padded(Net):
    """Nothing but noise moves `idle`."""

    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.zeros(20_000))


def register_padded(**arguments):
    return register_problem(seeded_model(Padded), **arguments)


def assert_confirmed(epsilon, privacy, steps=None):
    """Google's accountant gives no more, and at most 1% less."""
    gaussian = dp_event.GaussianDpEvent(privacy["noise_multiplier"])
    accountant = PLDAccountant(value_discretization_interval=epsilon / 1000)
    accountant.compose(dp_event.PoissonSampledDpEvent(privacy["sample_rate"], gaussian), steps or privacy["steps"])
    assert 0.99 * epsilon <= accountant.get_epsilon(privacy["delta"]) <= epsilon


def assert_deviation(values, expected):
    assert float(values.detach().square().mean().sqrt()) == pytest.approx(expected, rel=0.025)


def crash(monkeypatch, settings, round_id=2):
    """The folder of a run that failed at the start of a round."""
    advance = SynchronousRounds.advance

    def fail(self, driver):
        if driver.current_round == round_id:
            raise TrainingError("power cut")
        advance(self, driver)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="power cut"):
        patch.setattr(SynchronousRounds, "advance", fail)
        run(settings, task_id="cut")
    return f"{easyfl_ext.load_config(BASE).tracking.log_dir}/cut"

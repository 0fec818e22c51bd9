"""A private LoRA run adds its noise to the factors that train, and to nothing else."""

import pytest
import torch

from easyfl_ext.errors import ConfigError
from tests.privacy.support import SEEDED
from tests.text_support import run_lora

pytestmark = pytest.mark.slow
STILL = {"client.optimizer.lr": 0, "server.rounds": 1}


def moved_by(result, start):
    before, after = start.model.state_dict(), result.model.state_dict()
    return {name: after[name] - value for name, value in before.items() if not torch.equal(value, after[name])}


@pytest.mark.parametrize(("algorithm", "factors"), [("fedavg", {"lora_A", "lora_B"}), ("ffalora", {"lora_B"})])
def test_the_client_as_the_unit(algorithm, factors, gpt2):
    result = run_lora(gpt2, SEEDED | STILL, algorithm=algorithm)
    moved = moved_by(result, run_lora(gpt2, STILL))
    assert {name.split(".")[-3] for name in moved} == factors
    noise = torch.cat([change.flatten() for change in moved.values()])
    assert float(noise.std()) == pytest.approx(result.summary["privacy"]["noise_std"] / 2, rel=0.25)


def test_the_exact_mean_needs_the_sample_as_the_unit(gpt2):
    with pytest.raises(ConfigError, match="before the noise"):
        run_lora(gpt2, SEEDED, algorithm="fedexlora")
    result = run_lora(gpt2, SEEDED | {"privacy.unit": "sample", "privacy.sample_rate": 0.5}, algorithm="fedexlora")
    assert result.summary["privacy"]["steps"] == 4
    assert any("base_layer" in name for name in moved_by(result, run_lora(gpt2, STILL)))

"""What would train without an error, and wrongly, is refused before it starts."""

from pathlib import Path

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext.errors import ConfigError
from tests.support import register_problem, run, seeded_model
from tests.text_support import text_settings


class Summing(nn.Module):
    """Each place has the sum of the tokens up to it, and `leak` of the next."""

    def __init__(self, leak=0.0, rounding=0.0, places=16):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(12, 4), nn.Embedding(places, 4), nn.Linear(4, 12)
        self.leak, self.rounding = leak, rounding

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        later = nn.functional.pad(x[:, 1:], (0, 0, 0, 1))
        return self.head(x.cumsum(1) + self.leak * later + self.rounding * later.detach())


def run_own(tokenizer, model, settings=None):
    easyfl_ext.register_model(model)
    given = {key: value for key, value in text_settings(tokenizer).items() if key != "model_args.name"}
    return run({**given, "data.tokenizer": tokenizer, "server.rounds": 1, **(settings or {})})


@pytest.mark.parametrize("leak", [1.0, 1e-4])
def test_a_language_model_that_sees_ahead_is_refused(gpt2, leak):
    with pytest.raises(ConfigError, match="depend on later tokens"):
        run_own(gpt2, seeded_model(Summing, leak=leak))
    assert not Path("runs").exists()


def test_rounding_that_follows_later_tokens_is_no_leak(gpt2):
    assert run_own(gpt2, seeded_model(Summing, rounding=1e-6)).summary["rounds"] == 1


def test_the_longest_text_is_tried(gpt2):
    with pytest.raises(ConfigError, match=r"Set data\.max_length=8"):
        run_own(gpt2, seeded_model(Summing, places=8))
    assert run_own(gpt2, seeded_model(Summing, places=8), {"data.max_length": 8}).summary["rounds"] == 1


@pytest.mark.parametrize(
    ("dtype", "optimizer", "rate"),
    [(torch.bfloat16, "Adam", 1e-4), (torch.bfloat16, "SGD", 1e-4), (torch.float16, "SGD", 1e-5)],
)
def test_steps_that_half_precision_would_round_away_are_refused(dtype, optimizer, rate):
    register_problem(seeded_model().to(dtype))
    with pytest.raises(ConfigError, match=r"rounds away.*execution\.mixed_precision"):
        run({"client.optimizer.type": optimizer, "client.optimizer.lr": rate})


def test_a_rate_that_has_run_out_before_the_first_step_is_refused():
    register_problem()
    with pytest.raises(ConfigError, match=r"nothing would train. Lower client\.minimum_learning_rate"):
        run({"client.optimizer.lr_type": "poly", "client.optimizer.lr": 2e-5})

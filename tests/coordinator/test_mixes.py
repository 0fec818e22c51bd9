"""A random mix of an algorithm, mixins and features is refused by `check`, or works from training to the report.

A mix follows from its number alone. For more of them, here the first half of 1,000, and each one's verdict:

    MIXES=1000 MIXES_SHARD=0/2 pytest tests/coordinator/test_mixes.py -k works -s
"""

import os
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import easyfl_ext
from benchmarks import bits
from easyfl_ext import BaseClient, BaseServer, ConfigError, DataError, registry
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.server import MODEL

COUNT, QUICK = int(os.environ.get("MIXES", 60)), range(11, 13)
SHARD, SHARDS = map(int, os.environ.get("MIXES_SHARD", "0/1").split("/"))
#: An export to ONNX costs more than the rest of a mix, so one in so many makes it.
ONNX_EVERY = 40
ALGORITHMS = {name: registry.algorithms[name] for name in bits.ALGORITHMS}


def features(*names):
    return [(bits.FEATURES | bits.FURTHER_FEATURES)[name] for name in names]


RULES = ("equal", "median", "trimmed_mean", "krum", "multi_krum", "geometric_median", "centered_clipping", "nnm")
#: A mix takes one choice each from a few of these.
KINDS = [
    features("client_privacy", "no_noise", "adaptive_clipping", "sample_privacy", "sample_privacy"),
    [
        *features("lone_attack", "colluding_attack", "poisoning_attack", "alie", "sign_flip"),
        {"attack.type": "backdoor", "attack.share": 0.4},
    ],
    features("clock", "deadline", "absences"),
    [*features("codec", "fp16", "int8"), {"compression.upload": "int8", "compression.error_feedback": False}],
    features(*RULES),
    features("clip_norm"),
    [*features("dropout"), {"server.random_selection": False}, {"server.clients_per_round": 1}],
    features("batched", "batched", "unbatched"),
    [
        *features("test_in_client"),
        {"test_mode": "test_in_client", "server.test_all": False},
        {"server.test_every": 2},
        {"metrics": ["f1", "auc"]},
    ],
    [
        *features("adam"),
        {"client.local_steps": 2},
        {"client.local_epoch": 2},
        {"client.virtual_batch_multiplier": 2},
        {"client.optimizer.lr_type": "custom"},
        {"execution.mixed_precision": True},
    ],
    [
        {"data.validation_split": 0.25, "stop.patience": 1},
        {"data.validation_split": 0.25},
        {"stop.metric": "train/loss", "stop.target": 100.0},
    ],
    [{"execution.state_memory_mb": 0}, {"server.on_client_error": "skip"}, {"server.save_model_every": 1}],
]


class NoisyGradients(BaseClient):
    def pre_step(self):
        super().pre_step()
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.grad += 0.01 * torch.randn_like(weight)


class LastClients(BaseServer):
    def selection(self, clients, clients_per_round):
        self.selected_clients = list(clients)[-clients_per_round:]
        return self.selected_clients


class PlainMean(BaseServer):
    """As a program for EasyFL writes it."""

    def aggregation(self):
        models = list(self.get_client_uploads()[MODEL].values())
        self.set_model(self.aggregate(models, [1] * len(models)), load_dict=True)


USERS_MIXINS = {
    "noisy_gradients": {"client": NoisyGradients},
    "last_clients": {"server": LastClients},
    "plain_mean": {"server": PlainMean},
}


def sides_of(name):
    return list(USERS_MIXINS.get(name) or (side for side in ("client", "server") if getattr(ALGORITHMS[name], side)))


def drawn(number):
    """The parts of a mix: an algorithm on a problem, then what is laid over that."""
    draw = random.Random(number)
    algorithm = draw.choice([*ALGORITHMS, "fedavg", "fedavg", "mas"])
    problem = draw.choice([""] * 8 + ["images", "images", "tasks", "task_images"])
    if algorithm in bits.USUAL_PROBLEM and draw.random() < 0.8:
        problem = ""
    parts = [bits.settings_of(algorithm, problem)]
    if "task" in parts[0]["data.dataset"] and draw.random() < 0.5:
        parts.append({"client.task_weighting": draw.choice(["gradnorm", "uncertainty", "pcgrad"])})
    if parts[0].get("model") == "mlp" and draw.random() < 0.2:
        parts.append({"model_args.norm": "batch"})
    # These three need a model and data of their own.
    mixins = [name for name in (*ALGORITHMS, *USERS_MIXINS) if name not in ("sgdmf", "ffalora", "fedexlora")]
    for name in draw.sample(mixins, draw.choice([0, 0, 0, 1, 1, 1, 2])):
        sides = sides_of(name) if draw.random() < 0.9 else sides_of(name)[:1]
        parts.append({f"{side}.mixins": [name] for side in sides} | bits.OPTIONS.get(name, {}))
    parts += [draw.choice(kind) for kind in draw.sample(KINDS, draw.choice([1, 2, 2, 3, 4]))]
    return parts + [{"server.secure_aggregation": True, "server.clients_per_round": 100}] * (draw.random() < 0.2)


def joined(parts):
    mix = {"checkpoint.every": 1, "task_id": "whole"}
    for part in parts:
        mix |= {key: [*mix.get(key, ()), *value] if key.endswith("mixins") else value for key, value in part.items()}
    return mix


def register():
    bits.register_problems()
    for name, sides in USERS_MIXINS.items():
        for side, cls in sides.items():
            getattr(easyfl_ext, f"register_{side}")(cls, name=name)


def is_accepted(mix):
    try:
        easyfl_ext.check(mix)
    except (ConfigError, DataError):
        return False
    finally:
        assert not Path("runs").exists()
    return True


def run_and_copy(mix):
    """The result, and the folder that a kill just before the last checkpoint would have left."""
    add_round = Outputs.add_round

    def copying(self, row, is_last):
        add_round(self, row, is_last)
        if is_last:
            shutil.copytree("runs/whole", "killed")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outputs, "add_round", copying)
        return easyfl_ext.run(mix), Path("killed")


def exports(result, out, client=""):
    """False where the run has no such model: the global one is not whole, or that client has no personal one."""
    try:
        return (easyfl_ext.export(result.run_dir, out, client=client) / "model.safetensors").exists()
    except ConfigError as error:
        assert re.search("Give --client|no personal model for the client|never trained", str(error))
        return False


def assert_works(mix):
    result, killed = run_and_copy(mix)
    assert result.summary["status"] == "finished"
    assert bits.bits_of(easyfl_ext.resume(killed)) == bits.bits_of(result)
    # A private run whose guarantee covers no test figure evaluates only when it is asked for raw ones.
    figures = easyfl_ext.evaluate(result.run_dir, None if result.metrics else {"privacy.log_raw_figures": True})
    expected = {tag: value for tag, value in result.metrics.items() if value is not None}
    assert {tag: figures.get(tag) for tag in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    if not exports(result, "shared") or any(tag.startswith("personal/") for tag in result.metrics):
        has_trained = any(tag.startswith("train/") for row in result.history for tag in row)
        assert any(exports(result, "personal", cid) for cid in result.clients) or not has_trained
    easyfl_ext.report(result.run_dir, "report", figures=False)
    assert any(Path("report").iterdir())


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in range(SHARD, COUNT, SHARDS)]
)
def test_a_mix_is_refused_or_works(number, monkeypatch):
    register()
    if (number + 1) % ONNX_EVERY:
        monkeypatch.setitem(sys.modules, "onnxscript", None)
    mix = joined(drawn(number))
    accepted = is_accepted(mix)
    print(f"\n{number} is {'accepted' if accepted else 'refused'}: {mix}")
    if accepted:
        assert_works(mix)


@pytest.mark.parametrize(
    "mix",
    [
        {"algorithm": "ifca", "server.mixins": ["centralized"]},
        {"algorithm": "sgdmf", "server.mixins": ["centralized"]},
        {"algorithm": "sgdmf", "stop.metric": "train/loss", "stop.target": 1},
    ],
    ids=str,
)
def test_what_would_fail_in_mid_run_is_refused(mix):
    register()
    assert is_accepted(plain := bits.settings_of(mix["algorithm"])) and not is_accepted(plain | mix)


@pytest.mark.slow
def test_a_third_of_the_mixes_are_accepted():
    """Else refusing everything would pass."""
    register()
    assert sum(is_accepted(joined(drawn(number))) for number in range(45)) >= 15

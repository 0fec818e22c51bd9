"""`privacy.unit: client`: the mechanism is the one that the accountant was told of."""

import hashlib
import math
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import easyfl_ext
from benchmarks.privacy_audit import audit
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.errors import ConfigError
from easyfl_ext.privacy.accounting import Budget, close_epsilon, least_noise
from easyfl_ext.privacy.streams import poisson_sample, secret_streams
from easyfl_ext.transport.base import Transport
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.weights import snapshot, to_vector
from tests.privacy.support import PRIVATE, SEEDED, assert_confirmed, assert_deviation, crash, register_padded
from tests.support import (
    REPOSITORY,
    SIZES,
    assert_close,
    assert_identical,
    assert_same_run,
    differ,
    register_problem,
    run,
)
from tests.tools.test_report import Page

NO_NOISE = {"privacy.epsilon": None}
EVERYONE = NO_NOISE | {"server.rounds": 1, "privacy.clip_norm": 0.05}


def record_rounds(name="idle"):
    """Registers a server that lists a parameter before the first round and after each."""
    seen = []

    class Recording(BaseServer):
        def pre_run(self):
            self.post_train()

        def post_train(self):
            seen.append(snapshot(self._model)[name])

    easyfl_ext.register_server(Recording)
    return seen


def moves(model, settings):
    return to_vector(snapshot(run(settings).model)) - to_vector(snapshot(model))


def test_without_noise_or_clipping_it_is_the_plain_mean():
    register_problem()
    assert_close(run(NO_NOISE | {"privacy.clip_norm": 1e6}), run({"server.aggregation_strategy": "equal"}), 1e-6)


@pytest.mark.parametrize(
    "more",
    [{}, {"compression.upload": "topk", "compression.ratio": 0.5}, {"attack.type": "noise", "attack.share": 1}],
    ids=["plain", "codec", "attack"],
)
def test_a_client_moves_the_model_by_the_norm_over_the_expected_cohort(more):
    model, _ = register_problem()
    whole = moves(model, EVERYONE | more)
    register_problem(sizes=SIZES | {"d": 0})
    assert float((whole - moves(model, EVERYONE | more)).norm()) == pytest.approx(0.05 / 4, rel=1e-3)


def test_every_round_has_the_accounted_noise_with_or_without_clients():
    register_padded()
    seen, result = record_rounds(), run(SEEDED | {"server.dropout_rate": 0.6, "privacy.noise_seed": 2})
    privacy = result.summary["privacy"]
    assert {row["bytes/up"] > 0 for row in result.history} == {True, False}
    steps = [after - before for before, after in pairwise(seen)]
    for step, row in zip(steps, result.history, strict=True):
        assert_deviation(step, privacy["noise_multiplier"] * 0.5 / 2)
        assert_confirmed(row["privacy/epsilon"], privacy, row["round"] + 1)
    assert torch.corrcoef(torch.stack(steps)).triu(1).abs().max() < 0.03
    assert (privacy["sample_rate"], privacy["steps"], privacy["unit"]) == (0.5, 3, "client")
    assert 1.99 < privacy["epsilon"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epsilon", "rate", "rounds"), [(2, 1 / 30, 100), (0.3, 0.01, 200), (1, 1, 20), (8, 0.1, 500), (30, 0.5, 10)]
)
def test_googles_accountant_confirms_early_and_last_readings(epsilon, rate, rounds):
    budget = Budget(epsilon, 1e-5, rate, rounds, slack=0.005)
    privacy = {"noise_multiplier": least_noise(budget), "sample_rate": rate, "delta": 1e-5}
    for steps in (rounds // 10, rounds // 2, rounds):
        assert_confirmed(close_epsilon(steps, privacy["noise_multiplier"], budget), privacy, steps)


def test_secret_streams_are_the_cipher_chacha20():
    ciphers = pytest.importorskip("cryptography.hazmat.primitives.ciphers")
    keys = hashlib.blake2b(b"('round', 0)", key=b"key").digest()
    for stream, key in zip(secret_streams(b"key", ("round", 0)), (keys[:32], keys[32:]), strict=True):
        cipher = ciphers.Cipher(ciphers.algorithms.ChaCha20(key, bytes(16)), None)
        assert stream.bit_generator.random_raw(20).astype("<u8").tobytes() == cipher.encryptor().update(bytes(160))


def test_cohorts_are_poisson_samples():
    draws = [poisson_sample(20, 0.25, secret_streams(b"key", (place,))[0]) for place in range(3000)]
    taken = np.array([np.bincount(draw, minlength=20) for draw in draws])
    np.testing.assert_allclose(taken.mean(0), 0.25, atol=0.03)
    np.testing.assert_allclose(np.cov(taken.T), np.eye(20) * 0.25 * 0.75, atol=0.02)


@pytest.mark.slow
def test_a_run_samples_at_its_rate_and_in_secret():
    register_problem(sizes=dict.fromkeys(map(str, range(40)), 1))
    settings = {"privacy.clip_norm": 1, "server.clients_per_round": 4, "server.rounds": 60, "server.test_every": 60}
    settings |= NO_NOISE
    sizes = np.array([row["bytes/up"] for row in run(settings).history]) / (43 * 4)
    assert 3.2 < sizes.mean() < 4.8 and 2 < sizes.var() < 6
    register_problem()
    first, second = run(PRIVATE), run(PRIVATE)
    assert differ(first, second) and not (first.run_dir / "checkpoints" / "secret").exists()
    assert first.summary["privacy"]["guarantee"] == "holds"
    assert "does not cover any other figure (such as train/loss" in first.describe()


def test_a_resume_replays_the_lost_rounds(monkeypatch):
    register_padded()
    settings = PRIVATE | {"checkpoint.every": 0, "privacy.clip_quantile": 0.5, "privacy.count_noise": 5}
    seen = record_rounds()
    folder = crash(monkeypatch, settings)
    for change in ("server.rounds=4", "execution.threads=2", "execution.batched=true", "stop.metric=test/loss"):
        with pytest.raises(ConfigError, match="cannot change when a private run resumes"):
            easyfl_ext.resume(folder, [change])
    easyfl_ext.resume(folder)
    torch.testing.assert_close(seen[:3], seen[3:6], rtol=0, atol=0)


@pytest.mark.slow
def test_noise_on_another_sum_is_other_noise(monkeypatch):
    """Or whoever saw a round and its inexact replay could subtract the noise."""
    register_padded()
    seen, drift = record_rounds(), [0.0]

    class Drifting(BaseClient):
        def post_train(self):
            self.model.head.bias.data += drift[0]

    easyfl_ext.register_client(Drifting)
    folder = crash(monkeypatch, PRIVATE | {"checkpoint.every": 0, "server.clients_per_round": 4}, round_id=1)
    drift[0] = 1e-4
    easyfl_ext.resume(folder)
    assert torch.corrcoef(torch.stack([seen[1], seen[3]]))[0, 1].abs() < 0.03


KILLED = """
import os, signal, easyfl_ext
from easyfl_ext.schedules import SynchronousRounds
from tests.privacy.support import *
advance = SynchronousRounds.advance
def kill(self, driver):
    advance(self, driver)
    if driver.current_round == 2:
        torch.save(driver.model.state_dict(), "lost.pt")
        os.kill(os.getpid(), signal.SIGKILL)
SynchronousRounds.advance = kill
register_padded()
run(PRIVATE | {"checkpoint.every": 1}, task_id="killed")
"""


@pytest.mark.slow
def test_a_killed_run_ends_with_the_accounted_noise_and_releases_nothing_new(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    register_padded()
    result = easyfl_ext.resume("runs/killed")
    assert_identical(result, torch.load("lost.pt"))
    assert_deviation(result.model.idle, result.summary["privacy"]["noise_multiplier"] * 0.5 / 2 * math.sqrt(3))
    assert_confirmed(result.summary["privacy"]["epsilon"], result.summary["privacy"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        *("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fedrep", "fedper", "ditto"),
        *("fedsam", "fedlc", "fedbabu", "lgfedavg", "apfl", "pfedme", "perfedavg"),
    ],
)
def test_an_algorithm_is_private_and_resumes(algorithm, monkeypatch):
    register_padded()
    settings = SEEDED | {"algorithm": algorithm, "checkpoint.every": 1, "compression.upload": "int8"}
    settings["lgfedavg.global_param"] = ["head", "idle"]
    whole = run(settings)
    assert whole.model.idle.all() and whole.summary["privacy"]["steps"] == 3
    assert_same_run(whole, easyfl_ext.resume(crash(monkeypatch, settings)), personal=False)


def test_stacks_and_messages_give_the_ordinary_result(monkeypatch):
    register_problem(sizes=dict.fromkeys("abcdefgh", 8))
    settings = SEEDED | {"server.clients_per_round": 4, "privacy.clip_quantile": 0.5, "privacy.count_noise": 5}
    ordinary, stacked = run(settings), run(settings | {"execution.batched": True})
    assert "stacked" in (stacked.run_dir / "run.log").read_text().partition("Steps by path")[2]
    assert_close(ordinary, stacked)
    monkeypatch.setattr(Simulation, "train", Transport.train)
    assert_same_run(ordinary, run(settings))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["client", "sample"])
def test_workers_give_the_same_bits(unit):
    register_problem()
    settings = SEEDED | {"privacy.unit": unit, "algorithm": "fedper"}
    assert_same_run(run(settings), run(settings | {"execution.backend": "process", "execution.workers": 2}))


def test_clients_that_return_nan_neither_end_the_run_nor_change_the_noise():
    class Broken(BaseClient):
        def post_train(self):
            self.model.head.bias.data[0] = math.nan

    register_padded()
    easyfl_ext.register_client(Broken)
    result = run(SEEDED)
    assert result.model.head.bias.isfinite().all()
    assert_deviation(result.model.idle, result.summary["privacy"]["noise_multiplier"] * 0.5 / 2 * math.sqrt(3))


def test_the_norm_adapts_to_the_quantile():
    class Stepping(BaseClient):
        def train(self, conf, device):
            self.model.head.bias.data[0] += {"a": 1, "b": 2, "c": 3, "d": 4}[self.cid]

    register_problem()
    easyfl_ext.register_client(Stepping)
    settings = NO_NOISE | {"privacy.clip_quantile": 0.5, "privacy.clip_rate": 1, "server.rounds": 12}
    norms = [row["privacy/clip_norm"] for row in run(settings).history]
    assert norms[:2] == pytest.approx([0.1, 0.1 * math.exp(0.5)]) and 2 <= norms[-2] == norms[-1] < 3


@pytest.mark.slow
def test_the_count_and_declared_figures_get_their_shares_of_the_noise():
    tags, seen = [f"figure/{place}" for place in range(4000)], []

    class Acting(BaseServer):
        def figures_acted_on(self):
            return tags

        def post_train(self):
            seen.append(self.client_sums())

    register_padded()
    easyfl_ext.register_server(Acting)
    result = run(SEEDED | {"privacy.clip_quantile": 0.5, "privacy.count_noise": 2, "privacy.figure_share": 0.3})
    z, first = result.summary["privacy"]["noise_multiplier"], result.history[0]
    assert list(seen[0]) == tags and {weight for _, weight in seen[0].values()} == {2}
    z_figures = z / math.sqrt(0.3)
    assert_deviation(torch.tensor([total for sums in seen for total, _ in sums.values()]), z_figures)
    z_update = (z**-2 - z_figures**-2 - (2 * 2) ** -2) ** -0.5
    assert first["privacy/noise_std"] == pytest.approx(z_update * 0.5 / 2)
    assert_deviation(result.model.idle, math.hypot(*(row["privacy/noise_std"] for row in result.history)))


@pytest.mark.slow
def test_the_count_has_its_noise():
    register_problem()
    settings = {"privacy.clip_quantile": 0.5, "privacy.count_noise": 50, "privacy.clip_rate": 0.001}
    settings |= {"server.rounds": 200, "server.test_every": 200, "server.dropout_rate": 0.99}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("easyfl_ext.privacy.feature.least_noise", lambda *_: 1.0)
        patch.setattr("easyfl_ext.privacy.feature.close_epsilon", lambda *_: 1.0)
        norms = np.log([row["privacy/clip_norm"] for row in run(SEEDED | settings).history])
    assert np.diff(norms).std() / 0.001 == pytest.approx(50 / 2, rel=0.15)


def test_declared_figures_are_clipped_together():
    class Tracking(BaseClient):
        def post_train(self):
            self.track("x", {"a": 30, "b": 0.1, "c": math.nan}.get(self.cid, 0))
            self.track("y", 40 * (self.cid == "a"))

    class Acting(BaseServer):
        def figures_acted_on(self):
            return ["x", "y"]

    register_problem()
    easyfl_ext.register_client(Tracking)
    easyfl_ext.register_server(Acting)
    row = run(EVERYONE).history[0]
    assert (row["x"], row["y"]) == pytest.approx(((0.6 + 0.1) / 4, 0.8 / 4))


@pytest.mark.slow
def test_mas_groups_by_noisy_affinities():
    settings = SEEDED | {"algorithm": "mas", "data.num_of_clients": 4, "data.samples_per_client": 4}
    settings |= {"data.image_size": 16, "client.task_str": "sdn", "mas.merge_rounds": 2, "server.test_every": 3}
    # No client takes part, and still there is a table to group by.
    result = run(settings | {"server.dropout_rate": 0.999, "model_args.norm": "group"})
    affinity, stds = result.summary["affinity"], [row["privacy/noise_std"] for row in result.history]
    assert all(bool(score) == (source != target) for source in affinity for target, score in affinity[source].items())
    assert len(result.summary["groups"]) == 2 and "initial_metrics" not in result.summary
    assert stds[0] == stds[1] == pytest.approx(stds[2] / math.sqrt(0.9))


@pytest.mark.slow
def test_a_run_that_stops_early_reports_what_it_has_spent(monkeypatch):
    monkeypatch.setattr("easyfl_ext.privacy.feature.MOST_READINGS", 1)
    settings = {"data.num_of_clients": 4, "data.split_type": "iid", "stop.target": 0, "stop.metric": "test/accuracy"}
    x = torch.randn(40, 4)
    easyfl_ext.register_dataset(*[torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())] * 2)
    privacy = run(SEEDED | settings).summary["privacy"]
    assert privacy["steps"] == 1 and "test/*" in privacy["covered"]
    assert_confirmed(privacy["epsilon"], privacy)


@pytest.mark.slow
def test_the_canary_audit_passes_the_mechanism_and_catches_broken_ones():
    found = audit(600, {"privacy.noise_seed": 0})
    caught = {case for case, (bound, reported) in found.items() if bound > reported}
    assert "as it is" not in caught and caught >= {"no noise", "no clipping"}


@pytest.mark.slow
def test_a_report_draws_accuracy_against_epsilon():
    register_problem()
    for settings in (PRIVATE, PRIVATE | {"privacy.epsilon": 8}, {"server.clients_per_round": 2}):
        run(settings)
    assert "delta 1e-05; unit client; guarantee holds" in easyfl_ext.report("runs").text
    drawn = Page(Path("runs/report/report.html").read_text(encoding="utf-8")).pictures["Accuracy against epsilon"]
    assert {"2", "8", "epsilon"} <= set(drawn)
    assert [label.endswith("not private") for label in drawn if "(global)" in label] == [False, True]

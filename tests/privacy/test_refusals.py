"""What would void the guarantee is refused before training."""

from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext import BaseClient
from easyfl_ext.errors import ConfigError
from tests.privacy.support import SEEDED
from tests.support import assert_close, register_problem, run, seeded_model

SAMPLE = {"privacy.unit": "sample"}


def assert_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        run(SEEDED | settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"privacy.clip_norm": None}, "needs privacy.clip_norm"),
        ({"algorithm": "scaffold"}, "sends extras"),
        ({"algorithm": "fednova"}, "sends extras"),
        ({"algorithm": "feddyn"}, "must stay secret"),
        ({"attack.type": "alie", "attack.share": 0.25}, "waits for the honest"),
        ({"stop.patience": 2, "stop.metric": "train/loss"}, "stop on a figure"),
        ({"privacy.clip_quantile": 0.5}, "whole budget"),
        ({"privacy.turns": 2}, "privacy.unit=sample"),
    ],
)
def test_a_setting_is_refused(settings, reason):
    register_problem()
    assert_refused(settings, reason)


def test_batch_norm_is_refused_unless_it_stays_with_the_clients():
    register_problem(seeded_model(norm=True))
    assert_refused({}, "BatchNorm's statistics")
    assert_refused(SAMPLE, "BatchNorm mixes")
    assert not run(SEEDED | {"algorithm": "fedbn"}).model.encoder[1].running_mean.any()


def test_a_tables_statistics_must_be_declared_public():
    Path("t.csv").write_text(
        "site,x,y\n" + "".join(f"{'abcd'[row % 4]},{row % 9 / 4},{row % 7}.5\n" for row in range(40))
    )
    table = {"data.dataset": "table", "data.root": "t.csv", "data.targets": "y", "data.client_column": "site"}
    assert_refused(table, "public_statistics")
    privacy = run(SEEDED | table | {"privacy.public_statistics": True}).summary["privacy"]
    assert "preprocessing" in privacy["outside"] and "test/*" not in privacy["covered"]


@pytest.mark.parametrize(("unit", "units"), [("client", 4), ("sample", 48)])
def test_a_delta_of_one_over_the_units_is_refused(unit, units):
    register_problem()
    assert_refused({"privacy.unit": unit, "privacy.delta": 1 / units}, rf"one of the {units} {unit}s.*privacy.delta")
    below = {"privacy.unit": unit, "privacy.delta": 0.99 / units, "server.rounds": 1}
    assert run(SEEDED | below).summary["privacy"]["delta"] == 0.99 / units


def test_a_clients_own_weight_must_be_given_up():
    class Heavy(BaseClient):
        def post_train(self):
            self.aggregation_weight = 1.0 + (self.cid == "a")

    register_problem()
    easyfl_ext.register_client(Heavy)
    with pytest.raises(ConfigError, match="aggregation_strategy=equal"):
        run(SEEDED)
    given_up = run(SEEDED | {"server.aggregation_strategy": "equal"})
    easyfl_ext.register_client(BaseClient)
    assert_close(given_up, run(SEEDED))

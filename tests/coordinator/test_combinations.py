"""Mixins, attacks, defences and privacy beside each other."""

import pytest

import easyfl_ext
from easyfl_ext import ConfigError
from tests.plain_support import InOrder
from tests.support import assert_close, client_data, register_problem, run, seeded_model

CLIPPED = {"privacy.clip_norm": 1, "privacy.epsilon": None}


def test_dittos_personal_steps_do_not_count_for_scaffold():
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(InOrder(client_data()), InOrder(client_data(seed=1)))
    assert_close(run({"algorithm": "scaffold", "client.mixins": ["ditto"]}), run(algorithm="scaffold"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "mas", "client.mixins": ["scaffold"]}, "ScaffoldClient relies on run_epochs"),
        ({"algorithm": "sgdmf", "client.mixins": ["ditto"]}, "DittoClient relies on run_epochs"),
        ({"algorithm": "fednova", "client.mixins": ["fedrep"]}, "FedNovaClient relies on load_optimizer"),
        ({"algorithm": "fednova", "server.mixing": "nnm"}, "works through its weights"),
        ({"algorithm": "centralized", **CLIPPED}, "pools the clients"),
        ({"server.aggregation_strategy": "centered_clipping", "server.aggregation_args.radius": -1}, "above 0"),
        ({"attack.type": "noise", "attack.args.std": float("nan")}, "must be a number"),
        ({"server.mixing": 0.5}, "server.mixing cannot be"),
    ],
    ids=str,
)
def test_what_cannot_be_right_is_refused(settings, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run(settings)

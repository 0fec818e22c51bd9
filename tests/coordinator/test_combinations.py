"""Mixins, attacks, defences and privacy beside each other."""

import pytest

import easyfl_ext
from easyfl_ext import BaseServer, ConfigError
from easyfl_ext.server import MODEL
from tests.plain_support import InOrder
from tests.support import assert_close, client_data, differ, register_problem, run, seeded_model

CLIPPED = {"privacy.clip_norm": 1, "privacy.epsilon": None}


def test_a_private_run_sees_what_a_property_reads():
    class Watchful(BaseServer):
        @property
        def loss(self):
            return self.round_metrics["train/loss"]

        def should_stop(self):
            return self.loss < 0.1

    register_problem()
    easyfl_ext.register_server(Watchful)
    with pytest.raises(ConfigError, match="Watchful uses round_metrics"):
        run(CLIPPED)


def test_a_private_server_cannot_act_on_tests_of_the_clients_data():
    class Watchful(BaseServer):
        def track_test_results(self, results):
            if results["test_loss"] < 0.1:
                self.stop()

    register_problem()
    easyfl_ext.register_server(Watchful)
    with pytest.raises(ConfigError, match="Watchful uses track_test_results"):
        run(CLIPPED)


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_server_that_bypasses_the_defence_is_refused(hands_over):
    class Mine(BaseServer):
        def aggregation(self):
            self.set_model(self.combine(list(self.get_client_uploads()[MODEL].values())), load_dict=True)

        def first(self, models):
            return models[0]

        def by_rule(self, models):
            return self.aggregate(models, [1] * len(models))

        combine = by_rule if hands_over else first

    register_problem()
    easyfl_ext.register_server(Mine)
    if hands_over:
        assert differ(run({"server.aggregation_strategy": "median"}), run())
    else:
        with pytest.raises(ConfigError, match="bypasses"):
            run({"server.aggregation_strategy": "median"})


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

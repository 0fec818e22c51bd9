"""Mixins, attacks, defences and privacy beside each other, and beside programs that are older than they are."""

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
from easyfl_ext.server import MODEL
from tests.plain_support import InOrder
from tests.support import assert_close, assert_identical, client_data, differ, register_problem, run, seeded_model


def own_norm(conf):
    return conf.privacy.clip_norm


def post_train():
    """A script's own function, which shares a hook's name."""
    return run(privacy={"clip_norm": 0.01})


def test_a_section_that_a_helper_or_a_property_reads_stays_the_users_own():
    class Mine(BaseClient):
        @property
        def kind(self):
            return self.conf.attack.type

        def post_train(self):
            assert (own_norm(self.conf), self.kind) == (0.01, "mine")

    register_problem()
    plain = run()
    easyfl_ext.register_client(Mine)
    assert_identical(run(privacy={"clip_norm": 0.01}, attack={"type": "mine"}), plain)


def test_code_that_only_sets_privacy_does_not_turn_it_off():
    class Mine(BaseClient):
        def post_train(self):
            super().post_train()

    register_problem()
    easyfl_ext.register_client(Mine)
    assert "privacy" in post_train().summary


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
        run({"privacy.clip_norm": 1})


def test_a_private_server_cannot_act_on_tests_of_the_clients_data():
    class Watchful(BaseServer):
        def track_test_results(self, results):
            if results["test_loss"] < 0.1:
                self.stop()

    register_problem()
    easyfl_ext.register_server(Watchful)
    with pytest.raises(ConfigError, match="Watchful uses track_test_results"):
        run({"privacy.clip_norm": 1})


def test_a_privacy_section_without_a_budget_says_so(caplog):
    register_problem()
    run({"privacy.unit": "sample"})
    assert "not private" in caplog.text


def test_a_servers_own_key_named_mixing():
    class Mine(BaseServer):
        def post_train(self):
            self.track("rate", self.conf.server.mixing)

    register_problem()
    plain = run()
    easyfl_ext.register_server(Mine)
    own = run({"server.mixing": 0.5})
    assert own.history[0]["rate"] == 0.5
    assert_identical(own, plain)


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_server_that_bypasses_the_defence_is_told(caplog, hands_over):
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
    assert differ(run({"server.aggregation_strategy": "median"}), run()) == hands_over
    assert ("have no effect" in caplog.text) != hands_over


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
        ({"algorithm": "centralized", "privacy.clip_norm": 1}, "pools the clients"),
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

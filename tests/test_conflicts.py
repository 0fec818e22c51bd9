"""Every row of the table is refused by `check`, and a need that nobody declared is refused where it is used."""

import re
from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, Need
from easyfl_ext.cli import main
from easyfl_ext.conflicts import CONFLICTS, Setting
from easyfl_ext.coordinator.checks import refuse_at_sites
from easyfl_ext.server import MODEL
from tests import conflicts_page
from tests.algorithms.mas.mas_support import register_tasks
from tests.support import BASE, SIZES, differ, register_problem, run, seeded_model

CLIENT = {"privacy.epsilon": None, "privacy.clip_norm": 1}
SAMPLE = CLIENT | {"privacy.unit": "sample"}
FEW = {"a": 7, "b": 12}
MEDIAN = {"server.aggregation_strategy": "median"}
#: Keys that bring each setting about, on a problem whose held-out data belongs to its clients.
KEYS = {
    **dict.fromkeys((Setting.CLIENT_PRIVACY, Setting.EQUAL_NOISE, Setting.PRIVATE_STATISTICS), CLIENT),
    **dict.fromkeys((Setting.PRIVATE_TESTS, Setting.PRIVATE_HELD_OUT), CLIENT),
    **{Setting.SITES: {}, Setting.BATCH_NORM: {}},
    Setting.PRIVATE_GAPS: CLIENT | {"data.tasks_per_client": 2},
    Setting.UNSEEN_CLIENTS: {"data.unseen_clients": ["a"]},
    Setting.SAMPLE_PRIVACY: SAMPLE,
    Setting.ADAPTIVE_CLIPPING: {"privacy.clip_quantile": 0.5},
    Setting.LATE_SITES: {"server.turn_timeout": 5},
    Setting.MASKS: {"server.secure_aggregation": True},
    Setting.FEW_CLIENTS: {},
    Setting.SOME_CLIENTS: {"server.dropout_rate": 0.1},
    Setting.FIGURES_BY_CLIENT: {"test_method": "average", "test_mode": "test_in_client"},
    Setting.CLOCK: {"clock.speeds": "equal"},
    Setting.DEADLINE: {"clock.deadline": 5},
    Setting.OVER_SELECTION: {"clock.over_selection": 2},
    Setting.ABSENCES: {"clock.away_share": 0.5},
    Setting.ROBUST_RULE: MEDIAN,
    Setting.CLIPPING: {"server.clip_norm": 1},
    Setting.CODEC: {"compression.upload": "topk"},
    Setting.UPDATE_ATTACK: {"attack.type": "sign_flip", "attack.share": 0.5},
    Setting.ATTACK: {"attack.type": "label_flip", "attack.share": 0.5},
    Setting.STOP_ON_FIGURE: {"stop.target": 50, "stop.metric": "test/accuracy"},
    Setting.ORDERED_SELECTION: {"server.random_selection": False},
    Setting.SKIPPED_TIMEOUTS: {"server.turn_timeout": 5, "server.on_client_error": "skip"},
    Setting.BALANCED_CLASSES: {"client.class_weights": "balanced"},
    Setting.STOP_SECONDS: {"stop.seconds": 5},
    Setting.STOP_ON_CLIENTS: {"stop.target": 50, "stop.metric": "test/accuracy"},
    Setting.TASK_WEIGHTING: {"client.task_weighting": "uncertainty"},
    Setting.ACCUMULATION: {"client.virtual_batch_multiplier": 2},
    Setting.CUSTOM_RATE: {"client.optimizer.lr_type": "custom"},
    Setting.SPECIAL_OPTIMIZER: {"client.optimizer.type": "LBFGS"},
    Setting.LOCAL_PARTS: {"algorithm": "fedper"},
    Setting.FITTED_DATA: {"data": {"dataset": "table", "root": "t.csv", "targets": "y", "client_column": "site"}},
}


def refusal(subject, other):
    pair = {subject, other}
    if Setting.FITTED_DATA in pair:
        Path("t.csv").write_text("site,x,y\n" + "".join(f"{'abcd'[n % 4]},{n % 9 / 4},{n % 7}.5\n" for n in range(40)))
    elif Setting.PRIVATE_GAPS in pair:
        register_tasks()
    else:
        register_problem(seeded_model(norm=Setting.BATCH_NORM in pair), FEW if Setting.FEW_CLIENTS in pair else SIZES)
    easyfl_ext.register_server(type("Needy", (BaseServer,), {"needs": pair & set(Need)}))
    conf = BASE | KEYS.get(subject, {}) | KEYS.get(other, {})
    with pytest.raises(ConfigError) as raised:
        is_at_sites = pair & {Setting.SITES, Setting.LATE_SITES}
        refuse_at_sites(easyfl_ext.load_config(conf)) if is_at_sites else easyfl_ext.check(conf)
    return str(raised.value)


@pytest.mark.parametrize("row", CONFLICTS, ids=lambda row: f"{row.subjects[0].name}-{row.others[0].name}")
@pytest.mark.wide
def test_each_conflict_is_refused_with_its_reason_and_its_fix(row):
    pairs = {(subject, row.others[0]) for subject in row.subjects} | {(row.subjects[0], other) for other in row.others}
    for subject, other in pairs:
        assert f"{row.reason}. {row.fix}." in refusal(subject, other)
        easyfl_ext.reset()


def test_every_trait_is_in_some_conflict():
    assert {trait for row in CONFLICTS for trait in (*row.subjects, *row.others)} == {*Need, *Setting}


def test_the_docs_show_todays_table():
    assert conflicts_page.PAGE.read_text(encoding="utf-8") == conflicts_page.page(), conflicts_page.__doc__


def test_the_command_lists_every_conflict_as_the_docs_say(capsys):
    command, shown = re.search(r"\$ easyfl-ext (.*?)\n(.*?)```", conflicts_page.INTRODUCTION, re.DOTALL).groups()
    assert main(command.split()) == 2
    assert capsys.readouterr().err == shown


def test_the_command_gives_the_plan_and_writes_nothing(capsys):
    assert main(["check", "algorithm=feddyn", "server.rounds=7", "attack.type=noise", "attack.share=0.5"]) == 0
    plan = capsys.readouterr().out
    assert all(part in plan for part in ("server FedDynServer", "Rounds: 7,", "are hostile", "reads who took part"))
    assert list(Path().iterdir()) == []


def test_check_joins_what_the_config_shows_with_what_the_model_does():
    register_problem(seeded_model(norm=True))
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*stop.seconds.*BatchNorm mixes"):
        easyfl_ext.check(BASE | SAMPLE | {"stop.seconds": 5})


@pytest.mark.parametrize(
    ("base", "members", "settings", "reason"),
    [
        (BaseServer, {"selection": lambda self, clients, count: clients}, CLIENT, "Own.selection.*Poisson"),
        (BaseServer, {"aggregation": lambda self: None}, CLIENT, "before the noise"),
        (BaseServer, {"aggregation": lambda self: None}, MEDIAN, "bypasses"),
        (BaseServer, {"keep_uploads": True, "needs": ()}, CLIENT, "keep_uploads"),
        (BaseServer, {"track_test_results": lambda self, results: None}, CLIENT, "track_test_results"),
        (
            BaseServer,
            {"arrange_data": classmethod(lambda cls, data, conf: data), "needs": ()},
            CLIENT,
            "public_statistics",
        ),
        (BaseServer, {"needs": classmethod(lambda cls, conf: [Need.COHORT] * conf.server.rounds)}, CLIENT, "secret"),
        (BaseServer, {"needs": "cohort"}, {}, "must be a set of easyfl_ext.Need"),
        (BaseClient, {"train": lambda self, conf, device: None}, SAMPLE, "a way of its own"),
        (BaseClient, {"load_loader": lambda self, conf: []}, SAMPLE, "its own batches"),
    ],
)
def test_hooks_imply_needs_in_subclasses_too(base, members, settings, reason):
    register_problem()
    register = easyfl_ext.register_server if base is BaseServer else easyfl_ext.register_client
    register(type("Heir", (type("Own", (base,), members),), {"needs": ()}))
    with pytest.raises(ConfigError, match=reason):
        run(settings)
    assert not Path("runs").exists()


def test_rules_codecs_and_attacks_declare_needs():
    class Plain:
        needs = (Need.EXTRAS,)
        encode = decode = print

    register_problem()
    easyfl_ext.register_codec("plain", Plain)
    easyfl_ext.register_attack("nosy", type("Nosy", (easyfl_ext.Attack,), {"needs": {Need.COHORT}}))
    easyfl_ext.register_aggregation("asking", lambda updates: updates.values[0], needs={Need.QUESTIONS})
    used = {"compression.upload": "plain", "attack.type": "nosy", "server.aggregation_strategy": "asking"}
    with pytest.raises(ConfigError) as raised:
        easyfl_ext.check(BASE | CLIENT | used | {"attack.share": 0.5})
    assert all(f"{key}={name}, which" in str(raised.value) for key, name in used.items())


def read_in_a_helper(server):
    return server.round_metrics["train/loss"]


@pytest.mark.parametrize(
    ("use", "reason", "is_logging"),
    [
        (lambda self: len(self.selected_clients), "must stay secret", False),
        (lambda self: self.get_client_uploads(), "must stay secret", False),
        (lambda self: self.ask_clients("loss", self._clients), "ask_clients.*no noise", False),
        (lambda self: self._clients[0].train_loss, "a client's 'train_loss'", False),
        (lambda self: self.client_sums(), "figures_acted_on", True),
        (read_in_a_helper, "round_metrics.*only_logs", True),
        (lambda self: self.test_in_client(), "test_in_client", True),
        (lambda self: self.test_in_server(), "test_in_server", True),
        (lambda self: self._federation.transport, "_federation", True),
        (lambda self: self.test_data, "test_data", True),
    ],
)
@pytest.mark.wide
def test_a_private_server_is_stopped_at_what_it_did_not_declare(use, reason, is_logging):
    register_problem()
    easyfl_ext.register_server(type("Own", (BaseServer,), {"post_train": use}))
    with pytest.raises(ConfigError, match=reason):
        run(CLIENT)
    easyfl_ext.register_server(type("Own", (BaseServer,), {"post_train": use, "only_logs": True}))
    if is_logging:
        assert run(CLIENT).summary["status"] == "finished"
    else:
        with pytest.raises(ConfigError, match=reason):
            run(CLIENT)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda self: self.train_data.samples(self.cid), "train_data"),
        (lambda self: self.test_data.samples(self.cid), "test_data"),
        (lambda self: next(iter(self.train_loader)), "train_loader"),
        (lambda self: self.load_loader(self.conf).dataset, "train_loader"),
        (lambda self: self.training_loss(), "train_data"),
        (lambda self: self.train_loss, "train_loss"),
    ],
)
@pytest.mark.wide
def test_a_client_that_goes_round_dp_sgd_is_stopped_before_it_uploads(use, name):
    register_problem()
    settings = SAMPLE | {"privacy.vectorized": False, "client.local_test": True, "server.rounds": 1}
    easyfl_ext.register_client(type("Own", (BaseClient,), {"post_train": use}))
    with pytest.raises(ConfigError, match=f"Own's use of {name}"):
        run(settings | {"server.on_client_error": "skip"})
    easyfl_ext.register_client(type("Own", (BaseClient,), {"post_train": use, "only_logs": True}))
    logging = run(settings)
    easyfl_ext.register_client(BaseClient)
    assert not differ(logging, run(settings))


def test_a_mixin_that_only_logs_lifts_no_need_that_another_class_declares():
    register_problem()
    easyfl_ext.register_client(type("Logger", (BaseClient,), {"only_logs": True}), name="logger")
    with pytest.raises(ConfigError, match="FedLcClient, which reads its data"):
        easyfl_ext.check(BASE | SAMPLE | {"algorithm": "fedlc", "client.mixins": ["logger"]})


def test_what_a_server_takes_in_its_init_is_refused_before_training():
    class Own(BaseServer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.held = self.test_data

    register_problem()
    easyfl_ext.register_server(Own)
    with pytest.raises(ConfigError, match="use of test_data"):
        run(CLIENT)
    assert not list(Path().glob("runs/*/summary.json"))


def test_a_hook_that_the_built_in_test_calls_is_guarded():
    register_problem()
    easyfl_ext.register_server(type("Own", (BaseServer,), {"get_test_clients": read_in_a_helper}))
    with pytest.raises(ConfigError, match="use of round_metrics"):
        run(CLIENT | {"test_mode": "test_in_client"})


@pytest.mark.parametrize(("hook", "name"), [("post_train", "train_loss"), ("test", "train_data")])
def test_a_mixin_is_guarded_beside_a_client_with_its_own_train(hook, name):
    register_problem()
    easyfl_ext.register_client(type("Own", (BaseClient,), {hook: lambda self, *_: getattr(self, name)}), name="own")
    with pytest.raises(ConfigError, match=f"use of {name}"):
        run(
            SAMPLE
            | {"algorithm": "ditto", "client.mixins": ["own"], "client.local_test": True, "privacy.vectorized": False}
        )


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_server_that_declares_it_follows_the_rule_is_held_to_that(hands_over):
    class Mine(BaseServer):
        needs = (Need.SINGLE_UPLOADS,)

        def aggregation(self):
            models = list(self.get_client_uploads()[MODEL].values())
            self.set_model(self.aggregate(models, [1] * len(models)) if hands_over else models[0], load_dict=True)

    register_problem()
    easyfl_ext.register_server(Mine)
    if hands_over:
        assert differ(run(MEDIAN), run())
    else:
        with pytest.raises(ConfigError, match="bypasses"):
            run(MEDIAN)

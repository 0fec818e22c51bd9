"""A key that is set has an effect, or is refused."""

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, load_config, registry
from easyfl_ext.config.effects import EFFECTS, READERS
from easyfl_ext.planning.choices import problems
from easyfl_ext.version import begun_in
from tests.support import BASE, REPOSITORY, client_data, differ, register_problem, run, seeded_model

CLIPPED = {"privacy.epsilon": None, "privacy.clip_norm": 1}
OPTIMIZER = "client.optimizer"
#: A key, a value, the keys under which it is idle, and those under which it is read.
CASES = [
    ("data.alpha", 0.1, {"data.dataset": "mnist"}, {"data.split_type": "quantity"}),
    ("data.alpha", 0.1, {"data.split_type": "iid"}, {"data.split_type": None}),
    ("data.class_per_client", 3, {}, {"data.split_type": "class"}),
    ("data.min_size", 3, {"data.partition_file": "runs/a"}, {"data.partition_file": ""}),
    ("data.root", "table.csv", {}, {"data.dataset": "table"}),
    ("data.max_length", 16, {"data.dataset": "table"}, {"data.dataset": "text"}),
    ("data.taskonomy.unmasked", True, {"algorithm": "mas"}, {"data.dataset": "taskonomy"}),
    ("init_except", ["head"], {}, {"init_from": "runs/a"}),
    (
        "server.trim_ratio",
        0.1,
        {"server.aggregation_strategy": "krum"},
        {"server.aggregation_strategy": "trimmed_mean"},
    ),
    ("server.hostile_share", 0.1, {"server.aggregation_strategy": "median"}, {"server.mixing": "nnm"}),
    ("client.local_epoch", 2, {"client.local_steps": 3}, {"client.local_steps": None}),
    (f"{OPTIMIZER}.momentum", 0.5, {f"{OPTIMIZER}.type": "adam"}, {f"{OPTIMIZER}.type": "SGD"}),
    (f"{OPTIMIZER}.momentum", 0.5, {"algorithm": "fedrep"}, {"algorithm": "fedper"}),
    (f"{OPTIMIZER}.lr_gamma", 0.5, {}, {f"{OPTIMIZER}.lr_type": "exponential"}),
    (f"{OPTIMIZER}.lr_step_size", 2, {f"{OPTIMIZER}.lr_type": "exponential"}, {f"{OPTIMIZER}.lr_type": "step"}),
    ("client.minimum_learning_rate", 0.001, {}, {"algorithm": "mas"}),
    ("client.task_weighting_lr", 0.1, {"client.task_weighting": "pcgrad"}, {"client.task_weighting": "gradnorm"}),
    ("mas.min_gain", 0.2, {"algorithm": "mas", "mas.measure": "updates"}, {"mas.splits": "auto"}),
    ("client.lookahead_step", 2, {"algorithm": "mas", "mas.measure": "updates"}, {"mas.measure": "cosine"}),
    ("client.local_epoch", 2, {"algorithm": "sgdmf"}, {"client.local_steps": None}),
    ("client.rotate_loss", True, {"data.dataset": "mnist"}, {"data.dataset": "rooms"}),
    ("execution.workers", 2, {"execution.backend": "inline"}, {"execution.backend": "auto"}),
    ("tracking.sink_args.wandb", {"project": "study"}, {"tracking.sinks": ["mlflow"]}, {"tracking.sinks": ["wandb"]}),
    ("compression.ratio", 0.5, {"compression.upload": "int8"}, {"compression.upload": "topk"}),
    ("stop.metric", "test/loss", {"stop.seconds": 5}, {"stop.patience": 2}),
    ("attack.share", 0.5, {}, {"attack.type": "noise"}),
    ("attack.args", {"std": 1}, {}, {"attack.type": "noise"}),
    ("clock.spread", 2, {"clock.speeds": "equal"}, {"clock.speeds": "LogNormal"}),
    ("clock.period", 60, {}, {"clock.away_share": 0.5}),
    ("clock.encoding", "cp1252", {}, {"clock.speeds": "trace.csv"}),
    ("privacy.delta", 1e-7, CLIPPED, {"privacy.epsilon": 2}),
    ("privacy.clip_rate", 0.5, CLIPPED, {"privacy.clip_quantile": 0.5}),
    ("privacy.figure_share", 0.5, {**CLIPPED, "privacy.unit": "sample"}, {"privacy.unit": "client"}),
    ("privacy.turns", 3, CLIPPED, {"privacy.unit": "sample"}),
]


def found(*sources):
    return list(problems(load_config(*sources)))


def register_pool():
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(client_data({"a": 60})["a"], client_data({"a": 6}, 1)["a"])


@pytest.mark.parametrize(("key", "value", "idle", "read"), CASES, ids=[case[0] for case in CASES])
def test_a_key_is_refused_where_it_is_idle_and_only_there(key, value, idle, read):
    (sentence,) = found({**idle, key: value})
    assert sentence.startswith(f"{key} has no effect")
    assert not found({**idle, **read, key: value})


def test_the_table_names_real_keys_and_every_built_in_data_set():
    conf = load_config({"algorithm": "mas", "attack": {}, "clock": {}, "privacy.epsilon": None})
    for key in {key for effect in EFFECTS for key in effect.keys}:
        section = load_config({"algorithm": "gossip"}) if key.startswith("gossip.") else conf
        for name in key.split("."):
            section = section[name]
    assert READERS.keys() == set(registry.datasets)


def test_all_idle_keys_are_refused_at_once_and_leave_no_folder(tmp_path):
    register_pool()
    with pytest.raises(ConfigError, match=r"(?s)data\.alpha.*data\.root.*compression\.ratio"):
        run({"data.alpha": 0.1, "data.root": "here", "compression.ratio": 0.5})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keys", [{"data.alpha": 0.5}, {"data.class_per_client": 1}, {"attack.share": 0.2}])
def test_a_usual_value_that_is_written_without_its_switch_is_refused(keys):
    with pytest.raises(ConfigError, match="has no effect"):
        load_config({"data.dataset": "mnist", **keys})


def test_complete_configs_and_easyfls_sample_pass():
    for algorithm in registry.algorithms:
        assert not found(load_config({"algorithm": algorithm}))
    assert not found({"data": {"dataset": "cifar10", "split_type": "iid", "class_per_client": 1, "alpha": 0.5}})


@pytest.mark.parametrize("file", sorted(path.name for path in (REPOSITORY / "configs").glob("*.yaml")))
def test_no_ready_config_has_an_idle_key(file):
    assert not found(REPOSITORY / "configs" / file)


def test_a_later_source_that_turns_something_off_takes_its_keys_along():
    file = REPOSITORY / "configs/feddyn.yaml"
    conf = load_config(file, ["data.split_type=iid", "client.local_steps=3"])
    assert (conf.data.alpha, conf.client.local_epoch) == (0.5, 1) and not found(conf)
    assert load_config(file, ["data.split_type=quantity"]).data.alpha == 0.3
    assert found(file, ["data.split_type=iid", "data.alpha=0.1"])
    # Other data does not say that the skew should go.
    assert found({"data.alpha": 0.1}, ["data.dataset=mnist"])


def test_a_sweep_may_vary_the_switch_but_not_an_idle_key():
    register_pool()
    base = {**BASE, "server.rounds": 1, "data.num_of_clients": 2, "tracking.sinks": []}
    with pytest.raises(ConfigError, match=r"data\.alpha has no effect"):
        easyfl_ext.sweep(base, {"data.alpha": [0.1, 100]}, jobs=1)
    swept = easyfl_ext.sweep(base, ["data.split_type=iid,dir", "data.alpha=0.1"], jobs=1)
    assert [load_config(one.run_dir / "config.yaml").data.alpha for one in swept.runs] == [0.5, 0.1]


def test_a_class_may_declare_a_key_and_a_data_function_may_read_any():
    @easyfl_ext.register_client
    class Mine(BaseClient):
        def post_train(self):
            self.model.head.bias.data += self.conf.optimizer.lr_gamma

    register_problem()
    assert "config_keys" in found({f"{OPTIMIZER}.lr_gamma": 0.5})[0]
    Mine.config_keys = (f"{OPTIMIZER}.lr_gamma",)
    assert differ(*(run({f"{OPTIMIZER}.lr_gamma": gamma, "server.rounds": 1}) for gamma in (0.5, 0.9)))

    keys = {"data.alpha": 0.1, "data.root": "here"}
    assert len(found(keys)) == 2
    easyfl_ext.register_dataset(lambda conf: None)
    assert not found(keys)


def test_a_stored_run_keeps_its_idle_keys():
    with begun_in(2):
        conf = load_config({"data.dataset": "mnist", "data.alpha": 0.1}, ["data.split_type=iid"])
        assert conf.data.alpha == 0.1 and not list(problems(conf))

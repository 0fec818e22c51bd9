"""A built-in key always has its built-in meaning, and a slip in one never passes as a key of the user's own."""

import string
from dataclasses import dataclass, fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, load_config
from easyfl_ext.config.schema import PrivacyConfig
from tests.support import assert_identical, differ, register_problem, run

BUDGET = {"privacy.epsilon": 8, "privacy.clip_norm": 0.5}
PRIVACY_KEYS = {f"privacy.{field.name}": field.default for field in fields(PrivacyConfig)} | BUDGET


class Mine(BaseClient):
    pass


@st.composite
def slips(draw):
    """A privacy key, and the same with one letter left out, added, changed or swapped with the next."""
    key = draw(st.sampled_from(sorted(PRIVACY_KEYS)))
    place, letter = draw(st.integers(0, len(key) - 1)), draw(st.sampled_from(string.ascii_letters + "._- 1"))
    head, here, tail = key[:place], key[place], key[place + 1 :]
    typed = [head + tail, head + letter + here + tail, head + letter + tail, head + tail[:1] + here + tail[1:]]
    return key, draw(st.sampled_from([*typed, key + letter]).filter(lambda slip: slip != key))


@pytest.mark.parametrize("own_class", [None, Mine])
@pytest.mark.parametrize("others", [{}, BUDGET], ids=["alone", "in_a_budget"])
@settings(max_examples=60)
@given(slip=slips())
def test_any_slip_of_one_letter_in_a_privacy_key_is_refused(own_class, others, slip):
    key, typed = slip
    if own_class:
        easyfl_ext.register_client(own_class)
    with pytest.raises(ConfigError, match=r"Unknown key|must be|is a section"):
        load_config({**{other: value for other, value in others.items() if other != key}, typed: PRIVACY_KEYS[key]})


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"client.optimizer.learning_rate": 0.5}, "client.optimizer"),
        ({"attack": {"type": "noise", "mine": 1}}, "attack"),
        ({"fedprox.my_rate": 1}, "fedprox"),
        ({"client.local_epochs": 5}, "client.local_epoch"),
        ({"server.round": 5}, "server.rounds"),
        ({"sever": {"rounds": 5}}, "server"),
        ({"client.lr": 0.5}, "client.optimizer.lr"),
        ({"epsilon": 1}, "privacy.epsilon"),
        ({"server": {"privacy": {"epsilon": 1}}}, "privacy.epsilon"),
    ],
)
def test_a_near_miss_is_refused_beside_a_class_of_ones_own(keys, meant):
    easyfl_ext.register_client(Mine)
    with pytest.raises(ConfigError, match=f"Did you mean {meant}"):
        load_config(keys)


def test_a_class_may_declare_a_near_miss_but_not_a_key_of_a_feature(caplog):
    class Base(BaseClient):
        config_keys = ("client.lr", "privacy.mine")

    @easyfl_ext.register_client
    class Declares(Base):
        config_keys = ("sever",)

        def post_train(self):
            self.track("sum", self.conf.lr + self.conf.sever.rounds)

    register_problem()
    assert run({"client.lr": 2, "sever.rounds": 3, "server.rounds": 1}).history[0]["sum"] == 5
    assert "Unknown key" not in caplog.text
    with pytest.raises(ConfigError, match=r"Unknown key privacy\.mine"):
        load_config({**BUDGET, "privacy.mine": 1})


def test_an_algorithm_takes_only_the_keys_that_it_declares():
    easyfl_ext.register_algorithm("mine", client=Mine, defaults={"client.warm_up": 1})
    assert load_config({"algorithm": "mine", "client.warm_up": 2}).client.warm_up == 2
    for algorithm in ("mine", "fedprox"):
        with pytest.raises(ConfigError, match=r"Unknown key client\.cool_down"):
            load_config({"algorithm": algorithm, "client.cool_down": 2})


def test_the_keys_of_easyfls_applications_pass():
    easyfl_ext.register_client(Mine)
    client = ["model", "gaussian", "image_size", "random_selection", "momentum_update", "test_every", "buc.batch_size"]
    keys = dict.fromkeys(["tid", "server.save_predictor", *(f"client.{name}" for name in client)], 1)
    assert load_config({**keys, "server.aggregation_stragtegy": "equal"}).server.aggregation_strategy == "equal"


def test_a_class_that_reads_built_in_keys_changes_none_of_them():
    class Reads(BaseServer):
        def post_train(self):
            conf = self.conf
            self.summary["read"] = [conf.privacy.epsilon, conf.attack.type, conf.init_from, conf.server.client_share]

    register_problem()
    keys = {**BUDGET, "privacy.noise_seed": 1, "attack": {"type": "sign_flip", "share": 0.25}}
    keys |= {"server.client_share": 0.5, "init_from": str(run().run_dir), "execution.batched": False}
    built_in = run(keys)
    easyfl_ext.register_server(Reads)

    assert_identical(run(keys), built_in)
    assert differ(run({**keys, "privacy.epsilon": None}), built_in)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"metrics": ["f1", "acu"]}, "acu"), ({"fedbuff": 10}, "is a section"), ({"server.mixing": 0.5}, "cannot be")],
)
def test_a_bad_value_is_refused_beside_a_class_of_ones_own(keys, cause):
    register_problem()
    easyfl_ext.register_client(Mine)
    with pytest.raises(ConfigError, match=cause):
        run(keys)


@pytest.mark.parametrize("name", ["privacy", "attack", "metrics"])
def test_an_algorithms_options_cannot_take_a_built_in_sections_name(name):
    @dataclass
    class Options:
        epsilon: float = 1.0

    easyfl_ext.register_algorithm(name, client=Mine, options=Options)
    with pytest.raises(ConfigError, match="cannot be named"):
        load_config()


@pytest.mark.parametrize("keys", [{"privacy.unit": "sample"}, {"privacy.clip_norm": 1}, {"privacy": None}])
def test_a_budget_needs_its_epsilon_written_out(keys):
    with pytest.raises(ConfigError, match="no epsilon"):
        load_config(keys)
    assert load_config(load_config(keys, ["privacy.epsilon=null"])).privacy.epsilon is None


@pytest.mark.parametrize("epsilon", [1, 4.0])
def test_sgdmfs_epsilon_is_refused_where_it_adds_no_noise(epsilon):
    with pytest.raises(ConfigError, match="only under algorithm=sgdmf"):
        load_config({"sgdmf.epsilon": epsilon})
    assert "epsilon" not in load_config({**BUDGET, "sgdmf.epsilon": epsilon}).sgdmf


def test_another_algorithms_config_keeps_sgdmfs_default_budget():
    easyfl_ext.register_server(type("Own", (BaseServer,), {}))
    assert load_config(load_config(load_config()), ["algorithm=sgdmf"]).sgdmf.epsilon == 4


def test_a_count_of_clients_is_not_taken_for_a_share_nor_hidden_by_one():
    register_problem()
    with pytest.raises(ConfigError, match=r"client_share=1\.0"):
        load_config(None, ["server.clients_per_round=1.0"])

    one = load_config(load_config({"server.client_share": 1.0}), ["server.clients_per_round=1"]).server
    assert (one.client_share, one.clients_per_round) == (None, 1)
    assert load_config({"server.clients_per_round": 1}, ["server.client_share=0.5"]).server.client_share == 0.5


@pytest.mark.parametrize("section", ["privacy", "sgdmf"])
def test_a_blank_budget_is_not_taken_for_null(section, tmp_path):
    file, algorithm = tmp_path / "budget.yaml", ["algorithm=sgdmf"] * (section == "sgdmf")
    for text in (f"{section}:\n  epsilon:\n  delta: 0.001", f"{section}.epsilon:", f"{section}: {{epsilon}}"):
        file.write_text(text)
        with pytest.raises(ConfigError, match=f"{section}.epsilon is left blank"):
            load_config(file, algorithm)
    with pytest.raises(ConfigError, match=f"^{section}.epsilon is left blank"):
        load_config(None, [*algorithm, f"{section}.epsilon="])
    assert load_config(None, [*algorithm, f"{section}.epsilon=null"])[section].epsilon is None

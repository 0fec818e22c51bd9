import copy
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import omegaconf
import pytest
import torch
from omegaconf import OmegaConf

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, load_config, option
from easyfl_ext.cli import main
from easyfl_ext.config.building import as_config
from easyfl_ext.config.resolve import as_tree, full_schema, read_layers
from easyfl_ext.config.settings import flatten
from easyfl_ext.storage.run_folder import RunFolder
from tests.support import BASE, REPOSITORY, assert_identical, register_problem, run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["server.round=3"], "Unknown key server.round. Did you mean server.rounds?"),
        (["client.lr=0.1"], "Did you mean client.optimizer.lr?"),
        (["sever.rounds=3"], "Did you mean server?"),
        (["server.rounds=many"], "server.rounds must be a whole number, not 'many'"),
        (["server.rounds=2.5"], "server.rounds must be a whole number"),
        (["server.rounds=true"], "server.rounds must be a whole number"),
        (["server.rounds=0"], "server.rounds must be at least 1, not 0"),
        (["client.optimizer.lr=.nan"], "must be a finite number"),
        (["client.drop_last=maybe"], "must be true or false"),
        (["data.train_test_split=1.5"], "must be at most 1 and above 0"),
        (["client.optimizer=Adam"], "client.optimizer is a section"),
        (["client.optimizer.type=Adan"], "Did you mean 'Adam'?"),
        (["algorithm=fedprocks"], "Did you mean 'fedprox'?"),
        (["model=lennet"], "Did you mean 'lenet'?"),
        (["data.dataset=fashionmnist"], "Did you mean 'fashion_mnist'?"),
        (["model=mlp", "model_args.hiden=[3]"], "Did you mean 'hidden'?"),
        (["model=mlp", "model_args.hidden=wide"], "cannot be built with model_args"),
        (["device=gpu"], "Choices: auto, cpu, cuda"),
        (["client.tasks=[a"], "Close its brackets"),
        (["seed=${nothing}"], "seed cannot be used"),
        (["task_id=../up"], "must be a folder's name"),
        (["seed=1", "rounds"], "Write key=value"),
        (["missing.yaml"], "missing.yaml cannot be read"),
        (["execution.address=localhost:1"], "Set execution.backend=ray"),
    ],
)
def test_a_mistake_exits_2_with_its_fix_and_leaves_nothing(words, message, capsys):
    assert main(["run", *words]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nserver:\n  rounds: 2\n   test_every: 1\n", "line 4"),
        ("seed: 1\nserver:\n\trounds: 2\n", "line 3"),
        ("seed: 1\nmodel: mlp\nseed: 2\n", "line 3"),
        ("- seed\n", "'key: value' lines"),
        ("seed:1\n", "a space after each colon"),
    ],
)
def test_broken_yaml_names_its_line(text, message):
    Path("conf.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config("conf.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_editors_save_it(encoding):
    text = "task_id: Zoë\r\nserver:\r\nclient:\r\n  optimizer: {lr: 1e-3, type: adam}\r\n"
    Path("conf.yaml").write_bytes(text.encode(encoding))
    conf = load_config("conf.yaml")
    assert (conf.task_id, conf.client.optimizer.lr, conf.client.optimizer.type) == ("Zoë", 0.001, "Adam")


def test_the_command_line_wins_over_the_file_over_the_algorithm_over_the_schema():
    Path("conf.yaml").write_text("algorithm: mas\nclient: {batch_size: 5, local_epoch: 5}\n")
    conf = load_config("conf.yaml", ["client.local_epoch=7", "task_id=007"])
    assert (conf.client.local_epoch, conf.client.batch_size, conf.client.optimizer.lr, conf.seed) == (7, 5, 0.1, 0)
    assert conf.task_id == "007"


@pytest.mark.parametrize(("given", "seen"), [("y", "y"), ("true", "y"), ("n", "n"), ("false", "n")])
def test_lookahead_is_y_or_n(given, seen):
    assert load_config(None, [f"client.lookahead={given}"]).client.lookahead == seen


def test_easyfls_keys_are_understood_or_warned_of(caplog):
    register_problem()
    run({"gpu": 0, "device": "auto", "distributed": {"backend": "nccl"}, "server.track": False})
    assert "EasyFL's key distributed" in caplog.text
    assert "EasyFL's key server.track" in caplog.text
    assert load_config({"gpu": 0}).device == "cpu"
    assert (load_config({"gpu": 4}).device, load_config({"gpu": 4}).execution.workers) == ("cuda", 4)


def test_an_unknown_key_passes_to_a_users_own_class_with_a_warning(caplog):
    @easyfl_ext.register_client
    class Mine(BaseClient):
        def post_train(self):
            self.track("mine", self.conf.my_key + self.conf.mine.other)

    register_problem()
    assert run({"client.my_key": 2, "mine.other": 3}).history[0]["mine"] == 5
    assert "Unknown key client.my_key is passed on" in caplog.text


def test_an_algorithms_options_are_typed_and_checked():
    @dataclass
    class Options:
        needed: int
        share: float = option(0.5, at_most=1)

        def __post_init__(self):
            if self.needed == 13:
                raise ValueError("not thirteen")

    easyfl_ext.register_algorithm("mine", client=type("Mine", (BaseClient,), {}), options=Options)
    assert load_config({"algorithm": "mine"}, ["mine.needed=2"]).mine == {"needed": 2, "share": 0.5}
    mistakes = {"seed=1": "mine.needed has no default", "mine.needed=13": "not thirteen"}
    mistakes |= {"mine={needed: 1, share: 2}": "at most 1", "mine={needed: 1, shar: 1}": "Did you mean mine.share"}
    for override, message in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            load_config({"algorithm": "mine"}, [override])


def test_run_leaves_its_config_alone_and_the_stored_one_repeats_it():
    conf = {**BASE, "model": "mlp", "data": {"samples_per_client": 8}, "client": {"optimizer": {"momentum": 0.5}}}
    before = copy.deepcopy(conf)
    result = easyfl_ext.run(conf)
    assert conf == before
    assert "task_id" not in (result.run_dir / "config.yaml").read_text()
    assert_identical(easyfl_ext.run(result.run_dir / "config.yaml"), result)


def test_the_reference_lists_every_core_key_with_its_default():
    page = (REPOSITORY / "docs/reference/config.md").read_text()
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", page, re.MULTILINE))
    sections = set(easyfl_ext.registry.algorithms)
    keys = {key: entry for key, entry in flatten(full_schema()).items() if key.partition(".")[0] not in sections}
    assert {key: OmegaConf.create(f"v: {value}").v for key, value in listed.items()} == {
        key: entry.default for key, entry in keys.items()
    }


def test_dotted_keys_work_within_a_section_but_not_within_a_value():
    conf = load_config({"client": {"optimizer.lr": 0.5}, "data": {"target_types": {"a.b": "regression"}}})
    assert (conf.client.optimizer.lr, conf.data.target_types) == (0.5, {"a.b": "regression"})


def test_torch_and_numpy_values_become_plain_ones():
    conf = load_config({"device": torch.device("cpu"), "client.task_weights": np.array([1.0, 2.0])})
    assert (conf.device, conf.client.task_weights) == ("cpu", [1, 2])


@pytest.mark.wide
@pytest.mark.parametrize("text", ["1.10", "010", "no", "On", "12:30", "1e3", "0x1F", "1_000", ".5", "2024-01-02"])
def test_text_keys_keep_what_was_typed(text):
    Path("conf.yaml").write_text(
        f"task_id: &name {text}\ndata.root: *name\nmodel_args: {{depth: 1e3}}\n"
        f"data:\n  <<: {{client_column: {text}}}\n  targets:\n  - {text}\n  target_types: {{{text}: regression}}\n"
    )
    conf = load_config("conf.yaml", [f"data.features=[{text}, b]", f"data={{categories: {text}}}"])
    data = conf.data
    names = [conf.task_id, data.root, data.client_column, *data.targets, *data.target_types, *data.categories]
    assert names == [text] * 6 and data.features == [text, "b"] and conf.model_args == {"depth": 1000}
    Path("again.yaml").write_text(OmegaConf.to_yaml(conf))
    assert load_config("again.yaml") == conf


def test_null_choices_and_references_keep_their_meaning_in_text_keys():
    Path("conf.yaml").write_text("seed: 4\ntask_id: s${seed}\nmodel: null\nclient: {lookahead: yes}\n")
    conf = load_config("conf.yaml")
    assert (conf.task_id, conf.model, conf.client.lookahead) == ("s4", "", "y")


def test_a_config_in_a_code_page_is_read_with_a_warning(caplog):
    Path("conf.yaml").write_bytes("task_id: первый опыт\n".encode("cp1251"))
    assert load_config("conf.yaml").task_id == "первый опыт" and "cp1251" in caplog.text


@pytest.mark.parametrize("source", [{"server.clients_per_round": 1.0}, ["server.clients_per_round=1.0"]])
def test_clients_per_round_of_1_point_0_is_refused(source):
    assert load_config({"server.clients_per_round": 2.0}).server.clients_per_round == 2
    with pytest.raises(ConfigError, match="looks like a share"):
        load_config(None, source)


@pytest.mark.parametrize("key", ["seed", "server.rounds", "client.optimizer.lr", "model_args.hidden", "task_id"])
def test_a_huge_whole_number_is_refused(key):
    for source in ({key: 10**5000}, {key: [-(10**400)]}):
        with pytest.raises(ConfigError, match="too large"):
            load_config(source)


@pytest.mark.parametrize("key", ["data.num_of_clients", "data.image_size", "execution.threads"])
def test_a_size_that_torch_cannot_hold_is_refused_and_a_long_seed_is_not(key):
    assert load_config({"seed": 2**127}).seed == 2**127
    with pytest.raises(ConfigError, match=f"{key} is too large"):
        load_config(None, [f"{key}=1e30"])


def test_a_wide_config_is_read_and_a_bomb_of_aliases_is_not():
    names = [f"gene{place}" for place in range(10_500)]
    Path("conf.yaml").write_text(f"data:\n  features: [{','.join(names)}]\n")
    assert read_layers("conf.yaml")["data"]["features"] == names
    if omegaconf.__version__ >= "2.4":
        levels = "".join(f"k{level + 1}: &k{level + 1} [{f'*k{level},' * 9}]\n" for level in range(9))
        Path("conf.yaml").write_text(f"k0: &k0 1\n{levels}")
        with pytest.raises(ConfigError, match="exceed"):
            load_config("conf.yaml")


def test_the_table_keys_keep_names_as_typed_and_a_users_own_values_as_they_are():
    assert load_config(None, ["data.columns=[010, no, 7]"]).data.columns == ["010", "no", "7"]
    data = load_config(None, ["data.columns=[0, 2]", "data.missing_values=mean"]).data
    assert (data.columns, data.missing_values) == ([0, 2], "mean")


def test_public_ids_and_a_lone_missing_code_stay_as_typed():
    conf = load_config(None, ["sgdmf.user_ids=[010, 011]", "sgdmf.item_ids=[1.10, no]", "data.missing_values=077"])
    assert (conf.sgdmf.user_ids, conf.sgdmf.item_ids) == (["010", "011"], ["1.10", "no"])
    assert conf.data.missing_values == "077"


@pytest.mark.parametrize(
    "settings",
    [
        {"task_id": "a\nalgorithm: b", "metrics": None, "model_args": {"sizes": [1, {"a": 1.0}], "none": {}}},
        {"algorithm": "mas", "client.task_weights": {"s": 1}, "execution.batched": True, "data.root": r"\${a}"},
        {"model": "a\nseed: 1\n\nb " * 9, "init_except": ["a\nb", "c"], "metrics": ["f1", "auc"]},
    ],
)
def test_the_stored_config_is_what_omegaconf_makes_of_the_same_values(settings, tmp_path):
    conf, folder = load_config(settings), RunFolder(tmp_path)
    tree = OmegaConf.to_container(conf)
    assert repr(as_tree(conf)) == repr(tree) == repr(OmegaConf.to_container(as_config(tree)))
    assert all(repr(OmegaConf.select(conf, key)) == repr(value).replace("\\\\", "") for key, value in settings.items())

    folder.write_json(folder.manifest, {})
    folder.write_config(conf)

    del tree["task_id"]
    assert folder.config.read_text() == OmegaConf.to_yaml(tree)
    assert folder.read_config() == tree

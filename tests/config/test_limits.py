"""What could take all the memory or time there is gets a refusal that states the limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from easyfl_ext import ConfigError, load_config
from easyfl_ext.config.references import interpolate
from tests.support import run


def multiplying(levels, as_list):
    def of(level):
        return [f"${{model_args.a{level}}}"] * 9 if as_list else f"${{model_args.a{level}}}" * 9

    return {"a0": "x" * 999} | {f"a{level + 1}": of(level) for level in range(levels)}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("order", [list, reversed])
def test_references_that_multiply_are_refused(as_list, order):
    with pytest.raises(ConfigError, match="250,000 letters"):
        load_config({"model_args": dict(order(multiplying(20, as_list).items()))})


def test_too_many_references_and_too_long_a_chain_are_refused():
    with pytest.raises(ConfigError, match="up to 200 references"):
        load_config({"model_args.many": ["${seed}"] * 201})
    with pytest.raises(ConfigError, match="through up to 10 others"):
        load_config({"model_args": {f"a{place}": f"${{.a{place + 1}}}" for place in range(30)} | {"a30": 1}})
    with pytest.raises(ConfigError, match=r"model_args\.a cannot be used"):
        load_config({"model_args": {"a": "${.b}", "b": "${.a}"}})


@settings(max_examples=40)
@given(data=st.data())
def test_references_mean_what_they_do_in_omegaconf(data):
    tree = {"k0": data.draw(st.sampled_from([1, "a\\${b}", [2, "c"], {"d": None}]))}
    for number in range(1, 5):
        one, other = (f"k{data.draw(st.integers(0, number - 1))}" for _ in range(2))
        forms = [f"${{{one}}}", [f"${{{one}}}", {"e": f"${{...{other}}}"}], f"${{oc.select:{one},7}}", "\\${k0}"]
        tree[f"k{number}"] = data.draw(st.sampled_from(forms))
    tree = dict(data.draw(st.permutations(list(tree.items()))))

    assert interpolate(tree) == OmegaConf.to_container(OmegaConf.create(tree), resolve=True)


def test_deep_nesting_is_refused(tmp_path):
    endless = {}
    endless["model_args"] = endless
    (file := tmp_path / "deep.yaml").write_text("model_args: " + "[" * 1000 + "]" * 1000)
    for source in (endless, {".".join("a" * 2000): 1}, [".".join("a" * 2000) + "=1"], file):
        with pytest.raises(ConfigError, match=r"over 32 deep|cannot be read"):
            load_config(source)


@pytest.mark.parametrize(
    "keys",
    [
        {"data.num_of_clients": 10**12, "attack.type": "noise"},
        {"data.num_of_clients": 10**12, "algorithm": "centralized"},
        {"data.num_of_clients": 10**12, "algorithm": "powerofchoice"},
        {"algorithm": "ifca", "ifca.clusters": 10**12},
    ],
)
def test_a_count_that_no_memory_holds_is_refused(keys):
    with pytest.raises(ConfigError, match="MiB of memory"):
        run({"model": "mlp", "data.image_size": 4, "data.samples_per_client": 8, **keys})

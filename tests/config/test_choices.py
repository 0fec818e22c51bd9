"""What is registered is used, or the run is refused."""

import pytest

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, load_config, registry
from easyfl_ext.algorithms.fedprox import FedProxClient
from easyfl_ext.planning.choices import choose_classes, choose_named, problems
from easyfl_ext.version import begun_in
from tests.support import Net, register_problem, run


class Unrelated(BaseClient):
    pass


class Related(FedProxClient):
    pass


def client_of(**keys):
    return choose_classes(load_config(keys))[0]


def test_an_unnamed_client_is_used_where_it_builds_on_the_algorithms():
    easyfl_ext.register_client(Unrelated)
    assert client_of() is Unrelated
    easyfl_ext.register_client(Related)
    easyfl_ext.register_client(Related, name="related")
    assert client_of(algorithm="fedprox") is client_of(algorithm="related") is Related
    assert client_of(client={"name": "related"}) is Related


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": "fedprox"}, "client Unrelated is passed over under 'fedprox', as it does not subclass FedProx"),
        ({"client.name": "related"}, "client Unrelated is passed over under 'fedavg', as client.name is 'related'"),
        ({"model": "mlp"}, "model is passed over, as model is 'mlp'"),
        ({"model": "hf"}, "model is passed over, as model is 'hf'"),
        ({"data.dataset": "synthetic"}, "data set is passed over, as data.dataset is 'synthetic'"),
    ],
)
def test_what_would_be_passed_over_is_refused(keys, message):
    register_problem()
    easyfl_ext.register_client(Unrelated)
    easyfl_ext.register_client(Related, name="related")
    with pytest.raises(ConfigError, match=message):
        run(keys)


@pytest.mark.parametrize(("name", "version"), [("byol", 3), ("xception", 3), ("hf", 2)])
def test_a_name_may_label_an_unnamed_model(name, version):
    easyfl_ext.register_model(Net)
    with begun_in(version):
        conf = load_config({"model": name})
        assert not list(problems(conf))
        assert choose_named(registry.models, "model", conf, "mlp") == (Net, name)


def test_a_class_with_an_algorithms_name_is_refused_but_in_a_stored_run():
    easyfl_ext.register_client(Unrelated, name="fedsam")
    with pytest.raises(ConfigError, match="'fedsam' is also an algorithm's name"):
        run(algorithm="fedsam")
    with begun_in(2):
        assert client_of(algorithm="fedsam") is Unrelated


def test_a_method_that_nearly_has_a_hooks_name_is_pointed_out(caplog):
    for algorithm in registry.algorithms:
        client_of(algorithm=algorithm)
    assert not caplog.records

    easyfl_ext.register_client(type("Mine", (BaseClient,), dict.fromkeys(["pretrain", "train_head"], lambda _: None)))
    easyfl_ext.register_server(type("Own", (BaseServer,), {"aggregaton": lambda _: None}))
    client_of()
    assert caplog.messages == [
        "Mine.pretrain is no hook, so the run never calls it. Did you mean pre_train?",
        "Own.aggregaton is no hook, so the run never calls it. Did you mean aggregation?",
    ]

"""What must hold under every classification algorithm, and how their figures are reported."""

import statistics

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import FederatedTensorDataset
from easyfl_ext.server import MODEL
from tests.plain_support import server_of
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    QUICK_ALGORITHMS,
    SIZES,
    Net,
    assert_close,
    assert_identical,
    client_data,
    differ,
    mostly_slow,
    needs_fashion_mnist,
    register_problem,
    run,
    seeded_model,
    shared_data,
)

ONLY_PERSONAL = {"fedbn", "fedper", "fedrep", "local", "lgfedavg", "fedproto", "matfl"}
PERSONAL = ONLY_PERSONAL | {"ditto", "fedbabu", "apfl", "pfedme", "perfedavg", "ifca", "fedhca2", "gossip"}
#: One of each kind that takes the batched path: plain, with a penalty, with a state, and with a part kept.
STACKED = ("fedavg", "fedprox", "scaffold", "fedper")
ONE_CORE = {"device": "cpu", "execution.backend": "inline", "execution.threads": 1}

every_algorithm = pytest.mark.parametrize("algorithm", CLASSIFICATION_ALGORITHMS)


def accuracy_of(result):
    return result.metrics.get("personal/accuracy", result.metrics.get("test/accuracy"))


@pytest.mark.slow
@every_algorithm
def test_runs_with_no_further_key(algorithm):
    result = easyfl_ext.run({"algorithm": algorithm, "server": {"rounds": 1}})

    assert result.summary["status"] == "finished"
    assert accuracy_of(result) > 0


@pytest.mark.slow
@every_algorithm
def test_learns_on_fashion_mnist(algorithm):
    needs_fashion_mnist()
    data = {"dataset": "fashion_mnist", "data_amount": 0.04, "num_of_clients": 4, "train_test_split": 0.8}
    model = {"model": "mlp", "model_args": {"hidden": [64], "norm": "batch" if algorithm == "fedbn" else "none"}}
    server = {"rounds": 4, "clients_per_round": 4, "test_every": 4}

    result = easyfl_ext.run({"algorithm": algorithm, "data": data, "server": server, **model, **ONE_CORE})

    # The split is iid, so a personal model gains nothing by guessing its client's commonest class.
    assert accuracy_of(result) > 60


class Awkward(nn.Module):
    """Tied weights, a frozen layer, a frozen part of the head, and parameters that the loss never uses."""

    def __init__(self, norm):
        super().__init__()
        frozen, first, second = nn.Linear(4, 5).requires_grad_(False), nn.Linear(5, 5), nn.Linear(5, 5)
        second.weight = first.weight
        self.encoder = nn.Sequential(frozen, first, nn.BatchNorm1d(5) if norm else nn.Identity(), nn.Tanh(), second)
        self.head = nn.Linear(5, 3)
        self.head.bias.requires_grad_(False)
        self.head.unused, self.unused = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        return self.head(self.encoder(x))


@pytest.mark.parametrize(
    ("algorithm", "norm"),
    [
        pytest.param(
            name, norm, marks=() if name in QUICK_ALGORITHMS and (norm or name in STACKED) else pytest.mark.slow
        )
        for name in CLASSIFICATION_ALGORITHMS
        for norm in (True, False)
        if norm or name != "fedbn"
    ],
)
@pytest.mark.wide
def test_batch_norm_and_tied_frozen_and_unused_parameters(algorithm, norm):
    initial, _ = register_problem(seeded_model(Awkward, norm=norm))
    # Without BatchNorm, the algorithms that can take the batched path do.
    settings = {"client.optimizer.weight_decay": 0.1, "execution.batched": not norm, "server.test_every": 3}
    # Else the prototypes would be written into the head, frozen or not.
    settings["fedproto.predict"] = "head"

    result = run(settings, algorithm=algorithm)

    assert ("personal/accuracy" in result.metrics) == (algorithm in PERSONAL)
    assert ("test/accuracy" in result.metrics) == (algorithm not in ONLY_PERSONAL)
    personal = [result.client_model(cid) for cid in result.clients]
    for model in personal if algorithm in ("local", "fedproto") else [result.model, *personal]:
        assert model.encoder[1].weight is model.encoder[4].weight
        assert all(value.isfinite().all() for value in model.state_dict().values())
        for name in ("encoder.0.weight", "encoder.0.bias", "head.bias", "head.unused", "unused"):
            assert torch.equal(model.get_parameter(name), initial.get_parameter(name)), name
        assert not model.head.bias.requires_grad
    for model in personal if algorithm in ONLY_PERSONAL else [*personal, result.model]:
        assert differ(model.encoder[1], initial.encoder[1])
        assert differ(model.head, initial.head) != (algorithm == "fedbabu" and model is result.model)
        if norm:
            layer = model.encoder[2]
            assert (layer.running_var > 0).all()
            assert layer.running_mean.abs().min() > 0
            assert (layer.num_batches_tracked.dtype, layer.num_batches_tracked.shape) == (torch.int64, ())
            assert layer.num_batches_tracked > 0


class NormFirst(Net):
    """Its statistics are those of the inputs, whatever an algorithm does to the parameters."""

    def __init__(self):
        super().__init__()
        self.encoder.insert(0, nn.BatchNorm1d(4))


#: These have no cohort to average over, keep the encoder's statistics at each client, or weigh all clients alike.
NOT_AVERAGING = {"centralized", "cyclic", "fedasync", "fedbn", "fedproto", "gossip", "lgfedavg", "local", "matfl"}


@pytest.mark.parametrize(
    "algorithm", mostly_slow(sorted(set(CLASSIFICATION_ALGORITHMS) - NOT_AVERAGING), QUICK_ALGORITHMS)
)
@pytest.mark.wide
def test_statistics_are_averaged_by_size_and_no_correction_touches_them(algorithm):
    _, data = register_problem(seeded_model(NormFirst))
    pooled_mean = sum(own["x"].mean(0) * SIZES[cid] for cid, own in data.items()) / sum(SIZES.values())
    pooled_variance = sum(own["x"].var(0) * SIZES[cid] for cid, own in data.items()) / sum(SIZES.values())
    steps = 3 * (2 if algorithm in ("fedrep", "perfedavg") else 1)
    settings = {"client.batch_size": 64, "server.test_every": 3}
    settings |= {
        "fedbuff": {"server.aggregation_strategy": "FedAvg", "clock.speeds": "equal"},
        "ifca": {"ifca.clusters": 1},
        "feddf": {"data.validation_split": 0},
    }.get(algorithm, {})
    if algorithm == "feddf":
        easyfl_ext.register_dataset(*map(FederatedTensorDataset, (data, client_data(seed=1), client_data(seed=2))))
    # What is left of the initial statistics. HeteroFL measures them anew for a test, on a batch of each client.
    left, steps = (0, len(SIZES)) if algorithm == "heterofl" else (0.9**steps, steps)

    layer = run(settings, algorithm=algorithm).model.encoder[0]

    torch.testing.assert_close(layer.running_mean, (1 - left) * pooled_mean)
    torch.testing.assert_close(layer.running_var, left + (1 - left) * pooled_variance)
    assert layer.num_batches_tracked == steps


@pytest.mark.wide
@pytest.mark.parametrize("strategy", ["FedAvg", "equal"])
@pytest.mark.parametrize("algorithm", ["feddyn", "fednova", "scaffold"])
def test_a_server_that_keeps_uploads_comes_to_the_same_model(algorithm, strategy):
    register_problem(seeded_model(norm=True))
    settings = {"server.aggregation_strategy": strategy, "server.test_every": 3}
    streamed = run(settings, algorithm=algorithm)

    easyfl_ext.register_server(type("Keeper", (server_of(algorithm),), {"keep_uploads": True}))

    assert_close(run(settings, algorithm=algorithm), streamed)


@pytest.mark.wide
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("algorithm", ["fedrep", "fedper"])
def test_heads_never_reach_the_server(algorithm, keeps):
    initial, _ = register_problem()
    uploads, averaged = [], set()

    class Curious(easyfl_ext.BaseServer):
        keep_uploads = keeps

        def apply_update(self, mean, extras):
            averaged.update(mean, extras)
            uploads.extend(self.get_client_uploads()[MODEL].values() if keeps else ())
            super().apply_update(mean, extras)

    easyfl_ext.register_server(Curious)
    result = run(algorithm=algorithm)

    assert averaged == {"encoder.0.weight", "encoder.0.bias"}
    assert len(uploads) == keeps * 3 * len(SIZES)
    for model in [*uploads, result.model, easyfl_ext.load_model(result.run_dir)]:
        assert_identical(model.head, initial.head)
        assert differ(model.encoder, initial.encoder)
    assert all(differ(result.client_model(cid).head, initial.head) for cid in SIZES)
    assert {row["bytes/up"] for row in result.history} == {len(SIZES) * (4 * 5 + 5) * 4}


@pytest.mark.parametrize(("algorithm", "numbers"), [("fedavg", 43), ("ditto", 43), ("scaffold", 86), ("local", 0)])
@pytest.mark.wide
def test_bytes_up_counts_what_is_sent(algorithm, numbers):
    register_problem()

    assert run({"server.rounds": 1}, algorithm=algorithm).history[0]["bytes/up"] == len(SIZES) * numbers * 4


@pytest.mark.slow
def test_fedrep_trains_on_the_real_femnist_writers():
    data = {"dataset": "leaf", "root": str(shared_data("femnist"))}

    result = easyfl_ext.run({"algorithm": "fedrep", "model": "cnn", "data": data, "server.rounds": 2, **ONE_CORE})

    first, last = result.history
    assert len(result.clients) == 10
    assert last["personal/loss"] < first["personal/loss"] < torch.tensor(62.0).log()
    assert differ(*(result.client_model(cid).head for cid in result.clients[:2]))


#: Twelve clients, so that the worst tenth is two of them.
TEST_SIZES = {f"c{place}": 3 + 2 * place for place in range(12)}


def register_twelve(validation=False):
    train, test = client_data(dict.fromkeys(TEST_SIZES, 6)), client_data(TEST_SIZES, seed=1)
    val = client_data(dict.fromkeys(TEST_SIZES, 4), seed=2)
    easyfl_ext.register_model(seeded_model(norm=True, dropout=0.3))
    easyfl_ext.register_dataset(*map(FederatedTensorDataset, [train, test, val][: 2 + validation]))
    return test, val


@torch.no_grad()
def figures(model_of, data):
    """Each client's loss and accuracy, from its whole data at once."""
    outputs = {cid: model_of(cid).eval()(own["x"]) for cid, own in data.items()}
    return {
        "loss": [functional.cross_entropy(outputs[cid], own["y"]).item() for cid, own in data.items()],
        "accuracy": [100 * (outputs[cid].argmax(1) == own["y"]).double().mean().item() for cid, own in data.items()],
    }


def over_samples(values):
    return sum(value * size for value, size in zip(values, TEST_SIZES.values(), strict=True)) / sum(TEST_SIZES.values())


@pytest.mark.parametrize(("method", "overall"), [("weighted", over_samples), ("average", statistics.fmean)])
def test_global_and_personal_figures_with_their_spread(method, overall):
    test, _ = register_twelve()
    settings = {"server.clients_per_round": 8, "server.rounds": 2, "client.test_batch_size": 4}

    result = run(settings, algorithm="ditto", test_mode="test_in_client", test_method=method)

    expected = {}
    for prefix, model_of in (("test", lambda cid: result.model), ("personal", result.client_model)):
        for name, values in figures(model_of, test).items():
            worst = sorted(values)[-2:] if name == "loss" else sorted(values)[:2]
            expected[f"{prefix}/{name}"] = overall(values)
            expected[f"{prefix}/{name}_mean"] = statistics.fmean(values)
            expected[f"{prefix}/{name}_std"] = statistics.pstdev(values)
            expected[f"{prefix}/{name}_worst10"] = statistics.fmean(worst)
    assert result.metrics == pytest.approx(expected, abs=1e-5)
    assert expected["test/loss"] != pytest.approx(expected["personal/loss"], abs=1e-3)


def test_the_server_tests_on_the_union_of_the_clients_data():
    test, _ = register_twelve()

    result = run({"server.batch_size": 7, "server.rounds": 1})

    expected = {f"test/{name}": over_samples(values) for name, values in figures(lambda _: result.model, test).items()}
    assert result.metrics == pytest.approx(expected, abs=1e-5)


def test_personal_validation_figures_are_of_the_personal_models_on_the_validation_data():
    _, val = register_twelve(validation=True)

    result = run({"server.rounds": 1, "server.clients_per_round": 12}, algorithm="fedper")

    expected = statistics.fmean(figures(result.client_model, val)["loss"])
    assert result.metrics["val/personal/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "validation", "tag", "split", "label"),
    [
        ("fedavg", True, "val/accuracy", "val", "validation data"),
        ("ditto", True, "val/personal/accuracy", "val", "validation data"),
    ],
)
def test_the_best_round_is_kept_apart_from_the_last_and_says_what_chose_it(algorithm, validation, tag, split, label):
    # Both ruin the last evaluation, so that it cannot be the best.
    class Spoiler(easyfl_ext.BaseServer):
        def pre_test(self):
            if self._current_round == 3:
                self._model.head.weight.data.neg_()

    class Spoilt(easyfl_ext.registry.algorithms[algorithm].client or easyfl_ext.BaseClient):
        def pre_test(self):
            if self.conf.round_id == 3:
                self.model.head.weight.data.neg_()

    register_twelve(validation)
    easyfl_ext.register_server(Spoiler)
    easyfl_ext.register_client(Spoilt)

    result = run({"server.rounds": 4, "server.clients_per_round": 12}, algorithm=algorithm)

    best, top = result.summary["best"], max(result.history, key=lambda row: row[tag])
    assert (best["round"], best["metric"], best["split"], best["value"]) == (top["round"], tag, split, top[tag])
    assert best["metrics"].items() <= top.items()
    assert result.metrics.items() <= result.history[-1].items()
    assert result.metrics[tag] < best["value"]
    assert f"chosen on {label}" in result.describe()

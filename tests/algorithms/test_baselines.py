"""Each algorithm against its paper's equations, with unequal clients and a cohort that changes every round."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from easyfl_ext import ConfigError
from tests.algorithms.mas.mas_support import TASKS, register_tasks
from tests.algorithms.support import (
    BATCH,
    COHORTS,
    EPOCHS,
    RATE,
    both_momenta,
    both_paths,
    by_size,
    fedavg_round,
    local_sgd,
    poly,
)
from tests.plain_support import mean, state, with_state, zeros
from tests.support import (
    SIZES,
    Net,
    assert_close,
    assert_identical,
    differ,
    register_problem,
    run,
    seeded_model,
)


def regulariser(pull=0.0, anchor=None, linear=None):
    """pull / 2 * |w - anchor|^2 + <linear, w>."""

    def term(model, x):
        return sum(
            (pull / 2 * (value - anchor[name]).square().sum() if pull else 0)
            + ((linear[name] * value).sum() if linear else 0)
            for name, value in model.named_parameters()
        )

    return term


def gradient_weights(cid, momentum):
    """FedNova's vector a: how much of each step's gradient is in a client's whole movement."""
    steps = EPOCHS * math.ceil(SIZES[cid] / BATCH)
    return [sum(momentum**age for age in range(steps - step)) for step in range(steps)]


@pytest.mark.wide
@both_paths
@pytest.mark.parametrize("strategy", ["FedAvg", "equal"])
def test_fedavg(simulate, strategy, batched):
    model = seeded_model()
    w = state(model)
    for cohort in COHORTS:
        trained = [local_sgd(model, w, cid, 0.6) for cid in cohort]
        w = by_size(trained, cohort) if strategy == "FedAvg" else mean(trained, [1] * len(cohort))

    assert_close(simulate("fedavg", model, {}, 0.6, batched, {"server.aggregation_strategy": strategy}), w)


@pytest.mark.wide
@both_paths
@both_momenta
def test_fedprox(simulate, momentum, batched):
    model = seeded_model()
    w = state(model)
    for cohort in COHORTS:
        w = fedavg_round(model, w, cohort, momentum=momentum, term=regulariser(0.7, w))

    assert_close(simulate("fedprox", model, {"mu": 0.7}, momentum, batched), w)


@pytest.mark.wide
@both_paths
@pytest.mark.parametrize(("momentum", "lr_type"), [(0.0, "constant"), (0.6, "poly")])
def test_scaffold(simulate, momentum, lr_type, batched):
    model = seeded_model()
    x, c, own = state(model), zeros(model), {cid: zeros(model) for cid in SIZES}
    for round_id, cohort in enumerate(COHORTS):
        rate, moves, control_moves = poly(round_id) if lr_type == "poly" else RATE, [], []
        for cid in cohort:
            correction = regulariser(linear={name: c[name] - own[cid][name] for name in c})
            y = local_sgd(model, x, cid, momentum, correction, rate=rate)
            steps = sum(gradient_weights(cid, momentum))
            new = {name: own[cid][name] - c[name] + (x[name] - y[name]) / (steps * rate) for name in c}
            moves.append({name: y[name] - x[name] for name in x})
            control_moves.append({name: new[name] - own[cid][name] for name in c})
            own[cid] = new
        x = {name: x[name] + 0.8 / len(cohort) * sum(move[name] for move in moves) for name in x}
        c = {name: c[name] + sum(move[name] for move in control_moves) / len(SIZES) for name in c}

    result = simulate("scaffold", model, {"server_lr": 0.8}, momentum, batched, {"client.optimizer.lr_type": lr_type})

    assert_close(result, x)


@pytest.mark.wide
@both_paths
@both_momenta
def test_fednova(simulate, momentum, batched):
    model = seeded_model()
    w = state(model)
    for cohort in COHORTS:
        share = {cid: SIZES[cid] / sum(SIZES[other] for other in cohort) for cid in cohort}
        norm = {cid: sum(gradient_weights(cid, momentum)) for cid in cohort}
        trained = {cid: local_sgd(model, w, cid, momentum) for cid in cohort}
        tau = sum(share[cid] * norm[cid] for cid in cohort)
        w = {
            name: w[name] - tau * sum(share[cid] * (w[name] - trained[cid][name]) / norm[cid] for cid in cohort)
            for name in w
        }

    assert_close(simulate("fednova", model, {}, momentum, batched), w)


@pytest.mark.parametrize(("clip", "batched"), [(None, False), (None, True), (0.3, False)])
def test_feddyn(simulate, clip, batched):
    model, alpha = seeded_model(), 0.4
    w, h, g = state(model), zeros(model), {cid: zeros(model) for cid in SIZES}
    for cohort in COHORTS:
        trained = []
        for cid in cohort:
            term = regulariser(alpha, w, {name: -value for name, value in g[cid].items()})
            trained.append(local_sgd(model, w, cid, 0.6, term, clip=clip or math.inf))
            g[cid] = {name: g[cid][name] - alpha * (trained[-1][name] - w[name]) for name in w}
        h = {name: h[name] - alpha / len(SIZES) * sum(own[name] - w[name] for own in trained) for name in w}
        w = {name: value - h[name] / alpha for name, value in mean(trained, [1] * len(cohort)).items()}

    assert_close(simulate("feddyn", model, {"alpha": alpha}, 0.6, batched, {"client.clip_grad": clip}), w)


def test_moon(simulate):
    def contrast(shared, previous):
        def term(model, x):
            z = model.encoder(x)
            near, far = (
                torch.exp(functional.cosine_similarity(z, with_state(model, other).eval().encoder(x).detach()) / 0.3)
                for other in (shared, previous)
            )
            return 2.0 * -torch.log(near / (near + far)).mean()

        return term

    model, previous = seeded_model(), {}
    w = state(model)
    for cohort in COHORTS:
        for cid in cohort:
            previous[cid] = local_sgd(model, w, cid, 0.6, contrast(w, previous[cid]) if cid in previous else None)
        w = by_size([previous[cid] for cid in cohort], cohort)

    assert_close(simulate("moon", model, {"mu": 2.0, "tau": 0.3}, 0.6), w)


@both_paths
def test_fedavgm(simulate, batched):
    model = seeded_model()
    w, v = state(model), zeros(model)
    for cohort in COHORTS:
        averaged = fedavg_round(model, w, cohort)
        v = {name: 0.5 * v[name] + (w[name] - averaged[name]) for name in w}
        w = {name: w[name] - 0.8 * v[name] for name in w}

    assert_close(simulate("fedavgm", model, {"momentum": 0.5, "server_lr": 0.8}, batched=batched), w)


@pytest.mark.wide
@both_paths
@pytest.mark.parametrize("algorithm", ["fedadam", "fedyogi"])
def test_adaptive_servers(simulate, algorithm, batched):
    model, eta, beta1, beta2, tau = seeded_model(), 0.05, 0.8, 0.7, 0.02
    x, m = state(model), zeros(model)
    v = {name: value + tau**2 for name, value in zeros(model).items()}
    for cohort in COHORTS:
        for name, averaged in fedavg_round(model, x, cohort).items():
            delta = averaged - x[name]
            m[name] = beta1 * m[name] + (1 - beta1) * delta
            if algorithm == "fedadam":
                v[name] = beta2 * v[name] + (1 - beta2) * delta**2
            else:
                v[name] = v[name] - (1 - beta2) * delta**2 * torch.sign(v[name] - delta**2)
            x[name] = x[name] + eta * m[name] / (v[name].sqrt() + tau)

    options = {"server_lr": eta, "beta1": beta1, "beta2": beta2, "tau": tau}
    assert_close(simulate(algorithm, model, options, batched=batched), x)


def keeping(model, prefix, train):
    """Each client's final weights when those under `prefix` stay with it, and the rest are averaged."""
    own = {cid: state(model) for cid in SIZES}
    for cohort in COHORTS:
        own.update({cid: train(own[cid], cid) for cid in cohort})
        averaged = by_size([own[cid] for cid in cohort], cohort)
        shared = {name: value for name, value in averaged.items() if not name.startswith(prefix)}
        own = {cid: {**values, **shared} for cid, values in own.items()}
    return own


@pytest.mark.wide
@pytest.mark.parametrize(
    ("algorithm", "options", "prefix", "batched"),
    [
        ("fedper", {}, "head.", False),
        ("fedper", {}, "head.", True),
        ("fedper", {"local_param": ["encoder"]}, "encoder.", False),
        ("fedbn", {}, "encoder.1.", False),
        ("local", {}, "", False),
        ("local", {}, "", True),
    ],
)
def test_algorithms_that_keep_a_part_at_each_client(simulate, algorithm, options, prefix, batched):
    model = seeded_model(norm=algorithm == "fedbn")
    expected = keeping(model, prefix, lambda start, cid: local_sgd(model, start, cid, 0.6))

    result = simulate(algorithm, model, options, 0.6, batched)

    for cid in SIZES:
        assert_close(result.client_model(cid), expected[cid])


@pytest.mark.parametrize(
    ("options", "head", "body"),
    [
        ({}, (1, RATE), (EPOCHS, RATE)),
        ({"epoch_linear": 3, "lr_linear": 0.2, "epoch_feature": 1, "lr_feature": 0.05}, (3, 0.2), (1, 0.05)),
    ],
)
def test_fedrep_takes_no_momentum(simulate, options, head, body):
    def train(start, cid):
        fitted = local_sgd(model, start, cid, epochs=head[0], rate=head[1], only="head.")
        return local_sgd(model, fitted, cid, epochs=body[0], rate=body[1], only="encoder.")

    model = seeded_model()
    expected = keeping(model, "head.", train)

    result = simulate("fedrep", model, options, momentum=0.9)

    for cid in SIZES:
        assert_close(result.client_model(cid), expected[cid])


@pytest.mark.parametrize(("momentum", "personal_epoch"), [(0.0, None), (0.6, 3)])
def test_ditto(simulate, momentum, personal_epoch):
    model, personal = seeded_model(), {}
    w = state(model)
    for cohort in COHORTS:
        for cid in cohort:
            start = personal.get(cid, w)
            personal[cid] = local_sgd(model, start, cid, momentum, regulariser(0.7, w), personal_epoch or EPOCHS)
        w = fedavg_round(model, w, cohort, momentum=momentum)

    result = simulate("ditto", model, {"lam": 0.7, "personal_epoch": personal_epoch}, momentum)

    assert_close(result, w)
    for cid in SIZES:
        assert_close(result.client_model(cid), personal[cid])


def test_the_global_model_of_ditto_is_that_of_fedavg():
    register_problem(seeded_model(norm=True, dropout=0.3))
    settings = {"server.clients_per_round": 2, "client.local_epoch": 2}

    ditto, fedavg = run(settings, algorithm="ditto"), run(settings, algorithm="fedavg")

    assert_identical(ditto, fedavg)
    assert [row["train/loss"] for row in ditto.history] == [row["train/loss"] for row in fedavg.history]
    assert any(differ(ditto.client_model(cid), fedavg) for cid in SIZES)


def test_ditto_logs_each_tasks_personal_loss_apart():
    register_tasks()
    ditto, fedavg = (run(algorithm=name).history[-1] for name in ("ditto", "fedavg"))

    assert [ditto[f"train/loss/{task}"] for task in TASKS] == [fedavg[f"train/loss/{task}"] for task in TASKS]
    assert sum(ditto[f"train/personal_loss/{task}"] for task in TASKS) == pytest.approx(ditto["train/personal_loss"])


def test_centralized_is_sgd_on_the_pooled_data():
    model, data = register_problem()
    x, y = (torch.cat([own[key] for own in data.values()]) for key in "xy")
    expected = with_state(model, state(model))
    for _ in range(3):
        optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            functional.cross_entropy(expected(x), y).backward()
            optimizer.step()

    settings = {"client.batch_size": len(x), "client.local_epoch": 2, "server.clients_per_round": 2}
    assert_close(run(settings, algorithm="centralized"), expected)


class Headless(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.classifier = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.classifier(self.encoder(x))


@pytest.mark.parametrize(
    ("algorithm", "model", "settings", "advice"),
    [
        ("fedrep", Headless, {}, "fedrep.local_param"),
        ("fedper", Headless, {}, "fedper.local_param"),
        ("fedrep", Net, {"fedrep.local_param": ["haed"]}, "'haed'.*head"),
        ("moon", Headless, {}, "no `head`"),
        ("moon", nn.Linear(4, 3), {}, "no `encoder`"),
        ("fedbn", Net, {}, "lenet_bn"),
        ("fedrep", Net, {"client.optimizer.type": "Adam"}, "SGD"),
        ("scaffold", Net, {"client.optimizer.type": "Adam"}, "SGD"),
        ("scaffold", Net, {"client.optimizer.lr": 0}, "positive rate"),
        ("fednova", Net, {"client.optimizer.lr_type": "custom"}, "constant or poly"),
        ("fednova", Net, {"server.aggregation_strategy": "median"}, "works through its weights"),
    ],
)
def test_what_an_algorithm_cannot_use_is_refused_before_a_run_folder_exists(algorithm, model, settings, advice):
    register_problem(model)

    with pytest.raises(ConfigError, match=advice):
        run(settings, algorithm=algorithm)

    assert not list(Path().glob("runs/*"))


def test_a_head_of_another_name_can_be_named():
    register_problem(Headless)

    result = run({"fedrep.local_param": ["classifier"]}, algorithm="fedrep")

    first, second = result.client_model("a"), result.client_model("b")
    assert differ(first.classifier, second.classifier)
    assert_identical(first.encoder, second.encoder)

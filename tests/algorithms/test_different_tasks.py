"""Clients with different tasks: FedHCA² and MaT-FL against plain PyTorch, and who is sent which decoder."""

import itertools

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, FederatedTensorDataset
from tests.algorithms.mas.mas_support import TaskNet, task_data
from tests.deploy.in_process import AS_DEPLOYED, deployed
from tests.plain_support import fix_cohorts, mean, state, with_state
from tests.support import assert_close, assert_identical, assert_same_run, run, seeded_model

HELD = {"p": "ab", "q": "ab", "r": "bc", "s": "c", "t": "abc"}
SIZES = {"p": 8, "q": 14, "r": 22, "s": 9, "t": 11}
DATA, TEST_DATA = (
    {cid: {"x": own["x"], "y": {task: own["y"][task] for task in HELD[cid]}} for cid, own in data.items()}
    for data in (task_data(SIZES), task_data(SIZES, seed=1))
)
COHORTS = ["pqrs", "pqrst", "qrt", "pqrst"]
PLAIN = {
    "server.rounds": len(COHORTS),
    "server.clients_per_round": len(HELD),
    "server.test_every": len(COHORTS),
    "client": {"batch_size": 64, "local_epoch": 2, "optimizer": {"lr": 0.3, "momentum": 0, "weight_decay": 0}},
}
EVERYONE = {"server.clients_per_round": len(HELD), "server.test_every": 3}
ENCODER_BYTES, DECODER_BYTES = 4 * (4 * 5 + 5), 4 * (5 * 2 + 2)
WHOLE_BYTES = len(HELD) * (ENCODER_BYTES + 3 * DECODER_BYTES)
NEEDED_BYTES = sum(ENCODER_BYTES + len(tasks) * DECODER_BYTES for tasks in HELD.values())


def register(model=None):
    model = seeded_model(TaskNet) if model is None else model
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(FederatedTensorDataset(DATA), FederatedTensorDataset(TEST_DATA))
    return model


def trained(model, weights, cid):
    model = with_state(model, weights)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = model(DATA[cid]["x"])
        sum(functional.mse_loss(outputs[task], y) for task, y in DATA[cid]["y"].items()).backward()
        optimizer.step()
    return {name: own for name, own in state(model).items() if "encoder" in name or name.split(".")[1] in HELD[cid]}


def encoder_of(weights):
    return torch.cat([weights["encoder.0.weight"].flatten(), weights["encoder.0.bias"]])


def conflict_averse(rows, c):
    """The weights on the simplex come from exponentiated gradient steps."""
    rows, w = rows.double(), torch.full([len(rows)], 1 / len(rows), dtype=torch.float64)
    average = rows.mean(0)
    for _ in range(800):
        gradient = rows @ (average + c * average.norm() * functional.normalize(w @ rows, dim=0))
        w = (w.log() - 0.3 * gradient / average.square().sum()).softmax(0)
    return ((average + c * average.norm() * functional.normalize(w @ rows, dim=0)) / (1 + c**2)).float()


def plain_fedhca2(model, lr):
    """Each client's model, with the shares as leaves of a graph that ends in it."""
    first, models, shares, optimizers = state(model), {}, {}, {}
    for cohort in COHORTS:
        sent = {cid: first | {name: own.detach() for name, own in models.get(cid, {}).items()} for cid in cohort}
        changes = {cid: {n: w - sent[cid][n] for n, w in trained(model, sent[cid], cid).items()} for cid in cohort}
        for cid in cohort:
            if cid in models:
                optimizers[cid].zero_grad()
                sum((-change * models[cid][name]).sum() for name, change in changes[cid].items()).backward()
                optimizers[cid].step()
                shares[cid].data.clamp_(0, 1)
            else:
                shares[cid] = torch.full([4], 0.1, requires_grad=True)
                optimizers[cid] = torch.optim.SGD([shares[cid]], lr, momentum=0.9, weight_decay=1e-4)
        common = conflict_averse(torch.stack([encoder_of(changes[cid]) for cid in cohort]), 0.4)
        for cid in cohort:
            alike = torch.stack([encoder_of(changes[other]) for other in cohort if HELD[other] == HELD[cid]])
            encoder = encoder_of(sent[cid]) + alike.mean(0) + shares[cid][3] * common
            models[cid] = {"encoder.0.weight": encoder[:20].view(5, 4), "encoder.0.bias": encoder[20:]}
            for task, kind in itertools.product(HELD[cid], ("weight", "bias")):
                name = f"decoders.{task}.{kind}"
                others = torch.stack([changes[k][f"decoders.{t}.{kind}"].flatten() for k in cohort for t in HELD[k]])
                offer = functional.scaled_dot_product_attention(changes[cid][name].view(1, -1), others, others)
                step = changes[cid][name] + shares[cid]["abc".index(task)] * offer.view_as(first[name])
                models[cid][name] = sent[cid][name] + step
        for name in first:
            holders = [cid for cid in cohort if name in models[cid]]
            first[name] = sum(SIZES[cid] * models[cid][name].detach() for cid in holders) / sum(map(SIZES.get, holders))
    return models, first


def test_fedhca2_follows_plain_pytorch():
    model = register()
    fix_cohorts("fedhca2", COHORTS)

    result = run(PLAIN | {"algorithm": "fedhca2", "fedhca2.lr": 1.0})

    models, average = plain_fedhca2(model, lr=1.0)
    assert_close(result, average, 1e-4)
    for cid in HELD:
        assert_close(result.client_model(cid), average | models[cid], 1e-4)
    assert (result.history[-1]["bytes/down"], result.history[-1]["bytes/up"]) == (NEEDED_BYTES, NEEDED_BYTES)


def plain_matfl(model, count):
    first, models = state(model), {}
    for cohort in COHORTS:
        models |= {cid: first | trained(model, models.get(cid, first), cid) for cid in cohort}
        encoders = {cid: {name: own for name, own in models[cid].items() if "encoder" in name} for cid in cohort}
        first |= mean(list(encoders.values()), [1] * len(cohort))
        away = {cid: encoder_of(encoders[cid]) - encoder_of(first) for cid in cohort}
        likeness = {(a, b): functional.cosine_similarity(away[a], away[b], 0) for a in cohort for b in cohort}
        clusters = list(cohort)
        while len(clusters) > count:
            pairs = {pair: list(itertools.product(*pair)) for pair in itertools.combinations(clusters, 2)}
            nearest = max(pairs, key=lambda pair: sum(map(likeness.get, pairs[pair])) / len(pairs[pair]))
            clusters = [*(cluster for cluster in clusters if cluster not in nearest), "".join(nearest)]
        for cluster in clusters:
            for cid in cluster:
                models[cid] |= mean([encoders[member] for member in cluster], [1] * len(cluster))
    return models


@pytest.mark.parametrize("clusters", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_matfl_follows_plain_pytorch(clusters):
    model = register()
    fix_cohorts("matfl", COHORTS)

    result = run(PLAIN | {"algorithm": "matfl", "matfl.clusters": clusters})

    for cid, expected in plain_matfl(model, clusters).items():
        assert_close(result.client_model(cid), expected)
    assert (result.history[-1]["bytes/down"], result.history[-1]["bytes/up"]) == (len(HELD) * ENCODER_BYTES,) * 2


def as_with_whole_models(settings):
    """The same run by a client that does not vouch for its loss, and so is sent every decoder."""

    class Unvouched(BaseClient):
        calls_super = self_contained = True

        def load_loss_fn(self, conf):
            return super().load_loss_fn(conf)

    easyfl_ext.register_client(Unvouched, name="unvouched")
    return run(settings | {"client.mixins": ["unvouched"]})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                {"algorithm": "fedprox"},
                {"algorithm": "fedbuff", "clock.speeds": "equal"},
                {"server.aggregation_strategy": "median"},
                {"server.aggregation_strategy": "geometric_median", "client.optimizer.weight_decay": 0},
                {"execution.backend": "process", "execution.workers": 2},
            )
        ),
    ],
    ids=str,
)
def test_unneeded_decoders_do_not_travel_and_no_weight_changes(settings):
    register()

    lean, whole = run(EVERYONE | settings), as_with_whole_models(EVERYONE | settings)

    assert_identical(lean, whole)
    assert (lean.history[0]["bytes/down"], whole.history[0]["bytes/down"]) == (NEEDED_BYTES, WHOLE_BYTES)
    assert lean.history[0]["bytes/up"] < whole.history[0]["bytes/up"]
    assert "fedbuff" in settings.values() or lean.history[0]["bytes/up"] == NEEDED_BYTES


class Chained(TaskNet):
    def forward(self, x):
        outputs = super().forward(x)
        return outputs | {"c": outputs["c"] + outputs["a"].detach()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Chained, {}),
        (TaskNet, {"client.local_test": True}),
        (TaskNet, {"algorithm": "ditto"}),
        (
            TaskNet,
            {"privacy.epsilon": 5, "privacy.unit": "sample", "privacy.clip_norm": 1, "privacy.log_raw_figures": True},
        ),
    ],
    ids=str,
)
def test_every_decoder_travels_where_it_may_be_needed_or_the_tasks_are_secret(model, settings):
    register(seeded_model(model))

    assert run(EVERYONE | settings | {"server.rounds": 1}).history[0]["bytes/down"] == WHOLE_BYTES


def test_a_weight_that_is_tied_to_a_needed_decoder_travels():
    model = seeded_model(TaskNet)
    model.decoders["c"].weight = model.decoders["a"].weight
    register(model)

    # All have the encoder, the tied weight, and a bias for each of their tasks. Task b has a weight of its own.
    expected = sum(ENCODER_BYTES + 40 + 8 * len(tasks) + 40 * ("b" in tasks) for tasks in HELD.values())
    assert run(EVERYONE | {"server.rounds": 1}).history[0]["bytes/down"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compression.upload": "int8"},
        {"algorithm": "mas", "mas.groups": [["a"], ["b", "c"]], "mas.merge_rounds": 1},
        {"algorithm": "fedhca2"},
    ],
    ids=str,
)
def test_no_unneeded_decoder_crosses_the_wire_to_a_site(settings):
    register(seeded_model(TaskNet, noisy=True))
    settings = EVERYONE | settings | {"server.secure_aggregation": False}

    simulated, (result, link) = run(AS_DEPLOYED | settings), deployed(settings)

    assert_same_run(simulated, result, personal=False)
    turns = [call for call, _ in link.wire if call.trains(call.site)]
    assert len(turns) == 3 * len(HELD)
    for call, reply in zip(turns, link.replies("train"), strict=True):
        down, up = (
            {name.split("decoders.")[1][0] for name in names if "decoders" in name}
            for names in (call.instruction.weights, reply.update)
        )
        assert down == set(HELD[call.site])
        assert up <= down if reply.code else up == down
    sent = sum(tensor.nbytes for call in turns for tensor in call.instruction.weights.values())
    assert sum(row["bytes/down"] for row in result.history) == sent

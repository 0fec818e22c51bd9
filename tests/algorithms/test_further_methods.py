"""Nine further algorithms against their equations, and against FedAvg where an option turns them into it."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, FederatedTensorDataset
from easyfl_ext.server import MODEL
from tests.algorithms.mas.mas_support import TASKS, register_tasks
from tests.algorithms.support import (
    BATCH,
    COHORTS,
    DATA,
    DECAY,
    EPOCHS,
    RATE,
    both_momenta,
    by_size,
    local_sgd,
    poly,
)
from tests.plain_support import batches, mean, server_of, state, with_state
from tests.support import SIZES, assert_close, assert_identical, differ, register_problem, run, seeded_model

slow = pytest.mark.slow


def loss_at(model, w, x, y):
    return functional.cross_entropy(torch.func.functional_call(model, w, x), y)


def gradient(model, w, x, y):
    leaves = {name: value.clone().requires_grad_() for name, value in w.items()}
    return dict(zip(w, torch.autograd.grad(loss_at(model, leaves, x, y), list(leaves.values())), strict=True))


def plus(w, factor, direction):
    return {name: w[name] + factor * direction[name] for name in w}


def dot(first, second):
    return sum(float((first[name] * second[name]).sum()) for name in first)


def sgd(momentum=0.0):
    """A function that takes one step from given weights along a given gradient, and keeps its velocity."""
    velocity = {}

    def step(w, g):
        velocity.update({name: momentum * velocity.get(name, 0) + g[name] + DECAY * w[name] for name in w})
        return plus(w, -RATE, velocity)

    return step


def turn_batches(cid, epochs=EPOCHS):
    return list(batches(DATA[cid], BATCH)) * epochs


def federate(model, train):
    w = state(model)
    for cohort in COHORTS:
        w = by_size([train(w, cid) for cid in cohort], cohort)
    return w


@both_momenta
def test_fedsam(simulate, momentum):
    def train(w, cid):
        step = sgd(momentum)
        for x, y in turn_batches(cid):
            g = gradient(model, w, x, y)
            w = step(w, gradient(model, plus(w, 0.3 / dot(g, g) ** 0.5, g), x, y))
        return w

    model = seeded_model()
    assert_close(simulate("fedsam", model, {"rho": 0.3}, momentum), federate(model, train))


def test_fedlc(simulate):
    counts = {cid: torch.bincount(own["y"], minlength=3).float() for cid, own in DATA.items()}
    assert any(0 in own for own in counts.values())

    def train(w, cid):
        def shift(model, x):
            y = next(labels)
            margins = 0.7 * torch.where(counts[cid] > 0, counts[cid], 1e-8) ** -0.25
            return functional.cross_entropy(model(x) - margins, y) - functional.cross_entropy(model(x), y)

        labels = (y for _, y in turn_batches(cid))
        return local_sgd(model, w, cid, 0.6, shift)

    model = seeded_model()
    w = federate(model, train)

    result = simulate("fedlc", model, {"tau": 0.7}, 0.6, settings={"test_mode": "test_in_client"})

    assert_close(result, w)
    pooled = (torch.cat([own[key] for own in DATA.values()]) for key in "xy")
    assert result.metrics["test/loss"] == pytest.approx(loss_at(model, w, *pooled).item(), abs=1e-5)


def test_fedlc_with_equal_counts_is_fedavg():
    register_problem()
    balanced = {cid: {"x": own["x"][:6], "y": torch.arange(6) % 3} for cid, own in DATA.items()}
    easyfl_ext.register_dataset(FederatedTensorDataset(balanced), FederatedTensorDataset(balanced))
    assert_close(run(algorithm="fedlc"), run())


@both_momenta
def test_qfedavg(simulate, momentum):
    model, q, smoothness = seeded_model(), 2.0, (1 - momentum) / RATE
    w = state(model)
    for cohort in COHORTS:
        deltas, curvatures = [], []
        for cid in cohort:
            loss = loss_at(model, w, DATA[cid]["x"], DATA[cid]["y"]).item() + 1e-10
            scaled = {name: smoothness * (own - w[name]) for name, own in local_sgd(model, w, cid, momentum).items()}
            deltas.append({name: loss**q * value for name, value in scaled.items()})
            curvatures.append(q * loss ** (q - 1) * dot(scaled, scaled) + smoothness * loss**q)
        w = {name: w[name] + sum(delta[name] for delta in deltas) / sum(curvatures) for name in w}

    assert_close(simulate("qfedavg", model, {"q": q}, momentum), w)


@pytest.mark.parametrize(("average", "batched"), [(True, False), (False, True)])
def test_fedexp(simulate, average, batched):
    model, eps, steps = seeded_model(), 1e-4, []
    w = state(model)
    # Near the pooled minimum, the clients disagree.
    for _ in range(60):
        w = plus(
            w, -1, by_size([plus(gradient(model, w, own["x"], own["y"]), DECAY, w) for own in DATA.values()], DATA)
        )
    model = with_state(model, w)
    for round_id, cohort in enumerate(COHORTS):
        updates = [plus(local_sgd(model, w, cid, 0.6, rate=poly(round_id)), -1, w) for cid in cohort]
        step, sizes = by_size(updates, cohort), [SIZES[cid] for cid in cohort]
        spread = sum(size * dot(u, u) for size, u in zip(sizes, updates, strict=True)) / sum(sizes)
        steps.append(max(1, spread / (2 * (dot(step, step) + len(cohort) * eps * (poly(round_id) / RATE) ** 2))))
        before, w = w, plus(w, steps[-1], step)
    assert max(steps) > 1.1

    options = {"eps": eps, "average": average}
    result = simulate("fedexp", model, options, 0.6, batched, {"client.optimizer.lr_type": "poly"})

    assert [row["server_lr"] for row in result.history] == pytest.approx(steps, rel=1e-4)
    assert_close(result, mean([before, w], [1, 1]) if average else w)


def test_fedbabu(simulate):
    model = seeded_model()
    w = federate(model, lambda w, cid: local_sgd(model, w, cid, 0.6, only="encoder."))

    result = simulate("fedbabu", model, {"personal_epoch": 3, "personal_lr": 0.05}, 0.6)

    assert_close(result, w)
    assert result.history[0]["bytes/up"] == len(COHORTS[0]) * (4 * 5 + 5) * 4
    for cid in SIZES:
        assert_close(result.client_model(cid), local_sgd(model, w, cid, 0.6, epochs=3, rate=0.05))


@pytest.mark.parametrize("batched", [False, True])
def test_lgfedavg(simulate, batched):
    model = seeded_model()
    own = {cid: state(model) for cid in SIZES}
    for cohort in COHORTS:
        own.update({cid: local_sgd(model, own[cid], cid, 0.6) for cid in cohort})
        averaged = mean([own[cid] for cid in cohort], [1] * len(cohort))
        own = {cid: w | {name: averaged[name] for name in ("head.weight", "head.bias")} for cid, w in own.items()}

    result = simulate("lgfedavg", model, {}, 0.6, batched)

    for cid in SIZES:
        assert_close(result.client_model(cid), own[cid])


def clipped(g, limit):
    return plus(g, min(1, limit / (dot(g, g) ** 0.5 + 1e-6)) - 1, g) if limit else g


@pytest.mark.parametrize(("momentum", "adaptive", "clip"), [(0.6, False, None), (0.6, False, 0.2), (0.0, True, None)])
def test_apfl(simulate, momentum, adaptive, clip):
    def train(w, cid):
        (v, a), shared_step, own_step = kept.get(cid, (w, 0.95)), sgd(momentum), sgd(momentum)
        for x, y in turn_batches(cid):
            g = gradient(model, plus(w, a, plus(v, -1, w)), x, y)
            a, g = min(1, max(0, a - adaptive * RATE * dot(plus(v, -1, w), g))), plus(g, a - 1, g)
            w, v = shared_step(w, clipped(gradient(model, w, x, y), clip)), own_step(v, clipped(g, clip))
        kept[cid], personal[cid] = (v, a), plus(w, a, plus(v, -1, w))
        return w

    model, kept, personal = seeded_model(), {}, {}
    w = federate(model, train)

    options = {"alpha": 0.95, "adaptive": adaptive}
    result = simulate("apfl", model, options, momentum, settings={"client.clip_grad": clip})

    assert_close(result, w)
    for cid in SIZES:
        assert_close(result.client_model(cid), personal[cid])
    if adaptive:
        assert result.history[-1]["apfl/alpha"] == pytest.approx(sum(kept[cid][1] for cid in COHORTS[-1]) / 3)


def test_pfedme(simulate):
    model, lam, personal = seeded_model(), 4.0, {}
    w = state(model)
    for cohort in COHORTS:
        trained = []
        for cid in cohort:
            local, own, step = w, w, sgd(0.6)
            for x, y in turn_batches(cid):
                for _ in range(3):
                    own = plus(own, -0.07, plus(gradient(model, own, x, y), lam, plus(own, -1, local)))
                local = step(local, {name: lam * (local[name] - own[name]) for name in w})
            trained.append(local)
            personal[cid] = own
        w = mean([w, by_size(trained, cohort)], [0.2, 0.8])

    result = simulate("pfedme", model, {"lam": lam, "personal_steps": 3, "personal_lr": 0.07, "server_lr": 0.8}, 0.6)

    assert_close(result, w)
    for cid in SIZES:
        assert_close(result.client_model(cid), personal[cid])


def test_pfedme_without_a_pull_leaves_the_global_model_still():
    model, _ = register_problem()
    result = run({"pfedme.lam": 0, "server.rounds": 1}, algorithm="pfedme")
    assert_identical(result, model)
    assert differ(result.client_model("a"), model)


@pytest.mark.parametrize(("alpha", "steps"), [(0.3, None), (0.3, 5), (0.0, None)])
def test_perfedavg(simulate, alpha, steps):
    """At alpha = 0 this is FedAvg on the second batches. A step that has no partner is undone."""

    def adapted(w, batch):
        return plus(w, -alpha, gradient(model, w, *batch))

    def train(w, cid):
        step, stream = sgd(0.6), turn_batches(cid, 2 * EPOCHS)[:steps]
        for first, second in zip(stream[::2], stream[1::2], strict=False):
            w = step(w, gradient(model, adapted(w, first), *second))
        return w

    model = seeded_model()
    w = federate(model, train)

    limit = {"client.local_steps": steps, "client.local_epoch": 1} if steps else {}
    result = simulate("perfedavg", model, {"alpha": alpha}, 0.6, settings=limit)

    assert_close(result, w)
    for cid in SIZES:
        assert_close(result.client_model(cid), adapted(w, turn_batches(cid)[0]))


@slow
@pytest.mark.parametrize(
    ("algorithm", "options", "others", "tolerance"),
    [
        ("fedsam", {"rho": 0}, {}, 0),
        ("fedlc", {"tau": 0}, {}, 0),
        ("qfedavg", {"q": 0}, {"server.aggregation_strategy": "equal"}, 1e-5),
        ("fedexp", {"eps": 1e9, "average": False}, {}, 1e-5),
        ("fedexp", {"eps": 1e-9, "average": False}, {"server.clients_per_round": 1}, 1e-5),
        ("lgfedavg", {"global_param": ["encoder", "head"]}, {"server.aggregation_strategy": "equal"}, 0),
        ("apfl", {"alpha": 0.7}, {"client.clip_grad": 0.5}, 0),
    ],
    ids=str,
)
def test_where_an_algorithm_is_fedavg_even_with_dropout_and_batch_norm(algorithm, options, others, tolerance):
    register_problem(seeded_model(norm=True, dropout=0.3))
    settings = {"server.rounds": 2, "server.test_every": 2, **others}
    assert_close(run({**settings, algorithm: options}, algorithm=algorithm), run(settings), tolerance)


@slow
@pytest.mark.parametrize("algorithm", ["fedbabu", "perfedavg"])
def test_a_tuned_model_is_the_one_that_was_scored_and_never_saw_the_test_data(algorithm):
    _, train = register_problem(seeded_model(norm=True, dropout=0.3))
    results = []
    for test in (train, {cid: {"x": -own["x"], "y": own["y"]} for cid, own in train.items()}):
        easyfl_ext.register_dataset(FederatedTensorDataset(train), FederatedTensorDataset(test))
        results.append(run({"server.rounds": 1, "client.optimizer.lr_type": "poly"}, algorithm=algorithm))
    models = {cid: results[0].client_model(cid) for cid in SIZES}
    total = sum(
        functional.cross_entropy(models[cid](own["x"]), own["y"], reduction="sum") for cid, own in train.items()
    )

    assert results[0].metrics["personal/loss"] == pytest.approx(total.item() / sum(SIZES.values()), abs=1e-5)
    assert differ(models["a"], results[0])
    assert_identical(models["a"], results[1].client_model("a"))


@slow
def test_fedexp_measures_the_uploads_as_a_codec_leaves_them():
    expected = []

    class Checking(server_of("fedexp")):
        def apply_update(self, averaged, extras):
            w = state(self._model)
            updates = [plus(state(model), -1, w) for model in self.get_client_uploads()[MODEL].values()]
            step = mean(updates, [1] * 4)
            assert all(sum(part.count_nonzero() for part in u.values()) < 20 for u in updates)
            expected.append(sum(dot(u, u) for u in updates) / 4 / (2 * (dot(step, step) + 4e-3)))
            super().apply_update(averaged, extras)

    register_problem()
    easyfl_ext.register_server(Checking)
    result = run({"compression.upload": "topk", "server.aggregation_strategy": "equal"}, algorithm="fedexp")
    assert max(expected) > 1
    assert [row["server_lr"] for row in result.history] == pytest.approx([max(1, own) for own in expected], rel=1e-4)


@slow
@pytest.mark.parametrize(("algorithm", "passes"), [("fedsam", 2), ("apfl", 2), ("pfedme", 5), ("perfedavg", 2)])
def test_a_reply_counts_every_pass_for_the_clock(algorithm, passes):
    counted = []

    class Counting(server_of(algorithm)):
        keep_uploads = True

        def apply_update(self, mean, extras):
            counted.extend(reply.batches for reply in self._uploads().replies.values())

    register_problem()
    easyfl_ext.register_server(Counting)
    run({"server.rounds": 1}, algorithm=algorithm)
    assert sorted(counted) == [passes * batches for batches in (2, 3, 3, 5)]


@slow
@pytest.mark.parametrize(("algorithm", "options"), [("fedsam", {"rho": 0}), ("apfl", {})])
def test_a_further_pass_leaves_the_tasks_figures_and_weights_alone(algorithm, options):
    register_tasks()
    settings = {"client.task_weighting": "uncertainty"}
    own, plain = run(settings | {algorithm: options}, algorithm=algorithm), run(settings)
    assert_close(own, plain)
    for tag in (f"{prefix}/{task}" for prefix in ("train/loss", "task_weight") for task in TASKS):
        assert own.history[-1][tag] == pytest.approx(plain.history[-1][tag], rel=1e-4)


@slow
def test_fedsam_sees_its_moved_weights_under_mixed_precision():
    register_problem()
    settings = {"server.rounds": 1, "fedsam.rho": 1.0}
    coarse = run(settings | {"execution.mixed_precision": True}, algorithm="fedsam")
    assert_close(coarse, run(settings, algorithm="fedsam"), 0.01)
    with pytest.raises(AssertionError):
        assert_close(coarse, run(settings), 0.01)


@slow
@pytest.mark.parametrize(
    ("algorithm", "mixin"),
    [
        *((name, "fedsam") for name in ("scaffold", "moon", "fedrep", "ditto", "perfedavg", "fedbabu")),
        *((name, "fedlc") for name in ("fedsam", "moon", "fedrep", "apfl", "pfedme", "perfedavg", "fedbabu")),
    ],
)
def test_a_loss_that_is_a_mixin_acts_on_another_algorithm_and_at_zero_leaves_it_alone(algorithm, mixin):
    register_problem(seeded_model(norm=True))
    settings, key = {"algorithm": algorithm, "server.rounds": 2}, {"fedsam": "fedsam.rho", "fedlc": "fedlc.tau"}[mixin]
    plain, at_zero, mixed = (run(settings), *(run(settings | {"client.mixins": [mixin], key: own}) for own in (0, 0.5)))
    assert differ(mixed, plain)
    assert_close(at_zero, plain)
    assert_close(at_zero.client_model("a"), plain.client_model("a"))


@slow
def test_a_mixin_may_build_on_the_features_of_fedsams_first_pass():
    register_problem()
    assert_close(run({"client.mixins": ["moon"], "fedsam.rho": 0}, algorithm="fedsam"), run(algorithm="moon"))


@slow
@pytest.mark.parametrize("algorithm", ["fedbabu", "perfedavg"])
def test_a_client_that_cannot_train_is_scored_with_the_global_model(algorithm):
    register_problem(seeded_model(norm=True), {"a": 9, "lone": 1})
    result = run({"server.rounds": 1}, algorithm=algorithm)
    assert_identical(result.client_model("lone"), result)
    assert differ(result.client_model("a"), result)


@slow
@pytest.mark.parametrize(
    "algorithm", ["fedsam", "fedlc", "qfedavg", "fedexp", "fedbabu", "apfl", "pfedme", "perfedavg"]
)
def test_a_model_in_half_precision_stays_near_the_plain_one(algorithm):
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        register_problem(seeded_model().to(dtype))
        result = run({"server.rounds": 1, "apfl.adaptive": True}, algorithm=algorithm)
        results.append(result.client_model("c").float())
    assert_close(*results, 0.03)


SAMPLE_PRIVACY = {"privacy.unit": "sample", "privacy.clip_norm": 1, "privacy.epsilon": None}


@pytest.mark.parametrize(
    ("algorithm", "settings", "advice"),
    [
        ("fedsam", {"client.optimizer.type": "LBFGS"}, "SGD or Adam"),
        ("fedlc", SAMPLE_PRIVACY, "FedLcClient.*unit=sample"),
        (
            "fedavg",
            {**SAMPLE_PRIVACY, "client.mixins": ["fedlc"], "server.mixins": ["fedlc"]},
            "FedLcClient.*unit=sample",
        ),
        ("qfedavg", SAMPLE_PRIVACY, "QFedAvgClient.*unit=sample"),
        ("qfedavg", {"privacy.clip_norm": 1, "privacy.epsilon": None}, "sends extras"),
        ("qfedavg", {"server.aggregation_strategy": "median"}, "works through its weights"),
        ("qfedavg", {"client.optimizer.type": "Adam"}, "SGD"),
        ("fedexp", {"server.mixing": "nnm"}, "undo the defence"),
        ("fedexp", {"server.clip_norm": 1}, "undo the defence"),
        ("fedexp", {"privacy.clip_norm": 1, "privacy.epsilon": None}, "before the noise"),
        ("fedbabu", {"fedbabu.head": ["haed"]}, "'haed'.*fedbabu.head"),
        ("fedbabu", {"fedbabu.head": ["encoder", "head"]}, "trainable body"),
        ("fedavg", {"client.mixins": ["fedbabu"]}, "server.mixins"),
        ("lgfedavg", {"lgfedavg.global_param": ["haed"]}, "lgfedavg.global_param"),
        ("apfl", {"client.mixins": ["ditto"]}, "several phases"),
        ("apfl", {"client.mixins": ["fedsam"]}, "where the gradient is taken"),
        ("pfedme", SAMPLE_PRIVACY, "carries each batch"),
        ("pfedme", {"pfedme.lam": 100}, "personal_lr below 0.01"),
        ("perfedavg", {"client.local_steps": 1}, "in pairs"),
        ("fedrep", {"client.mixins": ["perfedavg"]}, "several phases"),
    ],
    ids=str,
)
def test_what_cannot_be_right_is_refused_before_a_run_folder_exists(algorithm, settings, advice):
    register_problem()
    with pytest.raises(ConfigError, match=advice):
        run(settings, algorithm=algorithm)
    assert not list(Path().glob("runs/*"))


def test_fedlc_refuses_several_tasks():
    register_tasks()
    with pytest.raises(ConfigError, match="one task with class labels"):
        run(algorithm="fedlc")
    assert not list(Path().glob("runs/*"))

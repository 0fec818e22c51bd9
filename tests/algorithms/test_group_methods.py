"""FedProto, IFCA, HeteroFL, FedDF and Power-of-Choice, each against a plain PyTorch loop."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, FederatedTensorDataset, export
from easyfl_ext.datasets import DataSpec, IndexedDataset, TensorSamples
from easyfl_ext.models import narrowed
from easyfl_ext.server import MODEL
from tests.algorithms.mas.mas_support import register_tasks
from tests.plain_support import InOrder, batches, fix_cohorts, mean, server_of, state, with_state
from tests.support import (
    SIZES,
    assert_close,
    assert_identical,
    assert_same_run,
    client_data,
    differ,
    register_problem,
    run,
    seeded_model,
)
from tests.transport.over_bytes import use_bytes

PLAIN = {"client.optimizer.momentum": 0, "client.optimizer.weight_decay": 0, "server.test_every": 3}
#: The bytes of `Net`.
WHOLE = 43 * 4
slow = pytest.mark.slow


def register(model=None, data=None, val=None):
    model, data = model or seeded_model(), data or client_data()
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(InOrder(data), InOrder(client_data(seed=1)), val)
    return model, data


def trained(model, data, epochs=1, loss=None, clip=None):
    """`model` after plain SGD, in place."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(epochs):
        for x, y in batches(data, 4):
            optimizer.zero_grad()
            (loss(x, y) if loss else functional.cross_entropy(model(x), y)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model


def loss_of(model, data):
    return functional.cross_entropy(model(data["x"]), data["y"]).item()


def plain_mean():
    return run({**PLAIN, "server.aggregation_strategy": "equal"})


# FedProto


def plain_fedproto(initial, data, cohorts, lam):
    models, prototypes = {cid: copy.deepcopy(initial) for cid in data}, {}

    def turn(model, own):
        seen = []

        def loss(x, y):
            features = model.encoder(x)
            seen.append(features.detach())
            anchors = torch.stack([prototypes.get(int(c), f.detach()) for c, f in zip(y, features, strict=True)])
            return functional.cross_entropy(model.head(features), y) + lam * functional.mse_loss(features, anchors)

        trained(model, own, 2, loss)
        last_epoch = torch.cat(seen)[-len(own["y"]) :]
        return {c: last_epoch[own["y"] == c].mean(0) for c in own["y"].unique().tolist()}

    for cohort in cohorts:
        uploads = [turn(models[cid], data[cid]) for cid in cohort]
        for c in {c for upload in uploads for c in upload}:
            prototypes[c] = torch.stack([upload[c] for upload in uploads if c in upload]).mean(0)
    return models, prototypes


def test_fedproto_follows_a_plain_loop_and_predicts_the_nearest_own_prototype():
    data, cohorts = client_data(), ["a", "bcd", "ac"]
    data["a"]["y"] = data["a"]["y"].clamp(max=1)
    initial, _ = register(data=data)
    fix_cohorts("fedproto", cohorts)
    models, prototypes = plain_fedproto(initial, data, cohorts, 2)
    settings = {**PLAIN, "algorithm": "fedproto", "fedproto.lam": 2, "client.local_epoch": 2}

    by_head, nearest = run({**settings, "fedproto.predict": "head"}), run(settings)

    x = 2 * torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    for cid, model in models.items():
        assert_close(by_head.client_model(cid), model)
        own = data[cid]["y"].unique()
        distances = torch.cdist(model.encoder(x), torch.stack([prototypes[c] for c in own.tolist()]))
        assert torch.equal(nearest.client_model(cid)(x).argmax(1), own[distances.argmin(1)])
    assert_identical(nearest, initial)
    held = len(data["a"]["y"].unique())
    assert held < 3
    assert [nearest.history[0][tag] for tag in ("bytes/up", "bytes/down")] == [held * (5 * 4 + 1), 0]
    assert nearest.history[1]["bytes/down"] == 3 * held * 5 * 4


@slow
def test_fedproto_without_its_term_trains_as_local():
    register_problem(seeded_model(norm=True, dropout=0.2))
    local, own = run(algorithm="local"), run(algorithm="fedproto", fedproto={"lam": 0, "predict": "head"})
    for cid in SIZES:
        assert_identical(own.client_model(cid), local.client_model(cid))


# IFCA


def opposed_data():
    """Two of the clients name the classes differently."""
    data = client_data(dict.fromkeys(SIZES, 16))
    for cid in "bcd":
        data[cid]["y"] = (data[cid]["y"] + "cbd".index(cid)) % 3
    return data


def test_ifca_follows_a_plain_loop():
    initial, data = register(data=opposed_data())
    models = [state(initial)]

    class Telling(server_of("ifca")):
        def pre_run(self):
            super().pre_run()
            models.extend(copy.deepcopy(list(self.broadcast["other_clusters"].values())))

    easyfl_ext.register_server(Telling)
    result = run({**PLAIN, "algorithm": "ifca", "ifca.clusters": 3})

    def choice(own):
        return min(range(3), key=lambda j: loss_of(with_state(initial, models[j]), own))

    assert all(differ(models[j], models[j - 1]) for j in range(3))
    turns = [0, 0, 0]
    for _ in range(3):
        uploads = {}
        for own in data.values():
            uploads.setdefault(j := choice(own), []).append(state(trained(with_state(initial, models[j]), own)))
            turns[j] += 1
        models = [mean(uploads[j], [1] * len(uploads[j])) if j in uploads else models[j] for j in range(3)]
    assert sorted(turns)[1] > 0
    assert list(result.summary["turns_by_cluster"].values()) == turns
    assert_close(result, models[turns.index(max(turns))])
    for cid, own in data.items():
        assert_close(result.client_model(cid), models[choice(own)])
    assert [result.history[0][tag] for tag in ("bytes/up", "bytes/down")] == [4 * WHOLE, 4 * 3 * WHOLE]


@slow
def test_ifca_with_one_model_is_the_plain_mean():
    register()
    assert_close(run({**PLAIN, "algorithm": "ifca", "ifca.clusters": 1}), plain_mean())


@slow
def test_a_penalty_and_a_clip_go_by_the_model_that_the_client_chose():
    register(data=opposed_data())
    settings = {**PLAIN, "algorithm": "ifca", "ifca.clusters": 3, "client.batch_size": 64}
    plain = run(settings)
    # With one step a turn, the proximal term is zero only if it is measured from where the turn began.
    pulled = run({**settings, "client.mixins": ["fedprox"], "fedprox.mu": 5, "server.clip_norm": 0.5})
    assert plain.history[0]["ifca/clusters_chosen"] > 1
    for cid in SIZES:
        assert_close(pulled.client_model(cid), plain.client_model(cid))


@slow
def test_ifca_drops_an_upload_for_a_cluster_that_it_lacks(caplog):
    class Straying(easyfl_ext.registry.algorithms["ifca"].client):
        def post_train(self):
            super().post_train()
            if self.cid == "d":
                self.join_group("7")

    register()
    easyfl_ext.register_client(Straying)
    strayed = run(PLAIN, algorithm="ifca")
    assert "['7'], which the server does not have" in caplog.text
    fix_cohorts("ifca", ["abc"] * 3)
    assert_identical(strayed, run(PLAIN, algorithm="ifca"))


# HeteroFL


class Slim(nn.Module):
    def __init__(self, whole, rate):
        super().__init__()
        self.width, self.rate = math.ceil(5 * rate), rate
        first, last = whole["encoder.0.weight"][: self.width], whole["head.weight"][:, : self.width]
        parts = first, whole["encoder.0.bias"][: self.width], last, whole["head.bias"]
        self.parts = nn.ParameterList(part.clone() for part in parts)

    def forward(self, x):
        w, b, v, c = self.parts
        return torch.tanh((x @ w.T + b) / self.rate) @ v.T + c


def test_heterofl_follows_a_plain_loop_and_sends_only_slices(monkeypatch):
    initial, data = register()
    rates, cohorts, whole = {"a": 1, "b": 0.5, "c": 0.25, "d": 0.5}, ["abcd", "bc", "c"], state(initial)
    fix_cohorts("heterofl", cohorts)
    for cohort in cohorts:
        uploads = [trained(Slim(whole, rates[cid]), data[cid], clip=1).parts for cid in cohort]
        for place, tensor in enumerate(whole.values()):
            for at in torch.ones_like(tensor).nonzero().tolist():
                held = [own[place] for own in uploads if all(i < n for i, n in zip(at, own[place].shape, strict=True))]
                if held:
                    tensor[tuple(at)] = sum(own[tuple(at)].item() for own in held) / len(held)
    settings = {**PLAIN, "algorithm": "heterofl", "heterofl.rate_of": {"d": 0.5}}

    result = run(settings)

    assert_close(result, whole)
    size = {cid: 4 * (8 * math.ceil(5 * rate) + 3) for cid, rate in rates.items()}
    for row, cohort in zip(result.history, cohorts, strict=True):
        assert row["bytes/up"] == row["bytes/down"] == sum(map(size.get, cohort))
    transports = use_bytes(monkeypatch)
    run(settings)
    down, up = map(easyfl_ext.messages.decode, transports[0].sent[-2:])
    assert (
        sum(own.nbytes for own in down.weights.values()) == sum(own.nbytes for own in up.update.values()) == size["c"]
    )


@slow
def test_heterofl_at_full_width_is_the_plain_mean():
    register()
    assert_close(run({**PLAIN, "algorithm": "heterofl", "heterofl.rates": [1], "client.clip_grad": None}), plain_mean())


def test_heterofl_measures_batch_norm_on_the_whole_model():
    _, data = register(seeded_model(norm=True))
    model = run({**PLAIN, "algorithm": "heterofl", "client.batch_size": 64}).model
    inputs = [model.encoder[0](own["x"]) for own in data.values()]
    torch.testing.assert_close(model.encoder[1].running_mean, torch.cat(inputs).mean(0))
    torch.testing.assert_close(model.encoder[1].running_var, sum(len(x) * x.var(0) for x in inputs) / 48)


@pytest.mark.parametrize(
    ("name", "norm"), [("lenet", "batch"), ("lenet", "group"), pytest.param("resnet18", "batch", marks=slow)]
)
def test_a_narrow_network_is_the_whole_one_with_its_other_channels_silenced(name, norm):
    whole = easyfl_ext.registry.models[name](DataSpec((1, 28, 28), {"": (10,)}), norm=norm).eval()
    narrow, x = narrowed(whole, 0.25), torch.randn(3, 1, 28, 28)
    assert sum(own.numel() for own in narrow.parameters()) < sum(own.numel() for own in whole.parameters()) / 8
    assert narrow(x).shape == (3, 10)
    for own, part in zip(whole.parameters(), narrow.parameters(), strict=True):
        own.data = torch.zeros_like(own)
        own.data[tuple(map(slice, part.shape))] = part.data
    if norm == "batch":
        torch.testing.assert_close(narrow(x), whole(x))


# FedDF


def public_data(labels=None):
    own = client_data({"v": 10}, seed=2)["v"]
    return FederatedTensorDataset({"x": own["x"], "y": own["y"] if labels is None else labels}), own


def test_feddf_follows_a_plain_loop_and_reads_no_label():
    val, public = public_data(torch.zeros(10, dtype=torch.long))
    model, data = register(val=val)
    for _ in range(2):
        teachers = [trained(copy.deepcopy(model), own) for own in data.values()]
        model = with_state(model, mean(list(map(state, teachers)), list(SIZES.values())))
        target = torch.stack([teacher(public["x"]) for teacher in teachers]).mean(0).softmax(1).detach()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 5)) / 2
            optimizer.zero_grad()
            (target * (target.log() - model(public["x"]).log_softmax(1))).sum(1).mean().backward()
            optimizer.step()

    settings = {**PLAIN, "server.rounds": 2, "algorithm": "feddf"}
    result = run(settings, feddf={"steps": 5, "lr": 0.01, "check_share": 0, "check_every": 2})

    assert_close(result, model, 1e-4)
    assert_close(run(settings, feddf={"steps": 0}), run(settings, algorithm="fedavg"))
    assert (result.model.head.weight - run(settings, algorithm="fedavg").model.head.weight).abs().max() > 0.01


def test_feddf_keeps_its_best_step_and_stops_without_a_look_at_test_data():
    losses, seen, uploads = iter([5, 4, 6, 3, 7, 8, 1]), [], []

    class Scripted(server_of("feddf")):
        def model_figures(self, model, checked):
            seen.append((state(model), torch.cat([x for x, _ in checked])))
            return {"loss": next(losses)}

        def model_answer(self, model, batch):
            uploads.extend(batch[0].tolist() * (model in self.get_client_uploads()[MODEL].values()))
            return super().model_answer(model, batch)

    val, public = public_data()
    register(val=val)
    easyfl_ext.register_server(Scripted)
    result = run({"server.rounds": 1}, algorithm="feddf", feddf={"check_every": 2, "patience": 4})

    assert (len(seen), result.history[0]["feddf/steps"]) == (6, 6)
    assert_identical(result, seen[3][0])
    checked, distilled = set(map(tuple, seen[0][1].tolist())), set(map(tuple, uploads))
    assert (len(checked), len(distilled)) == (2, 8)
    assert checked | distilled == set(map(tuple, public["x"].tolist()))


# Power-of-Choice


def test_power_of_choice_among_all_trains_the_worst_and_pays_for_asking():
    model, data = register()
    for _ in range(3):
        worst = sorted(data, key=lambda cid: loss_of(model, data[cid]))[-2:]
        uploads = [state(trained(copy.deepcopy(model), data[cid])) for cid in worst]
        model = with_state(model, mean(uploads, [SIZES[cid] for cid in worst]))

    result = run({**PLAIN, "server.clients_per_round": 2, "server.mixins": ["powerofchoice"]})

    assert_close(result, model)
    assert [result.history[0][tag] for tag in ("bytes/up", "bytes/down")] == [2 * WHOLE + 4 * 8, (2 + 4) * WHOLE]


@slow
def test_power_of_choice_without_spare_candidates_draws_by_size_and_asks_nobody():
    drawn = []

    class Drawing(server_of("powerofchoice")):
        def pre_run(self):
            for self._current_round in range(1000):
                drawn.extend(client.cid for client in self.selection(self._clients, 1))

        def ask_clients(self, *_):
            pytest.fail("losses were asked for")

    register()
    easyfl_ext.register_server(Drawing)
    settings = {"server.rounds": 1, "server.clients_per_round": 1, "powerofchoice.candidates": 1}
    run(settings, algorithm="powerofchoice")
    for cid, size in SIZES.items():
        assert drawn.count(cid) / 1000 == pytest.approx(size / 48, abs=0.05)


@slow
def test_the_clock_times_slices_and_questions():
    register()
    slow_link = {"server.rounds": 1, "clock": {"bandwidth": 1e-4, "step_seconds": 1e-9}}

    def seconds(settings):
        return run({**slow_link, **settings}).history[0]["clock/seconds"]

    whole = seconds({})
    narrow = seconds({"algorithm": "heterofl", "heterofl.rate_of": dict.fromkeys(SIZES, 0.25)})
    asking = seconds({"algorithm": "powerofchoice", "server.clients_per_round": 2})
    assert (narrow / whole, asking / whole) == pytest.approx((19 / 43, (3 * WHOLE + 8) / (2 * WHOLE)), rel=1e-3)


# Beside other features


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "fedproto", "client.mixins": ["fedprox"], "attack.type": "label_flip", "attack.share": 0.25},
        {"algorithm": "ifca", "compression.upload": "topk", "server.aggregation_strategy": "centered_clipping"},
        {"algorithm": "ifca", "client.mixins": ["fedrep"], "server.mixins": ["powerofchoice"]},
        {"algorithm": "ifca", "client.mixins": ["ditto"], "server.aggregation_strategy": "median"},
        {"algorithm": "heterofl", "heterofl.redraw": True, "compression.upload": "int8", "server.clip_norm": 0.2},
        {"algorithm": "heterofl", "client.mixins": ["moon"], "server.mixins": ["powerofchoice", "fedavgm"]},
        {"algorithm": "heterofl", "clock": {"speeds": "lognormal", "over_selection": 1.3}},
        {"algorithm": "feddf", "compression.upload": "int8", "server.mixins": ["powerofchoice"], "feddf.steps": 4},
        {"algorithm": "scaffold", "server.mixins": ["powerofchoice"]},
    ],
    ids=str,
)
def test_combinations_resume_exactly_and_work_from_messages(settings, monkeypatch):
    register_problem(seeded_model(norm=True, dropout=0.2))
    settings = {"server.clients_per_round": 3, **settings}
    whole = run(settings)
    assert_same_run(easyfl_ext.resume(run({**settings, "server.rounds": 2}).run_dir, ["server.rounds=3"]), whole)
    use_bytes(monkeypatch)
    assert_same_run(run(settings), whole, personal=False)


@slow
@pytest.mark.parametrize("algorithm", ["heterofl", "feddf"])
def test_dp_sgd_without_noise_or_clipping_is_a_plain_step(algorithm):
    register_problem()
    held_out = [IndexedDataset(TensorSamples(**client_data(seed=seed)["c"])) for seed in (1, 2)]
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data()), *held_out)
    settings = {**PLAIN, "algorithm": algorithm, "client.batch_size": 64, "feddf.steps": 2}
    assert_close(
        run(settings, privacy={"epsilon": None, "unit": "sample", "clip_norm": 1e6, "sample_rate": 1}),
        run(settings),
        1e-3,
    )


@slow
@pytest.mark.parametrize("algorithm", ["fedproto", "ifca"])
def test_an_export_has_the_personal_model_that_the_run_scored(algorithm):
    register(data=opposed_data())
    result = run(algorithm=algorithm)
    for cid in "ab":
        export(result.run_dir, cid, client=cid)
        assert_identical(load_file(f"{cid}/model.safetensors"), dict(result.client_model(cid).state_dict()))


@slow
def test_power_of_choice_selects_for_mas_through_its_split():
    register_tasks()
    settings = {"server.clients_per_round": 2, "server.mixins": ["powerofchoice"], "mas.merge_rounds": 1}
    result = run(settings, algorithm="mas")
    assert len(result.summary["groups"]) == 2
    assert all(row["bytes/down"] > 2 * row["bytes/up"] for row in result.history)


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.first(x).view(len(x), 6))


PRIVATE = {"privacy.clip_norm": 1, "privacy.epsilon": None}
PER_SAMPLE = {**PRIVATE, "privacy.unit": "sample"}


@slow
@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("fedproto", {"compression.upload": "int8"}, "compression.upload cannot go with FedProtoClient"),
        ("fedproto", {"attack.type": "sign_flip"}, "attack.type cannot go with FedProtoClient"),
        ("fedproto", PER_SAMPLE, "privacy.unit=sample cannot go with FedProtoClient"),
        ("fedproto", {"fedproto.head": "encoder"}, "'encoder' is no nn.Linear"),
        ("fedproto", {"client.tasks": ["tokens"]}, "of the kind classification"),
        ("fedavg", {"server.mixins": ["fedproto"]}, "Add fedproto to client.mixins"),
        ("fedavg", {"server.mixins": ["ifca"]}, "Add ifca to client.mixins"),
        ("ifca", PER_SAMPLE, "which model a client chooses has no noise"),
        ("ifca", {"server.mixins": ["fedavgm"]}, "steps one global model"),
        ("ifca", {"attack": {"type": "ipm", "share": 0.25}}, "the attack needs whole models"),
        ("heterofl", PRIVATE, "the noise is set for one plain sum"),
        ("heterofl", {"server.mixins": ["feddf"], "data.validation_split": 0.2}, "as a whole model"),
        ("heterofl", {"server.aggregation_strategy": "median"}, "updates of one shape"),
        ("heterofl", {"heterofl.rates": [0.5]}, "the largest must be 1"),
        ("heterofl", {"heterofl.rate_of": {"e": 0.5}}, "'e', which is no client"),
        ("heterofl", {"client.mixins": ["fedper"]}, "keep no part of the model"),
        ("heterofl", {"model": "fixed"}, "cannot cut this model to the rate 0.25"),
        ("feddf", {"data.validation_split": 0}, "feddf distils on the server's validation data"),
        ("feddf", {"server.clip_norm": 1}, "server.clip_norm: that would undo"),
        ("feddf", {"client.mixins": ["fedper"]}, "keep no part of the model"),
        ("feddf", PRIVATE, "keep_uploads"),
        ("feddf", PER_SAMPLE, "reads the held-out data"),
        ("powerofchoice", PER_SAMPLE, "has no noise"),
        ("powerofchoice", {"powerofchoice.candidates": 3}, "at least server.clients_per_round"),
    ],
    ids=str,
)
def test_what_cannot_be_right_is_refused(algorithm, settings, message):
    register_problem()
    if "model" in settings:
        easyfl_ext.register_model(Fixed)
    with pytest.raises(ConfigError, match=message):
        run(settings, algorithm=algorithm)

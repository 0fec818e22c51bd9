"""Each attack against its identity, under other algorithms, and in a report."""

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import Attack, BaseClient, BaseServer, ConfigError, FederatedTensorDataset
from easyfl_ext.attacks.builtin import Backdoor, LabelFlip, LittleIsEnough
from easyfl_ext.server import MODEL
from easyfl_ext.transforms import Round
from tests.algorithms.mas.mas_support import register_tasks
from tests.coordinator.test_resume import interrupted
from tests.plain_support import InOrder
from tests.support import (
    ASYNCHRONOUS,
    BASE,
    CLASSIFICATION_ALGORITHMS,
    SIZES,
    assert_close,
    assert_same_run,
    client_data,
    differ,
    register_problem,
    run,
    seeded_model,
    weights,
)

ONE_ROUND = {"server.rounds": 1}


def register_twins():
    """Four clients with the same data in the same order, and so with the same update."""
    model = seeded_model()
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(InOrder(dict.fromkeys("abcd", client_data()["b"])))
    return model


def register_images(clients=5, samples=30):
    """The class is the brighter half."""
    generator = torch.Generator().manual_seed(0)

    def part():
        x, y = torch.rand(samples, 1, 10, 10, generator=generator) / 2, torch.arange(samples) % 2
        x[y == 0, :, :, :2] += 0.5
        x[y == 1, :, 8:] += 0.5
        return {"x": x, "y": y}

    easyfl_ext.register_model(seeded_model(lambda: nn.Sequential(nn.Flatten(), nn.Linear(100, 2))))
    easyfl_ext.register_dataset(*(FederatedTensorDataset({str(n): part() for n in range(clients)}) for _ in "ab"))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("attack", "factor"),
    [
        ({"type": "sign_flip", "share": 0.5}, 0),
        ({"type": "noise", "share": 0.25, "args": {"std": 0}}, 3 / 4),
        ({"type": "ipm", "share": 0.25}, (3 - 2) / 4),
        ({"type": "ipm", "share": 0.5, "args": {"epsilon": 5}}, (2 - 10) / 4),
        ({"type": "alie", "share": 0.25, "args": {"z": 3}}, 1),
        ({"type": "sign_flip", "share": 0}, 1),
    ],
    ids=str,
)
def test_among_identical_clients_an_attack_scales_the_mean(attack, factor):
    start = weights(register_twins())
    honest = weights(run(ONE_ROUND))
    expected = {name: value + factor * (honest[name] - value) for name, value in start.items()}
    assert_close(run(ONE_ROUND, attack=attack), expected)


def test_noise_has_its_deviation():
    register_images()
    before, after = (run(ONE_ROUND, attack={"type": "noise", "share": 1, "args": {"std": std}}) for std in (0, 5))
    assert (after.model[1].weight - before.model[1].weight).std().item() == pytest.approx(5 / 2, rel=0.15)


@pytest.mark.parametrize(("clients", "hostile", "z"), [(25, 5, 0.2533), (10, 2, 0)])
def test_a_little_is_enough(clients, hostile, z):
    honest, warnings = torch.randn(clients - hostile, 3), []
    sent = LittleIsEnough().collude(Round(honest, torch.zeros(hostile, 3), 0.2, warnings.append))
    torch.testing.assert_close(sent, honest.mean(0) + z * honest.std(0), atol=2e-4, rtol=0)
    assert bool(warnings) == (z == 0)


def test_label_flipping_equals_training_on_flipped_labels():
    model, train = register_problem()
    attacked = run(attack={"type": "label_flip", "share": 0.5})
    hostile = attacked.summary["hostile_clients"]
    flipped = {cid: {"x": own["x"], "y": 2 - own["y"] if cid in hostile else own["y"]} for cid, own in train.items()}
    test = FederatedTensorDataset(client_data(dict.fromkeys(SIZES, 5), seed=1))
    easyfl_ext.register_dataset(FederatedTensorDataset(flipped), test)
    assert len(hostile) == 2
    assert_same_run(attacked, run())
    assert differ(attacked, model)


def test_flipping_leaves_missing_labels():
    attack = LabelFlip()
    attack.prepare(None, {"a": 3, "b": 2})
    y = attack.poison((None, {"a": torch.tensor([0, -100, 2]), "b": torch.tensor([1.0, torch.nan, 0.0])}))[1]
    assert y["a"].tolist() == [2, -100, 0] and y["b"].nan_to_num(7).tolist() == [0, 7, 1]


def test_a_backdoor_replaces_the_model_and_is_measured():
    class Idle(BaseClient):
        def post_train(self):
            if self.cid not in hostile:
                self.model = self.downloaded_model()
            else:
                trained.update(weights(self.model))
                trained.update({name: value.clone() for name, value in trained.items()})

    register_images()
    keys = {"server.clients_per_round": 5, "client.local_epoch": 10, **ONE_ROUND}
    attacked = run(keys, attack={"type": "backdoor"})
    hostile, trained = attacked.summary["hostile_clients"], {}

    x, y = attacked.data.test.samples().fetch(torch.arange(150))
    x[:, :, list(Backdoor.ROWS), list(Backdoor.COLUMNS)] = 1
    by_hand = (attacked.model(x[y == 0]).argmax(1) == 1).float().mean().item() * 100
    assert attacked.metrics["test/attack_success"] == pytest.approx(by_hand, abs=3)
    unboosted = run(keys, attack={"type": "backdoor", "args": {"boost": 0}})
    assert attacked.metrics["test/attack_success"] > unboosted.metrics["test/attack_success"] + 30
    assert easyfl_ext.evaluate(attacked.run_dir) == attacked.metrics

    easyfl_ext.register_client(Idle)
    assert_close(run(keys, attack={"type": "backdoor"}), trained)


def test_the_seed_decides_who_is_hostile():
    register_problem(sizes=dict.fromkeys("abcdefghij", 4))

    def hostile(seed, share):
        return run(ONE_ROUND, seed=seed, attack={"type": "noise", "share": share}).summary["hostile_clients"]

    assert hostile(0, 0.3) == hostile(0, 0.3) != hostile(1, 0.3)
    assert set(hostile(0, 0.3)) < set(hostile(0, 0.5))


REFUSED = {
    **{(name, "ipm"): "no round waits for them" for name in ASYNCHRONOUS},
    **{(name, "ipm"): "group by group" for name in ("heterofl", "ifca", "fedhca2", "matfl", "gossip")},
    ("cyclic", "ipm"): "no other update",
    **{("fedproto", attack): "no weights" for attack in ("sign_flip", "ipm")},
}


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["label_flip", "sign_flip", "ipm"])
@pytest.mark.parametrize(
    "algorithm", [name for name in CLASSIFICATION_ALGORITHMS if name not in ("centralized", "local")]
)
def test_an_attack_works_under_every_algorithm_and_through_a_resume(algorithm, attack):
    register_problem(seeded_model(norm=True))
    keys = {"algorithm": algorithm, "attack": {"type": attack, "share": 0.25}, "checkpoint.every": 2}
    lap = {"server.rounds": len(SIZES)} if algorithm == "cyclic" else {}
    keys |= lap
    if refusal := REFUSED.get((algorithm, attack)):
        with pytest.raises(ConfigError, match=refusal):
            run(keys)
        return
    interrupted(lambda: run(keys, task_id="x"), 3)
    whole = run(keys)
    assert_same_run(easyfl_ext.resume("runs/x"), whole)
    honest = run(lap, algorithm=algorithm)
    if algorithm == "fedproto":
        # It has no global model. The prototypes reach every client, the honest ones too.
        assert all(differ(whole.client_model(cid), honest.client_model(cid)) for cid in whole.clients)
    else:
        assert differ(whole, honest)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["noise", "backdoor"])
def test_an_attack_is_the_same_on_workers_and_in_a_stack(attack):
    register_images()
    keys = {"attack.type": attack, "server.aggregation_strategy": "multi_krum", "server.clients_per_round": 5}
    inline = run(keys)
    assert_same_run(inline, run(keys | {"execution.backend": "process", "execution.workers": 2}))
    assert_close(inline, run(keys | {"execution.batched": True}), 1e-4)


def test_mas_takes_an_attack_on_updates_and_refuses_one_on_classes():
    register_tasks()
    assert differ(run(algorithm="mas", attack={"type": "ipm", "share": 0.3}), run(algorithm="mas"))
    with pytest.raises(ConfigError, match="needs class labels"):
        run(algorithm="mas", attack={"type": "label_flip", "share": 0.3})


def test_a_servers_own_aggregation_sees_what_colluders_sent():
    @easyfl_ext.register_attack("absent")
    class Absent(Attack):
        def collude(self, known):
            return known.honest.mean(0) * 0

    class Inspecting(BaseServer):
        def aggregation(self):
            models = self.get_client_uploads()[MODEL]
            self.summary["still"] = [cid for cid, model in models.items() if not differ(model, self._model)]

    register_problem()
    easyfl_ext.register_server(Inspecting)
    summary = run(ONE_ROUND, attack={"type": "absent", "share": 0.5}).summary
    assert sorted(summary["still"]) == summary["hostile_clients"]


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"type": "signflip"}, "Did you mean 'sign_flip'"),
        ({"type": "noise", "share": 0.05}, "none of them"),
        ({"type": "noise", "args": {"sigma": 1}}, "does not suit noise"),
        ({"type": "noise", "args": {"std": "wide"}}, "std must be a number"),
        ({"type": "backdoor"}, "needs images"),
        ({"kind": "noise"}, "Unknown key attack.kind"),
    ],
    ids=str,
)
def test_a_bad_attack_is_refused(attack, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run(attack=attack)


def test_a_report_sets_attacks_against_defences():
    register_problem()
    grid = {"attack.type": ["none", "noise"], "server.aggregation_strategy": ["FedAvg", "median"]}
    swept = easyfl_ext.sweep({**BASE, **ONE_ROUND, "task_id": "s", "attack.share": 0.25}, grid, jobs=1)
    lines = easyfl_ext.report("runs/s", figures=False).text.split("Attacks against defences")[1].splitlines()
    cells = {words[0]: words[1:] for words in map(str.split, lines[1:5]) if words}
    assert cells["defence"] == ["none", "noise"]
    for done in swept.runs:
        shown = cells[done.values["server.aggregation_strategy"]][done.values["attack.type"] == "noise"]
        assert float(shown) == pytest.approx(easyfl_ext.open_run(done.run_dir).metrics["test/accuracy"], abs=0.5)

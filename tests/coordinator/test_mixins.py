"""An add-on that is written once goes in front of any algorithm."""

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, Penalty, registry
from easyfl_ext.algorithms.feddyn import FedDynClient
from easyfl_ext.inspection import lacks_consent
from tests.algorithms.mas.mas_support import register_tasks
from tests.coordinator.test_resume import interrupted
from tests.support import (
    ASYNCHRONOUS,
    BASE,
    CLASSIFICATION_ALGORITHMS,
    assert_close,
    assert_same_run,
    differ,
    mostly_slow,
    register_problem,
    run,
    seeded_model,
)


class Shaken:
    """A loss term, and noise that grows with the client's turns."""

    calls_super = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.turns = 0

    def compute_loss(self, batch):
        return super().compute_loss(batch) + 0.05 * sum(p.square().sum() for p in self.model.parameters())

    def post_train(self):
        super().post_train()
        self.turns += 1
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.01 * self.turns * torch.randn_like(parameter)


class Rotating(BaseServer):
    def selection(self, clients, clients_per_round):
        return [clients[(self._current_round + place) % len(clients)] for place in range(2)]


def by_hand(client):
    class Mine(client):
        turns = 0

        def compute_loss(self, batch):
            return client.compute_loss(self, batch) + 0.05 * sum(p.square().sum() for p in self.model.parameters())

        def post_train(self):
            client.post_train(self)
            self.turns += 1
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    parameter.data += 0.01 * self.turns * torch.randn_like(parameter)

    return Mine


MIXED = {"client.mixins": ["shaken"], "server.mixins": ["rotating"]}


@pytest.fixture(autouse=True)
def add_ons():
    easyfl_ext.register_client(Shaken, name="shaken")
    easyfl_ext.register_server(Rotating, name="rotating")


@pytest.mark.parametrize("algorithm", mostly_slow([*CLASSIFICATION_ALGORITHMS, "mas"]))
@pytest.mark.wide
def test_one_mixin_equals_a_subclass_of_each_algorithm(algorithm):
    register_tasks() if algorithm == "mas" else register_problem(seeded_model(norm=True))
    # An asynchronous server has no cohort to select, and these two are selections themselves.
    settings = {
        "algorithm": algorithm,
        "server.rounds": 2,
        "server.mixins": ["rotating"] * (algorithm not in (*ASYNCHRONOUS, "powerofchoice", "cyclic")),
    }
    plain, mixed = run(settings), run(MIXED | settings)
    easyfl_ext.register_client(by_hand(registry.algorithms[algorithm].client or BaseClient))

    assert_same_run(mixed, run(settings))
    assert differ(mixed.client_model(mixed.clients[0]), plain.client_model(plain.clients[0]))


@pytest.mark.wide
@pytest.mark.parametrize("hook", ["compute_loss", "penalty"])
@pytest.mark.parametrize("algorithm", ["fedavg", "mas"])
def test_a_term_of_the_loss_is_weight_decay(algorithm, hook):
    """Under MAS too, where each group must get it once."""

    def compute_loss(self, batch):
        return super(decay, self).compute_loss(batch) + 0.05 * sum(p.square().sum() for p in self.model.parameters())

    def penalty(self):
        return Penalty(0.1, {name: 0.1 * weight.detach() for name, weight in self.model.named_parameters()})

    decay = type("Decay", (), {hook: locals()[hook], "calls_super": True})
    easyfl_ext.register_client(decay, name="decay")
    register_tasks() if algorithm == "mas" else register_problem()
    settings = {"algorithm": algorithm, "mas.groups": [["a", "b"], ["c"]], "mas.merge_rounds": 1}
    with_term = run(settings | {"client.mixins": ["decay"], "client.optimizer.weight_decay": 0})
    assert_close(with_term, run(settings | {"client.optimizer.weight_decay": 0.1}))


def test_an_algorithm_is_a_mixin_too():
    class Both(FedDynClient):
        def penalty(self):
            return Penalty(self.conf.feddyn.alpha + 0.5, self.drift)

    register_problem()
    mixed = run({"client.mixins": "fedprox", "fedprox.mu": 0.5}, algorithm="feddyn")
    easyfl_ext.register_client(Both)
    assert_same_run(mixed, run(algorithm="feddyn"))


def test_a_resume_needs_the_mixins_and_ends_as_an_unbroken_run():
    register_problem()
    settings = MIXED | {"algorithm": "feddyn", "server.rounds": 5, "checkpoint.every": 2}
    whole = run(settings)
    interrupted(lambda: run(settings, task_id="x"), 3)
    del registry.clients.named["shaken"]
    with pytest.raises(ConfigError, match=r"client\.mixins names 'shaken'.*--import"):
        easyfl_ext.resume("runs/x")
    easyfl_ext.register_client(Shaken, name="shaken")
    assert_same_run(easyfl_ext.resume("runs/x"), whole)


@pytest.mark.slow
def test_mixins_reach_workers():
    class Local:
        calls_super = True

        def post_train(self):
            super().post_train()
            self.seen = [*getattr(self, "seen", []), self.post_train]
            self.track("seen", len(self.seen))

    register_problem()
    easyfl_ext.register_client(Local, name="local_class")
    settings = MIXED | {"algorithm": "feddyn", "client.mixins": ["local_class", "shaken"]}
    assert_same_run(run(settings), run(settings | {"execution.backend": "process", "execution.workers": 2}))


def test_a_sweep_varies_mixins_and_a_report_names_them():
    register_problem()
    base = {**BASE, "server.rounds": 1, "algorithm": "feddyn"}
    swept = easyfl_ext.sweep({**base, "task_id": "a"}, {"client.mixins": [[], ["shaken"]]}, jobs=1)
    assert [done.status for done in swept.runs] == [swept.runs[0].status] * 2 and not swept.failed
    assert "[shaken]" in easyfl_ext.report("runs/a", figures=False).text

    easyfl_ext.sweep({**base, "task_id": "b", "client.mixins": ["fedprox"]}, {"fedprox.mu": [0.1, 1]}, jobs=1)
    text = easyfl_ext.report("runs/b", figures=False).text
    assert "Settings: 2" in text and "fedprox" in text


class Selfish(BaseClient):
    def post_train(self):
        pass

    def load_optimizer(self, conf):
        return super().load_optimizer(conf)


@pytest.mark.parametrize(
    ("algorithm", "keys", "message"),
    [
        ("feddyn", {"mixins": ["selfish"]}, "Selfish.post_train stands in front of FedDynClient.post_train"),
        ("fedavg", {"mixins": ["selfish", "shaken"]}, "in front of Shaken.post_train.*calls_super = True"),
        ("fedrep", {"mixins": ["selfish"]}, "FedRepClient trains without load_optimizer, so Selfish.load_optimizer"),
        ("mas", {"mixins": ["fedrep"]}, "MASClient.train would never run"),
        ("feddyn", {"name": "selfish"}, r"half of 'feddyn' does not run. Use client.mixins=\[selfish\]"),
        ("fedavg", {"mixins": ["scaffold"]}, "Add scaffold to server.mixins"),
    ],
)
def test_a_hook_or_a_half_that_may_never_run_is_refused(algorithm, keys, message):
    easyfl_ext.register_client(Selfish, name="selfish")
    with pytest.raises(ConfigError, match=message):
        run(algorithm=algorithm, client=keys)


def test_a_mixin_that_hides_nothing_declares_nothing_and_two_halves_make_an_algorithm():
    register_problem()
    easyfl_ext.register_client(Selfish, name="selfish")
    halves = {"client.mixins": ["scaffold"], "server.mixins": ["scaffold"], "server.rounds": 2}
    assert_same_run(run(halves), run({"server.rounds": 2}, algorithm="scaffold"))
    assert len(run({"client.mixins": ["selfish"], "server.rounds": 1}).history) == 1


@pytest.mark.parametrize(
    ("mixins", "message"),
    [(["shakn"], "Did you mean 'shaken'"), (["shaken", "shaken"], "one class twice"), (["feddyn"], "brings already")],
)
def test_bad_mixins_are_refused(mixins, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run({"client.mixins": mixins}, algorithm="feddyn")


def test_a_mixin_does_not_vouch_for_the_class_behind_it():
    class Careful(BaseClient):
        replayable = True

    mixed = type("Mixed", (Careful, by_hand(BaseClient)), {})
    assert lacks_consent(mixed, "replayable", ["compute_loss"]) == ["compute_loss"]

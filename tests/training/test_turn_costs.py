"""A worker reuses its models. Nothing of one client reaches another, and a turn does a counted amount of work."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.training.fast.stacked_trainer import ParameterStack
from easyfl_ext.training.optimizers import KeptUpdater
from easyfl_ext.weights import ModelCopier
from tests.support import Net, assert_identical, register_problem, run, seeded_model
from tests.training import cpu_graphs


class Roomy(Net):
    def __init__(self):
        super().__init__(norm=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("shift", torch.zeros(3), persistent=False)
        self.gains, self.table = {"all": [1.0]}, np.ones(1)

    def forward(self, x):
        return super().forward(self.frozen(x)) * self.gains["all"][-1] * float(self.table[0]) + self.shift


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


MEDDLING = {
    "forward hook": lambda model: model.head.register_forward_hook(lambda layer, x, output: 2 * output),
    "gradient hook": lambda model: model.head.weight.register_hook(lambda gradient: 2 * gradient),
    "swapped layer": lambda model: model.encoder.__setitem__(2, nn.ReLU()),
    "new head": lambda model: setattr(model, "head", nn.Linear(5, 3)),
    "requires_grad": lambda model: model.head.requires_grad_(False),
    "unfrozen": lambda model: model.frozen.requires_grad_(True),
    "frozen data": lambda model: model.frozen.weight.data.mul_(2),
    "replaced data": lambda model: setattr(model.head.bias, "data", torch.ones(3)),
    "left gradient": lambda model: setattr(model.frozen.bias, "grad", torch.ones(4)),
    "setting": lambda model: setattr(model.encoder[1], "momentum", 0.9),
    "nested list": lambda model: model.gains["all"].append(2.0),
    "array": lambda model: model.table.fill(2),
    "loose buffer": lambda model: model.shift.add_(torch.arange(3)),
    "class": lambda model: setattr(model.head, "__class__", Doubled),
    "type": lambda model: model.double(),
}


def without_reuse(monkeypatch):
    monkeypatch.setattr(Lane, "lend", lambda self, blueprint: blueprint.copier.copy(blueprint.device))


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
@pytest.mark.slow
def test_what_one_client_does_to_its_model_reaches_no_other(meddle, monkeypatch):
    class Meddling(BaseClient):
        def pre_train(self):
            if self.cid == "b":
                meddle(self.model)

    initial, _ = register_problem(seeded_model(Roomy))
    easyfl_ext.register_client(Meddling)
    reused = run({"client.clip_grad": 1})
    without_reuse(monkeypatch)
    assert_identical(reused, run({"client.clip_grad": 1}))
    assert_identical(reused.model.frozen, initial.frozen)


@pytest.mark.wide
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: model.head, nn.Module.state_dict, lambda model: {0: model.head.bias}]
)
def test_a_model_that_the_users_code_holds_on_to_keeps_that_turns_weights(part, batched):
    held = []

    class Holding(BaseClient):
        def post_train(self):
            held.append((part(self.model), copy.deepcopy(part(self.model))))

    register_problem()
    easyfl_ext.register_client(Holding)
    run({"execution.batched": batched, "server.rounds": 2})
    assert len(held) == 8
    for kept, then in held:
        assert_identical(kept, then)


def test_a_self_contained_class_has_its_models_reused_unchecked_but_not_its_subclass():
    class Promising(BaseClient):
        self_contained = True

        def post_train(self):
            models.append(self.model)

    class Adding(Promising):
        def pre_train(self):
            pass

    register_problem()
    for client, expected in ((Promising, 1), (Adding, 4)):
        models = []
        easyfl_ext.register_client(client)
        run({"server.rounds": 1})
        assert len(set(models)) == expected


def test_a_self_contained_server_is_told_that_it_cannot_read_a_clients_losses():
    class Reading(BaseServer):
        self_contained = True

        def post_train(self):
            print(self.selected_clients[0].train_loss)

    register_problem()
    easyfl_ext.register_server(Reading)
    with pytest.raises(easyfl_ext.EasyFLError, match="self_contained"):
        run()


def test_an_optimisers_state_is_the_clients_own_to_keep_or_clear(monkeypatch):
    class Carrying(BaseClient):
        transient = ("optimizer",)

        def load_optimizer(self, conf):
            self.optimizer = super().load_optimizer(conf)
            if self.cid in states:
                self.optimizer.load_state_dict(states[self.cid])
            return self.optimizer

        def post_step(self):
            if self.cid == "c":
                self.optimizer.state.clear()

        def post_train(self):
            states[self.cid] = self.optimizer.state_dict()

    register_problem()
    easyfl_ext.register_client(Carrying)
    states = {}
    reused = run()
    states = {}
    monkeypatch.setattr(KeptUpdater, "suits", lambda *_: False)
    assert_identical(reused, run())


def test_frozen_weights_are_one_memory_for_all_turns():
    addresses = set()

    class Noting(BaseClient):
        def post_train(self):
            models = self.model, self.downloaded_model()
            addresses.update(torch._C._data_address(model.frozen.weight) for model in models)

    register_problem(seeded_model(Roomy))
    easyfl_ext.register_client(Noting)
    run({"checkpoint.every": 1})
    assert len(addresses) == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += not operation.is_view
        return operation(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("item", "tolist", "__float__", "__bool__", "cpu", "numpy")
        return function(*args, **(kwargs or {}))


def last_round_costs(algorithm, clients, monkeypatch, model=None, client=None, **settings):
    """What the training of a round does, once the worker is warm."""
    costs = Counter()
    build, replay = ModelCopier.build, cpu_graphs.Graph.replay

    class Counting(easyfl_ext.registry.algorithms[algorithm].server or BaseServer):
        def distribution_to_train(self):
            if self._current_round < 3:
                return super().distribution_to_train()
            with monkeypatch.context() as patch, Reads() as reads, Operations() as operations:
                patch.setattr(ModelCopier, "build", lambda *given: (costs.update(["models"]), build(*given))[1])
                patch.setattr(ParameterStack, "__init__", None)
                patch.setattr(cpu_graphs.Graph, "replay", lambda graph: unseen(graph))
                super().distribution_to_train()
            costs.update(reads=reads.count, operations=operations.counts.total())

    def unseen(graph):
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            costs["replays"] += 1
            replay(graph)

    register_problem(model or seeded_model(norm=True), {str(cid): 12 for cid in range(clients)})
    easyfl_ext.register_server(Counting)
    if client:
        easyfl_ext.register_client(client)
    settings = {"server.rounds": 4, "server.test_every": 4, "execution.batched": False, **settings}
    run({**settings, "server.clients_per_round": clients}, algorithm=algorithm)
    return costs


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "feddyn", "scaffold", "fedrep", "moon", "ditto"])
def test_on_lanes_a_job_builds_no_model_and_reads_once_however_many_turns_it_has(algorithm, monkeypatch):
    cpu_graphs.use_streams(monkeypatch)
    few, many = (last_round_costs(algorithm, count, monkeypatch, **{"execution.lanes": 2}) for count in (4, 8))
    assert few["models"] == many["models"] == 0
    assert few["reads"] == many["reads"] < 12
    assert many["replays"] == 8 * 3 * (2 if algorithm in ("fedrep", "ditto") else 1)


def test_a_users_hooks_that_read_nothing_cost_no_read_and_no_model(monkeypatch):
    class Cyclic(BaseClient):
        transient = ("itself",)

        def post_train(self):
            self.itself, self.changes = self, self.parameter_changes()

    cpu_graphs.use_streams(monkeypatch)
    few, many = (last_round_costs("fedavg", count, monkeypatch, client=Cyclic) for count in (4, 8))
    assert (few["reads"], many["models"]) == (many["reads"], 0)


def test_a_replayed_turn_takes_a_few_operations_whatever_the_models_depth(monkeypatch):
    cpu_graphs.use_streams(monkeypatch)

    def a_turn(depth):
        layers = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
        few, many = (
            last_round_costs("fedavg", count, monkeypatch, nn.Sequential(*layers), **{"execution.lanes": 1})
            for count in (4, 8)
        )
        return (many["operations"] - few["operations"]) / 4

    assert a_turn(1) == a_turn(3) < 50


def test_a_stack_is_built_once_and_read_once(monkeypatch):
    few, many = (
        last_round_costs("fedavg", count, monkeypatch, seeded_model(), **{"execution.batched": True})
        for count in (8, 16)
    )
    assert few["models"] == many["models"] == 0
    assert few["reads"] == many["reads"]

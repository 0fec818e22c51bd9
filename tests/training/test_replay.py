"""Replay and lanes never change a bit. With a GPU these tests run on it, and else on a counterpart of its graphs."""

import itertools
import random
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.training.fast import cuda
from tests.algorithms.mas.mas_support import TaskNet, register_tasks
from tests.coordinator.test_resume import interrupted
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    Net,
    assert_close,
    assert_same_run,
    register_problem,
    run,
    seeded_model,
)
from tests.training import cpu_graphs
from tests.training.cpu_graphs import paths
from tests.training.test_batched import Tangled, Wide

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Unequal clients, each with a last batch that is smaller.
SIZES = {"a": 18, "b": 22, "c": 15, "d": 26, "e": 10}
BASE = {"device": DEVICE, "execution.batched": False, "server.clients_per_round": 4, "server.test_every": 3}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    cpu_graphs.use_streams(monkeypatch)


def with_and_without(settings=None, lanes=1):
    """The run with graphs, once it has been found equal to the run without."""
    settings = BASE | (settings or {})
    plain = run({**settings, "execution.graphs": False, "execution.lanes": 1})
    replayed = run({**settings, "execution.lanes": lanes})
    assert "replayed" not in paths(plain)
    assert_same_run(replayed, plain)
    return replayed


def reasons(caplog):
    return [message for message in caplog.messages if message.startswith("Some steps are not replayed")]


def assert_replayed(result, caplog):
    assert reasons(caplog) == []
    assert paths(result)["replayed"] > 0


@pytest.mark.parametrize("algorithm", CLASSIFICATION_ALGORITHMS)
@pytest.mark.slow
def test_every_algorithm_with_batch_norm_dropout_and_a_schedule(algorithm, caplog):
    register_problem(seeded_model(norm=True, dropout=0.3), SIZES)
    result = with_and_without({"algorithm": algorithm, "client.optimizer.lr_type": "cosine"}, lanes=3)
    assert_replayed(result, caplog)
    assert paths(result)["replayed"] > paths(result)["ordinary"] / 2


def test_sgdmf_takes_its_own_steps_in_any_lane():
    settings = {"algorithm": "sgdmf", "device": DEVICE, "sgdmf.noise_seed": 1, "server.rounds": 2}
    settings |= {"execution.backend": "inline", "execution.threads": 1}
    first = easyfl_ext.run({**settings, "execution": {"graphs": False, "lanes": 1}})
    assert_same_run(easyfl_ext.run({**settings, "execution.lanes": 4}), first)


@pytest.mark.parametrize(
    "settings",
    [
        {"client.optimizer": {"type": "Adam", "lr": 0.01, "lr_type": "exponential", "lr_gamma": 0.5}},
        {"client.optimizer": {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1}},
        {"client.optimizer": {"nesterov": True, "weight_decay": 0.01}, "client.clip_grad": 0.1},
        {"client.virtual_batch_multiplier": 2, "algorithm": "feddyn", "client.local_epoch": 2},
        {"execution.mixed_precision": True, "client.local_steps": 7},
        {"client.optimizer.lr_type": "custom", "client.local_epoch": 8, "server.clients_per_round": 2},
        {"compression.upload": "int8", "server.clip_norm": 0.1, "test_mode": "test_in_client"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_options_are_replayed_and_agree_with_torchs_own_optimisers(settings, caplog, monkeypatch):
    register_problem(seeded_model(norm=True), SIZES)
    result = with_and_without(settings, lanes=2)
    assert_replayed(result, caplog)
    monkeypatch.setattr(cuda, "stream_class", lambda device: None)
    is_coarse = {"execution.mixed_precision", "compression.upload", "client.optimizer.lr_type"} & settings.keys()
    # Under Adam, the bias before a BatchNorm follows the rounding of a gradient that is zero.
    assert_close(result.model.head, run(BASE | settings).model.head, 0.05 if is_coarse else 1e-4)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.slow
def test_mas_is_replayed_in_all_its_phases(noisy, lanes, caplog):
    register_tasks(seeded_model(TaskNet, noisy=noisy), shuffled=True)
    settings = {"algorithm": "mas", "client.local_epoch": 2, "client.lookahead_step": 2, "server.clients_per_round": 3}
    counts = []
    for rounds in (2, 3, 5):
        phases = {"server.rounds": rounds, "mas": {"affinity_rounds": 2, "merge_rounds": min(3, rounds)}}
        result = with_and_without(settings | phases, lanes)
        counts.append(paths(result))
    assert reasons(caplog) == []
    # More than half of the first two rounds, so measured steps too; and then more in each phase.
    assert counts[0]["ordinary"] < counts[0]["replayed"] < counts[1]["replayed"] < counts[2]["replayed"]
    assert len(result.summary["groups"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "feddyn", "fedrep", "moon", "mas"])
def test_a_resume_may_change_graphs_and_lanes(algorithm):
    if algorithm == "mas":
        register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    else:
        register_problem(seeded_model(norm=True, dropout=0.3), SIZES)
    settings = BASE | {"algorithm": algorithm, "server.rounds": 4, "checkpoint.every": 1}
    whole = run({**settings, "execution.graphs": False})
    interrupted(lambda: run({**settings, "task_id": "cut", "execution.lanes": 1}), after_rounds=2)
    resumed = easyfl_ext.resume("runs/cut", {"execution.lanes": 4})
    assert paths(resumed)["replayed"]
    assert_same_run(resumed, whole)


@slow
def test_workers_replay_too():
    register_problem(seeded_model(norm=True, dropout=0.3), SIZES)
    settings = BASE | {"algorithm": "moon", "server.rounds": 4}
    pooled = run({**settings, "execution": {"backend": "process", "workers": 2, "lanes": 2}})
    assert paths(pooled)["replayed"]
    assert_same_run(pooled, run({**settings, "execution.graphs": False}))


@pytest.mark.parametrize(
    ("model", "algorithm", "momentum"), [(Wide, "fedavg", 0), (Tangled, "feddyn", 0), (Wide, "scaffold", 0.9)]
)
@pytest.mark.wide
def test_stacks_are_replayed(model, algorithm, momentum, caplog):
    register_problem(seeded_model(model), dict.fromkeys("abcde", 14) | {"f": 8})
    settings = {"algorithm": algorithm, "client.optimizer": {"momentum": momentum, "lr_type": "poly"}}
    settings |= {"server.clients_per_round": 6, "server.rounds": 4}
    result = with_and_without({**settings, "execution.batched": True})
    assert_replayed(result, caplog)
    assert paths(result)["stacked"] == 4 * (5 * 4 + 2)
    assert_close(result, run(BASE | settings), 1e-4)


def test_evaluation_is_replayed_and_gives_the_figures_of_ordinary_batches(monkeypatch):
    register_problem(seeded_model(norm=True), SIZES)
    settings = {"server.batch_size": 4, "server.test_every": 1}
    result = with_and_without(settings)
    assert paths(result)["evaluation replayed"] > 2 * paths(result)["evaluation ordinary"]
    monkeypatch.setattr(cuda, "stream_class", lambda device: None)
    assert result.metrics == pytest.approx(run(BASE | settings).metrics, rel=1e-4)


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + (self.calls > 3))


class CountingOnItsClass(Net):
    calls = 0

    def forward(self, x):
        type(self).calls += self.training
        return super().forward(x) * (1 + (self.calls % 7 > 4))


class CountingByIterator(Net):
    def forward(self, x):
        return super().forward(x) * (1 + (self.training and next(COUNTER[0]) % 7 > 4))


class ReachingACounter(Net):
    def forward(self, x):
        next(COUNTER[0])
        return super().forward(x)


COUNTER = [itertools.count()]


class Drawing(Net):
    def forward(self, x):
        return super().forward(x) * (1 + (random.random() < 0.2))


class DrawingFromNumpy(Net):
    def forward(self, x):
        return super().forward(x) * (1 + (np.random.rand() < 0.2))


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 8 else -x)


class Listing(Net):
    def forward(self, x):
        return super().forward(x * (1 + (x[0].tolist()[0] > 1.5)))


class Selecting(Net):
    def forward(self, x):
        return super().forward(x + x[x > 1].sum())


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Counting, "changes Python's state"),
        # What outlasts a turn shows in the proof already.
        (CountingOnItsClass, "gave other bits"),
        (CountingByIterator, "gave other bits"),
        (ReachingACounter, "can reach a count"),
        (Drawing, "draws from a generator on the CPU"),
        (DrawingFromNumpy, "draws from a generator on the CPU"),
        (Branching, "reads a tensor's value"),
        (Listing, "reads a tensor's value"),
        (Selecting, "reads a tensor's value"),
    ],
)
def test_a_model_that_a_replay_would_freeze_gets_the_ordinary_result_and_one_line(model, reason, caplog):
    results = []
    for graphs in (False, "auto"):
        caplog.clear()
        CountingOnItsClass.calls, COUNTER[0] = 0, itertools.count()
        register_problem(seeded_model(model), SIZES)
        results.append(run({**BASE, "execution.graphs": graphs, "server.rounds": 2}))
    assert_same_run(*results)
    assert "replayed" not in paths(results[1])
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert reason in line


TEMPERATURE = 1.0


class Tempered(Net):
    def forward(self, x):
        return super().forward(x) / TEMPERATURE


@pytest.mark.parametrize("what", ["global", "attribute", "frozen weight"])
@pytest.mark.wide
def test_what_a_server_changes_between_rounds_is_not_frozen_in_a_graph(what, caplog, monkeypatch):
    class Cooling(BaseServer):
        def pre_train(self):
            if what == "global":
                monkeypatch.setitem(globals(), "TEMPERATURE", 1.0 + self._current_round)
            elif what == "attribute":
                self._model.encoder[1].p = 0.1 * (1 + self._current_round)
            else:
                self._model.encoder[0].weight.data.mul_(0.5)

    model = seeded_model(Tempered, dropout=0.1)
    model.encoder[0].requires_grad_(False)
    register_problem(model, SIZES)
    easyfl_ext.register_server(Cooling)
    assert_replayed(with_and_without(), caplog)


class Proximal(BaseClient):
    """Its loss uses tensors and numbers that differ from turn to turn, and from epoch to epoch."""

    transient = ("anchors",)

    def pre_train(self):
        self.anchors = [weight.detach().clone() for weight in self.model.parameters()]

    def compute_loss(self, batch):
        pairs = zip(self.model.parameters(), self.anchors, strict=True)
        distance = sum((weight - anchor).square().sum() for weight, anchor in pairs)
        self.track("distance", distance)
        return super().compute_loss(batch) + distance * ord(self.cid) / (100 + self.conf.round_id + self.steps_taken)


class Decaying(BaseClient):
    def post_step(self):
        with torch.no_grad():
            self.model.head.weight.mul_(0.99)


@pytest.mark.parametrize(("client", "hook"), [(Proximal, "compute_loss"), (Decaying, "post_step")])
def test_a_users_own_step_is_replayed_only_if_its_class_opts_in(client, hook, caplog):
    settings = {"client.local_epoch": 2, "server.rounds": 2, "server.clients_per_round": 2}
    register_problem(sizes={"a": 18, "b": 22})
    easyfl_ext.register_client(client)
    assert "replayed" not in paths(with_and_without(settings))
    (line,) = reasons(caplog)
    assert f"has its own {hook}, and does not set replayable = True" in line

    caplog.clear()
    easyfl_ext.register_client(type("Opting", (client,), {"replayable": True}))
    assert_replayed(with_and_without(settings), caplog)


def test_opting_in_is_not_inherited_and_does_not_skip_the_checks(caplog):
    class Tallying(easyfl_ext.registry.algorithms["moon"].client):
        calls = 0

        def compute_loss(self, batch):
            self.calls += 1
            return super().compute_loss(batch) * (1 + (self.calls % 5 == 0))

    register_problem(sizes=SIZES)
    for client in (Tallying, type("Opting", (Tallying,), {"replayable": True})):
        easyfl_ext.register_client(client)
        assert "replayed" not in paths(with_and_without({"algorithm": "moon", "server.rounds": 2}))
    assert ["does not set replayable" in line for line in reasons(caplog)] == [True, False]


def test_a_loss_function_with_each_clients_own_weights_is_not_mixed_up(caplog):
    class Weighing(BaseClient):
        def load_loss_fn(self, conf):
            return nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, ord(self.cid) / 30], device=self.device))

    register_problem(sizes=SIZES)
    easyfl_ext.register_client(Weighing)
    assert_replayed(with_and_without(), caplog)


def test_a_client_that_hooks_its_model_and_an_unusual_optimiser_take_ordinary_steps(caplog):
    class Hooking(BaseClient):
        def pre_train(self):
            if self.cid == "b":
                self.model.head.register_forward_hook(lambda layer, x, output: 2 * output)

    register_problem(sizes=SIZES)
    assert "replayed" not in paths(
        with_and_without({"client.optimizer": {"type": "RMSprop", "lr": 0.01}, "server.rounds": 1})
    )
    easyfl_ext.register_client(Hooking)
    assert paths(with_and_without())["replayed"]
    assert ["RMSprop" in reasons(caplog)[0], "changed its model's" in reasons(caplog)[1]] == [True, True]


def test_an_autocast_of_the_users_own_takes_ordinary_steps(caplog):
    class Casting(BaseClient):
        def train(self, conf, device):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=conf.round_id > 0):
                super().train(conf, device)

    register_problem(sizes=SIZES)
    easyfl_ext.register_client(Casting)
    with_and_without()
    assert ["its own autocast" in line for line in reasons(caplog)] == [True]


def test_a_global_that_a_loader_changes_between_steps_is_not_frozen(caplog, monkeypatch):
    class Warming(BaseClient):
        def load_loader(self, conf):
            for number, batch in enumerate(super().load_loader(conf)):
                monkeypatch.setitem(globals(), "TEMPERATURE", 1 + (number > 2))
                yield batch

    register_problem(seeded_model(Tempered), SIZES)
    easyfl_ext.register_client(Warming)
    with_and_without()
    assert any("changes between steps" in line for line in reasons(caplog))


def test_many_shapes_of_last_batch_leave_room_for_the_full_ones(caplog, monkeypatch):
    monkeypatch.setattr("easyfl_ext.training.fast.replay.MOST_KINDS", 1)
    register_problem(sizes={"a": 2, "b": 3, "c": 41})
    result = with_and_without({"server.rounds": 1})
    # All ten of the large client, whose graph the proof has made.
    assert paths(result)["replayed"] >= 10


def test_a_write_to_a_frozen_weight_on_a_lane_ends_its_sharing_and_reaches_no_other(monkeypatch):
    class Writing(BaseClient):
        def pre_train(self):
            if self.cid == "b":
                self.model.encoder[0].weight.data.mul_(2)

        def post_train(self):
            self.track("shared", torch._C._is_cow_tensor(self.model.encoder[0].weight))

    model = seeded_model()
    model.encoder.requires_grad_(False)
    register_problem(model, SIZES)
    easyfl_ext.register_client(Writing)
    result = with_and_without({"server.clients_per_round": 5}, lanes=2)
    assert [row["shared"] for row in result.history] == [0, 0, 0]
    monkeypatch.setattr(cuda, "stream_class", lambda device: None)
    assert_close(result, run({**BASE, "server.clients_per_round": 5}))


def test_large_chunks_sum_their_extras_alike_on_any_lanes():
    register_problem(seeded_model(norm=True), {str(cid): 8 for cid in range(32)})
    with_and_without({"algorithm": "scaffold", "server.clients_per_round": 32, "server.rounds": 2}, lanes=3)


def test_a_client_that_diverges_among_lanes_is_dropped_alone(caplog):
    class Breaking(BaseClient):
        def post_train(self):
            if self.cid == "7":
                self.model.head.bias.data[0] = torch.nan

    register_problem(sizes={str(cid): 12 for cid in range(32)})
    easyfl_ext.register_client(Breaking)
    result = with_and_without({"server.clients_per_round": 32, "server.rounds": 1}, lanes=3)
    assert caplog.text.count("returned NaN") == caplog.text.count("Client '7' returned NaN") == 2
    assert all(value.isfinite().all() for value in result.model.state_dict().values())


class FailingCapture(cpu_graphs.Stream):
    def capture(self, function, rewinds):
        function()
        raise RuntimeError("operation failed due to a previous error during capture")


class WrongReplay(cpu_graphs.Stream):
    def capture(self, function, rewinds):
        graph, result = super().capture(function, rewinds)
        graph.steps = [step for step in graph.steps if "sgd" not in str(step[0])]
        return graph, result


class ShortOfMemory(cpu_graphs.Stream):
    def capture(self, function, rewinds):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")


class RoomForTwoLanes(cpu_graphs.Stream):
    living = None

    @contextmanager
    def entered(self):
        self.living.add(self)
        if len(self.living) > 2:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        yield


@pytest.mark.wide
@pytest.mark.parametrize(
    ("stream", "lines", "is_replayed"),
    [
        (FailingCapture, ["the capture failed (operation failed"], False),
        (WrongReplay, ["a replay differs from the ordinary step"], False),
        (ShortOfMemory, ["goes on with 1 lane.", "goes on with 1 lane and ordinary steps"], False),
        (RoomForTwoLanes, ["Memory ran short, so the run goes on with 1 lane."], True),
    ],
)
def test_a_failure_costs_only_speed_and_is_told_once(stream, lines, is_replayed, monkeypatch, caplog):
    monkeypatch.setattr(RoomForTwoLanes, "living", weakref.WeakSet())
    monkeypatch.setattr(cuda, "stream_class", lambda device: stream)
    register_problem(seeded_model(norm=True, dropout=0.3), SIZES)
    result = with_and_without({"device": "cpu", "server.on_client_error": "skip", "server.rounds": 2}, lanes=4)
    assert ("replayed" in paths(result)) == is_replayed
    assert [caplog.text.count(line) for line in lines] == [1] * len(lines)


def test_asking_for_graphs_on_a_cpu_gets_a_word(monkeypatch, caplog):
    monkeypatch.setattr(cuda, "stream_class", lambda device: None)
    register_problem()
    assert paths(run({"execution.graphs": True})).keys() == {"ordinary"}
    assert "graphs need a CUDA device" in caplog.text

"""What clients and servers keep on themselves, and the store that holds it."""

import collections
import copy
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, StateError
from easyfl_ext.storage import values
from easyfl_ext.storage.state_store import LARGE_STATE, Location, StateStore
from tests.support import assert_identical, register_problem, run

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


def round_trip(value):
    tensors = []
    return values.decode(*values.split(values.join(values.encode(value, tensors), tensors)))


@given(PLAIN)
@pytest.mark.slow
def test_plain_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_tensors_and_arrays_come_back_whatever_they_share():
    base = torch.arange(12.0).view(3, 4)
    saved = [base, base, base.T, base[1], torch.empty(0, 2), torch.tensor(True), base.bfloat16()]
    torch.testing.assert_close(round_trip(saved), saved, rtol=0, atol=0)
    arrays = [np.arange(6).reshape(2, 3)[:, ::2], np.float32(0.1), {1, 2}]
    assert repr(round_trip(arrays)) == repr(arrays)


def test_every_type_of_tensor_either_comes_back_or_is_called_unstorable():
    kinds = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and "q" not in str(kind)}
    raw = torch.ones(3, 32, dtype=torch.uint8)
    stored = {kind for kind in kinds if values.is_storable(raw.view(kind))}
    assert stored >= {torch.bool, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64}
    for kind in stored:
        back = round_trip(raw.view(kind))
        assert back.dtype == kind and torch.equal(back.view(torch.uint8), raw)


def test_attributes_are_kept_by_value_and_only_from_training_turns():
    seen = []

    class Remembering(BaseClient):
        def __init__(self, *args):
            super().__init__(*args)
            self.luck, self.own, self.counts = torch.rand(()), nn.Linear(1, 1), collections.Counter()
            self.own_optimizer = torch.optim.SGD(self.own.parameters(), 1.0)
            self.loaders = {"train": self.load_loader(self.conf)}
            self.previous = None

        def pre_train(self):
            assert self.loaders["train"].data is self.train_data
            order = [y.tolist() for _, y in self.loaders["train"]]
            seen.append((float(self.luck), self.own.bias.item(), dict(self.counts), self.previous, order))

        def post_train(self):
            self.own.bias.grad = torch.ones(1)
            self.own_optimizer.step()
            self.counts["train"] += 1
            self.previous, self.last_loss = self.model, self.model.head.bias.sum()

        def pre_test(self):
            self.counts["test"] += 1

    register_problem(sizes={"only": 20})
    easyfl_ext.register_client(Remembering)
    settings = {"test_mode": "test_in_client", "server.clients_per_round": 1}
    run(settings)
    luck, biases, counts, previous, orders = zip(*seen, strict=True)

    assert len(set(luck)) == 1
    assert biases == pytest.approx([biases[0], biases[0] - 1, biases[0] - 2])
    assert counts == ({}, {"train": 1}, {"train": 2})
    assert orders[0] != orders[1]
    torch.testing.assert_close(previous[1].state_dict(), run({**settings, "server.rounds": 1}).model.state_dict())


def test_a_server_reads_and_writes_clients_through_handles():
    class Paid(BaseClient):
        def __init__(self, *args):
            super().__init__(*args)
            self.wage = 0

        def post_train(self):
            self.track("wage", self.wage)

    class Greedy(BaseServer):
        def selection(self, clients, count):
            if self._current_round == 0:
                return clients
            worst = max(clients, key=lambda client: client.train_loss[-1])
            worst.wage += 5
            self.selected_clients = [copy.deepcopy(worst)]
            with pytest.raises(StateError, match="set anew at each turn"):
                worst.conf = None

    register_problem()
    easyfl_ext.register_client(Paid)
    easyfl_ext.register_server(Greedy)
    assert [row["wage"] for row in run({"server.rounds": 2}).history] == [0, 5]


def test_clients_are_made_only_when_selected():
    made = []

    class Counted(BaseClient):
        def __init__(self, cid, *args):
            super().__init__(cid, *args)
            made.append(cid)

    easyfl_ext.register_client(Counted)
    run({"data.num_of_clients": 1_000_000, "data.samples_per_client": 4, "server.rounds": 2}, model="mlp")
    assert len(made) == 8


def test_spilling_to_disk_changes_nothing():
    register_problem()
    settings = {"algorithm": "feddyn", "server.clients_per_round": 2, "server.rounds": 6}
    assert_identical(run({**settings, "execution.state_memory_mb": 0}), run(settings))


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 10, 900, LARGE_STATE]), st.booleans()), max_size=25))
def test_the_store_behaves_as_a_dict_and_wastes_at_most_half(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("store")
    store, expected = StateStore(folder, memory_budget=2000), {}

    def read(state):
        return state.read(folder) if isinstance(state, Location) else state

    for number, (client, size, checkpoints) in enumerate(steps):
        expected[str(client)] = bytes([number]) * size or None
        store.put(str(client), expected[str(client)])
        if checkpoints:
            index = store.make_durable()
            store.keep_only({location.file for location in index.values()})
            assert {cid: read(place) for cid, place in index.items()} == {k: v for k, v in expected.items() if v}
            on_disk = sum((folder / name).stat().st_size for name in os.listdir(folder))
            assert on_disk <= 2 * sum(len(state) for state in expected.values() if state)
        assert {cid: read(store.get(cid)) for cid in expected} == expected


def test_a_checkpoint_writes_only_changed_states(tmp_path):
    store = StateStore(tmp_path, memory_budget=10**6)
    for cid in "abc":
        store.put(cid, cid.encode() * 100)
    before = store.make_durable()
    store.put("a", b"new")
    after = store.make_durable()
    assert (after["b"], after["c"]) == (before["b"], before["c"])
    assert (tmp_path / after["a"].file).read_bytes() == b"new"


@pytest.mark.wide
@pytest.mark.parametrize("built_in_init", [True, False])
@pytest.mark.parametrize("holder", ["parameter", "tensor", "list", "modules"])
def test_a_kept_optimiser_updates_the_tensors_that_the_client_holds(holder, built_in_init):
    class Learning(BaseClient):
        def __init__(self, *args):
            super().__init__(*args)
            layer = nn.Linear(1, 1)
            nn.init.zeros_(layer.bias)
            holders = {"parameter": layer.bias, "list": [layer.bias], "modules": {"own": layer}}
            self.held = holders.get(holder, torch.zeros(1, requires_grad=True))
            self.optimizer = torch.optim.SGD([self.value()], 1.0, 0.5) if built_in_init else None

        def value(self):
            return self.held[0] if holder == "list" else self.held["own"].bias if holder == "modules" else self.held

        def post_train(self):
            self.optimizer = self.optimizer or torch.optim.SGD([self.value()], 1.0, 0.5)
            self.optimizer.zero_grad()
            self.value().sum().backward()
            self.optimizer.step()
            self.track("value", self.value())

    register_problem()
    easyfl_ext.register_client(Learning)
    assert [row["value"] for row in run().history] == [-1, -2.5, -4.25]


def test_a_kept_optimiser_follows_a_head_that_the_client_puts_back():
    class OwnHead(BaseClient):
        head = optimizer = None

        def pre_train(self):
            self.head = self.model.head = self.head or self.model.head
            self.before = self.head.bias.detach().clone()

        def load_optimizer(self, conf):
            self.optimizer = self.optimizer or super().load_optimizer(conf)
            return self.optimizer

        def post_train(self):
            self.track("moved", not torch.equal(self.head.bias, self.before))

    register_problem()
    easyfl_ext.register_client(OwnHead)
    assert [row["moved"] for row in run().history] == [1, 1, 1]


def test_a_kept_optimiser_of_the_users_own_keeps_its_attributes():
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()

    class Keeping(BaseClient):
        optimizer = None

        def load_optimizer(self, conf):
            self.optimizer = self.optimizer or build(self.model.parameters())
            self.optimizer.param_groups[0]["lr"] /= 2
            return self.optimizer

    def build(parameters):
        return Wrapping(parameters) if wraps else torch.optim.SGD(parameters, 0.1, 0.9)

    register_problem()
    easyfl_ext.register_client(Keeping)
    wraps = False
    expected = run()
    wraps = True
    assert_identical(run(), expected)


@pytest.mark.parametrize("attribute", ["train_loader", "own_loader"])
def test_a_data_loader_with_a_generator_of_its_own_goes_on_shuffling(attribute):
    orders = []

    def new_loader():
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(range(20), 20, shuffle=True, generator=generator)

    class Seeded(BaseClient):
        def __init__(self, *args):
            super().__init__(*args)
            setattr(self, attribute, new_loader())

        def train(self, conf, device):
            orders.extend(batch.tolist() for batch in getattr(self, attribute))

    register_problem(sizes={"only": 5})
    easyfl_ext.register_client(Seeded)
    run()
    lasting = new_loader()
    assert orders == [batch.tolist() for _ in range(3) for batch in lasting]


def test_what_a_server_cannot_save_is_named_before_training():
    class Locked(BaseServer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.guard = threading.Lock()

    register_problem()
    easyfl_ext.register_server(Locked)
    with pytest.raises(StateError, match="'guard' of the server"):
        run()
    assert not os.path.exists("runs")

"""An object that is saved and rebuilt at every turn behaves as one that lives on."""

import functools
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from easyfl_ext.storage.attributes import AttributeKeeper
from tests.support import REPOSITORY

level = 0


class Owner:
    def __init__(self):
        torch.manual_seed(0)
        self.items, self.table, self.tensor, self.array = [], {"inner": []}, torch.zeros(1), np.zeros(1)
        self.net, self.weight = nn.Sequential(nn.BatchNorm1d(1)), nn.Parameter(torch.zeros(1))
        self.box, self.bound = types.SimpleNamespace(items=[]), []
        self.note = functools.partial(list.append, self.bound)
        self.first = self.second = None


def next_turn(owner, keeper):
    blob, later = keeper.save(None, {}), type(owner)()
    keeper = AttributeKeeper(later, "it", (), {})
    keeper.restore(blob, None, "cpu", may_unpickle=True)
    return later, keeper


def started(cls=Owner):
    owner = cls()
    return owner, AttributeKeeper(owner, "it", (), {})


PLACES = [
    *("items", "table", "table['inner']", "tensor", "array", "net", "net[0]", "net[0].bias", "net[0].running_mean"),
    *("weight", "box", "box.items", "bound", "first", "second"),
]
NAMINGS = [f"o.{name} = {form}" for name in ("first", "second") for at in PLACES for form in (f"o.{at}", f"(o.{at},)")]
CHANGES = [
    *("o.items.append(1)", "o.table['inner'].append(2)", "o.tensor += 1", "o.array += 1", "o.weight.data += 1"),
    *("o.net[0].bias.data += 1", "o.net[0].running_mean += 1", "o.box.items = o.items", "o.table['inner'] = o.items"),
    *("o.net = nn.Sequential(nn.BatchNorm1d(1))", "o.items = []", "o.weight = nn.Parameter(torch.ones(1))"),
    "o.note(3)",
]


def picture(value, seen):
    """The values, and which of them are one object."""
    if isinstance(value, tuple):
        return [picture(item, seen) for item in value]
    if value is None or isinstance(value, int):
        return value
    if id(value) in seen:
        return f"as {seen[id(value)]}"
    seen[id(value)] = len(seen)
    if isinstance(value, nn.Module):
        return picture((*value.children(), *value.parameters(), *value.buffers()), seen)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    parts = value if isinstance(value, list | dict) else vars(value)
    items = parts if isinstance(parts, list) else [parts[key] for key in sorted(parts) if key != "note"]
    return picture(tuple(items), seen)


@given(st.lists(st.sampled_from(NAMINGS) | st.sampled_from(CHANGES), min_size=3, max_size=8))
def test_any_names_for_any_objects_last(steps):
    lasting, (owner, keeper) = Owner(), started()
    for step in steps:
        for subject in (lasting, owner):
            exec(step, globals(), {"o": subject})
        owner, keeper = next_turn(owner, keeper)
        assert picture(owner, {}) == picture(lasting, {})


def test_an_owner_without_attributes_saves_nothing():
    assert started(type("Bare", (), {}))[1].save(None, {}) is None


def test_a_kept_function_has_live_globals_and_its_own_closure(monkeypatch):
    def make():
        calls = 0

        def count(depth=2):
            nonlocal calls
            calls += 1
            return count(depth - 1) if depth else level

        return count, lambda: calls

    owner, keeper = started()
    owner.count, owner.calls = make()
    for turn in (1, 2):
        owner, keeper = next_turn(owner, keeper)
        monkeypatch.setitem(globals(), "level", turn)
        assert (owner.count(), owner.calls()) == (turn, 3 * turn)


def test_a_scripts_function_on_a_class_of_another_file_has_the_scripts_globals_and_no_other_programs(monkeypatch):
    def script(file, rate):
        monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        module.__file__, module.rate = file, rate
        return module

    main, (owner, keeper) = script("study.py", 1), started()
    owner.rule = eval("lambda: rate", vars(main))
    owner, keeper = next_turn(owner, keeper)
    main.rate = 2
    assert owner.rule() == 2
    blob, (later, keeper) = keeper.save(None, {}), started()
    script("other.py", 3)
    keeper.restore(blob, None, "cpu", may_unpickle=True)
    assert later.rule() == 2


def test_globals_that_must_be_copied_are_named(caplog):
    owner, keeper = started()
    owner.rule = eval("lambda: rate * torch.ones(1)", {"rate": 2, "torch": torch})
    assert next_turn(owner, keeper)[0].rule() == 2
    assert "Owner.rule is saved with a copy of the global rate," in caplog.text


SCRIPT = """
import easyfl_ext
now = None

@easyfl_ext.register_client
class Keeping(easyfl_ext.BaseClient):
    def post_train(self):
        global now
        now = self.conf.round_id
        self.read = getattr(self, "read", lambda: now)
        self.track("seen", self.read())

conf = {"model": "mlp", "server.rounds": 3, "data.num_of_clients": 2, "data.samples_per_client": 4, "device": "cpu"}
result = easyfl_ext.run({**conf, "execution.backend": "process", "execution.workers": 1})
assert [row["seen"] for row in result.history] == [0, 1, 2]
"""


@pytest.mark.slow
def test_a_scripts_kept_function_has_live_globals_on_a_worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)

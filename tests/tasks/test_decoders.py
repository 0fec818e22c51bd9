"""Decoders in a `ModuleList` with `task_to_decoder` behave as those in a `ModuleDict`."""

import dataclasses

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext.datasets import DataBundle
from easyfl_ext.tasks import BINARY
from tests.algorithms.mas.mas_support import DATA, TASKS, TaskNet, register_tasks, run_mas
from tests.plain_support import InOrder
from tests.support import run, seeded_model, without_times


class ListedNet(nn.Module):
    def __init__(self, tasks=TASKS):
        super().__init__()
        named = TaskNet()
        self.encoder, self.tasks = named.encoder, list(tasks)
        self.task_to_decoder = {task: named.decoders[task] for task in tasks}
        self.decoders = nn.ModuleList(self.task_to_decoder.values())

    def forward(self, x):
        features = self.encoder(x)
        return {"rep": features, **{task: own(features) for task, own in zip(self.tasks, self.decoders, strict=True)}}


def assert_same_answers(first, second):
    x = DATA["p"]["x"]
    torch.testing.assert_close(*([model(x)[task] for task in TASKS] for model in (first, second)), rtol=0, atol=0)


def test_mas_measures_splits_and_reopens_alike():
    register_tasks()
    named = run_mas()
    register_tasks(seeded_model(ListedNet))
    listed = run_mas({"task_id": "listed"})
    assert without_times(listed.history) == without_times(named.history)
    assert sorted(len(group.decoders) for group in listed.model.groups) == [1, 2]
    assert_same_answers(easyfl_ext.load_model("runs/listed", ListedNet()), named.model)


def test_the_decoders_choose_the_tasks():
    register_tasks(seeded_model(ListedNet, tasks="ca"))
    assert [tag for tag in run().history[-1] if tag.startswith("test/loss/")] == ["test/loss/a", "test/loss/c"]


@pytest.mark.parametrize("cls", [TaskNet, ListedNet])
def test_a_decoder_is_averaged_over_the_clients_that_have_its_task(cls):
    def trained(clients):
        labels = {cid: torch.full_like(DATA[cid]["y"]["b"], 1 if cid == "p" else -100) for cid in clients}
        data = InOrder({cid: {"x": DATA[cid]["x"], "y": {**DATA[cid]["y"], "b": labels[cid]}} for cid in clients})
        tasks = {"b": dataclasses.replace(BINARY, optional=True)}
        easyfl_ext.register_dataset(lambda conf: DataBundle(data, data, tasks=tasks), name="-".join(clients))
        model = run({"server.rounds": 1, "data.dataset": "-".join(clients)}).model
        return model.decoders["b" if cls is TaskNet else 1].state_dict()

    easyfl_ext.register_model(seeded_model(cls))
    torch.testing.assert_close(trained("pqr"), trained("p"))

"""Any client may lack any task."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import ConfigError, DataError
from easyfl_ext.datasets.user_data import as_bundle
from easyfl_ext.models.multitask import MultiTaskModel
from easyfl_ext.tasks.gaps import with_gaps
from easyfl_ext.tasks.taskonomy import CHANNELS, taskonomy_tasks
from tests.support import assert_identical, run
from tests.training import cpu_graphs

STEP = {"server.rounds": 1, "client.batch_size": 64, "client.optimizer": {"momentum": 0, "weight_decay": 0.01}}
ROOMS = {"data": {"dataset": "rooms", "samples_per_client": 4, "image_size": 8, "num_of_clients": 5, "augment": True}}
ROOMS |= {"client.task_str": "sdnkt", "data.tasks_per_client": 2, "model_args.width": 4}


class Heads(nn.Module):
    """It has no `decoders` that would tell whose each head is."""

    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, x):
        return {"kind": self.kind(self.body(x)), "size": self.size(self.body(x))}


def rows(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return x, {"kind": (x[:, 0] > 0).long(), "size": x[:, 1:2]}


#: By client, its samples and its tasks.
HELD = {"a": (8, ["size"]), "b": (12, ["kind"]), "c": (6, ["kind", "size"]), "d": (9, ["kind"])}


def register(mark="key", is_lazy=False):
    def client(count, tasks):
        x, y = rows(count)
        for task in y.keys() - set(tasks):
            target = y.pop(task)
            if mark != "key":
                y[task] = torch.full(target.shape, mark) if mark != -100 else torch.full_like(target, mark)
        return [(x[at], {task: y[task][at] for task in y}) for at in range(count)] if is_lazy else {"x": x, "y": y}

    clients = {cid: client(*held) for cid, held in HELD.items()}
    torch.manual_seed(0)
    easyfl_ext.register_dataset(clients, clients)
    easyfl_ext.register_model(model := Heads())
    return copy.deepcopy(model)


def loss_of(model, task, count):
    x, y = rows(count)
    return (functional.cross_entropy if task == "kind" else functional.mse_loss)(model(x)[task], y[task])


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("mark", ["key", math.nan, -100])
@pytest.mark.wide
def test_a_round_equals_plain_pytorch_in_which_a_head_is_averaged_over_those_who_have_it(mark, is_lazy):
    start = register(mark, is_lazy)
    result = run(STEP)

    trained = {}
    for cid, (count, tasks) in HELD.items():
        trained[cid] = model = copy.deepcopy(start)
        sum(loss_of(model, task, count) for task in tasks).backward()
        torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01).step()
    for name, got in result.model.state_dict().items():
        sizes = {cid: count for cid, (count, tasks) in HELD.items() if name.split(".")[0] in ("body", *tasks)}
        mean = sum(trained[cid].state_dict()[name] * count for cid, count in sizes.items()) / sum(sizes.values())
        torch.testing.assert_close(got, mean)
    squares = sum(loss_of(result.model, "size", count).item() * count for count in (8, 6)) / 14
    assert result.metrics["test/rmse/size"] == pytest.approx(squares**0.5)


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoders = nn.ModuleDict({"kind": nn.Linear(4, 2), "size": nn.Linear(4, 1)})

    def forward(self, x):
        return {task: decoder(x) for task, decoder in self.decoders.items()}


def test_under_scaffold_clients_without_a_task_change_nothing_of_a_decoder_that_shares_nothing():
    def decoder(others):
        x, y = rows(8)
        clients = {"a": {"x": x, "y": y}} | {cid: {"x": x, "y": {"kind": y["kind"]}} for cid in others}
        easyfl_ext.register_dataset(clients, None)
        easyfl_ext.register_model(Apart)
        return run(algorithm="scaffold").model.decoders["size"].state_dict()

    torch.testing.assert_close(decoder("bcd"), decoder(""))


def test_a_rule_that_goes_by_distance_takes_no_vote_on_a_head_from_those_without_it():
    heads = []
    for rule in ("median", "geometric_median"):
        register()
        heads.append(run({**STEP, "server.aggregation_strategy": rule}).model.size.state_dict())

    torch.testing.assert_close(*heads)


def test_a_loss_and_a_metric_of_the_users_see_only_the_samples_that_have_the_task():
    register(math.nan)
    easyfl_ext.register_task("size", nn.HuberLoss(), {"seen": lambda output, target: len(target)})

    result = run({"server.batch_size": 5})

    x, y = (torch.cat(parts) for parts in zip(*((x, y["size"]) for x, y in map(rows, (8, 6))), strict=True))
    assert result.metrics["test/seen/size"] == 14
    assert result.metrics["test/loss/size"] == pytest.approx(functional.huber_loss(result.model(x)["size"], y).item())


@pytest.mark.parametrize("name", ["segment_semantic", "normal", "edge_occlusion", "rgb"])
def test_an_image_loss_with_gaps_is_that_of_the_other_samples(name):
    task, output = taskonomy_tasks(rotate_loss=True)[name], torch.randn(4, CHANNELS[name], 5, 5, requires_grad=True)
    target = torch.randint(18, (4, 1, 5, 5)) if task.classifies else torch.randn(output.shape)
    mask, lacking = [torch.rand(4, 1, 5, 5) > 0.2] * task.masked, target.clone()
    lacking[:3:2] = -100 if task.classifies else math.nan

    got, expected = with_gaps(task).loss(output, lacking, *mask), task.loss(*(t[1::2] for t in (output, target, *mask)))

    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, output)) for loss in (got, expected)))


@pytest.mark.parametrize("last", [-70.0, math.nan])
def test_the_user_says_what_minus_100_is_among_amounts_near_it(last):
    x, y = rows(4)
    y["size"] = torch.tensor([[-100.0], [-92.0], [-60.0], [last]])
    easyfl_ext.register_dataset({"a": {"x": x, "y": y}}, {"x": x, "y": y})
    easyfl_ext.register_model(Heads)
    with pytest.raises(ConfigError, match="'size' holds -100"):
        run()

    for key, value, first in (("data.real_values", [-100], 0), ("data.ignored_label", -100, 1)):
        result = run({**STEP, "client.optimizer": {"lr": 1e-4}, key: value})

        squares = (result.model(x)["size"] - y["size"]).square()
        assert result.metrics["test/loss/size"] == pytest.approx(squares[first:].nanmean().item())


@pytest.mark.parametrize("algorithm", ["fedavg", "mas"])
def test_a_task_that_a_client_lacks_does_not_slow_its_encoder(algorithm):
    x, y = rows(8)
    torch.manual_seed(0)
    start = MultiTaskModel(nn.Linear(4, 4), {"kind": nn.Linear(4, 2), "size": nn.Linear(4, 1), "more": nn.Linear(4, 1)})
    easyfl_ext.register_dataset({"a": {"x": x, "y": {**y, "more": torch.full((8, 1), math.nan)}}}, None)
    easyfl_ext.register_model(copy.deepcopy(start))
    whole = {"mas.splits": 1, "client.lookahead": "n"} if algorithm == "mas" else {}

    result = run({**STEP, "algorithm": algorithm, **whole})

    del start.decoders["more"]
    sum(loss_of(start, task, 8) for task in y).backward()
    torch.optim.SGD(start.parameters(), 0.1, weight_decay=0.01).step()
    torch.testing.assert_close(result.model.encoder.state_dict(), start.encoder.state_dict())


def test_any_sample_of_a_dataset_may_leave_a_key_out():
    x, y = rows(8)
    samples = [(x[at], {task: y[task][at] for task in y if (task, at) != ("size", 7)}) for at in range(8)]
    easyfl_ext.register_dataset({"a": samples}, samples)
    easyfl_ext.register_model(Heads)

    result = run(STEP)

    loss = functional.mse_loss(result.model(x[:7])["size"], y["size"][:7])
    assert result.metrics["test/loss/size"] == pytest.approx(loss.item())


def test_an_empty_target_is_no_gap():
    samples = [(torch.zeros(4), {"boxes": torch.ones(count, 4)}) for count in (0, 2)]

    data = as_bundle(({"a": samples[:1], "b": samples[1:]}, None)).train

    assert data.samples("a").fetch(torch.tensor([0]))[1]["boxes"].shape == (1, 0, 4)


def test_nan_in_a_part_of_a_target_is_still_refused():
    x, y = rows(8)
    y["size"] = torch.tensor([[math.nan, math.nan], [0, math.nan], *[[0, 0]] * 6])
    easyfl_ext.register_dataset({"a": {"x": x, "y": y}}, None)
    with pytest.raises(DataError, match="sample 1 of client 'a'"):
        run()


def tasks_of(data, cid):
    y = data.samples(cid).fetch(torch.arange(data.size(cid)))[1]
    return {task for task, target in y.items() if task in CHANNELS and (target > -100).all()}


def test_tasks_are_dealt_evenly_and_the_server_tests_them_all():
    result = run({**ROOMS, "server.rounds": 1, "data.validation_split": 0.25})

    data, unused = result.data, {"edge_occlusion", "reshading", "rgb", "principal_curvature"}
    held = [tasks_of(data.train, cid) - unused for cid in data.train.users]
    assert list(map(len, held)) == [2] * 5 and len(set().union(*held[:3])) == 5
    for split in (data.val, data.client_test):
        assert [tasks_of(split, cid) - unused for cid in data.train.users] == held
    assert tasks_of(data.test, None) == set(CHANNELS) and math.isfinite(result.metrics["test/loss"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({**ROOMS, "data.num_of_clients": 2}, "2 clients cannot hold all 5"), ({"data.tasks_per_client": 1}, "has one")],
)
def test_a_deal_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        run(settings)


@pytest.mark.slow
def test_steps_with_dealt_tasks_are_replayed(monkeypatch, caplog):
    cpu_graphs.use_streams(monkeypatch)
    settings = {**ROOMS, "server.rounds": 1, "client.local_epoch": 4, "execution.lanes": 1}
    replayed = run(settings)

    assert cpu_graphs.paths(replayed)["replayed"] and "not replayed" not in caplog.text
    assert_identical(replayed, run({**settings, "execution.graphs": False}))


@pytest.mark.slow
def test_dealt_tasks_give_the_same_bits_on_processes_and_after_a_resume():
    settings = {**ROOMS, "algorithm": "mas", "mas.merge_rounds": 1, "client.optimizer.lr_type": "constant"}
    part = run({**settings, "server.rounds": 2, "execution.backend": "process", "execution.workers": 2})

    assert_identical(easyfl_ext.resume(part.run_dir, {"server.rounds": 3}), run(settings))

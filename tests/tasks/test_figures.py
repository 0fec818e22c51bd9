"""Runs whose figures could be plausible and wrong: tasks, ignored labels, own metrics, directions and bad samples."""

import collections
import json
import math
from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, DataError, register_dataset, register_task
from easyfl_ext.figures.directions import direction
from tests.support import Net, assert_close, assert_identical, client_data, register_problem, run, seeded_model

ONE_ROUND = {"server.rounds": 1}
AT_CLIENTS = {"test_mode": "test_in_client", "client.test_batch_size": 2}


def pooled(data):
    return tuple(torch.cat([own[part] for own in data.values()]) for part in "xy")


def use(data, model=None, **arguments):
    register_dataset(data, data, **arguments)
    if model is not None:
        easyfl_ext.register_model(model)
    return data


def with_targets(function):
    return {cid: {"x": own["x"], "y": function(own["y"])} for cid, own in client_data().items()}


def macro_f1(output, target):
    return sk.f1_score(target, output.argmax(1), average="macro")


@pytest.mark.parametrize(
    "settings",
    [
        {"server.batch_size": 1},
        AT_CLIENTS,
        pytest.param({**AT_CLIENTS, "execution.backend": "process", "execution.workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_metrics_are_those_of_the_whole_set(settings):
    from torchmetrics.classification import MulticlassMatthewsCorrCoef

    x, y = pooled(use(client_data(), seeded_model()))
    register_task("own", functional.cross_entropy, {"plain": macro_f1, "mcc": MulticlassMatthewsCorrCoef(3)})
    result = run({**ONE_ROUND, **settings, "client.tasks": ["own"], "metrics": ["f1", "auc"]})
    output = result.model(x).detach()
    expected = {
        "test/f1": macro_f1(output, y),
        "test/plain": macro_f1(output, y),
        "test/auc": sk.roc_auc_score(y, output.softmax(1), multi_class="ovr"),
        "test/mcc": sk.matthews_corrcoef(y, output.argmax(1)),
    }
    assert {tag: result.metrics[tag] for tag in expected} == pytest.approx(expected, rel=1e-5)
    top2 = easyfl_ext.evaluate(result.run_dir, ["metrics=top2"])["test/top2"]
    assert top2 == pytest.approx(100 * sk.top_k_accuracy_score(y, output))


def test_a_client_with_one_class_counts_in_the_whole_but_not_in_the_spread(caplog):
    def strict_auc(output, target):
        if len(target.unique()) < 2:
            raise ValueError("one class")
        return sk.roc_auc_score(target, output[:, 0])

    data = with_targets(lambda y: (torch.arange(len(y)) % 2).float())
    data["a"]["y"][:] = 1
    x, y = pooled(use(data, nn.Linear(4, 1)))
    register_task(
        "own",
        lambda output, y: functional.softplus(output[:, 0] * (1 - 2 * y)).mean(),
        {"own": strict_auc},
        kind="binary",
    )
    result = run({**ONE_ROUND, **AT_CLIENTS, "client.tasks": ["own"], "metrics": ["auc"], "client.local_test": True})
    by_client = [strict_auc(result.model(data[cid]["x"]).detach(), data[cid]["y"]) for cid in "bcd"]
    for name in ("auc", "own"):
        assert result.metrics[f"test/{name}"] == pytest.approx(strict_auc(result.model(x).detach(), y))
        assert result.metrics[f"test/{name}_mean"] == pytest.approx(sum(by_client) / 3)
        assert 0 < result.history[0][f"local/{name}"] < 1
    assert "gives 'auc' no value" in caplog.text


def test_a_metric_without_a_value_is_null_with_the_reason(caplog):
    use(with_targets(torch.zeros_like), Net)
    assert run({**ONE_ROUND, "metrics": ["auc"]}).metrics["test/auc"] is None
    assert "'auc' has no value on the evaluated set: it needs two classes" in caplog.text


def test_own_metrics_get_nested_outputs_whole_and_batch_means_a_batch(caplog):
    class Nested(Net):
        def forward(self, x):
            return {"scores": super().forward(x), "extra": (None, torch.ones(())), "wide": x.T if wide else None}

    use(client_data(), Nested)
    sizes = dict.fromkeys(("whole", "batch"), lambda output, target: len(output["scores"]))
    register_task("own", lambda output, y: functional.cross_entropy(output["scores"], y), sizes, batch_means=["batch"])
    for wide in (False, True):
        metrics = run({**ONE_ROUND, "client.tasks": ["own"], "server.batch_size": 6}).metrics
        assert (metrics["test/whole"], metrics["test/batch"]) == (None if wide else 48, 6)
        assert ("batch_means=['whole']" in caplog.text) == wide


def test_metrics_go_to_the_tasks_that_they_fit():
    data = use(with_targets(lambda y: {"kind": y, "binary": y.float(), "odd": y % 2}))
    result = run({**ONE_ROUND, "data.target_types": {"odd": "binary"}, "metrics": ["f1", "r2", "auc/odd"]})
    assert {tag for tag in result.metrics if tag.split("/")[1] in ("f1", "r2", "auc")} == {
        *("test/f1/kind", "test/f1/odd", "test/r2/binary", "test/auc/odd")
    }
    assert result.model(data["a"]["x"])["odd"].shape == (7, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["f2"]}, "no metric. Did you mean"),
        ({"metrics": ["r2"]}, "is for regression tasks, and this run's are classification"),
        ({"metrics": ["f1/other"]}, "no task 'other'"),
        ({"metrics": 3}, "list of names"),
        ({"client.tasks": ["regression"], "data.ignored_label": 255}, "no task of this run has class labels"),
        ({"client.output_item": 0}, "returns one tensor"),
        ({"client.tasks": ["binary"]}, "run from 0 to 2, but a binary task takes 0 and 1"),
        ({"client.tasks": ["broken"]}, "The metric 'bad' gives no number.*not a number"),
    ],
)
def test_settings_that_cannot_be_right_are_refused_before_training(settings, message):
    register_problem()
    register_task("broken", functional.cross_entropy, {"bad": lambda *_: float("not a number")})
    with pytest.raises((ConfigError, DataError), match=message):
        run(settings)
    assert not Path("runs").exists()


def test_ignored_labels_train_and_measure_as_if_they_were_not_there():
    settings = {"client.batch_size": 100, "server.aggregation_strategy": "equal", "server.rounds": 2, **AT_CLIENTS}
    settings["metrics"] = ["f1", "accuracy"]
    data, loss = use(client_data(), seeded_model()), nn.CrossEntropyLoss(ignore_index=255)
    expected = run(settings)
    register_task("own", loss)
    easyfl_ext.register_client(type("Own", (BaseClient,), {"load_loss_fn": lambda self, conf: loss}), name="own")
    ways = [{"data.ignored_label": 255}, {"client.tasks": ["own"]}, {"client.name": "own"}]
    for mark, way in [(-100, {}), *((255, way) for way in ways)]:
        marked = {cid: torch.cat([own["y"], own["y"] * 0 + mark]) for cid, own in data.items()}
        use({cid: {"x": own["x"].repeat(2, 1), "y": marked[cid]} for cid, own in data.items()})
        result = run(settings | way)
        assert_close(result, expected)
        assert result.metrics == pytest.approx(expected.metrics, rel=1e-4), way
    with pytest.raises(DataError, match=r"set data\.ignored_label=255"):
        run(settings)


def test_labels_that_only_a_users_loss_passes_over_do_not_count_in_silence():
    def loss(output, y):
        return functional.cross_entropy(output, y, ignore_index=255)

    use(with_targets(lambda y: torch.where(y == 2, 255, y)), Net)
    register_task("own", loss)
    with pytest.raises(DataError, match=r"set data\.ignored_label=255"):
        run({"client.tasks": ["own"], "metrics": ["f1"]})
    easyfl_ext.register_client(type("Own", (BaseClient,), {"load_loss_fn": lambda self, conf: loss}))
    run({**ONE_ROUND, **AT_CLIENTS, "data.ignored_label": 255})
    with pytest.raises(DataError, match="wrong answers"):
        run({**ONE_ROUND, **AT_CLIENTS})


def test_an_ignored_label_is_no_class_of_the_default_model():
    use(with_targets(lambda y: torch.where(y == 2, 255, y)))
    assert run({**ONE_ROUND, "data.ignored_label": 255}).model(torch.zeros(1, 4)).shape == (1, 2)


@pytest.mark.parametrize(
    ("target", "inferred", "kind", "width"),
    [
        (lambda y: y > 0, "classification into 2 classes, as its targets are integers", "binary", 1),
        (lambda y: y.float(), "regression on the squared error, as its targets are floats", "classification", 3),
        (lambda y: functional.one_hot(y, 3).float(), "regression", "multilabel", 3),
    ],
)
def test_the_log_names_the_inferred_task_and_its_key_overrules_it(target, inferred, kind, width, caplog):
    use(with_targets(target))
    run(ONE_ROUND)
    assert [line for line in caplog.messages if inferred in line and "client.tasks=[KIND]" in line]
    caplog.clear()
    result = run({"client.tasks": [kind], "server.rounds": 6})
    assert (result.model(torch.zeros(1, 4)).shape[1], "is taken as" in caplog.text) == (width, False)
    assert result.metrics["test/accuracy"] > 80


@pytest.mark.parametrize(("time", "tasks"), [(3, []), (9, []), (6, ["tokens"])])
def test_logits_with_their_classes_last(time, tasks):
    tokens = torch.arange(4 * time).view(4, time) * 5 % 6
    y = torch.where(tokens == 0, -100, tokens)
    use({"a": {"x": tokens, "y": y}}, nn.Embedding(6, 6))
    result = run({**ONE_ROUND, "metrics": ["perplexity"], "server.batch_size": 3, "client.tasks": tasks})
    expected = functional.cross_entropy(result.model(tokens).mT, y).item()
    assert (result.metrics["test/loss"], math.log(result.metrics["test/perplexity"])) == pytest.approx(
        [expected] * 2, 1e-5
    )


Outputs = collections.namedtuple("Outputs", "logits aux")


@pytest.mark.wide
@pytest.mark.parametrize("algorithm", ["fedavg", "moon"])
def test_extra_outputs_in_training_mode_change_nothing(algorithm, caplog):
    class Extra(Net):
        def forward(self, x):
            return pack(super().forward(x), x) if self.training else super().forward(x)

    register_problem()
    expected = run({"server.rounds": 2}, algorithm=algorithm)
    register_problem(seeded_model(Extra))
    for pack in (lambda y, x: Outputs(y, y * 2), lambda y, x: [x, y], lambda y, x: {"features": x, "out": y}):  # noqa: B007
        caplog.clear()
        assert_identical(run({"server.rounds": 2}, algorithm=algorithm), expected)
        assert "client.output_item names another" in caplog.text


def test_a_stated_item_serves_in_both_modes():
    class Both(Net):
        def forward(self, x):
            return x[:, :3], super().forward(x)

    register_problem()
    expected = run(ONE_ROUND)
    register_problem(seeded_model(Both))
    assert run({**ONE_ROUND, "client.output_item": 1}).metrics == expected.metrics


def test_directions_are_declared_and_never_read_off_a_name():
    declared = {"f1/a": "max", "error_free": "max"}
    tags = ("test/f1/a", "val/personal/error_free_worst10", "train/loss/a", "test/f1/b", "test/mse", "test/loss_std")
    assert [direction(tag, declared) for tag in tags] == ["max", "max", "min", None, None, None]


@pytest.mark.parametrize("way", ["min", "max", None])
def test_the_direction_decides_the_worst_tenth_the_stop_and_the_reports_arrow(way):
    register_problem()
    register_task("own", functional.cross_entropy, {"error": macro_f1}, directions=way and {"error": way})
    settings = {**AT_CLIENTS, "client.tasks": ["own"], "stop.metric": "test/error", "stop.target": 2}
    if way is None:
        with pytest.raises(ConfigError, match=r"stop\.mode=min or stop\.mode=max"):
            run(settings)
        assert not Path("runs").exists()
    result = run({**settings, "stop.mode": "auto" if way else "max"})
    values = [own["error"] for own in json.loads((result.run_dir / "clients.json").read_text())["global"].values()]
    ends = {"min": {"worst10": max}, "max": {"worst10": min}, None: {"lowest10": min, "highest10": max}}[way]
    assert {tag: value for tag, value in result.metrics.items() if "error" in tag and tag.endswith("10")} == {
        f"test/error_{name}": end(values) for name, end in ends.items()
    }
    assert result.summary["rounds"] == (1 if way == "min" else 3)
    easyfl_ext.report("runs", metrics=["error"], figures=False)
    table = next(Path().rglob("report.md")).read_text()
    assert ("error ↓" in table, "error ↑" in table) == (way == "min", way == "max")


def test_a_run_that_was_started_on_a_guessed_direction_still_resumes(monkeypatch):
    @easyfl_ext.register_server
    class Tracking(BaseServer):
        def post_test(self):
            self.track("my_error", 5 - self._current_round)

    register_problem()
    folder = run({**ONE_ROUND, "stop": {"metric": "my_error", "target": 3, "mode": "min"}}).run_dir
    with pytest.raises(ConfigError, match=r"stop\.mode"):
        easyfl_ext.resume(folder, ["server.rounds=9", "stop.mode=auto"])
    with monkeypatch.context() as first_release:
        first_release.setattr("easyfl_ext.coordinator.checks.check_direction", lambda *_: None)
        first_release.setattr("easyfl_ext.coordinator.scoreboard.direction", lambda *_: "min")
        folder = run({**ONE_ROUND, "stop": {"metric": "my_error", "target": 3}}).run_dir
    assert easyfl_ext.resume(folder, ["server.rounds=9"]).summary["rounds"] == 3


def test_the_target_of_a_longer_sample_is_named_or_stated(caplog):
    data = client_data()
    use({cid: TensorDataset(own["x"], own["y"], own["y"] * 0) for cid, own in data.items()}, seeded_model())
    with pytest.raises(DataError, match=r"item 1 or item 2 could be its target.*target=1"):
        run(ONE_ROUND)
    numbers = iter(range(100))
    use({cid: [(x, y, next(numbers)) for x, y in zip(*own.values(), strict=True)] for cid, own in data.items()})
    expected = run(ONE_ROUND)
    assert "item 1 as the target" in caplog.text
    caplog.clear()
    for target in (2, -1, "label"):
        pack = (lambda x, y: {"label": y, "input": x}) if target == "label" else (lambda x, y: (x, 0, y))
        use({cid: list(map(pack, own["x"], own["y"])) for cid, own in data.items()}, target=target)
        assert_identical(run(ONE_ROUND), expected)
        assert "as the target" not in caplog.text


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([(torch.ones(2), 0), (torch.ones(3), 1)], "differ in length.*Pad"),
        ([(object(), 0)] * 2, "return tensors"),
        ([{"x": torch.ones(4), "y": 0}] * 2, "target=KEY"),
    ],
)
def test_samples_that_make_no_batch_are_refused_as_such(samples, message):
    use({"a": samples}, Net)
    with pytest.raises(DataError, match=message):
        run()


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(("part", "value"), [("x", torch.nan), ("y", torch.inf)])
def test_values_that_are_not_finite_are_blamed_on_the_data(part, value, is_lazy):
    def spoil(cids):
        data = with_targets(lambda y: y.float())
        for cid in cids:
            data[cid][part][5] = value
        register_dataset({cid: TensorDataset(*own.values()) for cid, own in data.items()} if is_lazy else data)

    easyfl_ext.register_model(nn.Linear(4, 1))
    spoil("c")
    with pytest.raises(DataError, match=f"in {part} of sample 5 of client 'c'") as caught:
        run(ONE_ROUND)
    assert not Path("runs").exists()
    assert "learning rate" not in str(caught.value)


def test_nan_that_the_model_fills_in_is_no_fault(caplog):
    class Filling(Net):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    for own in use(client_data(), Filling).values():
        own["x"][1, 0] = torch.nan
    assert math.isfinite(run(ONE_ROUND).metrics["test/loss"])
    assert "NaN" not in caplog.text

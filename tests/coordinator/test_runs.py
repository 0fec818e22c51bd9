"""A run as a user meets it: its folder, its checks before training, its output, and many runs in one process."""

import gc
import io
import json
import logging
import random
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, DataError, DataSpec, FederatedTensorDataset, registry
from easyfl_ext.cli import main
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.samples import TensorSamples
from tests.support import Net, assert_identical, client_data, register_problem, run, seeded_model


def test_the_run_folder_holds_what_the_result_says():
    register_problem()
    result = run({"server.test_every": 2}, task_id="x")

    rows = [json.loads(line) for line in Path("runs/x/metrics.jsonl").read_text().splitlines()]
    assert rows == result.history
    assert [(row["round"], "test/accuracy" in row) for row in rows] == [(0, False), (1, True), (2, True)]
    assert set(rows[0]) == {"round", "round_seconds", "train/loss", "lr", "bytes/up", "bytes/down"}
    assert (rows[0]["lr"], rows[0]["bytes/up"], rows[0]["bytes/down"]) == (0.1, 4 * 43 * 4, 4 * 43 * 4)
    summary = json.loads(Path("runs/x/summary.json").read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (3, "finished", 3)
    assert summary["metrics"] == result.metrics == {tag: rows[2][tag] for tag in ("test/loss", "test/accuracy")}
    events = EventAccumulator("runs/x").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx([row["train/loss"] for row in rows])
    assert_identical(easyfl_ext.load_model("runs/x"), result)
    with pytest.raises(ConfigError, match="never overwritten"):
        run(task_id="x")
    easyfl_ext.reset()
    with pytest.raises(ConfigError, match="Pass it"):
        easyfl_ext.load_model("runs/x")
    assert_identical(easyfl_ext.load_model("runs/x", model=Net), result)


def test_save_model_every_leaves_a_model_before_the_end():
    class Peeking(BaseServer):
        def pre_train(self):
            if self._current_round == 2:
                assert_identical(easyfl_ext.load_model("runs/x"), self._model)
                self.track("peeked", 1)

    register_problem()
    easyfl_ext.register_server(Peeking)
    assert run({"server.save_model_every": 2}, task_id="x").history[2]["peeked"]


def test_labels_outside_the_models_classes_are_refused_with_both():
    data = client_data()
    data["d"]["y"][-1] = 7
    easyfl_ext.register_model(Net)
    easyfl_ext.register_dataset(FederatedTensorDataset(data), FederatedTensorDataset(client_data()))
    with pytest.raises(DataError, match="labels run from 0 to 7, but the model has 3 classes"):
        run()
    assert not Path("runs").exists()


def test_inputs_of_the_wrong_shape_are_refused_with_both():
    easyfl_ext.register_model(Net)
    with pytest.raises(DataError, match=r"shape \(1, 28, 28\).*in_features=4"):
        run()
    assert not Path("runs").exists()


def test_a_plain_torch_data_set_is_partitioned_and_a_model_sizes_itself():
    x = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
    easyfl_ext.register_dataset(TensorDataset(x, x[:, :5].argmax(1)), TensorDataset(x, x[:, :5].argmax(1)))
    result = run({"data.num_of_clients": 4, "server.rounds": 6})
    assert (result.model.head.out_features, len(result.clients)) == (5, 4)
    assert result.metrics["test/accuracy"] > 60
    assert_identical(easyfl_ext.load_model(result.run_dir), result)


def test_float_targets_are_a_regression_with_an_exact_rmse():
    x = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    pooled = {"x": x, "y": x.sum(1)}
    easyfl_ext.register_dataset(FederatedTensorDataset(pooled), FederatedTensorDataset(pooled, do_simulate=False))
    easyfl_ext.register_model(lambda: nn.LazyLinear(1))
    result = run({"data.num_of_clients": 4, "server.batch_size": 7, "client.optimizer.lr": 0.01})
    errors = result.model(x).detach()[:, 0] - pooled["y"]
    assert result.metrics["test/rmse"] == pytest.approx(float(errors.square().mean().sqrt()), rel=1e-5)
    assert result.metrics["test/mae"] == pytest.approx(float(errors.abs().mean()), rel=1e-5)


def test_a_registered_task_gives_the_loss_and_the_metrics():
    easyfl_ext.register_task(
        "cubic", lambda output, target: (output - target).abs().pow(3).mean(), {"one": lambda *_: 1}
    )
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    data = FederatedTensorDataset({"only": {"x": x, "y": {"cubic": x[:, :2], "sign": (x[:, 0] > 0).long()}}})
    easyfl_ext.register_dataset(data, data)
    result = run({"client": {"tasks": ["cubic", "sign"], "task_weights": {"sign": 0.5}}, "client.optimizer.lr": 0.01})
    cubic = float((result.model(x)["cubic"].detach() - x[:, :2]).abs().pow(3).mean())
    assert result.metrics["test/loss"] == pytest.approx(cubic + 0.5 * result.metrics["test/loss/sign"], rel=1e-5)
    assert result.metrics["test/one/cubic"] == 1


def test_augmentation_is_the_same_with_loader_workers():
    def noisy(x):
        return x + torch.rand(()) + np.random.rand() + random.random()

    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data({"a": 9}), transform=noisy), None)
    assert_identical(run({"client.num_workers": 1, "server.rounds": 2}), run({"server.rounds": 2}))


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("mlp", (1, 28, 28), 199_210),
        ("lenet", (1, 28, 28), 44_426),
        ("cnn", (28, 28), 582_026),
        ("lenet", (3, 8, 8), 21_686),
        ("resnet18", (3, 32, 32), 11_173_962),
    ],
)
def test_classifiers_size_themselves(name, shape, parameters):
    model = registry.models[name](DataSpec(shape, {"": (10,)})).eval()
    assert model.head(model.encoder(torch.zeros(2, *shape))).shape == (2, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["multitask", "resnet_multitask"])
def test_multi_task_models_answer_in_each_targets_shape(name):
    outputs = {"map": (3, 34, 38), "flat": (34, 38), "class.name": (7,)}
    answers = registry.models[name](DataSpec((3, 34, 38), outputs))(torch.rand(2, 3, 34, 38))
    assert {task: tuple(answer.shape[1:]) for task, answer in answers.items()} == outputs


def test_resnet18_takes_group_norm():
    model = registry.models["resnet18"](DataSpec((1, 8, 8), {"": (3,)}), norm="group")
    assert not list(model.buffers())
    assert sum(isinstance(layer, nn.GroupNorm) for layer in model.modules()) == 20


def footprint():
    gc.collect()
    process, root = psutil.Process(), logging.getLogger()
    counts = (process.num_fds(), threading.active_count(), len(process.children()), len(root.handlers), root.level)
    return counts, sum(type(value) in (torch.Tensor, nn.Parameter) for value in gc.get_objects())


@pytest.mark.parametrize(("backend", "times"), [("inline", 20), ("process", 4)])
@pytest.mark.slow
def test_many_runs_in_one_process_give_one_result_and_leave_nothing(backend, times, capsys):
    register_problem(seeded_model(dropout=0.3))
    settings = {"execution.backend": backend, "execution.workers": 1, "server.rounds": 1, "algorithm": "feddyn"}
    first = run(settings).model
    streams, threads, before = torch.get_rng_state(), torch.get_num_threads(), footprint()
    capsys.readouterr()
    for _ in range(times):
        assert_identical(run(settings), first)
    assert capsys.readouterr().err.count("Algorithm feddyn") == times
    assert footprint() == before
    assert torch.equal(torch.get_rng_state(), streams)
    assert torch.get_num_threads() == threads


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_memory_is_flat_over_hundreds_of_rounds(backend):
    class Weighing(BaseClient):
        def post_train(self):
            self.last = self.model
            if self.cid == "a" and self.conf.round_id in (100, 399):
                gc.collect()
                self.track("objects", len(gc.get_objects()))

    class Scales(BaseServer):
        def post_train(self):
            if self._current_round == 50:
                tracemalloc.start()
            if self._current_round in (100, 399):
                gc.collect()
                self.track("bytes", tracemalloc.get_traced_memory()[0])

    register_problem(sizes={"a": 4, "b": 4})
    easyfl_ext.register_client(Weighing)
    easyfl_ext.register_server(Scales)
    settings = {"server.rounds": 400, "execution": {"backend": backend, "workers": 1}, "tracking.log_level": "ERROR"}
    try:
        history = run(settings).history
    finally:
        tracemalloc.stop()
    assert history[399]["objects"] - history[100]["objects"] < 300
    assert history[399]["bytes"] - history[100]["bytes"] < 100_000


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, capsys):
    register_problem()
    run()
    lines = capsys.readouterr().err
    assert "3/3 rounds, 00:00 left: test/accuracy" in lines
    assert "\r" not in lines

    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    run()
    assert "3/3 [" in terminal.getvalue()
    assert "test/accuracy" in terminal.getvalue().rpartition("\r")[2]


def test_the_command_line_lists_imports_runs_and_draws(capsys):
    Path("mine.py").write_text(
        "import easyfl_ext\n@easyfl_ext.register_client(name='mine')\nclass Mine(easyfl_ext.BaseClient):\n"
        "    def pre_train(self):\n        assert self.conf.round_id < 1, 'too far'\n"
    )
    small = ["model=mlp", "data.samples_per_client=8", "server.rounds=1"]
    assert main(["list", "--import", "mine.py"]) == 0
    assert "clients: mine" in capsys.readouterr().out
    assert main(["run", "algorithm=mine", "--import", "mine.py", "task_id=x", *small]) == 0
    assert "tensorboard --logdir runs/x" in capsys.readouterr().out
    assert main(["resume", "runs/x"]) == 0
    assert main(["--import", "mine.py", "resume", "runs/x", "server.rounds=2"]) == 1
    assert f"easyfl-ext resume --import {Path('mine.py').absolute()}" in capsys.readouterr().err
    assert main(["data", "data.num_of_clients=3", "--out", "mix.png"]) == 0
    assert "f0000002" in capsys.readouterr().out
    assert Path("mix.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    register_problem()
    with pytest.raises(ConfigError, match=r"easyfl_ext\[ray\]"):
        run({"execution.backend": "ray"})


@pytest.mark.slow
def test_importing_the_package_loads_nothing_heavy():
    heavy = ["tensorflow", "torchvision", "matplotlib", "ray", "opacus", "pyarrow", "scipy", "torchmetrics"]
    code = f"import sys, easyfl_ext.cli; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"


def test_data_that_only_a_users_own_code_reads_is_not_judged():
    class Unlabelled(BaseClient):
        def compute_loss(self, batch):
            return self.model(batch[0]).square().mean()

    class OwnTest(BaseServer):
        def test_in_server(self, device):
            return {"loss": 0.0}

    unlabelled = {cid: {"x": own["x"], "y": own["y"] * 0 - 1} for cid, own in client_data().items()}
    easyfl_ext.register_model(Net)
    easyfl_ext.register_dataset(FederatedTensorDataset(unlabelled), FederatedTensorDataset(client_data()))
    easyfl_ext.register_client(Unlabelled)
    assert "test/accuracy" in run().metrics
    easyfl_ext.register_dataset(FederatedTensorDataset(client_data()), FederatedTensorDataset(unlabelled))
    with pytest.raises(DataError, match="labels run from -1"):
        run()
    easyfl_ext.register_client(BaseClient)
    easyfl_ext.register_server(OwnTest)
    assert run().metrics == {"test/loss": 0}


class WithFeatures(Net):
    def forward(self, x):
        return super().forward(x), self.encoder(x)


@pytest.mark.parametrize("test_mode", ["test_in_server", "test_in_client"])
def test_a_tuple_output_with_a_clients_own_loss_gives_the_plain_models_figures(test_mode):
    def first_loss(output, y):
        return nn.functional.cross_entropy(output[0], y)

    class OwnLoss(BaseClient):
        def load_loss_fn(self, conf):
            return first_loss

    register_problem()
    plain = run(test_mode=test_mode).metrics
    register_problem(seeded_model(WithFeatures))
    easyfl_ext.register_client(OwnLoss)
    assert run(test_mode=test_mode).metrics == pytest.approx(plain)
    easyfl_ext.register_task("first", first_loss)
    assert run({"client.tasks": ["first"]}, test_mode=test_mode).metrics["test/loss"] == pytest.approx(
        plain["test/loss"]
    )


def test_load_model_sizes_a_lazy_layer():
    register_problem(lambda: nn.LazyLinear(3))
    result = run()
    x = torch.ones(2, 4)
    assert torch.equal(easyfl_ext.load_model(result.run_dir)(x), result.model(x))


def test_data_on_an_accelerator_is_not_read_by_forked_workers():
    readers = []

    def on_meta(x, y):
        readers.append(torch.utils.data.get_worker_info())
        return x.to("meta"), y.to("meta")

    data = IndexedDataset(TensorSamples(torch.zeros(6, 2), torch.zeros(6), on_meta))
    assert len(list(data.loader(2, num_workers=1))) == 3
    # A worker would have noted its reads in its own memory.
    assert readers[-3:] == [None] * 3


def test_tracking_a_figure_named_round_leaves_the_count_of_rounds():
    class Counting(BaseClient):
        def post_train(self):
            self.track("round", self.conf.round_id + 1)

    register_problem()
    easyfl_ext.register_client(Counting)
    assert [row["round"] for row in run().history] == [0, 1, 2]


def test_dittos_personal_loss_is_better_lower():
    register_problem()
    result = run({"algorithm": "ditto", "stop.metric": "train/personal_loss", "stop.target": 100})
    assert (result.summary["rounds"], result.summary["stopped_by"]) == (1, "stop.target")


@pytest.mark.parametrize("labels", [(1.0, 2.0), (-1.0, 1.0)])
def test_yes_or_no_metrics_refuse_other_labels_under_a_loss_of_ones_own(labels):
    data = {"a": {"x": torch.randn(8, 4), "y": torch.tensor(labels * 4).unsqueeze(1)}}
    easyfl_ext.register_dataset(data, data)
    easyfl_ext.register_model(nn.Linear(4, 1))
    easyfl_ext.register_task("own", nn.BCEWithLogitsLoss())
    with pytest.raises(easyfl_ext.DataError, match="a binary task takes 0 and 1"):
        run({"client.tasks": ["own"], "metrics": ["f1"]})

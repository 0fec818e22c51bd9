"""Classes written as EasyFL's users write theirs run after a change of import alone."""

import ast
import collections
import copy
import gc
import logging
import re
import weakref

import pytest
import torch

import easyfl_ext
from easyfl_ext.algorithms.mas import LR_POLY, Trainer, get_losses
from easyfl_ext.client.base import BaseClient
from easyfl_ext.distributed.distributed import CPU
from easyfl_ext.server.base import DATA_SIZE, MODEL, BaseServer
from easyfl_ext.storage.state_store import Location
from tests.support import BASE, SIZES, assert_close, assert_identical, assert_same_run, differ, register_problem, run

logger = logging.getLogger(__name__)
TASKS = ["segment_semantic", "depth_zbuffer", "normal"]
ROOMS = {
    "data": {"dataset": "rooms", "num_of_clients": 2, "samples_per_client": 8, "image_size": 8},
    "server.clients_per_round": 2,
    "client.task_str": "sdn",
    "client.lookahead": "y",
    "client.optimizer": {"lr_type": "poly", "momentum": 0.9, "weight_decay": 1e-4},
}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing the predictions would take longer than all else here."""
    monkeypatch.setattr("easyfl_ext.coordinator.outputs.Outputs._draw_predictions", lambda *_: None)


class MultiTaskClient(BaseClient):
    def __init__(self, cid, conf, train_data, test_data, device, sleep_time=0):
        super().__init__(cid, conf, train_data, test_data, device, sleep_time)
        criteria, train_loader = self.load_loss_fn(conf), self.load_loader(conf)
        self.trainer = Trainer(
            self.cid, conf, train_loader, self.model, optimizer=None, criteria=criteria, device=device
        )

    def decompression(self):
        if self.model is None:
            self.model = self.compressed_model

    def train(self, conf, device=CPU):
        self.model.to(device)
        self.trainer.update(self.model, self.load_optimizer(conf), device)
        transference = self.trainer.train()
        if conf.lookahead == "y":
            logger.info(f"Round {conf.round_id} - Client {self.cid} transference: {transference}")

    def load_loss_fn(self, conf):
        return get_losses(conf.task_str, conf.rotate_loss, conf.task_weights)

    def load_loader(self, conf):
        return self.train_data.loader(
            conf.batch_size, self.cid, shuffle=True, num_workers=conf.num_workers, seed=conf.seed
        )

    def load_optimizer(self, conf):
        settings = conf.optimizer
        if settings.lr_type == LR_POLY:
            rate = settings.lr * pow(1 - conf.round_id / conf.rounds, 0.9)
        else:
            rate = self.trainer.lr or settings.lr
        return torch.optim.SGD(
            self.model.parameters(), lr=rate, momentum=settings.momentum, weight_decay=settings.weight_decay
        )

    def post_upload(self):
        del self.model
        del self.compressed_model


def test_a_multi_task_client_trains_all_tasks_and_logs_its_transference(caplog):
    built_in = run({**ROOMS, "mas.splits": 1}, algorithm="mas")
    caplog.clear()
    easyfl_ext.register_client(MultiTaskClient)

    result = run(ROOMS, algorithm="fedavg")

    assert "client MultiTaskClient, server BaseServer" in caplog.text
    assert_close(result, built_in, tolerance=1e-4)
    for task in TASKS:
        assert result.history[-1][f"train/loss/{task}"] < result.history[0][f"train/loss/{task}"]
    lines = re.findall(r"Round (\d) - Client building_(\d) transference: (.*)", caplog.text)
    assert sorted(line[:2] for line in lines) == [(round_id, client) for round_id in "012" for client in "01"]
    table = ast.literal_eval(lines[0][2])
    assert {source: list(row) for source, row in table.items()} == dict.fromkeys(TASKS, TASKS)
    assert all(table[task][task] > 0 for task in TASKS)


def test_it_also_runs_under_the_mas_server_when_named():
    easyfl_ext.register_client(MultiTaskClient, name="mine")

    own, built_in = run({**ROOMS, "client.name": "mine"}, algorithm="mas"), run(ROOMS, algorithm="mas")

    assert own.summary["displaced_by"] == {"client": "MultiTaskClient"}
    assert own.summary["groups"] == built_in.summary["groups"]
    assert_close(own, built_in, tolerance=1e-4)


def test_its_trainer_keeps_the_rate_from_turn_to_turn():
    found = []

    class Watched(MultiTaskClient):
        def pre_train(self):
            found.append(self.trainer.lr)

    easyfl_ext.register_client(Watched)
    run(ROOMS)

    assert found == [None, None, 0.1, 0.1, *[pytest.approx(0.1 * (2 / 3) ** 0.9)] * 2]


def test_after_the_upload_it_holds_no_model_in_memory_or_in_its_saved_state():
    clients, tensors = [], []

    class Watched(MultiTaskClient):
        def post_train(self):
            clients.append(self)
            tensors.extend(map(weakref.ref, self.model.parameters()))

    easyfl_ext.register_client(Watched)
    result = run({**ROOMS, "server.rounds": 2})
    gc.collect()

    assert len(clients) == 4
    assert not any(tensor() is not None for tensor in tensors)
    store = result._open().states
    for cid in result.clients:
        saved = store.get(cid)
        saved = saved.read(result._open().folder.states) if isinstance(saved, Location) else bytes(saved)
        assert b"trainer" in saved
        assert len(saved) < 1000 < sum(parameter.nbytes for parameter in result.model.parameters())


class AveragingServer(BaseServer):
    def __init__(self, conf, test_data=None, val_data=None, is_remote=False, local_port=22999):
        super().__init__(conf, test_data, val_data, is_remote, local_port)

    def aggregation(self):
        uploads = self.get_client_uploads()
        self.summary["sizes"] = dict(uploads[DATA_SIZE])
        models, weights = list(uploads[MODEL].values()), list(uploads[DATA_SIZE].values())
        self.set_model(self.aggregate(models, weights), load_dict=True)


class HandAveragingServer(AveragingServer):
    def aggregate(self, models, weights):
        model = copy.deepcopy(models[0])
        for name, value in model.state_dict().items():
            parts = [weight * other.state_dict()[name] for other, weight in zip(models, weights, strict=True)]
            value.copy_(sum(parts) / sum(weights))
        return model


@pytest.mark.parametrize("server", [AveragingServer, HandAveragingServer])
def test_a_server_that_aggregates_the_uploads_itself(server):
    register_problem()
    expected = run()
    easyfl_ext.register_server(server)

    result = run()

    assert_close(result, expected)
    assert result.summary["sizes"] == SIZES


def test_a_server_may_make_one_upload_the_global_model():
    class FirstWins(BaseServer):
        def aggregation(self):
            self.set_model(self.get_client_uploads()[MODEL]["a"])

    register_problem()
    alone = run({"server.clients_per_round": 1, "server.random_selection": False})
    easyfl_ext.register_server(FirstWins)

    assert_close(run(), alone)


def test_init_then_run():
    register_problem()
    expected = run({"seed": 3})

    easyfl_ext.init({**BASE, "seed": 3})

    assert_identical(easyfl_ext.run(), expected)
    assert differ(expected, run())


def test_easyfl_keys_that_mean_nothing_here_warn_and_are_ignored(caplog):
    register_problem()

    with_keys = run({"gpu": 0, "is_remote": False, "server.track": True, "resource_heterogeneous.simulate": False})

    assert_identical(with_keys, run())
    for key in ("is_remote", "server.track", "resource_heterogeneous"):
        assert f"key {key} means nothing here" in caplog.text


CLIENT_TRAINING = "download decompression pre_train train post_train test_local test compression encryption post_upload"
CLIENT_TESTING = "download decompression pre_test test post_test post_upload"
SERVER_STAGES = (
    "pre_run pre_train selection compression distribution_to_train decompression aggregation aggregate apply_update "
    "post_train pre_test test test_in_server post_test should_stop save_model"
)


def recording(base, stages, calls, prefix):
    def recorded(stage):
        def method(self, *args, **kwargs):
            calls.append(prefix + stage)
            return getattr(base, stage)(self, *args, **kwargs)

        return method

    return type("Recording", (base,), {stage: recorded(stage) for stage in stages.split()})


@pytest.mark.parametrize("test_mode", ["test_in_server", "test_in_client"])
def test_the_order_of_the_stages(test_mode):
    calls = []
    register_problem(sizes={"a": 7})
    easyfl_ext.register_client(recording(BaseClient, f"{CLIENT_TRAINING} {CLIENT_TESTING}", calls, "client."))
    easyfl_ext.register_server(recording(BaseServer, SERVER_STAGES, calls, ""))

    run({"server.rounds": 2, "server.test_every": 2, "client.local_test": True}, test_mode=test_mode)

    training = [
        *("pre_train", "selection", "compression", "distribution_to_train"),
        *(f"client.{stage}" for stage in CLIENT_TRAINING.split()),
        *("decompression", "aggregation", "aggregate", "apply_update", "post_train"),
    ]
    in_client = ["compression", *(f"client.{stage}" for stage in CLIENT_TESTING.split())]
    testing = ["pre_test", "test", *(in_client if test_mode == "test_in_client" else ["test_in_server"]), "post_test"]
    ending = ["should_stop", "save_model"]
    assert calls == ["pre_run", *training, *ending, *training, *testing, *ending]


def test_a_server_that_takes_its_data_as_keywords():
    class AsInTheTutorial(BaseServer):
        def __init__(self, conf, **kwargs):
            super().__init__(conf, **kwargs)
            self.summary["test_samples"] = self.test_data.size()

    class Narrow(BaseServer):
        def __init__(self, conf):
            super().__init__(conf)

    register_problem()
    easyfl_ext.register_server(AsInTheTutorial)
    assert run().summary["test_samples"] == 20
    easyfl_ext.register_server(Narrow)
    with pytest.raises(easyfl_ext.ConfigError, match=r"Narrow.__init__ must take \(conf, test_data"):
        run()


def test_a_servers_own_test_does_not_leave_clients_in_evaluation_mode():
    class Looping(BaseClient):
        def train(self, conf, device):
            self.track("training", self.model.training)

    class Testing(BaseServer):
        def test_in_server(self, device):
            self._model.eval()
            return {"test_loss": 1.0, "test/accuracy": 50.0}

    register_problem()
    easyfl_ext.register_client(Looping)
    easyfl_ext.register_server(Testing)
    result = run()
    assert [row["training"] for row in result.history] == [1, 1, 1]
    assert result.metrics == {"test/loss": 1, "test/accuracy": 50}
    Testing.test_in_server = lambda self, device: (1.0, 50.0)
    with pytest.raises(easyfl_ext.TrainingError, match="must return a dict, not a tuple"):
        run()


def test_an_easyfl_method_that_is_no_stage_here_is_warned_of(caplog):
    class Uncalled(BaseServer):
        def aggregation_test(self):
            pass

    register_problem()
    easyfl_ext.register_server(Uncalled)
    run({"server.rounds": 1})
    assert "Uncalled.aggregation_test is not a stage here" in caplog.text


Pair = collections.namedtuple("Pair", "x y")
BATCH_FORMS = {
    "dict": (lambda x, y: {"x": x, "y": y}, lambda batch: (batch["x"], batch["y"])),
    "namedtuple": (Pair, lambda batch: (batch.x, batch.y)),
    "tensor": (lambda x, y: torch.column_stack([x, y]), lambda batch: (batch[:, :-1].clone(), batch[:, -1].long())),
}


@pytest.mark.parametrize("form", BATCH_FORMS)
def test_a_loader_of_the_users_own_may_give_other_batches_than_tuples(form):
    pack, unpack = BATCH_FORMS[form]

    class Packing(BaseClient):
        def load_loader(self, conf):
            return [pack(*batch) for batch in super().load_loader(conf)]

        def compute_loss(self, batch):
            return super().compute_loss(unpack(batch))

    register_problem()
    expected = run()
    easyfl_ext.register_client(Packing)
    assert_same_run(run(), expected)


def test_bytes_up_follow_a_clients_own_compression():
    class Halving(BaseClient):
        def compression(self):
            self.compressed_model = self.model.half()

    register_problem()
    easyfl_ext.register_client(Halving)
    (row,) = run({"server.rounds": 1}).history
    assert row["bytes/up"] == row["bytes/down"] / 2


def test_a_data_loader_of_the_users_own_reads_a_loaders_data_set():
    class Rewrapping(BaseClient):
        def load_loader(self, conf):
            return torch.utils.data.DataLoader(super().load_loader(conf).dataset, conf.batch_size)

    register_problem()
    expected = run({"client.batch_size": 64})
    easyfl_ext.register_client(Rewrapping)
    assert_close(run({"client.batch_size": 64}), expected)


def test_a_server_tracks_the_mean_of_a_list_as_a_client_does():
    class Listing(BaseServer):
        def post_train(self):
            self.track("sizes", list(self.get_client_uploads()[DATA_SIZE].values()))

    register_problem()
    easyfl_ext.register_server(Listing)
    assert run().history[0]["sizes"] == 12


@pytest.mark.filterwarnings("ignore")
def test_bytes_up_count_the_weights_of_a_quantised_upload():
    class Quantising(BaseClient):
        def compression(self):
            self.compressed_model = torch.ao.quantization.quantize_dynamic(self.model, {"0"})

    class Restoring(BaseServer):
        def decompression(self, model):
            whole = copy.deepcopy(self._model)
            whole[0].weight.data = model[0].weight().dequantize()
            return whole

    register_problem(torch.nn.Sequential(torch.nn.Linear(4, 100, bias=False)), sizes={"a": 7})
    easyfl_ext.register_client(Quantising)
    easyfl_ext.register_server(Restoring)
    # A byte a weight, a float32 scale and an int64 zero point.
    assert run({"server.rounds": 1}).history[0]["bytes/up"] == 400 + 4 + 8


def test_a_model_that_a_server_brings_in_may_view_a_convolutions_output():
    class Viewing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = torch.nn.Conv2d(1, 2, 5, 4), torch.nn.Linear(72, 10)

        def forward(self, x):
            return self.head(self.convolution(x).view(len(x), -1))

    class Replacing(BaseServer):
        def pre_run(self):
            self.set_model(Viewing())

    easyfl_ext.register_server(Replacing)
    result = run({"data.samples_per_client": 4, "server.rounds": 1}, model="lenet")
    assert isinstance(result.model, Viewing)
    assert "test/loss" in result.metrics

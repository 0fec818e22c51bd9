"""EasyFL's functions, modules and models, at the paths that `easyfl` -> `easyfl_ext` gives."""

import copy

import pytest
import torch
from easyfl_ext.models.resnet import ResNet18, ResNet50
from easyfl_ext.pb import common_pb2, server_service_pb2
from easyfl_ext.protocol import codec
from easyfl_ext.tracking.evaluation import count_model_params, model_size
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, DataSpec, registry
from easyfl_ext.distributed import reduce_models, reduce_values, reduce_weighted_values, slurm
from easyfl_ext.models import BaseModel
from easyfl_ext.server import strategies
from tests.support import (
    BASE,
    Net,
    assert_close,
    assert_identical,
    differ,
    register_problem,
    run,
    seeded_model,
)

ONE_ROUND = {**BASE, "server.rounds": 1}


@pytest.mark.parametrize(("model", "data"), [("byol", "mine"), ("simple_cnn", "")])
def test_a_registration_keeps_the_configs_name_even_that_of_a_new_built_in(model, data):
    class Reading(BaseServer):
        def post_train(self):
            self.summary["names"] = [self.conf.model, self.conf.data.dataset]

    register_problem()
    easyfl_ext.register_server(Reading)
    first = run({**ONE_ROUND, "data.dataset": data}, model=model)
    result = easyfl_ext.resume(first.run_dir, {"server.rounds": 2})
    assert result.summary["names"] == [model, data]
    assert type(easyfl_ext.load_model(result.run_dir)) is type(result.model) is Net
    registry.models.unnamed = None
    with pytest.raises(easyfl_ext.ConfigError, match="a model of your own"):
        easyfl_ext.load_model(result.run_dir)
    with pytest.raises(easyfl_ext.ConfigError, match="a model of your own"):
        easyfl_ext.resume(result.run_dir, {"server.rounds": 3})


@pytest.mark.parametrize("is_registered", [False, True])
def test_init_model_gives_the_model_that_trains(is_registered):
    register_problem()
    registry.models.unnamed = Net if is_registered else None
    easyfl_ext.init({**ONE_ROUND, "client.optimizer.lr": 0, "model": "" if is_registered else "mlp"}, init_all=False)
    assert easyfl_ext.init_dataset().train.users == list("abcd")
    model = easyfl_ext.init_model()
    assert_identical(untouched := easyfl_ext.run(), model)
    nn.init.ones_(model.head.bias)
    assert_identical(easyfl_ext.run(), model)
    assert differ(untouched, model)


def test_the_strategies_against_plain_arithmetic():
    first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    for value in second.state_dict().values():
        value.add_(4)
    before = copy.deepcopy(first)

    def values(model):
        return [model.weight[0].item(), model.running_mean[0].item(), model.num_batches_tracked.item()]

    models, weights = [first, second], [1, 3]
    assert values(strategies.federated_averaging(models, weights)) == [4, 3, 3]
    assert values(strategies.federated_averaging(models, [0.25, 0.75])) == [4, 3, 3]
    assert values(easyfl_ext.server.federated_averaging_only_params(models, weights)) == [4, 0, 0]
    assert values(strategies.equal_weight_averaging(models)) == [3, 0, 0]
    assert values(strategies.weighted_sum_only_params(models, weights)[0]) == [16, 0, 0]
    total, weight = strategies.weighted_sum(models, weights)
    assert (values(total), weight) == ([16, 12, 12], 4)
    reduce_models(total, torch.tensor(weight))
    assert values(total) == [4, 3, 3]
    assert (reduce_values([1.0, 2.0], "cpu"), reduce_weighted_values([1.0, 5.0], weights, "cpu")) == (1.5, 4)
    assert strategies.federated_averaging([], []) is None
    assert_identical(first, before)
    with pytest.raises(easyfl_ext.TrainingError, match="whose sum is not 0"):
        strategies.federated_averaging(models, [0, 0])


def test_a_server_may_grow_the_model_from_parts_that_clients_add():
    class Growing(BaseClient):
        def post_train(self):
            self.model.target = copy.deepcopy(self.model.encoder)

    class Averaging(BaseServer):
        def aggregation(self):
            models, sizes = (list(part.values()) for part in map(self.get_client_uploads().get, ("model", "data_size")))
            for name, _ in models[0].named_children():
                setattr(self._model, name, strategies.federated_averaging([getattr(m, name) for m in models], sizes))

    register_problem()
    expected = run()
    easyfl_ext.register_client(Growing)
    easyfl_ext.register_server(Averaging)
    assert_close(run().model.target, expected.model.encoder)


def test_slurm_answers_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    assert slurm.setup(1234) == (0, 0, 0, "")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "node1")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.raises(easyfl_ext.ConfigError, match="--ntasks=1"):
        slurm.setup()


def test_the_remote_parts_say_that_they_do_nothing(caplog):
    class Holding(BaseClient):
        def test(self, conf, device):
            data = codec.marshal(server_service_pb2.Performance(accuracy=1, loss=0))
            self._upload_holder = server_service_pb2.UploadContent(data=data, type=common_pb2.DATA_TYPE_PERFORMANCE)

    register_problem()
    easyfl_ext.register_client(Holding)
    run(ONE_ROUND, test_mode="test_in_client")
    assert caplog.text.count("set test_accuracy and test_loss") == 1
    with pytest.raises(easyfl_ext.ConfigError, match="gRPC training has no counterpart"):
        easyfl_ext.start_remote_client()


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (lambda: registry.models["simple_cnn"](DataSpec((3, 32, 32), {"": (10,)})), 122_570),
        (lambda: registry.models["rnn"](DataSpec((80,), {"": (80,)})), 819_920),
        (ResNet18, 11_173_962),
        (ResNet50, 23_520_842),
    ],
)
def test_the_networks_have_the_sizes_of_easyfls(build, parameters):
    model = build()
    assert count_model_params(model) == parameters
    assert model_size(model) == parameters * 4 / 2**20


def test_a_base_model_trains_as_any_module():
    class Own(BaseModel, Net):
        pass

    register_problem()
    expected = run(ONE_ROUND)
    easyfl_ext.register_model(seeded_model(Own))
    assert_identical(run(ONE_ROUND), expected)

"""A tiny problem that runs in milliseconds, and ways to compare results."""

import json
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import FederatedTensorDataset, registry
from easyfl_ext.coordinator.result import stored_model
from easyfl_ext.storage.run_folder import RunFolder

REPOSITORY = Path(__file__).parents[1]
SIZES = {"a": 7, "b": 12, "c": 20, "d": 9}
CLASSIFICATION_ALGORITHMS = [
    name
    for name in registry.algorithms
    if name not in ("describe", "glm", "cox", "mas", "sgdmf", "ffalora", "fedexlora")
]
ASYNCHRONOUS = ("fedbuff", "fedasync")
#: Those that the quick tests take through the matrices over all algorithms.
QUICK_ALGORITHMS = (
    *("centralized", "ditto", "fedadam", "fedavg", "fedavgm", "fedbn", "feddyn", "fednova", "fedper", "fedprox"),
    *("fedrep", "fedyogi", "local", "moon", "scaffold"),
)
BASE = {
    "device": "cpu",
    "server.rounds": 3,
    "server.clients_per_round": 4,
    "client.batch_size": 4,
    "client.optimizer.lr": 0.1,
    "execution.backend": "inline",
    "execution.threads": 1,
}


def reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def shared_data(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not beside the checkout")
    return path


def needs_fashion_mnist():
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")


class Net(nn.Module):
    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        extra = [nn.BatchNorm1d(5)] * norm + [nn.Dropout(dropout)] * bool(dropout)
        self.encoder = nn.Sequential(nn.Linear(4, 5), *extra, nn.Tanh())
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.encoder(x))


def seeded_model(cls=Net, **arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return cls(**arguments)


def client_data(sizes=SIZES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rule = torch.randn(4, 3, generator=torch.Generator().manual_seed(99))
    data = {}
    for shift, (cid, size) in enumerate(sizes.items()):
        x = torch.randn(size, 4, generator=generator) + 0.3 * (shift % 4)
        data[cid] = {"x": x, "y": (x @ rule).argmax(1)}
    return data


def register_problem(model=None, sizes=SIZES):
    """Register a model and data by client. Returns the model and the training data."""
    model = seeded_model() if model is None else model
    train, test = client_data(sizes), client_data(dict.fromkeys(sizes, 5), seed=1)
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(FederatedTensorDataset(train), FederatedTensorDataset(test))
    return model, train


def run(settings=None, **top_level):
    return easyfl_ext.run({**BASE, **(settings or {}), **top_level})


def weights(model_or_result):
    """A run's are those of its global model, even where that never trained, as under `local`."""
    try:
        model = getattr(model_or_result, "model", model_or_result)
    except easyfl_ext.ConfigError:
        model = stored_model(RunFolder.existing(model_or_result.run_dir))
    return model if isinstance(model, dict) else model.state_dict()


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def assert_close(first, second, tolerance=1e-5):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def differ(first, second):
    return any(not torch.equal(value, weights(second)[name]) for name, value in weights(first).items())


def without_times(history):
    return [{tag: value for tag, value in row.items() if tag != "round_seconds"} for row in history]


def assert_same_run(first, second, personal=True):
    """The weights, the figures and each client's own model, bit for bit."""
    assert_identical(first, second)
    assert without_times(first.history) == without_times(second.history)
    for cid in first.clients if personal else ():
        assert_identical(own_weights(first, cid), own_weights(second, cid))


def own_weights(result, cid):
    """Nothing for a client that never trained its personal parts."""
    try:
        return result.client_model(cid).state_dict()
    except easyfl_ext.ConfigError as error:
        assert "never trained" in str(error)
        return {}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def mostly_slow(algorithms, quick=("fedavg", "feddyn", "fedrep", "mas")):
    """Parameters of which only a few run with the quick tests."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in algorithms]

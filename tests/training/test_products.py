"""`execution.kernel=onednn` gives torch's own products within rounding, and holds no weight twice."""

from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint

import easyfl_ext
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.torch_internals import is_shared
from easyfl_ext.training.fast.products import chosen_kernel, gains_from_onednn
from easyfl_ext.version import begun_in
from easyfl_ext.weights.copy_on_write import shared_copy
from tests.deploy.in_process import deployed
from tests.support import assert_close, assert_identical, register_problem, run, seeded_model

CONF = {"server.rounds": 2, "server.clients_per_round": 2, "client.batch_size": 128}


class Adapted(nn.Module):
    """A large frozen layer between two that train."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.head = nn.Linear(4, 768), nn.Linear(768, 768), nn.Linear(768, 3)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.head(self.frozen(self.first(x)).relu_())


@pytest.fixture
def convolutions(monkeypatch):
    """Has an entry for each call, which is the way to oneDNN."""
    calls, convolve = [], nn.functional.conv2d
    monkeypatch.setattr(nn.functional, "conv2d", lambda *given, **more: calls.append(1) or convolve(*given, **more))
    return calls


def kernel_of(result):
    return yaml.safe_load((result.run_dir / "config.yaml").read_text())["execution"]["kernel"]


@pytest.mark.wide
@pytest.mark.parametrize("way", ["linear", "addmm", "checkpoint", "vmap"])
def test_both_passes_equal_torchs(way, convolutions):
    """The weight has a whole block and an odd rest."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) / 9 for shape in ((2, 130, 768), (2101, 768), (2101,)))
    weight = nn.Parameter(shared_copy(original := weight.T.contiguous() if way == "addmm" else weight), False)
    bias = nn.Parameter(bias)

    def layer(x):
        if way == "addmm":
            return torch.addmm(bias, x.flatten(0, 1), weight).relu_().square().sum()
        return nn.functional.linear(x, weight, bias).relu_().square().sum()

    def gradients(uses_onednn):
        given = x.clone().requires_grad_()
        with TurnScope((), uses_onednn=uses_onednn).entered(), chosen_kernel():
            if way == "vmap":
                return torch.func.vmap(torch.func.grad(layer))(x)
            loss = checkpoint(layer, given, use_reentrant=False) if way == "checkpoint" else layer(given)
        return torch.autograd.grad(loss, [given, bias])

    expected = gradients(False)
    assert not convolutions
    torch.testing.assert_close(gradients(True), expected, rtol=1e-4, atol=1e-4)
    assert len(convolutions) >= 2, "one for each pass"
    assert is_shared(weight) and is_shared(original)


@pytest.mark.parametrize(
    "way", ["input_gradient", "ensemble", "wide_bias", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_what_the_kernel_cannot_see_through_stays_with_torch(way):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) / 9 for shape in ((128, 768), (768, 768), (2, 1, 768)))
    trained, frozen, linear = nn.Parameter(weight), nn.Parameter(weight, False), nn.functional.linear
    layers = {
        "input_gradient": lambda: torch.func.grad(lambda x: linear(x, 2 * trained).tanh().sum())(x),
        "ensemble": lambda: torch.vmap(lambda own: linear(x, own))(trained.expand(2, -1, -1)),
        "wide_bias": lambda: linear(x.view(2, 64, 768), frozen, nn.Parameter(bias)) * trained[0],
        "compiled": lambda: torch.compile(lambda x: linear(x, frozen), backend="eager", fullgraph=True)(x * trained[0]),
    }

    def gradient(uses_onednn):
        with TurnScope((), uses_onednn=uses_onednn).entered(), chosen_kernel():
            return torch.autograd.grad(layers[way]().square().sum(), trained)[0]

    torch.testing.assert_close(gradient(True), gradient(False), rtol=1e-4, atol=1e-4)


def test_the_choice_follows_the_processor_and_the_model_and_is_recorded(monkeypatch, convolutions):
    read, maker = Path.read_text, ["AuthenticAMD"]
    monkeypatch.setattr(
        Path,
        "read_text",
        lambda path, *more, **named: maker[0] if path.name == "cpuinfo" else read(path, *more, **named),
    )
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    register_problem(sizes={"a": 128, "b": 128})
    assert kernel_of(run(CONF)) == "torch"
    register_problem(seeded_model(Adapted), {"a": 128, "b": 128})
    with begun_in(2):
        released = run(CONF)
    assert not convolutions
    quick, half = run(CONF), run(CONF | {"server.rounds": 1})
    assert kernel_of(quick) == "onednn" and convolutions
    layer = nn.TransformerEncoderLayer(768, 2, 8, batch_first=True)
    assert gains_from_onednn(layer) and not gains_from_onednn(nn.TransformerEncoder(layer, 1))
    maker[0] = "GenuineIntel"
    usual = run(CONF)
    assert kernel_of(usual) == "torch"
    assert_identical(released, usual)
    assert_close(quick, usual)
    convolutions.clear()
    assert_identical(quick, easyfl_ext.resume(half.run_dir, {"server.rounds": 2}))
    assert convolutions


@pytest.mark.slow
def test_workers_and_sites_use_the_same_kernel():
    register_problem(seeded_model(Adapted), {"a": 128, "b": 128})
    settings = CONF | {"execution.kernel": "onednn"}
    assert_identical(run(settings), run(settings | {"execution.backend": "process", "execution.workers": 1}))
    register_problem(seeded_model(Adapted), dict.fromkeys("abc", 128))
    settings |= {"server.clients_per_round": 3, "server.secure_aggregation": True, "execution.threads": 1}
    assert_identical(run(settings), deployed(settings)[0])

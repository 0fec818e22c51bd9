"""Models, losses and kernels that name a device or depend on one, on the pretend card."""

import dataclasses
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient
from easyfl_ext.transport import auto
from easyfl_ext.transport.backend import InlineBackend
from easyfl_ext.version import begun_in
from tests.support import Net, assert_same_run, client_data, register_problem, run, seeded_model
from tests.training import cpu_graphs
from tests.training.cpu_graphs import paths
from tests.training.pretend_gpu import Stream, pretend_gpu
from tests.training.test_proof import BASE, ON_CARD, SIZES, ordinary

pytestmark = pytest.mark.slow
LOSSES = {
    "module": nn.CrossEntropyLoss,
    "partial": lambda weight: functools.partial(functional.cross_entropy, weight=weight),
    "closure": lambda weight: lambda out, y: (weight[y] * functional.cross_entropy(out, y, reduction="none")).mean(),
}


def register_weighted(form, device):
    weight = torch.tensor([1.0, 2.0, 3.0], device=device)
    metrics = {"gain": lambda output, target: (weight * output).mean()}
    easyfl_ext.register_task(f"weighted_{device}", loss := LOSSES[form](weight), metrics)
    return loss, {"client.tasks": [f"weighted_{device}"]}


@pytest.mark.parametrize(("form", "home"), [(form, home) for form in LOSSES for home in ("cpu", "cuda")])
def test_a_loss_with_class_weights_trains_wherever_they_lie(form, home):
    register_problem(sizes=SIZES)
    loss, settings = register_weighted(form, "cpu")
    expected = ordinary(settings)
    with pretend_gpu():
        if home == "cuda":
            loss, settings = register_weighted(form, home)
        found = run(ON_CARD | settings)
        assert_same_run(found, expected)
        assert form != "module" or loss.weight.device.type == home
    assert ("replayed" in paths(found)) == (form == "module" or home == "cuda")


class Placing(Net):
    def __init__(self, place="cpu"):
        super().__init__()
        self.place = place

    def forward(self, x):
        x = x.to(self.place) + torch.ones(4, device=self.place)
        return super().forward(x.cuda() if self.place == "cuda" else x).to(device=torch.device(self.place))


@pytest.mark.parametrize("settings", [{"execution.batched": True}, {"algorithm": "fedper"}], ids=str)
def test_a_forward_may_name_the_card(settings):
    register_problem(seeded_model(Placing), SIZES)
    expected = ordinary(settings)
    register_problem(seeded_model(Placing, place="cuda"), SIZES)
    with pretend_gpu():
        found = run(ON_CARD | settings)
        assert_same_run(found, expected)
    assert paths(found)["replayed"]


def test_a_model_that_names_the_card_predicts_without_one(tmp_path):
    rows = [
        [*x.tolist(), "abc"[y]] for data in client_data(SIZES).values() for x, y in zip(*data.values(), strict=True)
    ]
    (table := tmp_path / "rows.csv").write_text("\n".join(["p,q,r,s,kind", *(",".join(map(str, row)) for row in rows)]))
    data = {"dataset": "table", "root": str(table), "targets": ["kind"], "num_of_clients": 3}
    easyfl_ext.register_model(seeded_model(Placing))
    expected = easyfl_ext.predict(ordinary({"data": data}).run_dir, table, "cpu.csv").read_text()
    easyfl_ext.register_model(seeded_model(Placing, place="cuda"))
    with pretend_gpu():
        folder = run(ON_CARD | {"data": data, "execution.graphs": False}).run_dir
    assert easyfl_ext.predict(folder, table, "card.csv").read_text() == expected


class Clipping(torch.autograd.Function):
    """Its backward pass reads a value, as some of CUDA's own kernels do."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / max(1.0, float(gradient.norm()))


class ReadingInBackward(Net):
    def forward(self, x):
        return self.head(Clipping.apply(self.encoder(x)))


class Scaling(BaseClient):
    """Within each step, it changes an attribute and a list for a time."""

    replayable = True

    def pre_train(self):
        self.scale, self.factors = 1, [1]

    def compute_loss(self, batch):
        self.scale, self.factors[0] = self.scale * 2, self.factors[0] * 2
        loss = super().compute_loss(batch) * self.scale * self.factors[0]
        loss = loss * (1 + (float(loss.detach()) < 0))
        self.scale, self.factors[0] = self.scale // 2, self.factors[0] // 2
        return loss


@pytest.mark.parametrize("algorithm", ["apfl", "fedsam", "pfedme", None])
def test_a_dry_run_that_stops_halfway_leaves_the_client_as_it_was(algorithm, monkeypatch, caplog):
    register_problem(seeded_model(ReadingInBackward), SIZES)
    if algorithm is None:
        easyfl_ext.register_client(Scaling)
    settings = {"algorithm": algorithm or "fedavg"}
    expected = ordinary(settings)
    cpu_graphs.use_streams(monkeypatch)
    assert_same_run(run(BASE | settings), expected)
    assert "reads a tensor's value" in caplog.text
    assert "In the check at the start" not in caplog.text


@pytest.mark.parametrize(("is_strict", "version"), [(False, 3), (True, 3), (False, 2)])
def test_attention_is_fused_only_where_its_backward_pass_repeats_or_a_release_began_the_run(is_strict, version):
    kernels = torch.backends.cuda

    class Looking(BaseClient):
        def pre_train(self):
            fused = kernels.flash_sdp_enabled(), kernels.mem_efficient_sdp_enabled(), kernels.cudnn_sdp_enabled()
            self.track("fused", any(fused))

    register_problem(sizes=SIZES)
    easyfl_ext.register_client(Looking)
    torch.use_deterministic_algorithms(is_strict)
    try:
        with pretend_gpu(), begun_in(version):
            result = run(ON_CARD | {"server.rounds": 1, "execution.graphs": False})
        assert result.history[0]["fused"] == (is_strict or version < 3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert kernels.flash_sdp_enabled()


def test_the_parent_leaves_the_first_card_once_workers_take_over(monkeypatch):
    lanes, at_hand_over = weakref.WeakSet(), []

    class Listed(Stream):
        def __init__(self, device):
            super().__init__(device)
            lanes.add(self)

    class Workers(InlineBackend):
        """They are ready from the second round on, and have a runtime of their own."""

        def __init__(self, runtime):
            super().__init__(dataclasses.replace(runtime, streams=Stream))

        def map(self, *arguments):
            gc.collect(1)
            at_hand_over.append(len(lanes))
            return super().map(*arguments)

    def ready_pool(backend):
        backend.asked = getattr(backend, "asked", 0) + 1
        backend._pool = backend._pool or Workers(backend._runtime)
        return backend._pool if backend.asked > 1 else None

    register_problem(sizes=SIZES)
    expected = ordinary()
    monkeypatch.setattr(auto.AutoBackend, "_ready_pool", ready_pool)
    with pretend_gpu(Listed):
        assert_same_run(run(ON_CARD | {"execution.backend": "auto"}), expected)
    # The second round's training, and the evaluation, which is a lone job.
    assert at_hand_over == [0, 0]

"""FedAvg and its variants against plain PyTorch, and the faults of averaging and of small clients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, TrainingError
from tests.support import Net, assert_close, assert_identical, differ, register_problem, run, seeded_model, weights

WHOLE_BATCH = {"client.batch_size": 64, "client.local_epoch": 2, "server.rounds": 1}


def trained_alone(model, data, clip=None):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(model(data["x"]), data["y"]).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def mean_of(states, shares):
    return {
        name: sum(state[name] * share for state, share in zip(states, shares, strict=True)) / sum(shares)
        for name, value in states[0].items()
        if value.is_floating_point()
    }


def floats(result):
    return {name: value for name, value in weights(result).items() if value.is_floating_point()}


class Listing(BaseServer):
    keep_uploads = True


class Decompressing(BaseServer):
    def decompression(self, model):
        return model


@pytest.mark.wide
@pytest.mark.parametrize("server", [BaseServer, Listing, Decompressing])
@pytest.mark.parametrize("strategy", ["FedAvg", "equal"])
def test_batch_norm_statistics_are_averaged_over_unequal_clients(strategy, server):
    model, data = register_problem(seeded_model(norm=True))
    easyfl_ext.register_server(server)

    result = run({**WHOLE_BATCH, "server.aggregation_strategy": strategy})

    shares = [len(own["y"]) if strategy == "FedAvg" else 1 for own in data.values()]
    assert_close(floats(result), mean_of([trained_alone(model, own) for own in data.values()], shares))
    counter = weights(result)["encoder.1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, int(counter)) == (torch.int64, (), 2)


def test_aggregation_content_parameters_leaves_buffers_alone():
    model = seeded_model(norm=True)
    model.encoder[1].running_mean.fill_(0.1)
    register_problem(model)
    result = run({"server.aggregation_content": "parameters"})
    assert_identical(dict(result.model.named_buffers()), dict(model.named_buffers()))
    assert differ(result, model)


def test_clip_grad_clips_the_whole_gradient():
    model, data = register_problem(sizes={"only": 9})
    assert_close(run({**WHOLE_BATCH, "client.clip_grad": 0.05}), trained_alone(model, data["only"], clip=0.05))


@pytest.mark.parametrize("strategy", ["median", "trimmed_mean"])
@pytest.mark.parametrize("count", [5, 6])
def test_robust_means_match_numpy_and_scipy(strategy, count):
    import numpy as np
    from scipy.stats import trim_mean

    model, data = register_problem(sizes={str(client): 5 + client for client in range(count)})
    result = run({**WHOLE_BATCH, "server.clients_per_round": count, "server.aggregation_strategy": strategy})

    states = [trained_alone(model, own) for own in data.values()]
    for name, value in weights(result).items():
        stacked = np.stack([state[name] for state in states])
        expected = np.median(stacked, axis=0) if strategy == "median" else trim_mean(stacked, 0.2)
        np.testing.assert_allclose(value, expected, atol=1e-6)


def test_norm_clipping_bounds_each_update():
    model, data = register_problem()
    result = run({**WHOLE_BATCH, "server.clip_norm": 0.12})

    start, clipped, norms = model.state_dict(), [], []
    for own in data.values():
        update = {name: value - start[name] for name, value in trained_alone(model, own).items()}
        norms.append(float(torch.cat([value.flatten() for value in update.values()]).norm()))
        clipped.append({name: start[name] + value * min(1, 0.12 / norms[-1]) for name, value in update.items()})
    assert max(norms) > 0.12
    assert_close(result, mean_of(clipped, [len(own["y"]) for own in data.values()]))


class WithConstants(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("large", torch.tensor([2**60 + 1]))
        self.register_buffer("third", torch.tensor([1 / 3]))


@pytest.mark.parametrize("server", [BaseServer, Listing])
def test_constant_buffers_of_every_type_stay_bit_for_bit(server):
    model, _ = register_problem(seeded_model(WithConstants))
    easyfl_ext.register_server(server)
    assert_identical(dict(run().model.named_buffers()), dict(model.named_buffers()))


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("algorithm", ["fedavg", "feddyn", "scaffold", "fedadam"])
def test_a_model_keeps_its_type(dtype, algorithm):
    model, _ = register_problem(seeded_model().to(dtype))
    result = run(algorithm=algorithm)
    assert {value.dtype for value in weights(result).values()} == {dtype}
    assert result.history[-1]["train/loss"] < result.history[0]["train/loss"]
    assert_identical(easyfl_ext.load_model(result.run_dir, model), result)


def test_half_precision_is_summed_in_float32():
    class AddsOne(BaseClient):
        def train(self, conf, device):
            self.model.head.bias.data += 1

    model, _ = register_problem(seeded_model().bfloat16(), sizes={str(client): 1 for client in range(600)})
    model.head.bias.data.zero_()
    easyfl_ext.register_client(AddsOne)
    # In bfloat16 a running sum of ones sticks at 256.
    result = run({"server.rounds": 1, "server.clients_per_round": 600})
    assert result.model.head.bias.tolist() == [1, 1, 1]


def test_a_lone_last_sample_joins_the_batch_before_with_one_warning(caplog):
    sizes = []

    class Watching(BaseClient):
        def compute_loss(self, batch):
            sizes.append(len(batch[0]))
            return super().compute_loss(batch)

    register_problem(seeded_model(norm=True), sizes={"a": 9, "b": 5})
    easyfl_ext.register_client(Watching)
    run({"server.clients_per_round": 2})
    assert sizes == [4, 5, 5] * 3
    assert caplog.text.count("joins the batch before") == 1


@pytest.mark.parametrize(
    ("size", "settings", "norm"), [(0, {}, False), (3, {"client.drop_last": True}, False), (1, {}, True)]
)
def test_a_client_that_cannot_train_is_skipped_and_has_no_weight(size, settings, norm, caplog):
    register_problem(seeded_model(norm=norm), sizes={"a": 8, "b": 12})
    without = run({**settings, "server.clients_per_round": 2})
    register_problem(seeded_model(norm=norm), sizes={"a": 8, "b": 12, "small": size})
    assert_identical(run({**settings, "server.clients_per_round": 3}), without)
    assert caplog.text.count("Client 'small'") == 1


@pytest.mark.parametrize("algorithm", ["fedavg", "fedadam", "feddyn"])
def test_a_round_without_a_usable_client_leaves_the_model(algorithm):
    model, _ = register_problem(sizes={"empty": 0, "b": 8})
    assert_identical(run({"server.clients_per_round": 1, "server.random_selection": False}, algorithm=algorithm), model)


def test_selection_takes_everyone_once_when_asked_for_more(caplog):
    chosen = []

    class Watching(BaseServer):
        def post_train(self):
            chosen.append([client.cid for client in self.selected_clients])

    register_problem()
    easyfl_ext.register_server(Watching)
    run({"server.clients_per_round": 9})
    assert chosen == [["a", "b", "c", "d"]] * 3
    assert "only 4 clients" in caplog.text

    chosen.clear()
    run({"server.clients_per_round": 3, "server.rounds": 12})
    assert all(len(set(cohort)) == 3 for cohort in chosen)
    assert len(set(map(frozenset, chosen))) > 1


@pytest.mark.parametrize("server", [BaseServer, Listing])
def test_all_clients_diverging_suggests_a_lower_rate(server):
    class Diverges(BaseClient):
        def post_train(self):
            self.model.head.bias.data[0] = torch.inf

    register_problem()
    easyfl_ext.register_client(Diverges)
    easyfl_ext.register_server(server)
    with pytest.raises(TrainingError, match="lower learning rate"):
        run()


def test_dropout_rate_is_seeded_and_near_its_value():
    register_problem(sizes={str(client): 2 for client in range(100)})
    settings = {"server.clients_per_round": 100, "server.dropout_rate": 0.3}
    result = run(settings)
    present = [row["bytes/up"] / (43 * 4) for row in result.history]
    assert 0.6 < sum(present) / 300 < 0.8
    assert len(set(present)) > 1
    assert_identical(run(settings), result)


def test_local_steps_replace_epochs():
    steps = []

    class Counting(BaseClient):
        def post_train(self):
            steps.append(self.steps_taken)

    register_problem()
    easyfl_ext.register_client(Counting)
    for batched in (False, True):
        run({"client.local_steps": 4, "server.rounds": 1, "execution.batched": batched})
    assert steps == [4] * 8


def test_a_constant_with_infinities_may_lie_in_a_local_part():
    model, _ = register_problem()
    expected = run(algorithm="local").client_model("a")
    model.head.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert torch.equal(run(algorithm="local").client_model("a").head.weight, expected.head.weight)


def test_a_weight_that_is_not_finite_drops_its_upload():
    class Weighing(BaseClient):
        def post_train(self):
            self.aggregation_weight = torch.nan if self.cid == "b" else 1.0

    register_problem(sizes={"a": 7})
    alone = run()
    register_problem(sizes={"a": 7, "b": 12})
    easyfl_ext.register_client(Weighing)
    assert_close(run(), alone)


def test_a_parameter_with_an_attribute_trains_on_the_batched_path_too():
    def tagged():
        model = Net()
        model.head.weight.no_decay = True
        return model

    register_problem(tagged)
    assert_close(run({"execution.batched": True}), run({"execution.batched": False}))


class Spectral(Net):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.ones(4, dtype=torch.complex64))
        self.register_buffer("phase", torch.tensor(1j))

    def forward(self, x):
        return super().forward(torch.fft.ifft(torch.fft.fft(x) * self.filter * self.phase).imag)


def test_complex_weights_train_and_are_stored():
    model, _ = register_problem(seeded_model(Spectral))
    result = run()
    assert result.model.filter.imag.any()
    assert result.model.phase == model.phase
    assert_identical(easyfl_ext.load_model(result.run_dir), result)
    with pytest.raises(easyfl_ext.ConfigError, match="'filter' is complex"):
        run({"compression.upload": "int8"})


def test_a_tensor_that_cannot_be_stored_is_refused_with_a_fix_that_works():
    model, _ = register_problem()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.raises(easyfl_ext.ConfigError, match=r"'graph'.*sparse.*persistent=False"):
        run()
    model.register_buffer("graph", model.graph, persistent=False)
    assert run().model.graph.is_sparse

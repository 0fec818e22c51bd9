import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
from easyfl_ext.transforms.codecs import make_codec
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    assert_close,
    assert_identical,
    differ,
    register_problem,
    run,
    seeded_model,
    weights,
)

VECTORS = st.builds(
    lambda size, scale, seed: torch.randn(size, generator=torch.Generator().manual_seed(seed)) * scale,
    st.integers(1, 700),
    st.sampled_from([0.0, 1e-3, 1.0, 1e3]),
    st.integers(0, 99),
)


def through(name, update, ratio=0.1):
    codec = make_codec(name, ratio)
    payload = codec.encode(update)
    return codec.decode(payload, len(update)), len(payload)


@given(VECTORS)
def test_each_codec_keeps_its_size_and_its_error_bound(update):
    count = len(update)
    arrived, size = through("fp16", update)
    assert (arrived.tolist(), size) == (update.half().float().tolist(), 2 * count)

    arrived, size = through("int8", update)
    assert size == count + 4 * -(-count // 256)
    assert (arrived - update).abs().max() <= update.abs().max() / 254 * 1.001

    arrived, size = through("topk", update, ratio=0.25)
    kept = update.abs().argsort(descending=True)[: -(-count // 4)]
    assert size == 6 * len(kept)
    assert torch.equal(arrived, torch.zeros(count).index_put((kept,), update[kept].bfloat16().float()))


class Constant(BaseClient):
    """Always wants the head's bias moved by (3, 2, 0)."""

    def train(self, conf, device):
        self.model.head.bias.data += torch.tensor([3.0, 2.0, 0.0])


@pytest.mark.parametrize(("feedback", "moved"), [(True, [9, 4, 0]), (False, [9, 0, 0])])
def test_error_feedback_sends_later_what_was_left_out(feedback, moved):
    model, _ = register_problem(sizes={"only": 4})
    easyfl_ext.register_client(Constant)
    # One value a round: 3 (2 owed), then 4 (3 owed), then 6.
    result = run({"compression": {"upload": "topk", "ratio": 0.02, "error_feedback": feedback}})
    assert (result.model.head.bias - model.head.bias).tolist() == pytest.approx(moved, abs=1e-5)
    assert [(row["bytes/up"], row["bytes/down"]) for row in result.history] == [(6, 43 * 4)] * 3


def test_a_users_codec_is_used_and_its_bytes_are_counted():
    @easyfl_ext.register_codec("padded")
    class Padded:
        def encode(self, update):
            return update.numpy().tobytes() + b"tail"

        def decode(self, payload, size):
            return torch.frombuffer(bytearray(payload), dtype=torch.float32, count=size)

    register_problem()
    result = run({"compression.upload": "padded"})
    assert_identical(result, run())
    assert result.history[0]["bytes/up"] == 4 * (43 * 4 + 4)
    with pytest.raises(ConfigError, match="Did you mean 'int8'"):
        run({"compression.upload": "int9"})


def test_a_server_that_lists_uploads_gets_them_decoded():
    class Listing(BaseServer):
        keep_uploads = True

    register_problem(seeded_model(norm=True))
    settings = {"compression": {"upload": "topk", "ratio": 0.2}, "server.rounds": 1}
    streamed = run(settings)
    easyfl_ext.register_server(Listing)
    assert_close(run(settings), streamed)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CLASSIFICATION_ALGORITHMS)
def test_codecs_work_with_every_algorithm(algorithm):
    register_problem(seeded_model(norm=True))
    if refusal := {"fedproto": "no weights", "gossip": "neighbour"}.get(algorithm):
        with pytest.raises(easyfl_ext.ConfigError, match=refusal):
            run({"compression.upload": "int8"}, algorithm=algorithm)
        return
    exact, rounded, sparse = (
        run({"compression.upload": name, "server.rounds": 2, "client.batch_size": 16}, algorithm=algorithm)
        for name in ("none", "int8", "topk")
    )
    assert_close(rounded, exact, tolerance=0.05)
    assert (weights(sparse)["encoder.1.running_var"] > 0).all()
    if algorithm != "local":
        assert differ(rounded, exact)
        assert sparse.history[-1]["bytes/up"] < rounded.history[-1]["bytes/up"] < exact.history[-1]["bytes/up"]


def test_error_feedback_survives_the_split_of_mas():
    data = {"num_of_clients": 2, "samples_per_client": 8, "image_size": 8}
    result = run({"data": data, "compression.upload": "int8", "client.task_str": "dnk"}, algorithm="mas")
    assert result.metrics["test/loss"] < result.summary["initial_metrics"]["test/loss"]

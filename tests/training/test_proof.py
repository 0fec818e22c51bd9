"""The check of lanes and graphs at a run's start, and the ways on from a card's faults, in simulations and at sites."""

import itertools
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.server import serve
from tests import support
from tests.coordinator.test_resume import interrupted
from tests.deploy.in_process import InProcess, deployed
from tests.support import assert_identical, assert_same_run, register_problem, run, seeded_model
from tests.training import cpu_graphs
from tests.training.cpu_graphs import paths
from tests.training.pretend_gpu import State, Stream, pretend_gpu

pytestmark = pytest.mark.slow
SIZES = {"a": 16, "b": 16, "c": 20}
BASE = {"server.rounds": 2, "server.clients_per_round": 3, "server.test_every": 2, "execution.batched": False}
ON_CARD = BASE | {"device": "cuda", "execution.lanes": 2}
PLAIN = {"execution.graphs": False, "execution.lanes": 1}
PASSED, FELL_BACK = "Checked on this card: lanes and graphs give", "In the check at the start, lanes and graphs"


@pytest.fixture(autouse=True)
def problem():
    register_problem(seeded_model(dropout=0.3), SIZES)


def ordinary(settings=None, how=run):
    """The run by a GPU's ordinary steps, but on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        cpu_graphs.use_streams(patch)
        return how(BASE | (settings or {}) | PLAIN)


def at_sites(settings):
    return deployed(settings, folder="plain" if settings.get("execution.graphs") is False else "fast")[0]


def with_later_replays(fault, base=Stream):
    """Lanes whose graphs pass the check of their first replay, and then call `fault(graph)` before each."""

    class Faulty(base):
        def capture(self, function, rewinds):
            graph, result = super().capture(function, rewinds)
            replays = itertools.count()

            class Later:
                def replay(self):
                    if next(replays):
                        fault(graph)
                    graph.replay()

            return Later(), result

    return Faulty


def step_twice(graph):
    graph.replay()


def fail(graph):
    raise RuntimeError("CUDA error: invalid argument")


def break_the_card(graph):
    State.fault = "CUDA error: an illegal memory access was encountered"
    raise RuntimeError(State.fault)


def test_the_proof_leaves_no_trace_in_states_figures_or_random_streams(caplog):
    expected = ordinary({"algorithm": "scaffold"})
    with pretend_gpu():
        before = torch.get_rng_state()
        found = run(ON_CARD | {"algorithm": "scaffold"})
        assert torch.equal(torch.get_rng_state(), before)
        assert_same_run(found, expected)
    assert caplog.text.count(PASSED) == 1
    assert paths(found)["replayed"] + paths(found)["ordinary"] == paths(expected)["ordinary"]


@pytest.mark.parametrize("unit", ["client", "sample"])
def test_the_proof_spends_no_privacy_and_no_noise(unit, caplog):
    privacy = {"unit": unit, "epsilon": 8.0, "clip_norm": 0.1, "noise_seed": 1, "log_raw_figures": True}
    expected = ordinary({"privacy": privacy})
    with pretend_gpu():
        found = run(ON_CARD | {"privacy": privacy})
        assert_same_run(found, expected)
    assert found.summary["privacy"] == expected.summary["privacy"]
    assert "Checked on this card" in caplog.text


@pytest.mark.parametrize("has_own_loop", [False, True])
def test_the_proof_does_not_grow_with_the_clients(has_own_loop, monkeypatch):
    batches = []

    class Counting(BaseClient):
        def compute_loss(self, batch):
            batches.append(self.cid)
            return super().compute_loss(batch)

    class Looping(BaseClient):
        def train(self, conf, device):
            batches.extend(self.cid for _ in self.load_loader(conf))

    cpu_graphs.use_streams(monkeypatch)
    easyfl_ext.register_client(Looping if has_own_loop else Counting)
    extra = []
    for clients, steps in ((5, 20), (8, 40)):
        batches.clear()
        register_problem(sizes={str(cid): 4 * steps for cid in range(clients)})
        run(BASE | {"server.clients_per_round": clients})
        extra.append(len(batches) - 2 * clients * steps)
    assert extra[0] == extra[1] > 0


@pytest.mark.parametrize("settings", [{}, {"execution.batched": True}, {"server.on_client_error": "skip"}], ids=str)
@pytest.mark.parametrize("fault", [step_twice, fail])
def test_a_fast_path_that_gives_other_bits_or_raises_is_given_up(fault, settings, caplog):
    if "execution.batched" in settings:
        register_problem(sizes=SIZES)
    expected = ordinary(settings)
    with pretend_gpu(with_later_replays(fault)):
        found = run(ON_CARD | settings)
        assert_same_run(found, expected)
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert ("failed (" if fault is fail and "server.on_client_error" not in settings else "gave other bits") in line
    assert "replayed" not in paths(found)


def test_a_fault_that_needs_two_lanes_is_found_without_graphs(caplog):
    class Sensitive(BaseClient):
        def post_train(self):
            self.model.head.bias.data += 1e-6 * (State.stream == first + 3)

    easyfl_ext.register_client(Sensitive)
    # The ordinary pass has the first new lane, and the next two are side by side.
    first = Stream.count
    expected = ordinary()
    with pretend_gpu():
        assert_same_run(run(ON_CARD | {"execution.graphs": False}), expected)
    assert f"{FELL_BACK} gave other bits" in caplog.text


@pytest.mark.parametrize("when", ["in the proof", "in round 1"])
@pytest.mark.parametrize("settings", [{}, {"server.on_client_error": "skip"}], ids=str)
def test_a_card_that_cannot_go_on_names_the_key_and_the_run_resumes_with_it(when, settings):
    rounds = []

    class Noting(BaseServer):
        def pre_train(self):
            rounds.append(self._current_round)

    def fault(graph):
        if when == "in the proof" or rounds[-1] == 1:
            break_the_card(graph)

    easyfl_ext.register_server(Noting)
    expected, stream = ordinary(settings), with_later_replays(fault)
    with pretend_gpu(stream), pytest.raises(ConfigError, match=r"Resume .* execution\.graphs=false"):
        run(ON_CARD | settings | {"task_id": "broken", "checkpoint.every": 1})
    with pretend_gpu(stream):
        assert_same_run(easyfl_ext.resume("runs/broken", {"execution.graphs": False}), expected)


def test_a_private_run_shows_the_key_of_a_failed_card_but_not_its_reason():
    settings = {"privacy": {"epsilon": 8.0, "clip_norm": 0.1}, "task_id": "private"}
    with pretend_gpu(with_later_replays(break_the_card)), pytest.raises(ConfigError) as failure:
        run(ON_CARD | settings)
    assert "execution.graphs=false" in str(failure.value)
    folder = easyfl_ext.open_run("runs/private").run_dir
    assert "illegal" not in str(failure.value) + (folder / "run.log").read_text()
    assert "illegal" in (folder / "checkpoints" / "run.log").read_text()


def test_a_resume_proves_its_card_again(caplog):
    expected, settings = ordinary(), ON_CARD | {"task_id": "cut", "checkpoint.every": 1}
    with pretend_gpu():
        interrupted(lambda: run(settings), after_rounds=1)
    with pretend_gpu(with_later_replays(step_twice)):
        assert_same_run(easyfl_ext.resume("runs/cut"), expected)
    assert caplog.text.count(PASSED) == caplog.text.count(FELL_BACK) == 1


def test_a_worker_proves_its_own_card(monkeypatch, caplog):
    expected = ordinary()
    cpu_graphs.use_streams(monkeypatch, with_later_replays(step_twice, cpu_graphs.Stream))
    assert_same_run(run(BASE | {"execution.backend": "process", "execution.workers": 1}), expected)
    assert f"{FELL_BACK} gave other bits" in caplog.text


def test_each_site_proves_its_own_card(caplog):
    expected = ordinary(how=at_sites)
    with pretend_gpu(with_later_replays(step_twice)):
        assert_identical(at_sites(ON_CARD), expected)
    assert caplog.text.count(f"{FELL_BACK} gave other bits") == len(SIZES)


def test_a_site_whose_card_cannot_go_on_names_the_key_and_resumes_with_it(caplog):
    expected, conf = ordinary(how=at_sites), support.BASE | ON_CARD
    stream, configs = with_later_replays(break_the_card), local_sites(conf)
    with pretend_gpu(stream), pytest.raises(easyfl_ext.EasyFLError):
        serve(conf | {"device": "cpu"}, link := InProcess(configs), Path("server"))
    assert "execution.graphs=false" in caplog.text
    with pretend_gpu(stream):
        for name, config in configs.items():
            link.restart(name, read_layers(config, {"execution.graphs": False}))
        assert_identical(serve(conf | {"device": "cpu"}, link, Path("server")), expected)


@pytest.mark.parametrize(
    ("how", "error"),
    [
        (at_sites, torch.cuda.OutOfMemoryError("CUDA out of memory")),
        (run, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
        (run, RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")),
        (run, RuntimeError("GET was unable to find an engine to execute this computation")),
        (run, RuntimeError("CUDA error: out of memory")),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:40]),
)
def test_any_lack_of_memory_is_met_with_less_and_costs_no_client(how, error, monkeypatch, caplog):
    class Full(cpu_graphs.Stream):
        def capture(self, function, rewinds):
            try:
                raise error
            finally:
                raise RuntimeError("operation failed due to a previous error during capture")

    settings = {"server.on_client_error": "skip"}
    expected = ordinary(settings, how)
    cpu_graphs.use_streams(monkeypatch, Full)
    assert_identical(how(BASE | settings), expected)
    assert "Memory ran short, so the run goes on with 1 lane and ordinary steps" in caplog.text


def test_a_site_keeps_no_turn_that_wrote_to_a_shared_weight_on_a_lane(monkeypatch):
    class Writing(BaseClient):
        def pre_train(self):
            weight = self.model.encoder[0].weight
            self.track("raced", torch._C._is_cow_tensor(weight))
            weight.data.mul_(2)

    cpu_graphs.use_streams(monkeypatch)
    model = seeded_model()
    model.encoder.requires_grad_(False)
    register_problem(model, SIZES)
    easyfl_ext.register_client(Writing)
    assert at_sites(BASE | {"execution.graphs": False}).history[0]["raced"] == 0


def test_no_more_lanes_are_started_than_memory_holds(caplog):
    class Hungry(Stream):
        def __init__(self, device):
            super().__init__(device)
            State.reserved += 2**30

    expected = ordinary()
    with pretend_gpu(Hungry):
        State.free = 7 * 2**30
        assert_same_run(run(ON_CARD | {"execution.lanes": 8}), expected)
    assert "the run goes on with 2 lanes." in caplog.text


def test_no_result_is_kept_once_cudnn_may_have_changed_its_algorithm_for_the_sake_of_lanes(caplog):
    class Crowded(Stream):
        """Some lanes are refused memory and go on without an error, as torch does for cuDNN."""

        @contextmanager
        def entered(self):
            State.refused += self.number in crowded
            with super().entered():
                yield

    expected, crowded = ordinary(), {Stream.count + 3}
    with pretend_gpu(Crowded), pytest.raises(ConfigError, match=r"cuDNN .* new process with execution\.lanes=1,"):
        run(ON_CARD | {"task_id": "crowded"})
    with pretend_gpu(Crowded):
        assert_same_run(easyfl_ext.resume("runs/crowded", {"execution.lanes": 1}), expected)
        crowded = {Stream.count + 1}
        run(ON_CARD | PLAIN)
    assert "With more free memory, the result may differ in its last bits" in caplog.text

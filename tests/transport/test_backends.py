"""One seed, one result, wherever the turns run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import easyfl_ext
from benchmarks import kills
from benchmarks.processes import on_loopback
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.transport import auto
from easyfl_ext.transport.pickled import Pickled, SharedFile
from tests.support import REPOSITORY, assert_identical, assert_same_run, register_problem, run, seeded_model

slow = pytest.mark.slow


def python(script, *arguments, isolated=False, **environment):
    command = [sys.executable, str(script), *arguments]
    finished = subprocess.run(
        on_loopback(command) if isolated else command,
        env={**os.environ, "PYTHONPATH": str(REPOSITORY), **environment},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return finished.stdout


def test_a_parcel_shares_tensors_and_keeps_a_readers_writes_to_itself():
    sent = {"weights": torch.nn.Parameter(torch.rand(3, 2).T), "half": torch.rand(5).bfloat16(), "none": torch.empty(0)}
    file = SharedFile()
    Pickled.of(sent).write(file.path)
    first, second = (Pickled.read(file.path).open() for _ in range(2))
    file.close()
    first["half"].zero_()
    torch.testing.assert_close(second, sent, rtol=0, atol=0)
    assert type(second["weights"]) is torch.nn.Parameter


def test_a_small_run_starts_no_worker(monkeypatch):
    monkeypatch.setattr(auto, "ProcessBackend", lambda *_: pytest.fail("workers were started"))
    monkeypatch.setattr(auto, "SAMPLE_SECONDS", 0)
    register_problem()
    assert_identical(run({"execution.backend": "auto", "execution.workers": 2}), run())


@slow
def test_auto_moves_to_workers_in_mid_run_with_the_same_result(monkeypatch):
    class Locating(BaseClient):
        def post_train(self):
            self.track("process", os.getpid())

    class Waiting(BaseServer):
        def pre_train(self):
            if pool := getattr(self._federation.transport.backend, "_pool", None):
                pool._greeting.result()

    for name in ("WORTHWHILE_SECONDS", "SHORTEST_PASS_SECONDS", "SAMPLE_SECONDS"):
        monkeypatch.setattr(auto, name, 0)
    register_problem(seeded_model(dropout=0.3))
    easyfl_ext.register_client(Locating)
    easyfl_ext.register_server(Waiting)
    result = run({"execution.backend": "auto", "execution.workers": 2})
    assert result.history[0]["process"] == os.getpid() != result.history[-1]["process"]
    assert_identical(result, run())


@slow
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("case", [*kills.ALGORITHMS, "stateful"])
def test_every_algorithm_gives_the_same_bits_on_workers(case, workers, tmp_path):
    kills.cases()
    easyfl_ext.run(kills.config(case, tmp_path / "inline"))
    easyfl_ext.run(kills.config(case, tmp_path / "pool", {"execution": {"backend": "process", "workers": workers}}))
    assert kills.fingerprint(tmp_path / "pool") == kills.fingerprint(tmp_path / "inline")


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "feddyn", "model": "mlp", "server.clients_per_round": 30, "execution.batched": True},
        {"model": "lenet", "server.clients_per_round": 40, "execution.threads": 2},
    ],
)
def test_stacks_chunks_large_states_and_threads_give_the_same_bits_on_workers(settings):
    settings = {**settings, "data": {"num_of_clients": 50, "samples_per_client": 12}, "client.optimizer.lr": 0.01}
    assert_same_run(run({**settings, "execution": {"backend": "process", "workers": 2}}), run(settings), personal=False)


UNGUARDED = """
    import sys, torch, easyfl_ext
    seen = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.activation = torch.nn.Linear(784, 10), lambda x: x.tanh()
        def forward(self, x):
            seen.append(1)
            return self.activation(self.layer(x.flatten(1)))

    class Client(easyfl_ext.BaseClient):
        def post_train(self):
            self.previous = self.model

    class Server(easyfl_ext.BaseServer):
        def aggregate(self, models, weights):
            assert all(type(model) is Model for model in models)
            count = len(seen)
            models[0](torch.zeros(1, 784))
            assert len(seen) == count + 1, "the class lost its globals"
            return super().aggregate(models, weights)

    easyfl_ext.register_model(Model), easyfl_ext.register_client(Client), easyfl_ext.register_server(Server)
    result = easyfl_ext.run({"server.rounds": 2, "execution": {"backend": sys.argv[1], "workers": 1, "threads": 1}})
    print(result.model.layer.bias.tolist())
"""


@slow
def test_classes_of_an_unguarded_script_work_under_any_hash_seed():
    Path("script.py").write_text(textwrap.dedent(UNGUARDED))
    assert python("script.py", "inline", PYTHONHASHSEED="1") == python("script.py", "process", PYTHONHASHSEED="2")


@slow
def test_a_local_ray_cluster_is_started_where_there_is_no_address():
    pytest.importorskip("ray")
    Path("script.py").write_text(textwrap.dedent(UNGUARDED))
    assert python("script.py", "ray", isolated=True).splitlines()[-1] == python("script.py", "inline").strip()


@slow
def test_two_ray_nodes_give_the_same_bits_and_survive_a_lost_node():
    pytest.importorskip("ray")
    assert "all the same" in python(Path(__file__).with_name("two_ray_nodes.py"), isolated=True)


cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@cuda
@pytest.mark.parametrize("case", [name for name in kills.ALGORITHMS if name != "sgdmf"])
def test_cuda_repeats_itself_and_is_near_the_cpu(case, tmp_path):
    results = [
        easyfl_ext.run(kills.config(case, tmp_path / str(number), {"device": device, "server.rounds": 3}))
        for number, device in enumerate(["cuda", "cuda", "cpu"])
    ]
    assert_identical(results[0], results[1])
    assert results[0].metrics == pytest.approx(results[2].metrics, rel=0.1, abs=0.1)


def test_mixed_precision_runs_the_forward_pass_in_bfloat16_and_keeps_the_weights():
    types = set()
    model, _ = register_problem()
    model.head.register_forward_hook(lambda layer, _, output: types.add((layer.training, output.dtype)))
    result = run({"execution.mixed_precision": True})
    assert (True, torch.bfloat16) in types
    assert (False, torch.bfloat16) not in types
    torch.testing.assert_close(result.model.state_dict(), run().model.state_dict(), rtol=0, atol=0.05)


FORKING = """
    import easyfl_ext
    from benchmarks import kills
    from tests import support
    from easyfl_ext.transport import auto, process

    def refuse(site):
        raise AssertionError("the workers were not forked")

    process.Briefing.pack = refuse
    auto.WORTHWHILE_SECONDS = auto.SHORTEST_PASS_SECONDS = auto.SAMPLE_SECONDS = 0
    auto.AutoBackend._ready_pool = lambda self: self._pool
    for case in ("feddyn", "moon", "mas", "sgdmf"):
        for backend in ("inline", "auto"):
            workers = 1 if backend == "inline" else 2
            execution = {"execution": {"backend": backend, "workers": workers}, "tracking.log_level": "INFO"}
            result = easyfl_ext.run(kills.config(case, kills.Path(case, backend), execution))
        assert kills.fingerprint(kills.Path(case, "inline")) == kills.fingerprint(kills.Path(case, "auto"))
        log = "checkpoints/run.log" if case == "sgdmf" else "run.log"
        inline, pooled = (kills.Path(case, name, log).read_text().splitlines() for name in ("inline", "auto"))
        assert [line for line in pooled if "Starting 2 workers" in line] and len(pooled) == len(inline) + 1

    class Tempered(support.Net):
        def forward(self, x):
            return super().forward(x) / TEMPERATURE

    class Cooling(easyfl_ext.BaseServer):
        def pre_train(self):
            global TEMPERATURE
            TEMPERATURE = 2.0 if self._current_round == 2 else FIRST
            auto.WORTHWHILE_SECONDS = 1e9 * (self._current_round == 2)

    FIRST, results = 1.0, []
    support.register_problem(support.seeded_model(Tempered))
    easyfl_ext.register_server(Cooling)
    for backend in ("inline", "auto"):
        TEMPERATURE = FIRST
        results.append(support.run({"execution": {"backend": backend, "workers": 1 if backend == "inline" else 2}}))
    support.assert_identical(*results)
    assert "Ending the forked workers" in (results[1].run_dir / "run.log").read_text()
    print("all the same")
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone")
def test_forked_workers_give_the_same_bits_and_the_same_log():
    Path("script.py").write_text(textwrap.dedent(FORKING))
    assert "all the same" in python("script.py", CUDA_VISIBLE_DEVICES="")


def test_a_signal_while_a_shared_file_closes_leads_to_no_second_close(monkeypatch):
    file, close, closed = SharedFile(), os.close, []

    def close_and_stop(descriptor):
        closed.append(descriptor)
        close(descriptor)
        raise SystemExit(143)

    with monkeypatch.context() as patch:
        patch.setattr(os, "close", close_and_stop)
        with pytest.raises(SystemExit):
            file.close()
        file.close()
    assert len(closed) == 1

"""Ray clusters that are not like their driver, and SIGTERM under Ray."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import easyfl_ext
from benchmarks.processes import can_isolate, on_loopback
from easyfl_ext import ConfigError, TrainingError
from easyfl_ext.coordinator.placement import resolve_run_device
from easyfl_ext.transport import ray_cluster
from tests.support import REPOSITORY
from tests.transport.test_backends import python

ADDRESS = "127.0.0.1:1"


@pytest.fixture
def ray(monkeypatch):
    """Stands in for Ray, with a cluster that places no worker, on a machine without a GPU."""
    ray = MagicMock()
    ray.is_initialized.return_value, ray.cluster_resources.return_value = False, {}
    ray.remote()().remote().greet.remote().future.side_effect = Future
    monkeypatch.setattr(ray_cluster, "import_ray", lambda address: ray)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return ray


def backend(workers=None, address=ADDRESS, device="cpu"):
    return ray_cluster.RayBackend(SimpleNamespace(device="cpu", frozen=None), address, workers, 5, [], device)


@pytest.mark.parametrize(("asked", "gpus", "expected"), [("auto", 2, "cuda"), ("auto", 0, "cpu"), ("cuda", 0, "cuda")])
def test_the_device_is_the_clusters(asked, gpus, expected, ray):
    ray.cluster_resources.return_value = {"CPU": 4, "GPU": gpus}
    conf = easyfl_ext.load_config({"device": asked, "execution": {"backend": "ray", "address": ADDRESS}})
    assert resolve_run_device(conf) == expected
    assert ray.init.call_count == ray.shutdown.call_count


def test_a_local_cluster_has_only_this_machines_gpus(ray):
    with pytest.raises(ConfigError, match="asks for a GPU"):
        resolve_run_device(easyfl_ext.load_config({"device": "cuda", "execution.backend": "ray"}))
    with pytest.raises(ConfigError, match="no room"):
        backend(address="", device="cuda")
    assert ray.shutdown.call_count == 1


@pytest.mark.parametrize(("workers", "expected"), [(None, [1, 3, 5]), (4, [4, 4, 4])])
def test_workers_are_asked_of_an_empty_cluster_and_follow_its_growth(workers, expected, ray, caplog):
    pool, counts = backend(workers, device="cuda"), []
    for gpus in (0, 3, 8):
        ray.cluster_resources.return_value = {"CPU": 64, "GPU": gpus}
        pool._publish(None)
        counts.append(pool.workers)
    pool.close()
    assert counts == expected
    assert ray.kill.call_count == expected[-1]
    assert "room for 0" in caplog.text


def test_a_cluster_that_never_grows_ends_the_wait(ray, monkeypatch):
    monkeypatch.setattr(ray_cluster, "PATIENCE_SECONDS", 0)
    with pytest.raises(TrainingError, match="placed no worker with 1 CPU and 1 GPU"):
        list(backend(device="cuda").map(None, [SimpleNamespace(cost=1)], 1, 1))


def test_sigterm_while_ray_starts_reaches_the_programs_handler(ray):
    def init(*arguments, **options):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        signal.raise_signal(signal.SIGTERM)

    ray.init = init
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            backend()
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
def test_a_head_without_gpus_uses_those_of_nodes_that_come_later():
    pytest.importorskip("ray")
    assert "all the same" in python(Path(__file__).with_name("growing_ray_cluster.py"), isolated=True)


TERMINATED = """
import os, signal, sys, time
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import easyfl_ext
driver = os.getpid()

@easyfl_ext.register_client
class Client(easyfl_ext.BaseClient):
    def post_train(self):
        os.kill(driver, signal.SIGTERM)
        time.sleep(600)

if sys.argv[1] == "program":
    import ray
    ray.init("local", num_cpus=1, include_dashboard=False)
easyfl_ext.run({"task_id": "ended", "model": "mlp", "execution": {"backend": "ray", "workers": 1, "threads": 1}})
"""


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["run", "program"])
def test_sigterm_ends_a_run_on_ray_as_any_other(starter):
    pytest.importorskip("ray")
    command = on_loopback([sys.executable, "-c", TERMINATED, starter])
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 143, finished.stderr[-3000:]
    assert "SIGTERM received" not in finished.stderr and "Traceback" not in finished.stderr
    assert json.loads(Path("runs/ended/summary.json").read_text())["status"] == "interrupted"


LOCAL = """
import os, subprocess, sys, psutil
# An address that Ray would take for the machine's own. It leads nowhere: the namespace has loopback alone.
for words in ("address add 192.0.2.1/32 dev lo", "route add default dev lo src 192.0.2.1"):
    subprocess.run(["ip", *words.split()], check=True)
os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
if sys.argv[1:]:
    import ray
    assert ray.util.get_node_ip_address() == "192.0.2.1"
import easyfl_ext

@easyfl_ext.register_server
class Server(easyfl_ext.BaseServer):
    def post_train(self):
        print("listening:", *{one.laddr.ip for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN})

execution = {"backend": "ray", "workers": 1, "threads": 1}
try:
    easyfl_ext.run({"model": "mlp", "server.rounds": 1, "data.num_of_clients": 1, "execution": execution})
except easyfl_ext.ConfigError as error:
    print(error)
assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
"""


@pytest.mark.slow
def test_a_local_ray_listens_on_loopback_alone_or_is_refused():
    pytest.importorskip("ray")
    if not can_isolate():
        pytest.skip("it needs a network namespace")
    Path("program.py").write_text(LOCAL)
    assert "would be open to the network" in python("program.py", "imports Ray first", isolated=True)
    assert not Path("runs").exists()
    (line,) = [line for line in python("program.py", isolated=True).splitlines() if line.startswith("listening:")]
    assert set() < set(line.split()[1:]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

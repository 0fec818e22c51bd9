"""Run by test_ray.py, on loopback: a head with no cores or GPUs, to which nodes come once workers are asked for."""

import os
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray
import torch
from ray.cluster_utils import Cluster

import easyfl_ext
from easyfl_ext.algorithms.feddyn import FedDynServer
from easyfl_ext.transport import ray_cluster as backend

TINY = {"model": "mlp", "data": {"num_of_clients": 4, "samples_per_client": 12, "image_size": 4}}
TINY |= {"algorithm": "feddyn", "server": {"rounds": 2, "clients_per_round": 2}, "execution.threads": 1}


class OnLogicalGpu(backend._Actor):
    """Notes what it was given, and then trains on the CPU, as its GPU is only a number in Ray's books."""

    def __init__(self, briefing, device):
        Path(FOLDER, f"worker-{os.getpid()}").write_text(f"{device} {len(ray.get_gpu_ids())}")
        super().__init__(briefing, "cpu")
        self._worker._runtime.streams = None


def main(cluster):
    inline = easyfl_ext.run({**TINY, "device": "cpu", "execution.backend": "inline"})
    backend._Actor, backend.PATIENCE_SECONDS = OnLogicalGpu, 120
    torch.cuda.device_count = lambda: 0
    on_ray = {**TINY, "execution.backend": "ray", "execution.address": cluster.address}

    @easyfl_ext.register_server
    class Autoscaler(FedDynServer):
        def pre_run(self):
            super().pre_run()
            if not ray.cluster_resources().get("GPU"):
                cluster.add_node(num_cpus=2, num_gpus=2)

    grown = easyfl_ext.run({**on_ray, "device": "cuda", "task_id": "grown"})
    found = easyfl_ext.run({**on_ray, "device": "auto", "execution.workers": 1})
    for result in (grown, found):
        assert easyfl_ext.load_config(result.run_dir / "config.yaml").device == "cuda"
        assert result.metrics == inline.metrics
        assert result.client_model(result.clients[0]) is not None
    assert {file.read_text() for file in FOLDER.glob("worker-*")} == {"cuda 1"}
    assert not torch.cuda.is_initialized()
    print("all the same")


if __name__ == "__main__":
    FOLDER = Path.cwd()
    head = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "num_gpus": 0, "include_dashboard": False})
    try:
        main(head)
    finally:
        head.shutdown()

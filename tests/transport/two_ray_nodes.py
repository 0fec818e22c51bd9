"""Run by test_backends.py, on loopback: every algorithm on a real cluster of two nodes, against inline runs."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
# The nodes can import nothing of the driver's.
os.environ.pop("PYTHONPATH")

import ray
from ray.cluster_utils import Cluster

import easyfl_ext
from benchmarks import kills

OWN_MODULE = """
import easyfl_ext

class Locating(easyfl_ext.BaseClient):
    def post_train(self):
        import ray
        self.turns = getattr(self, "turns", 0) + 1
        self.model.head.bias.data += 0.01 * self.turns
        if ray.is_initialized():
            self.track("node/" + ray.get_runtime_context().get_node_id(), 1)
"""


def compare(case, address, settings=None):
    folders = [Path.cwd() / f"{case}-{name}" for name in ("inline", "ray")]
    inline = easyfl_ext.run(kills.config(case, folders[0], settings or {}))
    on_ray = {"execution": {"backend": "ray", "address": address}, "execution.state_memory_mb": 0}
    return inline, easyfl_ext.run(kills.config(case, folders[1], settings or {}, on_ray))


def main(cluster):
    second = cluster.add_node(num_cpus=1)
    for case in kills.cases():
        inline, on_ray = compare(case, cluster.address)
        assert kills.fingerprint(on_ray.run_dir) == kills.fingerprint(inline.run_dir), case

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "only_here.py").write_text(OWN_MODULE)
        sys.path.append(folder)
        import only_here

        sys.path.pop()

    class Saboteur(easyfl_ext.BaseServer):
        def pre_train(self):
            if not ray.is_initialized():
                return
            if self._current_round == 0:
                for member in self._federation.transport.backend._members:
                    member.greeting.result()
            if self._current_round == 3:
                cluster.remove_node(second, allow_graceful=False)

    easyfl_ext.register_algorithm("located", client=only_here.Locating, server=Saboteur)
    inline, on_ray = compare("located", cluster.address)
    nodes = [sum(tag.startswith("node/") for tag in row) for row in on_ray.history]
    assert nodes == [2, 2, 2, 1, 1, 1], nodes
    assert kills.fingerprint(on_ray.run_dir)["weights"] == kills.fingerprint(inline.run_dir)["weights"]
    print("all the same")


if __name__ == "__main__":
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        main(cluster)
    finally:
        cluster.shutdown()

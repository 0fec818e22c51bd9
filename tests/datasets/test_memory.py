"""Numbers in a config that could never fit in memory are refused before anything is made."""

import subprocess
import sys
import tracemalloc

import psutil
import pytest

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.algorithms.sgdmf.dataset import generate_ratings
from easyfl_ext.datasets import memory
from easyfl_ext.datasets.partition import Split, partition

#: Each would take a few times the 16 MiB that the quick test allows, so a check that is missing harms no machine.
TOO_LARGE = [
    ({"data.dataset": "rooms"}, "data.num_of_clients", 8),
    ({"data.dataset": "rooms", "data.num_of_clients": 1}, "data.samples_per_client", 600),
    ({"data.dataset": "rooms", "data.num_of_clients": 1}, "data.image_size", 80),
    ({"data.dataset": "multi_fashion"}, "data.num_of_clients", 64),
    ({"data.dataset": "multi_fashion"}, "data.samples_per_client", 2000),
    ({"algorithm": "sgdmf"}, "data.num_of_clients", 100_000),
    ({"algorithm": "sgdmf"}, "sgdmf.item_ids", "1..100000"),
    ({}, "data.samples_per_client", 500_000),
    ({}, "data.image_size", 200),
    ({"data.num_of_clients": 100_000}, "server.clients_per_round", 100_000),
    ({"data.num_of_clients": 100_000, "algorithm": "fedrep"}, "server.test_all", True),
]


@pytest.fixture
def little_memory(monkeypatch, tmp_path):
    limits = [tmp_path / "absent", tmp_path / "unlimited", tmp_path / "limited"]
    limits[1].write_text("max\n")
    limits[2].write_text(f"{16 * 2**20}\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", limits)
    monkeypatch.setattr("easyfl_ext.coordinator.checks.announce", lambda _: pytest.fail("It was not refused."))


@pytest.mark.parametrize(("settings", "key", "value"), TOO_LARGE, ids=str)
def test_what_exceeds_a_containers_limit_is_refused_by_its_key(settings, key, value, little_memory):
    with pytest.raises(ConfigError, match="there are 16 MiB") as caught:
        easyfl_ext.run({**settings, key: value})
    assert key in str(caught.value)


def test_empty_clients_and_generated_ratings_count_too(little_memory):
    with pytest.raises(ConfigError, match="num_of_clients"):
        partition(Split("iid", 100_000, min_size=0), 50, None, 0)
    with pytest.raises(ConfigError, match="1,000,000 ratings"):
        generate_ratings(2000, 2000, 1_000_000)


def test_the_estimate_for_ratings_is_near_what_they_take(monkeypatch):
    estimates = []
    monkeypatch.setattr("easyfl_ext.algorithms.sgdmf.dataset.check_fits", lambda size, *_: estimates.append(size))
    tracemalloc.start()
    try:
        generate_ratings(1000, 1000, 200_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / 2 < estimates[0] < 2 * peak


def test_more_samples_than_can_be_counted_are_refused():
    with pytest.raises(ConfigError, match="num_of_clients"):
        easyfl_ext.run({"data.num_of_clients": 10**18})


HUGE = """
import resource, sys
import psutil, easyfl_ext
from easyfl_ext.datasets.memory import allowed_memory
limit = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
assert allowed_memory() <= limit
for kind in ({"data.dataset": "rooms"}, {"algorithm": "mas"}, {"algorithm": "sgdmf"}, {"algorithm": "fedrep"}):
    try:
        easyfl_ext.run({**kind, "data.num_of_clients": 10**12})
    except easyfl_ext.ConfigError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs a limit on memory")
def test_a_million_million_clients_are_refused():
    finished = subprocess.run([sys.executable, "-c", HUGE], capture_output=True, text=True, timeout=120)
    assert finished.stdout.count("1,000,000,000,000") == 4, finished.stderr

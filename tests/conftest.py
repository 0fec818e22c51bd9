import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

import easyfl_ext
from easyfl_ext import registry
from tests.text_support import save_transformer

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
torch.set_num_threads(1)
# With so many libraries loaded, a full collection takes half a second.
gc.set_threshold(20_000, 10, 30)
# Ray would lower its workers' priority, and the other tests would starve them.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a matrix that is marked `wide`, the first case is quick and the others are slow."""
    seen = set()
    for item in items:
        if item.get_closest_marker("wide") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def local_trackers(tmp_path_factory):
    """W&B reads its environment once a process, so this holds for every test: none reaches a developer's account."""
    for key in [key for key in os.environ if key.startswith(("MLFLOW_", "WANDB_"))]:
        del os.environ[key]
    home = str(tmp_path_factory.mktemp("wandb"))
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")
    os.environ.update({f"WANDB_{kind}_DIR": home for kind in ("CONFIG", "CACHE", "DATA")})


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """A run syncs some twenty times, against a power cut that no test can make. A closed file still fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and its registrations end with it."""
    monkeypatch.chdir(tmp_path)
    before = [dict(entries.named) for entries in registry.ALL]
    yield
    easyfl_ext.reset()
    if hasattr(wandb := sys.modules.get("wandb"), "teardown"):
        # Its service would outlive the test, and a later test's kills or forks could leave it broken.
        wandb.teardown()
    for entries, named in zip(registry.ALL, before, strict=True):
        entries.named = named


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return save_transformer(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_transformer(tmp_path_factory.mktemp("bert"), "bert")

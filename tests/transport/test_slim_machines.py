"""A machine that lacks a tool, shared memory or file descriptors: a run ends, or says what it lacks."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

from easyfl_ext import ConfigError
from easyfl_ext.transport import pickled, process
from easyfl_ext.transport.pickled import Pickled, SharedFile
from tests.support import REPOSITORY, assert_identical, register_problem, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use /proc, rlimits and mounts")
slow = pytest.mark.slow
TINY = ["model=mlp", "model_args.hidden=[4]", "data.image_size=4", "data.samples_per_client=12", "server.rounds=1"]
ON_WORKERS = [*TINY, "execution.backend=process", "execution.workers=1", "execution.batched=false"]


def command(settings, prelude="", wrapper=()):
    script = f"import sys\n{prelude}\nfrom easyfl_ext.cli import main\nsys.exit(main())"
    words = [*wrapper, sys.executable, "-c", script, "run", *settings]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    finished = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in finished.stderr, finished.stderr
    return finished


def with_dev_shm(options):
    """A wrapper that gives a command a /dev/shm of its own, and lists what it left there."""
    script = f'mount -t tmpfs -o {options} tmpfs /dev/shm || exit; "$@"; code=$?; ls /dev/shm > left; exit $code'
    wrapper = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    return wrapper


def test_a_parcel_that_is_kept_holds_no_descriptor():
    before, kept = psutil.Process().num_fds(), []
    for number in range(20):
        file = SharedFile()
        Pickled.of(torch.tensor([number])).write(file.path)
        kept.append(file.take().open())
    assert psutil.Process().num_fds() <= before
    assert torch.cat(kept).tolist() == list(range(20))


@pytest.fixture
def like_windows(monkeypatch, tmp_path):
    """Shared files have names, in the folder returned, and none can be deleted while it is mapped."""
    folder, unlink = tmp_path / "temporary", Path.unlink
    folder.mkdir()

    def unlink_unless_mapped(path, missing_ok=False):
        family = [psutil.Process(), *psutil.Process().children()]
        if any(str(path) in Path(f"/proc/{member.pid}/maps").read_text() for member in family):
            raise PermissionError(path)
        unlink(path, missing_ok)

    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(Path, "unlink", unlink_unless_mapped)
    monkeypatch.setattr(pickled, "_undeleted", set())
    return folder


def test_a_file_that_was_mapped_when_closed_goes_later(like_windows):
    mapped, taken = SharedFile(), SharedFile()
    for file in (mapped, taken):
        Pickled.of(torch.ones(3)).write(file.path)
    reader = Pickled.read(mapped.path).open()
    mapped.close()
    assert os.path.exists(mapped.path)
    del reader
    kept = taken.take().open()
    assert list(like_windows.iterdir()) == []
    assert kept.tolist() == [1, 1, 1]


@slow
def test_a_run_on_named_files_leaves_none(like_windows):
    register_problem()
    settings = {"server.aggregation_strategy": "median"}
    assert_identical(run({**settings, "execution.backend": "process", "execution.workers": 1}), run(settings))
    assert list(like_windows.glob("easyfl_ext-*")) == []


def test_too_few_descriptors_for_workers_are_named(monkeypatch):
    monkeypatch.setattr(process, "_spare_descriptors", lambda: 10)
    register_problem()
    with pytest.raises(ConfigError, match="ulimit -n"):
        run({"execution.backend": "process"})


@pytest.mark.parametrize("failure", [RuntimeError("unable to allocate shared memory"), OSError(24, "Too many files")])
def test_loader_workers_that_cannot_share_a_batch_give_the_same_run(failure, monkeypatch, caplog):
    def fail(*arguments):
        raise failure

    register_problem()
    expected = run({"server.rounds": 1})
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", fail)
    assert_identical(run({"server.rounds": 1, "client.num_workers": 1}), expected)
    assert caplog.text.count("/dev/shm") == 1


@slow
def test_a_run_on_workers_exits_without_pgrep():
    assert command(ON_WORKERS, "import os; os.environ['PATH'] = os.getcwd()").returncode == 0


@slow
@pytest.mark.parametrize(("limit", "code"), [(40, 0), (20, 2)])
def test_a_median_of_many_clients_under_few_descriptors(limit, code):
    cohort = ["data.num_of_clients=640", "server.clients_per_round=640", "server.aggregation_strategy=median"]
    finished = command([*ON_WORKERS, *cohort], f"from resource import *; setrlimit(RLIMIT_NOFILE, ({limit}, {limit}))")
    assert (finished.returncode, "ulimit -n" in finished.stderr) == (code, bool(code))


@slow
def test_batches_larger_than_dev_shm_arrive():
    large = ["data.image_size=128", "data.samples_per_client=64", "data.num_of_clients=2", "client.num_workers=2"]
    finished = command([*TINY, *large, "execution.backend=inline"], wrapper=with_dev_shm("size=1m"))
    assert (finished.returncode, Path("left").read_text()) == (0, "")
    assert "--shm-size" in finished.stderr


@slow
def test_workers_without_a_dev_shm_say_so():
    finished = command(ON_WORKERS, wrapper=with_dev_shm("ro"))
    assert (finished.returncode, "/dev/shm" in finished.stderr) == (2, True)

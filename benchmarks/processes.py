"""Running a command away from the network, and watching its memory."""

import functools
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

_NAMESPACE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def can_isolate() -> bool:
    return bool(shutil.which("unshare")) and subprocess.run([*_NAMESPACE, "true"], capture_output=True).returncode == 0


def on_loopback(command: Sequence[str]) -> list[str]:
    """The command in a network namespace with loopback alone, where one can be made: Ray probes outside addresses."""
    return [*_NAMESPACE, *command] if can_isolate() else list(command)


class Watched(NamedTuple):
    """A finished command. `total_mb` counts shared pages once (PSS); `largest_mb` is one process's resident size."""

    output: str
    started: float
    total_mb: float
    largest_mb: float


def watch(command: Sequence[str], env: Mapping[str, str] | None = None, every: float = 0.5) -> Watched:
    """Run a command, and sample the peak memory of it and its descendants."""
    total = largest = 0
    with tempfile.TemporaryFile("w+") as output:
        started = time.time()
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
                total = max(total, sum(getattr(size, "pss", size.uss) for size in sizes))
                largest = max(largest, *(size.rss for size in sizes))
            time.sleep(every)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {process.returncode}:\n{text[-3000:]}")
    return Watched(text, started, total / 2**20, largest / 2**20)

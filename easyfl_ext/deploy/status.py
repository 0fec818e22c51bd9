"""What a running party knows of its federation. It keeps that in its kit, for `deploy status` to read."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta

import filelock

from easyfl_ext.deploy.kits import Kit
from easyfl_ext.deploy.protocol import printable
from easyfl_ext.errors import ConfigError
from easyfl_ext.messages import MessageError, parsed
from easyfl_ext.storage.files import PARTIAL_SUFFIX, writing

#: How often a change is looked for. A thread does that, so a round never waits for the disk.
EVERY_SECONDS = 0.5
#: A party holds the lock while it runs. The system frees it after a kill, which a file could not tell of.
_FILE, _LOCK = "status.json", ".status.lock"


@dataclass
class Status:
    connected: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    activity: str = ""
    #: The sites whose answers the server waits for, and when the activity began, by the server's clock.
    waiting: list[str] = field(default_factory=list)
    since: float = 0.0
    #: Why a site is not connected. It then knows nothing else.
    trouble: str = ""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Status":
        try:
            return parsed(cls, json.loads(text))
        except (ValueError, RecursionError):
            raise MessageError("it is not a status") from None


@contextmanager
def keep_status(kit: Kit, read: Callable[[], Status]) -> Iterator[None]:
    """Keep the kit's status file up to date within the block. A file that cannot be written stops no run."""
    path, is_over = kit.path / _FILE, threading.Event()
    partial = path.with_name(_FILE + PARTIAL_SUFFIX)

    def write(status: Status) -> Status | None:
        with suppress(OSError):
            partial.write_bytes(status.encode())
            os.replace(partial, path)
            return status
        return None

    def keep(written: Status | None) -> None:
        while not is_over.wait(EVERY_SECONDS):
            if (status := read()) != written:
                written = write(status)

    # First of all, so that what a killed process has left is never read as this one's.
    keeper = threading.Thread(target=keep, args=[write(read())], name="status", daemon=True)
    with writing(kit.path):
        lock = filelock.FileLock(kit.path / _LOCK).acquire(timeout=10 * EVERY_SECONDS)
    with lock:
        keeper.start()
        try:
            yield
        finally:
            is_over.set()
            keeper.join()


def status_text(kit: Kit) -> str:
    """Whether the kit's party runs, who is connected, what the federation is doing, and whom it waits for."""
    if not kit.settings.is_file():
        raise ConfigError(f"{kit.path} is not a kit. Give one of the folders that easyfl-ext deploy init has made.")
    # Another reader holds the lock for an instant at most.
    with writing(kit.path), suppress(filelock.Timeout), filelock.FileLock(kit.path / _LOCK, timeout=0.1):
        return f"No process is running from the kit {kit.path}."
    lines = [f"The process of '{kit.name}' is running."]
    try:
        status = Status.decode((kit.path / _FILE).read_bytes())
    except (OSError, MessageError):
        return f"{lines[0]}\nIt could not write {kit.path / _FILE}, so no more is known."
    if status.trouble:
        return f"{lines[0]}\n{printable(status.trouble)}"
    facts = {"Connected": _listed(status.connected) or "no site", "Not connected": _listed(status.absent)}
    facts["Activity"] = printable(status.activity) or "starting, or in a round whose sites are drawn in secret"
    if status.activity:
        facts["Waiting for"] = f"{_listed(status.waiting)}, {_since(status.since)}" if status.waiting else "no answer"
    return "\n".join([*lines, *(f"{label + ':':<15}{text}" for label, text in facts.items() if text)])


def _listed(sites: list[str]) -> str:
    """A site has the names from the server, and so takes them for no more than text."""
    return ", ".join(map(printable, sites))


def _since(moment: float) -> str:
    moment = min(max(0.0, moment), now := time.time())
    return f"since {datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S} ({timedelta(seconds=round(now - moment))} ago)"

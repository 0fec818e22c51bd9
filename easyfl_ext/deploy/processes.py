"""The sites of `deploy local`: a process each, which ends with this one however that ends."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from easyfl_ext.coordinator import runs
from easyfl_ext.deploy.kits import AUTHORITY, SERVER, Kit, Plan, make_kits
from easyfl_ext.deploy.network.server_end import ServerEnd
from easyfl_ext.errors import ConfigError, TrainingError
from easyfl_ext.storage.files import PRIVATE, write_atomically, writing
from easyfl_ext.types import Tree

END_WITH_PARENT = "--end-with-parent"
LAST_LINES = 12


@contextmanager
def local_link(place: Path, sites: Mapping[str, Tree], trust: bool) -> Iterator[ServerEnd]:
    """A link on a free port of loopback to a running site for each config. Their kits lie in `place`.

    No state depends on a key, so each start has new ones, which end with it.
    """
    plan = Plan("127.0.0.1", 0, sites=list(sites))
    _erase_keys(place, plan)
    with ExitStack() as cleanup:
        cleanup.callback(_erase_keys, place, plan)
        link = cleanup.enter_context(ServerEnd(make_kits(plan, place)[SERVER]))
        kits = make_kits(replace(plan, port=link.port), place)
        started = [cleanup.enter_context(SiteProcess(kits[name], conf, trust)) for name, conf in sites.items()]

        def check_sites() -> None:
            for site in started:
                site.raise_if_failed()

        link.while_waiting = check_sites
        yield link


def _erase_keys(place: Path, plan: Plan) -> None:
    for folder in (place / AUTHORITY, *(Kit(place / name).certificates for name in (SERVER, *plan.sites))):
        if folder.exists():
            with writing(folder):
                shutil.rmtree(folder)


def end_with_parent() -> None:
    """The parent holds the other end of standard input, which the system closes even after a SIGKILL."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait, name="parent", daemon=True).start()


class SiteProcess:
    def __init__(self, kit: Kit, conf: Tree, trust: bool) -> None:
        self._name, self._console = kit.name, kit.path / "console.log"
        # It may hold a password or a noise seed, so it lies and goes with the keys.
        config = kit.certificates / "config.yaml"
        write_atomically(config, yaml.safe_dump(conf, sort_keys=False).encode(), mode=PRIVATE)
        flags = [END_WITH_PARENT, *runs.resume_flags, *(["--trust"] if trust else [])]
        words = ["deploy", "site", *flags, str(kit.path), str(config)]
        with writing(self._console), open(self._console, "wb") as console:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "easyfl_ext", *words], stdin=subprocess.PIPE, stdout=console, stderr=console
            )

    def __enter__(self) -> "SiteProcess":
        return self

    def __exit__(self, *error: object) -> None:
        """A site has saved all that it has answered for, so it needs no notice."""
        with self._process:
            self._process.kill()

    def raise_if_failed(self) -> None:
        if not (status := self._process.poll()):
            return
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        said = self._console.read_text(errors="replace").splitlines()[-LAST_LINES:]
        kind = ConfigError if status == 2 else TrainingError
        raise kind("\n  ".join([f"The process of site {self._name} {how}.", *said]))

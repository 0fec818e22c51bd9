"""Runs a server, a site, or all of them on this machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from easyfl_ext.config.resolve import as_tree, read_layers, resolve
from easyfl_ext.config.settings import escaped
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import RunResult, resuming
from easyfl_ext.deploy import KIT_NOTE, server
from easyfl_ext.deploy.kits import SERVER, Kit
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.network.server_end import ServerEnd
from easyfl_ext.deploy.network.site_end import SiteEnd
from easyfl_ext.deploy.processes import local_link
from easyfl_ext.deploy.site import Site
from easyfl_ext.errors import ConfigError
from easyfl_ext.storage.files import writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.console import run_logging
from easyfl_ext.types import Tree

#: A server's run has a fixed name unless it is given one, so that the same command finds it again.
DEFAULT_TASK_ID = "run"
LOCAL_KITS = "kits"


def run_server(kit: Kit, conf: Source, *, trust: bool = False) -> RunResult:
    """Start the run, or go on with it. Its folder is in the kit, unless `tracking.log_dir` is set."""
    kit.check(as_server=True)
    given, folder = _place(read_layers({"task_id": DEFAULT_TASK_ID}, conf), kit.runs)
    with _noted(folder, kit, is_local=False), ServerEnd(kit) as link:
        return server.serve(given, link, folder.path, trust=trust)


def run_site(kit: Kit, conf: Source, *, serves: bool = False, trust: bool = False) -> None:
    """Answer the server until its run is over. A site that `serves` stays, and each study waits for approval."""
    kit.check(as_server=False)
    level = resolve({"tracking": read_layers(conf).get("tracking")})[0].tracking.log_level
    with kit.locked(), run_logging(level) as log:
        log.open(kit.log)
        approval = "manual" if serves else "auto"
        site = Site(kit.name, conf, kit.runs, identity=kit.identity, approval=approval, trust=trust)
        with SiteEnd(kit, site) as end:
            end.answer_for_ever() if serves else end.answer_until_finished()


def run_local(conf: Source, *, trust: bool = False) -> RunResult:
    """This process is the server, and each client is a site in a process of its own."""
    given, folder = _place(read_layers(conf))
    with folder.as_begun() if folder.config.exists() else nullcontext():
        sites, kits = local_sites(given), folder.path / LOCAL_KITS
    with _noted(folder, Kit(kits / SERVER), is_local=True), local_link(kits, sites, trust) as link:
        return server.serve(given, link, folder.path, trust=trust)


def resume(run_dir: str | os.PathLike[str], overrides: Source = None, *, trust: bool = False) -> RunResult:
    """Go on with a deployed run, on the link that it had."""
    folder = RunFolder.existing(run_dir, trust)
    note = folder.read_json(folder.path / KIT_NOTE)
    kit = Kit(folder.path / LOCAL_KITS / SERVER if note["is_local"] else (folder.path / note["kit"]).resolve())
    if not kit.settings.exists():
        raise ConfigError(
            f"The kit that served {folder.path} is no longer at {kit.path}. "
            "Put it back, or repeat the run's easyfl-ext deploy command with the kit's new place."
        )
    with kit.locked(), ExitStack() as cleanup:
        if note["is_local"]:
            with folder.as_begun():
                sites = local_sites(as_tree(resuming.stored_config(folder, overrides)[1]))
            link = cleanup.enter_context(local_link(kit.path.parent, sites, trust))
        else:
            kit.check(as_server=True)
            link = cleanup.enter_context(ServerEnd(kit))
        return server.resume(folder.path, link, overrides, trust=trust)


def _place(given: Tree, log_dir: Path | None = None) -> tuple[Tree, RunFolder]:
    """Refuse what cannot be deployed, and name the run's folder, which only a deployed run may be using."""
    server.check(given)
    conf = resolve({"tracking.log_dir": escaped(str(log_dir))} if log_dir else None, given)[0]
    folder = RunFolder(Path(conf.tracking.log_dir) / conf.task_id)
    if not conf.task_id or not (folder.path / KIT_NOTE).exists():
        folder = RunFolder.reserve(conf)
    return given | {"task_id": conf.task_id}, folder


@contextmanager
def _noted(folder: RunFolder, kit: Kit, is_local: bool) -> Iterator[None]:
    """Hold the server's kit, and note it in the run's folder. A run that never starts leaves nothing there."""
    note = folder.path / KIT_NOTE
    if folder.config.exists() and folder.read_json(note)["is_local"] != is_local:
        raise ConfigError(
            f"{folder.path} holds a run of deploy {'server' if is_local else 'local'}. "
            f"Choose another task_id, or continue it: easyfl-ext resume {folder.path}"
        )
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    # For a local run the kit lies in the folder, so the note comes first: it marks the folder as ours.
    folder.write_json(note, {"kit": os.path.relpath(kit.path.resolve(), folder.path.resolve()), "is_local": is_local})
    with kit.locked():
        try:
            yield
        finally:
            if not folder.config.exists():
                shutil.rmtree(folder.path / LOCAL_KITS, ignore_errors=True)
                with suppress(OSError):
                    note.unlink()
                    folder.path.rmdir()

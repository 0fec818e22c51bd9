"""A run as an ordinary job of an NVIDIA FLARE installation, whose tasks carry our requests and answers as bytes.

The job holds the study's config, and names the two classes here. All else comes from each party's own file.
"""

import importlib
import json
import logging
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from easyfl_ext.config.resolve import read_layers, resolve
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import Source
from easyfl_ext.deploy import server
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.kits import SERVER, Kit
from easyfl_ext.deploy.parties import DEFAULT_TASK_ID
from easyfl_ext.deploy.protocol import SiteAnswer, pack
from easyfl_ext.deploy.site import Site
from easyfl_ext.deploy.site_config import read_section
from easyfl_ext.errors import ConfigError, TrainingError, import_extra
from easyfl_ext.storage.files import write_atomically, writing
from easyfl_ext.storage.vetting import refuse_resolvers
from easyfl_ext.tracking.console import run_logging, withholding
from easyfl_ext.types import Tree
from easyfl_ext.version import __version__

import_extra("nvflare", "flare")

from nvflare.apis.controller_spec import ClientTask, Task  # noqa: E402
from nvflare.apis.executor import Executor  # noqa: E402
from nvflare.apis.fl_context import FLContext  # noqa: E402
from nvflare.apis.impl.controller import Controller  # noqa: E402
from nvflare.apis.shareable import Shareable  # noqa: E402
from nvflare.apis.signal import Signal  # noqa: E402

CONTROLLER, EXECUTOR = f"{__name__}.StudyController", f"{__name__}.SiteExecutor"
#: The task's name, and the key of its bytes. It is also the folder of the parties' files in a workspace's `local`.
NAME = "easyfl_ext"
#: A file of its own, as FLARE would fill in the braces of an argument, and take a section with a `name` for a class.
STUDY = "config/study.yaml"
#: Seconds between a site's calls for a task, and between the server's looks at its tasks.
FETCH_INTERVAL, CHECK_INTERVAL = 0.2, 0.02
#: Whoever submits a job does not choose where the server writes, or whom it calls.
SERVERS_KEYS = ("tracking.log_dir", "tracking.sinks", "tracking.sink_args")
NEEDS = f"""\
Each party needs easyfl_ext[flare] {__version__} in FLARE's environment, and two things in its workspace:

  In class_allow_list of local/resources.json
    at the server:  "{CONTROLLER}"
    at a site:      "{EXECUTOR}"
  A file of its own, with flare.folder for its runs
    at the server:  local/{NAME}/{SERVER}.yaml
    at a site:      local/{NAME}/<its name>.yaml, which is also the site's config"""
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


@dataclass
class PartyOptions:
    """The section `flare` of a party's file. docs/guides/flare.md says what its keys mean."""

    folder: str = ""
    members: list[str] = field(default_factory=list)
    kit: str = ""
    imports: list[str] = field(default_factory=list)
    trust: bool = False


def write_job(conf: Source, sites: Sequence[str], folder: Path) -> None:
    """Write the job into a new folder, or over an earlier job there."""
    study = _checked(read_layers(conf))
    server.check(study)
    if len(set(sites)) < len(sites) or SERVER in sites or not all(map(_PLAIN_NAME.fullmatch, sites)):
        raise ConfigError(
            f"--sites must name each of FLARE's clients once, as in north,south, not '{','.join(sites)}'."
        )
    if (least := resolve(study)[0].server.min_sites) and least > len(sites):
        raise ConfigError(f"server.min_sites is {least}, but there are {len(sites)} sites.")
    files: Tree = {
        "meta.json": {
            "name": study["task_id"],
            "deploy_map": {"server": [SERVER], "site": list(sites)},
            "min_clients": least or len(sites),
            "mandatory_clients": [] if least else list(sites),
        },
        "server/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": FETCH_INTERVAL},
            "workflows": [{"id": NAME, "path": CONTROLLER, "args": {"sites": list(sites)}}],
        },
        "site/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": [NAME], "executor": {"path": EXECUTOR}}],
        },
    }
    texts = {folder / name: f"{json.dumps(content, indent=2)}\n" for name, content in files.items()}
    texts[folder / "server" / STUDY] = yaml.safe_dump(study, sort_keys=False)
    if other := next((path for path in folder.rglob("*") if path.is_file() and path not in texts), None):
        raise ConfigError(f"{other} would travel with the job. Give --out a new folder.")
    for path, text in texts.items():
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())


class StudyController(Controller):
    """The server of a run, and its `Link`. A job whose `task_id` has a run folder goes on with that run."""

    def __init__(self, sites: list[str]) -> None:
        super().__init__(task_check_period=CHECK_INTERVAL)
        self.sites, self.activity = sites, ""

    def start_controller(self, fl_ctx: FLContext) -> None: ...

    def stop_controller(self, fl_ctx: FLContext) -> None: ...

    def process_result_of_unknown_task(self, *late: object, **named: object) -> None: ...

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        self._context, self._abort = fl_ctx, abort_signal
        options, stated = _read_party(fl_ctx, SERVER)
        study = _checked(read_layers(Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id()), STUDY)))
        with suppress(KeyboardInterrupt):
            server.serve(read_layers(study, stated), self, Path(options.folder, study["task_id"]), trust=options.trust)

    def ask(self, requests: Mapping[str, bytes], timeout: float | None, largest: int) -> dict[str, bytes]:
        answers: dict[str, bytes] = {}

        def take(client_task: ClientTask, fl_ctx: FLContext) -> None:
            answers[client_task.client.name] = _answer_in(client_task.result)

        deadline = math.inf if timeout is None else time.monotonic() + timeout
        present = {client.name for client in self._context.get_engine().get_clients()}
        tasks = {
            site: Task(NAME, Shareable({NAME: request}), result_received_cb=take)
            for site, request in requests.items()
            if site in present and not self.get_client_disconnect_time(site)
        }
        for site, task in tasks.items():
            self.send(task, self._context, [site])
        while not self._abort.triggered and time.monotonic() < deadline:
            if all(task.completion_status is not None for task in tasks.values()):
                break
            time.sleep(CHECK_INTERVAL)
        self.cancel_all_tasks()
        if self._abort.triggered:
            raise KeyboardInterrupt
        if timeout is None and (gone := [site for site in requests if site not in answers]):
            # FLARE lets no client back into a job, so there is nothing to wait for.
            raise TrainingError(f"Site '{gone[0]}' is not in the job. Once it is running, submit the job again.")
        return {site: answer for site, answer in answers.copy().items() if len(answer) <= largest}


class SiteExecutor(Executor):
    """A site. It takes no arguments, so a job cannot choose its config, its data or its folder."""

    def __init__(self) -> None:
        super().__init__()
        self._site: Site | None = None

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        if self._site is None:
            name = fl_ctx.get_identity_name()
            options, conf = _read_party(fl_ctx, name)
            self._level = resolve({"tracking": conf.get("tracking")})[0].tracking.log_level
            self._log, identity = Path(options.folder, "site.log"), _identity(fl_ctx, options)
            self._site = Site(name, conf, Path(options.folder), identity=identity, trust=options.trust)
        # FLARE streams a client's logs to the server, and an error may quote a patient's row.
        with withholding(_is_flares), run_logging(self._level) as log:
            log.addFilter(lambda record: not _is_flares(record))
            log.open(self._log)
            return Shareable({NAME: self._site.handle(bytes(shareable[NAME]))})


def _checked(study: Tree) -> Tree:
    """A job's config, with its `task_id`."""
    name = str(study.get("task_id") or DEFAULT_TASK_ID)
    if not _PLAIN_NAME.fullmatch(name):
        raise ConfigError(f"task_id names the job and its run folder. Use letters, digits, - and _, not '{name}'.")
    if keys := [key for key in flatten(study) if key.startswith(SERVERS_KEYS)]:
        raise ConfigError(f"A job cannot set {keys[0]}. Leave that to the server's local/{NAME}/{SERVER}.yaml.")
    try:
        refuse_resolvers(study, Path(STUDY))
    except ConfigError:
        raise ConfigError("A job cannot call a resolver, such as ${oc.env:...}. Write out the value.") from None
    return study | {"task_id": name}


def _read_party(fl_ctx: FLContext, name: str) -> tuple[PartyOptions, Tree]:
    """The party's options and its config, once its own classes are registered."""
    workspace = fl_ctx.get_workspace()
    # Named after the party, as FLARE's simulator gives all the same `local`.
    file, root = Path(workspace.get_site_config_dir(), NAME, f"{name}.yaml"), Path(workspace.get_root_dir()).resolve()
    conf = read_layers(file)
    try:
        options = read_section("flare", PartyOptions, conf.pop("flare", {}))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    if not Path(options.folder).is_absolute() or Path(options.folder).resolve().is_relative_to(root):
        raise ConfigError(
            f"{file}: set flare.folder to an absolute path outside FLARE's workspace, "
            "whose files FLARE's admins can read and its simulator erases."
        )
    sys.path.append(workspace.get_site_custom_dir())
    for module in options.imports:
        importlib.import_module(module)
    return options, conf


def _identity(fl_ctx: FLContext, options: PartyOptions) -> Identity | None:
    if options.kit:
        (kit := Kit(options.kit)).check(as_server=False)
        return replace(kit.identity, members=tuple(options.members) or kit.identity.members)
    startup = Path(fl_ctx.get_workspace().get_startup_kit_dir())
    key, certificate, root = (startup / name for name in ("client.key", "client.crt", "rootCA.pem"))
    if key.exists() and not options.members:
        # FLARE's root also signs its server and its admins, who must not pass for sites.
        raise ConfigError("flare.members is missing in the site's config. List the sites of the federation there.")
    return Identity(key, certificate, root, tuple(options.members)) if key.exists() else None


def _answer_in(result: Shareable) -> bytes:
    if isinstance(answer := result.get(NAME), bytes | bytearray | memoryview):
        return bytes(answer)
    return pack(SiteAnswer("failed", f"FLARE reports {result.get_return_code()}. The site's FLARE log says why"))


def _is_flares(record: logging.LogRecord) -> bool:
    return record.name.startswith("nvflare")

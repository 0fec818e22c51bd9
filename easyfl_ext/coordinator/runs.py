"""Starts, resumes and opens runs."""

import logging
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.comparison import filled_in
from easyfl_ext.config.resolve import as_tree, read_layers, resolve
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.checks import prepare
from easyfl_ext.coordinator.loop import RoundLoop, budgets
from easyfl_ext.coordinator.origin import origin_record
from easyfl_ext.coordinator.outputs import Outputs
from easyfl_ext.coordinator.result import RunResult
from easyfl_ext.coordinator.sample_answers import record_answers
from easyfl_ext.coordinator.session import Session
from easyfl_ext.easyfl import initial
from easyfl_ext.errors import ConfigError, DataError, StorageError
from easyfl_ext.planning.building import outline_of
from easyfl_ext.planning.own_code import note_resume, watching_code
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import SERVER_KEY, SITE_KEY
from easyfl_ext.privacy.gate import KEY, Gate
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.checkpoints import Checkpoint, CheckpointShelf
from easyfl_ext.storage.files import PRIVATE, keep_private, require_held, to_json, write_atomically, writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.vetting import addresses, refuse_addresses
from easyfl_ext.tracking.console import RunLog, details, run_logging, withholding
from easyfl_ext.tracking.trackers import make_trackers
from easyfl_ext.training.numerics import repeatable, resolve_device
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: What the command line was given beside the config, for the resume command that a stopped run prints.
resume_flags: list[str] = []
#: Begins to write a run's log, once it has its folder.
OpenLog = Callable[[RunFolder], None]


def init(conf: Source = None, init_all: bool = True) -> None:
    """Check a config and keep it for `run()`, as in EasyFL.

    Args:
        conf: As for `run`.
        init_all: EasyFL's, and without effect.
    """
    resolve(conf)
    initial.start_from(read_layers(conf))


def reset() -> None:
    """Forget the unnamed registrations and the config given to `init`. Named registrations stay."""
    initial.start_from()
    for entries in registry.ALL:
        entries.unnamed = None


def run(conf: Source = None) -> RunResult:
    """Train under a config.

    Args:
        conf: A dict, a `DictConfig` or a YAML file's path. Without one, that given to `init`.
    """
    resolved, warnings = _resolved(conf)
    with logged(resolved, warnings) as log, watching_code(resolved):
        folder = RunFolder.reserve(resolved)
        return RunResult(folder, begin(resolved, folder, prepare, log))


def check(conf: Source = None) -> str:
    """The plan of a run in words, without training or writing anything. A `ConfigError` lists every conflict.

    Args:
        conf: As for `run`.
    """
    resolved, warnings = _resolved(conf)
    with logged(resolved, warnings), watching_code(resolved):
        make_trackers(as_tree(resolved.tracking))
        return outline_of(prepare(resolved, is_thorough=True))


def _resolved(conf: Source) -> tuple[DictConfig, list[str]]:
    if conf is None:
        initial.adopt_changed_model()
    return resolve(*(initial.layers if conf is None else [conf]))


def begin(conf: DictConfig, folder: RunFolder, preparing: Callable[[DictConfig], RunPlan], log: OpenLog) -> Session:
    """Carry out a new run in a folder that has been reserved for it."""
    asked = flatten(as_tree(conf))
    make_trackers(as_tree(conf.tracking))
    plan = preparing(conf)
    origin = origin_record(plan)
    with numerics(conf):
        session = Session(plan, folder, None)
        with folder.locked():
            folder.refuse_if_used()
            _write_record(plan, folder, {"filled_in": filled_in(asked, flatten(as_tree(conf)))} | origin)
            return _carry_out(session, None, log, is_resumed=False)


def _write_record(plan: RunPlan, folder: RunFolder, notes: Tree) -> None:
    """What a new run notes of its data, its classes and, last, its config."""
    gate, manifest = Gate.of(plan.conf), plan.manifest() | notes
    folder.clear_leftovers()
    if not gate.is_closed:
        write_atomically(folder.outline, to_json(plan.outline()).encode())
    if plan.partition is not None:
        file = folder.private(folder.partition) if gate.is_closed else folder.partition
        with writing(file):
            plan.partition.save(file)
        if gate.is_closed:
            keep_private(file)
    folder.write_config(plan.conf, (manifest, gate.manifest(manifest)))


def resume(run_dir: str | os.PathLike[str], overrides: Source = None, *, trust: bool = False) -> RunResult:
    """Go on with a run from its newest checkpoint, to the result that it would have had unbroken.

    A finished run is returned as it is, unless `overrides` give it more rounds or other budgets. If it has lost its
    model file, that is restored.

    Args:
        run_dir: The run's folder.
        overrides: Keys to change, such as `server.rounds`.
        trust: Lets its saved objects call functions that your program does not name.
    """
    folder = RunFolder.existing(run_dir, trust)
    session = go_on(folder, overrides, _prepare_to_train)
    return RunResult(folder, session) if session else open_run(run_dir, trust=trust)


def go_on(
    folder: RunFolder, overrides: Source, preparing: Callable[[RunFolder, DictConfig], RunPlan]
) -> Session | None:
    """Carry out the rest of a stored run. None if it has no rest."""
    summary = folder.read_summary()
    if summary["status"] == "finished":
        resuming.mend_finished(folder)
        if not overrides and not folder.config_was_touched():
            return None
    before, conf, warnings = resuming.stored_config(folder, overrides)
    if summary["status"] == "finished" and budgets(conf) == budgets(before):
        return None
    if not folder.is_trusted:
        refuse_addresses(as_tree(conf), read_layers(overrides), folder.config)
    with logged(conf, warnings) as log, folder.locked(), folder.as_begun(), watching_code(conf):
        plan = preparing(folder, conf)
        plan.server_class.check_resume(before, conf)
        Gate.of(conf).check_resume(Gate.of(before))
        for feature in plan.features:
            feature.check_resume(before)
        checkpoint = resuming.checkpoint_to_resume(folder, conf)
        if checkpoint is None:
            plan.start()
        logger.info("Resuming from round %d.", checkpoint.rounds if checkpoint else 0)
        with numerics(conf):
            session = Session(plan, folder, checkpoint)
            if checkpoint is not None:
                stop = checkpoint.facts.get("stop", as_tree(before.stop))
                resuming.restart_patience(session.scoreboard, stop, as_tree(conf.stop))
            note_resume(folder, plan, checkpoint.rounds if checkpoint else 0)
            return _carry_out(session, checkpoint, log, is_resumed=True)


def open_run(run_dir: str | os.PathLike[str], *, trust: bool = False) -> RunResult:
    """The result of a stored run. Nothing is written, and the data is loaded only for `client_model`.

    Args:
        run_dir: The run's folder.
        trust: As for `resume`.
    """
    folder = RunFolder.existing(run_dir, trust)
    return RunResult(folder, lambda: open_session(folder))


def open_session(folder: RunFolder, overrides: Source = None) -> Session:
    """A stored run as of its newest checkpoint, in this process alone and not to be trained."""
    plan, checkpoint = open_plan(folder, overrides), CheckpointShelf(folder).final()
    with preserved_streams(), folder.as_begun():
        return Session(plan, folder, checkpoint)


def open_plan(folder: RunFolder, overrides: Source = None) -> RunPlan:
    """A stored run's data, tasks and initial model, on whatever device is here."""
    if SERVER_KEY in folder.read_json(folder.manifest):
        raise DataError(
            f"{folder.path} is a deployed server's run, whose data and personal models are at its sites. "
            "Use a site's own run folder there."
        )
    conf = resuming.stored_config(folder, overrides)[1]
    conf.execution.backend, conf.execution.address, conf.server.turn_timeout = "inline", "", None
    try:
        resolve_device(conf.device)
    except ConfigError:
        conf.device = "cpu"
    with folder.as_begun(), gated_logging(conf):
        return _prepare_again(folder, conf)


def _prepare_to_train(folder: RunFolder, conf: DictConfig) -> RunPlan:
    manifest = folder.read_json(folder.manifest)
    if SERVER_KEY in manifest:
        raise ConfigError(
            "This run needs its sites. If it is a FLARE job, submit that again. "
            f"Otherwise, with the sites running, go on by: easyfl-ext resume {folder.path}"
        )
    if SITE_KEY in manifest:
        raise ConfigError(
            f"{folder.path} is one site's part of a run. Start the site, and resume the run at its server."
        )
    return _prepare_again(folder, conf)


def _prepare_again(folder: RunFolder, conf: DictConfig) -> RunPlan:
    manifest = folder.read_json(folder.manifest)
    if "data" not in manifest:
        raise StorageError(f"This needs what a private run keeps in {folder.checkpoints}, for its owner alone.")
    resuming.check_registrations(conf, manifest)
    return resuming.as_stored(prepare(conf, folder), lambda again: prepare(again, folder), folder)


def _carry_out(session: Session, checkpoint: Checkpoint | None, log: OpenLog, is_resumed: bool) -> Session:
    """Run the remaining rounds in a locked folder. However they end, no worker or open file is left."""
    folder, shelf = session.folder, CheckpointShelf(session.folder)
    log(folder)
    logger.info("Run folder: %s", folder.path)
    with ExitStack() as cleanup:
        cleanup.enter_context(_terminable())
        outputs = Outputs(session, checkpoint.log_sizes if checkpoint else {})
        cleanup.callback(outputs.journal.close)
        try:
            # In this order, a kill cannot leave a run that is marked finished under a config that it has not met.
            outputs.write_summary("running")
            if is_resumed:
                folder.write_config(session.plan.conf)
            shelf.discard_after(session.scoreboard.rounds, session.states)
            if checkpoint is None:
                record_answers(session, "before")
            with session.running():
                RoundLoop(session, session.start_features(), shelf, outputs).run()
            record_answers(session, "after")
            outputs.finish()
            shelf.release(session.states)
        except BaseException as error:
            _note_stop(outputs, session, error)
            if isinstance(error, Exception) and outputs.gate.is_closed:
                details.error("The run failed.", exc_info=True)
                error.args = (outputs.gate.reason(error),)
                raise error from None
            raise
    return session


def _note_stop(outputs: Outputs, session: Session, error: BaseException) -> None:
    folder, has_failed = session.folder, isinstance(error, Exception)
    # The summary looks at the model, which may be on a card that has failed.
    with suppress(StorageError, RuntimeError):
        reason = str(error) or type(error).__name__
        outputs.write_summary("failed" if has_failed else "interrupted", reason if has_failed else "")
    # The folder that is there now may be another run's.
    require_held(folder.path)
    # All that the folder holds has been written or vetted by this process.
    trust = ["--trust"] * bool(session.plan.has_own_classes or addresses(as_tree(session.plan.conf)))
    command = shlex.join(["easyfl-ext", "resume", *resume_flags, str(folder.path), *trust])
    logger.warning(
        "The run %s. To go on from its last checkpoint: %s", "failed" if has_failed else "was stopped", command
    )


@contextmanager
def logged(conf: DictConfig, warnings: list[str]) -> Iterator[OpenLog]:
    gate = Gate.of(conf)
    with run_logging(conf.tracking.log_level) as log, gated_logging(conf) as whole:

        def open_log(folder: RunFolder) -> None:
            log.open(folder.log)
            if whole is not None:
                whole.open(folder.private(folder.log), PRIVATE)

        if gate.is_closed:
            log.setFormatter(logging.Formatter("%(levelname)s %(message)s"))  # A round's time tells of its cohort.
            logger.info(
                "This run is private, so it shows only what its guarantee covers (see %s). Its whole log, with any "
                "warning about the data, goes to checkpoints/run.log.",
                KEY,
            )
        for warning in warnings:
            logger.warning(warning)
        yield open_log


def gated_logging(conf: DictConfig) -> AbstractContextManager[RunLog | None]:
    """Hold back a private run's lines, in training and in any later work on it. Gives the log that gets them all."""
    gate = Gate.of(conf)
    return withholding(gate.lets_line) if gate.is_closed else nullcontext()


@contextmanager
def numerics(conf: DictConfig) -> Iterator[None]:
    with repeatable(conf.execution.threads, conf.device), preserved_streams():
        yield


@contextmanager
def _terminable() -> Iterator[None]:
    """Let SIGTERM unwind the run as Ctrl-C does, unless the program handles it itself."""
    before = signal.getsignal(signal.SIGTERM)
    # A program's own ray.init() sets a handler too.
    is_handled = before != signal.SIG_DFL and not getattr(before, "__module__", "").startswith("ray.")
    if is_handled or threading.current_thread() is not threading.main_thread():
        yield
        return

    def terminate(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)

"""What a resumed run may change, and what it must find as it was."""

import logging
from collections.abc import Callable
from contextlib import suppress

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.decoding import logged_encoding
from easyfl_ext.config.migration import migrated
from easyfl_ext.config.plugins import load_plugins
from easyfl_ext.config.resolve import as_tree, privacy_unit, resolve
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator.outputs import model_notes
from easyfl_ext.coordinator.result import built_again, stored_spec
from easyfl_ext.coordinator.scoreboard import Scoreboard
from easyfl_ext.errors import ConfigError, DataError, StorageError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning import fingerprint
from easyfl_ext.planning.choices import class_in_use
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.seeding import seeded
from easyfl_ext.storage.checkpoints import Checkpoint, CheckpointShelf
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import without_secrets
from easyfl_ext.storage.vetting import refuse_resolvers
from easyfl_ext.types import Tree
from easyfl_ext.weights import named_tensors
from easyfl_ext.weights.frozen import FrozenWeights

logger = logging.getLogger(__name__)
#: Keys, and whole sections, that do not affect the weights of the rounds still to come.
FREE_KEYS = (
    *("server.rounds", "server.test_every", "server.save_model_every", "server.on_client_error", "server.turn_timeout"),
    *("execution.backend", "execution.workers", "execution.address", "execution.state_memory_mb"),
    *("execution.graphs", "execution.lanes"),
    *("checkpoint.", "stop.", "tracking.log_level", "data.root", "data.encoding", "client.num_workers"),
    *("metrics", "metrics.", "server.save_model_path", "server.min_sites", "server.reply_limit_mb"),
    *("tracking.sinks", "tracking.sink_args.", "privacy.log_raw_figures", "data.real_values"),
)
#: Keys that change rounding alone.
ROUNDING_KEYS = ("device", "execution.threads", "execution.batched", "execution.kernel")


def stored_config(folder: RunFolder, overrides: Source) -> tuple[DictConfig, DictConfig, list[str]]:
    """The run's config as it wrote it, the same with any edits to config.yaml and `overrides`, and warnings to log."""
    written, place = folder.read_config(), {"task_id": escaped(folder.path.name)}
    is_own = not {"client", "server"}.isdisjoint(folder.read_json(folder.manifest)["own_classes"])
    with folder.as_begun():
        before, _ = resolve(migrated(written, is_own), place)
        after, warnings = resolve(migrated(_with_edits(folder, written), is_own), place, overrides)
    old, new = flatten(as_tree(before)), flatten(as_tree(after))
    if "privacy" not in before and not privacy_unit(after):
        # The section has come for log_raw_figures alone.
        new = {key: value for key, value in new.items() if not key.startswith("privacy.")}
    for key in _changed_keys(old, new):
        if key not in ROUNDING_KEYS:
            is_deployed = SERVER_KEY in folder.read_json(folder.manifest)
            how = "give it another task_id" if is_deployed else f"easyfl-ext run {folder.config} {key}={new.get(key)}"
            is_secret = without_secrets(old).get(key) != old.get(key)
            change = "" if is_secret else f" ({old.get(key)!r} to {new.get(key)!r})"
            raise ConfigError(
                f"{key} cannot change on resume{change}: the rounds so far would not belong to the run. "
                f"Start a new one: {how}"
            )
        warnings.append(f"With another {key} the run goes on correctly, but not bit for bit as an unbroken one would.")
    return before, after, warnings


def _with_edits(folder: RunFolder, written: Tree) -> Tree:
    """An edit to config.yaml counts as an override. A file that has lost a part is not believed at all."""
    if not folder.config_was_touched():
        return written
    try:
        found = folder.read_config_file()
    except ConfigError:
        found = {}
    if not folder.is_trusted:
        refuse_resolvers(found, folder.config)
    old, new = flatten(written), flatten(found)
    if lost := [key for key in old if key not in new]:
        logger.warning(
            "%s is damaged: it lacks %s. The run's own copy in %s is used instead.",
            *(folder.config, lost[0], folder.manifest.name),
        )
        return written
    for key in _changed_keys(old, new):
        if key not in (*ROUNDING_KEYS, "tracking.log_dir"):
            raise ConfigError(
                f"{folder.config} has been edited: the run was made with {key}={old.get(key)!r}, and the file says "
                f"{new.get(key)!r}. Undo the edit, or start a new run from the file: easyfl-ext run {folder.config}"
            )
    return found | {"tracking": found["tracking"] | {"log_dir": written["tracking"]["log_dir"]}}


def _changed_keys(old: Tree, new: Tree) -> list[str]:
    """The keys that differ and are not free to."""
    sections = tuple(key for key in FREE_KEYS if key.endswith("."))
    changed = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return [key for key in changed if key not in FREE_KEYS and not key.startswith(sections)]


def checkpoint_to_resume(folder: RunFolder, conf: DictConfig) -> Checkpoint | None:
    """The newest checkpoint that is whole, unless going on from it would throw a finished run's result away."""
    checkpoint, summary = CheckpointShelf(folder).latest(), folder.read_summary()
    done = checkpoint.rounds if checkpoint else 0
    if summary["status"] == "finished":
        if checkpoint is None:
            raise StorageError(
                f"The run has finished, and {folder.checkpoints} holds no checkpoint to go on from. Restore it from "
                f"a copy, or start a new run: easyfl-ext run {folder.config} server.rounds={conf.server.rounds}"
            )
        done = max(done, summary["rounds"])
    if conf.server.rounds is None or conf.server.rounds < done:
        raise ConfigError(f"The run has done {done} rounds, so server.rounds cannot be {conf.server.rounds}.")
    return checkpoint


def restart_patience(board: Scoreboard, before: Tree, after: Tree) -> None:
    """Forget the best value so far, unless `stop` watched the same figure in the same way `before`."""

    def watched(stop: Tree) -> tuple[str, str] | None:
        tag = stop["metric"] or (board.best or {}).get("metric", "")
        return None if stop["target"] is None and stop["patience"] is None else (tag, stop["mode"])

    if watched(before) != watched(after):
        board.watched_best, board.rounds_at_last_gain = None, board.rounds
        if after["patience"] is not None:
            logger.info("stop.patience counts from round %d, as it watches another figure than before.", board.rounds)


def mend_finished(folder: RunFolder) -> None:
    """Do what a kill at the very end left undone, and restore a lost model from the last checkpoint."""
    if folder.has_secret():
        with folder.locked():
            folder.erase_secret()
    with suppress(StorageError):
        folder.read_model()
        return
    try:
        checkpoint = CheckpointShelf(folder).final()
        with folder.locked():
            _write_model(folder, checkpoint)
    except StorageError as error:
        logger.warning("%s is missing or damaged, and cannot be restored. %s", folder.model, error)
    else:
        logger.warning("%s was missing or damaged, and has been restored from the last checkpoint.", folder.model)


def _write_model(folder: RunFolder, checkpoint: Checkpoint) -> None:
    is_pretrained, weights = "pretrained" in folder.read_json(folder.manifest), checkpoint.weights
    if checkpoint.frozen and not is_pretrained:
        # The lost file had the only copy of the initial frozen weights, unless building the model gives them again.
        frozen = FrozenWeights()
        with suppress(ConfigError), seeded(folder.read_config()["seed"], "model"):
            load_plugins()
            frozen.take(named_tensors(built_again(folder).cpu()))
        weights = weights | FrozenStore(folder).weights(checkpoint.frozen, frozen)
    notes = model_notes(folder.read_config(), checkpoint.facts["summary"])
    folder.write_model(weights, notes, checkpoint.frozen, ties_once=is_pretrained)


def check_registrations(conf: DictConfig, manifest: Tree, needs_data: bool = True) -> None:
    """Refuse early where the run used registrations that are not there."""
    for name, entries in ((conf.model, registry.models), (conf.data.dataset, registry.datasets)):
        if entries is registry.datasets and not needs_data:
            continue
        if entries.unnamed is None and (not name or entries.kind in manifest.get("unnamed", ())):
            raise _unregistered(f"a {entries.kind}")
    for entries in (registry.clients, registry.servers):
        cls = class_in_use(entries, conf)
        now, stored = None if is_built_in(cls) else cls.__name__, manifest["own_classes"].get(entries.kind)
        if stored and now != stored:
            raise _unregistered(f"the {entries.kind} {stored}")
        if now != stored:
            raise ConfigError(
                f"The run used a built-in {entries.kind}, not {now}. Resume it without that registration."
            )


def as_stored(plan: RunPlan, prepare: Callable[[DictConfig], RunPlan], folder: RunFolder) -> RunPlan:
    """`plan`, if it is the stored run. It is prepared again where another release guessed another encoding."""
    conf, manifest = plan.conf, folder.read_json(folder.manifest)
    try:
        check_same_run(plan, manifest)
    except DataError:
        if conf.data.encoding or not (encoding := _stored_encoding(folder)):
            raise
        logger.warning("Trying the encoding %s instead, in which the run first read its data.", encoding)
        conf.data.encoding = encoding
        check_same_run(plan := prepare(conf), manifest)
        # Stored, it would set the run apart from its sweep, and apply to the files given to `predict`.
        conf.data.encoding = ""
    return plan


def _stored_encoding(folder: RunFolder) -> str:
    """The code page in which the run guessed and read its file: a table's record has it, and else the log."""
    if isinstance(table := stored_spec(folder).extra.get("table"), dict) and table.get("code_page"):
        return table["code_page"]
    return logged_encoding(folder.log)


def check_same_run(plan: RunPlan, manifest: Tree) -> None:
    now = plan.manifest()
    if difference := fingerprint.difference(manifest["data"], now["data"]):
        raise DataError(
            f"The data is not what the run was started on: {difference}. Restore it, or point data.root at it."
        )
    if fingerprint.differs_in_rounding(manifest["data"], now["data"]):
        logger.warning(
            "The data differs from what the run was started on, by as little as another machine's rounding does. "
            "The run goes on, but not bit for bit as an unbroken one would."
        )
    stored_model = manifest["own_classes"].get("model")
    if stored_model != now["own_classes"].get("model"):
        raise _unregistered(f"the model {stored_model or plan.conf.model}")
    plan.frozen.require(manifest.get("pretrained"))


def _unregistered(what: str) -> ConfigError:
    return ConfigError(
        f"The run used {what} of your own. Register the same again before resuming; "
        "on the command line, add --import FILE.py."
    )

"""What a resumed run may change, and what it must find as it was."""

from typing import Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.resolve import as_tree, resolve
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator.assembly import Assembly, is_same_data
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.storage.run_folder import RunFolder

#: Keys, and whole sections, that do not affect the weights of the rounds still to come.
FREE_KEYS = (
    *("server.rounds", "server.test_every", "server.save_model_every", "server.on_client_error", "server.turn_timeout"),
    *("execution.backend", "execution.workers", "execution.address", "execution.state_memory_mb"),
    *("checkpoint.", "stop.", "tracking.log_level", "data.root", "data.encoding", "client.num_workers"),
)
#: Keys that change rounding alone.
ROUNDING_KEYS = ("device", "execution.threads", "execution.batched")


def stored_config(folder: RunFolder, overrides: Source) -> tuple[DictConfig, DictConfig, list[str]]:
    """The run's config as stored, the same with `overrides`, and the warnings to log."""
    stored = {**folder.read_config(), "task_id": escaped(folder.path.name)}
    before, _ = resolve(stored)
    after, warnings = resolve(stored, overrides)
    old, new = flatten(as_tree(before)), flatten(as_tree(after))
    for key in {**old, **new}:
        if old.get(key) == new.get(key) or key in FREE_KEYS or f"{key.partition('.')[0]}." in FREE_KEYS:
            continue
        if key not in ROUNDING_KEYS:
            raise ConfigError(
                f"{key} cannot change on resume ({old.get(key)!r} to {new.get(key)!r}): the rounds so far would not "
                f"belong to the run. Start a new one: easyfl-ext run {folder.config} {key}={new.get(key)}"
            )
        warnings.append(f"With another {key} the run goes on correctly, but not bit for bit as an unbroken one would.")
    return before, after, warnings


def check_registrations(conf: DictConfig, manifest: dict[str, Any]) -> None:
    """Refuse early where the config's empty names stand for registrations that are not there."""
    for name, entries in ((conf.model, registry.models), (conf.data.dataset, registry.datasets)):
        if not name and entries.unnamed is None:
            raise _unregistered(f"a {entries.kind}")
    for entries in (registry.clients, registry.servers):
        algorithm = registry.find_algorithm(conf.algorithm)
        cls = registry.pick_class(entries, conf[entries.kind].name, getattr(algorithm, entries.kind))
        now, stored = (
            None if cls is None or registry.is_built_in(cls) else cls.__name__,
            manifest["own_classes"].get(entries.kind),
        )
        if stored and now != stored:
            raise _unregistered(f"the {entries.kind} {stored}")
        if now != stored:
            raise ConfigError(
                f"The run used a built-in {entries.kind}, not {now}. Resume it without that registration."
            )


def check_same_run(assembly: Assembly, manifest: dict[str, Any]) -> None:
    now = assembly.manifest()
    if not is_same_data(manifest["data"], now["data"]):
        raise DataError("The data is not what the run was started on. Restore it, or point data.root at it.")
    stored_model = manifest["own_classes"].get("model")
    if stored_model != now["own_classes"].get("model"):
        raise _unregistered(f"the model {stored_model or assembly.conf.model}")


def _unregistered(what: str) -> ConfigError:
    return ConfigError(
        f"The run used {what} of your own. Register the same again before resuming; "
        "on the command line, add --import FILE.py."
    )

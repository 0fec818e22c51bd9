"""Configs by dotted key, in the form in which sweeps and reports compare them."""

from collections.abc import Collection, Mapping
from typing import Any

from easyfl_ext import registry
from easyfl_ext.config.checking import defaults_of
from easyfl_ext.config.resolve import PASSED_ON, full_schema
from easyfl_ext.config.schema import AttackConfig
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import read_source
from easyfl_ext.types import Tree

Flat = Tree
#: Keys, and whole sections, that say where and how a run is carried out, and not what it computes.
INCIDENTAL_KEYS = (
    *("task_id", "tracking.", "checkpoint.", "server.save_model_every", "server.save_model_path", "client.num_workers"),
    *("execution.backend", "execution.workers", "execution.address", "execution.state_memory_mb"),
    *("execution.graphs", "execution.lanes"),
)
#: In the config of a run of an earlier release, the lists of keys that only its own classes read.
OWN_KEY_LISTS = ("own_sections", PASSED_ON)


def filled_in(asked: Mapping[str, object], used: Mapping[str, object]) -> Flat:
    """The keys that a run has set itself, each with the value that it was asked for."""
    return {key: asked.get(key) for key in used if asked.get(key) != used[key]}


def default_settings(algorithm: str) -> Flat:
    """What each key is when only the algorithm is named. The run fills in the model and the data."""
    defaults = flatten(defaults_of(full_schema()))
    if algorithm in registry.algorithms:
        defaults |= flatten(read_source(registry.algorithms[algorithm].defaults))
    return defaults | {"model": "", "data.dataset": ""}


def essential(settings: Mapping[str, object], unread_sections: Collection[str] = ()) -> Flat:
    """Without the incidental keys, and without the sections that the run's classes do not read."""
    if settings.get("attack.type") == "none":
        settings = {
            key: value for key, value in settings.items() if key != "attack.share" or value != AttackConfig.share
        }
    return {
        key: value
        for key, value in settings.items()
        if not key.startswith(INCIDENTAL_KEYS) and key.partition(".")[0] not in (*unread_sections, *OWN_KEY_LISTS)
    }


def sections_of_others(settings: Mapping[str, Any], also: Collection[str] = ()) -> set[str]:
    """The sections of algorithms that a run neither is nor mixes in. Only a user's own class may read them."""
    in_use = {settings["algorithm"], *settings.get("client.mixins", ()), *settings.get("server.mixins", ())}
    return {*also, *(other.name for other in registry.algorithms.named.values() if other.options)} - in_use


def short_names(keys: Collection[str]) -> dict[str, str]:
    """Each key's last part, where that tells it from the others and says enough."""
    leaves = [key.rpartition(".")[2] for key in keys]
    return {
        key: leaf if leaves.count(leaf) == 1 and leaf not in ("name", "type") else key
        for key, leaf in zip(keys, leaves, strict=True)
    }


def as_typed(value: object) -> str:
    """A value as the command line spells it."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

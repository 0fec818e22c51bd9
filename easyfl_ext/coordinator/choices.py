"""Which client, server, model and data a run uses: a name wins over an unnamed registration, then the default."""

import logging
from typing import Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import read_source
from easyfl_ext.coordinator.mixins import clashes, compose
from easyfl_ext.errors import ConfigError
from easyfl_ext.registry import Registry
from easyfl_ext.server.base import BaseServer
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
BASES: dict[str, type] = {"client": BaseClient, "server": BaseServer}
#: Methods of EasyFL's classes that are no stage here, so that a subclass's version would be left out unnoticed.
UNCALLED_METHODS = {
    "client": ("run_train", "run_test", "construct_upload_request", "upload"),
    "server": (
        *("start", "train", "distribution_to_train_locally"),
        *("distribution_to_test", "distribution_to_test_locally", "aggregation_test"),
    ),
}


def choose_classes(conf: DictConfig) -> tuple[type[BaseClient], type[BaseServer]]:
    """The run's two classes, with a warning for whatever of them will not run."""
    for entries in (registry.clients, registry.servers):
        _warn_of_losses(entries, conf)
    return class_in_use(registry.clients, conf), class_in_use(registry.servers, conf)


def class_in_use(entries: Registry[type], conf: DictConfig) -> type:
    """The client or the server, with its mixins."""
    return compose(registry.find_mixins(entries, conf[entries.kind].mixins), _picked(entries, conf), entries.kind)


def stored_server(config: Tree) -> type[BaseServer]:
    """A stored run's server, as far as it is registered here."""
    algorithm, name = registry.algorithms.named.get(config["algorithm"]), config["server"]["name"]
    default = algorithm.server if algorithm else registry.servers.named.get(config["algorithm"])
    own = registry.pick_class(registry.servers, name if name in registry.servers else "", default) or BaseServer
    known = [name for name in config["server"].get("mixins", ()) if name in (*registry.servers, *registry.algorithms)]
    return compose(registry.find_mixins(registry.servers, known), own, "server")


def displacing_classes(conf: DictConfig) -> dict[str, str]:
    """By kind, the named classes that take the place of the algorithm's own without building on it."""
    algorithm = registry.find_algorithm(conf.algorithm)
    return {
        entries.kind: entries[name].__name__
        for entries, own in ((registry.clients, algorithm.client), (registry.servers, algorithm.server))
        if (name := conf[entries.kind].name) and own is not None and not issubclass(entries[name], own)
    }


def _picked(entries: Registry[type], conf: DictConfig) -> type:
    base, default = BASES[entries.kind], getattr(registry.find_algorithm(conf.algorithm), entries.kind)
    chosen = registry.pick_class(entries, conf[entries.kind].name, default) or base
    if not issubclass(chosen, base):
        raise ConfigError(f"The {entries.kind} {chosen.__name__} must subclass easyfl_ext.{base.__name__}.")
    return chosen


def _warn_of_losses(entries: Registry[type], conf: DictConfig) -> None:
    name, algorithm, unnamed = conf[entries.kind].name, conf.algorithm, entries.unnamed
    chosen, default = _picked(entries, conf), getattr(registry.find_algorithm(algorithm), entries.kind)
    if default is not None and not issubclass(chosen, default):
        logger.warning(
            "%s.name is '%s', so %s takes the place of %s, and that half of '%s' does not run. "
            "To keep it, use %s.mixins=[%s] instead, or subclass %s.",
            *(entries.kind, name, chosen.__name__, default.__name__, algorithm, entries.kind, name, default.__name__),
        )
    mixins, composed = registry.find_mixins(entries, conf[entries.kind].mixins), class_in_use(entries, conf)
    for clash in clashes(mixins, composed, BASES[entries.kind]) if mixins else ():
        logger.warning(clash)
    other = "server" if entries.kind == "client" else "client"
    for mixin in conf[entries.kind].mixins:
        half = None if mixin in entries else getattr(registry.algorithms[mixin], other)
        if half is not None and mixin not in conf[other].mixins:
            logger.warning(
                "The %s of '%s' does not run. To have it, add '%s' to %s.mixins.", other, mixin, mixin, other
            )
    if unnamed is not None and unnamed is not chosen and unnamed not in mixins:
        reason = (
            f"{entries.kind}.name is '{name}'"
            if name
            else f"it does not subclass {chosen.__name__}, the {entries.kind} of '{algorithm}'"
        )
        logger.warning("The registered %s %s is passed over: %s.", entries.kind, unnamed.__name__, reason)
    for method in UNCALLED_METHODS[entries.kind]:
        if callable(getattr(composed, method, None)):
            logger.warning(
                "%s.%s is not a stage here, as it is in EasyFL: it runs only if your own code calls it.",
                *(composed.__name__, method),
            )


def choose_named(entries: Registry[Any], key: str, conf: DictConfig, fallback: str) -> tuple[Any, str]:
    """The model or data set for the config's `key`, and its name, which is empty for an unnamed registration."""
    name = conf.model if key == "model" else conf.data.dataset
    if entries.unnamed is not None:
        if name in entries:
            logger.warning("The registered %s is passed over: %s is '%s'.", entries.kind, key, name)
        else:
            if name:
                logger.warning(
                    "No %s is named '%s', so the unnamed one that you registered is used.", entries.kind, name
                )
            return entries.unnamed, ""
    defaults = flatten(read_source(registry.find_algorithm(conf.algorithm).defaults))
    name = name or defaults.get(key) or fallback
    return entries[name], name

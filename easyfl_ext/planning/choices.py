"""Which client, server, model and data a run uses: a name wins over an unnamed registration, then the default."""

import logging
from types import FunctionType
from typing import Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import read_source
from easyfl_ext.easyfl.attributes import uncalled_methods
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning.mixins import clashes, compose
from easyfl_ext.registry import Registry
from easyfl_ext.server.base import BaseServer
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
BASES: dict[str, type] = {"client": BaseClient, "server": BaseServer}
#: The first release's models and data sets. A later built-in does not displace what a program registers without a name.
FIRST_NAMES = (
    *("cnn", "lenet", "lenet_bn", "mf", "mlp", "multitask", "resnet18", "resnet_multitask"),
    *("cifar10", "cifar100", "fashion_mnist", "image_folder", "leaf", "mnist", "multi_fashion", "ratings", "rooms"),
    *("synthetic", "table", "taskonomy"),
)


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
    algorithm, section = config["algorithm"], config.get("server", {})
    name = section.get("name", "")
    is_known = algorithm in registry.algorithms or algorithm in registry.servers
    default = registry.find_algorithm(algorithm).server if is_known else None
    own = registry.pick_class(registry.servers, name if name in registry.servers else "", default) or BaseServer
    known = [name for name in section.get("mixins", ()) if name in (*registry.servers, *registry.algorithms)]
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
    for method, advice in uncalled_methods(composed, BASES[entries.kind]).items():
        logger.warning(
            "%s.%s is not a stage here, as it is in EasyFL: it runs only if your own code calls it. %s",
            *(composed.__name__, method, advice),
        )


def means_unnamed(entries: Registry[Any], name: str) -> bool:
    """Whether a run whose config gives this name uses the unnamed registration. Then the name is only a label."""
    is_taken = name in entries and (name in FIRST_NAMES or not _is_shipped(entries[name]))
    return entries.unnamed is not None and not is_taken


def unnamed_kinds(conf: DictConfig) -> list[str]:
    named = ((registry.models, conf.model), (registry.datasets, conf.data.dataset))
    return [entries.kind for entries, name in named if means_unnamed(entries, name)]


def is_built_in_data(conf: DictConfig) -> bool:
    name = conf.data.dataset
    return is_built_in(registry.datasets.named.get(name)) and not means_unnamed(registry.datasets, name)


def _is_shipped(entry: object) -> bool:
    """A user's data is wrapped in a function of the registry's, and a user's instance may be of a built-in class."""
    return is_built_in(entry) and isinstance(entry, type | FunctionType) and entry.__module__ != registry.__name__


def choose_named(entries: Registry[Any], key: str, conf: DictConfig, fallback: str) -> tuple[Any, str]:
    """The model or data set for the config's `key`, and the name that the config keeps for it."""
    name = conf.model if key == "model" else conf.data.dataset
    if means_unnamed(entries, name):
        if name:
            logger.warning(
                "The %s that you registered without a name is used, and %s='%s' only labels it.",
                entries.kind,
                key,
                name,
            )
        return entries.unnamed, name
    if entries.unnamed is not None:
        logger.warning(
            "The registered %s is passed over: %s is '%s'. To use it, leave that out.", entries.kind, key, name
        )
    defaults = flatten(read_source(registry.find_algorithm(conf.algorithm).defaults))
    name = name or defaults.get(key) or fallback
    return entries[name], name

"""Which client, server, model and data a run uses: a name wins over an unnamed registration, then the default."""

import difflib
import logging
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.client.base import BaseClient
from easyfl_ext.config import effects
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import read_source
from easyfl_ext.easyfl.attributes import uncalled_methods
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, overrides
from easyfl_ext.planning.mixins import clashes, compose, hooks_of
from easyfl_ext.registry import Registry, means_unnamed
from easyfl_ext.server.base import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
BASES: dict[str, type] = {"client": BaseClient, "server": BaseServer}
#: How like a hook's name another must be, from 0 to 1, to be taken for a slip.
_NEAR = 0.9
_RESET = "Call easyfl_ext.reset() to forget it"


def problems(conf: DictConfig) -> Iterator[str]:
    """A sentence for each key, class, model or data set that a run is given and would not use. It needs no data."""
    if predates(3):
        return
    yield from effects.problems(as_tree(conf))
    for entries, key, name in (
        (registry.models, "model", conf.model),
        (registry.datasets, "data.dataset", conf.data.dataset),
    ):
        if entries.unnamed is not None and not means_unnamed(entries, name) and entries[name] is not entries.unnamed:
            yield f"The registered {entries.kind} is passed over, as {key} is '{name}'. {_RESET}, or leave {key} out."
    try:
        classes = {entries.kind: class_in_use(entries, conf) for entries in (registry.clients, registry.servers)}
    except ConfigError as error:
        yield str(error)
        return
    for entries in (registry.clients, registry.servers):
        yield from _lost_halves(entries, conf, classes)
        yield from _passed_over(entries, conf, classes[entries.kind])
        if mixins := registry.find_mixins(entries, conf[entries.kind].mixins):
            yield from clashes(mixins, classes[entries.kind], BASES[entries.kind])


def choose_classes(conf: DictConfig) -> tuple[type[BaseClient], type[BaseServer]]:
    """The run's two classes, with a warning for each of their methods that looks like a hook and is none."""
    client, server = class_in_use(registry.clients, conf), class_in_use(registry.servers, conf)
    for warning in (*_false_hooks(client, BaseClient), *_false_hooks(server, BaseServer)):
        logger.warning(warning)
    return client, server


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


def _lost_halves(entries: Registry[type], conf: DictConfig, classes: dict[str, type]) -> Iterator[str]:
    kind, other = entries.kind, "server" if entries.kind == "client" else "client"
    algorithm = registry.find_algorithm(conf.algorithm)
    name, default = conf[kind].name, getattr(algorithm, kind)
    # Where the half is a loop of its own, another loop may serve the server, as EasyFL's MAS client does.
    has_own_loop = bool(getattr(default, "unused_hooks", None))
    is_rewritten = algorithm.server and has_own_loop and overrides(classes[kind], BaseClient, "train")
    if default is not None and not issubclass(classes[kind], default) and not is_rewritten:
        yield (
            f"{kind}.name is '{name}', so {entries[name].__name__} takes the place of {default.__name__}, and that "
            f"half of '{conf.algorithm}' does not run. Use {kind}.mixins=[{name}], or subclass {default.__name__}."
        )
    for mixin in conf[kind].mixins:
        half = None if mixin in entries else getattr(registry.algorithms[mixin], other)
        # A half that only checks the setup changes no result.
        acts = half is not None and any(not hook.startswith("check_") for hook in hooks_of(half))
        if half is not None and acts and not issubclass(classes[other], half):
            yield f"The {kind} of '{mixin}' would run without its {other}. Add {mixin} to {other}.mixins."


def _passed_over(entries: Registry[type], conf: DictConfig, in_use: type) -> Iterator[str]:
    kind, name, algorithm = entries.kind, conf[entries.kind].name, conf.algorithm
    if (unnamed := entries.unnamed) is not None and not issubclass(in_use, unnamed):
        default = getattr(registry.find_algorithm(algorithm), kind) or BASES[kind]
        reason = f"{kind}.name is '{name}'" if name else f"it does not subclass {default.__name__}"
        yield (
            f"The registered {kind} {unnamed.__name__} is passed over under '{algorithm}', as {reason}. {_RESET}, "
            f"or register it by name and list it in {kind}.mixins."
        )
    if (namesake := entries.named.get(algorithm)) is not None and not name and not issubclass(in_use, namesake):
        yield (
            f"The registered {kind} {namesake.__name__} is passed over, as '{algorithm}' is also an algorithm's name. "
            "Register it under another."
        )


def _false_hooks(cls: type, base: type) -> Iterator[str]:
    """A warning for each method that its author may take for a hook. It may as well be a helper."""
    for method, advice in uncalled_methods(cls, base).items():
        yield (
            f"{cls.__name__}.{method} is not a stage here, as it is in EasyFL: it runs only if your own code calls it. "
            f"{advice}"
        )
    for owner in (owner for owner in cls.__mro__ if owner not in base.__mro__):
        free = [hook for hook in hooks_of(base) if not hook.startswith("_") and hook not in vars(owner)]
        for method in hooks_of(owner):
            is_public = not (method.startswith("_") or hasattr(base, method))
            if is_public and (near := difflib.get_close_matches(method.lower(), free, n=1, cutoff=_NEAR)):
                yield f"{owner.__name__}.{method} is no hook, so the run never calls it. Did you mean {near[0]}?"


def unnamed_kinds(conf: DictConfig) -> list[str]:
    named = ((registry.models, conf.model), (registry.datasets, conf.data.dataset))
    return [entries.kind for entries, name in named if means_unnamed(entries, name)]


def is_built_in_data(conf: DictConfig) -> bool:
    name = conf.data.dataset
    return is_built_in(registry.datasets.named.get(name)) and not means_unnamed(registry.datasets, name)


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
    defaults = flatten(read_source(registry.find_algorithm(conf.algorithm).defaults))
    name = name or defaults.get(key) or fallback
    return entries[name], name

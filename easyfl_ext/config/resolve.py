"""Lays schema defaults, the algorithm's defaults and the user's sources over each other, and checks the result."""

import dataclasses
import logging
from typing import cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from easyfl_ext import registry
from easyfl_ext.config import easyfl_keys
from easyfl_ext.config.checking import Schema, as_texts, check_values, defaults_of, nearest_key, schema_of
from easyfl_ext.config.schema import OPTIONAL_SECTIONS, Config
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source, merge, nest, read_source
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, names_in, words_of
from easyfl_ext.plugins import load_plugins
from easyfl_ext.registry import Algorithm, Registry
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: Clients get every other top-level key. That includes these two, which a user's own class may read.
CORE_KEYS = frozenset(field.name for field in dataclasses.fields(Config)) - {"metrics", "init_from"}
_ONE_CLIENT = (
    "server.clients_per_round=1.0 means one client a round, not all: it is a count and not a share. "
    "Give the number of clients, or write 1."
)


def load_config(file: Source = None, overrides: Source = None) -> DictConfig:
    """The complete, checked config from a YAML file (or a dict) and overrides (`key=value` strings, or a dict).

    `model` and `data.dataset` stay empty unless you name them, so a model or data registered later still applies.
    """
    conf, warnings = resolve(file, overrides)
    if _ONE_CLIENT in warnings:  # A run repeats the others, but it will see a plain 1.
        logger.warning(_ONE_CLIENT)
    return conf


def resolve(*sources: Source) -> tuple[DictConfig, list[str]]:
    """The config that `sources` describe, later ones winning, and the warnings that a run should log."""
    given = read_layers(*sources)
    algorithm = registry.find_algorithm(str(given.get("algorithm") or Config.algorithm))
    delays = easyfl_keys.clock_of_delays(given.get(easyfl_keys.DELAYS))
    layered = merge(_defaults_without_names(algorithm), {"clock": delays} if delays else {}, given)
    classes = [cls for entries in (registry.clients, registry.servers) for cls in _classes(entries, algorithm, layered)]
    has_own_class = not all(map(is_built_in, classes))
    # A user's class may build on any algorithm's, and so read any algorithm's keys.
    in_use = [
        other
        for other in registry.algorithms.named.values()
        if other.name in (*layered, algorithm.name) or other.client in classes or other.server in classes
    ]
    if has_own_class:
        in_use += [other for other in registry.algorithms.named.values() if is_built_in(other.options)]
    words = {word for cls in classes for word in words_of(cls)} if has_own_class else set()
    yielded = [newer.name for newer in registry.giving_way if newer.name in words and _is_unused(newer, classes)]
    in_use = [other for other in in_use if other.name not in yielded]
    schema, unknown = {name: entry for name, entry in full_schema().items() if name not in yielded}, list[str]()
    optional = [name for name in OPTIONAL_SECTIONS if name in layered and not _is_algorithms(name)]
    own = as_texts("own_sections", layered.get("own_sections"))
    if layered.get("own_sections") is None and has_own_class:
        own = [name for name in optional if _is_users_own(name, layered[name], schema[name], words)]
        layered |= {"own_sections": own} if own else {}
    schema = {name: entry for name, entry in schema.items() if name not in own or name not in optional}
    defaults = defaults_of(_schema(in_use) | {name: schema[name] for name in optional if name not in own})
    tree = _interpolate(merge(defaults, layered, {"algorithm": algorithm.name}))

    for key in _users_server_keys(tree["server"], words):
        del schema["server"][key]
    given, tree = tree, check_values(tree, schema, unknown)
    if delays:
        unknown.remove(easyfl_keys.DELAYS)
    warnings = [_judge_unknown(path, schema, algorithm, has_own_class) for path in unknown]
    if delays:
        warnings.append(
            f"EasyFL's {easyfl_keys.DELAYS} stands for clock={delays}. No client sleeps, and total_time is not used: "
            "a turn's time follows from its steps and bytes, and is logged as clock/seconds."
        )
    if tree["server"]["clients_per_round"] == 1 and isinstance(given["server"]["clients_per_round"], float):
        warnings.append(_ONE_CLIENT)
    if algorithm.options is not None:
        _run_own_checks(algorithm.name, algorithm.options, tree[algorithm.name])
    conf = OmegaConf.create(escaped(tree))
    if built_in_section(conf, "privacy") is not None and not privacy_unit(conf):
        warnings.append("This run is not private: the section privacy needs privacy.epsilon and privacy.clip_norm.")
    return conf, warnings


def read_layers(*sources: Source) -> Tree:
    """The keys that `sources` set, with no defaults and no checks."""
    schema = full_schema()
    keys = flatten(schema)
    trees = (_nest_sections(read_source(source, keys), schema) for source in sources)
    return merge(*map(easyfl_keys.translate_gpu, trees))


def full_schema() -> Schema:
    """The core's keys and those of every registered algorithm, so that one file can serve several algorithms."""
    load_plugins()
    optional = {name: schema_of(options) for name, options in OPTIONAL_SECTIONS.items()}
    return optional | _schema(list(registry.algorithms.named.values()))


def built_in_section(conf: DictConfig, name: str) -> DictConfig | None:
    """One of the optional sections, if the run has it, and it is not the user's own."""
    return None if name in (conf.own_sections or ()) or _is_algorithms(name) else conf.get(name)


def privacy_unit(conf: DictConfig) -> str:
    """`client` or `sample`, or nothing for a run without the section `privacy`, or with neither noise nor clipping."""
    options = built_in_section(conf, "privacy")
    is_on = options is not None and any(options[key] for key in ("epsilon", "clip_norm", "clip_quantile"))
    return options.unit if options and is_on else ""


def as_tree(conf: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(conf))


def _nest_sections(tree: Tree, schema: Schema) -> Tree:
    """Expand dotted keys in sections too, as in {"client": {"optimizer.lr": 0.1}}, but not in a value's own dict."""
    return {
        name: _nest_sections(nest(value), schema[name])
        if isinstance(value, dict) and isinstance(schema.get(name), dict)
        else value
        for name, value in tree.items()
    }


def _schema(algorithms: list[Algorithm]) -> Schema:
    schema = schema_of(Config)
    for algorithm in algorithms:
        if algorithm.options is not None:
            if algorithm.name in CORE_KEYS:
                raise ConfigError(f"An algorithm with options cannot be named '{algorithm.name}', a config key.")
            schema[algorithm.name] = schema_of(algorithm.options)
        if algorithm.client_options is not None:
            schema["client"].update(schema_of(algorithm.client_options))
    return schema


def _defaults_without_names(algorithm: Algorithm) -> Tree:
    """An unnamed registration wins over the algorithm's model and data, so the run picks those two."""
    return merge(read_source(algorithm.defaults), {"model": "", "data": {"dataset": ""}})


def _classes(entries: Registry[type], algorithm: Algorithm, tree: Tree) -> list[type]:
    """The mixins and the class behind them, from a config that has not been checked yet."""
    section = tree[entries.kind] if isinstance(tree.get(entries.kind), dict) else {}
    picked = registry.pick_class(entries, str(section.get("name") or ""), getattr(algorithm, entries.kind))
    names = as_texts(f"{entries.kind}.mixins", section.get("mixins"))
    return [*registry.find_mixins(entries, names), *filter(None, [picked])]


def _is_algorithms(section: str) -> bool:
    return section in registry.algorithms and registry.algorithms[section].options is not None


def _is_users_own(section: str, given: object, schema: Schema, words: set[str]) -> bool:
    """Whether a section has keys that ours lacks, or the user's own code names it."""
    builders = [own for own in (*registry.datasets.named.values(), registry.datasets.unnamed) if not is_built_in(own)]
    is_named = section in words
    is_named |= any(section in names_in(builder, with_texts=True) for builder in builders)
    return is_named or not isinstance(given, dict) or not given.keys() <= schema.keys()


def _is_unused(newer: Algorithm, classes: list[type]) -> bool:
    """Whether no class builds on a built-in algorithm, so that a key of its name which they read is their own."""
    halves = tuple(filter(None, (newer.client, newer.server)))
    return registry.algorithms.named.get(newer.name) is newer and not any(issubclass(cls, halves) for cls in classes)


def _users_server_keys(server: object, words: set[str]) -> list[str]:
    """Programs that are older than these keys may have their own of the name, such as a mixing rate."""
    ours = {"mixing": ("none", "nnm"), "client_share": ("none",)}
    return [
        key for key in ours.keys() & words if isinstance(server, dict) and str(server[key]).lower() not in ours[key]
    ]


def _interpolate(tree: Tree) -> Tree:
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True))
    except OmegaConfBaseException as error:
        fix = " To mean the letters ${, write \\${." if isinstance(error, GrammarParseError) else ""
        raise ConfigError(f"{error.full_key} cannot be used: {str(error).splitlines()[0]}{fix}") from None


def _judge_unknown(path: str, schema: Schema, algorithm: Algorithm, has_own_class: bool) -> str:
    """The warning for a key that may pass. Any other is refused."""
    if path in (*easyfl_keys.IGNORED, easyfl_keys.DELAYS):
        return f"EasyFL's key {path} means nothing here and is ignored."
    if path in OPTIONAL_SECTIONS:
        return (
            f"The section {path} is only passed on, as your own code seems to read it: the built-in {path} is NOT "
            "applied. To apply it, set own_sections=[]."
        )
    nearest = nearest_key(path, flatten(schema))
    # Whoever wrote an options dataclass has listed that section's keys.
    is_declared = path.startswith(f"{algorithm.name}.") and not is_built_in(algorithm.options)
    if has_own_class and not is_declared:
        return f"Unknown key {path} is passed on, as your own class may read it. The nearest known one is {nearest}."
    raise ConfigError(
        f"Unknown key {path}. Did you mean {nearest}? (A key of your own passes once your class is registered.)"
    )


def _run_own_checks(name: str, options: type, values: Tree) -> None:
    """Give an options dataclass's `__post_init__` its say."""
    if hasattr(options, "__post_init__"):
        known = {field.name: values[field.name] for field in dataclasses.fields(options)}
        try:
            OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(options), known))
        except ValueError as error:
            raise ConfigError(f"{name}: {str(error).splitlines()[0]}") from None

"""Lays schema defaults, the algorithm's defaults and the user's sources over each other, and checks the result."""

import dataclasses
from collections.abc import Collection
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from easyfl_ext import registry
from easyfl_ext.config import easyfl_keys, unknown_keys
from easyfl_ext.config.checking import Schema, as_texts, check_values, defaults_of, schema_of
from easyfl_ext.config.plugins import load_plugins
from easyfl_ext.config.references import interpolate
from easyfl_ext.config.schema import OPTIONAL_SECTIONS, Config
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source, merge, nest, read_source
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.registry import Algorithm, Registry
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

_TOP_KEYS = frozenset(field.name for field in dataclasses.fields(Config))
#: Clients get every other top-level key. That includes these two, which a user's own class may read.
CORE_KEYS = _TOP_KEYS - {"metrics", "init_from"}
#: In the migrated config of a stored run, the keys that only its own classes read. No new run can have it.
PASSED_ON = "passed_on"


def load_config(file: Source = None, overrides: Source = None) -> DictConfig:
    """The complete, checked config from a YAML file (or a dict) and overrides (`key=value` strings, or a dict).

    `model` and `data.dataset` stay empty unless you name them, so a model or data registered later still applies.
    """
    return resolve(file, overrides)[0]


def resolve(*sources: Source) -> tuple[DictConfig, list[str]]:
    """The config that `sources` describe, later ones winning, and the warnings that a run should log."""
    given = read_layers(*sources)
    if given.pop("own_sections", None):
        raise ConfigError("own_sections is gone: a built-in key always has its built-in meaning. Rename your section.")
    if not predates(3):
        given.pop(PASSED_ON, None)
    passed_on = given.get(PASSED_ON, [])
    algorithm = registry.find_algorithm(str(given.get("algorithm") or Config.algorithm))
    delays = easyfl_keys.clock_of_delays(given.get(easyfl_keys.DELAYS))
    layered = merge(_defaults_without_names(algorithm), {"clock": delays} if delays else {}, given)
    classes = [cls for entries in (registry.clients, registry.servers) for cls in _classes(entries, algorithm, layered)]
    has_own_class = not all(map(is_built_in, classes))
    # A user's class may build on any algorithm's, and so read any algorithm's keys.
    in_use = [
        other
        for other in registry.algorithms.named.values()
        if other.name in (*layered, algorithm.name)
        or other.client in classes
        or other.server in classes
        or (has_own_class and is_built_in(other.options))
    ]
    schema, unknown = without_keys(full_schema(), passed_on), list[str]()
    optional = {name: schema[name] for name in OPTIONAL_SECTIONS if name in layered and name in schema}
    defaults = defaults_of(without_keys(_schema(in_use), passed_on) | optional)
    typed = interpolate(merge(defaults, layered, {"algorithm": algorithm.name}))
    tree = check_values(typed, schema, unknown)

    warnings, declared = [], unknown_keys.declared_keys(classes) if has_own_class else None
    for path in unknown:
        if path == easyfl_keys.DELAYS and delays:
            warnings.append(
                f"EasyFL's {path} stands for clock={delays}. No client sleeps, and total_time is not used: "
                "a turn's time follows from its steps and bytes, and is logged as clock/seconds."
            )
        elif path in (*easyfl_keys.IGNORED, easyfl_keys.DELAYS):
            warnings.append(f"EasyFL's key {path} means nothing here and is ignored.")
        elif path not in (*passed_on, PASSED_ON):
            warnings += unknown_keys.judge(path, tree, schema, declared)
    if tree["server"]["clients_per_round"] == 1 and isinstance(typed["server"]["clients_per_round"], float):
        raise ConfigError(
            "server.clients_per_round is a count, and 1.0 looks like a share. "
            "Write server.client_share=1.0 for all clients, or server.clients_per_round=1 for one."
        )
    if "privacy" in optional:
        _check_budget(layered["privacy"] or {})
    if not _runs_sgdmf(algorithm, classes) and "sgdmf" not in passed_on:
        if _asks_only_sgdmf_for_noise(given, schema) and not predates(3):
            raise ConfigError(
                "sgdmf.epsilon adds noise only under algorithm=sgdmf, so this run would have none. "
                "Use privacy.epsilon and privacy.clip_norm, or leave it out."
            )
        # A config shows no budget that its run does not keep.
        tree.get("sgdmf", {}).pop("epsilon", None)
    if algorithm.options is not None and algorithm.name not in passed_on:
        _run_own_checks(algorithm.name, algorithm.options, tree[algorithm.name])
    return OmegaConf.create(escaped(tree)), warnings


def read_layers(*sources: Source) -> Tree:
    """The keys that `sources` set, with no defaults and no checks."""
    schema = full_schema()
    keys = flatten(schema)
    given: Tree = {}
    for source in sources:
        tree = easyfl_keys.translate_gpu(_nest_sections(read_source(source, keys), schema))
        tree = easyfl_keys.translate_strategy(tree)
        if "server.clients_per_round" in flatten(tree) and isinstance(given.get("server"), dict):
            # Two keys for one number: the later wins.
            given["server"].pop("client_share", None)
        given = merge(given, tree)
    return given


def full_schema() -> Schema:
    """The core's keys and those of every registered algorithm, so that one file can serve several algorithms."""
    load_plugins()
    optional = {name: schema_of(options) for name, options in OPTIONAL_SECTIONS.items()}
    return optional | _schema(list(registry.algorithms.named.values()))


def without_keys(schema: Schema, keys: Collection[str], prefix: str = "") -> Schema:
    """A schema that lacks these dotted keys and sections."""
    return {
        name: without_keys(entry, keys, f"{prefix}{name}.") if isinstance(entry, dict) else entry
        for name, entry in schema.items()
        if f"{prefix}{name}" not in keys
    }


def built_in_section(conf: DictConfig | Tree, name: str) -> Any:
    """One of the optional sections, or None if the run lacks it."""
    return None if name in conf.get(PASSED_ON, ()) else conf.get(name)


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
            if algorithm.name in (*_TOP_KEYS, *OPTIONAL_SECTIONS):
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


def _check_budget(privacy: Tree) -> None:
    """`log_raw_figures` alone asks for no privacy: it is also for an algorithm with noise of its own."""
    if "epsilon" not in privacy and privacy.keys() != {"log_raw_figures"}:
        raise ConfigError(
            "The section privacy has no epsilon, so the run would have no noise. Set privacy.epsilon, "
            "or write privacy.epsilon=null for a run without noise."
        )


def _runs_sgdmf(algorithm: Algorithm, classes: list[type]) -> bool:
    client = getattr(registry.algorithms.named.get("sgdmf"), "client", None)
    return algorithm.name == "sgdmf" or (client is not None and any(issubclass(cls, client) for cls in classes))


def _asks_only_sgdmf_for_noise(given: Tree, schema: Schema) -> bool:
    """An earlier run's config.yaml may have the section with all its defaults, which nobody wrote."""
    budgets = {key for key, value in flatten(given).items() if key.endswith(".epsilon") and value is not None}
    is_asked = "sgdmf.epsilon" in budgets and "privacy.epsilon" not in budgets
    return is_asked and given["sgdmf"] != defaults_of(schema["sgdmf"])


def _run_own_checks(name: str, options: type, values: Tree) -> None:
    """Give an options dataclass's `__post_init__` its say."""
    if hasattr(options, "__post_init__"):
        known = {field.name: values[field.name] for field in dataclasses.fields(options)}
        try:
            OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(options), known))
        except ValueError as error:
            raise ConfigError(f"{name}: {str(error).splitlines()[0]}") from None

"""Lays schema defaults, the algorithm's defaults and the user's sources over each other, and checks the result."""

import dataclasses
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from omegaconf import Container, DictConfig, OmegaConf

from easyfl_ext import registry
from easyfl_ext.config import budgets, easyfl_keys, effects, unknown_keys
from easyfl_ext.config.building import as_config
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
_SCALARS = (str, int, float, bool, type(None))


class _Typed(NamedTuple):
    """A complete config whose values have their types."""

    tree: Tree
    schema: Schema
    #: The keys that the schema lacks.
    unknown: list[str]
    algorithm: Algorithm
    classes: list[type]


def load_config(file: Source = None, overrides: Source = None) -> DictConfig:
    """The complete config, with its keys, types and limits checked.

    `model` and `data.dataset` stay empty unless you name them, so a model or data registered later still applies.

    Args:
        file: A YAML file's path, a dict or a `DictConfig`.
        overrides: `key=value` strings, or a dict. They win over `file`.
    """
    return resolve(file, overrides)[0]


def resolve(*sources: Source) -> tuple[DictConfig, list[str]]:
    """The config that `sources` describe, later ones winning, and the warnings that a run should log."""
    given = read_layers(*sources)
    if given.pop("own_sections", None):
        raise ConfigError("own_sections is gone: a built-in key always has its built-in meaning. Rename your section.")
    if not predates(3):
        given.pop(PASSED_ON, None)
    typed = _complete(given)
    warnings = _judge_unknown_keys(typed, given)
    _check_budgets(typed, given)
    _check_options(typed, given)
    if not predates(3) and (slips := effects.slips(typed.tree, flatten(given))):
        raise ConfigError("\n".join([*slips, *effects.problems(typed.tree)]))
    return as_config(escaped(typed.tree)), warnings


def read_layers(*sources: Source) -> Tree:
    """The keys that `sources` set, with no defaults and no checks.

    A source that turns something off takes with it what earlier ones set for that, as `split_type=iid` does `alpha`.
    """
    schema = full_schema()
    keys = flatten(schema)
    given: Tree = {}
    switched: set[tuple[str, effects.Effect]] = set()
    for source in sources:
        tree = easyfl_keys.translated(_nest_sections(read_source(source, keys), schema))
        later = flatten(tree)
        given = _giving_way(given, later)
        switched = {pair for pair in switched if pair[0] not in later} | effects.switched(flatten(given), later)
        given = merge(given, tree)
    if switched and not predates(3):
        with suppress(ConfigError):  # It is for `resolve` to say, perhaps with more sources.
            return without_keys(given, effects.turned_off(_complete(given).tree, switched))
    return given


def _giving_way(earlier: Tree, later: Collection[str]) -> Tree:
    """A share and a count of clients are two keys for one number, so the later wins."""
    return without_keys(earlier, ["server.client_share"]) if "server.clients_per_round" in later else earlier


def _complete(given: Tree) -> _Typed:
    """Lay the user's keys over EasyFL's implied ones, the algorithm's defaults and the schema's."""
    algorithm, passed_on = registry.find_algorithm(str(given.get("algorithm") or Config.algorithm)), _passed_on(given)
    usual = _giving_way(_defaults_without_names(algorithm), flatten(given))
    layered = merge(usual, easyfl_keys.implied(given), given, {"algorithm": algorithm.name})
    if isinstance(layered["data"], dict) and layered["data"]["dataset"] == "table" and leaves_rounds_open(given):
        layered = merge({"server": {"rounds": None}}, layered)
    classes = [cls for entries in (registry.clients, registry.servers) for cls in _classes(entries, algorithm, layered)]
    schema, unknown = without_keys(full_schema(), passed_on), list[str]()
    defaults = defaults_of(without_keys(_sections_in_use(layered, classes), passed_on))
    untyped = interpolate(merge(defaults, layered))
    tree = check_values(untyped, schema, unknown)
    if tree["server"]["clients_per_round"] == 1 and isinstance(untyped["server"]["clients_per_round"], float):
        raise ConfigError(
            "server.clients_per_round is a count, and 1.0 looks like a share. "
            "Write server.client_share=1.0 for all clients, or server.clients_per_round=1 for one."
        )
    return _Typed(tree, schema, unknown, algorithm, classes)


def leaves_rounds_open(given: Tree) -> bool:
    """Whether neither the user's keys nor the algorithm's set the rounds. A table's then follow from its size."""
    algorithm = registry.find_algorithm(str(given.get("algorithm") or Config.algorithm))
    return "server.rounds" not in flatten(merge(read_source(algorithm.defaults), given)) and not predates(3)


def _sections_in_use(layered: Tree, classes: list[type]) -> Schema:
    """The sections that get their defaults: the core's, those that are set, and those that the classes may read."""
    # A user's class may build on any built-in algorithm, or be a copy of one.
    may_read_any = not all(map(is_built_in, classes))
    algorithms = [
        other
        for other in registry.algorithms.named.values()
        if other.name in (*layered, layered["algorithm"])
        or other.client in classes
        or other.server in classes
        or (may_read_any and is_built_in(other.options))
    ]
    return _schema(algorithms) | {name: schema_of(own) for name, own in OPTIONAL_SECTIONS.items() if name in layered}


def _judge_unknown_keys(typed: _Typed, given: Tree) -> list[str]:
    """Each is EasyFL's, or a class's, or refused. Gives the warnings."""
    declared = {*unknown_keys.declared_keys(typed.classes), *flatten(read_source(typed.algorithm.defaults))}
    # An algorithm declares its keys. A class that is registered alone may be EasyFL's, which declares nothing.
    has_own_class = not all(map(registry.belongs_to_algorithm, typed.classes))
    warnings = []
    for path in typed.unknown:
        if warning := easyfl_keys.warning_for(path, given):
            warnings.append(warning)
        elif path not in (*_passed_on(given), PASSED_ON):
            warnings += unknown_keys.judge(path, typed.tree, typed.schema, declared, has_own_class)
    return warnings


def _passed_on(given: Tree) -> list[str]:
    return given.get(PASSED_ON, []) if predates(3) else []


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
    # A DictConfig's `get` searches for a near miss of each key that it lacks.
    is_passed_on = PASSED_ON in conf and name in conf[PASSED_ON]
    return conf[name] if name in conf and not is_passed_on else None


def privacy_unit(conf: DictConfig) -> str:
    """`client` or `sample`, or nothing for a run without the section `privacy`, or with neither noise nor clipping.

    Args:
        conf: The run's config.
    """
    options = built_in_section(conf, "privacy")
    is_on = options is not None and any(options[key] for key in ("epsilon", "clip_norm", "clip_quantile"))
    return options.unit if options and is_on else ""


def as_tree(conf: DictConfig, keys: Sequence[str] | None = None) -> Tree:
    """What `OmegaConf.to_container` gives, several times faster, for all keys or some. A round asks often."""
    if type(conf) is not DictConfig or not len(conf):
        # Most are empty. Only its text tells such a one from one that is None, missing or a reference.
        empty: object = {"{}": {}, "[]": []}.get(repr(conf))
        return cast(Tree, OmegaConf.to_container(conf) if empty is None else empty)
    items = cast(list[tuple[str, Any]], conf.items_ex(resolve=False, keys=keys))
    return {
        key: as_tree(cast(Any, value)) if type(value) not in _SCALARS and isinstance(value, Container) else value
        for key, value in items
    }


def _nest_sections(tree: Tree, schema: Schema) -> Tree:
    """Expand dotted keys in sections too, as in {"client": {"optimizer.lr": 0.1}}, but not in a value's own dict."""
    return {
        name: _nest_sections(nest(value), schema[name])
        if isinstance(value, dict) and isinstance(schema.get(name), dict)
        else value
        for name, value in tree.items()
    }


def _schema(algorithms: list[Algorithm]) -> Schema:
    schema = dict(schema_of(Config))
    for algorithm in algorithms:
        if algorithm.options is not None:
            if algorithm.name in (*_TOP_KEYS, *OPTIONAL_SECTIONS):
                raise ConfigError(f"An algorithm with options cannot be named '{algorithm.name}', a config key.")
            schema[algorithm.name] = schema_of(algorithm.options)
        if algorithm.client_options is not None:
            schema["client"] = schema["client"] | schema_of(algorithm.client_options)
    return schema


def _defaults_without_names(algorithm: Algorithm) -> Tree:
    """An unnamed registration wins over the algorithm's model and data, so the run picks those two."""
    return merge(read_source(algorithm.defaults), {"model": "", "data": {"dataset": ""}})


def _classes(entries: Registry[type], algorithm: Algorithm, tree: Tree) -> list[type]:
    """The mixins and the class behind them, from a config that has not been checked yet."""
    section = tree[entries.kind] if isinstance(tree.get(entries.kind), dict) else {}
    name, mixins = str(section.get("name") or ""), as_texts(f"{entries.kind}.mixins", section.get("mixins"))
    return registry.classes_in_use(entries, algorithm, {"name": name, "mixins": mixins})


def _check_budgets(typed: _Typed, given: Tree) -> None:
    """A config shows no budget that its run does not keep."""
    layered, passed_on = merge(read_source(typed.algorithm.defaults), given), _passed_on(given)
    if "privacy" in layered and "privacy" not in passed_on:
        privacy = layered["privacy"] or {}
        # `log_raw_figures` alone asks for no privacy: it is also for an algorithm with noise of its own.
        if "epsilon" not in privacy and privacy.keys() != {"log_raw_figures"}:
            raise ConfigError(
                "The section privacy has no epsilon, so the run would have no noise. Set privacy.epsilon, "
                "or write privacy.epsilon=null for a run without noise."
            )
    budgets.drop_idle_budgets(typed.tree, given, typed.classes, passed_on)


def _check_options(typed: _Typed, given: Tree) -> None:
    """Give the `__post_init__` of the algorithm's options its say."""
    name, options = typed.algorithm.name, typed.algorithm.options
    if options is not None and hasattr(options, "__post_init__") and name not in _passed_on(given):
        known = {field.name: typed.tree[name][field.name] for field in dataclasses.fields(options)}
        try:
            OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(options), known))
        except ValueError as error:
            raise ConfigError(f"{name}: {str(error).splitlines()[0]}") from None

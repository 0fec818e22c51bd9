"""Checks a plain config against a schema dataclass: its keys, their types and their limits."""

import dataclasses
import difflib
import math
import operator
import types
import typing
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from omegaconf import MISSING, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.types import Tree

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}
#: Keys that become a size in torch or numpy, with the bits that it has there.
_BITS = dict.fromkeys(("data.num_of_clients", "data.samples_per_client", "server.batch_size", "client.local_steps"), 63)
_BITS |= {"data.image_size": 31, "execution.threads": 31}
_TYPE_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list, as in [a,b]",
    dict: "a section of 'key: value' pairs",
}


@dataclasses.dataclass(frozen=True)
class Key:
    """One leaf of a schema."""

    type: Any
    field: dataclasses.Field[Any]

    @property
    def default(self) -> Any:
        if self.field.default_factory is not dataclasses.MISSING:
            return self.field.default_factory()
        return MISSING if self.field.default is dataclasses.MISSING else self.field.default


#: Nested dicts with a `Key` at each leaf.
Schema = Tree


@lru_cache(maxsize=256)
def schema_of(options: type) -> Schema:
    """The schema of an options dataclass. It is shared, so change only a copy."""
    hints = typing.get_type_hints(options)
    return {
        field.name: schema_of(hints[field.name])
        if dataclasses.is_dataclass(hints[field.name])
        else Key(hints[field.name], field)
        for field in dataclasses.fields(options)
    }


def defaults_of(schema: Schema) -> Tree:
    return {name: entry.default if isinstance(entry, Key) else defaults_of(entry) for name, entry in schema.items()}


def check_values(tree: Tree, schema: Schema, unknown: list[str], prefix: str = "") -> Tree:
    """`tree` with each value converted to its key's type. Keys that the schema lacks are kept, and listed."""
    checked = {}
    for name, value in tree.items():
        path, entry = f"{prefix}{name}", schema.get(name)
        _refuse_huge(path, value, entry)
        if entry is None:
            unknown.append(path)
        elif isinstance(entry, Key):
            value = _check_value(path, value, entry)
        elif isinstance(value, dict):
            value = check_values(value, entry, unknown, f"{path}.")
        else:
            raise ConfigError(f"{path} is a section and cannot be {value!r}. Set one of its keys: {', '.join(entry)}.")
        checked[name] = value
    return checked


def as_texts(path: str, value: object) -> list[str]:
    """The value of an untyped key as a list of texts."""
    return [] if value is None else _convert(path, list(value) if isinstance(value, ListConfig) else value, list[str])


def nearest_key(path: str, known: Mapping[str, object]) -> str:
    """The known dotted key, or section, that `path` most likely stands for."""
    section, _, leaf = path.rpartition(".")
    candidates = sorted({*known, *(key.rpartition(".")[0] for key in known)} - {""})

    def likeness(key: str) -> float:
        other_section, _, other_leaf = key.rpartition(".")
        return difflib.SequenceMatcher(None, leaf.lower(), other_leaf.lower()).ratio() + 0.2 * (
            other_section == section
        )

    return max(candidates, key=likeness)


def _refuse_huge(path: str, value: object, entry: object) -> None:
    # Any other key overflows where it meets a float.
    if isinstance(value, int) and value.bit_length() > (bits := _BITS.get(path, 1023)):
        raise ConfigError(f"{path} is too large. It must be below {2.0**bits:.2g}.")
    if isinstance(value, list) or (isinstance(value, dict) and not isinstance(entry, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_huge(path, item, None)


@lru_cache(maxsize=64)
def _typed_slot(value_type: Any) -> Any:
    return OmegaConf.structured(dataclasses.make_dataclass("Slot", [("value", value_type, MISSING)]))


def _check_value(path: str, value: Any, key: Key) -> Any:
    rules = key.field.metadata
    if isinstance(value, str) and value == MISSING:
        raise ConfigError(f"{path} has no default. Give it a value.")
    for alias, meaning in rules.get("aliases", {}).items():
        if type(value) is type(alias) and value == alias:
            value = meaning
    value = _convert(path, value, key.type)
    _refuse_huge(path, value, key)
    if value is None:
        return None
    if rules.get("choices"):
        by_spelling = {str(choice).lower(): choice for choice in rules["choices"]}
        if str(value).lower() not in by_spelling:
            raise ConfigError(f"{path} cannot be '{value}'. {suggest(value, rules['choices'])}")
        value = by_spelling[str(value).lower()]
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{path} must be a finite number, not {value}.")
    limits = rules.get("limits", {})
    if not all(_COMPARISONS[words](value, bound) for words, bound in limits.items()):
        wanted = " and ".join(f"{words} {bound}" for words, bound in limits.items())
        raise ConfigError(f"{path} must be {wanted}, not {value}.")
    return value


def _convert(path: str, value: Any, value_type: Any) -> Any:
    optional = typing.get_args(value_type) if isinstance(value_type, types.UnionType) else ()
    if value_type is Any or type(value) in (value_type, *optional):
        return value
    kinds = [typing.get_origin(kind) or kind for kind in (value_type, *typing.get_args(value_type))]
    kind: Any = next((kind for kind in kinds if kind in _TYPE_WORDS), None)
    if kind in (list, dict) and type(value) is kind and not value:
        return value
    if kind is list and isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if value_type == list[str] and type(value) in (int, float):
        value = [value]
    if value_type == list[str] and isinstance(value, list) and all(type(item) in (str, int, float) for item in value):
        return list(map(str, value))  # OmegaConf would take a name's `${` for a reference.
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if kind is str and value is None and value_type is str:
        value = ""
    try:
        if kind in (str, int, float, bool) and isinstance(value, list | dict):
            raise ValueError
        if kind is bool and isinstance(value, int) and value not in (0, 1):
            raise ValueError
        converted = OmegaConf.to_container(OmegaConf.merge(_typed_slot(value_type), {"value": value}))
    except (OmegaConfBaseException, TypeError, ValueError):
        raise ConfigError(f"{path} must be {_TYPE_WORDS.get(kind, value_type)}, not {value!r}.") from None
    return typing.cast(Tree, converted)["value"]

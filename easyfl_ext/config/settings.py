"""Configs as plain values: as clients see them, by dotted key, and safe from interpolation."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from easyfl_ext.types import Tree

_NESTED = (dict, list)


class Settings(Tree):
    """A nested dict with attribute access. Every turn gets its own copy, which a `DictConfig` is too slow for."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The client's config has no key '{name}'.") from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value


def as_settings(value: Any) -> Any:
    """A deep copy of plain config values, with every dict a `Settings`."""
    if isinstance(value, dict):
        return Settings({key: as_settings(item) if isinstance(item, _NESTED) else item for key, item in value.items()})
    if isinstance(value, list):
        return [as_settings(item) for item in value]
    return value


def settings_copier(tree: Tree) -> Callable[[], Settings]:
    """`as_settings` for a config that is copied many times. Where it nests is looked up once."""
    parts = {
        key: settings_copier(item) if isinstance(item, dict) else partial(as_settings, item)
        for key, item in tree.items()
        if isinstance(item, _NESTED)
    }

    def copy() -> Settings:
        settings = Settings(tree)
        for key, copy_part in parts.items():
            settings[key] = copy_part()
        return settings

    return copy if parts else partial(Settings, tree)


def escaped(value: Any) -> Any:
    """A value in which a literal `${`, as in a column's or a folder's name, is not taken for a reference.

    Args:
        value: A text, or lists and dicts of them.
    """
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flatten(tree: Mapping[str, object], prefix: str = "") -> Tree:
    """The leaves of a nested config by their dotted keys."""
    leaves: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves

"""Resolves references such as `${server.rounds}`, within limits, as a few of them can multiply without end."""

import re
from collections.abc import Iterator
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from easyfl_ext.config.settings import escaped
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

MOST_REFERENCES, LONGEST_CHAIN, MOST_LETTERS = 200, 10, 250_000
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
#: What a value holds until it has been resolved, so that a reference to it fails at once.
_PENDING = "${_pending_}"


def interpolate(tree: Tree) -> Tree:
    if _is_literal(tree):
        return tree
    try:
        conf = OmegaConf.create(tree)
        _resolve_one_by_one(list(_references(conf, tree)))
        return cast(Tree, OmegaConf.to_container(conf, resolve=True))
    except OmegaConfBaseException as error:
        fix = " To mean the letters ${, write \\${." if isinstance(error, GrammarParseError) else ""
        raise ConfigError(f"{error.full_key} cannot be used: {str(error).splitlines()[0]}{fix}") from None


def _is_literal(value: object) -> bool:
    """Whether OmegaConf would neither change nor refuse a value. To ask it takes half of a config's time."""
    if isinstance(value, dict):
        return all(type(key) is str and _is_literal(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_literal, value))
    return "${" not in value if type(value) is str else value is None or type(value) in (bool, int, float)


def _references(node: Any, plain: Any) -> Iterator[tuple[Any, Any, str]]:
    """Each text that refers to another value, with its container and its key there."""
    for key, value in plain.items() if isinstance(plain, dict) else enumerate(plain):
        if isinstance(value, dict | list):
            yield from _references(node[key], value)
        elif isinstance(value, str) and _REFERENCE.search(value):
            yield node, key, value


def _resolve_one_by_one(waiting: list[tuple[Any, Any, str]]) -> None:
    """Each is resolved from finished values alone. Those that never can be stay, for OmegaConf to say why."""
    if sum(len(_REFERENCE.findall(text)) for _, _, text in waiting) > MOST_REFERENCES:
        raise ConfigError(f"A config may hold up to {MOST_REFERENCES} references (${{...}}). Write the values out.")
    for node, key, _ in waiting:
        node[key] = _PENDING
    letters = 0
    for _ in range(LONGEST_CHAIN + 1):
        left = []
        for node, key, text in waiting:
            try:
                node[key] = text
                value = node[key]
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            except OmegaConfBaseException:
                node[key] = _PENDING
                left.append((node, key, text))
                continue
            if (letters := letters + len(str(value))) > MOST_LETTERS:
                raise ConfigError(
                    f"With '{key}', the config's references (${{...}}) stand for over {MOST_LETTERS:,} letters, which "
                    "is the limit. Write the values out."
                )
            node[key] = escaped(value)
        if len(left) == len(waiting):
            break
        waiting = left
    else:
        raise ConfigError(f"A reference (${{...}}) may lead through up to {LONGEST_CHAIN} others. Write the value out.")
    for node, key, text in waiting:
        node[key] = text

"""Keys that the schema lacks: refused where they may be slips, and else passed on to the user's own classes."""

import difflib
from collections.abc import Collection, Iterable

from easyfl_ext.config.checking import Schema, nearest_key
from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

#: A user's keys may stand here, at the top level, and in sections of their own. Every other section is a feature's.
OPEN_SECTIONS = ("", "client", "server", "data")
#: A name of this length or more may be two letters off and still be taken for a slip, and a shorter one only one.
LONG_NAME = 7
_MISPLACED = {"epsilon": "privacy.epsilon", "client.lr": "client.optimizer.lr"}


def declared_keys(classes: Iterable[type]) -> set[str]:
    """The `config_keys` of these classes and of their bases."""
    listed = [vars(base).get("config_keys", ()) for cls in classes for base in cls.__mro__]
    return {key for keys in listed for key in ([keys] if isinstance(keys, str) else keys)}


def is_declared(key: str, declared: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{listed}.") for listed in declared)


def judge(path: str, tree: Tree, schema: Schema, declared: Collection[str], has_own_class: bool) -> list[str]:
    """The warning, if any, for a key of `tree` that may pass."""
    known = flatten(schema)
    if (section := path.rpartition(".")[0]) not in OPEN_SECTIONS:
        beside = [key for key in known if key.startswith(f"{section}.")]
        raise ConfigError(f"Unknown key {path}. Did you mean {nearest_key(path, dict.fromkeys(beside) or known)}?")
    within = [key for key in flatten(tree) if key.startswith(f"{path}.")]
    undeclared = [key for key in within or [path] if not is_declared(key, declared)]
    if not undeclared:
        return []
    slips = [(key, meant) for key in (path, *undeclared) if (meant := _meant_by(key, known))]
    if not has_own_class:
        key, meant = slips[0] if slips else (path, nearest_key(path, known))
        raise ConfigError(
            f"Unknown key {key}. Did you mean {meant}? (A key of your own passes once a class in use lists it in "
            "config_keys.)"
        )
    for key, meant in slips:
        raise ConfigError(
            f"Unknown key {key}. Did you mean {meant}? If it is your own, say so on your class: "
            f'config_keys = ("{path}",)'
        )
    return [f"Unknown key {path} is passed on to your own class. To declare it, list it in the class's config_keys."]


def _meant_by(key: str, known: Collection[str]) -> str | None:
    """The known key or section of which `key` is a near miss, in its spelling or in its place."""
    sections = {name.rpartition(".")[0] for name in known} - {""}
    distances = {name: _letters_off(key.lower(), name.lower()) for name in (*known, *sorted(sections))}
    near = [name for name, off in distances.items() if off <= 1 + (len(name.rpartition(".")[2]) >= LONG_NAME)]
    indented = (name for name in known if name.startswith("privacy.") and key.endswith(f".{name}"))
    return min(near, key=distances.__getitem__, default=_MISPLACED.get(key) or next(indented, None))


def _letters_off(typed: str, meant: str) -> int:
    if abs(len(typed) - len(meant)) > 2:
        return len(meant)
    shared = sum(block.size for block in difflib.SequenceMatcher(None, typed, meant).get_matching_blocks())
    return max(len(typed), len(meant)) - shared
